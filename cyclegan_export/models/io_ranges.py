"""The values that stand for black and white at the input and the output of a float graph."""

import math
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import NamedTuple

from cyclegan_export.errors import UsageError

type Interval = tuple[float, float]

SIGNED_RANGE = (-1.0, 1.0)
UNIT_RANGE = (0.0, 1.0)
BYTE_RANGE = (0.0, 255.0)


class IoRanges(NamedTuple):
    input: Interval
    output: Interval


class RequestedRanges(NamedTuple):
    """`--input-range` and `--output-range`. None means that the range is inferred."""

    input: Interval | None = None
    output: Interval | None = None


DEFAULT_RANGES = IoRanges(SIGNED_RANGE, SIGNED_RANGE)
INFER_RANGES = RequestedRanges()


def validate_range(name: str, value: object) -> Interval | None:
    match value:
        case None:
            return None
        case (Real() as low, Real() as high):
            with suppress(OverflowError):
                if 0 < float(high) - float(low) < math.inf:
                    return float(low), float(high)
    raise UsageError(f"{name} cannot be {value!r}. Give two increasing numbers, such as (0, 1).")


def reject_requested_ranges(path: Path, requested: RequestedRanges) -> None:
    if any(requested):
        raise UsageError(
            f"--input-range and --output-range apply only to a third-party .onnx file, which {path} is not. "
            "Remove them. For the black and white values of 16-bit and float images, use --range."
        )


def format_range(interval: Interval) -> str:
    return f"{interval[0]:g}:{interval[1]:g}"
