"""How far the edge of a window reaches into each map, and which operators are local at all.

A stage pads a window as if it were the whole picture. That is right where the window ends with the picture.
Elsewhere it spoils a few cells, and each convolution spreads the damage further in.
"""

from dataclasses import dataclass, replace
from typing import Self

import onnx_ir as ir

from cyclegan_export.export.passes.ops import argument, constant, is_op

POINTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Neg", "Abs", "Min", "Max", "Round", "Clip", "Cast"),
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Gelu", "Tanh", "Sigmoid", "Identity", "BatchNormalization"),
)
TO_PLANES, TO_PIXELS = (0, 3, 1, 2), (0, 2, 3, 1)
CELLS_AROUND = {"nearest": 1, "linear": 1, "cubic": 2}


class UncuttableError(Exception):
    """Why a graph cannot be run in pieces."""


@dataclass(frozen=True)
class Reach:
    """Along either axis, a window of n pixels gives a map of n / `step` + `excess` cells.

    Those from `first` up to n / `step` + `last` are the same as in the whole picture's map.
    """

    step: int = 1
    excess: int = 0
    first: int = 0
    last: int = 0
    channel_axis: int = 1

    @property
    def halo(self) -> int:
        return self.step * max(self.first, -self.last)

    def padded(self, before: int, after: int) -> Self:
        return replace(
            self, excess=self.excess + before + after, first=self.first + before, last=self.last + before
        )

    def filtered(self, kernel: int, stride: int) -> "Reach":
        excess, last = ((end - kernel) // stride + 1 for end in (self.excess, self.last))
        return Reach(self.step * stride, excess, -(-self.first // stride), last)

    def enlarged(self, times: int, around: int) -> "Reach":
        """Each cell becomes `times` cells, which also depend on the cells `around` it."""
        if self.step % times:
            raise UncuttableError("it has maps that are larger than the picture")
        first, last = times * (self.first + around), times * (self.last - around)
        return Reach(self.step // times, times * self.excess, first, last)

    def transposed(self, kernel: int, stride: int, before: int, after: int) -> "Reach":
        wide, overlap = self.enlarged(stride, 0), kernel - stride
        excess = wide.excess + overlap - before - after
        return Reach(
            wide.step, excess, max(wide.first + overlap - before, 0), min(wide.last - before, excess)
        )


def follow(node: ir.Node, known: dict[ir.Value, Reach]) -> Reach:
    """The reach in the result of `node`. Those of its inputs that are maps are in `known`."""
    maps = [known[value] for value in node.inputs if value in known]
    reach, attributes = maps[0], node.attributes
    if is_op(node, *POINTWISE) or (
        is_op(node, "Concat") and attributes.get_int("axis") == reach.channel_axis
    ):
        others = [value for value in node.inputs if value is not None and value not in known]
        alike = len({(each.step, each.excess, each.channel_axis) for each in maps}) == 1
        if alike and (is_op(node, "BatchNormalization") or all(_is_even(value, reach) for value in others)):
            return replace(reach, first=max(m.first for m in maps), last=min(m.last for m in maps))
    elif is_op(node, "Transpose"):
        if tuple(attributes.get_ints("perm", [])) == (TO_PIXELS if reach.channel_axis == 1 else TO_PLANES):
            return replace(reach, channel_axis=4 - reach.channel_axis)
    elif len(maps) == 1 and node.inputs[0] in known and (result := _follow_spatial(node, reach)):
        return result
    raise UncuttableError(f"its {node.op_type} may depend on the size of the picture, or on all of it")


def _is_even(operand: ir.Value, reach: Reach) -> bool:
    """Whether it is the same for every cell of the maps that it is broadcast to."""
    if operand.shape is None:
        return False
    axes = range(4 - len(operand.shape), 4)
    return all(
        size == 1 for axis, size in zip(axes, operand.shape, strict=True) if axis != reach.channel_axis
    )


def _follow_spatial(node: ir.Node, reach: Reach) -> Reach | None:
    attributes = node.attributes
    if reach.channel_axis != 1:
        return None
    if is_op(node, "Conv", "ConvTranspose", "AveragePool", "MaxPool"):
        return _follow_kernel(node, reach)
    if is_op(node, "DepthToSpace"):
        return reach.enlarged(attributes.get_int("blocksize", 1), 0)
    if is_op(node, "Pad") and argument(node, 3) is None and attributes.get_string("mode") != "wrap":
        match _numbers(argument(node, 1)):
            case [0, 0, top, left, 0, 0, bottom, right] if top == left >= 0 and bottom == right >= 0:
                return reach.padded(int(top), int(bottom))
    # With aligned corners, where a cell is sampled depends on the size of the map.
    sampling = attributes.get_string("coordinate_transformation_mode", "half_pixel")
    if is_op(node, "Resize") and sampling in ("half_pixel", "pytorch_half_pixel", "asymmetric"):
        match _numbers(argument(node, 2)):
            case [1, 1, down, across] if down == across == int(down):
                return reach.enlarged(int(down), CELLS_AROUND[attributes.get_string("mode", "nearest")])
    return None


def _follow_kernel(node: ir.Node, reach: Reach) -> Reach | None:
    attributes, weights = node.attributes, argument(node, 1)
    plain = attributes.get_string("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    pads = attributes.get_ints("pads", [0] * 4)
    pairs = (
        attributes.get_ints("kernel_shape", weights.shape[2:] if weights and weights.shape else ()),
        *(attributes.get_ints(name, [1]) for name in ("strides", "dilations")),
        *(pads[:2], pads[2:], attributes.get_ints("output_padding", [0])),
    )
    square = all(len(set(pair)) == 1 and isinstance(pair[0], int) for pair in pairs)
    if not (plain and square) or attributes.get_int("ceil_mode") or "output_shape" in attributes:
        return None
    taps, stride, dilation, before, after, extra = (int(str(pair[0])) for pair in pairs)
    kernel = (taps - 1) * dilation + 1
    if is_op(node, "ConvTranspose"):
        return reach.transposed(kernel, stride, before, after - extra)
    return reach.padded(before, after).filtered(kernel, stride)


def _numbers(value: ir.Value | None) -> list[float]:
    array = constant(value)
    return [] if array is None else list(array.tolist())
