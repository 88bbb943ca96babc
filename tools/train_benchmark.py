"""Training steps of cgx beside the plain eager loop: the same networks, first weights and batches."""

import json
import math
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from statistics import fmean, median
from typing import NamedTuple

import click
import torch
from peers.plain_training import PlainTrainer

from cyclegan_export import bundled
from cyclegan_export.backends.devices import resolve_device, working_on
from cyclegan_export.images.read import read_picture
from cyclegan_export.images.scale import Scale
from cyclegan_export.models.card import DIRECTIONS
from cyclegan_export.train import hardware
from cyclegan_export.train.batches import Batches
from cyclegan_export.train.domain import Domain
from cyclegan_export.train.recipe import PRESETS, Recipe
from cyclegan_export.train.trainer import Trainer

COMPARED = {"cycle": ("cycle_a", "cycle_b"), "discriminator": ("discriminator_a", "discriminator_b")}
# The two runs draw different fakes from their pools, and adversarial losses drift apart from any rounding.
TOLERANCES = {"cycle": 0.05, "discriminator": 0.25}


def sample_batches(recipe):
    """Crops of the bundled samples, against the same with their colours reversed."""
    pictures = [read_picture(path, scale=Scale(320)).pixels for path in sorted(bundled.SAMPLES.iterdir())]
    reversed_colours = [picture[:, :, ::-1].copy() for picture in pictures]
    a, b = (Domain(some * recipe.batch_size, None, "") for some in (pictures, reversed_colours))
    return Batches(a, b, recipe)


class Turn(NamedTuple):
    seconds: float
    cpu_seconds: float
    losses: list


class Runner:
    """One of the two trainers, which times its own turns."""

    def __init__(self, name, recipe, device):
        self.name, self.device, self.batches, self.steps_done = name, device, sample_batches(recipe), 0
        if name == "cgx":
            hardware.keep_freed_memory()
        else:
            recipe = replace(recipe, compile="off")
        trainer = Trainer(recipe, {d: recipe.generator_spec(d) for d in DIRECTIONS}, device)
        self.trainer = trainer if name == "cgx" else PlainTrainer(trainer)

    def turn(self, steps):
        batches = list(self.batches.between(self.steps_done, self.steps_done + steps))
        self.steps_done += steps
        # The plain loop has junyanz's settings: cuDNN's timing on, and TF32 left on.
        plain = torch.backends.cudnn.flags(True, benchmark=True, allow_tf32=True)
        with working_on(self.device, one_shape=True) if self.name == "cgx" else plain:
            started, cpu_started = time.perf_counter(), time.process_time()
            rows = [{k: v.detach().clone() for k, v in self.trainer.step(b).items()} for b in batches]
            torch.get_device_module(self.device).synchronize()
            seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
        return Turn(seconds, cpu_seconds, [{k: float(v) for k, v in row.items()} for row in rows])


runner = cache(Runner)


def take_turn(steps, *who):
    return runner(*who).turn(steps)


class Race:
    """Both trainers of one preset, compiled and warm."""

    def __init__(self, preset, device):
        recipe = hardware.fitted(Recipe.from_settings(PRESETS[preset] | {"steps": 10**6}), device)
        self.preset, self.recipe = preset, recipe
        self.sides = {"cgx": Runner("cgx", recipe, device).turn}
        if device.type == "cpu":  # A process of its own keeps the plain loop on malloc's own settings.
            apart = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self.sides["plain"] = lambda n: apart.submit(take_turn, n, "plain", recipe, device).result()
        else:
            self.sides["plain"] = Runner("plain", recipe, device).turn
        self.turns = {name: [turn(5 if device.type == "cuda" else 1)] for name, turn in self.sides.items()}

    def run(self, rounds, steps):
        turns = self.turns
        for _ in range(rounds):
            for name, turn in self.sides.items():
                turns[name].append(turn(steps))
        timed = list(zip(turns["cgx"], turns["plain"], strict=True))[1:]
        ratios = [plain.seconds / ours.seconds for ours, plain in timed]
        result = {"preset": self.preset, "precision": self.recipe.precision}
        for name, some in turns.items():
            rows = [row for turn in some for row in turn.losses]
            result["steps"] = len(rows)
            result[f"{name}_ms"] = 1000 * median(turn.seconds for turn in some[1:]) / steps
            result[f"{name}_cpu_ms"] = 1000 * median(turn.cpu_seconds for turn in some[1:]) / steps
            for loss, keys in COMPARED.items():
                result[f"{name}_{loss}_loss"] = fmean(row[key] for row in rows for key in keys)
        result |= {"ratio": median(ratios), "least_ratio": min(ratios), "most_ratio": max(ratios)}
        follows = all(
            math.isclose(result[f"cgx_{loss}_loss"], result[f"plain_{loss}_loss"], rel_tol=tolerance)
            for loss, tolerance in TOLERANCES.items()
        )
        return result | {"warmup_seconds": turns["cgx"][0].seconds, "passed": follows}


@click.command(help=__doc__)
@click.option("--preset", "presets", multiple=True, default=["paper", "selfie2anime", "compact"])
@click.option("--device", default="auto")
@click.option("--rounds", default=3, help="How often the two take turns.")
@click.option("--steps", default=3, help="Steps in a turn.")
def main(presets, device, rounds, steps):
    for preset in presets:
        torch.compiler.reset()
        click.echo(json.dumps(Race(preset, resolve_device(device)).run(rounds, steps)))


if __name__ == "__main__":
    main()
