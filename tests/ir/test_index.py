"""Whatever the index algebra simplifies or proves holds for plain integers, at every point of the variables' ranges."""

import itertools
import operator
import pickle

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kgen.ir import index
from kgen.ir.index import Expr, at_most, less, variable
from kgen.ir.nodes import Block, Node
from kgen.ir.tensor import Function
from kgen.ir.text import parse_function, print_function
from kgen.ir.types import i32

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

RANGES = [(0, 1), (0, 2), (0, 3), (0, 7), (1, 4), (2, 5), (-3, 2), (-5, -2), (6, 9)]
NUMBERS = [-8, -3, -1, 0, 1, 2, 2, 3, 4, 4, 6, 8, 12, 16]
OPS = [
    *[(op, op) for op in (operator.add, operator.add, operator.sub, operator.mul, operator.mul)],
    *[(operator.floordiv, np.floor_divide), (operator.mod, np.remainder)] * 2,
    (index.minimum, np.minimum),
    (index.maximum, np.maximum),
]


def world(random, steps=40):
    """Points that cover three variables, and pairs of an expression and its values at those points."""
    ranges = {name: random.choice(RANGES) for name in "xyz"}
    grid = np.array(list(itertools.product(*(range(low, high + 1) for low, high in ranges.values()))))
    pairs = [(variable(name, *ranges[name]), grid[:, n]) for n, name in enumerate(ranges)]
    for _ in range(steps):
        number = random.choice(NUMBERS)
        (a, x), (simplified, plain) = random.choice(pairs), random.choice(OPS)
        b, y = random.choice([random.choice(pairs), (Expr(number), np.full(len(grid), number))])
        if not (plain in (np.floor_divide, np.remainder) and b.low < 0) and len(f"{a}{b}") < 100:
            with np.errstate(divide="ignore"):
                pairs.append((simplified(a, b), plain(x, y)))
    return grid, [(expr, values) for expr, values in pairs if np.abs(values).max() < 10**6]


def at(expr, grid):
    """Evaluates over all points at once, apart from `Expr.evaluate`."""
    total = np.full(len(grid), expr.constant)
    for monomial, term in expr.terms:
        for atom in monomial:
            if atom.operator is None:
                values = grid[:, "xyz".index(atom.text)]
            else:
                function = {"//": np.floor_divide, "%": np.remainder, "min": np.minimum, "max": np.maximum}
                with np.errstate(divide="ignore"):
                    values = function[atom.operator](*(at(operand, grid) for operand in atom.operands))
            term = term * values
        total = total + term
    return total


worlds = st.randoms(use_true_random=True)


@seeded
@given(worlds)
def test_simplifying_keeps_values_ranges_and_divisors(random):
    grid, pairs = world(random)
    for expr, values in pairs:
        assert (at(expr, grid) == values).all(), expr
        assert expr.low <= values.min() and values.max() <= expr.high, expr
        assert not any(expr.divisible_by(n) and (values % n).any() for n in (2, 3, 4, 8)), expr
        point = random.randrange(len(grid))
        assert expr.evaluate(dict(zip("xyz", grid[point].tolist(), strict=True))) == values[point]


@seeded
@given(worlds)
def test_proofs_and_masks_hold(random):
    grid, pairs = world(random)
    for _ in range(40):
        (a, x), (b, y), shift = random.choice(pairs), random.choice(pairs), random.randint(-2, 2)
        assert not at_most(a + shift, b) or (x + shift <= y).all(), (a, b)
        mask = less(a + shift, b)
        assert ((mask if isinstance(mask, bool) else at(mask, grid) < 0) == (x + shift < y)).all(), (a, b)


@seeded
@given(worlds)
def test_substituting_a_narrower_value_keeps_values(random):
    grid, pairs = world(random)
    low, high = grid[:, 0].min().item(), grid[:, 0].max().item()
    inner, values = random.choice(pairs)
    moved = np.column_stack([np.clip(values, low, high), grid[:, 1:]])
    replacement = index.maximum(index.minimum(inner, high), low)
    for expr, _ in pairs:
        assert (at(expr.substitute({"x": replacement}), grid) == at(expr, moved)).all(), (expr, replacement)


@settings(seeded, max_examples=40)
@given(worlds)
def test_expressions_survive_text_and_pickling(random):
    exprs = [expr for expr, _ in world(random)[1]]
    function = Function("f", (), [], Block([Node("size", i32, attrs={"expr": expr}) for expr in exprs]), ())
    assert [node.attrs["expr"] for node in parse_function(print_function(function)).body.nodes] == exprs
    assert pickle.loads(pickle.dumps(exprs)) == exprs


@seeded
@given(worlds)
def test_expanding_remainders_keeps_values(random):
    grid, pairs = world(random)
    for expr, values in pairs:
        assert (at(index.without_remainders(expr), grid) == values).all(), expr


def test_an_index_that_is_put_together_again_loses_its_divisions():
    x, a, b = variable("x"), variable("a", 1, 9), variable("b", 1, 9)
    assert index.without_remainders(x // (a * b) * a * b + x // a % b * a + x % a) == x


def test_a_remainder_by_an_empty_extent_stays_zero():
    assert (variable("x") % (2 * variable("n")) % 2).evaluate({"x": 1, "n": 0}) == 0


def test_a_minimum_that_is_used_twice_is_not_taken_for_either_operand():
    least = index.minimum(variable("z", -3, 9), 3)
    assert not at_most(least, least * least * least)
    assert not at_most(least + 1, 9 * least * least)


def test_what_vector_loads_and_masks_rely_on():
    thread, lane, n, width = variable("t", 0, 255), variable("l", 0, 3), variable("n"), variable("w", 1)
    assert divmod(4 * thread + lane, 4) == (thread, lane)
    assert len({less(4 * thread + k, 4 * n) for k in range(4)}) == 1
    assert less(4 * thread + lane, 1024) is True
    assert at_most(index.minimum(n, width), width)
