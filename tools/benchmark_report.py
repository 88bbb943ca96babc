"""Prints the results of benchmark.py as Markdown, and draws the headline. A cell's newest row wins."""

from pathlib import Path

import click
import matplotlib
import msgspec
from grid.jobs import GRID
from grid.rows import Result, Row, newest
from matplotlib.figure import Figure

JOBS = ("folder", *GRID)
NAMES = {
    "eager": "Eager PyTorch",
    "plain_ort": "ONNX Runtime",
    "plain_openvino": "OpenVINO",
    "cgx_auto": "cgx",
}
# Each has a contrast of 4 or more on both white and near-black.
GREY, BLUE = "#747c87", "#2f7be0"

Entries = list[tuple[Row, Result]]


@click.command(help=__doc__)
@click.argument("results", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--chart", type=click.Path(dir_okay=False, path_type=Path), help="The .svg file to write.")
@click.option("--job", type=click.Choice(JOBS), default="hundred", show_default=True, help="Of the chart.")
def main(results: Path, chart: Path | None, job: str) -> None:
    try:
        entries = newest(results)
    except msgspec.DecodeError as error:
        raise click.UsageError(f"{results} has a line that benchmark.py did not write: {error}") from error
    click.echo(markdown(entries))
    if chart:
        wanted = (job, "fp32", False, True, "cgx_auto")
        headline = [
            (r, our) for r, our in entries if (r.kind, r.precision, r.cold, r.passed, our.name) == wanted
        ]
        if not headline:
            raise click.UsageError(f"The chart needs a warm fp32 cell of the job {job} that passed on auto.")
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "cgx", "text.color": GREY}):
            draw(headline).savefig(chart, transparent=True, bbox_inches="tight", metadata={"Date": None})


def markdown(entries: Entries) -> str:
    """A table for each model."""
    lines = []
    for model in dict.fromkeys(row.model for row, _ in entries):
        lines += [
            f"### {model}",
            "",
            "| Job | cgx | Fastest peer | Ratio | Other peers | Floor |",
            "|---" * 6 + "|",
        ]
        own = [(row, our) for row, our in entries if row.model == model]
        own.sort(key=lambda e: (e[0].precision != "fp32", JOBS.index(e[0].kind), e[0].cold, e[1].name))
        lines += [f"| {' | '.join(columns(row, our))} |" for row, our in own] + [""]
    return "\n".join(
        lines + [f"Measured on {name}." for name in dict.fromkeys(r.machine for r, _ in entries)]
    )


def columns(row: Row, our: Result) -> list[str]:
    notes = ["cold"] * row.cold + [row.precision] * (row.precision != "fp32")
    notes += [f"on `{our.name.removeprefix('cgx_')}`"] * (our.name != "cgx_auto")
    fastest, *others = (f"{NAMES[peer.name]} {duration(peer.median_seconds)}" for peer in row.peers)
    return [
        ", ".join([row.pictures, *notes]),
        duration(our.median_seconds),
        fastest,
        f"**{ratio(row, our)}**" if row.passed else "wrong pixels",
        ", ".join(others),
        duration(row.floor_seconds) if row.floor_seconds else "",
    ]


def ratio(row: Row, our: Result) -> str:
    return f"{row.peers[0].speedups[our.name]:.2f}x"


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def draw(entries: Entries) -> Figure:
    """A group of bars for each model, each group to its own scale."""
    heights = [len(row.peers) + 2.4 for row, _ in entries]
    figure = Figure((6.4, 0.24 * sum(heights)), layout="constrained")
    groups = figure.subplots(len(entries), squeeze=False, height_ratios=heights)
    for (axes,), (row, our) in zip(groups, entries, strict=True):
        results = [our, *row.peers]
        seconds = [result.median_seconds for result in results]
        bars = axes.barh(
            [NAMES[r.name] for r in results], seconds, 0.7, color=[BLUE] + [GREY] * len(row.peers)
        )
        labels = [f"{duration(seconds[0])}, {ratio(row, our)} as fast", *map(duration, seconds[1:])]
        axes.bar_label(bars, labels, padding=4)[0].set(color=BLUE, fontweight="bold")
        axes.set_title(row.job, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.3 * max(seconds)), frame_on=False)
        axes.tick_params(length=0, labelcolor=GREY)
        axes.invert_yaxis()
    return figure


if __name__ == "__main__":
    main()
