"""List, read, fit and write pictures, without torch."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Pixels = NDArray[np.uint8]
    """One picture as [H, W, C], or a batch as [N, H, W, C]."""
else:
    Pixels = Any  # So that --help and shell completion need not wait for NumPy.
