"""Several devices, many files and a memory cap, with stand-ins for the network."""

import errno
import json
import os
import threading
import time
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from cyclegan_export.prepare import target
from cyclegan_export.prepare.find import find_model
from cyclegan_export.translate import (
    conversion,
    footprint,
    manifest,
    options,
    outcomes,
    pipeline,
    steps,
    worker,
)
from cyclegan_export.translate.folder import translate_folder
from tests.fake_gpus import T4, install_fake_gpus


class Negative:
    backend, precision, lanes = "torch", "fp16", 1

    def __init__(self, device, during):
        self.device, self.during = device, during

    def batch_size(self, height, width):
        return 1

    def __call__(self, pixels):
        self.during(pixels)
        return 255 - pixels

    def stop(self):
        pass

    release = stop


@pytest.fixture
def stand_in(monkeypatch):
    """Makes each device's network call `during`, and gives what each was opened with."""

    def stand_in(during=lambda _: None):
        opened = []
        monkeypatch.setattr(
            worker, "open_translator", lambda _, **how: opened.append(how) or Negative(how["device"], during)
        )
        return opened

    monkeypatch.setattr(worker, "cores", lambda: 2)
    return stand_in


@pytest.fixture
def translate(cgx, tmp_path, small_resnet):
    return lambda *flags: cgx("translate", tmp_path / "in", tmp_path / "out", "--model", small_resnet, *flags)


def save(path, side=8, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)
    Image.fromarray(pixels).save(path)
    return pixels


@pytest.mark.parametrize(("flag", "used"), [("cuda:all", [0, 1, 2]), ("cuda:2, cuda:0", [2, 0])])
def test_every_gpu_works_at_once(translate, stand_in, tmp_path, monkeypatch, flag, used):
    monkeypatch.setattr(target, "gpu_names", lambda: ("stand-in",) * 3)
    monkeypatch.setattr(target, "_torch_device", lambda device, _: device)
    monkeypatch.setattr(pipeline, "NETWORK_PIXELS", 1)  # Each picture has a device to itself.
    monkeypatch.setattr(pipeline, "LEAST_COST", 1)
    together = threading.Barrier(len(used), timeout=20)
    opened = stand_in(lambda _: together.wait())
    pictures = [save(tmp_path / f"in/{seed}.png", seed=seed) for seed in range(6)]
    summary = json.loads(translate("--device", flag, "--json").stdout)
    devices = [f"cuda:{index}" for index in used]
    assert [(how["device"], how["job"].pictures) for how in opened] == [(d, 6 / len(used)) for d in devices]
    assert (summary["device"], summary["precision"]) == (",".join(devices), "fp16")
    for seed, pixels in enumerate(pictures):
        assert np.array_equal(Image.open(tmp_path / f"out/{seed}.png"), 255 - pixels)


@pytest.mark.parametrize(
    ("device", "gpus", "message"),
    [
        ("cuda:0,cuda:0", 2, "different GPUs"),
        ("cpu,cuda:0", 2, "different GPUs"),
        ("cuda:0,", 2, "different GPUs"),
        ("cuda:0,cuda:2", 2, "no device 'cuda:2'"),
        ("cuda:all", 0, "No NVIDIA GPU"),
    ],
)
def test_a_wrong_list_of_gpus_is_refused(translate, monkeypatch, device, gpus, message):
    install_fake_gpus(monkeypatch, [T4] * gpus)
    result = translate("--backend", "ort", "--device", device)
    assert (result.exit_code, message in result.stderr) == (2, True)


@pytest.mark.parametrize("command", ["train", "compare", "bench", "eval"])
@pytest.mark.parametrize("device", ["cuda:0,cuda:1", "cuda:all"])
def test_other_commands_refuse_a_list(cgx, tmp_path, command, device):
    for name in ("trainA", "trainB", "testA", "testB"):
        for seed in range(2):
            save(tmp_path / name / f"{seed}.png", seed=seed)
    result = cgx(command, tmp_path, "--device", device)
    assert (result.exit_code, "Name one, such as cuda:0" in result.stderr) == (2, True), result.stderr


def test_work_starts_before_the_listing_ends(translate, stand_in, tmp_path, monkeypatch):
    save(tmp_path / "in/a/first.png")
    save(tmp_path / "in/z/last.png")
    working, scandir, waits = threading.Event(), os.scandir, []
    stand_in(lambda _: working.set())

    def slow(path):
        if path == tmp_path / "in/z":
            waits.append(working.wait(20))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", slow)
    assert translate("--device", "cpu").exit_code == 0
    assert set(waits) == {True}


def test_memory_does_not_follow_the_number_of_folders(stand_in, small_resnet, tmp_path, monkeypatch):
    """Empty files are the worst case: none opens the manifest, and each is a failure to keep."""
    monkeypatch.setattr(outcomes, "FAILURES_KEPT", 10)
    monkeypatch.setattr(pipeline, "UNREAD_RESULTS", 10)
    monkeypatch.setattr(manifest, "_BYTES_HELD_IN_MEMORY", 1000)
    model, lines = find_model(small_resnet, runs=tmp_path), tmp_path / "lines"

    def peak_bytes(folders):
        for folder in range(folders):
            (tmp_path / f"in/{folder}").mkdir(parents=True, exist_ok=True)
            for index in range(100):
                (tmp_path / f"in/{folder}/{index}.png").touch()
        tracemalloc.start()
        summary = translate_folder(
            tmp_path / "in", tmp_path / "out", model, options.Options(device="cpu"), manifest=lines
        )
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (summary.failed, len(summary.failures)) == (100 * folders, 10)
        assert len(lines.read_text().splitlines()) == 100 * folders
        return peak

    peak_bytes(1)  # For what is imported on the way.
    few = peak_bytes(4)
    assert peak_bytes(30) - few < 2600 * 50  # Less than a file's name would take.


