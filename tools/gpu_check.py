"""Checks and times cgx on this machine's GPU, and writes one report."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from threading import BrokenBarrierError

import click
import torch
from gpu_network_benchmark import NetworkRace
from grid.cell import SCRIPTS
from grid.models import DEFAULT, random_weights
from pipeline_benchmark import write_crops
from train_benchmark import Race

from cyclegan_export.backends.devices import resolve_device
from cyclegan_export.errors import CgxError
from cyclegan_export.machine import cores
from cyclegan_export.report import Page

ROOT = Path(__file__).parent.parent
PARTS = ("tests", "parity", "network", "training", "folder")
CGX = [sys.executable, "-m", "cyclegan_export"]
BATCH_SIZES = (8, 32, 64)
PRESETS = ("paper", "selfie2anime", "compact")
BYTES_A_RACE = 12 << 30
FOLDER_PICTURES = 10_000
MOST_WAIT_SECONDS = 900


@click.command(help=__doc__)
@click.option("--report", type=click.Path(path_type=Path), default="gpu_report.html", show_default=True)
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS)
@click.option("--eager-pictures", type=click.IntRange(2, FOLDER_PICTURES), default=1000, show_default=True)
@click.option("--rounds", "round_count", type=click.IntRange(1), default=3, help="For the folder part.")
def main(report, parts, eager_pictures, round_count):
    try:
        device = resolve_device("cuda")
    except CgxError as error:
        raise click.UsageError(str(error)) from error
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor() as threads:
        work = Path(temporary)
        os.environ["CGX_CACHE"] = str(work / "cache")
        weights = random_weights(DEFAULT, work)
        checks = {"tests": run_tests, "parity": partial(check_parity, weights)}
        running = {part: threads.submit(check) for part, check in checks.items() if part in parts}
        races = [("network", partial(NetworkRace, weights, size), ()) for size in BATCH_SIZES]
        races += [("training", partial(Race, preset, device), (3, 25)) for preset in PRESETS]
        results = run_races([race for race in races if race[0] in parts], running.values())
        results = {part: check.result() for part, check in running.items()} | results
        if "folder" in parts:
            results["folder"] = [
                row_of(threads.submit(time_directory_job, weights, work, eager_pictures, round_count))
            ]

    failed = [part for part, rows in results.items() if not all(row.get("passed", True) for row in rows)]
    verdict = f"Failed: {', '.join(failed)}." if failed else "Passed."
    verdict += f" torch {torch.__version__}, {cores()} cores, {time.monotonic() - started:.0f} s."
    write_report(report, f"cgx on {torch.cuda.get_device_name(device)}", verdict, results)
    sys.exit(bool(failed))


def run_tests():
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", *files]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        click.echo(done.stdout + done.stderr, err=True)
    return [{"passed": not done.returncode, "summary": done.stdout.strip().rpartition("\n")[2]}]


def check_parity(weights):
    """`cgx compare` on every GPU backend that is installed."""
    rows = []
    for name, model in (("ResNet 9 x 64, random", weights), ("bundled", "bundled")):
        command = [*CGX, "compare", "--model", model, "--device", "cuda", "--json"]
        done = subprocess.run(command, capture_output=True, text=True)
        if not done.stdout:
            rows.append({"model": name, "passed": False, "error": done.stderr})
            continue
        shown = ("backend", "precision", "passed", "worst_difference", "psnr", "error")
        rows += [
            {"model": name} | {key: row[key] for key in shown} for row in json.loads(done.stdout)["rows"]
        ]
    return rows


def run_races(races, other_work):
    """Compile as many side by side as the GPU has room for, then time each with nothing else running."""
    results, context = {}, multiprocessing.get_context("spawn")
    together = max(1, min(torch.cuda.mem_get_info()[1] // BYTES_A_RACE, cores() // 2))
    for first in range(0, len(races), together):
        group = races[first : first + together]
        with context.Manager() as manager, ProcessPoolExecutor(len(group), context) as processes:
            quiet, turn = manager.Barrier(len(group) + 1, timeout=MOST_WAIT_SECONDS), manager.Lock()
            futures = [processes.submit(run_race, make, length, quiet, turn) for _, make, length in group]
            for work in other_work:
                work.exception()
            with suppress(BrokenBarrierError):  # A process died, and its row will say so.
                quiet.wait()
            for (part, _, _), future in zip(group, futures, strict=True):
                results.setdefault(part, []).append(row_of(future))
    return results


def row_of(future):
    error = future.exception()
    return {"passed": False, "error": repr(error)} if error else future.result()


def run_race(make, length, quiet, turn):
    try:
        race = make()
    finally:
        quiet.wait()
    with turn:
        return race.run(*length)


def time_directory_job(weights, work, eager_pictures, round_count):
    """Whole processes, from JPEG to PNG. Eager does a part of the folder, and its time is scaled up."""
    write_crops(work / f"in{FOLDER_PICTURES}", FOLDER_PICTURES)
    paths = sorted((work / f"in{FOLDER_PICTURES}").iterdir())
    for count in {1, eager_pictures} - {FOLDER_PICTURES}:
        (work / f"in{count}").mkdir()
        for path in paths[:count]:
            (work / f"in{count}" / path.name).hardlink_to(path)

    def seconds(command, count):
        started = time.perf_counter()
        subprocess.run([*command, work / f"in{count}", tempfile.mkdtemp(dir=work)], check=True)
        return time.perf_counter() - started

    ours = [*CGX, "translate", "--model", weights, "--backend", "torch", "--device", "cuda"]
    eager = [sys.executable, SCRIPTS / "eager.py", "--device", "cuda", weights]
    tuned = [sys.executable, SCRIPTS / "tuned_gpu.py", weights]
    seconds(ours, eager_pictures)  # Fills the cache.
    rounds = [[seconds(command, FOLDER_PICTURES) for command in (ours, tuned)] for _ in range(round_count)]
    ours_all, tuned_all = map(median, zip(*rounds, strict=True))
    eager_one, eager_part = seconds(eager, 1), seconds(eager, eager_pictures)
    eager_all = eager_one + (eager_part - eager_one) * (FOLDER_PICTURES - 1) / (eager_pictures - 1)
    return {
        "cgx_seconds": ours_all,
        "eager_seconds_for_1": eager_one,
        f"eager_seconds_for_{eager_pictures}": eager_part,
        "eager_seconds_scaled": eager_all,
        "ratio_to_eager": eager_all / ours_all,
        "tuned_seconds": tuned_all,
        "ratio_to_tuned": median(tuned_seconds / cgx_seconds for cgx_seconds, tuned_seconds in rounds),
    }


def write_report(path, title, verdict, results):
    page = Page(title)
    page.text(verdict)
    for part, rows in results.items():
        columns = list(dict.fromkeys(key for row in rows for key in row))
        cells = [
            [f"{v:.4g}" if isinstance(v := row.get(key, ""), float) else v for key in columns] for row in rows
        ]
        page.heading(part.capitalize())
        page.table([key.replace("_", " ") for key in columns], cells)
        click.echo("\n".join(["", part, *("  ".join(map(str, line)) for line in [columns, *cells])]))
    page.save(path)
    click.echo(f"\n{title}. {verdict} The report is in {path}")


if __name__ == "__main__":
    main()
