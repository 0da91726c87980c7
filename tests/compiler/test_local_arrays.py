"""Local arrays, and lists that take run-time indices."""


import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kgen as kg
from kgen.arrays.kernels import last_plan
from tests.support.frontend_support import ints
from tests.support.plans import shaders_of

RNG = np.random.default_rng(0)


def test_a_local_array_is_private(anywhere):
    @kg.kernel
    def leaves_below(children, roots):
        (p,) = kg.axes(1)
        stack = kg.empty((roots.shape[0], 8), kg.i32)
        stack[p, 0], top, total = roots[p], 1, 0
        while top > 0:
            top -= 1
            node = stack[p, top]
            if children[node, 0] < 0:
                total += node
                continue
            stack[p, top], stack[p, top + 1] = children[node, 0], children[node, 1]
            top += 2
        return total.order(p)

    children = np.array([[2 * n + 1, 2 * n + 2] if n < 7 else [-1, -1] for n in range(15)], np.int32)
    assert_array_equal(leaves_below(children, ints(0, 1, 6, 9)), [84, 34, 27, 9])
    if last_plan(leaves_below):
        (shader,) = shaders_of(leaves_below)
        assert [buffer.length for buffer in shader.private] == [8]
    with pytest.raises(kg.BoundsError, match="index 8 is outside dimension 1 of stack"):
        leaves_below(np.zeros((1, 2), np.int32), ints(0))


def test_a_local_array_may_be_filled_and_read_outside_loops(anywhere):
    @kg.kernel
    def commonest(votes):
        p, v = kg.axes(2)
        k = kg.arange(5)
        counts = kg.zeros((votes.shape[0], 5), kg.i32)
        counts[p, votes[p, v]] += 1
        return kg.argmax(counts[p, k], over=k).order(p)

    votes = RNG.integers(0, 5, (40, 9), np.int32)
    assert_array_equal(commonest(votes), [np.bincount(row).argmax() for row in votes])
    if last_plan(commonest):
        (shader,) = shaders_of(commonest)
        assert shader.private


def test_lists_and_tuples_take_run_time_indices(anywhere):
    @kg.kernel
    def smallest(x, picks):
        row, place = kg.arange(x.shape[0]), kg.arange(3)
        best = [kg.inf] * 3
        for j in range(x.shape[1]):
            at = 2
            if x[row, j] < best[at]:
                while at > 0 and best[at - 1] > x[row, j]:
                    best[at], at = best[at - 1], at - 1
                best[at] = x[row, j]
        scale, shift = ((1, 0), (2, 10), (3, 20))[picks[row]]
        return (kg.stack(best, place) * scale + shift * (1, -1)[row > 0]).order(row, place)

    x = np.float32([[5, 1, 4, 2, 3], [9, 8, 7, 6, 0]])
    assert_array_equal(smallest(x, ints(2, 1)), [[23, 26, 29], [-10, 2, 4]])
    with pytest.raises(kg.BoundsError, match="index -1 is outside a tuple, whose extent is 3, at row=1"):
        smallest(x, ints(0, -1))


@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("on_the_oracle")
def test_a_local_array_with_no_dimension_for_its_elements_warns():
    @kg.kernel
    def top_digit(x, *, is_own):
        (i,) = kg.axes(1)
        stack, own = kg.zeros((x.shape[0], 10) if is_own else 10, kg.i32), [i] * is_own
        rest, top = x[i], 0
        while rest > 0:
            stack[*own, top], top, rest = rest % 10, top + 1, rest // 10
        return stack[*own, top - 1].order(i)

    assert_array_equal(top_digit(ints(123, 45), is_own=True), [1, 4])
    with pytest.warns(UserWarning, match=r"same positions of stack.* use stack\[i, ...\]"):
        top_digit(ints(123, 45), is_own=False)


def test_local_arrays_stay_private_among_other_statements(anywhere):
    @kg.kernel
    def digits(x):
        (p,) = kg.axes(1)
        counts, lasts = kg.zeros((x.shape[0], 4), kg.i32), kg.zeros((x.shape[0], 3), kg.i32)
        rounds, rest = kg.zeros(1, kg.i32), x[p] - kg.min(x[p], over=p)
        while rest > 0:
            counts[p, rest % 4] += 1
            lasts[p, rest % 3], rest = rest, rest // 4
            rounds[0] += 1
        return kg.sum(counts[p, 1] * 100 + lasts[p, 2], over=p), rounds

    total, rounds = digits(ints(2, 7, 8))
    assert (total, rounds[0]) == (305, 4)
    if last_plan(digits):
        assert [len(shader.private) for shader in shaders_of(digits) if shader.private] == [2]
