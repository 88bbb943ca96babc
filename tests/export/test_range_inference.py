"""Value ranges of third-party graphs. The oracle is the PyTorch module, run in float64 on the true ranges."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import cyclegan_export
from cyclegan_export.backends.ort_backend import OrtBackend
from cyclegan_export.errors import ModelError, UsageError
from cyclegan_export.files import digest
from cyclegan_export.prepare.find import find_model

pytestmark = pytest.mark.filterwarnings("ignore")

SIGNED, UNIT, BYTE = (-1, 1), (0, 1), (0, 255)
PIXELS = np.random.default_rng(3).integers(0, 256, (32, 32, 3), np.uint8)
MEAN, STD = (torch.tensor(values).view(3, 1, 1) for values in ([0.49, 0.46, 0.41], [0.23, 0.22, 0.22]))


class Generator(nn.Module):
    """`function(network, x)`, where the network has no norm and so depends on its input's range."""

    def __init__(self, function, input_gain=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.network = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 1))
        self.network[0].weight.data *= 4 * input_gain
        self.function = function

    def forward(self, images):
        return self.function(self.network, images)


def export_graph(generator, directory):
    path = directory / "generator.onnx"
    torch.onnx.export(generator, (torch.zeros(1, 3, 32, 32),), path, dynamo=False, opset_version=18)
    return path


def measure_error(actual, generator, input_range, output_range):
    inputs = torch.tensor(np.interp(PIXELS, BYTE, input_range)).permute(2, 0, 1)[None]
    outputs = copy.deepcopy(generator).double()(inputs)[0].permute(1, 2, 0).detach().numpy()
    expected = np.interp(outputs, output_range, BYTE)
    assert expected.std() > 5
    return np.abs(actual - expected.round()).max()


INFERABLE_GRAPHS = {
    "tanh": (lambda net, x: net(x).tanh(), SIGNED, SIGNED),
    "sigmoid": (lambda net, x: net(x).sigmoid(), UNIT, UNIT),
    "sigmoid and crop": (lambda net, x: net(nn.ZeroPad2d(1)(x)).sigmoid()[..., 1:-1, 1:-1], UNIT, UNIT),
    "sigmoid to signed": (lambda net, x: net(x).sigmoid() * 2 - 1, SIGNED, SIGNED),
    "residual": (lambda net, x: x + net(x).tanh(), SIGNED, SIGNED),
    "scaled residual": (lambda net, x: x + 0.1 * net(x).tanh(), SIGNED, SIGNED),
    "attention blend": (
        lambda net, x: (mask := net(-x)[:, :1].sigmoid()) * net(x).tanh() + (1 - mask) * x,
        SIGNED,
        SIGNED,
    ),
    "byte residual": (lambda net, x: x + 50 * net(x / 255).tanh(), BYTE, BYTE),
    "clipped residual": (lambda net, x: (x + net(x).tanh()).clamp(-1, 1), SIGNED, SIGNED),
    "clipped unit": (lambda net, x: (x + net(x)).clamp(0, 1), UNIT, UNIT),
    "clipped byte": (lambda net, x: net(x).clamp(0, 255), BYTE, BYTE),
    "wrapped byte": (lambda net, x: (net(x / 127.5 - 1).tanh() + 1) * 127.5, BYTE, BYTE),
    "wrapped unit": (lambda net, x: (net(2 * x - 1).tanh() / 2 + 0.5).clamp(0, 1), UNIT, UNIT),
    "byte to sigmoid": (lambda net, x: net(x / 255).sigmoid(), BYTE, UNIT),
    "standardized to tanh": (lambda net, x: net((x - MEAN) / STD).tanh(), UNIT, SIGNED),
    "unbounded signed": (lambda net, x: net(x).sin(), SIGNED, SIGNED),
    "unbounded byte": (lambda net, x: net(x / 255).sin() * 100 + 128, BYTE, BYTE),
}


@pytest.mark.parametrize(
    ("function", "input_range", "output_range"), INFERABLE_GRAPHS.values(), ids=INFERABLE_GRAPHS
)
def test_inferred_ranges_give_the_correct_pixels(tmp_path, function, input_range, output_range):
    generator = Generator(function)
    actual = OrtBackend(find_model(export_graph(generator, tmp_path)).path)(PIXELS[None])[0]
    assert measure_error(actual, generator, input_range, output_range) <= 1


