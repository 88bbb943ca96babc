"""What is installed, found without importing any of it."""

import hashlib
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import cyclegan_export

RUNTIMES = ("torch", "onnxruntime", "onnxruntime-gpu", "openvino", "tensorrt", "tensorrt-rtx")
EXPORTERS = ("onnx", "onnx-ir", "onnxscript")
# The folders whose code decides what goes into the cache.
MAKERS = ("backends", "export", "models", "pieces", "prepare")


@cache
def versions() -> dict[str, str]:
    """The version of each runtime and exporter that is installed."""
    from importlib import metadata

    found = {}
    for name in (*RUNTIMES, *EXPORTERS):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


@cache
def software_digest() -> str:
    """A hash of their versions and of our own code, which an editable install changes under one version."""
    total = hashlib.sha256(repr((cyclegan_export.__version__, _installed())).encode())
    package = Path(cyclegan_export.__file__).parent
    for folder in MAKERS:
        for source in sorted((package / folder).rglob("[!.]*.py")):
            total.update(source.read_bytes())
    return total.hexdigest()


def _installed() -> list[str]:
    """Their records' names, such as onnx-1.20.0.dist-info: `versions` is too slow for every start."""
    starts = tuple(f"{name.replace('-', '_')}-" for name in (*RUNTIMES, *EXPORTERS))
    found = []
    for folder in sys.path:  # In its order, which decides between two installs of one package.
        with suppress(OSError):
            found += sorted(name for name in os.listdir(folder) if name.startswith(starts))  # noqa: PTH208
    return [name for name in dict.fromkeys(found) if name.endswith("-info")]
