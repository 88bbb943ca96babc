"""What is saved beside a generator's weights, in a safetensors or ONNX file. Nothing here imports torch."""

import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

from safetensors import SafetensorError, safe_open

from cyclegan_export.errors import ModelError
from cyclegan_export.images.scale import Scale
from cyclegan_export.models.downloads import check_download, cut_off
from cyclegan_export.models.spec import GENERATOR_SPECS, GeneratorSpec

FORMAT_VERSION = 1
METADATA_KEY = "cgx"

Direction = Literal["ab", "ba"]
DIRECTIONS: tuple[Direction, ...] = ("ab", "ba")

# Stored key -> attribute of a GeneratorSpec. The keys are the file format and never change.
SPEC_ATTRIBUTES = {
    "in_channels": "in_channels",
    "out_channels": "out_channels",
    "width": "width",
    "blocks": "blocks",
    "levels": "levels",
    "padding": "padding",
    "down_padding": "down_padding",
    "downsample": "downsample",
    "upsample": "upsample",
    "affine": "affine",
    "separable": "separable",
    "widths": "widths",
}


@dataclass(frozen=True)
class Card:
    """All that a caller needs to know of a generator."""

    spec: GeneratorSpec
    scale: Scale | None = None
    """How training scaled its pictures; None where it did not, or where that is unknown."""
    value_range: tuple[float, float] | None = None
    """The 16-bit or float values that training mapped to black and white."""
    origin: dict[str, str | int | float] = field(default_factory=dict)
    """Where the weights came from, for people to read. It holds no paths."""
    output_range: tuple[float, float] | None = None
    """As `value_range`, for the pictures that it learnt to imitate. Older cards lack it."""

    def to_dict(self) -> dict[str, object]:
        return {
            "spec": _serialize_spec(self.spec),
            "scale": serialize_scale(self.scale),
            "value_range": self.value_range,
            "origin": self.origin,
            "output_range": self.output_range,
        }

    def to_json(self) -> str:
        """Serialize for storage. The text is hashed into the model's digest, so key order matters too."""
        return json.dumps({"format_version": FORMAT_VERSION, **self.to_dict()})

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            stored = json.loads(text)
            if stored["format_version"] > FORMAT_VERSION:
                raise ModelError(
                    f"This model has format version {stored['format_version']}, "
                    f"and this cgx reads up to {FORMAT_VERSION}. Upgrade cgx."
                )
            spec, scale = _parse_spec(stored["spec"]), stored["scale"]
            return cls(
                spec=spec,
                scale=scale and Scale(scale["pixels"], scale.get("side", "short")),
                value_range=stored["value_range"] and tuple(stored["value_range"]),
                origin=stored["origin"],
                output_range=tuple(stored.get("output_range") or ()) or None,
            )
        except (ValueError, KeyError, TypeError) as error:
            raise ModelError(f"This model's card is damaged ({error!r}). Copy the file again.") from error


def serialize_scale(scale: Scale | None) -> dict[str, object] | None:
    return {"pixels": scale.pixels, "side": scale.side} if scale else None


def _serialize_spec(spec: GeneratorSpec) -> dict[str, object]:
    keys = {attribute: key for key, attribute in SPEC_ATTRIBUTES.items()}
    return {keys[item.name]: getattr(spec, item.name) for item in fields(spec)} | {"kind": spec.kind}


def _parse_spec(stored: dict[str, Any]) -> GeneratorSpec:
    if (kind := str(stored["kind"])) not in GENERATOR_SPECS:
        raise ModelError(f"This cgx knows no generator of the kind {kind!r}. Upgrade cgx.")
    arguments: dict[str, Any] = {
        SPEC_ATTRIBUTES[key]: tuple(value) if isinstance(value, list) else value
        for key, value in stored.items()
        if key != "kind"
    }
    return GENERATOR_SPECS[kind](**arguments)


def read_card(weights: Path) -> Card | None:
    """The card in a safetensors file, or None if cgx did not write that file."""
    check_download(weights)
    try:
        with safe_open(weights, "numpy") as file:
            text = (file.metadata() or {}).get(METADATA_KEY)
    except SafetensorError as error:
        raise cut_off(weights) from error
    return Card.from_json(text) if text else None
