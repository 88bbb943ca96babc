"""Options that several commands take, how values are parsed, and what a shell completes them with."""

import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import click
from click.shell_completion import CompletionItem

from cyclegan_export.backends import BACKENDS, PRECISIONS

LEAST_MEMORY = 10**6
"""A smaller number has lost its unit."""


class _Place(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        if not value:  # As an unset variable in a script leaves it.
            self.fail("it is empty. For the current folder, give a dot.", param, ctx)
        return Path(value)


def parse_size(text: str) -> Literal["auto", "native"] | int:
    if text == "auto":
        return "auto"
    if text == "native":
        return "native"
    if text.isdecimal() and int(text) > 0:
        return int(text)
    raise ValueError(f"{text!r} is not auto, native or the short side in pixels, such as 256.")


def parse_range(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"{text!r} is not two rising numbers, such as 0:4095.")
    return low, high


def parse_memory(text: str) -> int:
    from humanfriendly import InvalidSize, parse_size

    with suppress(InvalidSize):
        if (size := parse_size(text)) >= LEAST_MEMORY:
            return size
    raise ValueError(f"{text!r} is not a size of 1MB or more, such as 2GB or 512MiB.")


def offering(*words: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Completion for an option whose value the library checks."""
    return lambda _context, _parameter, typed: [word for word in words if word.startswith(typed)]


def complete_model(context: click.Context, _: click.Parameter, typed: str) -> list[CompletionItem]:
    from cyclegan_export.prepare.find import BUNDLED, list_runs, runs_folder

    names = [BUNDLED, *(run.name for run in list_runs(runs_folder(context.params.get("runs"))))]
    # Files first, since bash forgets all that came before them.
    return [CompletionItem(typed, "file"), *(CompletionItem(n) for n in names if n.startswith(typed))]


def _auto_or(flag: str, *choices: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    words = "auto", *choices
    return click.option(
        flag, default="auto", show_default=True, shell_complete=offering(*words), help=f"{', '.join(words)}."
    )


PATH = click.Path(path_type=Path)
PLACE = _Place()

runs = click.option(
    "--runs", type=PATH, default="checkpoints", envvar="CGX_RUNS", show_default=True, help="Where runs live."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON document.")
model = click.option(
    "--model",
    metavar="MODEL",
    shell_complete=complete_model,
    help="A run, a weights file, an .onnx, an engine or 'bundled'.  [default: the newest run, else bundled]",
)
direction = click.option(
    "--direction", type=click.Choice(["ab", "ba"]), help="Which of a run's generators.  [default: ab]"
)
input_range = click.option(
    "--input-range",
    type=parse_range,
    metavar="LO:HI",
    help="Black and white at a third-party .onnx file's input.  [default: inferred]",
)
output_range = click.option(
    "--output-range", type=parse_range, metavar="LO:HI", help="The same at its output.  [default: inferred]"
)
backend = _auto_or("--backend", *BACKENDS)
precision = _auto_or("--precision", *PRECISIONS)
device = click.option(
    "--device",
    default="auto",
    show_default=True,
    shell_complete=offering("auto", "cpu", "cuda", "mps"),
    help="auto, cpu, cuda, cuda:N or mps.",
)
include = click.option("--include", multiple=True, metavar="GLOB", help="Take only pictures that match.")
exclude = click.option("--exclude", multiple=True, metavar="GLOB", help="Leave out pictures that match.")
