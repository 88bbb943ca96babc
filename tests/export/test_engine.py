"""Real engines, which TensorRT-RTX builds without a GPU."""

import sys

import numpy as np
import onnx
import pytest

from cyclegan_export.backends.ort_backend import OrtBackend
from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.errors import CheckError, UnavailableError
from cyclegan_export.export.engine import RTX, build_engine, load_tensorrt
from cyclegan_export.export.profile import Profile
from cyclegan_export.export.variant import Variant
from cyclegan_export.models.spec import ResnetSpec
from cyclegan_export.prepare.exports import exported_graph
from cyclegan_export.prepare.model import read_model
from cyclegan_export.prepare.parity import probe
from tests import tensorrt_stand_in

# With the two small networks, these hold every choice that a spec offers.
VARIANTS = {
    "blurred": ResnetSpec(width=4, blocks=1, downsample="blur", upsample="bilinear", affine=True),
    "pruned": ResnetSpec(
        in_channels=1,
        blocks=1,
        separable=True,
        widths=(6, 10, 12, 5, 8, 4),
        padding="zeros",
        down_padding="reflect",
        upsample="nearest",
    ),
}


@pytest.fixture
def rtx():
    pytest.importorskip("tensorrt_rtx")
    return load_tensorrt(RTX)


@pytest.mark.parametrize("architecture", ["small_resnet", "small_unet", *VARIANTS])
def test_every_architecture_builds_in_both_precisions(architecture, rtx, make_weights, request):
    spec = VARIANTS.get(architecture)
    weights = make_weights(spec) if spec else request.getfixturevalue(architecture)
    model = read_model(weights, architecture)
    pixels = probe("cat.jpg", 45, 62, model.in_channels)[None]
    expected = TorchBackend(weights)(pixels).astype(int)
    for precision in "fp32", "fp16":
        graph = exported_graph(model, Variant(precision))
        onnx.checker.check_model(graph, full_check=True)
        assert np.abs(OrtBackend(graph)(pixels) - expected).max() <= 2
        assert len(build_engine(rtx, graph, Profile.fitting(), "8.9")) > graph.stat().st_size


@pytest.mark.parametrize(
    ("io", "shape", "capability"), [("float", "2x33x47", "7.5"), ("uint8", "1x5x5:2x33x47:4x99x99", "12.0")]
)
def test_other_shapes_and_targets_build(io, shape, capability, rtx, small_resnet):
    variant = Variant("fp16", io, Profile.parse(shape))
    graph = exported_graph(read_model(small_resnet, "small"), variant)
    assert len(build_engine(rtx, graph, variant.profile, capability)) > graph.stat().st_size


def test_a_failed_build_gives_the_reason(rtx, small_resnet, tmp_path):
    fixed = exported_graph(read_model(small_resnet, "small"), Variant(shape=Profile.parse("1x32x32")))
    with pytest.raises(CheckError, match=r"cannot build an engine for the shape 1x64x64: .*imension"):
        build_engine(rtx, fixed, Profile.parse("1x64x64"), "8.9")
    graph = onnx.load(fixed)
    graph.graph.node[-2].op_type = "Unheard"
    onnx.save(graph, tmp_path / "odd.onnx")
    with pytest.raises(CheckError, match="cannot read this model"):
        build_engine(rtx, tmp_path / "odd.onnx", Profile.parse("1x32x32"), "8.9")


def test_rtx_names_the_gpus_that_it_builds_for(rtx):
    with pytest.raises(UnavailableError, match=r"8\.9, 12\.0.*not 9\.0.*-m pip install tensorrt$"):
        rtx.require("9.0")


def test_a_missing_or_old_tensorrt_says_what_to_install(monkeypatch):
    tensorrt_stand_in.install(monkeypatch, version="8.6.1")
    with pytest.raises(UnavailableError, match=r"8\.6\.1 is too old"):
        load_tensorrt()
    with pytest.raises(UnavailableError, match=r"-m pip install tensorrt-rtx$"):
        load_tensorrt(RTX)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(UnavailableError, match=r"-m pip install tensorrt$"):
        load_tensorrt()
