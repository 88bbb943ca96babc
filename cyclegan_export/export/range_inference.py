"""Infer a third-party graph's input and output range from its first and last operators, and from probes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from cyclegan_export.export.graph_trials import LEVEL, Maps, agree, rescale
from cyclegan_export.export.passes.ops import argument, constant, is_op
from cyclegan_export.models.io_ranges import (
    BYTE_RANGE,
    SIGNED_RANGE,
    UNIT_RANGE,
    Interval,
    IoRanges,
    RequestedRanges,
    format_range,
)

COMMON_RANGES = (SIGNED_RANGE, UNIT_RANGE, BYTE_RANGE)
ACTIVATION_RANGES = {"Tanh": SIGNED_RANGE, "Sigmoid": UNIT_RANGE, "HardSigmoid": UNIT_RANGE}
RANGE_PRESERVING_OPS = (
    *("Identity", "Cast", "Round", "Floor"),
    *("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice", "Gather", "Expand", "Tile"),
    *("Pad", "Resize", "DepthToSpace"),
)
# These three are fractions of a range's width.
ENDPOINT_TOLERANCE = 0.01
MAX_OVERSHOOT = 0.25
MIN_SPREAD = 0.02
MAX_RESPONSE_RATIO = 10

type RunProbes = Callable[[Interval], Maps]
"""Returns the graph's raw outputs for the probe images, scaled to the given input range."""


class AmbiguousRangeError(Exception):
    """The evidence does not select one input and one output range. The message states the evidence."""


class _Affine(NamedTuple):
    """x * scale + offset, with scalar or per-channel coefficients."""

    scale: NDArray[Any] | float
    offset: NDArray[Any] | float

    def map_interval(self, interval: Interval) -> Interval:
        endpoints = [end * self.scale + self.offset for end in interval]
        return float(np.min(endpoints)), float(np.max(endpoints))


@dataclass(frozen=True)
class _FinalActivation:
    op_type: str
    output_range: Interval
    """After the scaling and clipping that follow the activation."""


def infer_ranges(graph: ir.Graph, requested: RequestedRanges, run_probes: RunProbes) -> tuple[IoRanges, str]:
    """Return the ranges, and the evidence for them: empty if they were requested, or for a plain Tanh graph.

    `graph` must have its constants folded. Raises AmbiguousRangeError.
    """
    if requested.input and requested.output:
        return IoRanges(requested.input, requested.output), ""
    run_probes = cache(run_probes)
    input_range = requested.input or _find_normalized_range(graph.inputs[0])
    evidence = ["it normalizes its input"] if input_range and not requested.input else []
    activation, is_rescaled = _trace_output(graph.outputs[0])
    output_range = requested.output or (activation and _match_common_range(activation.output_range))
    if not output_range and input_range in (None, SIGNED_RANGE) and _has_tanh_branch(graph.outputs[0]):
        # Probes cannot decide this: the input's share of the output fits whichever range is tried.
        output_range = SIGNED_RANGE
        evidence.append("it ends in a sum or blend with a Tanh branch")
    elif not output_range:
        output_range = _select_output_range(input_range, run_probes)
        evidence.append("its outputs on the probe images fit that range")
    elif activation and not requested.output:
        if (input_range, activation.op_type, output_range) == (None, "Tanh", SIGNED_RANGE):
            return IoRanges(SIGNED_RANGE, SIGNED_RANGE), ""
        evidence.append(f"it ends in {activation.op_type}")
    if not input_range:
        # Exporters often add the conversion of the output to pixels, and leave out that of the input.
        if is_rescaled and output_range != SIGNED_RANGE:
            raise AmbiguousRangeError(
                f"it rescales its output to {format_range(output_range)}, but does not rescale its input"
            )
        _check_response(output_range, run_probes)
    ranges = IoRanges(input_range or output_range, output_range)
    return ranges, " and ".join(evidence) or "it does not normalize its input"


def _match_common_range(interval: Interval) -> Interval | None:
    for low, high in COMMON_RANGES:
        if np.allclose(interval, (low, high), rtol=0, atol=ENDPOINT_TOLERANCE * (high - low)):
            return low, high
    return None


def _parse_affine(node: ir.Node) -> tuple[ir.Value, _Affine] | None:
    """Return the variable operand of a node that applies an affine map to its values, and that map."""
    if is_op(node, *RANGE_PRESERVING_OPS) and (operand := node.inputs[0]) is not None:
        return operand, _Affine(1.0, 0.0)
    if not is_op(node, "Add", "Sub", "Mul", "Div"):
        return None
    is_reversed = constant(node.inputs[1]) is None
    operand, other = reversed(node.inputs) if is_reversed else node.inputs
    if operand is None or (array := constant(other)) is None or array.size not in (1, 3):
        return None
    values = array.astype(float).ravel()
    match node.op_type:
        case "Add":
            return operand, _Affine(1.0, values)
        case "Sub":
            return operand, _Affine(-1.0, values) if is_reversed else _Affine(1.0, -values)
        case "Mul" if values.all():
            return operand, _Affine(values, 0.0)
        case "Div" if values.all() and not is_reversed:
            return operand, _Affine(1 / values, 0.0)
    return None


