"""The pixel contract as ONNX nodes, to go round a graph that did not come from our PyTorch module."""

import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper

from cyclegan_export.export.graph_trials import Sizes, compute_rescaling
from cyclegan_export.models.io_ranges import SIGNED_RANGE, Interval, IoRanges

FROM_PIXELS = """
    floats = Cast <to = 1> (input)
    planes = Transpose <perm = [0, 3, 1, 2]> (floats)
    half_range = Constant <value_float = 127.5> ()
    one = Constant <value_float = 1.0> ()
    scaled = Div (planes, half_range)
    maps = Sub (scaled, one)
    size = Shape <start = 2> (maps)
    axes = Constant <value_ints = [2, 3]> ()
    corner = Constant <value_ints = [0, 0]> ()
    ones = Constant <value_ints = [1, 1]> ()
"""
TO_PIXELS = """
    shifted = Add (result, one)
    levels = Mul (shifted, half_range)
    rounded = Round (levels)
    black = Constant <value_float = 0.0> ()
    white = Constant <value_float = 255.0> ()
    clipped = Clip (rounded, black, white)
    interleaved = Transpose <perm = [0, 2, 3, 1]> (clipped)
    output = Cast <to = 2> (interleaved)
"""

PAD = """
    multiple = Constant <value_int = {multiple}> ()
    least = Constant <value_int = {least}> ()
    excess = Mod (size, multiple)
    shortfall = Sub (multiple, excess)
    to_multiple = Mod (shortfall, multiple)
    to_least = Sub (least, size)
    margins = Max (to_multiple, to_least)
    pads = Concat <axis = 0> (corner, corner, corner, margins)
    fitted = Pad <mode = "edge"> (maps, pads)
"""
CROP = """
    result = Slice (translated, corner, size, axes)
"""

# The margin can be most of the frame. Mirror images give InstanceNorm the picture's own statistics.
RESAMPLE = """
    frame = Constant <value_ints = [{height}, {width}]> ()
    swap = Constant <value_ints = [1, 0]> ()
    other_side = Gather (size, swap)
    other_frame = Gather (frame, swap)
    stretched = Mul (size, other_frame)
    in_proportion = Div (stretched, other_side)
    bounded = Min (in_proportion, frame)
    inner = Max (bounded, ones)
    leading = Shape <end = 2> (maps)
    inner_shape = Concat <axis = 0> (leading, inner)
    along_2 = Resize <mode = "linear", antialias = 1> (maps, "", "", inner_shape)
    zero = Constant <value_int = 0> ()
    step = Constant <value_int = 1> ()
"""
MIRROR = """
    side_{axis} = Constant <value_int = {side}> ()
    length_{axis} = Gather (inner, side_{axis})
    end_{axis} = Gather (frame, side_{axis})
    period_{axis} = Add (length_{axis}, length_{axis})
    places_{axis} = Range (zero, end_{axis}, step)
    forth_{axis} = Mod (places_{axis}, period_{axis})
    last_{axis} = Sub (period_{axis}, step)
    back_{axis} = Sub (last_{axis}, forth_{axis})
    sources_{axis} = Min (forth_{axis}, back_{axis})
    {result} = Gather <axis = {axis}> (along_{axis}, sources_{axis})
"""
RESTORE = """
    cropped = Slice (translated, corner, inner, axes)
    result_leading = Shape <end = 2> (cropped)
    result_shape = Concat <axis = 0> (result_leading, size)
    result = Resize <mode = "linear", antialias = 1> (cropped, "", "", result_shape)
"""


def frame(
    core: GraphProto,
    sizes: Sizes | tuple[int, int],
    channels: tuple[int, int],
    ranges: IoRanges,
    *,
    batches: bool,
) -> GraphProto:
    """`core`, which takes `sizes` or one height and width, as a graph on uint8 [N, H, W, C] of any size."""
    if isinstance(sizes, Sizes):
        fit, unfit = PAD.format(multiple=sizes.multiple, least=sizes.least), CROP
    else:
        fit, unfit = RESAMPLE.format(height=sizes[0], width=sizes[1]), RESTORE
        fit += MIRROR.format(axis=2, side=0, result="along_3") + MIRROR.format(
            axis=3, side=1, result="fitted"
        )
    core = onnx.compose.add_prefix_graph(core, "generator/")
    ends = (
        helper.make_tensor_value_info(name, TensorProto.UINT8, ["N", "H", "W", count])
        for name, count in zip(("input", "output"), channels, strict=True)
    )
    middle = _between(core, ranges, "fitted", "translated") if batches else _one_at_a_time(core, ranges)
    nodes = [*_nodes(FROM_PIXELS + fit), *middle, *_nodes(unfit + TO_PIXELS)]
    return helper.make_graph(nodes, "generator", [next(ends)], [next(ends)], core.initializer)


def _between(core: GraphProto, ranges: IoRanges, source: str, result: str) -> list[NodeProto]:
    """The nodes that run `core` from the value `source` to the value `result`, both float32 in [-1, 1]."""
    image = core.input[0]
    core_input = source if ranges.input == SIGNED_RANGE else "core_input"
    core_output = result if ranges.output == SIGNED_RANGE else "core_output"
    return [
        *_build_rescaling(source, SIGNED_RANGE, core_input, ranges.input),
        helper.make_node("Cast", [core_input], [image.name], to=image.type.tensor_type.elem_type),
        *core.node,
        helper.make_node("Cast", [core.output[0].name], [core_output], to=TensorProto.FLOAT),
        *_build_rescaling(core_output, ranges.output, result, SIGNED_RANGE),
    ]


def _build_rescaling(
    source: str, source_range: Interval, result: str, result_range: Interval
) -> list[NodeProto]:
    if source_range == result_range:
        return []
    scale, offset = compute_rescaling(source_range, result_range)
    return [
        helper.make_node("Constant", [], [f"{result}_scale"], value_float=scale),
        helper.make_node("Constant", [], [f"{result}_offset"], value_float=offset),
        helper.make_node("Mul", [source, f"{result}_scale"], [f"{result}_scaled"]),
        helper.make_node("Add", [f"{result}_scaled", f"{result}_offset"], [result]),
    ]


def _one_at_a_time(core: GraphProto, ranges: IoRanges) -> list[NodeProto]:
    each, its = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("each", "its"))
    body = helper.make_graph(_between(core, ranges, "each", "its"), "one_picture", [each], [its])
    return [
        *_nodes("batch_axis = Constant <value_ints = [1]> ()  singles = Unsqueeze (fitted, batch_axis)"),
        helper.make_node("Scan", ["singles"], ["results"], body=body, num_scan_inputs=1),
        *_nodes("translated = Squeeze (results, batch_axis)"),
    ]


def _nodes(text: str) -> list[NodeProto]:
    return list(onnx.parser.parse_graph(f"nodes () => () {{ {text} }}").node)
