"""The four networks and the CycleGAN objective, and the half of them that a one-way run trains."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, l1_loss

from cyclegan_export.models.patchgan import build_discriminator
from cyclegan_export.models.spec import GeneratorSpec
from cyclegan_export.models.weights import build_generator
from cyclegan_export.train.augment import augment
from cyclegan_export.train.pretrained import FrozenResnet, build_judges
from cyclegan_export.train.recipe import Recipe

Terms = dict[str, Tensor]
ByDomain = dict[str, Tensor]
"""A tensor for "a", for "b", or for each."""
Scores = dict[str, list[Tensor]]
"""By domain: the PatchGAN's, then any from pretrained features. 1 says real and 0 says fake."""
Judge = Callable[[ByDomain, ByDomain], Scores]

OTHER = {"a": "b", "b": "a"}
FEATURES_SHARE = 1 / 3
"""Of each adversarial loss. The PatchGAN has the rest."""
LIKENESS_CELL_PIXELS = 8
SATURATION_START = 3.2
"""Just past where tanh rounds to pure white, so that every level is free of the penalty."""
SATURATION_WEIGHT = 2


class Generators(nn.Module):
    def __init__(self, ab: GeneratorSpec, ba: GeneratorSpec, recipe: Recipe) -> None:
        super().__init__()
        self.ab, self.ba = build_generator(ab), build_generator(ba)
        self.with_identity = recipe.identity_weight > 0

    def forward(self, real: ByDomain) -> tuple[ByDomain, Terms]:
        """The fakes, by the domain that they imitate, and the cycle and identity terms.

        Given one domain alone, it runs only the cycle that starts there.
        """
        home, away = ("a", "b") if "a" in real else ("b", "a")
        there, back = (self.ab, self.ba) if "a" in real else (self.ba, self.ab)
        to_keep = real if self.with_identity else {}
        fake, cycled, kept = {}, {}, {}
        # InstanceNorm keeps the pictures of a batch apart, so two cycles' six passes join exactly into three.
        fake[away], kept[away] = _joined(there, real[home], to_keep.get(away))
        fake[home], cycled[home], kept[home] = _joined(back, real.get(away), fake[away], to_keep.get(home))
        if away in real:
            (cycled[away],) = _joined(there, fake[home])
        terms = {f"cycle_{domain}": l1_loss(cycled[domain], real[domain]) for domain in real}
        terms |= {f"identity_{domain}": l1_loss(kept[domain], real[domain]) for domain in to_keep}
        return {OTHER[domain]: fake[OTHER[domain]] for domain in real}, terms


class OneGenerator(nn.Module):
    """With no way back, a translation is tied to its source by looking like it from afar."""

    def __init__(self, ab: GeneratorSpec) -> None:
        super().__init__()
        self.ab = build_generator(ab)

    def forward(self, real: ByDomain) -> tuple[ByDomain, Terms]:
        raw = self.ab.before_tanh(real["a"]).float()
        fake = raw.tanh()
        # A grey picture is compared with each channel of a colour one.
        unlikeness = avg_pool2d(fake - real["a"], LIKENESS_CELL_PIXELS).abs().mean()
        # No gradient passes a saturated tanh, so a white blot would stay for good.
        saturation = (raw.abs() - SATURATION_START).relu().square().mean()
        return {"b": fake}, {"likeness_a": unlikeness, "saturation_b": saturation}


class Discriminators(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        channels = {"a": recipe.channels_a, "b": recipe.channels_b}
        domains = sorted(direction[1] for direction in recipe.directions)
        for domain in domains:
            self.add_module(domain, build_discriminator(recipe.discriminator_spec(channels[domain])))
        self.features: FrozenResnet | None = None
        if recipe.discriminator_features:
            self.features = FrozenResnet()
            self.on_features = nn.ModuleDict({domain: build_judges() for domain in domains})
        self.augment = recipe.augment

    def of(self, domain: str) -> list[nn.Module]:
        """The networks that learn to judge it."""
        return [self.get_submodule(domain), *([self.on_features[domain]] if self.features else [])]

    def forward(self, pictures: ByDomain, dice: ByDomain) -> Scores:
        if self.augment:
            pictures = {domain: augment(some, dice[domain]) for domain, some in pictures.items()}
        scores = {domain: [getattr(self, domain)(some).float()] for domain, some in pictures.items()}
        if self.features:
            for domain, some in pictures.items():
                stages = zip(self.on_features[domain].children(), self.features(some), strict=True)
                scores[domain] += [judge(maps).float() for judge, maps in stages]
        return scores


def adversarial_terms(judge: Judge, fake: ByDomain, dice: ByDomain) -> Terms:
    scores = judge(fake, dice)
    return {f"gan_{OTHER[domain]}{domain}": _blended_error(scores[domain], 1) for domain in fake}


def generator_loss(terms: Terms, recipe: Recipe) -> Tensor:
    weights = {"gan": 1, "cycle": recipe.cycle_weight, "identity": recipe.identity_weight}
    weights |= {"likeness": recipe.likeness_weight, "saturation": SATURATION_WEIGHT}
    return torch.stack([weights[name.split("_")[0]] * term for name, term in terms.items()]).sum()


def discriminator_terms(judge: Judge, real: ByDomain, fake: ByDomain, dice: ByDomain) -> Terms:
    scores = judge({domain: torch.cat([real[domain], fake[domain]]) for domain in fake}, dice)
    terms = {}
    for domain, joined in scores.items():
        on_real, on_fake = zip(*(each.chunk(2) for each in joined), strict=True)
        terms[f"discriminator_{domain}"] = (_blended_error(on_real, 1) + _blended_error(on_fake, 0)) / 2
    return terms


def _joined(generator: nn.Module, *batches: Tensor | None) -> list[Any]:
    """One pass for all of `batches`. Where there is no batch, there is no result."""
    given = [batch for batch in batches if batch is not None]
    results = list(generator(torch.cat(given)).float().chunk(len(given)))
    return [None if batch is None else results.pop(0) for batch in batches]


def _blended_error(scores: Sequence[Tensor], target: float) -> Tensor:
    """The PatchGAN's mean squared error, blended with that of any judges of features."""
    patches, *features = ((each - target).square().mean() for each in scores)
    return patches.lerp(torch.stack(features).mean(), FEATURES_SHARE) if features else patches
