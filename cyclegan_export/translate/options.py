"""How a folder is to be translated."""

from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

import numpy as np

from cyclegan_export.errors import UnavailableError, UsageError
from cyclegan_export.images.depth import Range
from cyclegan_export.images.scale import Scale
from cyclegan_export.machine import format_install_command
from cyclegan_export.models.io_ranges import validate_range
from cyclegan_export.prepare.model import Model
from cyclegan_export.prepare.target import check_names, choose_target, split_devices
from cyclegan_export.translate import FORMATS


@dataclass(frozen=True)
class Options:
    """The flags of `cgx translate`."""

    backend: str = "auto"
    device: str = "auto"
    precision: str = "auto"
    size: Literal["auto", "native"] | int = "auto"
    restore_size: bool = False
    value_range: Range | None = None
    file_format: str = "png"
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    overwrite: bool = False
    max_pixels: int | None = None
    max_memory: int | None = None
    """In bytes, for the whole process; on a cluster, for each worker."""
    cluster: str | None = None
    """The address of a Ray cluster, or `local` to start one here."""

    def __post_init__(self) -> None:
        for name in ("restore_size", "include", "exclude", "overwrite"):
            if getattr(self, name) is None:  # As argparse gives for an omitted flag.
                object.__setattr__(self, name, getattr(Options, name))
        object.__setattr__(self, "value_range", validate_range("value_range", self.value_range))
        globs = 'a list of patterns, such as ["*.jpg"]'
        sizes = "auto, native or a short side"
        for name, is_valid, expected in [
            ("backend", isinstance(self.backend, str), 'a name, such as "ort"'),
            ("device", isinstance(self.device, str), 'a name, such as "cuda:0"'),
            ("precision", isinstance(self.precision, str), 'a name, such as "fp16"'),
            ("size", _is_one_of(self.size, ("auto", "native")) or _is_count(self.size), sizes),
            ("restore_size", _is_boolean(self.restore_size), "True or False"),
            ("file_format", _is_one_of(self.file_format, FORMATS), f"one of {', '.join(FORMATS)}"),
            ("include", _is_pattern_list(self.include), globs),
            ("exclude", _is_pattern_list(self.exclude), globs),
            ("overwrite", _is_boolean(self.overwrite), "True or False"),
            ("max_pixels", self.max_pixels is None or _is_count(self.max_pixels), "a number of pixels"),
            ("max_memory", self.max_memory is None or _is_count(self.max_memory), "a whole number of bytes"),
            ("cluster", isinstance(self.cluster, str | None), '"HOST:PORT", "auto" or "local"'),
        ]:
            if not is_valid:
                raise UsageError(f"{name} cannot be {getattr(self, name)!r}. Give {expected}.")

    def require_hardware(self) -> None:
        """Refuse what cannot run here, whatever the model. A cluster's machines check their own hardware."""
        if self.cluster is None and (self.backend, self.device) == ("auto", "auto"):
            check_names(self.backend, self.precision)  # The CPU always serves, so torch need not load yet.
            return
        if self.cluster is None:
            for device in split_devices(self.device):
                choose_target(self.backend, device, self.precision)
            return
        check_names(self.backend, self.precision)
        if self.device not in ("auto", "cpu", "cuda", "cuda:all"):
            raise UsageError(
                f"On a cluster, Ray deals out the devices. Use --device auto, cpu or cuda, not {self.device}."
            )
        if not find_spec("ray"):
            raise UnavailableError(f"Ray is not installed. Run: {format_install_command('ray>=2.61,<2.62')}")

    def scale_for(self, model: Model) -> Scale | None:
        if isinstance(self.size, int):
            return Scale(self.size)
        return model.scale if self.size == "auto" else None

    def range_for(self, model: Model) -> Range | None:
        return self.value_range or (model.card.value_range if model.card else None)

    def settings_for(self, model: Model) -> dict[str, str]:
        """All that changes an output, as its stamp records it."""
        scale, value_range = self.scale_for(model), self.range_for(model)
        return {
            "model": model.digest[:32],
            "size": "native" if scale is None else f"{scale.pixels}{' wide' * (scale.side == 'width')}",
            "restore-size": "on" if self.restore_size and scale else "off",
            "range": ":".join(f"{end:.12g}" for end in value_range) if value_range else "unset",
            "format": self.file_format,
        }


def _is_one_of(value: object, choices: Collection[str]) -> bool:
    return isinstance(value, str) and value in choices


def _is_boolean(value: object) -> bool:
    return isinstance(value, int | np.bool_) and value in (0, 1)


def _is_pattern_list(value: object) -> bool:
    # Not an iterator, which the first of a job's two directory walks would exhaust.
    return isinstance(value, list | tuple | Set) and all(isinstance(pattern, str) for pattern in value)


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0
