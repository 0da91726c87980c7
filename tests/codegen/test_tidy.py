"""Functions, vectors and inlining change no result. SPIR-V is written from the scalar code, so it is the reference."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kgen.codegen.wgsl import print_wgsl
from kgen.compiler.numerics import Numerics
from kgen.compiler.numerics.terms import Term
from kgen.ir.target import PROFILES
from kgen.ir.types import f32, i32
from tests.support.routes import Program, Route
from tests.support.spread import THOROUGH

THREADS, LANES = 4, range(4)
every_printer = pytest.mark.parametrize("route", [Route("wgsl", "wgpu"), Route("glsl", "vulkan")], ids=str)


class Drawn:
    """A random program on rows of four integers. Its lanes are mostly alike, but sometimes cross or differ."""

    def __init__(self, seed):
        self.draw, self.p = random.Random(seed), Program(threads=THREADS)
        p = self.p
        self.numerics = Numerics(p, PROFILES["webgpu"])
        self.source = p.buffer(np.random.default_rng(seed).integers(-50, 50, 64).astype(np.int32))
        self.out, self.cells = p.output(4 * THREADS), p.shared(i32, 4 * THREADS)
        self.own = [p.op("add", p.op("mul", p.thread, 4), n) if n else p.op("mul", p.thread, 4) for n in LANES]
        self.rows = [self.own]
        for place in self.own:
            p.store(self.cells, place, place)
        self.totals = [p.var(self.own[0], "total") for _ in LANES]
        self.steps(14, depth=0)
        for place, variable, a, b in zip(self.own, self.totals, self.rows[-1], self.row(), strict=True):
            p.store(self.out, place, p.op("add", p.op("xor", p.get(variable), a), b))

    def row(self):
        row, kind = self.draw.choice(self.rows[-5:]), self.draw.random()
        if kind < 0.1:
            return [row[0]] * 4
        if kind < 0.2:
            return self.draw.sample(row, 4)
        if kind < 0.3:
            return [self.draw.choice(self.draw.choice(self.rows)) for _ in LANES]
        return row

    def conditions(self):
        return [self.p.op("lt", a, b) for a, b in zip(self.row(), self.row(), strict=True)]

    def steps(self, count, depth):
        for _ in range(count):
            kinds = [
                self.arithmetic,
                self.arithmetic,
                self.load,
                self.routine,
                self.chained,
                self.assign,
                self.exchange,
            ]
            self.draw.choice(kinds + [self.nested] * (depth < 2))(depth)

    def arithmetic(self, depth):
        p, op = self.p, self.draw.choice(["add", "sub", "mul", "min", "xor", "select"])
        triples = zip(self.conditions(), self.row(), self.row(), strict=True)
        self.rows.append([p.select(c, a, b) if op == "select" else p.op(op, a, b) for c, a, b in triples])

    def load(self, depth):
        guards = self.draw.choice([[None] * 4, self.conditions(), self.conditions()[:1] * 4])
        places = [self.p.op("and", a, 63) for a in self.row()]
        self.rows.append([self.p.load(self.source, *pair) for pair in zip(places, guards, strict=True)])

    def routine(self, depth):
        op = self.draw.choice(["floordiv", "mod"])
        pairs = zip(self.row(), self.row(), strict=True)
        self.rows.append([self.numerics.apply(op, i32, pair, [i32, i32]) for pair in pairs])

    def chained(self, depth):
        """Each lane uses the one before, so they are alike and yet cannot be a vector."""
        row = [self.row()[0]]
        for a in self.row():
            row.append(self.p.op("xor", row[-1], a))
        self.rows.append(row[1:])

    def assign(self, depth):
        p = self.p
        self.rows.append(list(map(p.get, self.totals)))
        pairs = list(zip(self.totals, self.row(), strict=True))
        for variable, value in pairs if self.draw.random() < 0.9 else pairs[:2]:
            p.set(variable, value)

    def exchange(self, depth):
        """Reads its own cells and then replaces them, so the loads must not move."""
        p = self.p
        self.rows.append([p.load(self.cells, place) for place in self.own])
        for place, value in zip(self.own, self.row(), strict=True):
            p.store(self.cells, place, value)
        if not depth:
            p.barrier()

    def nested(self, depth):
        p, outer = self.p, list(self.rows)
        rounds = p.op("and", self.row()[0], 3)
        with p.when(self.conditions()[0]) if self.draw.random() < 0.5 else p.count(p.int(0), rounds):
            self.steps(3, depth + 1)
            self.assign(depth)
        self.rows = outer


@every_printer
@pytest.mark.parametrize("seed", range(400 if THOROUGH else 12))
def test_random_programs_keep_their_results(route, seed):
    expected, drawn = Drawn(seed), Drawn(seed)
    assert_array_equal(route.run(drawn.p)[drawn.out], Route("spirv", "vulkan").run(expected.p)[expected.out])


def test_the_random_programs_do_become_vectors_and_calls():
    texts = [print_wgsl(Drawn(seed).p.finish()[0]) for seed in range(6)]
    assert all(any(part in text for text in texts) for part in ("var total = vec4i", "fn gather_", "fn floordiv4"))


@every_printer
def test_a_chain_of_multiply_adds_hides_no_old_value(route):
    p = Program(threads=1)
    x, out = p.load(p.buffer(np.float32([2])), p.thread), p.output(2, np.float32)
    total, seen = p.var(x, "total"), p.var(x, "seen")
    with p.count(p.int(0), p.int(2)):
        first = p.add("fma", f32, x, x, p.get(total))
        p.set(seen, p.get(total))
        p.set(total, p.add("fma", f32, x, x, first))
    for place, variable in enumerate([total, seen]):
        p.store(out, p.int(place), p.get(variable))
    assert route.run(p)[out].tolist() == [18, 10]


@every_printer
def test_a_value_that_waits_over_a_branch_is_declared_outside_it(route):
    p = Program(threads=2)
    out = p.output(2)
    with p.phase("First."):
        doubled = p.op("mul", p.thread, 2)
    with p.when(p.op("lt", p.builtin("group_x"), 1)):
        p.barrier()
    p.store(out, p.thread, doubled)
    assert route.run(p)[out].tolist() == [0, 2]


@every_printer
def test_what_decides_on_a_barrier_stays_out_of_vectors(route):
    """A browser would take it to differ between threads, as its neighbours do."""
    p = Program(threads=2)
    out = p.output(8)
    sources = [p.builtin("group_x"), p.thread, p.op("neg", p.thread), p.op("not", p.thread)]
    row = [p.op("xor", source, 2) for source in sources]
    with p.count(p.int(0), row[0]):
        p.barrier()
    for n, value in enumerate(row):
        p.store(out, p.op("add", p.op("mul", p.thread, 4), n), value)
    assert route.run(p)[out].tolist() == [2, 2, 2, -3, 2, 3, -3, -4]
    assert "agree" not in print_wgsl(p.finish()[0])


@every_printer
def test_a_routine_of_constants_is_a_function_with_no_parameters(route):
    p = Program(threads=1)
    out = p.output(1)
    value = p.op("xor", p.op("mul", p.op("add", p.int(2), 3), 4), 1)
    p.store(out, p.int(0), Term(p, value).as_routine("fixed").node)
    assert route.run(p)[out].tolist() == [21]
