"""The generators that a run starts from, and the settings that they decide."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from cyclegan_export.errors import ModelError, UsageError
from cyclegan_export.models.card import Card, Direction
from cyclegan_export.models.spec import GeneratorSpec
from cyclegan_export.prepare.find import find_directions
from cyclegan_export.progress import Progress
from cyclegan_export.train.recipe import PRESETS, Recipe, Settings

LARGEST_CROP = 256


@dataclass(frozen=True)
class Start:
    """Empty for a run that starts from random weights."""

    cards: Mapping[Direction, Card] = field(default_factory=dict)
    weights: Mapping[Direction, Path] = field(default_factory=dict)

    def recipe(self, preset: str, settings: Settings) -> Recipe:
        base = {**asdict(Recipe()), **PRESETS[preset]}
        if not self.cards:
            return Recipe.from_settings({**base, **settings})
        spec = self._spec("ab")
        fixed: dict[str, Any] = {key: value for key, value in asdict(spec).items() if key in base}
        fixed |= {"generator": spec.kind, "channels_a": spec.in_channels, "channels_b": spec.out_channels}
        if fixed.get("upsample") == "bilinear":  # No recipe builds it; the card keeps it.
            del fixed["upsample"]
        for key, value in fixed.items():
            if settings.get(key, value) != value:
                raise UsageError(f"The model to start from has {key} = {value!r}. Leave that setting out.")
        if spec.in_channels != spec.out_channels:
            base["identity_weight"] = 0
        return Recipe.from_settings({**base, **self._sizes(base, settings), **fixed, **settings})

    def _sizes(self, preset: Settings, settings: Settings) -> Settings:
        """The model's own scale. For a foreign one that does not say, the preset's stands."""
        card = next(iter(self.cards.values()))
        if card.scale is None:
            return {"load_size": 0} if "trained_by" in card.origin else {}
        if "load_size" in settings:
            return {}
        pixels, multiple = card.scale.pixels, card.spec.size_multiple
        if "crop_size" in settings or pixels % multiple or pixels > LARGEST_CROP:
            return {"load_size": pixels, "crop_size": min(pixels // multiple * multiple, LARGEST_CROP)}
        return {"load_size": round(pixels * preset["load_size"] / preset["crop_size"]), "crop_size": pixels}

    def card(self, direction: Direction, recipe: Recipe) -> Card:
        spec = self._spec(direction) if self.cards else recipe.generator_spec(direction)
        ranges = {"a": recipe.range_a, "b": recipe.range_b}
        source, target = ((bounds[0], bounds[1]) if bounds else None for bounds in map(ranges.get, direction))
        return Card(spec, recipe.scale, source, {"direction": direction}, target)

    def _spec(self, direction: Direction) -> GeneratorSpec:
        if direction in self.cards:
            return self.cards[direction].spec
        other = next(iter(self.cards.values())).spec
        return replace(other, in_channels=other.out_channels, out_channels=other.in_channels)


def find_start(settings: Settings, runs: Path, progress: Progress) -> Start:
    if not (name := settings.get("start_from")):
        return Start()
    models = find_directions(str(name), runs=runs, progress=progress)
    if settings.get("one_way"):  # A lone B to A generator serves too, for a run with its folders swapped.
        models = {"ab": models.get("ab") or models["ba"]}
    cards, weights = {}, {}
    for direction, model in models.items():
        if model.kind != "weights" or model.card is None:
            raise ModelError(f"{name} is an export, which cannot be trained. Name a run or a weights file.")
        cards[direction], weights[direction] = model.card, model.path
    progress.note(f"Starting {' and '.join(cards)} from {name}, and the other networks from random weights.")
    return Start(cards, weights)
