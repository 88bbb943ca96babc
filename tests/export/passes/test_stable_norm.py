import numpy as np
import onnx
import onnx_ir as ir
import pytest

from cyclegan_export.backends.ort_backend import OrtBackend
from cyclegan_export.export.passes.antialias import expand_antialiased_resizes
from cyclegan_export.export.passes.centering import center_stems, is_centered, mark_centered_norms
from cyclegan_export.export.passes.depths import node_depths
from cyclegan_export.export.passes.stable_norm import stabilize_norms
from cyclegan_export.export.tune import tune_for_cpu

SPELLED_OUT = """
    centered = Sub(x, mean)  squares = Mul(centered, centered)  variance = ReduceMean(squares, axes)
    padded = Add(variance, epsilon)  deviation = Sqrt(padded)  y = Div(centered, deviation)
"""
RESTORE_SHAPE = "shape = Shape(x)  y = Reshape(n, shape)"
# Each normalizes the two channels of `x` separately.
NORMS = {
    "InstanceNorm": "y = InstanceNormalization(x, ones, zeros)",
    "computed scale": "scale = Abs(ones)  y = InstanceNormalization(x, scale, zeros)",
    "flattened": f"f = Reshape(x, flat)  n = InstanceNormalization(f, ones, zeros)  {RESTORE_SHAPE}",
    "GroupNorm": "y = GroupNormalization <num_groups = 2> (x, ones, zeros)",
    "LayerNorm": "y = LayerNormalization <axis = 2> (x, one)",
    "ReduceMean": f"mean = ReduceMean(x, axes) {SPELLED_OUT}",
    "GlobalAveragePool": f"mean = GlobalAveragePool(x) {SPELLED_OUT}",
}


def parse_model(nodes):
    return ir.from_proto(
        onnx.shape_inference.infer_shapes(
            onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21]> g (float[N, 2, H, W] x) => (float[N, 2, H, W] y)
        <float[2] ones = {{1, 1}}, float[2] zeros = {{0, 0}}, float[1] one = {{1}}, float epsilon = {{1e-5}},
         float[2, 2, 1, 1] w = {{1, 2, 3, 4}}, int64[2] axes = {{-1, -2}}, int64[3] flat = {{0, 2, -1}}>
        {{ {nodes} }}""")
        )
    )


@pytest.mark.parametrize("backend", ["ort", "openvino"])
@pytest.mark.parametrize("name", NORMS)
def test_norm_resolves_a_deviation_far_below_the_mean(name, backend, tmp_path):
    path = tmp_path / "norm.onnx"
    ir.save(
        tune_for_cpu(parse_model(NORMS[name]), norm_form="branches" if backend == "ort" else "rows"), path
    )
    if backend == "openvino":
        pytest.importorskip("openvino")
        from cyclegan_export.backends.openvino_backend import OpenvinoBackend
    run = OrtBackend(path) if backend == "ort" else OpenvinoBackend(path)
    for shape in (2, 2, 201, 300), (1, 2, 900, 1100):
        features = np.full(shape, 0.7, np.float32)
        features[:, :, 5, 7] += 0.01
        exact = features.astype(np.float64)
        expected = (exact - exact.mean((2, 3), keepdims=True)) / np.sqrt(
            exact.var((2, 3), keepdims=True) + 1e-5
        )
        # The mean exceeds the background by less than 3 units in the last place of a float32.
        np.testing.assert_allclose(run(features), expected, rtol=0.01)


@pytest.mark.parametrize("shift", [(6,), np.zeros(6, np.float32)], ids=["affine", "no shift"])
def test_instance_norm_keeps_its_parameters(rewritten, shift):
    nodes = "c = Conv(x, w)  y = InstanceNormalization <epsilon = 0.01> (c, s, b)"
    result = rewritten(stabilize_norms, nodes, 3, [(1, 2, 2), (3, 9, 14)], w=(6, 3, 1, 1), s=(6,), b=shift)
    assert "InstanceNormalization" not in {node.op_type for node in result}


@pytest.mark.parametrize("axes", [[2, 3], [1, 2], [1, 2, 3], [3]])
def test_mean_without_keepdims_keeps_its_value(rewritten, axes):
    nodes = "m = ReduceMean <keepdims = 0> (x, axes)  y = Reshape(m, shape)"
    result = rewritten(stabilize_norms, nodes, 3, axes=axes, shape=[1, 1, 1, -1])
    assert "ReduceMean" not in {node.op_type for node in result}


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("f = Conv(x, w)", False),
        ("m = ReduceMean(x, axes)  c = Sub(x, m)  f = Conv(c, w)", True),
        ("n = InstanceNormalization(x, ones, zeros)  r = Relu(n)  c = Conv(r, w)  f = Add(n, c)", True),
        ("n = InstanceNormalization(x, ones, ones)  f = Conv(n, w)", False),
        ("n = InstanceNormalization(x, ones, zeros)  f = Conv(n, w, ones)", False),
        ("n = InstanceNormalization(x, ones, zeros)  f = Add(n, x)", False),
        ("n = InstanceNormalization(x, ones, zeros)  f = Sigmoid(n)", False),
    ],
)
def test_input_is_centered_only_if_nothing_adds_an_offset(nodes, expected):
    graph = parse_model(f"{nodes}  y = InstanceNormalization(f, ones, zeros)").graph
    mark_centered_norms(graph)
    assert is_centered(graph[-1]) == expected


@pytest.mark.parametrize("size", [(4, 5), (1, 40), (30, 31)])
def test_antialiased_resize_keeps_its_value(rewritten, size):
    nodes = 'y = Resize <mode = "linear", antialias = 1> (x, "", "", shape)'
    result = rewritten(expand_antialiased_resizes, nodes, 3, [(2, 9, 14), (2, 70, 1)], shape=[2, 3, *size])
    assert "Resize" not in {node.op_type for node in result}


@pytest.mark.parametrize(
    ("nodes", "is_rewritten"),
    [
        ("c = Conv(x, w)  y = InstanceNormalization(c, s, b)", True),
        ("c = Conv <pads = [1, 1, 1, 1]> (x, w)  y = InstanceNormalization(c, s, b)", False),
        ('c = Conv <auto_pad = "SAME_UPPER"> (x, w)  y = InstanceNormalization(c, s, b)', False),
        ("c = Conv(x, w)  n = InstanceNormalization(c, s, b)  y = Add(c, n)", False),
    ],
)
def test_stem_is_centered_only_where_the_norm_cancels_the_offset(rewritten, nodes, is_rewritten):
    result = rewritten(center_stems, nodes, 3, w=(5, 3, 3, 3), s=(5,), b=(5,))
    assert any(node.op_type == "Sub" for node in result) == is_rewritten


def test_maps_are_never_thought_smaller_than_they_are():
    graph = """g (float[1,1,8,8] x) => (float[1,1,8,8] y) {
        a = Conv <strides = [2, 2]> (x, w)  b = Conv <strides = [2, 2]> (a, w)  c = Relu(b)
        d = ConvTranspose <strides = [2, 2]> (c, w)  e = Relu(d)  f = Resize(e, , twice)  g = Relu(f)
        h = Conv <strides = [2, 1]> (g, w)  i = Relu(h)  j = Conv <strides = [2, 2]> (i, w)
        k = ConvTranspose <strides = [4, 4]> (j, w)  y = Relu(k)
    }"""
    depths = node_depths(ir.from_proto(onnx.parser.parse_graph(graph)))
    assert [depth for node, depth in depths.items() if node.op_type == "Relu"] == [2, 1, 0, 0, 0]
