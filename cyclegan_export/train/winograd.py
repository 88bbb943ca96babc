"""Convolutions with a quarter to two thirds of the multiplications, for both gradients as well."""

from math import ceil
from typing import Any

import torch
from torch import Tensor, nn

from cyclegan_export.export.passes.toom_cook import toom_cook
from cyclegan_export.train.windows import Grid, to_maps, to_points

Conv = nn.Conv2d | nn.ConvTranspose2d

# By kernel size and stride, the outputs along a tile. At stride 2, each phase of the pixels meets two taps.
TILES = {(3, 1): 4, (4, 1): 3, (3, 2): 4, (4, 2): 4}
SMALL_TILE = 2
# Below these, the transforms cost more than they save.
LEAST_CHANNELS = 64
LEAST_TILES = 16
LEAST_MULTIPLICATIONS_SAVED = 1e8


def _matrices(tile: int, taps: int) -> list[Tensor]:
    transforms = toom_cook(tile, taps)
    return [
        torch.tensor(m.copy()).float() for m in (transforms.input, transforms.kernel, transforms.output.T)
    ]


_MATRICES = {form: _matrices(*form) for form in [(4, 3), (3, 4), (4, 2), (SMALL_TILE, 2)]}


def suits(layer: Conv) -> bool:
    return (layer.kernel_size[0], layer.stride[0]) in TILES and (layer.padding, layer.groups) == ((1, 1), 1)


def convolve(layer: Conv, maps: Tensor) -> Tensor | None:
    """Without the bias, or None where nothing would be gained."""
    size, stride = layer.kernel_size[0], layer.stride[0]
    count, _, *sides = maps.shape
    coarse = sides if layer.transposed else [(side + 2 - size) // stride + 1 for side in sides]
    result = [side * stride for side in sides] if layer.transposed else coarse
    tile = SMALL_TILE if stride == 2 and max(coarse) <= SMALL_TILE else TILES[size, stride]
    taps = ceil(size / stride)
    rows, columns = (ceil(side / tile) for side in coarse)
    saved = coarse[0] * coarse[1] * size**2 - rows * columns * (stride * (tile + taps - 1)) ** 2
    saved *= count * layer.in_channels * layer.out_channels
    narrow = min(layer.in_channels, layer.out_channels) < LEAST_CHANNELS
    if narrow or saved < LEAST_MULTIPLICATIONS_SAVED or count * rows * columns < LEAST_TILES:
        return None

    for_windows, for_kernels, for_tiles = _MATRICES[tile, taps]
    windows = for_windows, list(Grid(rows, columns, tile, stride, 1, int(layer.padding_mode == "reflect")))
    tiles = for_tiles, list(Grid(rows, columns, tile))
    # A transposed convolution takes a strided one's steps backwards.
    before, after = (tiles, windows) if layer.transposed else (windows, tiles)
    kernels = to_points(layer.weight, for_kernels, list(Grid(1, 1, taps, stride)))
    points = to_points(maps, *before)
    products = points @ kernels if layer.transposed else _TimesTransposed.apply(points, kernels)
    convolved: Tensor = to_maps(products, *after, [count, layer.out_channels, *result])
    return convolved


class _TimesTransposed(torch.autograd.Function):
    """Autograd's own gradient of the kernels would come out transposed, and need a copy."""

    @staticmethod
    def forward(ctx: Any, points: Tensor, kernels: Tensor) -> Tensor:
        ctx.save_for_backward(points, kernels)
        return points @ kernels.mT

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        points, kernels = ctx.saved_tensors
        return gradient @ kernels, gradient.mT @ points if ctx.needs_input_grad[1] else None
