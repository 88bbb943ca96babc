"""Winograd's transforms as two operators, each the other's gradient.

Cutting out the windows, padding them and transforming them is one sparse matrix, which acts on all channels
alike. `embedding_bag` multiplies by it in one trip through memory, and its sums keep one order.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

Matrix = tuple[tuple[float, ...], ...]


class Grid(NamedTuple):
    """Where the windows lie. At stride 2 each has four phases, which count as further channels."""

    rows: int
    columns: int
    tile: int
    stride: int = 1
    padding: int = 0
    reflect: int = False


class _Sparse(NamedTuple):
    columns: Tensor
    row_starts: Tensor
    values: Tensor

    def times(self, dense: Tensor) -> Tensor:
        return embedding_bag(self.columns, dense, self.row_starts, mode="sum", per_sample_weights=self.values)


@torch.library.custom_op("cgx::to_points", mutates_args=())
def to_points(maps: Tensor, matrix: Tensor, grid: list[int]) -> Tensor:
    """From [N, C, H, W] to [point, window, phase and channel], as `matrix @ window @ matrix.T`."""
    sparse = _sparse(maps.shape, tuple(map(tuple, matrix.tolist())), Grid(*grid), to_points=True)
    points = sparse.times(maps.permute(0, 2, 3, 1).flatten(0, 2).contiguous())
    return points.view(-1, len(matrix) ** 2, Grid(*grid).stride ** 2 * maps.shape[1]).transpose(0, 1)


@torch.library.custom_op("cgx::to_maps", mutates_args=())
def to_maps(points: Tensor, matrix: Tensor, grid: list[int], shape: list[int]) -> Tensor:
    """The transpose of `to_points`, which adds the windows up where they overlap."""
    count, channels, height, width = shape
    sparse = _sparse(torch.Size(shape), tuple(map(tuple, matrix.tolist())), Grid(*grid), to_points=False)
    maps = sparse.times(points.contiguous().view(-1, channels))
    return maps.view(count, height, width, channels).permute(0, 3, 1, 2)


@to_points.register_fake
def _empty_points(maps: Tensor, matrix: Tensor, grid: list[int]) -> Tensor:
    rows, columns, _, stride, *_ = grid
    windows = len(maps) * rows * columns
    return maps.new_empty(windows, len(matrix) ** 2, stride**2 * maps.shape[1]).transpose(0, 1)


@to_maps.register_fake
def _empty_maps(points: Tensor, matrix: Tensor, grid: list[int], shape: list[int]) -> Tensor:
    count, channels, height, width = shape
    return points.new_empty(count, height, width, channels).permute(0, 3, 1, 2)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.grid, ctx.shape = inputs[2], list(inputs[0].shape)


to_points.register_autograd(
    lambda ctx, gradient: (to_maps(gradient, ctx.saved_tensors[0], ctx.grid, ctx.shape), None, None),
    setup_context=_remember,
)
to_maps.register_autograd(
    lambda ctx, gradient: (to_points(gradient, ctx.saved_tensors[0], ctx.grid), None, None, None),
    setup_context=_remember,
)


@lru_cache(maxsize=256)
def _sparse(maps: torch.Size, matrix: Matrix, grid: Grid, *, to_points: bool) -> _Sparse:
    count, _, height, width = maps
    factors, phases = torch.tensor(matrix), grid.stride**2

    def along(tiles: int, length: int) -> tuple[Tensor, ...]:
        """For each entry along one axis: its tile, its phase, its point, its pixel and its value."""
        used = (factors.abs() > 1e-9).expand(tiles, grid.stride, -1, -1)
        tile, phase, point, place = used.nonzero().T
        pixel = (tile * grid.tile + place) * grid.stride + phase - grid.padding
        if grid.reflect:
            pixel = length - 1 - (length - 1 - pixel.abs()).abs()
        inside = (pixel >= 0) & (pixel < length)
        return tuple(each[inside] for each in (tile, phase, point, pixel, factors[point, place]))

    down, across = [each[:, None] for each in along(grid.rows, height)], along(grid.columns, width)
    sizes = grid.columns, grid.stride, len(matrix), width
    tile, phase, point, pixel = (y * size + x for y, x, size in zip(down, across, sizes, strict=False))
    picture, windows = torch.arange(count)[:, None, None], count * grid.rows * grid.columns
    window, pixel = picture * grid.rows * grid.columns + tile, picture * height * width + pixel
    if to_points:  # Window by window, so that a window's pixels stay in the cache.
        rows, columns = (window * len(matrix) ** 2 + point) * phases + phase, pixel
    else:
        rows, columns = pixel, (point * windows + window) * phases + phase
    rows, order = rows.flatten().sort(stable=True)
    row_count = windows * len(matrix) ** 2 * phases if to_points else count * height * width
    values = (down[-1] * across[-1]).expand(count, -1, -1)
    starts = torch.searchsorted(rows, torch.arange(row_count), out_int32=True)
    return _Sparse(columns.flatten()[order].int(), starts, values.flatten()[order])
