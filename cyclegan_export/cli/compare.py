"""`cgx compare`"""

from typing import Any

import click

from cyclegan_export.cli.measuring import measure_and_show, shared_options


@click.command("compare")
@shared_options
def command(**flags: Any) -> None:
    """Check each backend's pictures and time them.

    Runs the pictures in SRC, or the bundled samples, through every backend that works here, beside
    PyTorch in fp32. bf16 has to be named. The exit status is 1 if a backend fails.

    \b
    Example:
      cgx compare ./selfies --model selfie2anime --report compare.html
    """
    measure_and_show("Backends compared", **flags)
