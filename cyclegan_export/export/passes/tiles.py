"""Feature maps cut into square tiles, as [place in tile, N, tile, C], for pictures of any size.

In this order the windows of a convolution are one Gather of whole rows. Tiles at the bottom and right may
reach past the picture: what lies out there is finite but meaningless, and no window or norm reads it.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import onnx_ir as ir

from cyclegan_export.export.passes.ops import Ops

OUTSIDE = -(2**30)
"""A part of a row's index that keeps the whole negative. Two must fit OpenVINO's int32."""


@dataclass(eq=False)
class Grid:
    """Where each pixel of a batch lies among the tiles. Sizes are int64 [1] values, known at run time."""

    op: Ops
    batch: ir.Value
    height: ir.Value
    width: ir.Value
    tile: int
    _rows: dict[tuple[int, int, str, int], ir.Value] = field(default_factory=dict, init=False)

    def shape(self, channels: int) -> ir.Value:
        return self.op.Concat([self.tile**2], self.batch, self._tiles, [channels], axis=0)

    def scaled(self, times: int, over: int, tile: int) -> Self:
        """The grid for maps of `times` / `over` the size, rounded down."""
        if times == over:
            return self if tile == self.tile else replace(self, tile=tile)
        height, width = (self.op.Div(self.op.Mul(size, times), over) for size in (self.height, self.width))
        return replace(self, height=height, width=width, tile=tile)

    def of_tiles(self, step: int, tile: int) -> Self:
        """The grid that has a whole tile for each square of side `step` in this one."""
        op = self.op
        height, width = (
            op.Mul(op.Div(op.Add(size, step - 1), step), tile) for size in (self.height, self.width)
        )
        return replace(self, height=height, width=width, tile=tile)

    def window_rows(self, step: int, margin: int, mode: str, least: int) -> ir.Value:
        """[y, x, N, down, across]: the row of each pixel in squares of side `step` with `margin` round them.

        Padding costs nothing, as it is folded into these indices. Zeros are row -1.
        A last square with fewer than `least` pixels of the picture along a side is left out.
        """
        key = step, margin, mode, least
        if key not in self._rows:
            op, plane = self.op, self.op.Mul(self.batch, self._tiles)

            def along(size: ir.Value, place_stride: ir.Value, tile_stride: ir.Value | int) -> ir.Value:
                at, last = self._positions(op.Sub(size, least - 1), step, margin), op.Sub(size, 1)
                if mode == "reflect":
                    at = op.Sub(last, op.Abs(op.Sub(last, op.Abs(at))))
                inside = op.Min(op.Max(at, 0), last)
                place, tile = op.Mod(inside, self.tile), op.Div(inside, self.tile)
                part = op.Add(op.Mul(place, place_stride), op.Mul(tile, tile_stride))
                return op.Where(op.Equal(at, inside), part, OUTSIDE) if mode == "constant" else part

            y = along(self.height, op.Mul(plane, self.tile), self._count(self.width))
            x = along(self.width, plane, 1)
            picture = op.Mul(op.Range(0, op.Squeeze(self.batch), 1), self._tiles)
            rows = op.Add(op.Unsqueeze(y, [1, 2, 4]), op.Unsqueeze(picture, [1, 2]))
            self._rows[key] = op.Max(op.Add(rows, op.Unsqueeze(x, [0, 2, 3])), -1)
        return self._rows[key]

    def compute_mean(self, op: Ops, features: ir.Value) -> ir.Value:
        """The [N, 1, C] mean of tiled `features`. Each row of tiles is summed separately, for accuracy."""
        rows = op.Reshape(features, op.Concat(self._row_shape, [-1], axis=0))
        row_sums = op.ReduceSum(op.MatMul(self._mean_weights, rows), [0], keepdims=0)
        return op.ReduceSum(op.Reshape(row_sums, [0, 0, -1]), [1])

    def compute_mean_square(self, op: Ops, features: ir.Value) -> ir.Value:
        return self.compute_mean(op, op.Mul(features, features))

    @cached_property
    def _row_shape(self) -> ir.Value:
        tile_counts = self._count(self.height), self._count(self.width)
        return self.op.Concat([self.tile**2], self.batch, *tile_counts, axis=0)

    @cached_property
    def _mean_weights(self) -> ir.Value:
        """[index in tile, 1, tile row, 1, tile column]: 1 / area inside the image, and 0 outside."""
        op = self.op

        def along(size: ir.Value) -> ir.Value:
            inside = op.Less(self._positions(size, self.tile, 0), size)
            return op.Div(op.Cast(inside, to=ir.DataType.FLOAT), op.Cast(size, to=ir.DataType.FLOAT))

        weights = op.Mul(op.Unsqueeze(along(self.height), [1, 3]), op.Unsqueeze(along(self.width), [0, 2]))
        return op.Reshape(weights, op.Concat([self.tile**2, 1], self._count(self.height), [1, -1], axis=0))

    @cached_property
    def _tiles(self) -> ir.Value:
        return self.op.Mul(self._count(self.height), self._count(self.width))

    def _count(self, size: ir.Value) -> ir.Value:
        return self.op.Div(self.op.Add(size, self.tile - 1), self.tile)

    def _positions(self, size: ir.Value, step: int, margin: int) -> ir.Value:
        """[place in window, window] along one axis."""
        starts = self.op.Range(0, self.op.Squeeze(size), step)
        return self.op.Add(starts, np.arange(-margin, step + margin)[:, None])


@dataclass(frozen=True)
class Tiled:
    value: ir.Value
    channels: int
    grid: Grid

    @classmethod
    def from_maps(cls, op: Ops, maps: ir.Value, channels: int) -> Self:
        """[N, C, H, W] maps, in tiles of one pixel."""
        shape = op.Shape(maps)
        batch, height, width = (op.Gather(shape, [axis]) for axis in (0, 2, 3))
        grid = Grid(op, batch, height, width, tile=1)
        return cls(op.Reshape(op.Transpose(maps, perm=[0, 2, 3, 1]), grid.shape(channels)), channels, grid)

    def to_maps(self, op: Ops) -> ir.Value:
        return op.Transpose(op.Squeeze(self.windows(op, 1), [0, 1]), perm=[0, 3, 1, 2])

    def windows(self, op: Ops, step: int, margin: int = 0, mode: str = "edge", stride: int = 1) -> ir.Value:
        """[y, x, N, down, across, C]. With a stride, [y, x, window, phase in y, phase in x, C]."""
        indices = self.grid.window_rows(step, margin, mode, least=stride)
        if stride > 1:
            by_phase = op.Reshape(indices, [(step + 2 * margin) // stride, stride] * 2 + [-1])
            indices = op.Transpose(by_phase, perm=[0, 2, 4, 1, 3])
        rows = op.Reshape(self.value, [-1, self.channels])
        if mode == "constant":
            rows = op.Concat(rows, np.zeros((1, self.channels)), axis=0)
        return op.Gather(rows, indices)

    def value_on(self, op: Ops, grid: Grid) -> ir.Value:
        """The same maps in the tiles of another grid of the same size."""
        if grid is self.grid:
            return self.value
        return op.Reshape(self.windows(op, grid.tile), grid.shape(self.channels))
