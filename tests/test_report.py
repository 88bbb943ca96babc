import base64
import os
from html.parser import HTMLParser
from pathlib import Path

import pytest

from cyclegan_export.errors import UsageError
from cyclegan_export.report import Page, check_report_path, figure

MARKUP = "<b>\"Tom\" & 'Jerry'</b>"


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


def test_every_string_stays_text(tmp_path):
    page = Page(MARKUP)
    page.heading(MARKUP)
    page.text(MARKUP, "warning")
    page.table([MARKUP], [[MARKUP]])
    page.picture(b"", MARKUP)
    page.save(tmp_path / "page.html")
    parsed = Parsed(tmp_path / "page.html")
    assert "b" not in dict(parsed.tags)
    assert parsed.texts.count(MARKUP) == 7
    assert dict(parsed.tags)["img"]["alt"] == MARKUP


def test_pictures_and_charts_are_inside_the_file(tmp_path):
    page, chart = Page("Title"), figure()
    chart.add_subplot().plot([1, 2])
    page.picture(b"some bytes", kind="jpeg")
    page.chart(chart)
    page.save(tmp_path / "page.html")
    picture, drawing = (attrs["src"] for tag, attrs in Parsed(tmp_path / "page.html").tags if tag == "img")
    assert base64.b64decode(picture.removeprefix("data:image/jpeg;base64,")) == b"some bytes"
    assert b"<svg" in base64.b64decode(drawing.removeprefix("data:image/svg+xml;base64,"))


def test_a_name_that_is_not_utf8_is_spelled_out(tmp_path):
    Page(b"caf\xe9".decode(errors="surrogateescape")).save(tmp_path / "page.html")
    assert r"caf\udce9" in Parsed(tmp_path / "page.html").texts


@pytest.mark.skipif(os.name != "posix", reason="needs named pipes")
@pytest.mark.parametrize(
    "create", [Path.mkdir, lambda path: os.mkfifo(path), lambda path: path.symlink_to("x")]
)
def test_report_replaces_no_directory_pipe_or_dangling_link(tmp_path, create):
    create(tmp_path / "page.html")
    with pytest.raises(UsageError, match="is not a report"):
        check_report_path(tmp_path / "page.html", "Title")
