"""The `cgx` command."""

import atexit
import gc
import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

import click

from cyclegan_export import __version__
from cyclegan_export.cli.console import printable, say
from cyclegan_export.errors import CgxError, CheckError

COMMANDS = ["train", "export", "translate", "compare", "bench", "eval", "info"]
OBJECTS_BETWEEN_COLLECTIONS = 20_000


class Commands(click.Group):
    """Loads only the command that is asked for, and turns errors into messages and exit statuses."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"cyclegan_export.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:  # click prints an unexpected argument unescaped.
            raise click.UsageError(printable(error.format_message()), error.ctx) from error
        except (CgxError, OSError) as error:
            say(f"Error: {error}", style="red")
            ctx.exit(1 if isinstance(error, CheckError) else 2)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def cgx() -> None:
    """Train a CycleGAN, export it, and translate folders of pictures.

    \b
    Example:
      cgx train ./data
      cgx translate ./selfies ./anime
    """
    # Frequent collections during the imports would slow a short job.
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)


def main() -> None:
    """The entry point. It skips the interpreter's teardown, which takes 2 s once torch has compiled."""
    status = 1

    @atexit.register  # Handlers run in reverse order, so those of the libraries that load later still do.
    def exit_without_teardown() -> None:
        for stream in sys.stdout, sys.stderr:
            with suppress(AttributeError, OSError, ValueError):  # The stream is closed or a broken pipe.
                stream.flush()
        os._exit(status)

    try:
        cgx(prog_name="cgx")
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
        raise
