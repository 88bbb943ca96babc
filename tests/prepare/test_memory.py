from types import SimpleNamespace

import psutil
import pytest

from cyclegan_export import machine
from cyclegan_export.prepare.memory import default_cap

GIB = 2**30


@pytest.mark.parametrize(
    ("groups", "limits", "free"),
    [
        (None, {}, 16 * GIB),
        ("0::/", {"memory.max": "max"}, 16 * GIB),
        ("0::/", {"memory.max": 5 * GIB}, 4 * GIB),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 3 * GIB}, 2 * GIB),
        ("4:memory:/docker/abc\n0::/", {"memory/memory.limit_in_bytes": 9 * GIB}, 8 * GIB),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, groups, limits, free):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=16 * GIB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=GIB))
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert default_cap(tmp_path) == pytest.approx(GIB + 0.8 * free)


def test_a_worker_with_a_quarter_of_the_cores_takes_a_quarter_of_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=16 * GIB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=0))
    monkeypatch.setattr(machine, "cores", lambda: 8)
    monkeypatch.setattr(machine, "_memory_share", 1.0)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "8")
    machine.limit_cores(2)
    assert default_cap(tmp_path) == pytest.approx(0.8 * 4 * GIB)
