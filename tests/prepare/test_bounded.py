"""A translator under a memory cap."""

import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.errors import DeviceMemoryError, PictureError, UsageError
from cyclegan_export.pieces.sweep import Pieces
from cyclegan_export.prepare import allowance, target, translator
from cyclegan_export.prepare.find import find_model
from cyclegan_export.prepare.parity import probe
from cyclegan_export.prepare.plan import Job
from cyclegan_export.prepare.translator import open_translator

SMALL, LARGE = probe("cat.jpg", 40, 50, 3)[None], probe("cat.jpg", 331, 402, 3)[None]
needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="needs the openvino extra")


@pytest.fixture
def model(small_resnet, tmp_path):
    return find_model(small_resnet, runs=tmp_path)


@pytest.fixture
def tight_cap(monkeypatch):
    """A cap under which LARGE does not fit whole, whatever this process holds by now."""
    monkeypatch.setattr(allowance, "resident_bytes", lambda: 10**8)
    monkeypatch.setattr(allowance, "TORCH_BYTES", 0)
    return 255 * 10**6


@pytest.fixture
def in_pieces(monkeypatch):
    """The sizes of the pictures that have gone in pieces."""
    sizes, translate = [], Pieces.translate
    monkeypatch.setattr(Pieces, "translate", lambda *a: sizes.append(a[1].shape[:2]) or translate(*a))
    return sizes


def assert_right(model, result, pixels):
    assert np.abs(result.astype(int) - TorchBackend(model.path)(pixels)).max() <= 1


@pytest.mark.parametrize("backend", ["ort", "torch"])
def test_only_what_does_not_fit_goes_in_pieces(model, tight_cap, in_pieces, backend):
    opened = open_translator(model, backend=backend, device="cpu", max_memory=tight_cap, job=Job(9, 2000))
    batches = [SMALL, np.concatenate([LARGE, ~LARGE]), SMALL.repeat(70, axis=0), LARGE[:, ::-1].copy(), SMALL]
    with ThreadPoolExecutor(4) as threads:
        for result, batch in zip(threads.map(opened, batches), batches, strict=True):
            assert_right(model, result, batch)
    assert in_pieces.count((331, 402)) == 3
    assert (40, 50) not in in_pieces


def test_a_picture_that_the_device_refuses_goes_in_pieces(model, in_pieces, monkeypatch):
    full = Mock(side_effect=DeviceMemoryError)
    monkeypatch.setattr(translator, "_open_checked", lambda *_: full)
    opened = open_translator(model, backend="ort", device="cpu")
    for _ in range(2):
        assert_right(model, opened(SMALL), SMALL)
    assert (in_pieces.count((40, 50)), full.call_count) == (2, 1)


@needs_openvino
def test_openvino_by_name_rejects_an_image_that_needs_tiling(model, tight_cap):
    capped = {"device": "cpu", "max_memory": tight_cap}
    with pytest.raises(PictureError, match=r"402x331 .*--backend ort.*--max-memory of (\d+) MB") as refusal:
        open_translator(model, backend="openvino", **capped)(LARGE)
    enough = int(re.search(r"(\d+) MB", str(refusal.value))[1]) * 10**6
    opened = open_translator(model, backend="openvino", device="cpu", max_memory=enough)
    assert_right(model, opened(LARGE), LARGE)


@needs_openvino
def test_auto_in_bf16_keeps_torch_out_of_its_pieces(model, tight_cap, in_pieces, monkeypatch):
    monkeypatch.setattr(target, "_openvino_has_bf16", lambda: True)
    monkeypatch.setattr("cyclegan_export.pieces.on_torch.TorchStage", Mock(side_effect=AssertionError))
    job = Job(9, LARGE[..., 0].size)
    opened = open_translator(model, device="cpu", precision="bf16", job=job, max_memory=tight_cap)
    assert_right(model, opened(LARGE), LARGE)
    assert (331, 402) in in_pieces


def test_a_cap_that_cannot_be_met_names_the_least_that_will(model, tight_cap, in_pieces):
    settings = {"backend": "ort", "device": "cpu", "job": Job(1, LARGE[..., 0].size)}
    with pytest.raises(UsageError, match="--max-memory is too low") as refusal:
        open_translator(model, max_memory=10**6, **settings)
    least = int(re.search(r"(\d+) MB", str(refusal.value))[1]) * 10**6
    with pytest.raises(UsageError):
        open_translator(model, max_memory=least - 2 * 10**7, **settings)
    opened = open_translator(model, max_memory=least, **settings)
    assert_right(model, opened(LARGE), LARGE)
    with pytest.raises(PictureError, match=r"at 9000x8000 it needs a --max-memory of 7\d0 MB"):
        opened(np.broadcast_to(np.uint8(0), (1, 8000, 9000, 3)))


def test_the_command_refuses_from_the_header_with_a_cap_that_covers_the_codecs(
    cgx, model, tight_cap, tmp_path
):
    Image.new("RGB", (5000, 4000), "teal").save(tmp_path / "wide.png", compress_level=1)
    words = ["translate", tmp_path / "wide.png", tmp_path / "out", "--model", model.source, "--device", "cpu"]
    too_low, model_alone = (cgx(*words, "--max-memory", cap) for cap in ("1MB", "260MB"))
    assert (too_low.exit_code, model_alone.exit_code) == (2, 1)
    # Reading takes 13 bytes a pixel, on top of 200 MB.
    assert "need 470 MB" in too_low.stderr
    assert "at 5000x4000 it needs a --max-memory of 470 MB" in model_alone.stderr
    assert not (tmp_path / "out").exists()


def test_a_stopped_picture_ends_early_and_leaves_no_threads(model, tight_cap):
    opened = open_translator(model, backend="ort", device="cpu", max_memory=tight_cap)
    opened.stop()
    with pytest.raises(PictureError, match="stopped"):
        opened(LARGE)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("cgx_piece")]


PEAK = """
import atexit, sys
from cyclegan_export.cli.main import cgx
atexit.register(lambda: print(open("/proc/self/status").read(), "torch" in sys.modules))
cgx()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_whole_process_stays_under_the_cap(model, tight_cap, tmp_path):
    open_translator(model, backend="ort", device="cpu", max_memory=tight_cap)(LARGE)  # Warms the cache.
    (tmp_path / "in").mkdir()
    for side in 1400, 1401:  # Whole, each would take 550 MB.
        Image.fromarray(probe("cat.jpg", side, side, 3)).save(tmp_path / f"in/{side}.jpg")
    words = ["translate", "in", "out", "--model", model.source, "--size", "native", "--max-memory", "300MB"]
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run([sys.executable, "-c", PEAK, *words], cwd=tmp_path, env=hidden, capture_output=True)
    assert run.returncode == 0, run.stderr
    assert int(re.search(rb"VmHWM:\s*(\d+)", run.stdout)[1]) * 1024 < 300e6
    assert run.stdout.endswith(b"False\n")
    assert Image.open(tmp_path / "out/1401.png").size == (1401, 1401)
