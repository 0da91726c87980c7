"""Source files as people save them, and as they edit them while Python runs."""

import linecache
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kgen as kg

ROOT = Path(__file__).parents[3]
X = np.float32([1, 2, 3])
PLAIN = """\
import kgen as kg

def twice(v):
    return 2 * v

@kg.kernel
def op(x):
    (i,) = kg.axes(1)
    for _ in range(1):
        y = twice(x[i])
    return y.order(i)
"""


def load(folder, text, name="op.py"):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return runpy.run_path(str(path), run_name="saved")["op"]


def call(op):
    with kg.device("cpu"):
        return op(X).tolist()


SAVED = {
    "plain": PLAIN,
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "bom": "\ufeffdef first(v): return v\n" + PLAIN.replace("2 * v", "first(2 * v)"),
    "tabs": PLAIN.replace("    ", "\t"),
    "no final newline": PLAIN.rstrip(),
    "form feed": PLAIN.replace("\n\n", "\n\f\n"),
    "non-ASCII": PLAIN.replace("twice", "größe").replace("y =", "幅 =").replace("y.", "幅."),
    "latin-1": ("# coding: latin-1\n" + PLAIN.replace("twice", "größe")).encode("latin-1"),
    "future": "from __future__ import annotations\n"
    + PLAIN.replace("op(x):", "op(x: Unknown) -> kg.Tensor:\n    def inner(v: Unknown): pass"),
    "comments": PLAIN.replace("    return y", '# outdented\n    """text\noutdented\n"""\n    return \\\ny'),
    "a namesake": PLAIN + "\ndef op_(x): pass\nkept = op\n@kg.kernel\ndef op(x): return 0\nop = kept\n",
    "nested": """\
import kgen as kg
def make(gain):
    class Holder:
        @staticmethod
        @kg.kernel(
            fast_math=True,
        )
        def op(x):
            (i,) = kg.axes(1)
            return (lambda v: gain * v)(x[i]).order(
                i
        )
    return Holder.op
op = make(2)
""",
    "under an if": """\
import kgen as kg
if True:
    def times(v, n):
        return v + times(v, n - 1) if n else 0
    op = kg.kernel(lambda x: times(x[(i := kg.axes(1))], 2).order(*i))
""",
    "lambdas on one line": """\
import kgen as kg
add, scale, sub = (lambda a, b: a + b), (lambda n, f=lambda: 0: lambda a: a * n), (lambda a, b: a - b)
three = scale(3)
@kg.kernel
def op(x):
    (i,) = kg.axes(1)
    return sub(three(x[i]), scale(1)(add(x[i], 0))).order(i)
""",
    "decorated": PLAIN.replace(
        "def twice(v):\n    return 2 * v",
        """\
import functools
def doubling(f):
    @functools.wraps(f)
    def wrapper(*args, **keywords):
        return 2 * f(*args, **keywords)
    return wrapper
@functools.cache
@doubling
def twice(v):
    return v""",
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_saved(tmp_path, name):
    assert call(load(tmp_path, SAVED[name], "my kernels/op é.py")) == [2, 4, 6]


def test_a_notebook_cell(monkeypatch):
    space = {}
    for number, cell in enumerate(PLAIN.split("\n\n")):
        name = f"<cell {number}>"
        monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(keepends=True), name))
        exec(compile(cell, name, "exec"), space)
    assert call(space["op"]) == [2, 4, 6]


def test_no_source():
    space = {}
    exec(PLAIN, space)
    with pytest.raises(kg.CompileError) as caught:
        call(space["op"])
    assert str(caught.value) == (
        "the source of op cannot be found: it comes from <string>\n"
        "  kgen compiles source text. Define it in a file or a notebook, not with exec, -c or a plain prompt."
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("2 * v", "3 * v"),
        ("2 * v", "2.0 * v"),
        ("2 * v", "2 + v"),
        ("kg.axes(1)", "kg.axes(count=1)"),
        ("    return y", "        return y"),
        ("    return y", "    y += 1\n    return y"),
        ("import", "# a new line\nimport"),
        ("y.order(i)", "y.order(i"),
        (PLAIN, "x = 1\n"),
    ],
)
def test_a_file_edited_after_import_is_not_compiled(tmp_path, old, new):
    op = load(tmp_path, PLAIN)
    (tmp_path / "op.py").write_text(PLAIN.replace(old, new))
    with pytest.raises(kg.CompileError, match=r"op\.py has changed since (op|twice) was defined at its line \d"):
        call(op)


def test_an_edited_keyword_is_noticed(tmp_path):
    text = "import kgen as kg\n@kg.kernel\ndef op(x):\n    return kg.clip(x[0], low=0, high=5)\n"
    op = load(tmp_path, text)
    (tmp_path / "op.py").write_text(text.replace("low=0, high=5", "high=0, low=5"))
    with pytest.raises(kg.CompileError, match="has changed"):
        call(op)


def test_an_edit_elsewhere_is_harmless_and_a_reload_is_seen(tmp_path):
    op = load(tmp_path, PLAIN)
    (tmp_path / "op.py").write_text(PLAIN + "\nunfinished = (\n")
    assert call(op) == [2, 4, 6]
    assert call(load(tmp_path, PLAIN.replace("2 * v", "10 * v"))) == [10, 20, 30]
    assert call(op) == [2, 4, 6]


def test_long_kernels(tmp_path):
    head = "import kgen as kg\n@kg.kernel\ndef op(x):\n    (i,) = kg.axes(1)\n    v = x[i]\n"
    assert call(load(tmp_path, head + f"    return (v{' + v' * 2499}).order(i)\n", "a.py")) == [2500, 5000, 7500]
    statements = "    v = v + 1\n" * 2500
    assert call(load(tmp_path, f"{head}{statements}    return v.order(i)\n", "b.py")) == [2501, 2502, 2503]


TYPED = """\
import numpy as np
import kgen as kg

def gelu(v: kg.Value) -> kg.Value:
    return 0.5 * v * (1 + kg.erf(v * 0.5**0.5))

@kg.kernel
def op(a: kg.Tensor, b: kg.Tensor, ids: kg.Tensor, alpha: float, *, causal: bool = False) -> tuple[kg.Tensor, kg.Value]:
    *rest, m, n = kg.axes(a.ndim)
    counts, total = kg.zeros((a.shape[0] // 2,), np.int32), kg.cast(0, kg.f32)
    for j in kg.tiles(kg.minimum(m + 1, a.shape[1]) if causal else len(b)):
        total += kg.sum(a[*rest, m, j] * b.get(j - 1, n, fill=-kg.inf), over=(j,))
    for t in range(ids[0]):
        counts[ids[m] >> t] += 1
    while total > 1:
        total = kg.where((m == n) & ~(total < 2), -total, abs(total)) / 2
    kg.scatter(counts, (ids[m],), 1, op="max", where=ids[m] != 0)
    first, _ = kg.scan(lambda p, q: (p[0] * q[0], p[1] + q[1]), (total, total), over=m)
    return gelu(alpha * first).astype(kg.f16).order(*rest, (m, n)), kg.argmax(total, over=(m, n))
"""


def test_a_kernel_passes_mypy(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "typed.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--strict", str(tmp_path / "typed.py")]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"MYPYPATH": str(ROOT)}, capture_output=True, text=True)
    assert "source file" in done.stdout and "typed.py" not in done.stdout, done.stdout + done.stderr
