"""One self-contained HTML page: no scripts, no links to other files, and every string escaped."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from cyclegan_export.files import atomic, check_output_path, matches_signature

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Existing reports are recognized by this text and the start of their title, so it must not change.
TEXT_BEFORE_TITLE = (
    '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1"><title>'
)
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff;
       max-width: 70rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #d8dee4 }
p { max-width: 50rem; white-space: pre-line }
.good, .warning { padding: .6rem .9rem; border-left: 4px solid }
.good { background: #e9f7ec; border-color: #1a7f37 }
.warning { background: #fff4d6; border-color: #bf8700 }
.table { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .9rem .3rem 0; border-bottom: 1px solid #d8dee4; text-align: left }
figure { display: inline-block; max-width: 100%; margin: .6rem 1rem .6rem 0; vertical-align: top }
figcaption { font-size: .875rem; color: #57606a; width: 0; min-width: 100% }
img { display: block; max-width: 100% }
.side-by-side { display: flex; gap: .8rem }
.side-by-side figure { flex: 0 1 25%; min-width: 0; margin: 0 }
.side-by-side img { width: 100% }
"""


def check_report_path(path: Path, title_prefix: str) -> None:
    """Raise UsageError unless `path` is new, or holds a report whose title starts with `title_prefix`."""
    signature = f"{TEXT_BEFORE_TITLE}{escape(title_prefix)}".encode()
    check_output_path(
        path,
        lambda file: matches_signature(file, signature),
        conflict="exists and is not a report of this command",
        advice="Name another with --report.",
    )


def figure(width_inches: float = 10, height_inches: float = 3, *, fit_margins: bool = True) -> "Figure":
    """A figure for `Page.chart`. It is not pyplot's, so it needs no screen and leaves no global state."""
    from matplotlib.figure import Figure

    return Figure((width_inches, height_inches), layout="constrained" if fit_margins else None)


class Page:
    """Collects blocks from top to bottom. Pictures that follow one another share a line where they fit."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.blocks = [f"<h1>{escape(title)}</h1>"]

    def heading(self, text: str) -> None:
        self.blocks.append(f"<h2>{escape(text)}</h2>")

    def text(self, text: str, tone: Literal["plain", "good", "warning"] = "plain") -> None:
        self.blocks.append(f'<p class="{tone}">{escape(text)}</p>')

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        lines = "".join([_row("th", header), *(_row("td", row) for row in rows)])
        self.blocks.append(f'<div class="table"><table>{lines}</table></div>')

    def picture(self, encoded: bytes, caption: str = "", kind: str = "png") -> None:
        """Embed a picture file's bytes; `kind` is png, jpeg, webp or svg+xml."""
        source = escape(f"data:image/{kind};base64,{base64.b64encode(encoded).decode()}")
        text = escape(caption)
        self.blocks.append(
            f'<figure><img src="{source}" alt="{text}"><figcaption>{text}</figcaption></figure>'
        )

    def side_by_side(self, pngs: Mapping[str, bytes]) -> None:
        """Pictures by their captions, on one line, each a quarter of the page wide or less."""
        self.blocks.append('<div class="side-by-side">')
        for caption, encoded in pngs.items():
            self.picture(encoded, caption)
        self.blocks.append("</div>")

    def chart(self, chart: "Figure", caption: str = "") -> None:
        drawing = io.BytesIO()
        chart.savefig(drawing, format="svg", metadata={"Date": None})
        self.picture(drawing.getvalue(), caption, "svg+xml")

    def html(self) -> str:
        head = f"{TEXT_BEFORE_TITLE}{escape(self.title)}</title><style>{STYLE}</style></head>"
        body = "\n".join(self.blocks)
        return f"{head}\n<body>\n{body}\n</body></html>\n"

    def save(self, path: Path) -> None:
        with atomic(path) as partial:
            # A file name that is not valid UTF-8 reaches us as lone surrogates.
            partial.write_text(self.html(), encoding="utf-8", errors="backslashreplace")


def _row(tag: str, cells: Iterable[object]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"
