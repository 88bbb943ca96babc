"""Antialiased linear Resize as two matrix products. OpenVINO computes that operator differently from ONNX."""

import onnx_ir as ir

from cyclegan_export.export.passes.moments import AxisReducer, get_axis_length
from cyclegan_export.export.passes.ops import Ops, argument, is_op

ATTRIBUTES = {"mode": "linear", "antialias": 1}


def expand_antialiased_resizes(graph: ir.Graph) -> None:
    """Rewrite the Resize nodes that fit [N, C, H, W] images to a graph of fixed size, and back."""
    for node in graph:
        features, sizes = argument(node, 0), argument(node, 3)
        if features is None or sizes is None or not is_op(node, "Resize"):
            continue
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        if attributes != ATTRIBUTES or features.dtype not in (ir.DataType.FLOAT, None):
            continue
        op = Ops(node)
        # The weights of each pixel sum to 1 only up to rounding. Applied to a uniform background, they would
        # add noise that the first norm amplifies.
        mean = AxisReducer(op, features, [2, 3]).compute_mean(op, features)
        rows, columns = (_compute_weights(op, features, sizes, axis) for axis in (2, 3))
        resized = op.MatMul(rows, op.MatMul(op.Sub(features, mean), op.Transpose(columns, perm=[1, 0])))
        op.replace_anchor(op.Add(resized, mean))


def _compute_weights(op: Ops, features: ir.Value, sizes: ir.Value, axis: int) -> ir.Value:
    """The [output length, input length] matrix of a triangle filter that repeats the edge pixels."""
    input_length = get_axis_length(op, features, axis)
    output_length = op.Cast(op.Gather(sizes, axis), to=op.float_type)
    ratio = op.Div(input_length, output_length)
    radius, last_index = op.Max(ratio, 1.0), op.Sub(input_length, 1.0)
    centers = op.Unsqueeze(op.Sub(op.Mul(op.Range(0.5, output_length, 1.0), ratio), 0.5), [1])

    def evaluate_filter(positions: ir.Value) -> ir.Value:
        return op.Relu(op.Sub(radius, op.Abs(op.Sub(positions, centers))))

    indices, padding = op.Range(0.0, input_length, 1.0), op.Range(0.0, op.Ceil(radius), 1.0)
    weights = evaluate_filter(indices)
    for edge, outside in (0.0, op.Sub(-1.0, padding)), (last_index, op.Add(input_length, padding)):
        is_edge = op.Cast(op.Equal(indices, edge), to=op.float_type)
        weights = op.Add(weights, op.Mul(op.ReduceSum(evaluate_filter(outside), [1]), is_edge))
    return op.Div(weights, op.ReduceSum(weights, [1]))
