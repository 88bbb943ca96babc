"""What `cgx compare` and `cgx bench` share: their options, and how their findings are shown."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import cyclegan_export
from cyclegan_export.backends import BACKENDS, PRECISIONS
from cyclegan_export.cli import options
from cyclegan_export.cli.console import console, print_json, progress_bar, say
from cyclegan_export.errors import CheckError

if TYPE_CHECKING:
    from cyclegan_export.measure.rows import Findings

ROOMY_COLUMNS = 7  # More fit a line of 80 only when set close.
REPEATABLE = "Only this one; repeat for more."
OPTIONS = (
    click.argument("source", metavar="[SRC]", type=options.PATH, required=False),
    options.model,
    options.direction,
    click.option("--backend", "backends", multiple=True, type=click.Choice(BACKENDS), help=REPEATABLE),
    click.option("--precision", "precisions", multiple=True, type=click.Choice(PRECISIONS), help=REPEATABLE),
    options.device,
    click.option(
        "--size", type=options.parse_size, metavar="auto|native|N", default="auto", help="As for translate."
    ),
    click.option(
        "--range", "value_range", type=options.parse_range, metavar="LO:HI", help="As for translate."
    ),
    click.option(
        "--pictures",
        type=click.IntRange(1),
        metavar="N",
        default=8,
        show_default=True,
        help="How many to take from SRC.",
    ),
    click.option(
        "--report",
        type=click.Path(path_type=Path, dir_okay=False),
        metavar="FILE.html",
        help="Also write a page with charts and the worst pictures.",
    ),
    options.runs,
    options.as_json,
)


def shared_options(command: Callable[..., None]) -> Callable[..., None]:
    return reduce(lambda decorated, option: option(decorated), reversed(OPTIONS), command)


def measure_and_show(title: str, *, report: Path | None, as_json: bool, **flags: Any) -> None:
    from cyclegan_export.measure.page import write_report
    from cyclegan_export.report import check_report_path

    if report and report.suffix.lower() not in (".html", ".htm"):
        raise click.BadParameter("the file's name must end in .html", param_hint="--report")
    if report:
        check_report_path(report, f"{title}: ")
    with progress_bar("steps") as progress:
        findings = cyclegan_export.compare_backends(**flags, progress=progress)
    if as_json:
        print_json(findings.as_data())
    else:
        _print(findings)
    for failure in findings.failures():
        say(failure, style="red")
    if report:
        try:
            write_report(report, title, findings)
        except OSError as error:
            raise CheckError(f"The report was not written: {error}") from error
        say(f"The report is in {report}")
    if findings.failures() or findings.trial.unreadable:
        click.get_current_context().exit(1)


def _print(findings: Findings) -> None:
    from rich.table import Table

    header, cells, labels = findings.table
    table = Table(box=None, pad_edge=False, collapse_padding=len(header) > ROOMY_COLUMNS)
    for place, title in enumerate(header):
        table.add_column(title, justify="left" if place < labels else "right", overflow="fold")
    for row, texts in zip(findings.rows, cells, strict=True):
        table.add_row(*texts, style=None if row.passed else "red")
    console().print(table, soft_wrap=False)
    if findings.legend:
        console().print(f"\n{findings.legend}", style="dim", soft_wrap=False)
    if findings.advice:
        console().print("", *findings.advice.lines, sep="\n")
