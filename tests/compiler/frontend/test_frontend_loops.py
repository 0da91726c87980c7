"""The language's loops: what they carry, and when they are unrolled."""

import math
from typing import NamedTuple

import numpy as np
import pytest

import kgen as kg
from kgen.ir.nodes import walk
from kgen.ir.tensor import carried
from tests.support.frontend_support import A, X, close, each, ints, ops, run, same, traced


def test_binary_search():
    def kernel(table, x):
        (i,) = kg.axes(1)
        low, high = 0, table.shape[0]
        while low < high:
            middle = (low + high) // 2
            below = table[middle] < x[i]
            low, high = kg.where(below, middle + 1, low), kg.where(below, high, middle)
        return low.order(i)

    table = np.sort(A.ravel())
    same(run(kernel, table, X), np.searchsorted(table, X), np.int32)
    assert traced(kernel, table, X).pinned == {}


def test_nested_while_loops():
    def kernel(x):
        (i,) = kg.axes(1)
        n, steps = x[i], 0
        while n > 1:
            while n % 2 == 0:
                n, steps = n // 2, steps + 1
            steps += n > 1
            n = kg.where(n > 1, 3 * n + 1, n)
        return steps.order(i)

    same(run(kernel, ints(1, 6, 27)), [0, 8, 111], np.int32)


@pytest.mark.parametrize("chunk", [1, 2, 100])
def test_tiles_with_loaded_bounds(chunk):
    def kernel(starts, columns, values, x):
        row = kg.arange(starts.shape[0] - 1)
        total, peak, transposed = 0, -kg.inf, kg.zeros(x.shape, kg.f32)
        for j in kg.tiles(starts[row], starts[row + 1]):
            total += kg.sum(values[j] * x[columns[j]], over=j)
            peak = kg.maximum(peak, kg.max(values[j], over=j))
            transposed[columns[j]] += values[j] * x[row]
        return total.order(row), peak.order(row), transposed

    dense = np.float32([[1, 0, 2], [0, 0, 0], [3, 4, 5]])
    args = ints(0, 2, 2, 5), ints(0, 2, 0, 1, 2), np.float32([1, 2, 3, 4, 5]), X[:3]
    total, peak, transposed = run(kernel, *args, chunk=chunk)
    close(total, dense @ X[:3]), close(peak, [2, -np.inf, 5]), close(transposed, X[:3] @ dense)


@pytest.mark.parametrize("chunk", [1, 3, 100])
def test_absent_positions_are_not_reduced_along_any_axis(chunk):
    def kernel(a):
        i = kg.arange(a.shape[0])
        sums, means = kg.zeros(a.shape[0], kg.f32), kg.zeros(a.shape[0], kg.f32)
        for j in kg.tiles(i + 1):
            sums[j] = kg.sum(a[i, j], over=i)
            means[j] = kg.mean(a[i, j], over=i)
        return sums, means

    sums, means = run(kernel, A, chunk=chunk)
    close(sums, np.tril(A).sum(0)[:5]), close(means, np.tril(A).sum(0)[:5] / np.arange(5, 0, -1))


def test_nested_tiles():
    def kernel(x):
        total = 0.0
        for j in kg.tiles(x.shape[0]):
            inner = 0.0
            for k in kg.tiles(j):
                inner += kg.sum(x[k], over=k)
            total += kg.sum(inner * x[j], over=j)
        return total

    close(run(kernel, X), np.tril(np.outer(X, X), -1).sum())


def test_a_range_whose_bounds_have_axes():
    def kernel(counts):
        (i,) = kg.axes(1)
        total, seen = 0, kg.zeros(4, kg.i32)
        for t in range(counts[i], 0, -1):
            total += t
            seen[t] += 1
        return total.order(i), seen

    total, seen = run(kernel, ints(3, 0, 2, dtype=np.uint32))
    assert (list(total), list(seen)) == ([6, 0, 3], [0, 2, 2, 1])


def test_loads_are_not_shared_across_the_rounds_of_a_loop():
    def kernel(x, steps):
        (i,) = kg.axes(1)
        first = x[i]
        for _ in range(steps):
            x[i] = x[i] * 2
        return (x[i] + first).order(i)

    close(run(kernel, X.copy(), 3), 9 * X)


class Pair(NamedTuple):
    a: object
    b: object


def carrying(x, steps, *, literal):
    (i,) = kg.axes(1)
    late, later, pair, items, table, count = 0, 0, Pair(x[i], 1), [1, [x[i], 0]], {"k": 0.0}, 0
    scratch = x

    def bump():
        nonlocal count
        count += 2

    for t in range(steps if literal is None else literal):
        later, late = late, x[i] * t
        pair = Pair(pair.b, pair.a + 2.0**-t)
        items[1][1] += items[1][0]
        table["k"] += later
        scratch = [0]
        scratch.append(t)
        scratch[0] += scratch[1]
        bump()
    return [(v + 0 * x[i]).order(i) for v in (later, *pair, items[1][1], table["k"], count)]


@pytest.mark.parametrize("steps", [0, 1, 5, 12])
def test_a_loop_carries_whatever_it_assigns(steps):
    late = later = a = total = table = np.zeros(11)
    a, b = X, 1 + late
    for t in range(steps):
        later, late, a, b, total = late, X * t, b, a + 2.0**-t, total + X
        table = table + later
    for literal in None, steps:
        close(run(carrying, X, steps, literal=literal), [later, a, b, total, table, np.full(11, 2 * steps)])
    assert ops(carrying, X, steps, literal=steps)["range"] == (steps > 8)


def test_a_list_that_is_rebound_and_changed_in_place():
    def kernel(n):
        state = [0, 1]
        for _ in range(n):
            state[0] += state[1]
            state = state[::-1]
        return state

    assert run(kernel, 10) == [55, 89]


