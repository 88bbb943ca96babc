"""The models of the grid."""

from dataclasses import dataclass
from pathlib import Path

import click
import torch

from cyclegan_export.images.scale import Scale
from cyclegan_export.models.card import Card
from cyclegan_export.models.spec import GeneratorSpec, ResnetSpec, UnetSpec
from cyclegan_export.models.weights import build_generator, save_weights
from cyclegan_export.prepare.find import BUNDLED, find_model

DEFAULT = "random-resnet"
RANDOM = {
    DEFAULT: Card(ResnetSpec(width=64, blocks=9)),
    "random-unet": Card(UnetSpec(width=64, levels=7), Scale(128)),
}


@dataclass(frozen=True)
class Subject:
    title: str
    spec: GeneratorSpec
    side: int
    """Of the pictures that it was trained on."""
    source: Path
    """What cgx is given."""
    weights: Path
    """What the peers are given: the same, already converted if it is another project's."""


def find_subject(name: str, work: Path) -> Subject:
    model = find_model(random_weights(name, work) if name in RANDOM else name)
    if model.kind != "weights":
        raise click.UsageError(f"The peers need weights, and {name} is an exported file.")
    spec = model.card.spec
    title = str(spec) if name in RANDOM else f"{BUNDLED if name == BUNDLED else Path(name).name} ({spec})"
    return Subject(title, spec, model.scale.pixels if model.scale else 256, model.source, model.path)


def random_weights(name: str, work: Path) -> Path:
    torch.manual_seed(0)
    card, path = RANDOM[name], work / f"{name}.safetensors"
    save_weights(path, build_generator(card.spec).state_dict(), card)
    return path
