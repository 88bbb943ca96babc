"""The processors of this machine, found without importing torch."""

import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from cyclegan_export.backends.cuda import driver


def gpu_names() -> tuple[str, ...]:
    """The name of each NVIDIA GPU that this process may use, in the order of cuda:N."""
    return tuple(gpu.name for gpu in driver.list_gpus())


def cpu_name() -> str:
    return _cpu_fact("model name") or platform.processor() or platform.machine()


def cpu_features() -> list[str]:
    """Virtual machines give one name to CPUs that differ in these."""
    return sorted(_cpu_fact("flags").split())


@cache
def _cpu_fact(key: str) -> str:
    """What Linux says of the first core. Elsewhere, nothing."""
    with suppress(OSError):
        with Path("/proc/cpuinfo").open() as file:
            first_core = file.read(4096)
        if found := re.search(rf"^{key}\s*: (.+)$", first_core, re.MULTILINE):
            return found[1]
    return ""


def device_name(device: str) -> str:
    """The hardware behind `cpu`, `mps` or `cuda:N`."""
    kind, _, index = device.partition(":")
    if kind == "cuda":
        return gpu_names()[int(index or 0)]
    return cpu_name() if kind == "cpu" else f"{cpu_name()} ({kind})"
