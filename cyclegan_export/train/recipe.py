"""Every setting of a training run, and the presets. Nothing here imports torch."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

import msgspec
from msgspec import Meta

from cyclegan_export.errors import UsageError
from cyclegan_export.files import expand_home
from cyclegan_export.images.scale import Scale
from cyclegan_export.models.card import DIRECTIONS, Direction
from cyclegan_export.models.spec import GeneratorSpec, Padding, PatchGanSpec, ResnetSpec, UnetSpec
from cyclegan_export.train.suggestions import suggest_setting

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Weight = Annotated[float, Meta(ge=0)]
Beta = Annotated[float, Meta(ge=0, lt=1)]
Settings = Mapping[str, Any]

MOST_JITTER = 1.25
LEAST_CROP_FOR_FEATURES = 16
"""The first judge of features halves its maps twice, and they begin at a quarter of the crop."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults are those of Zhu et al., 2017. docs/training.md explains each setting."""

    dataset: Literal["folders", "mnist"] = "folders"
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    channels_a: Literal[1, 3] = 3
    channels_b: Literal[1, 3] = 3
    range_a: tuple[float, ...] = ()
    range_b: tuple[float, ...] = ()
    load_size: Count = 286
    keep_aspect: bool = True
    crop_size: Positive = 256
    flip: bool = True
    held_out: Count = 100

    one_way: bool = False
    start_from: str = ""
    generator: Literal["resnet", "unet"] = "resnet"
    width: Positive = 64
    blocks: Count = 9
    levels: Annotated[int, Meta(ge=2)] = 7
    padding: Padding = "reflect"
    upsample: Literal["transpose", "nearest"] = "transpose"
    discriminator_width: Positive = 64
    discriminator_halvings: Positive = 3
    discriminator_norm: Literal["instance", "spectral"] = "instance"
    discriminator_features: str = ""
    init: Literal["normal", "default"] = "normal"

    cycle_weight: Weight = 10.0
    identity_weight: Weight = 5.0
    likeness_weight: Weight = 1.0
    pool_size: Count = 50
    augment: bool = False

    batch_size: Positive = 1
    learning_rate: Annotated[float, Meta(gt=0)] = 2e-4
    betas: tuple[Beta, Beta] = (0.5, 0.999)
    epochs: Count = 100
    decay_epochs: Count = 100
    steps: Count = 0
    average_half_life: Count = 1000
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    precision: Literal["auto", "fp32", "fp16", "bf16"] = "auto"
    compile: Literal["auto", "on", "off"] = "auto"

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        types = {field.name: field.type for field in fields(cls)}
        values = {}
        for key, value in settings.items():
            if key not in types:
                raise UsageError(f"There is no setting {key!r}. {suggest_setting(key, types)}")
            if key == "compile" and isinstance(value, bool):
                value = "on" if value else "off"
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            try:
                values[key] = msgspec.convert(value, types[key])
            except msgspec.ValidationError as error:
                is_choice = get_origin(types[key]) is Literal
                fix = f"Use {' or '.join(map(str, get_args(types[key])))}" if is_choice else error
                raise UsageError(f"{key} cannot be {value!r}. {fix}.") from error
        return cls(**values)

    def __post_init__(self) -> None:
        spec = self.generator_spec("ab")
        least = max(spec.least_size, 3 << self.discriminator_halvings)
        if self.discriminator_features:
            least = max(least, LEAST_CROP_FOR_FEATURES)
        if self.crop_size < least or self.crop_size % spec.size_multiple:
            raise UsageError(
                f"crop_size is {self.crop_size}, and these networks need a multiple of "
                f"{spec.size_multiple} that is at least {least}."
            )
        if 0 < self.load_size < self.crop_size:
            raise UsageError(
                f"load_size ({self.load_size}) is less than crop_size ({self.crop_size}). "
                "Raise it, or set it to 0 to crop without scaling."
            )
        if self.channels_a != self.channels_b and self.identity_weight and not self.one_way:
            raise UsageError("Identity loss needs as many channels in A as in B. Set identity_weight=0.")
        if not self.epochs + self.decay_epochs:
            raise UsageError("epochs and decay_epochs cannot both be 0.")
        for bounds in (self.range_a, self.range_b):
            if bounds and not (len(bounds) == 2 and -math.inf < bounds[0] < bounds[1] < math.inf):
                raise UsageError(f"A range is [black, white], such as [0, 4095], and not {list(bounds)}.")

    def generator_spec(self, direction: str) -> GeneratorSpec:
        channels = {"a": self.channels_a, "b": self.channels_b}
        inputs, outputs = (channels[domain] for domain in direction)
        if self.generator == "unet":
            return UnetSpec(in_channels=inputs, out_channels=outputs, width=self.width, levels=self.levels)
        return ResnetSpec(
            in_channels=inputs,
            out_channels=outputs,
            width=self.width,
            blocks=self.blocks,
            padding=self.padding,
            upsample=self.upsample,
        )

    @property
    def directions(self) -> tuple[Direction, ...]:
        return ("ab",) if self.one_way else DIRECTIONS

    @property
    def sources(self) -> str:
        """The domains whose pictures are translated."""
        return "".join(direction[0] for direction in self.directions)

    @property
    def features_file(self) -> Path | None:
        return expand_home(self.discriminator_features) if self.discriminator_features else None

    @property
    def idle_settings(self) -> dict[str, str]:
        """Each setting that has no effect, and why."""
        shape = ("blocks", "padding", "upsample") if self.generator == "unet" else ("levels",)
        weights = ("cycle_weight", "identity_weight") if self.one_way else ("likeness_weight",)
        return {
            **dict.fromkeys(shape, f"generator is {self.generator}"),
            **dict.fromkeys(weights, f"one_way is {str(self.one_way).lower()}"),
        }

    def discriminator_spec(self, channels: int) -> PatchGanSpec:
        return PatchGanSpec(
            channels=channels,
            width=self.discriminator_width,
            halvings=self.discriminator_halvings,
            norm=self.discriminator_norm,
        )

    @property
    def scale(self) -> Scale | None:
        """The scale at which the trained model should see pictures."""
        if not self.load_size:
            return None
        # A crop that is nearly the whole picture is only jitter, and the published models are used without.
        is_jitter = self.load_size <= MOST_JITTER * self.crop_size
        return Scale(self.crop_size if is_jitter else self.load_size)

    def learning_rate_at(self, step: int) -> float:
        """Constant, then falling in a line to zero over the decay epochs' share of the steps."""
        decay_steps = self.steps * self.decay_epochs / (self.epochs + self.decay_epochs)
        return self.learning_rate * (min(1, (self.steps - step) / decay_steps) if decay_steps else 1)


_PLAIN = {"flip": False, "pool_size": 0, "decay_epochs": 0, "keep_aspect": False}

PRESETS: dict[str, Settings] = {
    "paper": {},
    "selfie2anime": {**_PLAIN, "generator": "unet", "load_size": 128, "crop_size": 128, "batch_size": 16},
    "mnist": {
        **_PLAIN,
        "dataset": "mnist",
        "channels_a": 1,
        "channels_b": 1,
        "load_size": 32,
        "crop_size": 32,
        "blocks": 6,
        "padding": "zeros",
        "init": "default",
        "identity_weight": 0,
        "batch_size": 32,
        "epochs": 10,
    },
    "compact": {
        "load_size": 136,
        "crop_size": 128,
        "width": 32,
        "blocks": 6,
        "discriminator_width": 32,
        "discriminator_norm": "spectral",
        "held_out": 50,
        "epochs": 5,
        "decay_epochs": 5,
    },
}
