"""How much memory there is, and how much a whole picture takes.

Linux grants more memory than it has and then kills the process, so this has to be known beforehand.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from cyclegan_export.machine import memory_share
from cyclegan_export.models.spec import GeneratorSpec, ResnetSpec, UnetSpec
from cyclegan_export.pieces.resident import resident_bytes

SAFE_SHARE = 0.8


def default_cap(root: Path = Path("/")) -> int:
    """A safe share of what the machine or the container has free."""
    return resident_bytes() + int(SAFE_SHARE * memory_share() * _free_bytes(root))


def pixels_that_fit(spec: GeneratorSpec | None) -> float:
    """Run whole on the CPU, in the memory that is free now."""
    return _free_bytes(Path("/")) / bytes_a_pixel(spec)


def bytes_a_pixel(spec: GeneratorSpec | None) -> int:
    """It follows the channels of the largest maps. A graph that does not say counts as the usual ResNet."""
    if isinstance(spec, UnetSpec):
        return 100 + 11 * spec.width
    spec = spec or ResnetSpec()
    widest = max(spec.layer_widths[0], spec.layer_widths[-1])
    return 100 + (23 if spec.upsample == "transpose" else 34) * widest


def _free_bytes(root: Path) -> int:
    memory = psutil.Process().memory_info()
    # A container takes back the pages of files before it kills.
    held = memory.rss - getattr(memory, "shared", 0)
    return int(min([psutil.virtual_memory().available, *(limit - held for limit in _group_limits(root))]))


def _group_limits(root: Path) -> Iterator[int]:
    """What a container or a batch scheduler allows, by either version of Linux's control groups."""
    file = root / "proc/self/cgroup"
    groups = file.read_text() if file.exists() else ""
    for version_1, group in re.findall(r"^\d+:(memory)?:/(.*)", groups, re.MULTILINE):
        name = "memory.limit_in_bytes" if version_1 else "memory.max"
        for level in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):  # Where there is no limit, the file is missing or says "max".
                yield int((root / "sys/fs/cgroup" / version_1 / level / name).read_text())