AMBIGUOUS_GRAPHS = {
    "rescales its output to 0:1": (Generator(lambda net, x: (net(x).tanh() + 1) / 2), SIGNED, UNIT),
    "rescales its output to 0:255": (Generator(lambda net, x: (net(x) * 255).clamp(0, 255)), UNIT, BYTE),
    "nearly constant": (Generator(lambda net, x: net(x).sigmoid(), input_gain=1 / 255), BYTE, UNIT),
    "fits -1:1 and 0:1": (Generator(lambda net, x: net(x).sin().abs()), UNIT, UNIT),
    "fits no common range": (Generator(lambda net, x: net(x).tanh() * 1000), SIGNED, (-1000, 1000)),
}


@pytest.mark.parametrize("evidence", AMBIGUOUS_GRAPHS)
def test_conflicting_evidence_requires_explicit_ranges(tmp_path, evidence):
    generator, input_range, output_range = AMBIGUOUS_GRAPHS[evidence]
    path = export_graph(generator, tmp_path)
    with pytest.raises(ModelError, match=f"{evidence}.*--input-range and --output-range"):
        find_model(path)
    model = find_model(path, input_range=input_range, output_range=output_range)
    assert measure_error(OrtBackend(model.path)(PIXELS[None])[0], generator, input_range, output_range) <= 1


@pytest.fixture(scope="module")
def sigmoid_graph(tmp_path_factory):
    generator = Generator(INFERABLE_GRAPHS["sigmoid"][0])
    return generator, export_graph(generator, tmp_path_factory.mktemp("sigmoid"))


def test_translate_prints_the_inferred_ranges_and_flags_override_them(cgx, sigmoid_graph, tmp_path):
    generator, path = sigmoid_graph
    Image.fromarray(PIXELS).save(tmp_path / "in.png")
    command = "translate", tmp_path / "in.png", tmp_path / "out", "--model", path, "--backend", "ort"
    assert "Inferred --input-range 0:1 --output-range 0:1" in cgx(*command).stderr
    assert measure_error(np.array(Image.open(tmp_path / "out/in.png")), generator, UNIT, UNIT) <= 1
    # Other ranges are another model, whose outputs are not up to date.
    assert cgx(*command, "--input-range", "-1:1").exit_code == 2
    assert cgx(*command, "--input-range", "-1:1", "--overwrite").exit_code == 0
    assert measure_error(np.array(Image.open(tmp_path / "out/in.png")), generator, SIGNED, UNIT) <= 1


def test_exported_file_has_the_ranges_built_in(cgx, sigmoid_graph, tmp_path):
    generator, path = sigmoid_graph
    result = cgx(
        "export", path, "--input-range", "-1:1", "--output-range", "0:1", "--no-engine", "-o", tmp_path
    )
    assert result.exit_code == 0, result.output
    (exported,) = tmp_path.glob("*.onnx")
    assert measure_error(cyclegan_export.load(exported, backend="ort")(PIXELS), generator, SIGNED, UNIT) <= 1
    with pytest.raises(UsageError, match="only to a third-party"):
        find_model(exported, input_range=UNIT)


def test_digest_changes_only_with_the_effective_ranges(sigmoid_graph):
    _, path = sigmoid_graph
    inferred = find_model(path)
    assert find_model(path, input_range=UNIT, output_range=UNIT).digest == inferred.digest != digest(path)
    assert find_model(inferred, input_range=SIGNED, output_range=SIGNED).digest == digest(path)


@pytest.mark.parametrize("value", ["0:1", (1, 0), (0,), (0, float("nan"))])
def test_invalid_range_is_a_usage_error(sigmoid_graph, value):
    with pytest.raises(UsageError, match="output_range cannot be"):
        cyclegan_export.load(sigmoid_graph[1], output_range=value)


def test_range_accepts_numpy_scalars(sigmoid_graph):
    model = find_model(sigmoid_graph[1], input_range=(np.uint8(0), np.float32(1)))
    assert model.requested_ranges.input == (0, 1)


def test_ranges_are_rejected_for_weights(small_resnet):
    for model in (small_resnet, small_resnet.parent):
        with pytest.raises(UsageError, match="only to a third-party"):
            find_model(model, input_range=UNIT)
