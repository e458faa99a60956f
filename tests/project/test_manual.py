"""Runs the Python in the README and the docs: a page's blocks in order, in one process, in an empty directory.

A comment on the line before a block changes that:

    <!-- needs: torch, gpu -->    it is left out unless those modules, and a GPU, are there
    <!-- not run: the reason -->  it is never run
"""

import re
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(
    r"^(?: *<!-- *(?P<kind>needs|not run):(?P<detail>.*?)--> *\n\s*?)?(?P<indent> *)```python *\n"
    r"(?P<code>(?:.*\n)*?)(?P=indent)``` *$",
    re.MULTILINE,
)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


def program(text, has_gpu):
    """The blocks that can run here, each on the lines that it has in the page."""

    def present(need):
        return has_gpu if need == "gpu" else find_spec(need) is not None

    source = ""
    for block in BLOCK.finditer(text):
        needs = block["detail"].replace(",", " ").split() if block["kind"] == "needs" else []
        if block["kind"] != "not run" and all(map(present, needs)):
            source += "\n" * (text.count("\n", 0, block.start("code")) - source.count("\n"))
            source += textwrap.dedent(block["code"])
    return source


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, interpreter, pytestconfig):
    text = page.read_text()
    assert len(BLOCK.findall(text)) == text.count("```python")
    source = program(text, has_gpu=not pytestconfig.no_gpu)
    if not source:
        pytest.skip("none of its blocks can run here")
    # As in an interactive session, there is no main file for spawned workers to run again.
    result = interpreter("-c", f"exec(compile({source!r}, {str(page)!r}, 'exec'))")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(("has_gpu", "expected"), [(False, ["a", "c", "f"]), (True, ["a", "c", "d", "f"])])
def test_comments_choose_the_blocks(has_gpu, expected):
    comments = ["", "not run: a fragment", "needs: json, re", "needs: json, gpu", "needs: no_such_module", ""]
    text = "".join(
        f"{comment and f'<!-- {comment} -->'}\n```python\n{code}\n```\n```sh\nls\n```\n"
        for comment, code in zip(comments, "abcdef", strict=True)
    )
    source = program(text, has_gpu)
    assert source.split() == expected
    assert source.splitlines().index("f") == text.splitlines().index("f")
