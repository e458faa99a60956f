"""Runs the README and the docs, and follows their links.

A page's Python blocks run in order, in one process, in an empty directory. The tutorial's shell blocks then run there
too. A comment on the line before a block changes what is done with it:

    <!-- needs: torch, gpu -->    it is left out unless those modules, and a GPU, are there
    <!-- not run: the reason -->  it is never run
    <!-- file: job.py -->         it is saved under that name before anything runs
    <!-- printed -->              the page must print this text; spacing is free, and "..." stands for anything
"""

import re
import shlex
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(
    r"^(?: *<!-- *(?P<kind>needs|not run|file|printed):?(?P<detail>.*?)--> *\n\s*?)?"
    r"(?P<indent> *)```(?P<language>\w+) *\n(?P<code>(?:.*\n)*?)(?P=indent)``` *$",
    re.MULTILINE,
)
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "examples" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PYTHON = shlex.quote(sys.executable)
# The commands that an installation would put on the PATH.
COMMANDS = f'python() {{ {PYTHON} "$@"; }}; cudrv() {{ {PYTHON} -m cudrv "$@"; }}; '


def name_of(page):
    return str(page.relative_to(ROOT))


def program(text, has_gpu, language="python"):
    """The blocks that can run here, each on the lines that it has in the page."""

    def present(need):
        return has_gpu if need == "gpu" else find_spec(need) is not None

    source = ""
    for block in BLOCK.finditer(text):
        needs = block["detail"].replace(",", " ").split() if block["kind"] == "needs" else []
        if block["language"] == language and block["kind"] in (None, "needs") and all(map(present, needs)):
            source += "\n" * (text.count("\n", 0, block.start("code")) - source.count("\n"))
            source += textwrap.dedent(block["code"])
    return source


def marked(text, kind):
    return [block for block in BLOCK.finditer(text) if block["kind"] == kind]


def shows(output, excerpt):
    parts = (re.escape("".join(part.split())) for part in excerpt.split("..."))
    return re.search(".*".join(parts), "".join(output.split())) is not None


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text()], ids=name_of)
def test_page(page, interpreter, pytestconfig, tmp_path):
    text, has_gpu = page.read_text(), not pytestconfig.no_gpu
    assert 2 * len(BLOCK.findall(text)) == text.count("```")
    source = program(text, has_gpu)
    if not source:
        pytest.skip("none of its blocks can run here")
    for block in marked(text, "file"):
        (tmp_path / block["detail"].strip()).write_text(block["code"])
    # As in an interactive session, there is no main file for spawned workers to run again.
    results = [interpreter("-c", f"exec(compile({source!r}, {str(page)!r}, 'exec'))")]
    if page.name == "tutorial.md":
        shell = ["bash", "-ec", COMMANDS + program(text, has_gpu, "sh")]
        results.append(interpreter("-c", f"import os; os.execvp('bash', {shell!r})"))
    for result in results:
        assert result.returncode == 0, result.stdout + result.stderr
    output = "".join(result.stdout for result in results)
    for block in marked(text, "printed"):
        assert shows(output, block["code"]), f"{block['code']}\nis not in:\n{output}"


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)$", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`.*?`", "", BLOCK.sub("", page.read_text()))
    broken = []
    for link in re.findall(r"\]\((?!https?:)(.+?)\)", prose):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize(("has_gpu", "expected"), [(False, ["a", "c", "g"]), (True, ["a", "c", "d", "g"])])
def test_comments_choose_the_blocks(has_gpu, expected):
    comments = ["", "not run: a part", "needs: json, re", "needs: json, gpu", "needs: no_such_module", "file: f.py", ""]
    text = "".join(
        f"{comment and f'<!-- {comment} -->'}\n```python\n{code}\n```\n```sh\nls\n```\n"
        for comment, code in zip(comments, "abcdefg", strict=True)
    )
    source = program(text, has_gpu)
    assert source.split() == expected
    assert source.splitlines().index("g") == text.splitlines().index("g")
    assert program(text, has_gpu, "sh").split() == ["ls"] * len(comments)


def test_an_excerpt_may_leave_text_out_but_not_change_it():
    assert shows("read index 7 of\n  u (a view)\n", "read index ... of u (a view)")
    assert not shows("read index 7 of u", "wrote index ... of u")
    assert not shows("of u, read index 7", "read index ... of u")
