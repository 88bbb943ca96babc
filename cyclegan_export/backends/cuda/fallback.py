"""Continues on the stock module when the Triton kernels or a CUDA graph fail on this machine."""

import threading
from collections.abc import Callable

from cyclegan_export.backends import Backend
from cyclegan_export.images import Pixels
from cyclegan_export.progress import Progress


class OptimizationError(Exception):
    """A Triton kernel could not be built, or a CUDA graph could not be captured."""


class FallbackBackend:
    """Uses `open_backend(True)`, the optimized one, until its first OptimizationError; then `(False)`.

    `open_backend` includes the parity check, so neither variant runs on the other's result.
    """

    def __init__(self, open_backend: Callable[[bool], Backend], progress: Progress) -> None:
        self._open_backend, self._progress = open_backend, progress
        self._lock = threading.Lock()
        self._is_optimized = True
        try:
            self._backend = open_backend(True)
        except OptimizationError as error:
            self._switch_to_stock_module(error)

    def __call__(self, pixels: Pixels) -> Pixels:
        try:
            return self._backend(pixels)
        except OptimizationError as error:
            self._switch_to_stock_module(error)
        return self._backend(pixels)

    def _switch_to_stock_module(self, error: OptimizationError) -> None:
        with self._lock:  # Batches that are in flight together fail together.
            if self._is_optimized:
                self._backend, self._is_optimized = self._open_backend(False), False
                self._progress.warn(
                    f"The Triton kernels or CUDA graphs failed ({error}). Using the slower stock module."
                )
