"""Separates the faults of an image file from bugs in cgx."""

from collections.abc import Iterator
from contextlib import contextmanager

from cyclegan_export.errors import CgxError, PictureError


def make_damage_error(detail: object) -> PictureError:
    return PictureError(f"the file is truncated or damaged ({str(detail).strip()})")


def make_missing_rows_error(row_count: int) -> PictureError:
    return make_damage_error(f"its pixel data is truncated; the header declares {row_count:,} rows")


@contextmanager
def convert_decoder_errors() -> Iterator[None]:
    """Wrap a call into a decoder library, which can raise any exception on a damaged file.

    Keep the block to that call, or a bug in cgx is reported as a damaged file.
    """
    try:
        yield
    except (CgxError, ImportError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise  # An I/O error says nothing about the content.
        raise make_damage_error(error) from error