def _trace_output(output: ir.Value) -> tuple[_FinalActivation | None, bool]:
    """Follow affine maps and clipping back from `output`.

    Returns the earliest bounded operator that this reaches, and whether any of the maps has a scale.
    """
    steps: list[_Affine | Interval] = []
    activation = None
    value: ir.Value | None = output
    while value is not None and (node := value.producer()) is not None:
        if parsed := _parse_affine(node):
            value = parsed[0]
            steps.append(parsed[1])
            continue
        if not (bounds := _get_bounds(node)):
            break
        interval = bounds
        for step in reversed(steps):
            if isinstance(step, _Affine):
                interval = step.map_interval(interval)
            else:
                interval = max(interval[0], step[0]), min(interval[1], step[1])
        activation = _FinalActivation(node.op_type, interval)
        steps.append(bounds)
        value = node.inputs[0] if is_op(node, "Clip") else None
    return activation, any(isinstance(step, _Affine) and not np.allclose(step.scale, 1) for step in steps)


def _has_tanh_branch(output: ir.Value) -> bool:
    """Whether a Tanh reaches `output` through sums and products, without an offset or a gain above 1."""
    pending: list[ir.Value | None] = [output]
    visited: set[ir.Node] = set()
    while pending:
        if (value := pending.pop()) is None or (node := value.producer()) is None or node in visited:
            continue
        visited.add(node)
        if is_op(node, "Tanh"):
            return True
        if parsed := _parse_affine(node):
            operand, affine = parsed
            if not np.any(affine.offset) and np.all(np.abs(affine.scale) <= 1):
                pending.append(operand)
        elif is_op(node, "Add", "Sub", "Mul", "Sum"):
            pending.extend(node.inputs)
    return False


def _get_bounds(node: ir.Node) -> Interval | None:
    if is_op(node, *ACTIVATION_RANGES):
        return ACTIVATION_RANGES[node.op_type]
    if is_op(node, "Clip"):
        low, high = constant(argument(node, 1)), constant(argument(node, 2))
        if low is not None and high is not None and math.isfinite(high.item() - low.item()):
            return float(low.item()), float(high.item())
    return None


def _find_normalized_range(value: ir.Value) -> Interval | None:
    """Return the common range that the graph's leading arithmetic converts to another one, or centers."""
    total = _Affine(1.0, 0.0)
    while True:
        consumers = [node for node in value.consumers() if not is_op(node, "Shape")]
        if len(consumers) != 1 or not (parsed := _parse_affine(consumers[0])):
            break
        step, value = parsed[1], consumers[0].outputs[0]
        total = _Affine(total.scale * step.scale, total.offset * step.scale + step.offset)
    if _match_common_range(total.map_interval(SIGNED_RANGE)) == SIGNED_RANGE:
        return None
    converted = [interval for interval in COMMON_RANGES if _match_common_range(total.map_interval(interval))]
    # Subtracting a data set's mean color puts zero near the middle of the range.
    zero_crossing = float(np.mean(-total.offset / total.scale))
    centered = [(0.0, high) for high in (1.0, 255.0) if 0.35 < zero_crossing / high < 0.65]
    return next(iter(converted or centered), None)


def _select_output_range(input_range: Interval | None, run_probes: RunProbes) -> Interval:
    """For an unbounded output. Unless it is known, the input range is taken to equal the output range."""
    candidates = [IoRanges(input_range or output_range, output_range) for output_range in COMMON_RANGES]
    percentiles, images = {}, {}
    for ranges in candidates:
        outputs = run_probes(ranges.input)
        if not np.isfinite(outputs).all():
            continue
        low, high = percentiles[ranges.input] = np.percentile(outputs, (10, 90))
        black, white = ranges.output
        overshoot, spread = max(black - low, high - white), high - low
        if overshoot <= MAX_OVERSHOOT * (white - black) and spread >= MIN_SPREAD * (white - black):
            images[ranges] = rescale(outputs, ranges.output, SIGNED_RANGE).clip(-1, 1)
    selected = next(iter(images), None)
    # The choice does not matter for a graph that commutes with the scaling.
    if selected and all(agree(images[selected], image) for image in images.values()):
        return selected.output
    observations = ", ".join(
        f"{low:.3g} to {high:.3g} for inputs in {format_range(interval)}"
        for interval, (low, high) in percentiles.items()
    )
    verdict = " and ".join(format_range(ranges.output) for ranges in images) or "no common range"
    raise AmbiguousRangeError(f"its outputs are mostly {observations or 'not finite'}, which fits {verdict}")


def _check_response(assumed_range: Interval, run_probes: RunProbes) -> None:
    """Reject an input range in which the output hardly depends on the image, if it does in another one."""

    def measure_response(input_range: Interval) -> float:
        outputs = rescale(run_probes(input_range), assumed_range, SIGNED_RANGE)
        return float(np.ptp(outputs, axis=0).mean())

    response = measure_response(assumed_range)
    if response >= 2 * LEVEL:
        return
    for input_range in COMMON_RANGES:
        if measure_response(input_range) > MAX_RESPONSE_RATIO * response:
            raise AmbiguousRangeError(
                f"its output range is {format_range(assumed_range)}, but the output is nearly constant "
                f"for inputs in that range, and varies for inputs in {format_range(input_range)}"
            )
