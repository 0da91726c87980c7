"""Atomics that lack an axis along which their result is used: which are warned of, and that the remedies work."""

import runpy
import textwrap

import numpy as np
import pytest

import kgen as kg
from tests.support.frontend_support import run

pytestmark = pytest.mark.filterwarnings("error")

HEAD = """\
import kgen as kg
def op(x):
    i, k = kg.arange(x.shape[0]), kg.arange(2)
    count, out, rows = kg.zeros(4, kg.i32), kg.zeros(16, kg.i32), kg.zeros((16, 2), kg.i32)
"""
MISTAKES = {
    "out[i] = kg.atomic(count, 0, 1{})": "i",
    "out[i] += 2 * kg.atomic(count, 0, 1{}) + 1": "i",
    "out[i] = x[kg.atomic(count, 0, 1{})]": "i",
    "out = kg.atomic(count, 0, 1{}).order(i)": "i",
    "out[i] = kg.where(x[i] > 0, kg.atomic(count, 0, 1{}), -1)": "i",
    "out[kg.where(x[i] > 0, kg.atomic(count, 0, 1{}), 15)] = x[i]": "i",
    "slot = kg.atomic(count, 0, 1{})\nout[i] = slot": "i",
    "slot = kg.atomic(count, 0, 1{})\nif slot < 16 and x[i] > 0:\n    out[i] = slot": "i",
    "slot = kg.atomic(count, 0, 1{})\nif x[i] > 0:\n    out[slot] = x[i]": "i",
    "slot = kg.atomic(count, 0, 1{})\nif x[i] % 2 == 1:\n    out[slot] = x[i]": "i",
    "rows[i, k] = kg.atomic(count, 0, 2{}) + k": "i",
    "rows[i, k] = kg.atomic(count, i, 1{})": "k",
    "rows[i, k] = kg.atomic(count, 0, 1{})": "i, k",
}
MEANT = [
    "out[0] = kg.atomic(count, 0, 1)",
    "out[kg.atomic(count, 0, 4) + i] = x[i]",
    "out[i] = kg.atomic(count, 0, 4) + i",
    "out[i] = x[i] * kg.atomic(count, 0, 1)",
    "base = kg.atomic(count, 0, 4)\nout[base + i] = base",
    "base = kg.atomic(count, 0, 4)\nout[base + i] = x[i]\nrows[i, 0] = base",
    "if x[i] > 0:\n    out[kg.atomic(count, 0, 2) + k] = x[i]",
    "if x[i] > 0:\n    slot = kg.atomic(count, 0, 1)\n    rows[slot, k] = slot",
    "if x[i] > 0:\n    label = kg.atomic(count, 0, 1)\n    rows[i, k] = label",
    "if kg.atomic(count, 0, 1) == 0:\n    out[i] = x[i]",
    "slot = kg.atomic(count, 0, 1)\nif x[i] > 0:\n    out[slot] += x[i]",
    "slot = kg.atomic(count, 0, 1)\nif x[i] == 5:\n    out[slot] = i",
    "stamp = kg.atomic(count, 0, 1)\nif x[i] > 0:\n    out[0] = stamp",
    "stamp = count[0]\ncount[0] += 1\nout[i] = stamp",
]


@pytest.fixture
def call(tmp_path):
    def call(body):
        path = tmp_path / f"op{len(list(tmp_path.iterdir()))}.py"
        path.write_text(HEAD + textwrap.indent(f"{body}\nreturn count, out, rows\n", "    "), encoding="utf-8")
        return run(runpy.run_path(str(path))["op"], np.int32([3, -1, 5, 7]))

    return call


@pytest.mark.parametrize(("body", "axes"), MISTAKES.items())
def test_a_shared_result_warns_at_its_atomic_with_a_remedy_that_works(call, body, axes):
    with pytest.warns(UserWarning, match=f"runs once for all {axes}, and they share its result") as caught:
        before, *_ = call(body.format(""))
    (warning,) = caught
    assert warning.filename.endswith("op0.py") and warning.lineno == 5
    where = str(warning.message).partition("give it ")[2].partition(",")[0]
    after, *_ = call(body.format(f", {where}"))
    assert after.sum() == before.sum() * {"i": 4, "k": 2, "i, k": 8}[axes]


@pytest.mark.parametrize("body", MEANT)
def test_a_result_that_is_meant_to_be_shared_does_not_warn(call, body):
    call(body)


def test_along_tiles_the_remedy_is_a_range(call):
    with pytest.warns(UserWarning, match="lacks the axis j.* loop with range"):
        call("for j in kg.tiles(4):\n    out[j] = kg.atomic(count, 0, 1)")
    _, out, _ = call("for j in range(x.shape[0]):\n    out[j] = kg.atomic(count, 0, 1)")
    assert sorted(out[:4]) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "body",
    [
        "out[kg.atomic(count, 0, 1{})] = x[i]",
        "slot = kg.atomic(count, 0, 1{})\nout[slot % 16] += x[i]",
        "kg.scatter(out, kg.atomic(count, 0, 1{}), x[i], where=x[i] != 0)",
    ],
)
def test_an_index_from_an_atomic_is_refused_with_a_remedy_that_works(call, body):
    with pytest.raises(kg.CompileError, match=r"(?s)as does the kg\.atomic.* give it where=i >= 0,"):
        call(body.format(""))
    _, out, _ = call(body.format(", where=i >= 0"))
    assert sorted(out[:4]) == [-1, 3, 5, 7]