def test_a_mixed_folder_is_caught_beyond_the_stamps_that_are_read(translate, stand_in, tmp_path, monkeypatch):
    monkeypatch.setattr("cyclegan_export.translate.destination.STAMPS_TO_READ", 1)
    stand_in()
    for name in ("a/1.png", "a/2.png", "b/1.png"):
        save(tmp_path / "in" / name)
    translate("--device", "cpu")
    for other in ("a/2.png", "b/1.png"):
        translate("--device", "cpu", "--overwrite")
        translate("--device", "cpu", "--overwrite", "--size", 4, "--include", other)
        assert "made with --size 4" in translate("--device", "cpu").stderr


@pytest.mark.parametrize(
    ("text", "size"), [("20GB", 20 * 10**9), ("20G", 20 * 10**9), ("20.5 GiB", 41 * 2**29)]
)
def test_the_cap_reaches_the_network_and_not_the_stamp(translate, stand_in, tmp_path, text, size):
    opened = stand_in()
    save(tmp_path / "in/a.png")
    translate("--device", "cpu", "--max-memory", text)
    assert opened[0]["max_memory"] == size
    assert "1 skipped" in translate("--device", "cpu").stdout


@pytest.mark.parametrize("text", ["2", "0GB", "-1GB", "lots", ""])
def test_a_cap_that_is_no_size_is_refused(translate, text):
    assert "such as 2GB" in translate("--max-memory", text).stderr


def test_under_a_cap_a_large_picture_goes_alone_or_is_refused(translate, stand_in, tmp_path, monkeypatch):
    monkeypatch.setattr(footprint, "resident_bytes", lambda: 1_000_000)
    monkeypatch.setattr(worker.Worker, "_admit", lambda *_: None)  # The stand-in takes no memory.
    events, read_frame, write_picture = [], conversion.read_frame, steps.write_picture
    monkeypatch.setattr(
        conversion, "read_frame", lambda f, *rest: events.append(f.width) or read_frame(f, *rest)
    )
    monkeypatch.setattr(
        steps, "write_picture", lambda to, p, stamp: (write_picture(to, p, stamp), events.append(-len(p)))
    )
    stand_in(lambda _: time.sleep(0.01))
    for index, side in enumerate([8, 8, 100, 8, 8, 101, 102, 8, 400]):
        save(tmp_path / f"in/{index}.png", side)
    result = translate("--device", "cpu", "--max-memory", "2MB")
    assert "8.png: reading and writing it need more memory" in result.stderr
    assert 400 not in events
    for side in (100, 101, 102):
        at = events.index(side)
        assert (sum(events[:at]), events[at + 1]) == (0, -side)


def test_the_backend_is_fitted_to_the_files_that_are_left(stand_in, small_resnet, tmp_path):
    opened = stand_in()
    for day, count in ("monday", 6), ("tuesday", 5), ("monday", 8):
        for index in range(count):
            save(tmp_path / day / f"{day}{index}.png")
        translate_folder(tmp_path / day, tmp_path / "out", small_resnet)
    assert [how["job"].pictures for how in opened] == [6, 5, 2]


def test_a_folder_job_finds_a_run_and_its_direction(stand_in, small_resnet, tmp_path):
    stand_in()
    save(tmp_path / "in/a.png")
    (run := tmp_path / "runs/faces").mkdir(parents=True)
    for direction in "ab", "ba":
        (run / f"{direction}.safetensors").write_bytes(small_resnet.read_bytes())
    summary = translate_folder(tmp_path / "in", tmp_path / "out", direction="ba", runs=run.parent)
    assert (summary.model, summary.direction, summary.translated) == ("faces", "ba", 1)


def test_no_room_for_held_manifest_lines_stops_the_job(translate, stand_in, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    stand_in()
    save(tmp_path / "in/a.png")
    flags = "--manifest", tmp_path / "lines.jsonl"
    assert translate(*flags).exit_code == 0
    before = flags[1].read_text()
    monkeypatch.setattr(manifest.SpooledTemporaryFile, "writelines", full)
    result = translate(*flags)
    assert (result.exit_code, "Make room" in result.stderr, flags[1].read_text()) == (1, True, before)


def test_a_long_job_is_planned_for_its_usual_size_and_not_its_first(
    stand_in, translate, tmp_path, monkeypatch
):
    monkeypatch.setattr(worker, "SECONDS_TO_SAMPLE", 60)
    for number, side in enumerate([8, 8, 8, 200, *[24] * 16]):
        save(tmp_path / f"in/{number:02}.png", side, seed=number)
    opened = stand_in()
    assert translate().exit_code == 0
    assert [(how["job"].pictures, how["job"].pixels) for how in opened] == [(20, 24 * 24)]
