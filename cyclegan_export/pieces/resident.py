"""The memory that this process holds, and what a picture in pieces may add to it."""

import ctypes
import math
import platform
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Room:
    """What one picture may take."""

    lanes: int
    window_bytes: int
    """For the largest map of one window."""
    map_bytes: int
    """For the maps between stages. The rest go to disk."""


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def return_freed_memory() -> None:
    """glibc keeps what each thread has freed, and that would count against the cap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def size_text(size: float) -> str:
    """Rounded up, so that it will do as a cap."""
    return f"{math.ceil(size / 1e8) / 10:.10g} GB" if size > 1e9 else f"{math.ceil(size / 1e7) * 10} MB"
