import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from PIL import Image

from cyclegan_export.backends.ort_backend import OrtBackend
from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.errors import ModelError
from cyclegan_export.export.foreign_onnx import NOTE_KEY, SCALE_KEY, adopt
from cyclegan_export.export.to_onnx import save, to_onnx
from cyclegan_export.export.tune import tune_for_cpu
from cyclegan_export.models.card import METADATA_KEY
from cyclegan_export.models.io_ranges import RequestedRanges
from cyclegan_export.models.spec import ResnetSpec
from cyclegan_export.models.weights import load_generator

pytestmark = pytest.mark.filterwarnings("ignore")

FREE = {"dynamic_axes": {"photo": {0: "n", 2: "h", 3: "w"}}}


def exported(network, path, shape=(1, 3, 32, 32), dtype=torch.float32, **options):
    """As most graphs in the world were made: by the TorchScript exporter."""
    example = torch.zeros(shape, dtype=dtype)
    torch.onnx.export(network, (example,), path, input_names=["photo"], dynamo=False, **options)
    return path


def written(path, signature, body, opset=18):
    header = f'<ir_version: 8, opset_import: ["" : {opset}]>'
    onnx.save(onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}"), path)
    return path


def adopted(path, *ranges):
    model = adopt(path, lambda graph: OrtBackend(graph).run, RequestedRanges(*ranges))
    ir.save(model, path.with_name("adopted.onnx"))
    onnx.checker.check_model(path.with_name("adopted.onnx"), full_check=True)
    return OrtBackend(path.with_name("adopted.onnx")), model.metadata_props


def noise(*shape):
    return np.random.default_rng(1).integers(0, 256, shape, dtype=np.uint8)


def gap(one, other):
    assert one.shape == other.shape
    return np.abs(one.astype(float) - other).max()


def assert_like_torch(backend, weights, channels=3, levels=1):
    for shape in [(1, 32, 32), (3, 45, 70), (2, 5, 9)]:
        pixels = noise(*shape, channels)
        assert gap(backend(pixels), TorchBackend(weights)(pixels)) <= levels


@pytest.mark.parametrize("model", ["small_resnet", "small_unet"])
@pytest.mark.parametrize(
    "options",
    [
        {"opset_version": 9, "keep_initializers_as_inputs": True},
        {"opset_version": 13, **FREE},
        {"opset_version": 20},
    ],
    ids=["old", "free", "new"],
)
def test_a_convolutional_graph_takes_any_size_whatever_it_declares(request, tmp_path, model, options):
    weights = request.getfixturevalue(model)
    backend, facts = adopted(exported(load_generator(weights), tmp_path / "g.onnx", **options))
    assert_like_torch(backend, weights)
    assert facts.get(SCALE_KEY) == (None if "dynamic_axes" in options else "32")
    assert NOTE_KEY not in facts


@pytest.mark.parametrize(("upsample", "opset"), [("nearest", 9), ("nearest", 10), ("bilinear", 11)])
def test_resizing_and_a_change_of_channels_survive(make_weights, tmp_path, upsample, opset):
    weights = make_weights(ResnetSpec(in_channels=1, width=4, blocks=1, upsample=upsample))
    path = exported(load_generator(weights), tmp_path / "g.onnx", (1, 1, 32, 32), opset_version=opset)
    assert_like_torch(adopted(path)[0], weights, channels=1)


def test_an_adopted_graph_can_be_tuned(make_weights, tmp_path):
    weights = make_weights(ResnetSpec(width=32, blocks=1))
    adopted(exported(load_generator(weights), tmp_path / "g.onnx", opset_version=11))
    tuned = tune_for_cpu(ir.load(tmp_path / "adopted.onnx"))
    assert any(node.op_type == "MatMul" for node in tuned.graph)
    save(tuned, tmp_path / "tuned.onnx")
    assert_like_torch(OrtBackend(tmp_path / "tuned.onnx"), weights)


def test_half_precision(small_resnet, tmp_path):
    path = exported(load_generator(small_resnet).half(), tmp_path / "g.onnx", dtype=torch.float16)
    assert_like_torch(adopted(path)[0], small_resnet, levels=2)


@pytest.mark.parametrize("opset", [13, 18])
def test_fp16_graph_with_unsorted_nodes(small_resnet, tmp_path, opset):
    generator = load_generator(small_resnet).half()
    path = exported(generator, tmp_path / "g.onnx", dtype=torch.float16, opset_version=opset)
    model = onnx.load(path)
    model.graph.node.reverse()
    onnx.save(model, path)
    assert_like_torch(adopted(path)[0], small_resnet, levels=2)


