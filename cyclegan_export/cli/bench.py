"""`cgx bench`"""

from typing import Any

import click

from cyclegan_export.cli.measuring import measure_and_show, shared_options


@click.command("bench")
@shared_options
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600, min_open=True),
    metavar="S",
    default=3,
    show_default=True,
    help="How long to time each row, apart from start-ups and warm-ups.",
)
def command(seconds: float, **flags: Any) -> None:
    """Find the fastest flags for a model on this machine.

    Gives each backend's start-up time, latency, pictures a second, peak memory and parity on the
    pictures in SRC, or the bundled samples, and says where a folder job's time goes.

    \b
    Example:
      cgx bench ./selfies --model selfie2anime --report bench.html
    """
    measure_and_show("Benchmark", bench_seconds=seconds, **flags)
