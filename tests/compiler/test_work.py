"""No silent cliffs: a plan does about the work of its formula, or else the call is warned of."""

import dataclasses
import math
import random
from unittest import mock

import numpy as np
import pytest

import kgen as kg
from kgen.arrays.kernels import last_plan
from kgen.compiler.estimates.formula import costs_of
from kgen.runtime.device import from_backend
from kgen.runtime.launch.facts import extents_of
from kgen.runtime.simulator import SimulatorBackend, arithmetic, tensor_core_target
from tests.programs.running import load
from tests.support.spread import THOROUGH

MOST_FACTOR = 16
"""Tiles overhang by up to two along each of two axes, and repeats are warned of from four times on."""
EXTENTS = (3, 17, 24, 40, 64, 70)
MOST_POINTS = 300_000


class Formula:
    """Draws a kernel of products, differences, sums, running sums, temporaries and loops, in which each step counts."""

    def __init__(self, seed):
        self._draw = draw = random.Random(seed)
        self.extents = {}
        while not self.extents or not 20_000 < math.prod(self.extents.values()) <= MOST_POINTS:
            self.extents = {axis: draw.choice(EXTENTS) for axis in "abcd"}
        self.shapes, self._lines, self._values = [], [], []
        for _ in range(draw.randrange(3, 7)):
            self._values.append(self._step())
        name, axes = self._values[-1]
        while len(axes) > 2:
            name, axes = self._reduced(name, axes)
        parameters = ", ".join(f"x{n}" for n in range(len(self.shapes)))
        heads = [f"{axis} = kg.arange({extent})" for axis, extent in self.extents.items()]
        body = [*heads, *self._lines, f"return {name}.order({', '.join(axes)})"]
        self.source = f"import kgen as kg\n@kg.kernel\ndef program({parameters}):\n" + "".join(
            f"    {line}\n" for line in body
        )

    def _named(self, text, axes):
        self._lines.append(f"v{len(self._lines)} = {text}")
        return f"v{len(self._lines) - 1}", sorted(axes)

    def _load(self, axes):
        self.shapes.append([self.extents[axis[0]] for axis in axes])
        return f"x{len(self.shapes) - 1}[{', '.join(axes)}]"

    def _operand(self):
        if self._values and self._draw.random() < 0.4:
            return self._draw.choice(self._values)
        axes = self._draw.sample("abcd", 2)
        return self._load(axes), axes

    def _reduced(self, text, axes):
        over = self._draw.choice(axes)
        return self._named(f"kg.sum({text}, over={over})", set(axes) - {over})

    def _step(self):
        draw = self._draw
        (left, left_axes), (right, right_axes) = self._values[-1] if self._values else self._operand(), self._operand()
        text, axes = f"({left} {draw.choice('*-*')} {right})", sorted({*left_axes, *right_axes})
        kind = draw.choice(["map", "sum", "sum", "centre", "scan", "stencil", "tiles", "range"])
        along = draw.choice(axes)
        if kind == "sum" and len(axes) > 1:
            return self._reduced(text, axes)
        if kind == "centre":
            return self._named(f"{text} - kg.sum({text}, over={along})", axes)
        if kind == "scan":
            return self._named(f"kg.cumsum({text}, over={along})", axes)
        if kind == "stencil" and len(axes) < 4:
            made, _ = self._named(f"{text}.order({', '.join(axes)})", axes)
            places = (", ".join(f"{a} + {step}" if a == along else a for a in axes) for step in (-1, 1))
            return self._named(" - ".join(f"{made}.get({place}, fill=0)" for place in places), axes)
        if kind in ("tiles", "range") and len(axes) < 3:
            counter, other = draw.sample([axis for axis in "abcd" if axis not in axes], 2)
            score = f"kg.sum({text} * {self._load([counter + '_', along])}, over={along})"
            term = f"{score} * {self._load([counter + '_', other])}"
            total, _ = self._named("0.0", [])
            loop = "kg.tiles" if kind == "tiles" else "range"
            self._lines.append(f"for {counter}_ in {loop}({self.extents[counter]}):")
            self._lines.append(f"    {total} += " + (f"kg.sum({term}, over={counter}_)" if kind == "tiles" else term))
            return total, sorted({*axes, other} - {along})
        return self._named(text, axes)


def one_unit_device():
    """A device so small that these calls are large for it."""
    target = tensor_core_target()
    sizes = dataclasses.replace(target.machine.sizes, large_call=1, worth_warning=0)
    machine = dataclasses.replace(target.machine, sizes=sizes, clock=1e7, memory_bandwidth=2e8, cache_bandwidth=3e8)
    limits = dataclasses.replace(target.limits, compute_units=1)
    return from_backend(SimulatorBackend(dataclasses.replace(target, machine=machine, limits=limits)))


def simulated_work(kernel, arguments):
    """The float additions and multiplications that all threads do in one call."""
    compute, total = arithmetic.compute, 0

    def counted(node, args, mask, batch):
        nonlocal total
        if node.type == kg.f32 and node.op in ("add", "sub", "mul", "fma"):
            threads = math.prod(batch.shape) if mask is None else np.broadcast_to(mask, batch.shape).sum()
            total += int(threads) * (2 if node.op == "fma" else 1)
        return compute(node, args, mask, batch)

    with one_unit_device() as device, mock.patch.object(arithmetic, "compute", counted):
        arrays = [kg.asarray(x) for x in arguments]
        kernel(*arrays)
        device.synchronize()
    values = extents_of({f"x{n}": array._layout for n, array in enumerate(arrays)})
    return total, costs_of(last_plan(kernel).function, values).flops


@pytest.mark.filterwarnings("ignore::kgen.PerformanceWarning")
@pytest.mark.parametrize("seed", range(1000 if THOROUGH else 40))
def test_a_plan_does_about_the_work_of_its_formula_or_warns(seed):
    formula = Formula(seed)
    kernel = load(formula.source)["program"]
    done, needed = simulated_work(kernel, [np.zeros(shape, np.float32) for shape in formula.shapes])
    assert done >= needed / 4, "the count misses work"
    assert done <= MOST_FACTOR * needed or last_plan(kernel).warnings, (done / needed, formula.source)


def repeated_terms(x, ruler):
    i, k = kg.axes(2)
    j = kg.arange(ruler.shape[0])
    sums = kg.sum(x[i, k], over=(j, k)).order(i)
    return sums, kg.any(x[i, k] > 0, over=(j, k)).order(i), kg.all(x[i, k] > 0, over=j).order(i, k)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("repeats", [0, 1, 2**20])
def test_a_reduction_does_not_loop_over_an_axis_that_its_term_lacks(device, dtype, repeats):
    x = np.array([[1, -2, 3], [0, -1, -5], [4096, 4096, 1]], dtype)
    kernel = kg.kernel(repeated_terms, shapes="uniform")
    found = kernel(kg.asarray(x, device=device), kg.asarray(np.zeros(repeats, np.uint8), device=device))
    answers = x.sum(1, dtype) * dtype(repeats), (x > 0).any(1) & (repeats > 0), (x > 0) | (repeats == 0)
    for result, answer in zip(found, answers, strict=True):
        np.testing.assert_array_equal(result.numpy(), answer)
    assert device.name == "cpu" or last_plan(kernel).seconds < 1e-4
