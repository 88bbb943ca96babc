"""What this process may use of the machine."""

import os
import shlex
import sys

from cyclegan_export.errors import UsageError

_memory_share = 1.0


def cores() -> int:
    """The number of cores that this process may keep busy, by its affinity and its container's CPU limit."""
    from loky import cpu_count  # Not needed for --help.

    return int(cpu_count())


def limit_cores(count: int) -> None:
    """For a process of our own that shares the machine with others like it."""
    global _memory_share
    os.environ.pop("LOKY_MAX_CPU_COUNT", None)
    _memory_share = min(count / cores(), 1)
    os.environ["LOKY_MAX_CPU_COUNT"] = str(count)


def memory_share() -> float:
    """The part of the free memory that goes with this process's cores."""
    return _memory_share


def format_pip_command(*arguments: str) -> str:
    """A shell command that runs pip in the running interpreter's environment."""
    words = [sys.executable, "-m", "pip", *arguments]
    if sys.platform != "win32":
        return shlex.join(words)
    # cmd.exe treats < and > in an unquoted requirement as redirections.
    return " ".join(f'"{word}"' if {"<", ">", " "} & set(word) else word for word in words)


def format_install_command(*requirements: str) -> str:
    """Names the real packages: on PyPI, `cyclegan-export` is not this project."""
    return format_pip_command("install", *requirements)


def require_one_device(name: str) -> None:
    if name == "cuda:all" or "," in name:
        raise UsageError(
            f"Only the translation of a folder can use several devices, as in {name!r}. Name one, such as "
            "cuda:0. To train on several GPUs, start cgx with torchrun."
        )
