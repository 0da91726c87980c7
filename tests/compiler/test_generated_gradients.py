"""The derived gradients of random kernels match finite differences, and are the same in the simulator."""

import math
import random
import re

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kgen as kg
from kgen.compiler.gradients.inversion import Inversion
from tests.programs.control import generate
from tests.programs.devices import TARGETS, open_device
from tests.programs.running import Data, load
from tests.support.differences import check
from tests.support.spread import THOROUGH

SCALE = 20 if THOROUGH else 1
SMOOTH = [
    "kg.tanh({0})", "kg.sin({0})", "kg.sigmoid({0}) * {1}", "({0} * {1})", "({0} * {1})", "({0} - {1})", "kg.erf({0})",
    "({0} / (2 + kg.cos({1})))", "kg.maximum({0}, {1})", "kg.where({0} > 0, kg.sqrt({0} + 1) - 1, {1})", "abs({0})",
    "kg.atan2({0}, 3 + kg.sin({1}))", "kg.log1p({0} ** 2)", "(1.5 + kg.tanh({0})) ** kg.sin({1})", "({0} * t)",
    "(kg.sqrt({0} + 1) - 1 if {0} > 0 else {1})", "pieces({0}, {1})", "kg.asin(kg.sin({0}) / 2)", "kg.hypot({0}, 2.0)",
    "kg.stack(({0}, {1}), pair).at(pair, n % 2)", "kg.where({0} > 0, ({0}, t), ({1}, t))[0]",
]  # fmt: skip
ALONG = [
    "kg.sum({0}, over={1})", "kg.sum({0}, over={1})", "kg.mean({0}, over={1})", "kg.max({0}, over={1})",
    "kg.min({0}, over={1})", "kg.prod(kg.sin({0}), over={1})",
    "kg.reduce(lambda p, q: p + q + p * q, kg.sin({0}) / 4, {1}, 0.0)",
]  # fmt: skip
SCANS = [
    "kg.cumsum({0}, over={1})", "kg.cumprod(kg.cos({0}), over={1})", "kg.cummax({0}, over={1})",
    "kg.scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (kg.sin({0}), {0}), over={1})[1]",
    "kg.scan(lambda p, q: p + q + p * q * z[()], kg.sin({0}) / 4, over={1})",
    "kg.cumsum({0}, over={1}, reverse=True)",
]  # fmt: skip
HEADING = """import kgen as kg
def pieces(x, y):
    if x < -1 or y > 2:
        return x * y
    for _ in range(3):
        if x > 1:
            break
        x = kg.log(x + 2) + 0.4
    return x + y
@kg.kernel
def program(a, b, z, ids, t, n):
    pair = kg.arange(2)
"""


class Writer:
    """Writes a kernel of smooth ops, whose loads and stores take every form of index."""

    def __init__(self, draw):
        self.draw, self.lines = draw, []
        self.shapes = {name: [draw.choice([1, 2, 3, 5, 8, 9]) for _ in range(draw.randint(1, 3))] for name in "ab"}
        self.ranks = {name: len(shape) for name, shape in self.shapes.items()}
        self.extents = [f"{name}.shape[{d}]" for name, shape in self.shapes.items() for d in range(len(shape))]
        for axis in "ijkl":
            extent = draw.choice([*self.extents, "2", "3", f"{draw.choice(self.extents)} // 2"])
            self.lines.append(f"{axis} = kg.arange({extent})")

    def index(self, axes):
        i, j, k = (self.draw.choice(axes or ["0"]) for _ in range(3))
        c, e = self.draw.choice([2, 3, -2]), self.draw.choice(self.extents)
        forms = [
            f"{i} + {j} - 1", f"{c} * {i} + {j} - 1", f"{c} * {i} + 2 * {j}", f"{i} - {j}", f"{c} * {i} + 3", "1",
            f"{e} - 1 - {i}", f"{i} * {e} + {j}", f"({i} + {j}) // 2", f"{i} % 3", f"ids.get({i} + {j})", f"{i} * n",
            f"{i} * 6 + {j} * 3 + {k}", f"kg.where({i} > {j}, {i}, -1)", f"{i} * {j}", f"{i} + n",
        ]  # fmt: skip
        return self.draw.choice(forms) if self.draw.random() < 0.6 else i

    def value(self, axes, depth):
        """It has no axes but `axes`."""
        draw, kind = self.draw, self.draw.random()
        spare = [axis for axis in "ijkl" if axis not in axes]
        if not depth or kind < 0.1:
            name = draw.choice(list(self.ranks))
            at = ", ".join(self.index(axes) for _ in range(self.ranks[name]))
            return f"{name}.get({at}, fill={draw.choice(['0', '0', '0', '0.5', 'z[()]'])})"
        if kind < 0.45:
            over = draw.sample(spare if spare and draw.random() < 0.8 else "ijkl", 1) + spare[: draw.randint(0, 1)]
            inner = self.value(sorted({*axes, *over}), depth - 1)
            if draw.random() < 0.5:
                inner += " * " + self.value(sorted({*axes[:1], *over}), 0)
            template = draw.choice(ALONG)
            return f"kg.clip({template.format(inner, '(' + ', '.join(dict.fromkeys(over)) + ',)')}, -9.0, 9.0)"
        if kind < 0.55 and axes:
            return draw.choice(SCANS).format(self.value(axes, depth - 1), draw.choice(axes))
        return draw.choice(SMOOTH).format(
            self.value(axes, depth - 1), self.value(axes[draw.randint(0, 1) :], depth - 1)
        )

    def statement(self, name):
        draw = self.draw
        axes, made = draw.sample("ijkl", draw.randint(1, 3)), [other for other in self.ranks if other not in "ab"]
        if made and draw.random() < 0.5:
            name = draw.choice(made)
            at = [self.index(axes) for _ in range(self.ranks[name])]
            used = sorted(set(re.findall(r"\b[ijkl]\b", " ".join(at))))
            mode = draw.choice(["set", "add", "add", "max", "min"])
            if mode == "set":
                # Which of several points wins is not defined, so each position gets one.
                used = draw.sample("ijkl", len(at))
                at = [draw.choice([f"{axis}", f"2 * {axis} + 1", f"3 - {axis}"]) for axis in used]
            inside = " & ".join(f"(({x}) >= 0) & (({x}) < {name}.shape[{d}])" for d, x in enumerate(at))
            value = self.value(used, 2)
            self.lines.append(f'kg.scatter({name}, ({", ".join(at)},), {value}, op="{mode}", where={inside})')
            return
        groups = [f"({axes[0]}, {axes[1]})", *axes[2:]] if len(axes) > 1 and draw.random() < 0.3 else axes
        self.lines.append(f"{name} = ({self.value(axes, draw.randint(1, 3))}).order({', '.join(groups)})")
        self.ranks[name] = len(groups)

    def source(self):
        for name in "uvw"[: self.draw.randint(1, 3)]:
            self.statement(name)
        self.lines.append(f"return {', '.join(list(self.ranks)[2:][-2:])}")
        return HEADING + "".join(f"    {line}\n" for line in self.lines)


