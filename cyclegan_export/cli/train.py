"""`cgx train`"""

import os
import signal
import threading
from contextlib import closing
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

import click

import cyclegan_export
from cyclegan_export.cli import options
from cyclegan_export.cli.console import print_json, progress_bar, say
from cyclegan_export.errors import CheckError
from cyclegan_export.train.openmp import import_torch_with_short_spin
from cyclegan_export.train.recipe import PRESETS, Recipe

if TYPE_CHECKING:
    from cyclegan_export.train.loop import Outcome
    from cyclegan_export.train.request import Request


@click.command()
@click.argument("data", type=options.PATH, required=False)
@click.option("--a", type=options.PATH, metavar="DIR", help="The pictures of domain A, in place of DATA.")
@click.option("--b", type=options.PATH, metavar="DIR", help="The pictures of domain B, in place of DATA.")
@click.option(
    "--preset",
    shell_complete=options.offering(*PRESETS),
    help=f"{', '.join(PRESETS)}.  [default: paper on a GPU, else compact]",
)
@click.option("--config", type=options.PATH, metavar="FILE", help="Settings in TOML, such as a recipe.toml.")
@click.option(
    "--set",
    "changes",
    multiple=True,
    metavar="KEY=VALUE",
    shell_complete=options.offering(*(f"{field.name}=" for field in fields(Recipe))),
    help="Change one setting.",
)
@click.option("--name", help="The run's name.  [default: DATA's folder name]")
@click.option(
    "--from",
    "start_from",
    metavar="MODEL",
    shell_complete=options.complete_model,
    help="Fine-tune this model's generators.",
)
@click.option("--steps", type=click.IntRange(1), help="The run's length; its schedule is scaled to fit.")
@click.option("--minutes", type=click.FloatRange(0, min_open=True), help="Pause after this long.")
@click.option("--seed", type=int, help="The seed of all that is random.  [default: 0]")
@click.option("--precision", type=click.Choice(["auto", "fp32", "fp16", "bf16"]), help="[default: auto]")
@options.include
@options.exclude
@options.device
@click.option("--dry-run", is_flag=True, help="Check the pictures, print the recipe and stop.")
@options.runs
@options.as_json
def command(changes: tuple[str, ...], dry_run: bool, as_json: bool, **given: Any) -> None:
    """Train a CycleGAN on DATA/trainA and DATA/trainB.

    DATA is ./data by default. The same command again resumes the run exactly where it stopped.

    \b
    Example:
      cgx train ./horse2zebra --preset paper --minutes 60
    """
    from cyclegan_export.train.request import Request, parse_setting

    flags = {
        key: given.pop(key) for key in ("start_from", "steps", "seed", "precision", "include", "exclude")
    }
    settings = dict(map(parse_setting, changes)) | {k: v for k, v in flags.items() if v not in (None, ())}
    request = Request.of(**given, settings=settings)  # An argument error is reported before torch loads.
    if dry_run:
        _rehearse(request, as_json)
        return
    import_torch_with_short_spin()

    from cyclegan_export.train.hardware import keep_freed_memory

    keep_freed_memory()
    with progress_bar("steps") as progress, closing(_Signals()) as signals:
        try:
            outcome = cyclegan_export.train_model(
                **given, settings=settings, stop=signals.stop, under_way=signals.catch, progress=progress
            )
        except OSError as error:
            if not signals.former_handlers:
                raise
            raise CheckError(f"{error}. The same command resumes the run from its last save.") from error
    if os.environ.get("RANK", "0") == "0":  # Under torchrun, one process speaks for all.
        _tell(outcome, as_json)
    if signals.received:
        raise SystemExit(128 + signals.received[0])


def _rehearse(request: "Request", as_json: bool) -> None:
    from cyclegan_export.train.loop import rehearse

    with progress_bar("steps") as progress:
        plan = rehearse(request, progress)
    # The recipe's field names are the public --set keys.
    print_json(asdict(plan.recipe)) if as_json else click.echo(plan.to_toml(), nl=False)


def _tell(outcome: "Outcome", as_json: bool) -> None:
    if as_json:
        print_json(
            {
                "run": outcome.run,
                "step": outcome.step,
                "steps": outcome.steps,
                "seconds": outcome.seconds,
                "finished": outcome.finished,
            }
        )
    if outcome.finished:
        say(f"Finished at step {outcome.step:,}. More --steps would make the run longer.")
    else:
        say(f"Paused at step {outcome.step:,} of {outcome.steps:,}. The same command resumes it.")
    say(f"The report is {outcome.run / 'report.html'}")


class _Signals:
    """Once caught, Ctrl-C and SIGTERM ask for a save and a stop. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.stop = threading.Event()
        self.received: list[int] = []
        self.former_handlers: dict[int, Any] = {}

    def catch(self) -> None:
        for number in signal.SIGINT, signal.SIGTERM:
            self.former_handlers[number] = signal.signal(number, self._handle)

    def close(self) -> None:
        for number, handler in self.former_handlers.items():
            signal.signal(number, handler)

    def _handle(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt
        self.received.append(number)
        self.stop.set()
