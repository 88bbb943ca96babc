"""Weights and a paused run that each release saved, with the pictures that it made from them.

A new format version gets a new folder. The files of an old one are never made again.
The end of 0.1.0's run is from 0.1.0's code, with each norm's gradient made contiguous: see `InstanceNorm`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

from cyclegan_export.models.weights import load_generator

# Kept as files, since a run knows its pictures by their bytes, and Pillow's PNGs change between releases.
SQUARES = Path(__file__).with_name("squares")


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def run(release, tmp_path):
    """A ResNet's run, paused at step 6 of 10."""
    shutil.unpack_archive(release / "run.tar.xz", tmp_path / "runs/squares")
    return tmp_path / "runs/squares"


@pytest.fixture
def distance(cgx, release, tmp_path):
    """How far a model's translation of the probe is from a recorded one, at each pixel."""

    def measure(weights, recorded):
        flags = "--model", weights, "--size", "native", "--backend", "torch", "--device", "cpu", "--overwrite"
        assert cgx("translate", SQUARES / "probe.png", tmp_path / "out", *flags).exit_code == 0
        ours, theirs = (
            np.asarray(Image.open(file), int) for file in (tmp_path / "out/probe.png", release / recorded)
        )
        return abs(ours - theirs)

    return measure


@pytest.mark.parametrize("recorded", ["run-ab.png", "run-ba.png", "unet.png"])
def test_weights_open_whole_and_give_the_recorded_pixels(cgx, release, run, distance, recorded):
    weights = release / "unet.safetensors" if recorded == "unet.png" else run / f"{recorded[4:6]}.safetensors"
    saved, loaded = load_file(weights), load_generator(weights).state_dict()
    assert sum(tensor.numel() for tensor in loaded.values()) == sum(t.numel() for t in saved.values())
    [facts] = json.loads(cgx("info", weights, "--json").stdout)["generators"]
    assert facts["scale"] == {"pixels": 16, "side": "short"}
    assert facts["origin"]["trained_by"] == f"cgx {release.name}"
    assert distance(weights, recorded).max() <= 1


def test_the_run_resumes_to_the_end_that_its_release_reached(cgx, run, distance):
    assert distance(run / "ab.safetensors", "run-finished-ab.png").mean() > 15
    result = cgx("train", SQUARES, "--runs", run.parent, "--device", "cpu")
    assert result.exit_code == 0, result.stderr
    assert "Resuming at step 6" in result.stderr
    assert "Finished at step 10" in result.stderr
    # Another CPU rounds otherwise, and four steps of Adam magnify that.
    assert distance(run / "ab.safetensors", "run-finished-ab.png").mean() < 1
