"""Codec processes, with a fake network in place of a GPU's."""

import json
import os
import signal
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image

from cyclegan_export.errors import DeviceMemoryError
from cyclegan_export.prepare.plan import Plan
from cyclegan_export.translate import codec_pool, folder, worker
from cyclegan_export.translate.options import Options
from tests.fake_gpus import T4, install_fake_gpus
from tests.translate.test_worker import Negative, save


@pytest.fixture
def translate(cgx, tmp_path, small_resnet, monkeypatch):
    """Runs `cgx translate` with two codec processes. The network calls `on_batch`, then inverts."""

    def translate(*flags, on_batch=lambda pixels: None):
        network = Negative("cpu", on_batch)
        network.plan = Plan(2, 1, 1 << 21, 8)
        monkeypatch.setattr(worker, "open_translator", lambda *_, **__: network)
        return cgx("translate", tmp_path / "in", tmp_path / "out", "--model", small_resnet, "--json", *flags)

    monkeypatch.setattr(folder, "count_codec_processes", lambda *_: 2)
    yield translate
    assert not list_codec_processes()


def list_codec_processes():
    return [child for child in psutil.Process().children() if "codec_process" in " ".join(child.cmdline())]


def save_images(directory, count):
    return [save(directory / f"{seed:03}.png", 8 + seed % 3, seed) for seed in range(count)]


def test_every_image_gets_its_own_result_and_a_rerun_skips_them(translate, tmp_path):
    images, batch_sizes = save_images(tmp_path / "in", 150), []
    (tmp_path / "in/damaged.png").write_bytes(b"junk")
    result = translate(
        "--manifest", tmp_path / "log", on_batch=lambda pixels: batch_sizes.append(len(pixels))
    )
    summary = json.loads(result.stdout)
    assert (result.exit_code, summary["translated"], summary["failed"]) == (1, 150, 1)
    assert len((tmp_path / "log").read_text().splitlines()) == 151
    assert (sum(batch_sizes), max(batch_sizes)) == (150, 8)
    for seed, pixels in enumerate(images):
        assert np.array_equal(Image.open(tmp_path / f"out/{seed:03}.png"), 255 - pixels)
    summary = json.loads(translate().stdout)
    assert (summary["skipped"], summary["translated"], summary["backend"]) == (150, 0, None)


def test_a_batch_that_does_not_fit_fails_only_its_images(translate, tmp_path):
    def reject_large_images(pixels):
        if pixels.shape[1] == 10:
            raise DeviceMemoryError

    save_images(tmp_path / "in", 30)
    summary = json.loads(translate(on_batch=reject_large_images).stdout)
    assert (summary["translated"], summary["failed"]) == (20, 10)
    assert "at 10x10 it does not fit in memory" in summary["failures"][0]["reason"]


def test_frames_beyond_a_process_memory_share_are_translated_once_by_the_parent(
    translate, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(
        "from cyclegan_export.prepare import memory\nmemory.default_cap = lambda: 25 * 10_000"
    )
    monkeypatch.syspath_prepend(tmp_path)
    pages = [Image.fromarray(save(tmp_path / "page.png", side, side)) for side in (8, 64, 9)]
    (tmp_path / "in").mkdir()
    pages[0].save(tmp_path / "in/stack.tif", save_all=True, append_images=pages[1:])
    deferred, defer_source = [], codec_pool.CodecPool.defer_source
    monkeypatch.setattr(
        codec_pool.CodecPool,
        "defer_source",
        lambda pool, source, count: deferred.append(count) or defer_source(pool, source, count),
    )
    summary = json.loads(translate().stdout)
    assert (deferred, summary["translated"], summary["skipped"]) == ([1], 3, 0)
    for number, page in enumerate(pages, 1):
        assert np.array_equal(Image.open(tmp_path / f"out/stack-{number:04}.png"), 255 - np.asarray(page))


def test_an_internal_error_keeps_its_type(translate, tmp_path):
    save_images(tmp_path / "in", 100)
    with pytest.raises(ZeroDivisionError):
        translate(on_batch=lambda pixels: 1 / 0)


def test_a_killed_process_stops_the_job_with_status_1(translate, tmp_path):
    def kill_processes(pixels):
        with suppress(psutil.NoSuchProcess):  # Another batch's call may have killed them already.
            for process in list_codec_processes():
                process.kill()

    save_images(tmp_path / "in", 100)
    result = translate(on_batch=kill_processes)
    assert (result.exit_code, "A codec process was killed" in result.stderr) == (1, True)


def test_after_ctrl_c_the_manifest_lists_exactly_the_outputs(translate, tmp_path, request):
    batch_count = iter(range(1000))

    def interrupt_once(pixels):
        if next(batch_count) == 6:
            os.kill(os.getpid(), signal.SIGINT)

    save_images(tmp_path / "in", 400)
    # A test run that was started in the background ignores SIGINT.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    assert translate("--manifest", tmp_path / "log", on_batch=interrupt_once).exit_code != 0
    listed = {json.loads(line)["output"] for line in (tmp_path / "log").read_text().splitlines()}
    assert 0 < len(listed) < 400
    assert listed == set(map(str, (tmp_path / "out").iterdir()))


@pytest.mark.parametrize(
    ("gpu_count", "options", "cpu_count", "file_count", "expected"),
    [
        (1, Options(), 16, 10_000, 15),
        (1, Options(), 128, 10_000, 16),
        (2, Options(device="cuda:all"), 128, 10_000, 32),
        (0, Options(), 16, 10_000, 0),
        (1, Options(device="cpu"), 16, 10_000, 0),
        (1, Options(max_memory=10**10), 16, 10_000, 0),
        (1, Options(), 2, 10_000, 0),
        (1, Options(), 16, 100, 0),
    ],
)
def test_only_a_long_gpu_job_gets_processes(gpu_count, options, cpu_count, file_count, expected, monkeypatch):
    install_fake_gpus(monkeypatch, [T4] * gpu_count)
    fake_worker = SimpleNamespace(options=options, model=None, cores=cpu_count, files_left=lambda: file_count)
    assert codec_pool.count_codec_processes(fake_worker) == expected
    install_fake_gpus(monkeypatch, [T4._replace(capability=(6, 1))] * gpu_count)
    if options.device == "auto":  # It runs on the CPU then.
        assert codec_pool.count_codec_processes(fake_worker) == 0
