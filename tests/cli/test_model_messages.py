"""What the commands say about the model in use: an unfinished run, and advice on the size."""

import os
import shutil
import subprocess
import sys
import tarfile
import threading
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

import cyclegan_export
from cyclegan_export.images.scale import Scale
from cyclegan_export.models.spec import ResnetSpec

RELEASED_RUN = Path(__file__).parents[1] / "released/0.1.0/run.tar.xz"


def extract_released_run(directory):
    with tarfile.open(RELEASED_RUN) as archive:
        archive.extractall(directory, filter="data")


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    for domain in ("trainA", "trainB"):
        (directory / domain).mkdir()
        for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (4, 20, 20, 3), np.uint8)):
            Image.fromarray(pixels).save(directory / domain / f"{index}.png")
    return directory


@pytest.fixture(scope="module")
def runs(tmp_path_factory, images):
    """A finished run of release 0.1.0, and a newer one of 100,000 steps that is paused after a few."""
    directory, stop = tmp_path_factory.mktemp("runs"), threading.Event()
    extract_released_run(directory / "finished")
    (directory / "finished/recipe.toml").write_text(
        "# 6 steps in all.\nsteps = 0\n"
    )  # It was saved at step 6.
    for path in directory.glob("finished/*"):
        os.utime(path, (1000, 1000))

    class PauseEarly(cyclegan_export.Progress):
        def update(self, done, total, detail=""):
            if total == 100_000 and done >= 2:
                stop.set()

    settings = {"width": 2, "blocks": 1, "discriminator_width": 2, "discriminator_halvings": 2}
    settings |= {"load_size": 16, "crop_size": 16, "batch_size": 2, "held_out": 0}
    settings |= {"epochs": 25_000, "decay_epochs": 25_000, "steps": 0, "compile": "off", "precision": "fp32"}
    outcome = cyclegan_export.train_model(
        images, name="paused", runs=directory, settings=settings, stop=stop, progress=PauseEarly()
    )
    assert not outcome.finished
    return directory


@pytest.fixture(scope="module")
def paused_step(runs):
    return torch.load(runs / "paused/state.pt", weights_only=True)["trainer"]["steps_done"]


def test_first_line_of_translate_says_that_the_default_run_is_unfinished(
    cgx, runs, paused_step, images, tmp_path
):
    result = cgx("translate", images / "trainA", tmp_path, "--runs", runs, "--backend", "torch")
    first_line, warning = result.stderr.splitlines()
    assert first_line.startswith(
        f"Model paused (ab), unfinished at step {paused_step} of 100,000, backend torch"
    )
    assert warning.endswith("name the model finished.")


@pytest.mark.parametrize(
    "command", ["export --no-engine --direction ab", "compare --backend torch --pictures 1"]
)
def test_first_line_of_other_commands_says_so_too(cgx, runs, paused_step, command):
    first_line = cgx(*command.split(), "--runs", runs).stderr.splitlines()[0]
    assert f"paused, is unfinished: it is at step {paused_step} of 100,000." in first_line


def test_finished_run_gives_no_warning(runs, tmp_path):
    shutil.copytree(runs / "finished", tmp_path / "finished")
    progress = Mock()
    assert cyclegan_export.find_model(runs=tmp_path, progress=progress).unfinished is None
    progress.warn.assert_not_called()


@pytest.mark.parametrize("recipe", [None, "epochs = 5\nsteps = 10\n"], ids=["as saved", "without its header"])
def test_released_run_is_checked_without_importing_torch(tmp_path, recipe):
    extract_released_run(tmp_path / "old")
    if recipe:
        (tmp_path / "old/recipe.toml").write_text(recipe)
    script = "import sys, cyclegan_export as cgx; print(cgx.find_model().unfinished, 'torch' in sys.modules)"
    environment = os.environ | {"CGX_RUNS": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output == "step 6 of 10 False\n"


@pytest.mark.parametrize(("scale", "size"), [(Scale(8), "auto"), (Scale(16), 8), (None, 8)])
def test_native_size_is_advised_only_without_a_training_scale(
    cgx, make_weights, images, tmp_path, scale, size
):
    model = make_weights(ResnetSpec(width=2, blocks=1), scale=scale)
    result = cgx(
        "translate", images / "trainA", tmp_path, "--model", model, "--size", size, "--backend", "torch"
    )
    assert "4 reduced to size 8; " in result.stdout
    assert ("--size native" in result.stdout) == (scale is None)
