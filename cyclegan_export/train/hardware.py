"""Fitting a run to its machine."""

import ctypes
import platform
from dataclasses import replace

import torch

from cyclegan_export.backends.devices import can_compile
from cyclegan_export.train.recipe import Recipe

# Compiling takes a minute or two, which a run of this many pixels wins back.
PIXELS_THAT_REPAY_COMPILING = {"cpu": 3e7, "cuda": 5e8}
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # From malloc.h.


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, so each step on a CPU would fault them in again.

    This lasts as long as the process, so it is for programs to call and not for the library.
    """
    if platform.libc_ver()[0] == "glibc" and not torch.cuda.is_available():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)
        mallopt(M_ARENA_MAX, 1)  # A thread's own arena would hand memory back all the same.


def fitted(recipe: Recipe, device: torch.device) -> Recipe:
    """`recipe` with `compile` and `precision` decided."""
    if recipe.compile == "auto":
        pixels = recipe.steps * recipe.batch_size * recipe.crop_size**2
        repays = can_compile(device) and pixels >= PIXELS_THAT_REPAY_COMPILING[device.type]
        recipe = replace(recipe, compile="on" if repays else "off")
    if recipe.precision != "auto":
        return recipe
    if device.type == "cuda":
        # Tensor cores came with capability 7, and bf16 with 8; older cards only emulate it.
        major, _ = torch.cuda.get_device_capability(device)
        return replace(recipe, precision="bf16" if major >= 8 else "fp16" if major == 7 else "fp32")
    # Uncompiled, the norms' bf16 kernels lose what the convolutions gain.
    native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return replace(recipe, precision="bf16" if native and recipe.compile == "on" else "fp32")
