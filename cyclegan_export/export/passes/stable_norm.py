"""Replaces normalization operators and means with the numerically stable forms of `moments`."""

from collections.abc import Iterable, Sequence
from functools import partial

import onnx_ir as ir

from cyclegan_export.export.passes.centering import find_mean_subtractions, get_mean_axes, is_centered
from cyclegan_export.export.passes.moments import (
    AxisReducer,
    ChunkReducer,
    NormParameters,
    Reducer,
    normalize,
)
from cyclegan_export.export.passes.ops import Ops, argument, build_subgraph, constant, is_op, is_zero

DEFAULT_EPSILON = 1e-5
MAX_FUSED_NORM_AREA = 2 * 256 * 256
"""ONNX Runtime's CPU kernel sums this many centered values with a relative error below 1e-3."""
SINGLE_AND_HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def stabilize_norms(nodes: Iterable[ir.Node], float_type: ir.DataType = ir.DataType.FLOAT) -> None:
    """Rewrite the norms and means among `nodes` to compute in `float_type`."""
    for node in list(nodes):
        rewrite = REWRITES.get(node.op_type) if node.domain == "" else None
        if rewrite is None or (features := node.inputs[0]) is None:
            continue
        dtype = _get_dtype(node)
        if dtype in SINGLE_AND_HALF:
            op = Ops(node, float_type)
            if result := rewrite(op, node, _cast(op, features, dtype, float_type)):
                op.replace_anchor(_cast(op, result, float_type, dtype))


def branch_on_area(nodes: Iterable[ir.Node]) -> None:
    """Stabilize each InstanceNorm among `nodes`, but keep ONNX Runtime's faster kernel for small features.

    The choice is an If node, so it depends on the image alone. On OpenVINO, an If costs more than it saves.
    """
    for node in list(nodes):
        if features := _match_instance_norm_2d(node):
            op = Ops(node)
            is_small = op.LessOrEqual(op.ReduceProd(op.Shape(features, start=2)), MAX_FUSED_NORM_AREA)
            fused, by_rows = (
                build_subgraph(partial(rewrite, node=node, features=features))
                for rewrite in (_apply_fused_norm, _rewrite_instance_norm)
            )
            op.replace_anchor(op.If(is_small, then_branch=fused, else_branch=by_rows))
            assert node.graph is not None
            node.graph.remove(node, safe=True)


def flatten_norms(nodes: Iterable[ir.Node]) -> None:
    """Stabilize each InstanceNorm among `nodes` with sums whose length does not depend on any side."""
    for node in list(nodes):
        if features := _match_instance_norm_2d(node):
            op = Ops(node)
            op.replace_anchor(_normalize_flattened(op, node, features))


def _match_instance_norm_2d(node: ir.Node) -> ir.Value | None:
    """Return the input of `node` if it is a float32 InstanceNorm of [N, C, H, W]."""
    if is_op(node, "InstanceNormalization") and _get_dtype(node) == ir.DataType.FLOAT:
        return node.inputs[0] if _get_rank(node.inputs[0]) == 4 else None
    return None


def _apply_fused_norm(op: Ops, node: ir.Node, features: ir.Value) -> ir.Value:
    if not is_centered(node):
        features = op.Sub(features, AxisReducer(op, features, [2, 3]).compute_mean(op, features))
    return op.InstanceNormalization(features, *filter(None, node.inputs[1:]), epsilon=_get_epsilon(node))


def get_norm_parameters(op: Ops, node: ir.Node, shape: list[int] | None = None) -> NormParameters:
    """The epsilon, scale and shift of a norm, with the latter two reshaped to `shape` if it is given."""

    def reshape(value: ir.Value | None) -> ir.Value:
        assert value is not None
        if (array := constant(value)) is not None:
            return op.make_value(array.reshape(shape or array.shape))
        value = op.Cast(value, to=op.float_type)
        return op.Reshape(value, shape) if shape else value

    shift = argument(node, 2)
    has_shift = shift is not None and not is_zero(shift)
    return NormParameters(_get_epsilon(node), reshape(node.inputs[1]), reshape(shift) if has_shift else None)


def _rewrite_instance_norm(op: Ops, node: ir.Node, features: ir.Value) -> ir.Value:
    if _get_rank(node.inputs[0]) == 4:
        parameters = get_norm_parameters(op, node, [-1, 1, 1])
        reducer = AxisReducer(op, features, [2, 3])
        return normalize(op, features, reducer, parameters, is_centered=is_centered(node))
    # Before opset 21, GroupNorm is exported as an InstanceNorm of [N, groups, the remaining elements].
    return _normalize_flattened(op, node, features)


