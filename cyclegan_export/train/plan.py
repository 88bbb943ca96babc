"""From a request, and the run's saved state if it has one, to exactly what will be trained."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import tomli_w
import torch

from cyclegan_export.errors import UsageError
from cyclegan_export.models.card import Card, Direction
from cyclegan_export.progress import Progress
from cyclegan_export.train import hardware
from cyclegan_export.train.batches import Batches
from cyclegan_export.train.domain import Domain, read_domain
from cyclegan_export.train.fine_tune import Start, find_start
from cyclegan_export.train.mnist import read_mnist
from cyclegan_export.train.pretrained import read_weights
from cyclegan_export.train.ranks import Ranks
from cyclegan_export.train.recipe import Recipe, Settings
from cyclegan_export.train.request import Request, layered
from cyclegan_export.train.run import Run, State

LENGTH = ("steps", "epochs", "decay_epochs")
MACHINE = ("precision", "compile")
RANGES = ("range_a", "range_b")
FEATURES = "discriminator_features"


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    open_settings: Settings
    """The length and the machine settings as they were asked for, to be resolved again on a resume."""
    cards: Mapping[Direction, Card]
    batches: Batches
    places: Mapping[str, Path]
    first_weights: Mapping[Direction, Path]
    feature_weights: dict[str, torch.Tensor] | None
    """Of the pretrained network, for a new run. A saved one holds them itself."""
    saved: State | None

    @property
    def fingerprints(self) -> list[str]:
        return [domain.fingerprint for domain in self.batches.domains]

    def to_toml(self) -> str:
        paths = {**self.places, FEATURES: self.recipe.features_file}
        # A name that is not valid Unicode cannot be written, and only saves typing.
        absolute = {
            key: text for key, path in paths.items() if path and (text := str(path.absolute())).isprintable()
        }
        # A length in steps would hide any later edit of the epochs.
        settings = asdict(self.recipe) | {"steps": self.open_settings["steps"]}
        others = {key: value for key, value in settings.items() if key not in absolute}
        return f"# {self.recipe.steps} steps in all.\n{tomli_w.dumps(absolute | others)}"


def make_plan(request: Request, run: Run, device: torch.device, ranks: Ranks, progress: Progress) -> Plan:
    saved = run.load_state()
    if saved:
        recorded = Request().over(run.recipe_file) if run.recipe_file.exists() else Request()
        if not request.places and all(place.exists() for place in recorded.places.values()):
            request = replace(request, data=recorded.data, a=recorded.a, b=recorded.b)
        start = Start({direction: Card.from_json(card) for direction, card in saved.cards.items()})
        asked = _resumed_recipe(request, recorded.settings, saved, start)
    else:
        run.require_unused()
        start = find_start(request.settings, request.runs, progress)
        default_preset = "compact" if device.type == "cpu" else "paper"
        asked = start.recipe(request.preset or default_preset, request.settings)
    for key, why in asked.idle_settings.items():
        if key in request.named:
            progress.warn(f"The setting {key} has no effect, since {why}.")
    if saved and (file := request.settings.get(FEATURES)) and str(file) != saved.settings[FEATURES]:
        progress.note(f"The run keeps the ResNet-18 that it was started with, so {file} is not read.")
    feature_weights = read_weights(asked.features_file) if asked.features_file and not saved else None

    a, b = _read_domains(request, asked, progress)
    batches = Batches(a, b, asked, ranks)
    steps = asked.steps or (asked.epochs + asked.decay_epochs) * batches.steps_per_epoch
    recipe = replace(asked, steps=steps, range_a=a.value_range, range_b=b.value_range)
    recipe = hardware.fitted(recipe, device)
    plan = Plan(
        recipe=recipe,
        open_settings={key: getattr(asked, key) for key in ("steps", *MACHINE)},
        cards={direction: start.card(direction, recipe) for direction in recipe.directions},
        batches=batches,
        places=request.places or {"data": request.data_folder},
        first_weights=start.weights,
        feature_weights=feature_weights,
        saved=saved,
    )
    if saved:
        _check_same_job(saved, recipe, plan.fingerprints, ranks, progress)
    view = saved and saved.trainer["steps_done"], recipe.steps, plan.fingerprints
    if any(other != view for other in ranks.gather(view)):
        raise UsageError(f"The processes do not all see the same pictures and {run.folder}. Share one disk.")
    return plan


def _resumed_recipe(request: Request, recorded: Settings, saved: State, start: Start) -> Recipe:
    """The saved recipe. Only its length and its use of the machine may change."""
    before = asdict(Recipe.from_settings({**saved.settings, **saved.open_settings}))
    edits = {key: value for key, value in recorded.items() if key not in MACHINE}
    asked = {key: value for key, value in request.settings.items() if key not in RANGES or value}
    if request.preset:
        fresh = asdict((start if before["start_from"] else Start()).recipe(request.preset, asked))
        asked = {key: fresh[key] for key in fresh.keys() - {"start_from", *RANGES, *LENGTH, *MACHINE}} | asked
    recipe = Recipe.from_settings(layered(before, edits, asked))
    if before[FEATURES] and recipe.discriminator_features:  # The state has the weights, so the file may move.
        before[FEATURES] = recipe.discriminator_features
    changes = [
        f"{key} = {before[key]!r}, not {value!r}"
        for key, value in asdict(recipe).items()
        if value != before[key] and key not in LENGTH + MACHINE
    ]
    if changes:
        raise UsageError(
            f"The run {request.run_name} was started with {'; '.join(changes)}. Go back to that to "
            f"resume it, or choose another --name (with --from {request.run_name} to keep its weights)."
        )
    return recipe


def _check_same_job(
    saved: State, recipe: Recipe, fingerprints: list[str], ranks: Ranks, progress: Progress
) -> None:
    if fingerprints != saved.fingerprints:
        raise UsageError(
            "These are not the pictures that the run was started on. Put those back to resume it, "
            "or choose another --name (with --from to keep its weights)."
        )
    if ranks.count != len(saved.pools):
        raise UsageError(
            f"The run was started with {len(saved.pools)} process(es), and {ranks.count} would change "
            "its batch size. Use as many, or choose another --name (with --from to keep its weights)."
        )
    if recipe.steps < saved.trainer["steps_done"]:
        raise UsageError(f"The run is already at step {saved.trainer['steps_done']:,}. Give more --steps.")
    for key in LENGTH + MACHINE:
        if getattr(recipe, key) != saved.settings[key]:
            progress.note(f"From here on {key} is {getattr(recipe, key)}; it was {saved.settings[key]}.")


def _read_domains(request: Request, recipe: Recipe, progress: Progress) -> tuple[Domain, Domain]:
    if recipe.dataset == "mnist":
        if request.a:
            raise UsageError(
                "MNIST is read from one folder of IDX files. Give it as DATA, without --a and --b."
            )
        return read_mnist(request.data_folder, recipe, progress)
    a, b = request.domain_folders
    return (
        read_domain(a, recipe.channels_a, recipe.range_a, recipe, progress),
        read_domain(b, recipe.channels_b, recipe.range_b, recipe, progress),
    )
