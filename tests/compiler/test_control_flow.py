"""Branches, and loops that elements leave on their own."""

import os
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kgen as kg
from kgen.arrays.kernels import last_plan
from kgen.ir.nodes import walk
from kgen.ir.thread import is_shared
from kgen.runtime.device import steered
from tests.programs import scalars
from tests.programs.devices import TARGETS, open_device
from tests.support.frontend_support import ints
from tests.support.judges import judge

RNG = np.random.default_rng(0)
SCALE = 10 if os.environ.get("KGEN_THOROUGH") == "1" else 1


def shaders_of(kernel):
    return [dispatch.shader for dispatch in last_plan(kernel).dispatches()]


def nodes_in_branches(shader):
    return [inner for node in walk(shader.body) if node.op == "if" for inner in walk(node.body)]


def test_random_control_flow_means_what_it_does_in_python():
    names = [*["cpu"] * len(TARGETS), *TARGETS]
    for seed in range(len(names) * 2 * SCALE):
        source = scalars.generate(random.Random(seed))
        wrong = scalars.disagreement(source, open_device(names[seed % len(names)]), seed)
        assert wrong is None, f"program {seed}: {wrong}\n\n{source}"


def test_an_arm_that_is_not_taken_has_no_effect(anywhere):
    @kg.kernel
    def gather(table, ids, out, count):
        (i,) = kg.axes(1)
        value = -1.0
        if ids[i] < 0:
            count[0] += 1
        elif ids[i] < table.shape[0] and table[ids[i]] > 1:
            value = out[ids[i]] = table[ids[i]]
        return value.order(i)

    table, ids, out, count = np.float32([1, 2, 3]), ints(2, -5, 7, 0, -1), np.zeros(3, np.float32), ints(0)
    assert_array_equal(gather(table, ids, out, count), [3, -1, -1, -1, -1])
    assert_array_equal(out, [0, 0, 3])
    assert count[0] == 2
    assert_array_equal(gather(table[:0], ids, out[:0], count), [-1] * 5)


def test_an_arm_that_is_taken_is_still_checked(anywhere):
    @kg.kernel
    def gather(table, ids):
        (i,) = kg.axes(1)
        return (table[ids[i]] if ids[i] >= 0 else 0.0).order(i)

    with pytest.raises(kg.BoundsError, match="index 3 is outside dimension 0 of table, whose extent is 3, at i=2"):
        gather(np.float32([1, 2, 3]), ints(0, -9, 3))


def test_a_load_from_before_an_arm_is_checked_everywhere(anywhere):
    @kg.kernel
    def gather(table, ids):
        (i,) = kg.axes(1)
        is_wanted = ids[i] < 3
        if is_wanted:
            pass
        found = table[ids[i]]
        return (kg.sin(kg.exp(found)) if is_wanted else 0.0).order(i)

    with pytest.raises(kg.BoundsError):
        gather(np.float32([1, 2, 3]), ints(0, 3))


def test_a_reduction_in_an_arm_covers_all_of_its_axis(anywhere):
    @kg.kernel
    def shares(x, ids):
        (i,) = kg.axes(1)
        return (x[i] / kg.sum(x[ids[i]], over=i) if x[i] > 1 else 0.0).order(i)

    x = np.float32([1, 2, 5])
    assert_allclose(shares(x, ints(2, 1, 0)), [0, 2 / 8, 5 / 8])
    with pytest.raises(kg.BoundsError):
        shares(x, ints(9, 1, 0))


def test_a_reduction_in_an_arm_is_checked_only_for_the_rows_that_take_it(anywhere):
    @kg.kernel
    def totals(table, ids, x):
        r, c = kg.axes(2)
        total = 0
        if r < table.shape[0]:  # noqa: SIM102
            if x[r, c] > 0:
                total = kg.sum(table[2 * r, ids[c]] + ids[ids[c]], over=c)
        return total.order(r, c)

    found = totals(np.int32([[10, 20]]), ints(1, 0, 1), np.int32([[1, 0, 0], [1, 1, 1]]))
    assert_array_equal(found, [[51, 0, 0], [0, 0, 0]])


@pytest.mark.parametrize("columns", [3, 700])
def test_rows_take_their_own_arms_around_reductions(anywhere, columns):
    @kg.kernel
    def normalise(x, wanted):
        r, c = kg.axes(2)
        y = x[r, c]
        if wanted[r]:
            e = kg.exp(y - kg.max(y, over=c))
            y = e / kg.sum(e, over=c)
        return y.order(r, c)

    x, wanted = RNG.standard_normal((9, columns), np.float32), np.arange(9) % 3 == 0
    softmax = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    assert_allclose(normalise(x, wanted), np.where(wanted[:, None], softmax, x), rtol=2e-5)