def check_smooth(draw, seed, device):
    writer, data = Writer(draw), np.random.default_rng(seed)
    source = writer.source()
    floats = [np.asarray(data.standard_normal(shape), np.float32) for shape in (*writer.shapes.values(), ())]
    args = [*floats, data.integers(-1, 6, 7).astype(np.int32), 0.7, int(data.integers(-1, 3))]
    try:
        return check(load(source)["program"], args, data, device)
    except Exception as error:
        error.add_note(f"seed {seed}, shapes {writer.shapes}\n{source}")
        raise


@settings(
    max_examples=30 * SCALE, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.randoms(use_true_random=False), st.integers(0, 1000))
def test_smooth_kernels_that_hypothesis_draws(draw, seed):
    check_smooth(draw, seed, None)


@pytest.mark.parametrize("name", TARGETS)
def test_numbered_smooth_kernels_in_the_simulator(name):
    seeds = range(list(TARGETS).index(name), 3 * SCALE * len(TARGETS), len(TARGETS))
    assert sum(check_smooth(random.Random(seed), seed, open_device(name)) for seed in seeds)


class Hosts(Data):
    """NumPy arrays, whose floats are never whole, so that few of them sit on a kink."""

    def tensor(self, dtype, shape, most=None, view="dense"):
        if dtype == "f32":
            return np.asarray(self._random.uniform(-1, 1, shape) * min(most or 3, 3), np.float32)
        return self._elements(dtype, shape, most)


def check_general(seed):
    """A program of the whole language. False if it has no gradient to compare."""
    source = re.sub(r"\bb?f16\b", "f32", generate(random.Random(seed), False))
    if re.search(r"^ *(for|while) ", source, re.MULTILINE) or 'tensor("f32"' not in source:
        return False
    module = load(source)
    sizes = min(module["CALLS"], key=lambda sizes: (0 in sizes, math.prod(sizes)))
    if math.prod(sizes) > 5000:
        return False
    try:
        return check(module["program"], module["arguments"](Hosts(None, seed), *sizes), np.random.default_rng(seed))
    except kg.BoundsError:
        return False
    except Exception as error:
        if isinstance(error, kg.Error) and re.search("cannot be derived|cannot be overwritten", error.message):
            return False
        error.add_note(f"seed {seed}, sizes {sizes}\n{source}")
        raise


def test_a_wrong_gather_is_noticed(monkeypatch):
    conditions = Inversion.conditions
    monkeypatch.setattr(Inversion, "conditions", lambda self: conditions(self)[1:])
    with pytest.raises(AssertionError, match=", not "):
        sum(check_smooth(random.Random(seed), seed, None) for seed in range(40))


def test_programs_of_the_whole_language():
    assert sum(map(check_general, range(600 * SCALE))) >= 8 * SCALE
