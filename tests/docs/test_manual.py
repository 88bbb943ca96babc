"""The examples in the manual and in --help work, and the manual's links lead somewhere.

Each `cgx` line of a shell block runs by itself, and the Python blocks of a page run one after the other.
A block of any other language is not code, and `<!-- not run: why -->` on the line before exempts one.
"""

import re
import shlex
from pathlib import Path

import pytest

import cyclegan_export
from cyclegan_export.cli.main import COMMANDS
from cyclegan_export.cli.main import cgx as group
from cyclegan_export.train.recipe import Recipe
from cyclegan_export.train.request import parse_setting

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^( *<!-- not run: [^\n]+ -->\n+)?( *)```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:^|[ !])(?:cgx|-m cyclegan_export) (.*?)(?: [|&;>].*)?$")
# These need a GPU, another machine or a launcher, so their arguments are only parsed.
ELSEWHERE = re.compile(r"\btrt\b|cuda|\.engine|--engine|--cluster|/content/|^(?!cgx )")


def blocks(page, *languages):
    return [
        re.sub(f"(?m)^{indent}", "", code)
        for exempt, indent, language, code in BLOCK.findall(page.read_text())
        if language in languages and not exempt
    ]


def command_lines(text):
    lines = (" ".join(line.partition("#")[0].split()) for line in text.replace("\\\n", " ").splitlines())
    return [line for line in lines if COMMAND.search(line)]


def help_examples(command):
    return command_lines("\n".join(re.findall(r"(?m)^ +cgx .*", command.help.partition("Example")[2])))


EVERY_COMMAND = [group, *(group.get_command(None, name) for name in COMMANDS)]
LINES = {line for page in PAGES for code in blocks(page, "", "sh", "bash") for line in command_lines(code)}
LINES |= {line for command in EVERY_COMMAND for line in help_examples(command)}


@pytest.mark.parametrize("line", sorted(LINES))
def test_command_line(line, cgx, home):
    name, *words = shlex.split(COMMAND.search(line)[1])
    if ELSEWHERE.search(line):
        group.get_command(None, name).make_context(name, words)
        return
    if "--target" in words:
        pytest.importorskip("tensorrt_rtx")
    result = cgx(name, *words)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda p: p.name)
def test_python(page, home):
    names = {"__name__": "__main__"}
    for code in blocks(page, "python"):
        exec(compile(code, f"an example in {page.name}", "exec"), names)


@pytest.mark.parametrize("command", EVERY_COMMAND, ids=["cgx", *COMMANDS])
def test_help_has_an_example(command):
    assert help_examples(command)


def test_settings_in_the_text_exist():
    found = re.findall(r"`--set ([a-z_]+=[^` ]+)`", "".join(page.read_text() for page in PAGES))
    assert len(found) > 20
    for key, value in map(parse_setting, found):
        Recipe.from_settings({"identity_weight": 0, "load_size": 0, key: value})


def test_every_public_name_is_documented():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in cyclegan_export.__all__ if not re.search(rf"[`.]{name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_readme_links_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()}" not in readme] == []
