"""Keeps the pictures in flight within a tenth of the memory cap. The rest is the network's."""

from collections.abc import Callable

from cyclegan_export.budget import Budget
from cyclegan_export.errors import PictureError
from cyclegan_export.pieces.resident import resident_bytes, size_text
from cyclegan_export.translate.pipeline import LEAST_COST, PIXELS_A_CORE

WAITING_BYTES_A_PIXEL = 6
"""A picture and its translation."""
CODEC_BYTES_A_CORE = 1 << 28
LARGEST_FILE_READ_AT_ONCE = 1 << 24


class Footprint:
    """`release` makes the network give back what it keeps while idle."""

    def __init__(self, cap: int, cores: int, release: Callable[[], None]) -> None:
        self._cap, self._release = cap, release
        self._share = cap // 25
        """For the codecs, and again for what waits. Half as much is for files that are read at once."""
        self.pixels_in_flight = max(1, min(cores * PIXELS_A_CORE, self._share // WAITING_BYTES_A_PIXEL))
        self._least_cost = max(1, LEAST_COST * self.pixels_in_flight // (cores * PIXELS_A_CORE))
        self.largest_file_read_at_once = min(LARGEST_FILE_READ_AT_ONCE, self._share // 2 // cores)
        # Apart from the pipeline's budget, so that a huge photo can be decoded while reduced ones are run.
        self.codecs = Budget(min(cores * CODEC_BYTES_A_CORE, self._share))

    def cost(self, pixels: int, codec_bytes: int) -> int:
        """What a picture takes of `pixels_in_flight`. One that is too large for a share goes alone."""
        return max(self._least_cost, pixels, self.pixels_in_flight if codec_bytes > self._share else 0)

    def fits_in_share(self, codec_bytes: int) -> bool:
        return codec_bytes <= self._share

    def require_room(self, codec_bytes: int) -> None:
        """A codec cannot work in pieces, so a picture that goes alone is refused if it would pass the cap."""
        if self.fits_in_share(codec_bytes) or resident_bytes() + codec_bytes <= self._cap:
            return
        self._release()
        if (needed := resident_bytes() + codec_bytes) > self._cap:
            raise PictureError(
                f"reading and writing it need more memory than there is for them; "
                f"that takes a --max-memory of {size_text(needed)} or more"
            )