def _normalize_flattened(op: Ops, node: ir.Node, features: ir.Value) -> ir.Value:
    return _normalize_groups(op, features, 0, get_norm_parameters(op, node, [-1, 1]))


def _rewrite_group_norm(op: Ops, node: ir.Node, features: ir.Value) -> ir.Value:
    parameters = get_norm_parameters(op, node, [-1, 1])
    group_count = node.attributes.get_int("num_groups", 1)
    normalized = _normalize_groups(op, features, group_count, NormParameters(parameters.epsilon))
    # The scale has one element per group in opset 18, and one per channel from opset 21.
    shape = op.Concat([0], op.Shape(parameters.scale, end=1), [-1], axis=0)
    result = op.Mul(op.Reshape(normalized, shape), parameters.scale)
    result = result if parameters.shift is None else op.Add(result, parameters.shift)
    return op.Reshape(result, op.Shape(features))


def _normalize_groups(op: Ops, features: ir.Value, group_count: int, parameters: NormParameters) -> ir.Value:
    """A `group_count` of 0 makes each channel a group."""
    groups = op.Reshape(features, [0, group_count, -1])
    normalized = normalize(op, groups, ChunkReducer(), parameters, is_centered=False)
    return op.Reshape(normalized, op.Shape(features))


def _rewrite_layer_norm(op: Ops, node: ir.Node, features: ir.Value) -> ir.Value | None:
    rank = _get_rank(node.inputs[0])
    if rank is None or any(statistic.uses() for statistic in node.outputs[1:]):
        return None
    reducer = _make_reducer(op, features, range(node.attributes.get_int("axis", -1) % rank, rank), rank)
    if reducer is None:
        return None
    return normalize(op, features, reducer, get_norm_parameters(op, node), is_centered=False)


def _rewrite_mean(op: Ops, node: ir.Node, features: ir.Value) -> ir.Value | None:
    axes, rank = get_mean_axes(node), _get_rank(node.inputs[0])
    if (reducer := _make_reducer(op, features, axes, rank)) is None:
        return None
    mean = reducer.compute_mean(op, features)
    keeps_axes = node.attributes.get_int("keepdims", 1) == 1
    if not _is_square(node.inputs[0]):  # A variance is a divisor, so only its relative error matters.
        centered = op.Sub(features, mean)
        residual = reducer.compute_mean(op, centered)
        for subtraction in find_mean_subtractions(node) if keeps_axes else []:
            difference = _cast(op, op.Sub(centered, residual), op.float_type, _get_dtype(node))
            Ops(subtraction).replace_anchor(difference)
        mean = op.Add(mean, residual)
    return mean if keeps_axes else op.Squeeze(mean, axes)


def _make_reducer(op: Ops, features: ir.Value, axes: Sequence[int], rank: int | None) -> Reducer | None:
    """Return None where `axes` cannot be those of the image: the batch and the channels, or unknown axes."""
    axes = [axis % rank for axis in axes] if rank else axes
    if not set(axes) - {0, 1} or min(axes) < 0:
        return None
    return ChunkReducer() if (rank, axes) == (3, [2]) else AxisReducer(op, features, axes)


REWRITES = {
    "InstanceNormalization": _rewrite_instance_norm,
    "GroupNormalization": _rewrite_group_norm,
    "LayerNormalization": _rewrite_layer_norm,
    "ReduceMean": _rewrite_mean,
    "GlobalAveragePool": _rewrite_mean,
}


def _get_epsilon(norm: ir.Node) -> float:
    return norm.attributes.get_float("epsilon", DEFAULT_EPSILON)


def _is_square(value: ir.Value | None) -> bool:
    node = value.producer() if value else None
    return node is not None and (is_op(node, "Pow") or (is_op(node, "Mul") and len(set(node.inputs)) == 1))


def _cast(op: Ops, value: ir.Value, source: ir.DataType | None, target: ir.DataType | None) -> ir.Value:
    return value if source == target else op.Cast(value, to=target)


def _get_dtype(node: ir.Node) -> ir.DataType | None:
    """The element type that a norm or mean computes in, if shape inference or its scale gives it."""
    values = [node.inputs[0], node.outputs[0], *([] if is_op(node, "ReduceMean") else node.inputs[1:])]
    return next((value.dtype for value in values if value is not None and value.dtype), None)


def _get_rank(value: ir.Value | None) -> int | None:
    if value is None or value.shape is not None:
        return None if value is None else len(value.shape or ())
    node = value.producer()
    weights = constant(node.inputs[1]) if node and is_op(node, "Conv", "ConvTranspose") else None
    return None if weights is None else weights.ndim
