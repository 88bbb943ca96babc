from importlib.util import find_spec

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

from cyclegan_export.backends.ort_backend import OrtBackend
from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.export.foreign_onnx import adopt
from cyclegan_export.export.to_onnx import save, to_onnx
from cyclegan_export.export.tune import tune_for_cpu
from cyclegan_export.models.card import METADATA_KEY, Card
from cyclegan_export.models.spec import ResnetSpec
from cyclegan_export.models.weights import build_generator, save_weights
from cyclegan_export.prepare.find import find_model
from cyclegan_export.prepare.graphs import tuned_graph
from cyclegan_export.prepare.plan import Job, Tuning
from cyclegan_export.prepare.translator import open_translator

# Each with the number of its convolutions that are worth doing by Winograd.
SPECS = {
    "classic": (ResnetSpec(width=12, blocks=2), 4),
    "zero-padded, affine, nearest": (
        ResnetSpec(blocks=1, padding="zeros", affine=True, upsample="nearest", widths=(8, 8, 48, 50, 48, 8)),
        3,
    ),
    "separable, blurred": (ResnetSpec(width=12, blocks=1, separable=True, downsample="blur"), 0),
}


@pytest.fixture(scope="module", params=SPECS)
def exported(request, tmp_path_factory):
    spec, winograds = SPECS[request.param]
    torch.manual_seed(0)
    tensors = build_generator(spec).state_dict()
    tensors |= {name: torch.randn_like(tensor) for name, tensor in tensors.items() if ".norm." in name}
    weights = tmp_path_factory.mktemp("tune") / "ab.safetensors"
    save_weights(weights, tensors, Card(spec))
    save(to_onnx(weights), weights.with_suffix(".onnx"))
    return weights, winograds


@pytest.mark.parametrize("tile", [4, 8])
def test_one_tuned_graph_gives_the_pixels_of_torch_at_any_size(exported, tile, tmp_path):
    weights, winograds = exported
    portable, tuned = weights.with_suffix(".onnx"), tmp_path / "tuned.onnx"
    model = tune_for_cpu(ir.load(portable), tile)
    save(model, tuned)

    onnx.checker.check_model(tuned, full_check=True)
    assert sum(node.op_type == "Einsum" for node in model.graph) == winograds
    assert METADATA_KEY in model.metadata_props
    assert tuned.stat().st_size < portable.stat().st_size + 100_000

    random, backends, reference = np.random.default_rng(0), [OrtBackend(tuned)], TorchBackend(weights)
    if tile == 4 and find_spec("openvino"):
        from cyclegan_export.backends.openvino_backend import OpenvinoBackend

        backends.append(OpenvinoBackend(tuned))
    for shape in [(1, 3, 5), (2, 8, 8), (1, 64, 32), (3, 37, 50), (1, 132, 67)]:
        pixels = random.integers(0, 256, (*shape, 3), np.uint8)
        results = np.stack([backend(pixels) for backend in backends])
        assert np.abs(results.astype(int) - reference(pixels)).max() <= 1


def test_a_tuned_graph_keeps_its_weights_beside_it_and_survives_the_loss_of_either(tmp_path, monkeypatch):
    monkeypatch.setenv("CGX_CACHE", str(tmp_path))
    model = find_model("bundled", runs=tmp_path)
    pixels = np.random.default_rng(0).integers(0, 256, (1, 20, 28, 3), np.uint8)
    expected = TorchBackend(model.path)(pixels).astype(int)
    graph = tuned_graph(model, Tuning())
    (weights,) = tmp_path.glob("*.data")
    assert graph.stat().st_size < weights.stat().st_size / 10
    assert "Einsum" not in {node.op_type for node in ir.load(graph).graph}
    for spoil in (graph.unlink, weights.unlink, lambda: weights.write_bytes(bytes(weights.stat().st_size))):
        spoil()
        assert np.abs(OrtBackend(tuned_graph(model, Tuning()))(pixels) - expected).max() <= 1


@pytest.mark.parametrize("backend", ["ort", "openvino"])
def test_a_nearly_blank_page_keeps_parity(backend, tmp_path):
    pytest.importorskip("openvino")
    page = np.full((1, 256, 256, 3), 250, np.uint8)
    page[:, 100:103, 100:103] = 245
    model = find_model("bundled", runs=tmp_path)
    result = open_translator(model, backend=backend, device="cpu")(page)
    assert np.abs(result.astype(int) - TorchBackend(model.path)(page)).max() <= 1


@pytest.fixture(scope="module")
def faint_page(make_weights):
    """A model, a large page with little on it, and what PyTorch makes of that."""
    weights = make_weights(ResnetSpec(width=8, blocks=1, padding="zeros"))
    page = np.full((1, 900, 1000, 3), 250, np.uint8)
    page[:, 100:103, 100:103] = 245
    return weights, page, TorchBackend(weights)(page).astype(int)


@pytest.mark.parametrize("backend", ["ort", "openvino"])
@pytest.mark.parametrize("job", [Job(1, 64 * 64), Job(100, 900 * 1000)], ids=["unforeseen", "planned"])
def test_a_large_faint_page_keeps_parity(backend, job, faint_page, tmp_path):
    pytest.importorskip("openvino")
    weights, page, expected = faint_page
    translator = open_translator(find_model(weights, runs=tmp_path), backend=backend, device="cpu", job=job)
    assert np.abs(translator(page) - expected).max() <= 1


@pytest.mark.parametrize("backend", ["ort", "openvino"])
def test_a_very_long_faint_strip_keeps_parity(backend, faint_page, tmp_path):
    pytest.importorskip(backend.replace("ort", "onnxruntime"))
    weights, strip = faint_page[0], np.full((1, 8, 100_000, 3), 250, np.uint8)
    strip[:, 2:5, 100:103] = 245
    translator = open_translator(find_model(weights, runs=tmp_path), backend=backend, device="cpu")
    assert np.abs(translator(strip).astype(int) - TorchBackend(weights)(strip)).max() <= 1


@pytest.mark.filterwarnings("ignore")
def test_another_projects_export_is_tuned_too(tmp_path):
    def normed(conv):
        return nn.ReflectionPad2d(conv.kernel_size[0] // 2), conv, nn.InstanceNorm2d(48), nn.ReLU()

    torch.manual_seed(0)
    head = nn.Conv2d(48, 3, 7, padding=3), nn.Tanh()
    network = nn.Sequential(*normed(nn.Conv2d(3, 48, 7)), *normed(nn.Conv2d(48, 48, 3)), *head).eval()
    theirs, tuned = tmp_path / "theirs.onnx", tmp_path / "tuned.onnx"
    torch.onnx.export(network, (torch.zeros(1, 3, 32, 32),), theirs, opset_version=11, dynamo=False)
    model = tune_for_cpu(adopt(theirs, lambda path: OrtBackend(path).run))
    save(model, tuned)

    # The stem without its bias, and the three steps of the head.
    assert [len(node.inputs) for node in model.graph if node.op_type == "Conv"] == [2, 2, 2, 3]
    assert sum(node.op_type == "Einsum" for node in model.graph) == 1
    pixels = np.random.default_rng(0).integers(0, 256, (2, 21, 38, 3), np.uint8)
    expected = (network(torch.tensor(pixels).permute(0, 3, 1, 2) / 127.5 - 1).permute(0, 2, 3, 1) + 1) * 127.5
    assert np.abs(OrtBackend(tuned)(pixels) - expected.detach().numpy()).max() < 1
