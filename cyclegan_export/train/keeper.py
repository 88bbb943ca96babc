"""Between a trainer and its run's folder: restoring, logging, saving and reviewing."""

import time
from collections.abc import Mapping
from dataclasses import asdict, replace

import torch

from cyclegan_export import __version__
from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.models.card import Card, Direction
from cyclegan_export.models.pixels import from_pixels
from cyclegan_export.models.weights import load_generator
from cyclegan_export.progress import Progress
from cyclegan_export.train import hardware
from cyclegan_export.train.batches import Batches
from cyclegan_export.train.monitor import SIGNAL_PICTURES, Monitor
from cyclegan_export.train.plan import Plan
from cyclegan_export.train.ranks import Ranks
from cyclegan_export.train.run import Run, State
from cyclegan_export.train.trainer import Trainer

FEATURE_SAMPLES = 24


class Keeper:
    """Every process has one; only the leading one's writes."""

    def __init__(self, run: Run, plan: Plan, device: torch.device, ranks: Ranks, progress: Progress) -> None:
        self.run, self.plan, self.ranks = run, plan, ranks
        self.trainer = Trainer(plan.recipe, {d: card.spec for d, card in plan.cards.items()}, device, ranks)
        self._restore()
        self._load_features()
        self._earlier_seconds = plan.saved.seconds if plan.saved else 0.0
        self._started = time.monotonic()
        self._monitor = None
        if not ranks.leads:
            return
        run.lock()
        step = self.trainer.steps_done
        if not plan.saved:
            run.require_unused()
        finished = step == plan.recipe.steps
        if not finished or not run.is_reviewed():
            run.begin(plan.to_toml())
            progress.note(self._summary())
            a, b = plan.batches.domains
            held_out = {"a": a.held_out, "b": b.held_out}
            self._monitor = Monitor(
                run.folder,
                title=run.folder.name,
                held_out=held_out,
                training_images={
                    name: domain.sample_center_crops(SIGNAL_PICTURES, plan.recipe)
                    for name, domain in (("a", a), ("b", b))
                },
                step=step,
                batch_size=plan.batches.per_step,
                progress=progress,
            )
            if finished:  # Its last save was cut short after the state.
                self._publish(self._monitor)

    @property
    def seconds(self) -> float:
        """The time that the run has been trained for, in all its sittings."""
        return self._earlier_seconds + time.monotonic() - self._started

    def log(self, losses: Mapping[str, float]) -> None:
        if self._monitor:
            step = self.trainer.steps_done
            rate = self.plan.recipe.learning_rate_at(step - 1)
            self._monitor.log(step, self.seconds, {**losses, "learning_rate": rate})

    def save(self) -> None:
        """The state first, since time may be short."""
        trainer = self.trainer
        pools = self.ranks.gather({name: tensor.cpu() for name, tensor in trainer.pools.state_dict().items()})
        if not self._monitor:
            return
        self.run.save_state(
            State(
                settings=asdict(self.plan.recipe),
                open_settings=self.plan.open_settings,
                cards={direction: card.to_json() for direction, card in self.plan.cards.items()},
                fingerprints=self.plan.fingerprints,
                seconds=self.seconds,
                trainer=trainer.state_dict(),
                pools=pools,
            )
        )
        self._publish(self._monitor)

    def _publish(self, monitor: Monitor) -> None:
        """The weights, a snapshot and a review."""
        trainer, run, step, cards = self.trainer, self.run, self.trainer.steps_done, self._cards()
        run.save_generators(trainer.averaged, cards)
        run.keep_snapshot(trainer.averaged, cards, step)
        device = str(trainer.device)
        generators = {d: TorchBackend(run.folder / f"{d}.safetensors", device) for d in cards}
        kid = monitor.review(step, self.plan.recipe.steps, generators, device)
        if kid is not None:
            run.keep_if_best(trainer.averaged, cards, kid)

    def close(self) -> None:
        if self._monitor:
            self._monitor.close()

    def _restore(self) -> None:
        if saved := self.plan.saved:
            self.trainer.load_state_dict(saved.trainer)
            self.trainer.pools.load_state_dict(saved.pools[self.ranks.index])
        for direction, path in self.plan.first_weights.items():
            weights = load_generator(path).state_dict()
            for generators in (self.trainer.generators, self.trainer.averaged):
                generators.get_submodule(direction).load_state_dict(weights)

    def _load_features(self) -> None:
        """Give a new run's frozen ResNet its weights, and some pictures to scale its maps by."""
        if self.plan.feature_weights and (features := self.trainer.discriminators.features):
            a, b = self.plan.batches.domains
            recipe = replace(self.plan.recipe, batch_size=FEATURE_SAMPLES)
            batch = Batches(a, b, recipe).at(0)  # The same in every process.
            device = self.trainer.device
            pictures = [from_pixels(torch.from_numpy(pixels).to(device)) for pixels in (batch.a, batch.b)]
            features.load(self.plan.feature_weights, pictures)

    def _cards(self) -> dict[Direction, Card]:
        origin: dict[str, str | int | float] = {
            "trained_by": f"cgx {__version__}",
            "step": self.trainer.steps_done,
            "minutes": round(self.seconds / 60, 1),
            "device": hardware.describe(self.trainer.device),
        }
        return {d: replace(card, origin=card.origin | origin) for d, card in self.plan.cards.items()}

    def _summary(self) -> str:
        recipe, (a, b), step = self.plan.recipe, self.plan.batches.domains, self.trainer.steps_done
        return (
            f"{f'Resuming at step {step:,}' if step else 'Training'}: {self.run.folder}, "
            f"{self.plan.cards['ab'].spec}, {len(a):,} + {len(b):,} pictures "
            f"{f'scaled to {recipe.load_size}' if recipe.load_size else 'unscaled'} "
            f"and cropped to {recipe.crop_size}, {recipe.steps:,} steps, "
            f"{recipe.precision} on {hardware.describe(self.trainer.device)}."
            + (" Compiling takes a minute or more." if recipe.compile == "on" else "")
        )
