"""Keep torch's idle OpenMP threads from starving other processes. Importing this module loads no torch."""

import os
import sys
from importlib import import_module

# libgomp's default of 300,000 spins for milliseconds at each barrier. On a shared core that is the time slice
# that the awaited thread needs. With 0, a run alone would wake its threads for every operator.
SPIN_COUNT = 3000


def import_torch_with_short_spin() -> None:
    """Import torch with GOMP_SPINCOUNT set, unless the user chose a wait policy or torch is already loaded.

    libgomp reads the variable only while it loads. The thread count, and so the arithmetic, is unchanged.
    """
    if "torch" in sys.modules or os.environ.keys() & {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"}:
        return
    os.environ["GOMP_SPINCOUNT"] = str(SPIN_COUNT)
    try:
        import_module("torch")
    finally:
        del os.environ["GOMP_SPINCOUNT"]
