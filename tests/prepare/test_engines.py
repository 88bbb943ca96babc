import json

import numpy as np
import pytest

from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.errors import CheckError, ModelError, PictureError, UsageError
from cyclegan_export.export.profile import Profile
from cyclegan_export.export.variant import Variant
from cyclegan_export.prepare import fitted
from cyclegan_export.prepare.engines import Builder, open_trt
from cyclegan_export.prepare.exports import export_models
from cyclegan_export.prepare.model import read_model
from cyclegan_export.prepare.parity import probe
from tests.tensorrt_stand_in import FakeGpu, install

RANGE = Profile.parse("2x16x16:2x40x40:3x80x96")


@pytest.fixture
def plug_in(monkeypatch, tmp_path):
    """Installs the stand-in with a GPU of this test's own, for which the shared cache has no engines."""
    monkeypatch.setattr(fitted, "LARGEST_PROBE_SIDE", 100)

    def plug(package="tensorrt", version="11.4.0", capability="8.9", name=""):
        return install(monkeypatch, package, version, FakeGpu(capability, f"{tmp_path.name} {name}"))

    return plug


@pytest.fixture
def model(small_resnet):
    return read_model(small_resnet, "small")


def export_engine(model, folder, builder=None, variant=Variant("fp16", shape=RANGE)):  # noqa: B008 (frozen)
    *_, engine = export_models({"ab": model}, variant, folder, builder or Builder.here())
    assert engine.failure is None
    return engine.path


def open_file(engine, precision="fp16"):
    return open_trt(read_model(engine, engine.name), "auto", precision)


def assert_translates(backend, model, count, height, width, levels=1):
    pixels = np.stack([np.roll(probe("coffee.jpg", height, width, 3), 5 * n, axis=1) for n in range(count)])
    assert np.abs(backend(pixels) - TorchBackend(model.path)(pixels).astype(int)).max() <= levels


def test_a_picture_outside_the_profile_gets_an_engine_that_fits(plug_in, model):
    runtime = plug_in()
    backend = open_trt(model, "auto", "fp32")
    assert_translates(backend, model, 11, 30, 21)
    assert len(runtime.built) == 1
    for width in 600, 700, 30:
        assert_translates(backend, model, 1, 20, width)
    assert [most for _, _, most in runtime.built] == [[8, 512, 512, 3], [4, 512, 1024, 3]]


def test_an_engine_is_rebuilt_only_for_another_model_version_or_gpu(plug_in, model, small_unet):
    def builds(model=model, precision="fp32", **change):
        runtime = plug_in(**change)
        open_trt(model, "auto", precision)
        return len(runtime.built), bool(runtime.ran)

    assert builds() == (1, True)
    assert builds() == (0, False)
    for change in {"version": "11.5.0"}, {"name": "another"}, {"capability": "8.6"}, {"precision": "fp16"}:
        assert builds(**change) == (1, True)
    assert builds(read_model(small_unet, "another")) == (1, True)


@pytest.mark.parametrize("wrong_at", [(1, 67, 93), (8, 100, 100)])
def test_an_engine_that_is_wrong_at_one_end_of_its_profile_is_not_used(wrong_at, plug_in, model):
    def spoil(output):
        if output.shape[:3] == wrong_at:
            output[-1] //= 2
        return output

    plug_in().spoil = spoil
    with pytest.raises(CheckError, match="parity"):
        open_trt(model, "auto", "fp16")


def test_a_size_that_cannot_be_built_is_tried_once(plug_in, model):
    runtime = plug_in()
    backend = open_trt(model, "auto", "fp32")
    runtime.refuse.add("build_serialized_network")
    for _ in range(2):
        with pytest.raises(PictureError, match="no tactic was found"):
            backend(np.zeros((1, 600, 8, 3), np.uint8))
    assert len(runtime.built) == 2


