"""The ways in which CycleGAN training goes wrong: how each is measured, and what to tell the user."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from cyclegan_export.images import Pixels
from cyclegan_export.models.card import DIRECTIONS, Direction
from cyclegan_export.quality import signals
from cyclegan_export.quality.directions import in_words
from cyclegan_export.train.history import Curve

GRACE_PICTURES = 8000
LEAST_GRACE_STEPS, MOST_GRACE_STEPS = 300, 1000
COLLAPSED_DIVERSITY = 0.25
"""Real pictures score 1."""
WINNING_DISCRIMINATOR_LOSS = 0.02
"""Guessing scores 0.25."""
HIGH_CYCLE_RATIO = 0.75
"""Of the loss that a flat colour would score."""
HIGH_CYCLE_LOSS = 0.1
"""Below this a cycle loss is never high, however faint the pictures."""
INVERTED_BRIGHTNESS = -0.4
"""An exact negative scores -1."""
UNRELATED_BRIGHTNESS = 0.15
"""Nearer to 0 than this, a translation's light and dark have nothing to do with its input's."""
PLAIN_GROUND_SKEW = 1.0
"""Beyond this on either side, a domain is marks on a plain ground."""


@dataclass(frozen=True)
class Alarm:
    key: str
    message: str


def grace_steps(batch_size: int) -> int:
    """How long the checks wait. A young run, with near-random generators, looks like each of these faults."""
    return min(max(GRACE_PICTURES // batch_size, LEAST_GRACE_STEPS), MOST_GRACE_STEPS)


def measure(
    direction: Direction,
    images: Mapping[str, Sequence[Pixels]],
    translations: Sequence[Pixels],
    curves: Mapping[str, Curve],
) -> dict[str, float]:
    """The signals that the alarms go by, for one direction and the domain that it starts from."""
    domain = direction[0]
    sources, targets = images[domain], images[direction[1]]
    found = {
        f"diversity_{direction}": signals.diversity(translations, sources, targets, min_count=2),
        f"brightness_{direction}": signals.median(map(signals.brightness_agreement, sources, translations)),
        f"blank_cycle_{domain}": signals.blank_error(sources) if f"cycle_{domain}" in curves else None,
        **{f"skew_{each}": signals.median(map(signals.brightness_skew, images[each])) for each in direction},
    }
    for loss in f"cycle_{domain}", f"discriminator_{direction[1]}":
        if loss in curves:
            found[f"recent_{loss}"] = curves[loss].recent_mean
    return {name: value for name, value in found.items() if value is not None}


def alarms(measured: Mapping[str, float], *, one_way: bool) -> list[Alarm]:
    """The faults that the signals of each direction show now."""
    checks: list[Callable[[Direction, Mapping[str, float]], Iterator[Alarm]]] = [
        partial(_collapse, "likeness_weight" if one_way else "cycle_weight"),
        _discriminator,
        _unrelated if one_way else _cycle,
        partial(_inversion, "likeness_weight" if one_way else "identity_weight"),
    ]
    return [alarm for check in checks for direction in DIRECTIONS for alarm in check(direction, measured)]


def _collapse(remedy: str, direction: Direction, measured: Mapping[str, float]) -> Iterator[Alarm]:
    diversity = measured.get(f"diversity_{direction}")
    if diversity is not None and diversity < COLLAPSED_DIVERSITY:
        yield Alarm(
            f"collapse_{direction}",
            f"Mode collapse, {in_words(direction)}: different pictures come out nearly the same, with "
            f"{diversity:.0%} of the variety of real ones. Start again from a snapshot before the collapse "
            f"(--from), with a lower learning_rate, a higher {remedy}, or pool_size=50.",
        )


def _discriminator(direction: Direction, measured: Mapping[str, float]) -> Iterator[Alarm]:
    domain = direction[1]
    loss = measured.get(f"recent_discriminator_{domain}")
    if loss is not None and loss < WINNING_DISCRIMINATOR_LOSS:
        yield Alarm(
            f"discriminator_{domain}",
            f"The discriminator of {domain.upper()} has won: its recent loss is {loss:.3f}, "
            f"where guessing scores 0.25, so the {in_words(direction)} generator learns little "
            "from it. Try more pictures, augment=true or a lower discriminator_width, and look for a "
            f"giveaway in {domain.upper()}'s pictures, such as a border or a watermark.",
        )


def _cycle(direction: Direction, measured: Mapping[str, float]) -> Iterator[Alarm]:
    domain = direction[0]
    loss, blank = measured.get(f"recent_cycle_{domain}"), measured.get(f"blank_cycle_{domain}", 0)
    if loss is not None and loss > max(HIGH_CYCLE_RATIO * blank, HIGH_CYCLE_LOSS):
        yield Alarm(
            f"cycle_{domain}",
            f"The cycle loss of {domain.upper()} stays high: {loss:.2f} of late, "
            f"where a blank picture scores {blank:.2f}, so a translation keeps little of its input. Try a "
            "higher cycle_weight or width, put learning_rate back to the preset's, and check "
            "that both domains show the same kind of scene at the same scale.",
        )


def _unrelated(direction: Direction, measured: Mapping[str, float]) -> Iterator[Alarm]:
    agreement = measured.get(f"brightness_{direction}")
    if agreement is not None and abs(agreement) < UNRELATED_BRIGHTNESS:
        yield Alarm(
            f"unrelated_{direction}",
            f"Translations have lost their inputs' layout, {in_words(direction)}: light and dark parts "
            f"do not stay in place (correlation {agreement:.2f}). Try a higher likeness_weight, "
            "or train both ways.",
        )


def _inversion(remedy: str, direction: Direction, measured: Mapping[str, float]) -> Iterator[Alarm]:
    low, high = sorted(measured.get(f"skew_{domain}", 0) for domain in direction)
    if low < -PLAIN_GROUND_SKEW and high > PLAIN_GROUND_SKEW:
        return  # Dark on light against light on dark, as in bright-field and fluorescence: this is the task.
    agreement = measured.get(f"brightness_{direction}")
    if agreement is not None and agreement < INVERTED_BRIGHTNESS:
        yield Alarm(
            f"inverted_{direction}",
            f"Inverted colours, {in_words(direction)}: light parts come out dark and dark parts light "
            f"(correlation {agreement:.2f}). A run seldom recovers from this. "
            f"Start a new one with another --seed, or a higher {remedy}.",
        )
