"""Means and variances as ONNX nodes whose rounding error does not grow with the area of the image.

A CPU runtime accumulates a whole reduction in one float32. On a nearly uniform image every addition rounds
in the same direction, and normalization amplifies the accumulated error.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from cyclegan_export.export.passes.ops import Array, Ops

CHUNK_LENGTH = 256


class Reducer(Protocol):
    """Reductions over the normalized axes. The results broadcast against the input."""

    def compute_mean(self, op: Ops, features: ir.Value) -> ir.Value: ...

    def compute_mean_square(self, op: Ops, features: ir.Value) -> ir.Value: ...


class AxisReducer:
    """Reduces nonnegative `axes` one at a time, so that no sum is longer than one axis of `features`."""

    def __init__(self, op: Ops, features: ir.Value, axes: Sequence[int]) -> None:
        self._axes = sorted(axes)
        self._lengths = {axis: get_axis_length(op, features, axis) for axis in axes}

    def compute_mean(self, op: Ops, features: ir.Value) -> ir.Value:
        return self._average_row_sums(op, op.ReduceSum(features, self._axes[-1:], keepdims=0))

    def compute_mean_square(self, op: Ops, features: ir.Value) -> ir.Value:
        row_norms = op.ReduceL2(features, self._axes[-1:], keepdims=0)  # Allocates no tensor of squares.
        return self._average_row_sums(op, op.Mul(row_norms, row_norms))

    def _average_row_sums(self, op: Ops, row_sums: ir.Value) -> ir.Value:
        # OpenVINO would merge adjacent ReduceMeans into one long sum. ONNX Runtime is slow with a trailing
        # axis of length 1, hence keepdims=0.
        means = op.Div(row_sums, self._lengths[self._axes[-1]])
        for axis in reversed(self._axes[:-1]):
            means = op.Div(op.ReduceSum(means, [axis], keepdims=0), self._lengths[axis])
        return op.Unsqueeze(means, self._axes)


class ChunkReducer:
    """Reduces the last axis of [N, C, flattened image] in chunks of `CHUNK_LENGTH`."""

    def compute_mean(self, op: Ops, features: ir.Value) -> ir.Value:
        sums = self._sum_chunks(op, self._sum_chunks(op, features))
        return op.ReduceSum(op.Div(sums, get_axis_length(op, features, -1)), [-1])

    def compute_mean_square(self, op: Ops, features: ir.Value) -> ir.Value:
        return self.compute_mean(op, op.Mul(features, features))

    def _sum_chunks(self, op: Ops, features: ir.Value) -> ir.Value:
        remainder = op.Mod(op.Shape(features, start=2), CHUNK_LENGTH)
        padding = op.Sub(CHUNK_LENGTH, remainder)
        padded = op.Pad(features, op.Concat([0] * 5, padding, axis=0))
        return op.ReduceSum(op.Reshape(padded, [0, 0, -1, CHUNK_LENGTH]), [-1], keepdims=0)


def get_axis_length(op: Ops, features: ir.Value, axis: int) -> ir.Value:
    return op.Cast(op.Gather(op.Shape(features), axis), to=op.float_type)


@dataclass(frozen=True)
class NormParameters:
    """`scale` and `shift` broadcast against the features."""

    epsilon: float
    scale: ir.Value | Array | float = 1.0
    shift: ir.Value | Array | None = None


def normalize(
    op: Ops, features: ir.Value, reducer: Reducer, parameters: NormParameters, *, is_centered: bool
) -> ir.Value:
    """Subtract the mean of `features`, divide by their standard deviation, and apply `parameters`.

    The rounding error of a large mean can exceed the standard deviation. Unless `is_centered` rules that
    out, the residual mean that is left after the subtraction is measured and removed too.
    """
    centered = op.Sub(features, reducer.compute_mean(op, features))
    variance, residual = reducer.compute_mean_square(op, centered), None
    if not is_centered:
        residual = reducer.compute_mean(op, centered)
        variance = op.Abs(op.Sub(variance, op.Mul(residual, residual)))
    return rescale_centered(op, centered, variance, residual, parameters)


def rescale_centered(
    op: Ops, centered: ir.Value, variance: ir.Value, residual: ir.Value | None, parameters: NormParameters
) -> ir.Value:
    """Compute `(centered - residual) / sqrt(variance + epsilon) * scale + shift` in at most two passes."""
    factor = op.Div(parameters.scale, op.Sqrt(op.Add(variance, parameters.epsilon)))
    scaled, shift = op.Mul(centered, factor), parameters.shift
    if residual is not None:
        shift = op.Sub(0.0 if shift is None else shift, op.Mul(residual, factor))
    return scaled if shift is None else op.Add(scaled, shift)
