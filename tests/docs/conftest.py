"""The folder in which the manual's examples run, and what keeps them cheap."""

import shutil
import socket
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from cyclegan_export import bundled, export_model
from cyclegan_export.measure import bench, compare
from cyclegan_export.measure.visit import Visit
from cyclegan_export.quality import features
from cyclegan_export.train import loop
from cyclegan_export.train.recipe import PRESETS
from cyclegan_export.train.run import Run
from tests.models.foreign.conftest import LAYOUTS, expand
from tests.train.conftest import TINY

# An example that needs another name adds it here.
FOLDERS = ["selfies", "horses", "zebras", "photos", "paintings", "my-photos", "scans"]
DATA_SETS = ["data", "horse2zebra", "datasets/horse2zebra"]
RUNS = ["faces", "selfies", "selfie2anime", "horse2zebra", "horse2zebra/best"]
CHECKPOINTS = ["latest_net_G_A.pth", *(f"junyanz/checkpoints/horse2zebra/latest_net_G_{d}.pth" for d in "AB")]


@pytest.fixture(scope="session")
def furnished(tmp_path_factory, small_resnet):
    """Every model in it is one of two tiny networks, so that few have to be exported."""
    home = tmp_path_factory.mktemp("manual")
    domains = [f"{data}/{part}{side}" for data in DATA_SETS for part in ("train", "test") for side in "AB"]
    random = np.random.default_rng(0)
    for folder in FOLDERS + domains:
        (home / folder).mkdir(parents=True)
        for ending in "1.jpg", "2.jpg", "3.png", "4.tif":
            name = f"{(home / folder).name}{ending}"
            Image.fromarray(random.integers(0, 256, (32, 40, 3), np.uint8)).save(home / folder / name)
    shutil.copy(home / "selfies/selfies1.jpg", home / "photo.jpg")
    shutil.copy(home / "scans/scans4.tif", home / "slide.tif")
    for run in RUNS:
        (home / "checkpoints" / run).mkdir(parents=True)
        for direction in "ab", "ba":
            shutil.copy(small_resnet, home / "checkpoints" / run / f"{direction}.safetensors")
    weights = dict(item for entry in LAYOUTS["junyanz"]["tensors"].split() for item in expand(entry))
    torch.save(weights, home / CHECKPOINTS[0])
    for name in CHECKPOINTS[1:]:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(home / CHECKPOINTS[0], home / name)
    export_model(home / "checkpoints/faces", direction="ab", engine=False)
    return home


@pytest.fixture
def home(furnished, tmp_path, monkeypatch):
    """A fresh copy, as the current folder. Training and timing have their own tests, and are cut short."""
    monkeypatch.chdir(shutil.copytree(furnished, tmp_path / "home"))
    monkeypatch.delenv("CGX_RUNS")
    monkeypatch.setattr(sys, "argv", ["example.py"])
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("An example used the network."))
    monkeypatch.setattr(bundled, "FOLDER", furnished / "checkpoints/selfies")
    monkeypatch.setattr(features, "load_features", lambda *_: _mean_and_spread)

    for name, preset in PRESETS.items():
        monkeypatch.setitem(PRESETS, name, preset | TINY | {"levels": 2, "compile": "off"})
    monkeypatch.setattr(loop, "train", partial(_one_step, loop.train))
    monkeypatch.setattr(Run, "require_unused", lambda _: None)

    monkeypatch.setattr(compare, "TIMED_SECONDS", 0.01)
    monkeypatch.setattr(bench, "visit", lambda *_: Visit(1, 1, [1], 1, None, 1, 1))


def _mean_and_spread(pictures):
    return np.array([[picture.mean() / 100, picture.std() / 100] for picture in pictures])


def _one_step(train, request, *, stop, **others):
    (stop := threading.Event()).set()
    return train(request, stop=stop, **others)
