import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from PIL import Image

import cyclegan_export
from cyclegan_export.prepare.find import find_model
from cyclegan_export.translate import cluster_task, options
from cyclegan_export.translate.sources import Sources

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Ray makes clusters of Linux machines")

# Every Python process of the cluster loads this. It refuses and notes any host but this one, and a worker
# that is about to rename `fatal.png` into place dies instead, once.
HOOK = """
import os, signal, sys

def watch(event, arguments):
    host = None
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        open(os.environ["NOTES"] + f"/asked for {host}", "w").close()
        raise OSError("no network")
    if event == "os.rename" and str(arguments[1]).endswith("fatal.png"):
        if not os.path.exists(note := os.environ["NOTES"] + "/killed"):
            open(note, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(watch)
"""
# Two nodes of one core each, which last until this process's input is closed.
TWO_NODES = """
import sys
from ray.cluster_utils import Cluster
from cyclegan_export.translate.ray_session import LOCAL_NODE, kept_private

with kept_private(new_token=False):
    cluster = Cluster()
    for _ in range(2):
        cluster.add_node(num_cpus=1, **LOCAL_NODE)
    print("address", cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()
"""


@pytest.fixture
def notes(tmp_path, monkeypatch):
    """Sets the scene for Ray's processes, and gives the folder where they leave word."""
    for name in ("hook", "notes"):
        (tmp_path / name).mkdir()
    (tmp_path / "hook/sitecustomize.py").write_text(HOOK)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "hook"), prepend=os.pathsep)
    monkeypatch.setenv("NOTES", str(tmp_path / "notes"))
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", os.urandom(16).hex())
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "2")
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # A socket's path has at most 107 bytes.
        monkeypatch.setenv("RAY_TMPDIR", short)
        yield tmp_path / "notes"


def fill(names):
    for seed, name in enumerate(names):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(seed).integers(0, 256, (12, 20, 3), np.uint8)
        Image.fromarray(pixels * ("flat" not in name)).save(Path("in", name))


def words(destination, model):
    flags = [
        "--model",
        model,
        "--device",
        "cpu",
        "--size",
        "8",
        "--manifest",
        f"{destination}.jsonl",
        "--json",
    ]
    return ["translate", "in", destination, *flags]


def start(destination, model, address):
    command = [sys.executable, "-m", "cyclegan_export", *words(destination, model), "--cluster", address]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def books(destination, summary):
    """All that a job leaves, apart from its time and the name of DST."""
    root = Path(destination)
    lines = Path(f"{destination}.jsonl").read_text().replace(f'"{destination}/', '"').splitlines()
    files = {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    return json.loads(summary) | {"seconds": 0}, sorted(lines), files


def test_two_nodes_match_the_local_run_though_a_worker_is_killed(cgx, notes, small_resnet):
    fill([*(f"{folder}/{index}.jpg" for folder in "ab" for index in range(9)), "a/3flat.png", "a/4fatal.png"])
    Path("in/a/empty.png").touch()
    local = cgx(*words("local", small_resnet))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", TWO_NODES], **pipes) as nodes:
        address = next(line for line in nodes.stdout if line.startswith("address")).split()[1]
        job = start("ray", small_resnet, address)
        summary = job.communicate(timeout=300)[0]
        nodes.communicate()
    assert os.listdir(notes) == ["killed"]  # noqa: PTH208
    assert job.returncode == local.exit_code == 1
    assert books("ray", summary) == books("local", local.stdout)
    assert [json.loads(summary)[count] for count in ("translated", "flat", "failed")] == [19, 1, 1]


def test_a_local_cluster_keeps_to_loopback_and_resumes_a_job(cgx, notes, small_resnet):
    fill(["a.png", "b.png"])
    cgx(*words("out", small_resnet))
    Path("out/b.png").unlink()
    job, listening, commands = start("out", small_resnet, "local"), set(), set()
    while job.poll() is None:
        with suppress(psutil.Error):
            for process in (driver := psutil.Process(job.pid), *driver.children(recursive=True)):
                commands.add(" ".join(process.cmdline()))
                listening |= {each.laddr for each in process.net_connections() if each.status == "LISTEN"}
        with suppress(subprocess.TimeoutExpired):
            job.wait(0.3)
    summary = json.loads(job.communicate()[0])
    assert (job.returncode, summary["skipped"], summary["translated"]) == (0, 1, 1)
    assert len(listening) >= 4
    assert {address.ip.removeprefix("::ffff:") for address in listening} <= {"127.0.0.1", "::1"}
    assert not [command for command in commands if "dashboard.py" in command]
    assert not list(notes.iterdir())


def test_a_cluster_that_cannot_be_used_is_refused(cgx, notes, small_resnet, monkeypatch):
    def refusal(*flags):
        result = cgx("translate", "in", "out", "--model", small_resnet, "--cluster", *flags)
        assert (result.exit_code, Path("out").exists()) == (2, False)
        return result.stderr

    fill(["a.png"])
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "No Ray cluster answers" in refusal(f"127.0.0.1:{deaf.getsockname()[1]}")
    assert "HOST:PORT" in refusal("head")
    assert "Ray deals out the devices" in refusal("local", "--device", "cuda:1")
    monkeypatch.setattr(cluster_task.ray, "init", Mock(side_effect=Exception("It timed out.")))
    assert "It timed out. Try again" in refusal("local")
    monkeypatch.setattr(options, "find_spec", lambda _: None)
    assert re.search(r"Ray is not installed\. Run: .*pip install .*ray>=2\.61,<2\.62", refusal("local"))


def test_a_worker_needs_the_folders_and_the_version_but_not_the_cache(notes, small_resnet, monkeypatch):
    monkeypatch.setattr(cluster_task, "SECONDS_TO_APPEAR", 0)
    monkeypatch.setattr(cluster_task.ray, "get", lambda sent: sent)
    fill(["a.png"])
    model, chosen = find_model(small_resnet, runs=notes), options.Options("torch", "cpu")
    share = list(Sources(Path("in"), Path("out"), chosen))
    elsewhere = replace(model, path=Path("/drivers/cache.safetensors"))
    facts = Path("in"), Path.cwd(), 1, 1, 0, cyclegan_export.__version__
    order = cluster_task.Order(elsewhere, model.path.read_bytes(), chosen, *facts)
    for change, marker, message in [
        ({"source": Path("missing")}, notes, "SRC is not shared"),
        ({}, Path("out/missing"), "DST is not shared"),
        ({"version": "0.0"}, notes, "Install 0.0 on every machine"),
    ]:
        assert message in str(cluster_task.translate_share(replace(order, **change), share, marker).error)
    assert cluster_task.translate_share(order, share, None).put_off
    assert not Path("out").exists()
    assert [each.status for each in cluster_task.translate_share(order, share, notes).outcomes] == [
        "translated"
    ]
