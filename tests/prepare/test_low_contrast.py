"""Property: on any CPU backend, a low-contrast image is within 1 level of PyTorch in float64."""

import copy
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from cyclegan_export.backends.ort_backend import OrtBackend
from cyclegan_export.errors import CheckError
from cyclegan_export.models.card import Card
from cyclegan_export.models.spec import ResnetSpec
from cyclegan_export.models.weights import build_generator, load_generator, save_weights
from cyclegan_export.pieces.resident import Room
from cyclegan_export.prepare.find import find_model
from cyclegan_export.prepare.parity import check_once
from cyclegan_export.prepare.pieced import open_pieces
from cyclegan_export.prepare.target import Target
from cyclegan_export.progress import SILENT

pytestmark = pytest.mark.filterwarnings("ignore")

SIZE_MULTIPLE = 8
NATIVE_MODELS = "small_resnet", "small_unet", "zero_padded_resnet"


class Skip(nn.Sequential):
    def __init__(self, merge, *layers):
        super().__init__(*layers)
        self.merge = merge

    def forward(self, features):
        return self.merge(features, super().forward(features))


class SpelledOutNorm(nn.Module):
    def __init__(self, _channels):
        super().__init__()

    def forward(self, features):
        centered = features - features.mean((2, 3), keepdim=True)
        return centered / (centered.pow(2).mean((2, 3), keepdim=True) + 1e-5).sqrt()


def build_resnet(width, norm=nn.InstanceNorm2d, pad=nn.ReflectionPad2d):
    def add_norm(conv):
        return conv, norm(conv.out_channels), nn.ReLU()

    trunk = 4 * width
    return nn.Sequential(
        *(pad(3), *add_norm(nn.Conv2d(3, width, 7)), *add_norm(nn.Conv2d(width, trunk, 3, 2, 1))),
        Skip(torch.add, pad(1), *add_norm(nn.Conv2d(trunk, trunk, 3))),
        *(*add_norm(nn.ConvTranspose2d(trunk, width, 3, 2, 1, 1)), pad(3), nn.Conv2d(width, 3, 7), nn.Tanh()),
    )


def build_unet():
    inner = Skip(
        lambda *features: torch.cat(features, 1),
        *(nn.LeakyReLU(0.2), nn.Conv2d(8, 16, 4, 2, 1), nn.InstanceNorm2d(16)),
        *(nn.ReLU(), nn.ConvTranspose2d(16, 8, 4, 2, 1), nn.InstanceNorm2d(8)),
    )
    return nn.Sequential(
        nn.Conv2d(3, 8, 4, 2, 1), inner, nn.ReLU(), nn.ConvTranspose2d(16, 3, 4, 2, 1), nn.Tanh()
    )


THIRD_PARTY_BUILDERS = {
    "resnet.onnx": lambda: build_resnet(12),  # Wide enough for Winograd.
    "zero-padded.onnx": lambda: build_resnet(4, pad=nn.ZeroPad2d),
    "spelled-out.onnx": lambda: build_resnet(4, SpelledOutNorm),
    "group-norm.onnx": lambda: build_resnet(4, lambda channels: nn.GroupNorm(4, channels)),
    "unet.onnx": build_unet,
}


@pytest.fixture(scope="module")
def zero_padded_resnet(tmp_path_factory):
    torch.manual_seed(0)
    spec = ResnetSpec(width=4, blocks=1, padding="zeros", affine=True)
    weights = build_generator(spec).state_dict()
    weights |= {
        key: tensor + torch.randn_like(tensor) / 3 for key, tensor in weights.items() if ".norm." in key
    }
    path = tmp_path_factory.mktemp("model") / "ab.safetensors"
    save_weights(path, weights, Card(spec))
    return path


def export_third_party_model(name, directory):
    """Return a seeded network and its ONNX file."""
    torch.manual_seed(0)
    network, path = THIRD_PARTY_BUILDERS[name]().eval(), directory / name
    axes = {"x": {0: "N", 2: "H", 3: "W"}}
    torch.onnx.export(
        network, torch.zeros(1, 3, 32, 32), path, input_names=["x"], dynamic_axes=axes, dynamo=False
    )
    return network, path


def make_image(random, min_side, max_side, background):
    """A uniform image, with one pixel, a rectangle or random pixels 1 level brighter."""
    height, width = random.integers(min_side, max_side, 2) // SIZE_MULTIPLE * SIZE_MULTIPLE
    image = np.full((height, width, 3), background, np.uint8)
    top, left = random.integers(height), random.integers(width)
    regions = np.s_[top, left], np.s_[top : top + 9, left : left + 30], random.random((height, width)) < 0.5
    image[regions[random.integers(len(regions))]] += 1
    return image


