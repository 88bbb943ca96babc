"""Reads Portable FloatMaps. Pillow supports only the grayscale variant."""

import math
import os
import re
from typing import BinaryIO

import numpy as np

from cyclegan_export.images.depth import Deep
from cyclegan_export.images.errors import make_damage_error, make_missing_rows_error
from cyclegan_export.images.frames import Frame, Stored
from cyclegan_export.images.scale import Scale

_MAX_HEADER_BYTES = 4096
_SEPARATOR = rb"(?:\s|#[^\r\n]*+)++"
_HEADER = re.compile(_SEPARATOR.join([rb"P([fF])", rb"([1-9]\d*)", rb"([1-9]\d*)", rb"([-+\d.eE]+)\s"]))


def list_pfm_frames(file: BinaryIO) -> list[Frame]:
    header = _HEADER.match(file.read(_MAX_HEADER_BYTES))
    if header is None:
        raise make_damage_error("its PFM header is invalid")
    mode = "RGB" if header[1] == b"F" else "L"
    shape = int(header[3]), int(header[2]), len(mode)
    dtype = "<f4" if header[4].startswith(b"-") else ">f4"  # The sign of the scale factor.
    data_bytes = 4 * math.prod(shape)
    if file.seek(0, os.SEEK_END) < header.end() + data_bytes:
        raise make_missing_rows_error(shape[0])

    def decode(_: Scale | None) -> Stored:
        file.seek(header.end())
        bottom_up_rows = np.frombuffer(file.read(data_bytes), dtype).reshape(shape)
        return Stored(Deep(bottom_up_rows[::-1], mode, (0, 1)))

    return [Frame(shape[0], shape[1], decode, data_bytes + 20 * shape[0] * shape[1], may_have_alpha=False)]
