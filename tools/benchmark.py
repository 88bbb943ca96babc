"""Times `cgx translate` beside its peers: whole processes, on the same pictures, taking turns in one run."""

import compileall
import os
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from grid import rows
from grid.cell import PEERS, Cell
from grid.jobs import GRID, make_job
from grid.measure import measure
from grid.models import DEFAULT, find_subject
from rich.console import Console
from rich.table import Table

import cyclegan_export
from cyclegan_export.backends import BACKENDS
from cyclegan_export.errors import CgxError
from cyclegan_export.images.listing import list_pictures

FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)


def several(flag: str, name: str, choices: tuple[str, ...], *default: str):
    return click.option(
        flag, name, type=click.Choice(choices), multiple=True, default=default, show_default=True
    )


@click.command(help=__doc__, epilog="--model and each option with choices can be repeated.")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--model",
    "models",
    multiple=True,
    default=[DEFAULT],
    show_default=True,
    help="A run, a weights file, bundled, random-resnet or random-unet.",
)
@several("--job", "jobs", ("folder", *GRID), "folder")
@several("--cache", "caches", ("warm", "cold"), "warm")
@several("--precision", "precisions", ("fp32", "bf16"), "fp32")
@several("--backend", "backends", ("auto", *BACKENDS), "auto")
@several("--peer", "peers", PEERS, *PEERS)
@click.option("--eager/--no-eager", default=True, help="Eager runs whatever --peer says, unless left out.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--limit", type=click.IntRange(1), help="At most this many pictures in a job.")
@click.option("--size", type=click.IntRange(1), help="For the job `folder`: crop and scale to this square.")
@click.option("--results", type=click.Path(dir_okay=False, path_type=Path), help="Append a JSON line a cell.")
@click.option("--keep", type=FOLDER, help="Keep exports and caches here, for later runs.")
@click.option("--json", "as_json", is_flag=True)
def main(backends, peers, eager, rounds, results, as_json, **choice) -> None:
    peers = [peer for peer in PEERS if (eager if peer == "eager" else peer in peers)]
    failed = []
    # As pip does for every peer's libraries. An editable install may have been kept from doing it.
    compileall.compile_dir(Path(cyclegan_export.__file__).parent, quiet=2)
    with TemporaryDirectory() as temporary:
        for cell in cells(Path(temporary), **choice):
            title = f"{cell.subject.title}, {cell.job.title}, {cell.precision}{', cold' * cell.cold}"
            click.echo(title, err=True)
            ours, theirs = cell.contestants(backends, peers)
            if not theirs:
                raise click.UsageError("That leaves no peer. Add --peer plain_ort.")
            try:
                row = measure(cell, ours, theirs, rounds)
            except (click.ClickException, CgxError) as error:  # The other cells are still worth having.
                click.echo(error, err=True)
                failed.append(f"{title}: it did not finish.")
                continue
            if results:
                rows.append(row, results)
            if as_json:
                click.echo(row.to_json())
            else:
                Console().print(table(row, title))
            if not row.passed:
                failed.append(f"{title}: the pictures of cgx are too far from those of {row.reference}.")
    if failed:
        raise click.ClickException("\n".join(failed))


def cells(work: Path, folder, models, jobs, caches, precisions, limit, size, keep) -> Iterator[Cell]:
    kept = keep or work
    os.environ["CGX_CACHE"] = str(kept / "cache")
    (kept / "cache").mkdir(parents=True, exist_ok=True)
    if "bf16" in precisions:
        from cyclegan_export.backends.openvino_backend import has_bf16

        if not has_bf16():
            click.echo("This CPU has no bf16 instructions, so those cells are skipped.", err=True)
            precisions = [precision for precision in precisions if precision != "bf16"]
    try:
        subjects = [find_subject(name, work) for name in models]
        if not (pictures := list(list_pictures(folder))):
            raise click.UsageError("That folder has no pictures.")
        for subject, name, precision, cache in product(subjects, jobs, precisions, caches):
            if (name, cache) != ("network", "cold"):
                job = make_job(name, pictures, work, subject.side, limit, size)
                with TemporaryDirectory(dir=work) as scratch:
                    yield Cell(subject, job, precision, cache == "cold", kept, Path(scratch))
    except CgxError as error:
        raise click.UsageError(str(error)) from error


def table(row: rows.Row, title: str) -> Table:
    faster = [f"{our.name} is faster by" for our in row.ours]
    levels = f"levels from {row.reference}" if row.reference else ""
    shown = Table("", "median, s", "range, s", *faster, levels, title=title, caption=row.machine)
    for result in row.results:
        shown.add_row(
            result.name,
            f"{result.median_seconds:.4g}",
            f"{min(result.seconds):.4g} to {max(result.seconds):.4g}",
            *(f"{result.speedups[our.name]:.2f}x" if result.speedups else "" for our in row.ours),
            str(result.worst_levels) if row.reference else "",
        )
    return shown


if __name__ == "__main__":
    main()
