"""Winograd for a ResNet's 3x3 convolutions, and for the 4x4 ones with which a U-Net halves and doubles.

Norms, ReLUs and skips do not care for the order of pixels, so the maps stay in tiles from one convolution to
the next. Every result is also offered as plain maps; where nobody takes those, they are swept as dead nodes.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from cyclegan_export.export import CpuPrecision, Strided
from cyclegan_export.export.passes.centering import is_centered
from cyclegan_export.export.passes.convolution import Convolution, match_convolution
from cyclegan_export.export.passes.depths import node_depths
from cyclegan_export.export.passes.moments import normalize
from cyclegan_export.export.passes.ops import Ops, is_op
from cyclegan_export.export.passes.products import convolve, double
from cyclegan_export.export.passes.stable_norm import get_norm_parameters
from cyclegan_export.export.passes.tiles import Tiled
from cyclegan_export.export.passes.toom_cook import toom_cook

Builder = Callable[[Ops, Convolution, Tiled], Tiled]

LEAST_CHANNELS = {"fp32": 48, "bf16": 96}
"""With fewer on either side, the transforms cost what the multiplications save."""

STRIDED_TILES = {1: 4, 2: 4, 3: 4, 4: 4, 5: 2}
"""By how often the smaller side's maps have been halved. Deeper still, tiles of one pixel save no products,
but make one MatMul of a whole batch, where a runtime's own convolution reads the weights for each picture."""


def use_winograd(
    graph: ir.Graph, tile: int, strided: Strided = "none", depth: int = 0, precision: CpuPrecision = "fp32"
) -> None:
    """Rewrite the 3x3 convolutions with `tile` x `tile` outputs at a time, and the 4x4 ones in `strided`.

    `depth` is how often the graph's input has been halved already.
    """
    depths = node_depths(graph, depth)
    in_tiles: dict[ir.Value | None, Tiled] = {}
    for node in graph:
        op, conv = Ops(node), match_convolution(node)
        result: Tiled | None
        if conv and (build := _builder(conv, tile, _strided_tile(strided, depths[node]), precision)):
            source = conv.input.source
            if source not in in_tiles:
                in_tiles[source] = Tiled.from_maps(op, source, conv.weights.shape[1])
            result = build(op, conv, in_tiles[source])
        else:
            result = _follow(op, node, [in_tiles.get(value) for value in node.inputs])
        if result is not None:
            maps = result.to_maps(op)
            op.replace_anchor(maps)
            in_tiles[maps] = result


def _strided_tile(strided: Strided, depth: int) -> int | None:
    if strided == "all":
        return STRIDED_TILES.get(depth, 1)
    return 1 if strided == "deep" and depth >= max(STRIDED_TILES) else None


def _builder(
    conv: Convolution, tile: int, strided_tile: int | None, precision: CpuPrecision
) -> Builder | None:
    if conv.input.margin != 1 or min(conv.weights.shape[:2]) < LEAST_CHANNELS[precision]:
        return None
    if (conv.kernel, conv.stride, conv.transposed) == (3, 1, False):
        return partial(convolve, toom_cook(tile, 3, at_once=precision == "bf16"))
    if (conv.kernel, conv.stride) == (4, 2) and strided_tile:
        # Along each axis, four taps at stride 2 are two for the even pixels and two for the odd.
        return partial(double if conv.transposed else convolve, toom_cook(strided_tile, 2))
    return None


def _follow(op: Ops, node: ir.Node, operands: list[Tiled | None]) -> Tiled | None:
    """The node's result in tiles, if its inputs are in tiles and it can work there."""
    match operands:
        case [Tiled() as maps] if is_op(node, "Relu", "LeakyRelu", "Identity"):
            attributes = {name: attribute.value for name, attribute in node.attributes.items()}
            return replace(maps, value=getattr(op, node.op_type)(maps.value, **attributes))
        case [Tiled() as maps, None, None] if is_op(node, "InstanceNormalization"):
            parameters = get_norm_parameters(op, node, [-1])
            normalized = normalize(op, maps.value, maps.grid, parameters, is_centered=is_centered(node))
            return replace(maps, value=normalized)
        # Add can also broadcast. Maps that came from one source, by steps that keep the size, do not.
        case [Tiled() as left, Tiled() as right] if (
            is_op(node, "Add") and left.grid.height is right.grid.height
        ):
            grid = max(left.grid, right.grid, key=lambda grid: grid.tile)
            return Tiled(op.Add(left.value_on(op, grid), right.value_on(op, grid)), left.channels, grid)
        case [Tiled() as left, Tiled() as right] if (
            is_op(node, "Concat") and node.attributes.get_int("axis") == 1
        ):
            joined = op.Concat(left.value_on(op, right.grid), right.value, axis=-1)
            return Tiled(joined, left.channels + right.channels, right.grid)
    return None
