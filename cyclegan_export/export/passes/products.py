"""One convolution of tiled maps by Winograd's method: transform, multiply, and transform back."""

from functools import partial

import numpy as np
import onnx_ir as ir

from cyclegan_export.export.passes.convolution import Convolution
from cyclegan_export.export.passes.ops import Array, Ops
from cyclegan_export.export.passes.tiles import Grid, Tiled
from cyclegan_export.export.passes.toom_cook import Transforms

DEEP_CHANNELS = 256
"""With as many on both sides, a U-Net's level has few pixels and many weights."""


def convolve(transforms: Transforms, op: Ops, conv: Convolution, maps: Tiled) -> Tiled:
    """At stride 2, the four phases of the pixels count as further input channels."""
    (tile, points), stride = transforms.output.shape, conv.stride
    taps = np.concatenate([phase for row in _by_phase(conv) for phase in row], axis=1)
    windows = maps.windows(op, stride * tile, conv.input.margin, conv.input.mode, stride)
    spectra = _along_both_axes(op, transforms.input, windows, transforms.at_once)
    spectra = op.Reshape(spectra, [points, points, -1, taps.shape[1]])
    products = _multiply(op, spectra, transforms.kernel, taps, "YX", deep=_is_deep(conv))
    pixels = _along_both_axes(op, transforms.output, products, transforms.at_once)
    return _to_tiles(op, conv, pixels, maps.grid.scaled(1, stride, tile))


def double(transforms: Transforms, op: Ops, conv: Convolution, maps: Tiled) -> Tiled:
    """A halving's steps backwards. The four phases of the result share one transform of the input."""
    tile, points = transforms.output.shape
    spectra = _along_both_axes(op, transforms.output.T, maps.windows(op, tile, mode="constant"))
    spectra = op.Reshape(spectra, [points, 1, points, 1, -1, maps.channels])
    products = _multiply(op, spectra, transforms.kernel, _by_phase(conv), "YyXx", deep=_is_deep(conv))
    # A tile also adds to one pixel of each neighbour, and what it adds is simply its outermost product.
    # So the products are read like a picture, in windows with a margin of one.
    picture = Tiled(products, len(conv.weights), maps.grid.of_tiles(tile, 2 * points))
    windows = picture.windows(op, 2 * points, margin=1, mode="constant")
    # From [the last product of the tile before, the tile's own, the first of the next] to its own pixels.
    own, pixels = np.kron(transforms.input.T, np.eye(2))[1:-1], np.eye(2 * tile)
    matrix = np.hstack([pixels[:, :1], own, pixels[:, -1:]])
    return _to_tiles(op, conv, _along_both_axes(op, matrix, windows), maps.grid.scaled(2, 1, 2 * tile))


def _by_phase(conv: Convolution) -> Array:
    """The weights as [phase in y, phase in x, outputs, inputs, tap in y, tap in x]."""
    sides = [conv.kernel // conv.stride, conv.stride] * 2
    return conv.weights.reshape(*conv.weights.shape[:2], *sides).transpose(3, 5, 0, 1, 2, 4)


def _is_deep(conv: Convolution) -> bool:
    return conv.stride > 1 and min(conv.weights.shape[:2]) >= DEEP_CHANNELS


def _multiply(op: Ops, spectra: ir.Value, kernel: Array, taps: Array, stack: str, *, deep: bool) -> ir.Value:
    """One product of matrices for each place in `stack`: Y and X are the points, and y and x any phases."""
    # `taps` is [outputs, inputs, tap in y, tap in x], after the phases if it has any.
    given, wanted = "yxoiab"[-taps.ndim :], stack + ("oi" if deep else "io")
    sizes = dict(zip(given, taps.shape, strict=True)) | dict.fromkeys("YX", len(kernel))
    # Left to be folded later, since it makes 36 or 100 numbers of 9.
    weights = op.Einsum(np.einsum("Ya,Xb->YXab", kernel, kernel), taps, equation=f"YXab,{given}->{wanted}")
    weights.shape, weights.dtype = ir.Shape([sizes[axis] for axis in wanted]), ir.DataType.FLOAT
    if not deep:
        return op.MatMul(spectra, weights)
    # The runtime copies a product's right operand first. Here that would take longer than multiplying.
    turn = partial(op.Transpose, perm=[*range(len(stack)), len(stack) + 1, len(stack)])
    return turn(op.MatMul(weights, turn(spectra)))


def _to_tiles(op: Ops, conv: Convolution, pixels: ir.Value, grid: Grid) -> Tiled:
    outputs = len(conv.weights)
    result = op.Reshape(pixels, grid.shape(outputs))
    return Tiled(result if conv.bias is None else op.Add(result, conv.bias), outputs, grid)


def _along_both_axes(op: Ops, matrix: Array, squares: ir.Value, at_once: bool = False) -> ir.Value:
    """Transform the y and the x of [y, x, ...]."""
    after, before = matrix.shape
    if at_once:
        return op.MatMul(np.kron(matrix, matrix), op.Reshape(squares, [before**2, -1]))
    squares = op.MatMul(matrix, op.Reshape(squares, [before, -1]))
    return op.MatMul(matrix, op.Reshape(squares, [after, before, -1]))
