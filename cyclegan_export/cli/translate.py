"""`cgx translate`."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cyclegan_export.cli import options
from cyclegan_export.cli.console import pace, print_json, print_text, printable, progress_bar, say
from cyclegan_export.progress import Progress
from cyclegan_export.translate import FORMATS

if TYPE_CHECKING:
    from cyclegan_export.models.card import Direction
    from cyclegan_export.prepare.model import Model
    from cyclegan_export.translate.outcomes import Summary

WARNINGS_HELD = 1000


@click.command()
@click.argument("source", metavar="SRC", type=options.PLACE)
@click.argument("destination", metavar="DST", type=options.PLACE)
@options.model
@options.direction
@options.input_range
@options.output_range
@options.backend
@options.precision
@click.option(
    "--device",
    default="auto",
    show_default=True,
    shell_complete=options.offering("auto", "cpu", "cuda", "cuda:all", "mps"),
    help="auto, cpu, cuda, cuda:N, mps, or several GPUs: cuda:0,cuda:1 or cuda:all.",
)
@click.option(
    "--size",
    type=options.parse_size,
    default="auto",
    metavar="auto|native|N",
    show_default=True,
    help="Scale as training did, not at all, or to a short side of N.",
)
@click.option("--restore-size", is_flag=True, help="Resample each output to its source's size.")
@click.option(
    "--range",
    "value_range",
    type=options.parse_range,
    metavar="LO:HI",
    help="Black and white in 16-bit and float pictures.",
)
@click.option(
    "--format",
    "file_format",
    type=click.Choice(FORMATS),
    default="png",
    show_default=True,
    help="The outputs' format.",
)
@options.include
@options.exclude
@click.option(
    "--manifest", type=click.Path(path_type=Path, dir_okay=False), help="Write a JSON line a picture."
)
@click.option(
    "--overwrite", is_flag=True, help="Replace other models' outputs, and files that are not cgx's."
)
@click.option(
    "--max-pixels",
    type=click.IntRange(min=1),
    metavar="N",
    help="Refuse larger pictures.  [default: CGX_MAX_PIXELS, else 250 million]",
)
@click.option(
    "--max-memory",
    type=options.parse_memory,
    metavar="SIZE",
    help="Keep the process under this, such as 2GB or 512MiB.  [default: by the free memory]",
)
@click.option(
    "--cluster",
    metavar="ADDRESS",
    help="Run on Ray, over a shared file system: the head's HOST:PORT, auto, or local to start one here.",
)
@options.runs
@options.as_json
def command(
    source: Path,
    destination: Path,
    model: str | None,
    direction: Direction | None,
    input_range: tuple[float, float] | None,
    output_range: tuple[float, float] | None,
    manifest: Path | None,
    runs: Path,
    as_json: bool,
    **flags: Any,
) -> None:
    """Translate a picture or a folder into the folder DST.

    The same command again does only what is new, changed or unfinished.

    \b
    Examples:
      cgx translate ./selfies ./anime --size 512 --format jpg
      cgx translate slide.tif ./stained --size native --max-memory 2GB
      cgx translate /shared/in /shared/out --cluster auto
    """
    from cyclegan_export.prepare.find import find_model
    from cyclegan_export.translate.folder import translate_folder
    from cyclegan_export.translate.options import Options

    # Pillow's remarks on odd metadata name no file and change no pixel.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    chosen = Options(**flags)
    with progress_bar("pictures") as bar:
        progress = _HeadlineFirst(bar)
        try:
            chosen.require_hardware()  # First, because finding a model already writes to the cache.
            generator = find_model(
                model,
                direction,
                input_range=input_range,
                output_range=output_range,
                runs=runs,
                progress=progress,
            )
            summary = translate_folder(
                source,
                destination,
                generator,
                chosen,
                manifest=manifest,
                on_start=lambda summary: progress.release(_format_headline(summary, generator)),
                progress=progress,
            )
        except KeyboardInterrupt:
            say("Stopped. The same command finishes the job.")
            raise SystemExit(1) from None
        finally:
            progress.release()
    if summary.stopped:
        say(f"Error: {summary.stopped} The same command then finishes the job.", style="red")
    if as_json:
        print_json(summary.to_dict())
    else:
        print_text(*_closing_lines(summary, destination, generator, chosen.restore_size))
    if summary.failed or summary.stopped:
        raise SystemExit(1)


class _HeadlineFirst(Progress):
    """Holds messages back until the line that says what is in use, and shows them on the bar meanwhile."""

    def __init__(self, bar: Progress) -> None:
        self.bar = bar
        self.held: list[str] | None = []
        self.note_on_bar = False

    def update(self, done: int, total: int | None, detail: str = "") -> None:
        self.bar.update(done, total, detail)

    def note(self, message: str) -> None:
        if self.held is None:
            self.bar.note(message)
        else:
            self.bar.update(0, None, printable(message))
            self.note_on_bar = True

    def warn(self, message: str) -> None:
        (self.bar.warn if self.held is None else self.held.append)(message)
        if self.held and len(self.held) > WARNINGS_HELD:
            self.release()

    def release(self, headline: str = "") -> None:
        if headline:
            self.bar.note(headline)
            if self.note_on_bar:  # That work is over, and should not count in the rate.
                self.bar.update(0, None)
        held, self.held = self.held or [], None
        for message in held:
            self.bar.warn(message)


def _format_headline(summary: Summary, model: Model) -> str:
    name = f"{summary.model} ({summary.direction})" if summary.direction else summary.model
    if model.unfinished:
        name += f", unfinished at {model.unfinished}"
    if summary.backend is None:
        headline = f"Model {name}, size {summary.size}; there is nothing for a backend to do."
    else:
        backend = f"{summary.backend} on {summary.device}"
        headline = f"Model {name}, backend {backend}, precision {summary.precision}, size {summary.size}."
    return f"{headline} {model.range_note}" if model.range_note else headline


def _closing_lines(summary: Summary, destination: Path, model: Model, restore_size: bool) -> list[str]:
    written = summary.translated + summary.flat
    rate = f", {pace(written / summary.seconds)}" if written > 1 else ""
    # A model has learned features at its training scale only, so a larger input ruins its output.
    size_notes = [f"reduced to size {summary.size}"]
    if model.scale is None:
        size_notes.append("--size native keeps their detail")
    if not restore_size:
        size_notes.append("--restore-size resamples the outputs to their sources' size")
    counts = {
        "of one flat colour, written unchanged": summary.flat,
        "; ".join(size_notes): summary.reduced,
        "with values beyond --range, which became black or white": summary.clipped,
        "with transparency, which a JPEG shows over white": summary.flattened,
        "in place of an earlier file of the same name": summary.replaced,
        "skipped: already done": summary.skipped,
        "left out by --include or --exclude": summary.excluded,
        "passed over: hidden, or not a picture": summary.passed_over,
        "failed, as named above": summary.failed,
    }
    return [
        f"Wrote {written:,} picture{'s' * (written != 1)} to {destination} in {summary.seconds:.1f} s{rate}.",
        *(f"  {count:,} {what}" for what, count in counts.items() if count),
    ]
