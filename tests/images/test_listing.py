import os
import sys

import pytest

from cyclegan_export.errors import UsageError
from cyclegan_export.images.listing import list_pictures

NAMES = ["B.JPG", "a.png", "a_mask.png", "imgs/c.tif", "imgs/masks/d.png", "masks/e.png"]


@pytest.mark.parametrize(
    ("include", "exclude", "expected"),
    [
        ([], [], NAMES),
        (["*.jpg", "*.tif"], [], ["B.JPG", "imgs/c.tif"]),
        ([], ["*_mask.*", "masks"], ["B.JPG", "a.png", "imgs/c.tif"]),
        ([], ["masks/*"], NAMES[:4]),
        ([], ["*/masks/*"], [*NAMES[:4], "masks/e.png"]),
        (["/masks"], [], ["masks/e.png"]),
        (["imgs/**"], ["**/d.*"], ["imgs/c.tif"]),
        (["i*.tif"], [], []),
    ],
)
def test_globs(tmp_path, include, exclude, expected):
    for name in NAMES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    found = list_pictures(tmp_path, include=include, exclude=exclude)
    assert list(found) == [tmp_path / name for name in expected]


def count_function_calls(function):
    events = []
    sys.setprofile(lambda _, event, __: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return events.count("call")


def test_listing_cost_is_linear_in_depth(tmp_path):
    def count_listing_calls(depth):
        root = tmp_path / str(depth)
        root.joinpath(*"d" * depth).mkdir(parents=True)
        return count_function_calls(lambda: list(list_pictures(root)))

    assert count_listing_calls(80) < 5 * count_listing_calls(20)


@pytest.mark.skipif(sys.platform != "linux", reason="needs paths of more than 1,024 bytes")
def test_depth_above_the_limit_is_rejected(tmp_path):
    (deepest := tmp_path.joinpath(*"d" * 500)).mkdir(parents=True)
    (deepest / "a.png").touch()
    assert list(list_pictures(tmp_path)) == [deepest / "a.png"]
    (deepest / "d").mkdir()
    with pytest.raises(UsageError, match="more than 500 levels"):
        list(list_pictures(tmp_path))


def test_listing_is_lazy(tmp_path):
    (tmp_path / "later").mkdir()
    (tmp_path / "a.png").touch()
    found = list_pictures(tmp_path)
    assert next(found) == tmp_path / "a.png"
    (tmp_path / "later/b.png").touch()
    assert list(found) == [tmp_path / "later/b.png"]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_a_picture(tmp_path):
    os.mkfifo(tmp_path / "a.png")
    assert list(list_pictures(tmp_path)) == []
