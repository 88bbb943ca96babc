"""Takes out of a graph all that looks at the whole picture: the pixel contract's padding, and the norms."""

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from onnx_ir.passes import common

from cyclegan_export.export.passes.centering import (
    find_mean_subtractions,
    is_centered,
    is_spatial_mean,
    mark_centered_norms,
)
from cyclegan_export.export.passes.moments import rescale_centered
from cyclegan_export.export.passes.ops import Ops, argument, constant, is_op, is_zero
from cyclegan_export.export.passes.stable_norm import get_norm_parameters
from cyclegan_export.pieces.reach import UncuttableError
from cyclegan_export.pieces.stages import statistic_names


def drop_frame(model: ir.Model) -> tuple[int, int]:
    """Bypass the padding and the crop, and give the multiple and the least size that they stood for."""
    graph = model.graph
    pads = [
        node for node in graph if _is_sized(node, "Pad", 1) and node.attributes.get_string("mode") == "edge"
    ]
    crops = [node for node in graph if _is_sized(node, "Slice", 2) and is_zero(node.inputs[1])]
    if not pads or not crops:
        raise UncuttableError("it runs at one size only, or on one picture at a time")
    if any(is_op(node, "Conv", "ConvTranspose") for node in part(model, pads[-1].outputs[0]).graph):
        raise UncuttableError("it pads its maps according to their size")
    least = _padded(model, pads[-1], 1)
    multiple = _padded(model, pads[-1], least + 1) - least
    for node in (*pads, *crops):
        assert node.inputs[0] is not None
        node.outputs[0].replace_all_uses_with(node.inputs[0])
    common.RemoveUnusedNodesPass()(model)
    common.ShapeInferencePass(strict_mode=False)(model)
    return multiple, least


def open_norms(model: ir.Model) -> dict[ir.Value, ir.Value]:
    """Make each mean and variance over the picture an input. Gives the maps that each is taken from."""
    graph = model.graph
    mark_centered_norms(graph)
    measured: dict[ir.Value, ir.Value] = {}

    def statistics(maps: ir.Value) -> list[ir.Value]:
        shape = ir.Shape([1, maps.shape[1] if maps.shape else None, 1, 1])
        names = statistic_names(str(maps.name))
        if not any(value.name in names for value in measured):
            for name in names:
                graph.inputs.append(value := ir.Value(name=name, type=maps.type, shape=shape))
                measured[value] = maps
        return [value for value in measured if value.name in names]

    for node in graph:
        if (maps := argument(node, 0)) is None:
            continue
        op = Ops(node, maps.dtype or ir.DataType.FLOAT)
        if is_spatial_mean(node):
            mean, residual, _ = statistics(maps)
            for subtraction in find_mean_subtractions(node):
                Ops(subtraction).replace_anchor(op.Sub(op.Sub(maps, mean), residual))
            op.replace_anchor(op.Identity(mean))
        elif is_op(node, "InstanceNormalization"):
            if any(constant(value) is None for value in node.inputs[1:]):
                raise UncuttableError("its norms have weights that it computes as it runs")
            mean, residual, variance = statistics(maps)
            parameters = get_norm_parameters(op, node, [1, -1, 1, 1])
            correction = None if is_centered(node) else residual
            op.replace_anchor(rescale_centered(op, op.Sub(maps, mean), variance, correction, parameters))
    graph.outputs.extend(dict.fromkeys(measured.values()))  # Some maps are made only to be measured.
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
    common.ShapeInferencePass(strict_mode=False)(model)
    return measured


def part(model: ir.Model, *outputs: ir.Value, inputs: list[ir.Value] | None = None) -> ir.Model:
    """A copy of what lies between some values."""
    graph = ir.convenience.extract(model.graph, inputs or model.graph.inputs, outputs)
    return ir.Model(graph, ir_version=model.ir_version)


def _is_sized(node: ir.Node, op_type: str, index: int) -> bool:
    """Whether that argument is worked out from the picture's size."""
    return is_op(node, op_type) and constant(argument(node, index)) is None


def _padded(model: ir.Model, pad: ir.Node, side: int) -> int:
    picture = model.graph.inputs[0]
    assert picture.shape is not None
    blank = np.zeros((1, side, side, int(str(picture.shape[3]))), np.uint8)
    evaluator = ReferenceEvaluator(ir.to_proto(part(model, pad.outputs[0])))
    return int(next(iter(evaluator.run(None, {str(picture.name): blank}))).shape[2])
