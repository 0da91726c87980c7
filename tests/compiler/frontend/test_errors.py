"""Whole error messages: the cause, the user's line, the caret and the remedy."""

import runpy
import textwrap
from pathlib import Path

import numpy as np
import pytest

import kgen as kg
from kgen.compiler.frontend import TensorArgument, infer_arguments, trace

HEAD = """\
import numpy as np, kgen as kg
TABLE = [1, 2]
@kg.kernel
def op(x, a, u, n):
    i, j, k = kg.axes(3)
"""


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(text):
    path = Path("op.py").absolute()
    path.write_text(text, encoding="utf-8")
    return runpy.run_path(str(path))["op"]


def message(action):
    with pytest.raises(kg.Error) as caught:
        action()
    return f"{type(caught.value).__name__}: {caught.value}"


def message_of(body):
    op = load(HEAD + textwrap.indent(body, "    "))
    with kg.device("cpu"):
        return message(lambda: op(np.ones(4, np.float32), np.ones((5, 7), np.float32), np.ones(4, np.uint32), 3))


# Each case is the rest of that kernel, a line of two dashes, and the message.
CASES = Path(__file__).with_name("error_messages.txt").read_text(encoding="utf-8").strip().split("\n\n")


@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join(case.partition("\n--\n")[0].split()))
def test_message(case):
    body, expected = case.split("\n--\n")
    assert message_of(body) == expected


def test_an_error_in_an_inlined_function_points_into_it():
    op = load("def relu(v):\n\treturn v if v > 0 else ()\ndef op(x):\n\treturn relu(x[0])\n")
    assert message(lambda: trace(op, [TensorArgument("x", kg.f32, 1)], {}, {})) == (
        "CompileError: the result is a value of type f32 for some elements, but a tuple of 0 for others\n"
        "  op.py:2:   return v if v > 0 else ()\n"
        "                    ^~~~~~~~~~~~~~~~~~\n"
        "  A run-time condition chooses between numbers, values, and like structs of them."
    )


def test_an_extent_that_the_signature_leaves_open():
    op = load("def op(x):\n    return (1, 2)[x.shape[0]]\n")
    assert message(lambda: trace(op, [TensorArgument("x", kg.f32, 1)], {}, {})) == (
        "CompileError: x.shape[0] is needed at compile time, but the signature leaves it open\n"
        "  op.py:2:   return (1, 2)[x.shape[0]]\n"
        "                    ^~~~~~~~~~~~~~~~~~\n"
        "  Give it as a number in the signature, as in f32[M, 64]."
    )


def test_a_default_signature_that_fails_suggests_another():
    op = load("def op(table, ids, n):\n    for t in range(n):\n        table[ids[t], 0] = 0\n")
    assert message(lambda: infer_arguments(op, {})) == (
        "CompileError: a loop's bound must be an integer, not f32\n"
        "  op.py:2:   for t in range(n):\n"
        "                      ^~~~~~~~\n"
        "  Convert it with .astype(kg.i32), or divide with //.\n"
        '  With no signature, all arguments are f32. Give one, starting from "f32[TABLE0, TABLE1], i32[IDS0], i32".'
    )


def test_a_missing_constant():
    op = load("def op(x, *, bins):\n    return bins\n")
    assert message(lambda: infer_arguments(op, {})) == (
        "CompileError: op needs the constant bins\n"
        "  op.py:1:   def op(x, *, bins):\n"
        "             ^~~~~~~~~~~~~~~~~~~\n"
        "  Give it as bins=... in a call or in `constants`, or with --set bins=... in a command."
    )


def test_the_language_outside_a_kernel():
    for name, args in ("axes", [2]), ("exp", [1.0]), ("sum", [1, 2]), ("Tensor", []):
        assert message(lambda: getattr(kg, name)(*args)) == (  # noqa: B023
            f"CompileError: kg.{name} works only inside a kernel\n"
            "  Call it from a function marked @kg.kernel, or from one that such a function calls."
        )
