"""A run's report.html."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cyclegan_export.quality.directions import in_words
from cyclegan_export.report import Page, figure
from cyclegan_export.train.alarms import Alarm
from cyclegan_export.train.history import Curve, History

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Each panel's title, and the start of the names of its curves.
LOSSES = {
    "Cycle loss": "cycle",
    "Generator's adversarial loss": "gan",
    "Discriminator loss (0.25 is guessing)": "discriminator",
    "Identity loss": "identity",
    "Likeness loss": "likeness",
    "Saturation penalty": "saturation",
    "Learning rate": "learning_rate",
}
REVIEWS = {
    "KID (lower is better)": "kid",
    "Diversity (real pictures score 1)": "diversity",
    "Brightness kept (-1 is a negative)": "brightness",
}
COLUMNS = 3
SMOOTHING = 0.05
"""The share of a curve that each smoothed point averages."""


def run_page(
    title: str,
    step: int,
    total_steps: int,
    grace_steps: int,
    history: History,
    alarms: Sequence[Alarm],
    grids: Mapping[int, Mapping[str, Path]],
    no_kid: str | None,
) -> Page:
    """`grids` has the sample files by step and direction, oldest first; `no_kid` says why there is no KID."""
    page = Page(title)
    page.text(f"Step {step:,} of {total_steps:,}, after {timedelta(seconds=round(history.seconds))}.")
    for alarm in alarms:
        page.text(alarm.message, "warning")
    if step < grace_steps:
        page.text(f"The checks for collapse and other faults start at step {grace_steps:,}.")
    elif not any(name.startswith("diversity") for name in history.curves):
        page.text("Mode collapse cannot be detected, since a domain has no two images that differ.")
    elif not alarms:
        page.text("No sign of collapse, a winning discriminator, inverted colours or lost content.", "good")

    page.heading("Samples")
    _add_grids(page, step, grids[step])

    if chart := _chart(LOSSES, history.curves, smooth=True):
        page.heading("Losses")
        page.chart(chart, "Pale: as logged. Solid: smoothed. Losses are before their weights.")

    page.heading("Held-out pictures")
    if no_kid:
        page.text(no_kid)
    else:
        kid, yardstick = (history.curves[name].latest for name in ("kid", "kid_untranslated"))
        mean = ", as the mean of both directions" if len(grids[step]) > 1 else ""
        page.text(f"KID is {kid:.3f}{mean}. Untranslated pictures score {yardstick:.3f}.")
    if chart := _chart(REVIEWS, history.curves, smooth=False):
        page.chart(chart)

    if earlier := [past for past in grids if past < step and all(map(Path.exists, grids[past].values()))]:
        page.heading("Earlier samples")
        halfway = min(earlier, key=lambda past: abs(past - step / 2))
        _add_grids(page, halfway, grids[halfway])
    return page


def _add_grids(page: Page, step: int, files: Mapping[str, Path]) -> None:
    for direction, path in files.items():
        page.picture(path.read_bytes(), f"{in_words(direction)} at step {step:,}", "jpeg")


def _chart(panels: Mapping[str, str], curves: Mapping[str, Curve], *, smooth: bool) -> "Figure | None":
    drawn = {}
    for title, stem in panels.items():
        labels = {f"{stem}_{end}": in_words(end) for end in ("a", "b", "ab", "ba")}
        lines = {label: curves[name] for name, label in labels.items() if name in curves}
        if lines or stem in curves:
            drawn[title] = lines or {"": curves[stem]}
    if not drawn:
        return None
    rows = -(-len(drawn) // COLUMNS)
    chart = figure(11.5, 2.9 * rows, fit_margins=False)  # Fitting them would draw everything twice.
    chart.subplots_adjust(0.06, 0.17 / rows, 0.98, 1 - 0.1 / rows, wspace=0.22, hspace=0.42)
    for index, (title, lines) in enumerate(drawn.items(), 1):
        axes = chart.add_subplot(rows, COLUMNS, index)
        for colour, (label, curve) in zip(("C0", "C1"), lines.items(), strict=False):
            _draw(axes, curve, label, colour, smooth=smooth and bool(label))
        axes.set_title(title, fontsize=11)
        axes.set_xlabel("step")
        axes.axhline(0, color="0.85", linewidth=0.8, zorder=0)
        axes.locator_params(nbins=4)
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.spines[["top", "right"]].set_visible(False)
        if "" not in lines:
            axes.legend(frameon=False)
    return chart


def _draw(axes: "Axes", curve: Curve, label: str, colour: str, *, smooth: bool) -> None:
    steps, means, lows, highs = np.array([(p.step, p.mean, p.low, p.high) for p in curve.points]).T
    if smooth:
        axes.fill_between(steps, lows, highs, color=colour, alpha=0.25, linewidth=0.8)
        window = np.ones(int(SMOOTHING * len(means)) // 2 * 2 + 1)
        means = np.convolve(means, window, "same") / np.convolve(np.ones_like(means), window, "same")
    axes.plot(steps, means, color=colour, label=label, marker="." if len(steps) < 30 else "")
