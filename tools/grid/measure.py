"""From a cell to its row: the race, the check of its pictures, and the floor."""

from functools import cache
from importlib.metadata import packages_distributions, version

import numpy as np

from cyclegan_export.machine import cores
from cyclegan_export.prepare.hardware import device_name
from grid.cell import Cell
from grid.check import LEAST_SCALING_PSNR, check
from grid.floor import floor_seconds
from grid.race import race
from grid.rows import Result, Row


def measure(cell: Cell, ours: list[str], peers: list[str], rounds: int) -> Row:
    """The first of `peers` is the reference."""
    subject, job = cell.subject, cell.job
    seconds = race(cell, ours + peers, rounds)
    parities, scaling_psnr = ({}, None) if cell.alone else check(cell, ours + peers, peers[0])
    results = [
        Result(
            name,
            times,
            float(np.median(times)),
            {our: float(np.median(np.divide(times, seconds[our]))) for our in ours if name in peers},
            parities[name].worst_difference if parities else None,
            parities[name].psnr if parities else None,
        )
        for name, times in seconds.items()
    ]
    has_floor = cell.precision == "fp32" and not cell.cold
    return Row(
        job=f"{subject.title}, {job.title}",
        model=subject.title,
        kind=job.name,
        pictures=job.title,
        count=len(job.sizes),
        precision=cell.precision,
        cold=cell.cold,
        machine=machine(),
        results=results,
        reference=peers[0] if parities else None,
        scaling_psnr=scaling_psnr,
        floor_seconds=floor_seconds(subject.spec, job.network_sizes(subject.spec)) if has_floor else None,
        passed=all(parity.passed for name, parity in parities.items() if name in ours)
        and (scaling_psnr is None or scaling_psnr >= LEAST_SCALING_PSNR),
    )


@cache
def machine() -> str:
    owners = packages_distributions()
    names = [name for module in ("torch", "onnxruntime", "openvino") for name in owners.get(module, [])]
    runtimes = ", ".join(f"{name} {version(name)}" for name in dict.fromkeys(names))
    return f"{device_name('cpu')}, {cores()} cores; {runtimes}"