def test_only_a_costly_arm_is_a_branch_in_the_shader():
    @kg.kernel
    def choose(x, *, arm):
        (i,) = kg.axes(1)
        return (arm(x[i]) if x[i] > 0 else x[i]).order(i)

    x = np.linspace(-2, 2, 256, dtype=np.float32)
    with open_device("webgpu"):
        assert_allclose(choose(x, arm=lambda v: kg.exp(kg.erf(v) * kg.tanh(v)))[:128], x[:128])
        (shader,) = shaders_of(choose)
        assert {node for node in walk(shader.body) if node.op == "exp"} <= set(nodes_in_branches(shader))
        choose(x, arm=lambda v: v * 3)
        assert not any(node.op == "mul" and node.dtype == kg.f32 for node in nodes_in_branches(*shaders_of(choose)))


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


def test_a_scalar_chooses_without_compiling_again(anywhere):
    @kg.kernel
    def scale(x, doubles):
        (i,) = kg.axes(1)
        if doubles:
            assert x.shape[0] == 2, "only pairs are doubled"
            x[i] = 2 * x[i]

    x = np.float32([1, 2])
    scale(x, True), scale(x, False)
    assert x.tolist() == [2, 4] and scale.cache_info().misses == 1
    scale(np.float32([1]), False)
    with pytest.raises(kg.ShapeError, match="only pairs"):
        scale(np.float32([1]), True)


def test_an_arm_that_is_not_taken_gives_no_gradient(anywhere):
    def pieces(x, total, root):
        if x <= 0:
            return x * 3
        slope = kg.sqrt(x) + total + root
        if x > 5:
            return slope * 2
        return slope

    @kg.kernel
    def piecewise(x, rows, w):
        i, k = kg.axes(2)
        return pieces(x[i], kg.sum(kg.sqrt(rows[i, k]), over=k), kg.sqrt(w[0])).order(i)

    def gradients(*arrays):
        tracked = [kg.asarray(np.float32(array), requires_grad=True) for array in arrays]
        piecewise(*tracked).sum().backward()
        return [array.grad.numpy().tolist() for array in tracked]

    assert gradients([-4, 4, 16], [[-1], [1], [4]], [1]) == [[3, 0.25, 0.25], [[0], [0.5], [0.5]], [1.5]]
    assert gradients([-4, 0], [[-1], [0]], [-1]) == [[3, 3], [[0], [0]], [0]]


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


def test_a_reduction_that_is_read_at_a_position_in_an_arm_still_covers_its_axis(anywhere):
    @kg.kernel
    def first_column(x, ids):
        (i,), j = kg.axes(1), kg.arange(x.shape[1])
        totals = kg.sum(x[ids[i], j], over=i)
        return (totals.at(j, 0) if ids[i] > 0 else 0).order(i)

    assert_array_equal(first_column(np.int32([[1, 9], [2, 9], [4, 9]]), ints(0, 2, 1)), [0, 7, 7])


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


def test_structs_are_ordered_item_by_item(anywhere):
    def ranked(a, b):
        flags = ((a, b) < (1, 1)) + 2 * ((a, (b,)) >= (1, (1,), 0))
        return flags + 4 * min((a, b, 1), (b, 1, 2))[2] + 16 * max([a], [b])[0]

    @kg.kernel
    def each(x):
        i, j = kg.axes(2)
        return ranked(x[i], x[j]).order(i, j)

    assert_array_equal(each(ints(0, 1, 2)), [[ranked(a, b) for b in range(3)] for a in range(3)])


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


def test_a_branch_skips_no_check(anywhere):
    @kg.kernel
    def gather(table, ids, x):
        (i,) = kg.axes(1)
        is_positive, y = x[i] > 0, 0.0
        if is_positive:
            y = 1.0
        found = table[ids[i]]
        if is_positive:
            y += kg.exp(kg.sin(kg.tanh(x[i]))) + found
        return y.order(i)

    x, ids = np.float32(np.arange(64) % 3 - 1), np.zeros(64, np.int32)
    assert_allclose(gather(np.float32([1]), ids, x), (x > 0) * (np.exp(np.sin(np.tanh(1))) + 2), rtol=1e-5)
    with pytest.raises(kg.BoundsError):
        gather(np.float32([1]), ids + 1, -abs(x))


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


def test_barriers_stay_in_control_flow_that_other_compilers_accept():
    @kg.kernel
    def settle(x, counts):
        r, c = kg.axes(2)
        v, rest, local = x[r, c], counts[r], kg.zeros((x.shape[0], 4))
        while kg.sum(v * v, over=c) > 1:
            v = kg.tanh(kg.sin(v)) / 2 if v > 0 else v / 2
        for t in range(rest):
            if local[r, t % 4] > 1:
                break
            local[r, (t + 1) % 4] = kg.atomic(x, (r, t % 2), 0.5, "max") + kg.atomic(counts, r, 1, "xor")
            kg.debug_print(t, where=t > 9)
        return v.order(r, c)

    with steered(open_device("webgpu"), choose=lambda schedules: min(1, len(schedules) - 1)):
        settle(np.ones((2, 300), np.float32), ints(2, 3))
    shaders = shaders_of(settle)
    loops = [node for shader in shaders for node in walk(shader.body) if node.op == "loop"]
    assert any(node.op == "barrier" for loop in loops for node in walk(loop.body))
    assert any(shader.private for shader in shaders)
    for shader in shaders:
        judge(shader)
