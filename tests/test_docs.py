"""Runs the Python in the README and the docs, and follows their relative links.

The blocks of a page run in order, as one script, in an empty folder. A block that needs what a test cannot give it
starts with the comment `# Sketch: ...`, which tells the reader what that is. It is only parsed. The
`kgen compile` and `kgen explain` commands that name an example or an op run too.
"""

import ast
import re
import runpy
import shlex
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import pytest

import kgen as kg
from kgen import cli
from tests.support.devices import open_device
from tests.support.spread import THOROUGH

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
FIRST_READ = ("README.md", "docs/tutorial.md")
"""These run on a GPU too."""

_FENCE = re.compile(r"^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^ *```$", re.MULTILINE | re.DOTALL)
_LINK = re.compile(r"\]\(([^)\s]+)\)|\b(?:src|href)=\"([^\"]+)\"")


class Block(NamedTuple):
    line: int
    code: str

    @property
    def is_sketch(self):
        return self.code.startswith("# Sketch: ")


def python_blocks(text):
    return [
        Block(text.count("\n", 0, match.start("code")), re.sub(f"(?m)^{match['indent']}", "", match["code"]))
        for match in _FENCE.finditer(text)
        if match["language"] in ("python", "py")
    ]


def run_page(text, script):
    """Kernels need their source in a file. It keeps the page's line numbers, for tracebacks."""
    source = ""
    for block in python_blocks(text):
        ast.parse(block.code)
        if not block.is_sketch:
            source += "\n" * (block.line - source.count("\n")) + block.code
    script.write_text(source + "\nfor _name in [name for name in dir() if name[:5] == 'test_']: globals()[_name]()\n")
    return runpy.run_path(str(script), run_name="__main__")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", _FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", _FENCE.sub("", page.read_text()))
    for link in map("".join, _LINK.findall(prose)):
        parts = urlsplit(link)
        if not parts.scheme and not parts.netloc:
            target = page.parent / unquote(parts.path) if parts.path else page
            if not target.exists() or (
                parts.fragment and target.suffix == ".md" and parts.fragment not in anchors(target)
            ):
                yield link


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize(
    ("page", "name"),
    [
        pytest.param(page, name, id=f"{name_of(page)}-{name}")
        for page in PAGES
        if python_blocks(page.read_text())
        for name in ("cpu", "wgpu", "vulkan")[: 3 if THOROUGH else 1 + (name_of(page) in FIRST_READ)]
    ],
)
def test_the_code_runs(page, name, tmp_path, monkeypatch):
    for named in {name, *re.findall(r'kg\.device\("(wgpu|vulkan)"\)', page.read_text())}:
        open_device(named)
    monkeypatch.chdir(tmp_path)
    with open_device(name) as device:
        run_page(page.read_text(), tmp_path / f"{page.stem}_md.py")
        device.synchronize()


def commands(page):
    """The arguments of each command of a page that needs only the clone. Those that time a kernel are left out."""
    lines = re.findall(r"^ *(?:\$ )?kgen ((?:compile|explain) .*)", page.read_text().replace("\\\n", ""), re.MULTILINE)
    words = (shlex.split(line, comments=True) for line in lines)
    return [arguments for arguments in words if arguments[1].startswith(("examples/", "kgen."))]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=name_of)
def test_the_commands_run(page, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    with open_device("cpu"):
        assert [arguments for arguments in commands(page) if cli.main(arguments) != 0] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_resolve(page):
    assert list(broken_links(page)) == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_readme_quotes_the_real_shader_of_its_kernel(tmp_path):
    readme = (ROOT / "README.md").read_text()
    with open_device("cpu"):
        matmul = run_page(readme, tmp_path / "readme.py")["matmul"]
    (dispatch,) = kg.compile(matmul, "f32[1024, 1024], f32[1024, 1024]").dispatches
    (excerpt,) = [match["code"] for match in _FENCE.finditer(readme) if match["language"] == "wgsl"]
    quoted = " ".join(excerpt.split()).removesuffix(" ...")
    assert quoted and quoted in " ".join(dispatch.code.split()), f"Take a new excerpt from:\n{dispatch.code}"


def test_a_faulty_page_is_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `title`\n[a](page.md#a-title) [b](#nothing) ![c](gone.png) `x[d](e)` [f](https://example.org)\n"
        "```python\nx = 0\n```\n```python\n# Sketch: needs y\nx = y\n```\n```python\n1 / x\n```\n"
    )
    assert list(broken_links(page)) == ["#nothing", "gone.png"]
    with pytest.raises(ZeroDivisionError) as caught:
        run_page(page.read_text(), tmp_path / "page.py")
    assert caught.traceback[-1].lineno + 1 == 11
