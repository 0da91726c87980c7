"""Python that runs at compile time keeps to the limits, and no raw exception leaves the front end."""

import random
import textwrap

import numpy as np
import pytest

import kgen as kg
from kgen.compiler.frontend import body_graph, python, tracing
from kgen.compiler.gradients import reverse
from tests.programs.running import load

pytestmark = pytest.mark.usefixtures("on_the_oracle")

HEAD = """\
import collections, dataclasses, fractions, functools, itertools, math, operator, typing
import numpy as np
import kgen as kg

class Endless:
    def __init__(self, spins):
        while spins:
            try:
                spins += 1
            except Exception:
                pass
    def __iter__(self):
        return itertools.count()

class Pair(typing.NamedTuple):
    a: object
    b: object

@kg.kernel
def op(x, u, n):
    i, j = kg.axes(1)[0], kg.arange(2)
"""
RUNAWAYS = [
    "sum(range(10**11))", "max(range(10**11))", "list(range(10**11))", "0.5 in range(10**11)", "set(range(10**30))",
    "sorted(range(10**11))", "np.array(range(10**11))", "sum(map(abs, range(10**11)))", "all(range(1, 10**11))",
    "list(itertools.product(range(10**11)))", "sum(itertools.count())", "collections.Counter(range(10**11))",
    "list(itertools.permutations(range(99)))", "math.factorial(10**9)", "math.comb(10**9, 10**8)", "math.perm(10**9)",
    "math.prod(range(1, 10**11))", "pow(10, 10**10)", "operator.lshift(1, 10**12)", "(10).__pow__(10**10)",
    "fractions.Fraction(3) ** 10**10", "round(1, -(10**10))", "bytes(10**11)", "b'a' * 10**11", "'a'.ljust(10**11)",
    "format(1, '9999999999')", "f'{1:9999999999}'", "'%9999999999d' % 1", "np.zeros(10**11)", "np.ones((10**6, 10**6))",
    "np.arange(10**11)", "np.eye(10**6)", "np.linspace(0, 1, 10**11)", "np.zeros((9999, 1)) + np.zeros(9999)",
    "[0 for a in range(99) for b in range(99)]", "Endless(1)", "list(Endless(0))", "[*Endless(0)]",
    "pow(base=10, exp=10**10)", "fractions.Fraction('1e999999999')", "collections.deque([1]) * 10**10",
    "np.array([10], dtype=object) ** 10**10", "np.ones(2).repeat(10**11)", "np.zeros_like(np.ones(2), shape=10**11)",
    "np.random.default_rng(0).normal(size=10**11)", "np.fft.fft(np.ones(2), 10**11)", "np.bincount([10**11])",
    "np.diag(np.ones(9999))", "np.triu_indices(10**6)", "np.histogram(np.ones(2), 10**11)", "'%*d' % (10**11, 1)",
    "'{:{}}'.format(1, 10**11)", "itertools.product((1, 2), repeat=10**11)",
    "t = (1,)\nfor _ in range(99):\n    t = t + t", "t = (1,)\nfor _ in range(99):\n    t = (*t, *t)",
    "s = 'a'\nfor _ in range(99):\n    s = f'{s}{s}'", "s = [1]\nfor _ in range(99):\n    s.extend(s)",
    "t = ()\nfor _ in range(99):\n    t = (t, t)\nhash(t)", "v = 3\nfor _ in range(99):\n    v = math.prod((v, v))",
]  # fmt: skip


def call(body):
    op = load(HEAD + textwrap.indent(body, "    "))["op"]
    return op(np.ones(2, np.float32), np.ones(2, np.int32), 1)


@pytest.mark.parametrize("body", RUNAWAYS)
def test_a_runaway_is_refused(monkeypatch, body):
    monkeypatch.setattr(python, "MAX_PYTHON_LINES", 20_000)
    with pytest.raises(kg.CompileError, match=r"too large|more than") as caught:
        call(body)
    assert caught.value.at.line > HEAD.count("\n")


@pytest.mark.parametrize("work", ["sum(range(4000))", "np.sort(np.zeros(16000))"])
def test_many_long_calls_count_as_a_large_kernel(monkeypatch, work):
    monkeypatch.setattr(body_graph, "MAX_STEPS", 1000)
    with pytest.raises(kg.CompileError, match="too large"):
        call(f"for _ in tuple(range(99)):\n    {work}")


def test_what_only_looks_at_a_long_range_is_allowed():
    assert call("r = range(10**9)\nreturn len(r) + (5 in r) + r[-1] + max(r[:9]) + math.comb(10**4, 1)") == 2000010008


THINGS = [
    "x", "u", "n", "i", "j", "x[i]", "u[j]", "x[0] > 0", "(i, j)", "()", "[x[i], 1]", "{1: i}", "None", "'add'", "-1",
    "2.5", "True", "10**30", "kg.f16", "abs", "lambda a, b: a", "Pair(x[i], 2)", "f'{x[0]}'", "np.ones(2)", "1j", "...",
]  # fmt: skip
FORMS = [
    *(f"kg.{name}({', '.join(['{}'] * count)})" for name in kg.language.__all__ for count in (1, 2, 3, 4)),
    *(f"({{}}) {op} ({{}})" for op in "+ * ** @ << < == in and or %".split()),  # noqa: SIM905
    *(f"{name}({{}})" for name in "len abs int bool sum max round print tuple range -".split()),  # noqa: SIM905
    *["({})[{}]", "({}).at({}, {})", "({}).get({}, mode={})", "({}).order({})", "({}) if ({}) else ({})"] * 20,
    *["({})[{}] |= {}", "a, *b = {}", "assert {}, {}", "raise {}", "return {}", "abs(**{})", "f'{{({})!r:>4}}'"] * 10,
    *["v = {}\nfor t in {}:\n    v = {}\nreturn v", "v = {}\nif {}:\n    v = {}\nreturn v"] * 30,
    *["kg.scan({}, {}, i, reverse={})", "kg.reduce(lambda a, b: {}, {}, i, {})", "kg.atomic(u, {}, {}, 'set', {})"]
    * 20,
]


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore:the positions", "ignore:this kg.atomic")
def test_a_mistake_is_never_an_internal_error():
    draw, refused = random.Random(0), 0
    for form in FORMS:
        things = [thing.replace("'", '"') if form.startswith("f'") else thing for thing in draw.choices(THINGS, k=4)]
        body = form.format(*things)
        try:
            call(body)
        except kg.Error as error:
            assert not isinstance(error, kg.InternalError) and error.at, f"{body}\n{error}"
            refused += 1
    assert len(FORMS) / 2 < refused < len(FORMS)


@pytest.mark.parametrize(("module", "name"), [(tracing, "written_tensors"), (reverse, "pull_back")])
def test_a_fault_of_kgens_own_is_an_internal_error(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *_: {}["missing"])
    square = kg.kernel(lambda x: x[0] * x[0])
    with pytest.raises(kg.InternalError, match="KeyError") as caught:
        square(kg.asarray(np.ones(1, np.float32), requires_grad=True)).backward()
    assert caught.value.at.file.endswith("test_limits.py")
