"""Centered norms: those whose input has a mean no larger than about its standard deviation."""

import numpy as np
import onnx_ir as ir

from cyclegan_export.export.passes.ops import Ops, argument, constant, is_op, is_zero

IS_CENTERED = "cgx.is_centered"
MAX_IMAGE_CHANNELS = 4
# These satisfy f(a * x) = a * f(x) for a > 0, so the mean of the output scales with the input's contrast.
HOMOGENEOUS_UNARY_OPS = (
    *("Relu", "LeakyRelu", "PRelu", "Identity", "Cast"),
    *("Resize", "AveragePool", "MaxPool", "DepthToSpace"),
)


def center_stems(graph: ir.Graph) -> None:
    """Subtract the image's mean before a convolution that adds no padding and feeds only InstanceNorm.

    The norm cancels the offset. Without it, the convolution rounds relative to the image's contrast.
    """
    mark_centered_norms(graph)
    for node in list(graph.all_nodes()):
        weights = constant(node.inputs[1]) if is_op(node, "Conv") else None
        if weights is None or weights.ndim != 4 or weights.dtype != np.float32:
            continue
        image, output, attributes = node.inputs[0], node.outputs[0], node.attributes
        is_stem = weights.shape[1] * attributes.get_int("group", 1) <= MAX_IMAGE_CHANNELS
        is_padded = any(attributes.get_ints("pads", [])) or "SAME" in attributes.get_string("auto_pad", "")
        feeds_norms = all(
            is_op(n, "InstanceNormalization") and not is_centered(n) for n in output.consumers()
        )
        if image is not None and is_stem and feeds_norms and not (is_padded or output.is_graph_output()):
            op = Ops(node)
            mean = op.ReduceMean(image, [2, 3])
            mean.dtype = ir.DataType.FLOAT
            node.replace_input_with(0, op.Sub(image, mean))


def mark_centered_norms(graph: ir.Graph) -> None:
    """Annotate each InstanceNorm for `is_centered`. The annotation survives rewrites of the norm's input."""
    centered: set[ir.Value | None] = set()
    for node in graph.all_nodes():
        if is_op(node, "InstanceNormalization"):
            node.meta[IS_CENTERED] = node.inputs[0] in centered
        if _has_centered_output(node, centered):
            centered.add(node.outputs[0])


def is_centered(norm: ir.Node) -> bool:
    return bool(norm.meta.get(IS_CENTERED))


def get_mean_axes(node: ir.Node | None) -> list[int]:
    """The axes that `node` averages over, or an empty list if it is not a mean with constant axes."""
    if node is None or not is_op(node, "ReduceMean", "GlobalAveragePool"):
        return []
    axes = constant(argument(node, 1))
    return [2, 3] if is_op(node, "GlobalAveragePool") else [] if axes is None else axes.tolist()


def is_spatial_mean(node: ir.Node | None) -> bool:
    """Whether `node` computes the [N, C, 1, 1] mean of [N, C, H, W] features."""
    is_spatial = sorted(axis % 4 for axis in get_mean_axes(node)) == [2, 3]
    return node is not None and is_spatial and node.attributes.get_int("keepdims", 1) == 1


def find_mean_subtractions(mean: ir.Node) -> list[ir.Node]:
    """The Sub nodes that subtract the output of `mean` from its input."""
    operands = mean.inputs[0], mean.outputs[0]
    return [node for node in operands[1].consumers() if is_op(node, "Sub") and tuple(node.inputs) == operands]


def _has_centered_output(node: ir.Node, centered: set[ir.Value | None]) -> bool:
    if is_op(node, "InstanceNormalization"):
        return is_zero(node.inputs[2])
    if is_op(node, "Sub"):
        mean = node.inputs[1].producer() if node.inputs[1] else None
        return mean is not None and is_spatial_mean(mean) and node in find_mean_subtractions(mean)
    if is_op(node, "Add", "Concat"):
        return centered.issuperset(node.inputs)
    if is_op(node, "Conv", "ConvTranspose", "Pad"):
        offset = argument(node, 2)  # The bias, or the fill value.
        return node.inputs[0] in centered and (offset is None or is_zero(offset))
    return is_op(node, *HOMOGENEOUS_UNARY_OPS) and node.inputs[0] in centered
