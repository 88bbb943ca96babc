from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

from cyclegan_export.errors import UsageError
from cyclegan_export.translate.options import Options


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("size", 0),
        ("size", "big"),
        ("size", True),
        ("value_range", (9, 1)),
        ("value_range", "0:4095"),
        ("value_range", "09"),
        ("value_range", 4095),
        ("value_range", (0, 1, 2)),
        ("value_range", ("0", "9")),
        ("value_range", (0, float("nan"))),
        ("value_range", (0, 10**400)),
        ("overwrite", "no"),
        ("device", 0),
        ("include", [Path("a.jpg")]),
        ("exclude", iter(["masks"])),
        ("cluster", True),
        ("file_format", "gif"),
        ("include", "*.jpg"),
        ("exclude", "masks"),
        ("max_pixels", 0),
        ("max_memory", "2GB"),
    ],
)
def test_a_wrong_value_is_named(name, value):
    with pytest.raises(UsageError, match=f"{name} cannot be"):
        Options(**{name: value})


@pytest.mark.parametrize("name", [field.name for field in fields(Options)])
@pytest.mark.parametrize("value", [object(), np.zeros((2, 2)), b"12", 1.5])
def test_every_field_rejects_a_wrong_type(name, value):
    with pytest.raises(UsageError, match=f"{name} cannot be"):
        Options(**{name: value})


@pytest.mark.parametrize("value_range", [[0, 4095], (np.uint16(0), np.float32(4095))])
def test_value_range_accepts_lists_and_numpy_scalars(value_range):
    assert tuple(Options(value_range=value_range).value_range) == (0, 4095)


@pytest.mark.parametrize(
    ("name", "expected"), [("include", ()), ("exclude", ()), ("overwrite", False), ("restore_size", False)]
)
def test_none_selects_the_default(name, expected):
    assert getattr(Options(**{name: None}), name) == expected