def test_a_cached_engine_that_no_longer_loads_is_rebuilt(plug_in, model):
    runtime = plug_in()
    runtime.refuse.add("deserialize_cuda_engine")
    with pytest.raises(ModelError, match="again to rebuild it"):
        open_trt(model, "auto", "fp32")
    runtime.refuse.clear()
    assert_translates(open_trt(model, "auto", "fp32"), model, 1, 20, 20)
    assert len(runtime.built) == 2


@pytest.mark.parametrize(("io", "shape"), [("uint8", str(RANGE)), ("uint8", "4x41x50"), ("float", "2x41x50")])
def test_an_exported_engine_takes_any_batch_and_size(io, shape, plug_in, model, tmp_path):
    runtime = plug_in()
    variant = Variant("fp32", io, Profile.parse(shape))
    backend = open_file(export_engine(model, tmp_path, variant=variant), "fp32")
    for count in 1, 7:
        assert_translates(backend, model, count, 41, 50)
    assert len(runtime.built) == 1
    assert_translates(backend, model, 1, 13, 120)
    assert len(runtime.built) == 2


def test_an_engine_built_without_a_gpu_is_checked_when_first_loaded(plug_in, model, tmp_path):
    runtime = plug_in("tensorrt_rtx", "1.7.1")
    engine = export_engine(model, tmp_path, Builder.for_target("8.9"))
    assert json.loads(engine.with_suffix(".engine.json").read_text())["checked"] is False
    assert not runtime.ran

    open_file(engine)
    assert runtime.ran == [(2, 67, 93, 3), (3, 80, 96, 3)]
    open_file(engine)
    assert len(runtime.ran) == 2

    plug_in("tensorrt_rtx", "1.7.1", name="faulty").spoil = lambda output: output // 2
    with pytest.raises(CheckError, match="parity"):
        open_file(engine)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            "version",
            r"built by TensorRT 11\.4\.0 for compute capability 8\.9; this is TensorRT 11\.5\.0 on 8\.9",
        ),
        ("gpu", r"this is TensorRT 11\.4\.0 on 9\.0"),
        ("cut off", "damaged or cut off"),
        ("refused", "the engine is incompatible"),
        ("no onnx", "not beside it"),
        ("other onnx", "out of date"),
        ("no facts", r"has no .*\.engine\.json beside it"),
        ("bad facts", r"\.engine\.json is damaged"),
    ],
)
def test_a_stale_or_damaged_engine_says_how_to_rebuild_it(fault, message, plug_in, model, tmp_path):
    runtime = plug_in()
    engine = export_engine(model, tmp_path)
    graph, facts = engine.with_suffix(".onnx"), engine.with_suffix(".engine.json")
    {
        "version": lambda: plug_in(version="11.5.0"),
        "gpu": lambda: plug_in(capability="9.0"),
        "cut off": lambda: engine.write_bytes(engine.read_bytes()[:-9]),
        "refused": lambda: runtime.refuse.add("deserialize_cuda_engine"),
        "no onnx": graph.unlink,
        "other onnx": lambda: graph.write_bytes(b"another"),
        "no facts": facts.unlink,
        "bad facts": lambda: facts.write_text("[]"),
    }[fault]()
    with pytest.raises(ModelError, match=rf"(?s){message}.*cgx export .*--engine"):
        open_file(engine)


def test_an_engine_keeps_its_own_precision(plug_in, model, tmp_path):
    plug_in()
    with pytest.raises(UsageError, match="computes in fp16"):
        open_file(export_engine(model, tmp_path), "fp32")


def test_rtx_specializes_kernels_eagerly_and_reuses_them_in_a_later_job(plug_in, model):
    runtime = plug_in("tensorrt_rtx", "1.7.1")
    batch = probe("cat.jpg", 24, 40, 3)[None]
    open_trt(model, "auto", "fp32")(batch)
    assert runtime.specialized[-1] == ((1, 24, 40, 3), "EAGER")
    runtime.specialized.clear()
    open_trt(model, "auto", "fp32")(batch)
    assert runtime.ran[-1] == (1, 24, 40, 3)
    assert runtime.specialized == []
