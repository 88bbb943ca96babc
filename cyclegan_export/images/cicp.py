"""ICC profiles for the color spaces that AVIF and HEIC name by their ITU-T H.273 codes."""

import io
import struct
from collections.abc import Iterator
from functools import cache
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from cyclegan_export.images.errors import make_damage_error

_D65_WHITE_POINT = 0.3127, 0.3290
_BT709_PRIMARIES = 0.64, 0.33, 0.30, 0.60, 0.15, 0.06
_WIDE_PRIMARIES_BY_CODE = {
    9: (0.708, 0.292, 0.170, 0.797, 0.131, 0.046),  # BT.2020
    12: (0.680, 0.320, 0.265, 0.690, 0.150, 0.060),  # Display P3
}
_LINEAR, _PQ, _HLG = 8, 16, 18
_REFERENCE_WHITE_NITS = 203
_HLG_PEAK_NITS = 1000
_TONE_MAPPING_KNEE = 0.75
"""The fraction of reference white above which highlights are compressed."""


@cache
def build_icc_profile(primaries_code: int, transfer_code: int) -> bytes | None:
    """None if the color space is close enough to sRGB that viewers show it as such."""
    if primaries_code not in _WIDE_PRIMARIES_BY_CODE and transfer_code not in (_LINEAR, _PQ, _HLG):
        return None
    from imagecodecs import cms_profile

    primaries = _WIDE_PRIMARIES_BY_CODE.get(primaries_code, _BT709_PRIMARIES)
    curve = _linearize(np.linspace(0, 1, 256), transfer_code).astype(np.float32)
    return cms_profile("rgb", whitepoint=_D65_WHITE_POINT, primaries=primaries, transferfunction=curve)


def read_avif_profile(file: BinaryIO) -> bytes | None:
    """From the primary item's `nclx` property, which Pillow does not expose. A gain map has its own."""
    file.seek(0)
    meta_box = next((body for name, body in _iterate_boxes(file) if name == b"meta"), b"")
    boxes = dict(_iterate_boxes(io.BytesIO(meta_box[4:])))
    property_boxes = dict(_iterate_boxes(io.BytesIO(boxes.get(b"iprp", b""))))
    properties = dict(enumerate(_iterate_boxes(io.BytesIO(property_boxes.get(b"ipco", b""))), 1))
    primary_item_id = int.from_bytes(boxes.get(b"pitm", b"")[4:])
    for index in _list_property_indices(property_boxes.get(b"ipma", b""), primary_item_id):
        name, body = properties.get(index, (b"", b""))
        if name == b"colr" and body.startswith(b"nclx"):
            return build_icc_profile(int.from_bytes(body[4:6]), int.from_bytes(body[6:8]))
    return None


def _linearize(signal: NDArray[np.float64], transfer_code: int) -> NDArray[np.float64]:
    """From signal values to the linear light of an SDR display, both in [0, 1]."""
    if transfer_code == _LINEAR:
        return signal
    if transfer_code == _PQ:  # The EOTFs of ITU-R BT.2100.
        power = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (16384 / 2610)
    elif transfer_code == _HLG:
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        nits = _HLG_PEAK_NITS * np.where(signal <= 0.5, signal**2 / 3, highlights) ** 1.2
    else:  # Viewers show the other SDR curves as sRGB.
        return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    light, headroom = nits / _REFERENCE_WHITE_NITS, 1 - _TONE_MAPPING_KNEE
    compressed = 1 - headroom * np.exp((_TONE_MAPPING_KNEE - light) / headroom)
    return np.where(light <= _TONE_MAPPING_KNEE, light, compressed)


def _iterate_boxes(file: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    """The type and body of each ISO base media box, except that `mdat` is skipped."""
    offset, file_size = 0, file.seek(0, io.SEEK_END)
    while offset + 8 <= file_size:
        file.seek(offset)
        size, name = struct.unpack(">I4s", file.read(8))
        if size == 1:  # A 64-bit size follows.
            size = int.from_bytes(file.read(8))
        offset = min(offset + size, file_size) if size else file_size
        if offset < file.tell():
            raise make_damage_error(f"a box has the invalid size {size}")
        if name != b"mdat":
            yield name, file.read(offset - file.tell())


def _list_property_indices(ipma_box: bytes, item_id: int) -> list[int]:
    stream = io.BytesIO(ipma_box[8:])
    id_bytes, index_bytes = 4 if any(ipma_box[:1]) else 2, 1 + int.from_bytes(ipma_box[3:4]) % 2
    index_mask = (1 << 8 * index_bytes - 1) - 1  # The top bit marks an essential property.
    while entry_id := stream.read(id_bytes):
        index_count = int.from_bytes(stream.read(1))
        indices = [int.from_bytes(stream.read(index_bytes)) & index_mask for _ in range(index_count)]
        if int.from_bytes(entry_id) == item_id:
            return indices
    return []
