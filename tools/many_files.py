"""Shows how the time and the peak memory of `cgx translate` grow with the number of files.

A tiny network and tiny pictures leave little but the cost of each file. It needs Linux or macOS.
The exit status is 1 if time grows by over 1.1 times the files' ratio, or memory by over 1.3 times.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import click

FILES_A_FOLDER = 1000
# In a process of its own, since a child's peak memory starts at that of its parent.
MAKE_INPUTS = """
import sys, numpy, torch
from pathlib import Path
from cyclegan_export.images.write import write_picture
from cyclegan_export.models.card import Card
from cyclegan_export.models.spec import ResnetSpec
from cyclegan_export.models.weights import build_generator, save_weights

torch.manual_seed(0)
spec = ResnetSpec(width=4, blocks=1)
save_weights(Path(sys.argv[1], "ab.safetensors"), build_generator(spec).state_dict(), Card(spec))
noise = numpy.random.default_rng(0).integers(0, 256, (16, 16, 3), numpy.uint8)
write_picture(Path(sys.argv[1], "picture.jpg"), noise)
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak_mb: float


@click.command(help=__doc__)
@click.option("--few", default=10_000, show_default=True, help="Files in the smaller job.")
@click.option("--many", default=100_000, show_default=True, help="Files in the larger job.")
@click.option("--json", "as_json", is_flag=True, help="Print the runs as JSON.")
def main(few: int, many: int, as_json: bool) -> None:
    runs = {}
    with tempfile.TemporaryDirectory(prefix="cgx-many-") as scratch:
        root = Path(scratch)
        subprocess.run([sys.executable, "-c", MAKE_INPUTS, root], check=True)
        for count in few, many:
            fill(root / f"in-{count}", count, (root / "picture.jpg").read_bytes())
        translate(root, few, "warm-up", "translated")  # Exports, tunes and checks the model.
        for count in few, many:
            runs[f"{count} files"] = translate(root, count, "out", "translated")
            runs[f"{count} files, rerun"] = translate(root, count, "out", "skipped")
    small, large = runs[f"{few} files"], runs[f"{many} files"]
    growth = {name: value / asdict(small)[name] for name, value in asdict(large).items()}
    if as_json:
        click.echo(json.dumps({**{name: asdict(run) for name, run in runs.items()}, "growth": growth}))
    else:
        click.echo(f"{'':24}{'Seconds':>10}{'CPU s':>10}{'Peak MB':>10}")
        for name, run in (runs | {"Growth, times": Run(**growth)}).items():
            click.echo(f"{name:24}{run.seconds:10.2f}{run.cpu_seconds:10.2f}{run.peak_mb:10.2f}")
    sys.exit(growth["seconds"] > 1.1 * many / few or growth["peak_mb"] > 1.3)


def fill(source: Path, count: int, picture: bytes) -> None:
    for index in range(count):
        folder = source / f"{index // FILES_A_FOLDER:04}"
        if index % FILES_A_FOLDER == 0:
            folder.mkdir(parents=True)
        (folder / f"{index:07}.jpg").write_bytes(picture)


def translate(root: Path, count: int, name: str, expected: str) -> Run:
    """One whole process, in which every picture must have the status `expected`."""
    command = [
        sys.executable,
        "-m",
        "cyclegan_export",
        "translate",
        root / f"in-{count}",
        root / f"{name}-{count}",
    ]
    command += ["--model", root / "ab.safetensors", "--backend", "ort", "--device", "cpu"]
    command += ["--manifest", root / "manifest.jsonl", "--json"]
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - began
    if status or json.loads(printed)[expected] != count:
        raise click.ClickException(f"Not all of {count} pictures were {expected}.")
    peak_mb = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return Run(seconds, usage.ru_utime + usage.ru_stime, peak_mb)


if __name__ == "__main__":
    main()
