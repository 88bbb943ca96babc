"""One training step, and the state that it changes."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from cyclegan_export.backends.cuda.graph import Replayed
from cyclegan_export.backends.devices import DTYPES
from cyclegan_export.models.card import Direction
from cyclegan_export.models.pixels import from_pixels
from cyclegan_export.models.spec import GeneratorSpec
from cyclegan_export.train import augment
from cyclegan_export.train.batches import Batch
from cyclegan_export.train.cpu_layers import use_cpu_layers
from cyclegan_export.train.halves import InHalves, Work
from cyclegan_export.train.objective import (
    OTHER,
    ByDomain,
    Discriminators,
    Generators,
    OneGenerator,
    Terms,
    adversarial_terms,
    discriminator_terms,
    generator_loss,
)
from cyclegan_export.train.pool import Pool
from cyclegan_export.train.ranks import ALONE, Ranks
from cyclegan_export.train.recipe import Recipe

# The average reaches back this share of the steps so far at most, so that it soon forgets the random start.
MOST_AVERAGED = 0.02


class Trainer:
    """A step depends on this state and its batch alone, which brings all the random numbers it needs."""

    def __init__(
        self,
        recipe: Recipe,
        specs: Mapping[Direction, GeneratorSpec],
        device: torch.device,
        ranks: Ranks = ALONE,
    ) -> None:
        self.recipe, self.device, self.steps_done = recipe, device, 0
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)
            self.generators = (
                OneGenerator(specs["ab"]) if recipe.one_way else Generators(specs["ab"], specs["ba"], recipe)
            )
            self.discriminators = Discriminators(recipe)
            self._prepare(self.generators)
            self._prepare(self.discriminators)
        self.averaged = deepcopy(self.generators).eval().requires_grad_(False)
        spread: Callable[[Work], Terms] = self._as_one
        if device.type == "cpu":
            for networks in (self.generators, self.discriminators):
                use_cpu_layers(networks, recipe.precision, compiled=recipe.compile == "on")
            cores = torch.get_num_threads()
            halves_gain = (recipe.precision, recipe.compile, recipe.sources) == ("fp32", "on", "ab")
            if halves_gain and ranks.count == 1 and cores % 2 == 0:
                spread = InHalves(cores)
        self.pools = nn.ModuleList(
            Pool(recipe.pool_size, channels, recipe.crop_size).to(device)
            for channels in (recipe.channels_a, recipe.channels_b)
        )
        self.learning_rate = torch.tensor(recipe.learning_rate, device=device)
        self.optimizers = [
            torch.optim.Adam(
                networks.parameters(),
                self.learning_rate,
                recipe.betas,
                fused=True,
                capturable=device.type == "cuda",
            )
            for networks in (self.generators, self.discriminators)
        ]
        self.scaler = torch.GradScaler(device.type, enabled=recipe.precision == "fp16")
        if recipe.compile == "on":
            self.generators.compile(dynamic=False)
            self.discriminators.compile(dynamic=False)
        self._generate, self._judge = ranks.in_step(self.generators), ranks.in_step(self.discriminators)
        self._full_update: Callable[..., Terms] = partial(self._update, spread)
        if device.type == "cuda" and ranks.count == 1:
            self._full_update = Replayed(self._full_update, warmup_calls=3, stream=torch.cuda.Stream())
        self._averaged_and_live = list(self.averaged.parameters()), list(self.generators.parameters())

    def step(self, batch: Batch) -> Terms:
        """Update all the networks. The terms hold until the next step."""
        self.learning_rate.fill_(self.recipe.learning_rate_at(self.steps_done))
        tensors = [torch.from_numpy(array) for array in (batch.a, batch.b, batch.dice)]
        if self.device.type == "cuda":
            tensors = [tensor.pin_memory().to(self.device, non_blocking=True) for tensor in tensors]
        tensors = [tensor.to(self.device) for tensor in tensors]
        if batch.is_short:  # Once an epoch does not repay compiling for another shape.
            with torch.compiler.set_stance("force_eager"):
                terms = self._update(self._as_one, *tensors)
        else:
            terms = self._full_update(*tensors)
        self.steps_done += 1
        half_life = min(self.recipe.average_half_life, MOST_AVERAGED * self.steps_done)
        get_ema_multi_avg_fn(0.5 ** (1 / half_life) if half_life else 0)(*self._averaged_and_live, None)
        return terms

    def _update(self, spread: Callable[[Work], Terms], a: Tensor, b: Tensor, dice: Tensor) -> Terms:
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        terms = spread(partial(self._add_gradients, {"a": from_pixels(a), "b": from_pixels(b)}, dice))
        # The discriminators judge fakes from before the generators' update, so that update can wait.
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        return {name: terms[name].detach() for name in sorted(terms)}

    def _as_one(self, work: Work) -> Terms:
        return work(self.recipe.sources)

    def _add_gradients(self, real: ByDomain, dice: Tensor, sources: str) -> Terms:
        """Those of the cycles that start in `sources`, and of the discriminators that their fakes meet."""
        for_pools, for_fakes, *for_judged = dice.split([Pool.DICE, *[augment.DICE] * 3], dim=2)
        pool_dice, fake_dice, judged_dice = map(_by_domain, (for_pools, for_fakes, torch.cat(for_judged, 1)))
        judges = nn.ModuleList(each for domain in sources for each in self.discriminators.of(OTHER[domain]))

        judges.requires_grad_(False)
        with self._mixed_precision():
            fake, terms = self._generate({domain: real[domain] for domain in sources})
            terms |= adversarial_terms(self.discriminators, fake, fake_dice)
        self.scaler.scale(generator_loss(terms, self.recipe)).backward()

        judges.requires_grad_(True)
        pools = _by_domain(self.pools)
        shown = {domain: pools[domain](fake[domain].detach(), pool_dice[domain]) for domain in fake}
        with self._mixed_precision():
            judged = discriminator_terms(self._judge, real, shown, judged_dice)
        self.scaler.scale(torch.stack(list(judged.values())).sum()).backward()
        return {**terms, **judged}

    def _mixed_precision(self) -> torch.autocast:
        dtype = DTYPES[self.recipe.precision]
        # A CUDA graph cannot hold autocast's cache of cast weights.
        return torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)

    def _prepare(self, networks: nn.Module) -> None:
        if self.recipe.init == "normal":
            for layer in networks.modules():
                if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                    for name, weights in layer.named_parameters():
                        nn.init.normal_(weights, std=0 if name == "bias" else 0.02)
        networks.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def is_finite(self) -> bool:
        weights = [*self.generators.parameters(), *self.discriminators.parameters()]
        return bool(torch.stack([tensor.isfinite().all() for tensor in weights]).all())

    def state_dict(self) -> dict[str, Any]:
        """All but the pools, of which each process has its own."""
        return {
            "steps_done": self.steps_done,
            "generators": self.generators.state_dict(),
            "discriminators": self.discriminators.state_dict(),
            "averaged": self.averaged.state_dict(),
            "optimizers": [optimizer.state_dict()["state"] for optimizer in self.optimizers],
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        for name in ("generators", "discriminators", "averaged"):
            getattr(self, name).load_state_dict(state[name])
        for optimizer, moments in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
            optimizer.param_groups[0]["lr"] = self.learning_rate  # Loading made a copy of it.
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


def _by_domain(pair: Iterable[Any]) -> dict[str, Any]:
    return dict(zip("ab", pair, strict=True))