def test_what_a_loop_does_not_need_is_not_carried():
    def kernel(a, steps):
        r, c = kg.axes(2)
        v = a[r, c]
        total = kg.sum(v, over=(r, c))
        for _ in range(steps):
            v = a[r, 0] * total
            total = kg.max(v, over=r)
        return total

    (loop,) = (node for node in walk(traced(kernel, A, 2).function.body) if node.op == "range")
    assert [param.name for param in carried(loop)] == ["total"] and not loop.axes


def test_an_index_that_a_loop_changes_binds_no_extent():
    def kernel(x, jumps, steps):
        (i,) = kg.axes(1)
        where = i
        for _ in range(steps):
            where = jumps[where]
        return (x[i] * 0 + where).order(i)

    close(run(kernel, X[:2], ints(1, 2, 0), 2), [2, 0])


WEIGHTS = tuple(range(1, 13))


def indexes_a_tuple(x):
    total = 0
    for t in range(12):
        total += WEIGHTS[t] * x[0]
    return total


def branches(x):
    total = 0
    for t in range(20):
        if t == 12:
            break
        total += (t + 1) * x[0]
    return total


def appends(x):
    terms = []
    for t in range(12):
        terms.append((t + 1) * x[0])
    return sum(terms)


def needs_the_result(x):
    size, value = 0, 0.0
    for t in range(12):
        size, value = size + t + 1, x[0]
    return kg.sum(value, over=kg.arange(size))


def bounds_an_inner_loop(x):
    total = 0
    for t in range(12):
        for s in range(t, t + 1):
            total += WEIGHTS[s] * x[0]
    return total


def rebinds_a_tensor(x):
    i, y = kg.arange(1), kg.zeros(1, kg.f32)
    for t in range(12):
        y = (y[i] + (t + 1) * x[0]).order(i)
    return y[0]


def calls_plain_python(x):
    product = 1
    for k in range(1, 20):
        product *= k
    return product // math.factorial(19) * 78 * x[0]


@pytest.mark.parametrize(
    "kernel",
    [indexes_a_tuple, branches, appends, needs_the_result, bounds_an_inner_loop, rebinds_a_tensor, calls_plain_python],
)
def test_a_literal_range_is_unrolled_when_it_must_be(kernel):
    close(run(kernel, X), 78 * X[0])
    assert "range" not in ops(kernel, X)


@pytest.mark.parametrize("rounds", [3, 10])
def test_a_counter_never_counts_from_the_end(rounds):
    def kernel(x):
        total = 0
        for t in range(rounds):
            total += x[t - 1]
        return total

    with pytest.raises(kg.BoundsError):
        run(kernel, X)


def test_a_while_over_extents_is_unrolled_when_it_must_be():
    def kernel(x):
        width = x.shape[0]
        while width > 1:
            i = kg.arange(width // 2)
            x[i] += x[i + width // 2]
            width //= 2
        return x[0]

    close(run(kernel, X[:8].copy()), X[:8].sum())
    assert traced(kernel, X[:8]).pinned == {"x.shape0": 8}


def _walrus(x):
    n = 0
    while (v := x - n) > 0:
        n += 2
    return v


def _walrus_with_exits(x):
    n = 0
    while (pair := (x - n, n > 2))[0] > 0 and n < 6:
        n += 2
        if x == 3:
            break
        if x == 4:
            pair = (50, False)
            continue
        if x == 5:
            return -7
    else:
        n += pair[0]
    return pair[0] * 100 + pair[1] * 10 + n


def _walrus_in_an_arm_and_a_loop(x):
    total = 0
    for t in range(x):
        if t % 2:
            rest = x + t
            while (half := rest // 2) > 2:
                rest = half
        else:
            half = 9
        total = total * 3 + half
    return total


def _walrus_of_a_number(x):
    n = 0
    while x > (v := n * 0.5):
        n += 3
    return int(v * 2)


@pytest.mark.parametrize("f", [_walrus, _walrus_with_exits, _walrus_in_an_arm_and_a_loop, _walrus_of_a_number])
def test_what_the_condition_of_a_while_always_binds_outlives_it(f):
    x = ints(*range(-2, 12))
    same(run(each, x, f=f), ints(*map(f, x.tolist())))


def _counts_halvings(x):
    n, rounds = x.shape[0], 0
    while (n := n // 2) > 0:
        rounds += 1
    return rounds * 100 + n


def _halves_to_a_new_name(x):
    n = x.shape[0]
    while (half := n // 2) > 2:
        n = half
    return half


def _must_be_unrolled(x):
    k, total = 0, 0
    while (k := k + 1) < x.shape[0]:
        total += math.factorial(k)
    return total * 100 + k


def _pops_in_its_condition(x):
    stack, rounds = [99, 9, 5, 3, 0], 0
    while stack.pop() < x.shape[0]:
        rounds += 1
    return rounds * 100 + len(stack)


@pytest.mark.parametrize("size", [1, 4, 11])
@pytest.mark.parametrize("kernel", [_counts_halvings, _halves_to_a_new_name, _must_be_unrolled, _pops_in_its_condition])
def test_a_condition_on_shapes_takes_effect_once_a_round(kernel, size):
    assert run(kernel, X[:size]) == kernel(X[:size])


@pytest.mark.parametrize("size", [1, 4, 11])
def test_a_while_on_shapes_with_a_walrus_may_append(size):
    def kernel(x):
        n, halves = x.shape[0], []
        while (n := n // 2) > 0:
            halves.append(n)
        return sum(halves) * 100 + len(halves) + n

    assert run(kernel, X[:size]) == kernel(X[:size])
