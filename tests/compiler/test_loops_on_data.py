"""Loops that elements leave on their own."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kgen as kg
from kgen.ir.nodes import walk
from kgen.ir.thread import is_shared
from kgen.runtime.device import steered
from tests.programs.devices import open_device
from tests.support.frontend_support import ints
from tests.support.judges import judge
from tests.support.plans import shaders_of

RNG = np.random.default_rng(0)


def test_a_break_saves_the_rounds_that_are_left(anywhere):
    @kg.kernel
    def first_multiple(x, wanted):
        (i,) = kg.axes(1)
        found = -1
        if wanted[i]:
            for t in range(1, 2**31 - 1):
                if t * x[i] % 7 == 1:
                    found = t
                    break
        return found.order(i)

    assert_array_equal(first_multiple(ints(1, 2, 3, 7), np.array([True, True, True, False])), [1, 4, 5, -1])


@pytest.mark.parametrize("rounds", [3, 30])
def test_effects_before_a_break_count_for_each_element_whether_or_not_the_loop_is_unrolled(anywhere, rounds):
    @kg.kernel
    def visit(x, visits, *, rounds):
        (i,) = kg.axes(1)
        for t in range(rounds):
            visits[0] += 1
            if t >= x[i]:
                break

    visits = ints(0)
    visit(ints(0, 1, 2, 2), visits, rounds=rounds)
    assert visits[0] == 1 + 2 + 3 + 3


def test_ragged_rows_write_their_own_entries(anywhere):
    @kg.kernel
    def sort_rows(starts, values):
        i = kg.arange(starts.shape[0] - 1)
        for j in range(starts[i], starts[i + 1]):
            values[j] *= i + 1
            k, held = j, values[j]
            while k > starts[i] and values[k - 1] > held:
                values[k] = values[k - 1]
                k -= 1
            values[k] = held

    starts, values = ints(0, 4, 4, 5, 11), RNG.integers(0, 99, 11, np.int32)
    want = np.concatenate([np.sort(row) * (i + 1) for i, row in enumerate(np.split(values, starts[1:-1]))])
    sort_rows(starts, values)
    assert_array_equal(values, want)


@pytest.mark.parametrize("size", [3, 100])
def test_a_while_reduces_what_it_carries(anywhere, size):
    @kg.kernel
    def shrink(x, steps):
        r, c = kg.axes(2)
        v, other = x[r, c] / kg.max(kg.abs(x[r, c]), over=(r, c)) * 64, x[r, c]
        while kg.sum(v * v, over=c) > 1:
            v, other = v / 2, v
            steps[r] += 1
        return (v + other).order(r, c)

    x, steps = RNG.integers(1, 9, (5, size)).astype(np.float32) * 2 ** np.float32(np.arange(5))[:, None], ints(*[0] * 5)
    x[2, 1] = 131  # No row's norm is this prime times a power of two, where a rounding would decide the last round.
    start = x / x.max() * 64
    rounds = np.ceil(np.log2(np.linalg.norm(start, axis=1)))
    assert_allclose(shrink(x, steps), 3 * start / 2 ** rounds[:, None], rtol=1e-6)
    assert_array_equal(steps, rounds)


def relax(u, *, most):
    i = kg.arange(u.shape[0] - 2)
    change = kg.inf
    for _ in range(most) if most else ():
        if change < 0.01:
            break
        new = (u[i] + u[i + 2]) / 2
        change, u[i + 1] = kg.max(kg.abs(new - u[i + 1]), over=i), new
    while not most and change >= 0.01:
        new = (u[i] + u[i + 2]) / 2
        change, u[i + 1] = kg.max(kg.abs(new - u[i + 1]), over=i), new


@pytest.mark.parametrize("most", [None, 40])
def test_rounds_that_depend_on_each_other_run_until_they_converge(anywhere, most):
    u = np.float32([1, 0, 0, 0, 0, 0])
    want, change = u.copy(), 1
    while change >= 0.01:
        new = (want[:-2] + want[2:]) / 2
        change, want[1:-1] = abs(new - want[1:-1]).max(), new
    kg.kernel(relax)(u, most=most)
    assert_array_equal(u, want)


def test_a_loop_that_no_device_can_run_is_refused_with_a_remedy_that_works():
    def drift(x, limits, *, most):
        (i,) = kg.axes(1)
        t = 0
        while not most and t < limits[i]:
            x[i], t = x.get(i + 1), t + 1
        for t in range(most):
            if t >= limits[i]:
                break
            x[i] = x.get(i + 1)

    kernel, limits, want, got = kg.kernel(drift), ints(2, 1, 3, 0), ints(1, 2, 3, 4), ints(1, 2, 3, 4)
    with kg.device("cpu"):
        kernel(want, limits, most=0)
    with open_device("webgpu"):
        with pytest.raises(kg.CompileError, match=r"(?s)may use what another stores in x,.*range\(most\).*break"):
            kernel(got, limits, most=0)
        kernel(got, limits, most=10)
    assert_array_equal(got, want)


@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("on_the_oracle")
def test_the_oracle_warns_where_rows_do_not_keep_to_their_own_entries():
    @kg.kernel
    def running_sums(starts, values, *, skip):
        i = kg.arange(starts.shape[0] - 1)
        for j in range(starts[i] + skip, starts[i + 1]):
            values[j] += values.get(j - 1)

    running_sums(ints(0, 2, 5), np.ones(5, np.int32), skip=1)
    with pytest.warns(RuntimeWarning, match="two elements of this loop use one position of values"):
        running_sums(ints(0, 2, 5), np.ones(5, np.int32), skip=0)


def test_a_loop_ends_at_a_bad_index(anywhere):
    @kg.kernel
    def lengths(links, firsts):
        (i,) = kg.axes(1)
        at, count = firsts[i], 0
        while at >= 0:
            at, count = links[at], count + 1
        return count.order(i)

    # A bad load gives 0, which here would lead back to it for ever.
    with pytest.raises(kg.BoundsError, match="index 9 is outside dimension 0 of links"):
        lengths(ints(9, -1), ints(1, 0))


@pytest.mark.parametrize("target", ["webgpu", "width-8", "tensor-cores"])
def test_a_loop_that_threads_share_ends_at_a_bad_index(target):
    @kg.kernel
    def walk_rows(links, firsts):
        r, c = kg.axes(2)
        at = firsts[r, c]
        while kg.max(at, over=c) >= 0:
            at = links[at] if at >= 0 else at
        return at.order(r, c)

    firsts = np.ones((1, 300), np.int32)
    firsts[0, 277] = 0
    device = steered(open_device(target), choose=lambda schedules: [s.threads > 1 for s in schedules].index(True))
    with device, pytest.raises(kg.BoundsError, match=r"index 9 is outside .* c=277"):
        walk_rows(ints(9, -1), firsts)
    (shader,) = (each for each in shaders_of(walk_rows) if any(node.op == "loop" for node in each.body.nodes))
    assert is_shared(next(node for node in shader.body.nodes if node.op == "loop"))
    if target == "webgpu":
        judge(shader)


@pytest.mark.parametrize("rounds", [None, 1000])
def test_what_every_round_assigns_outlives_a_loop_with_a_break(anywhere, rounds):
    @kg.kernel
    def odd_part(x, *, rounds):
        (i,) = kg.axes(1)
        if rounds:
            for shift in range(rounds):
                part = x[i] >> shift
                if part & 1:
                    break
        else:
            shift = 0
            while True:
                part = x[i] >> shift
                if part & 1:
                    break
                shift += 1
        return part.order(i), shift.order(i)

    assert_array_equal(odd_part(ints(1, 12, 40), rounds=rounds), [[1, 3, 5], [0, 2, 3]])
    if anywhere.limits:
        assert all(len(list(walk(shader.body))) < 200 for shader in shaders_of(odd_part))


@pytest.mark.usefixtures("on_the_oracle")
@pytest.mark.parametrize("skips", [False, True])
def test_what_a_loop_may_never_assign_does_not_outlive_it(skips):
    @kg.kernel
    def last(x, n, *, skips):
        (i,) = kg.axes(1)
        for t in range(5000 if skips else n):
            if skips and x[i] == t:
                break
            seen = x[i] + t
            if seen > 3:
                break
        return seen.order(i)

    with pytest.raises(kg.CompileError, match="seen is assigned only inside"):
        last(ints(0, 1), 0, skips=skips)


@pytest.mark.parametrize("step", [1, 3, -2])
def test_a_run_time_range_can_be_reversed(anywhere, step):
    def digits(start, stop):
        number = 0
        for t in reversed(range(start, stop, step)):
            number = number * 10 + t
        return number

    @kg.kernel
    def each(starts, stops):
        i, j = kg.axes(2)
        return digits(starts[i], stops[j]).order(i, j)

    bounds = range(8)
    assert_array_equal(each(ints(*bounds), np.uint32(bounds)), [[digits(a, b) for b in bounds] for a in bounds])


def test_a_picture_is_walked_in_patches_with_no_guard_left_in_its_loop(anywhere):
    @kg.kernel
    def depth(parents, nodes):
        y, x = kg.axes(2)
        at, count, channel = nodes[y, x], 0, kg.arange(2)
        while at > 0:
            at, count = parents[at], count + 1
        return (count + channel).order(y, x, channel)

    nodes = np.random.default_rng(0).integers(0, 64, (15, 31), np.int32)
    lengths = np.frexp(nodes)[1]
    assert_array_equal(depth(np.arange(64, dtype=np.int32) // 2, nodes), np.stack([lengths, lengths + 1], -1))
    for shader in shaders_of(depth) if anywhere.limits else ():
        assert "x: grid, tile 16 (t0 t1 t2 t5)" in shader.notes
        loop = next(node for node in shader.body.nodes if node.op == "loop")
        assert [len(node.args) for node in loop.body.nodes if node.op == "load"] == [1]


def test_a_while_reads_a_row_before_it_stores(anywhere):
    @kg.kernel
    def rotate(x, turns):
        r, c = kg.axes(2)
        left = turns[r]
        while left > 0:
            x[r, c], left = x[r, (c + 1) % x.shape[1]], left - 1

    x = np.arange(300, dtype=np.int32).reshape(3, 100)
    want = [np.roll(row, -turns) for row, turns in zip(x, (2, 0, 3), strict=True)]
    rotate(x, ints(2, 0, 3))
    assert_array_equal(x, want)


def test_an_inner_loop_reads_before_the_outer_one_stores(anywhere):
    @kg.kernel
    def spread(x, rounds):
        (i,) = kg.axes(1)
        total = 0 * i
        for _ in range(rounds[0]):
            left = i
            while left > 0:
                total, left = total + x[i], left - 1
            x[(i + 1) % x.shape[0]] += 1
        return total.order(i)

    assert_array_equal(spread(ints(5, 6, 7), ints(2)), [0, 13, 30])
