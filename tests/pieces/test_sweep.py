import random

import numpy as np
import pytest
import torch

from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.models.card import Card
from cyclegan_export.models.spec import ResnetSpec, UnetSpec
from cyclegan_export.models.weights import build_generator, save_weights
from cyclegan_export.pieces.moments import mean_and_variance, sums
from cyclegan_export.pieces.resident import Room
from cyclegan_export.prepare.find import find_model
from cyclegan_export.prepare.parity import probe
from cyclegan_export.prepare.pieced import open_pieces
from cyclegan_export.prepare.target import Target
from cyclegan_export.progress import Progress

# The first and the last are wide enough for Winograd.
SPECS = {
    "resnet": ResnetSpec(width=12, blocks=2),
    "blurred": ResnetSpec(
        width=4,
        blocks=1,
        padding="zeros",
        downsample="blur",
        upsample="bilinear",
        separable=True,
        affine=True,
    ),
    "nearest": ResnetSpec(in_channels=1, width=4, blocks=1, down_padding="reflect", upsample="nearest"),
    "unet": UnetSpec(width=24, levels=4, affine=True),
}


class NoWarnings(Progress):
    def warn(self, message):
        pytest.fail(message)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    found = {}
    for name, spec in SPECS.items():
        torch.manual_seed(0)
        weights = build_generator(spec).state_dict()
        for key in (key for key in weights if ".norm." in key):
            weights[key] += torch.randn_like(weights[key]) / 3
        path = tmp_path_factory.mktemp(name) / "ab.safetensors"
        save_weights(path, weights, Card(spec))
        found[name] = find_model(path, runs=path.parent)
    return found


def levels_off(model, pieces, picture, room):
    return np.abs(
        pieces.translate(picture, room).astype(int) - TorchBackend(model.path)(picture[None])[0]
    ).max()


@pytest.mark.parametrize("backend", ["ort", "torch"])
@pytest.mark.parametrize("name", SPECS)
def test_pieces_give_the_whole_picture_at_any_size_in_any_room(models, caplog, name, backend):
    model, chance = models[name], random.Random(name + backend)
    pieces = open_pieces(model, Target(backend, "cpu", ("fp32",)), NoWarnings())
    assert not [record for record in caplog.records if record.name.startswith("onnx")]
    sizes = [(1, 301), (263, 3), *((chance.randint(33, 190), chance.randint(33, 190)) for _ in range(4))]
    for height, width in sizes:
        picture = probe("coffee.jpg", height, width, model.in_channels)
        picture[: chance.randint(0, height // 2)] = 255  # So that no window's statistics are the picture's.
        room = Room(chance.randint(1, 3), chance.choice([1, 1 << 16]), chance.choice([0, 1 << 18, 1 << 30]))
        assert levels_off(model, pieces, picture, room) <= 1, (height, width, room)


@pytest.mark.parametrize("backend", ["ort", "torch"])
def test_a_faint_picture_keeps_its_detail(models, backend):
    pieces = open_pieces(models["resnet"], Target(backend, "cpu", ("fp32",)), NoWarnings())
    page = np.full((150, 131, 3), 250, np.uint8)
    page[40:47, 20:90] = 249
    assert levels_off(models["resnet"], pieces, page, Room(1, 1 << 16, 0)) <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["ort", "torch"])
@pytest.mark.parametrize("name", SPECS)
def test_pieces_on_a_gpu(models, name, backend):
    pieces = open_pieces(models[name], Target(backend, "cuda:0", ("fp32",)), NoWarnings())
    picture = probe("coffee.jpg", 301, 203, models[name].in_channels)
    assert levels_off(models[name], pieces, picture, Room(2, 1 << 18, 1 << 20)) <= 1


def test_statistics_survive_a_mean_far_above_the_spread():
    cells = (1000 + np.random.default_rng(0).normal(0, 0.01, (600, 500, 2))).astype(np.float32)
    mean, variance = mean_and_variance(sums(part.copy()) for part in np.array_split(cells, 3))
    np.testing.assert_allclose(mean, cells.mean((0, 1), dtype=np.float64), rtol=1e-10)
    np.testing.assert_allclose(variance, cells.var((0, 1), dtype=np.float64), rtol=1e-4)