def test_weights_in_another_file_are_taken_in_or_missed(small_resnet, tmp_path):
    path = exported(load_generator(small_resnet), tmp_path / "g.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="g.data")
    adopted(path)
    (tmp_path / "g.data").unlink()
    assert_like_torch(OrtBackend(tmp_path / "adopted.onnx"), small_resnet)
    with pytest.raises(ModelError, match="another file"):
        adopted(path)


def test_our_own_graphs_keep_their_card(small_resnet, tmp_path):
    save(to_onnx(small_resnet, io="float"), tmp_path / "float.onnx")
    assert_like_torch(adopted(tmp_path / "float.onnx")[0], small_resnet)
    # That result is already under the contract. Fix its batch, as `cgx export --shape` does.
    model = onnx.load(tmp_path / "adopted.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(model, tmp_path / "uint8.onnx")
    backend, facts = adopted(tmp_path / "uint8.onnx")
    assert_like_torch(backend, small_resnet)
    assert list(facts) == [METADATA_KEY]


@pytest.mark.parametrize(
    "body",
    [
        # A batch of one, built in.
        """s = Shape <start = 1> (x)  o = Constant <value_ints = [1]> ()  t = Concat <axis = 0> (o, s)
        r = Reshape (x, t)  m = GlobalAveragePool (r)  y = Sub (r, m)""",
        # Statistics over the whole batch.
        "a = Constant <value_ints = [0, 2, 3]> ()  m = ReduceMean (x, a)  y = Sub (x, m)",
    ],
)
def test_each_picture_is_translated_alone(tmp_path, body):
    backend, _ = adopted(written(tmp_path / "g.onnx", "(float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y)", body))
    pixels = noise(3, 10, 13, 3) // np.uint8([2, 4, 8]).reshape(3, 1, 1, 1)
    assert gap(backend(pixels), pixels - pixels.mean((1, 2), keepdims=True) + 127.5) <= 0.51


BUILT_IN = {
    "reshape": "s = Constant <value_ints = [1, 3, 48, 64]> ()  r = Reshape (x, s)  m = GlobalAveragePool (r)",
    "count": """a = Constant <value_ints = [2, 3]> ()  r = Identity (x)  t = ReduceSum (r, a)
        n = Constant <value_float = 3072.0> ()  m = Div (t, n)""",
    "crop": """b = Constant <value_ints = [0, 0, 0, 0]> ()  e = Constant <value_ints = [9, 3, 48, 64]> ()
        r = Slice (x, b, e)  m = GlobalAveragePool (r)""",
}


@pytest.mark.parametrize("body", BUILT_IN.values(), ids=BUILT_IN)
def test_a_built_in_size_is_met_by_resampling_and_said(tmp_path, body):
    signature = "(float[1, 3, 48, 64] x) => (float[1, 3, 48, 64] y)"
    backend, facts = adopted(written(tmp_path / "g.onnx", signature, f"{body}  y = Sub (r, m)"))
    assert "only at 64x48" in facts[NOTE_KEY]
    exact = noise(2, 48, 64, 3) // 2
    assert gap(backend(exact), exact - exact.mean((1, 2), keepdims=True) + 127.5) <= 0.51
    # These fill the frame with a whole number of mirror images, so the mean is the picture's own.
    for height, width in [(1, 1), (12, 16), (40, 160), (192, 64)]:
        ramp = np.add.outer(np.linspace(0, 40, height), np.linspace(0, 60, width))
        pixels = np.uint8(ramp.round())[None, :, :, None].repeat(3, axis=3)
        assert gap(backend(pixels), pixels - pixels.mean() + 127.5) <= 3


def test_a_built_in_size_keeps_the_aspect_ratio(tmp_path):
    # This graph shifts by four pixels each way, which a stretched picture would show as unequal.
    body = """s = Constant <value_ints = [1, 1, 32, 32]> ()  r = Reshape (x, s)
        p = Constant <value_ints = [0, 0, 4, 4, 0, 0, -4, -4]> ()  y = Pad (r, p)"""
    signature = "(float[1, 1, 32, 32] x) => (float[1, 1, 32, 32] y)"
    backend, _ = adopted(written(tmp_path / "g.onnx", signature, body), (-1, 1), (-1, 1))
    white = backend(np.full((1, 64, 128, 1), 255, np.uint8))[0, :, :, 0] > 191
    assert (white[:, -1].argmax(), white[-1].argmax()) == (16, 16)


PICTURES = "(float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y)"


@pytest.mark.parametrize(
    ("signature", "body", "message"),
    [
        ("(float[N, 3, H, W] x) => (float[N, 3, 1, 1] y)", "y = GlobalAveragePool (x)", "picture-to-picture"),
        ("(float[1, 3, 8, 8] x) => (float[1, 192] y)", "y = Flatten (x)", "picture-to-picture"),
        ("(float[N, H, W, 3] x) => (float[N, H, W, 3] y)", "y = Tanh (x)", r"takes float \[N, H, W, 3\]"),
        ("(float[1, 100] x) => (float[1, 100] y)", "y = Tanh (x)", r"takes float \[1, 100\]"),
        ("(uint8[1, 3, 8, 8] x) => (uint8[1, 3, 8, 8] y)", "y = Identity (x)", "takes uint8"),
        ("(float[1, 3, 8, 8] x, float[1] z) => (float[1, 3, 8, 8] y)", "y = Add (x, z)", r"and float \[1\]"),
        (PICTURES, "k = Constant <value_float = 5000.0> ()  y = Mul (x, k)", "fits no common range"),
        (PICTURES, "z = Sub (x, x)  y = Log (z)", "not finite"),
        (PICTURES, "r = Sqrt (x)  y = Tanh (r)", "not finite"),
        (PICTURES, "y = RandomUniformLike (x)", "another picture each time"),
    ],
)
def test_a_graph_that_is_no_generator_is_named(tmp_path, signature, body, message):
    with pytest.raises(ModelError, match=message):
        adopted(written(tmp_path / "g.onnx", signature, body))


def test_a_failed_download_is_named(small_resnet, tmp_path):
    path = exported(load_generator(small_resnet), tmp_path / "g.onnx")
    for content, message in [
        (path.read_bytes()[:5000], "cut off"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ModelError, match=message):
            adopted(path)


def test_translate_takes_a_fixed_graph_with_no_flags(cgx, small_resnet, tmp_path):
    path = exported(load_generator(small_resnet), tmp_path / "g.onnx")
    pixels = noise(1, 32, 50, 3)
    Image.fromarray(pixels[0]).save(tmp_path / "in.png")
    result = cgx("translate", tmp_path / "in.png", tmp_path / "out", "--model", path)
    assert result.exit_code == 0, result.output
    assert gap(np.array(Image.open(tmp_path / "out/in.png")), TorchBackend(small_resnet)(pixels)[0]) <= 1