def run_network(network, image, dtype):
    """The unrounded output levels."""
    features = torch.tensor(image[None]).permute(0, 3, 1, 2).to(dtype) / 127.5 - 1
    with torch.no_grad():
        output = copy.deepcopy(network).to(dtype)(features)
    return (output[0].permute(1, 2, 0).double().numpy() + 1) * 127.5


@dataclass
class Case:
    model_path: Path
    images: list
    expected: list

    def assert_outputs_match(self, outputs):
        errors = [
            np.abs(actual - expected).max() for actual, expected in zip(outputs, self.expected, strict=True)
        ]
        assert max(errors) <= 1, errors


@pytest.fixture(scope="module")
def get_case(request, tmp_path_factory):
    cases = {}

    def get(name):
        if name not in cases:
            if name in NATIVE_MODELS:
                path = request.getfixturevalue(name)
                network = load_generator(path)
            else:
                network, path = export_third_party_model(name, tmp_path_factory.mktemp("model"))
            random = np.random.default_rng(zlib.crc32(name.encode()))
            backgrounds = 0, 254, random.integers(1, 254, 3), random.integers(1, 254)
            images = [make_image(random, 24, 200, background) for background in backgrounds]
            large = np.full((400, 384, 3), random.choice([0, 254]), np.uint8)
            large[random.integers(400), random.integers(384)] += 1
            images.append(large)
            expected = [run_network(network, image, torch.float64).round() for image in images]
            cases[name] = Case(path, images, expected)
        return cases[name]

    return get


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, backend) for name in NATIVE_MODELS for backend in ("torch", "ort", "openvino")]
    + [(name, backend) for name in THIRD_PARTY_BUILDERS for backend in ("ort", "openvino")],
)
def test_shuffled_directory_matches_float64(cgx, get_case, tmp_path, name, backend):
    if backend == "openvino":
        pytest.importorskip("openvino")
    case, source, destination = get_case(name), tmp_path / "source", tmp_path / "destination"
    order = np.random.default_rng(zlib.crc32((name + backend).encode())).permutation(len(case.images))
    source.mkdir()
    for index, image in zip(order, case.images, strict=True):
        Image.fromarray(image).save(source / f"{index}.png")
    flags = "--model", case.model_path, "--size", "native", "--backend", backend, "--device", "cpu"
    result = cgx("translate", source, destination, *flags)
    assert (result.exit_code, "Warning" in result.stderr) == (0, False), result.stderr
    case.assert_outputs_match(np.array(Image.open(destination / f"{index}.png")) for index in order)


@pytest.mark.parametrize(
    ("name", "backend"),
    [("zero_padded_resnet", "torch")]
    + [(name, "ort") for name in (*NATIVE_MODELS, *THIRD_PARTY_BUILDERS) if name != "group-norm.onnx"],
)
def test_tiled_inference_matches_float64(get_case, tmp_path, name, backend):
    case = get_case(name)
    tiled = open_pieces(find_model(case.model_path, runs=tmp_path), Target(backend, "cpu", ("fp32",)), SILENT)
    case.assert_outputs_match(tiled.translate(image, Room(2, 1 << 20, 1 << 30)) for image in case.images)


def test_parity_check_rejects_unstable_norms(get_case, tmp_path):
    model = find_model(get_case("resnet.onnx").model_path, runs=tmp_path)
    with pytest.raises(CheckError, match="fp32 allows 1"):
        check_once(OrtBackend(model.path), model, "fp32", "cpu", tmp_path)


@pytest.mark.parametrize("backend", ["ort", "openvino"])
def test_fixed_size_group_norm_matches_float64(cgx, tmp_path, backend):
    """Its batch size and image size are constants, so cgx wraps it in a Scan and in two Resize nodes."""
    if backend == "openvino":
        pytest.importorskip("openvino")
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 1), nn.Flatten(0), nn.Unflatten(0, (1, 8, 64, 64)), nn.GroupNorm(2, 8)
    network = nn.Sequential(*layers, nn.Conv2d(8, 3, 3, padding=1), nn.Tanh()).eval()
    torch.onnx.export(network, torch.zeros(1, 3, 64, 64), tmp_path / "fixed.onnx", dynamo=False)
    image = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    Image.fromarray(image).save(tmp_path / "image.png")
    flags = "--model", tmp_path / "fixed.onnx", "--backend", backend, "--device", "cpu"
    result = cgx("translate", tmp_path / "image.png", tmp_path / "out", *flags)
    assert (result.exit_code, "tuned graph" in result.stderr) == (0, False), result.stderr
    actual = np.array(Image.open(tmp_path / "out/image.png"))
    assert np.abs(actual - run_network(network, image, torch.float64).round()).max() <= 1
