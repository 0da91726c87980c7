"""Branches on data, and what holds for all control flow."""

import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kgen as kg
from kgen.arrays.kernels import last_plan
from kgen.ir.nodes import walk
from kgen.runtime.device import steered
from tests.programs import scalars
from tests.programs.devices import TARGETS, open_device
from tests.support.frontend_support import ints
from tests.support.judges import judge
from tests.support.plans import shaders_of
from tests.support.spread import THOROUGH

RNG = np.random.default_rng(0)
SCALE = 10 if THOROUGH else 1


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


def test_a_reduction_that_is_read_at_a_position_in_an_arm_still_covers_its_axis(anywhere):
    @kg.kernel
    def first_column(x, ids):
        (i,), j = kg.axes(1), kg.arange(x.shape[1])
        totals = kg.sum(x[ids[i], j], over=i)
        return (totals.at(j, 0) if ids[i] > 0 else 0).order(i)

    assert_array_equal(first_column(np.int32([[1, 9], [2, 9], [4, 9]]), ints(0, 2, 1)), [0, 7, 7])


def test_structs_are_ordered_item_by_item(anywhere):
    def ranked(a, b):
        flags = ((a, b) < (1, 1)) + 2 * ((a, (b,)) >= (1, (1,), 0))
        return flags + 4 * min((a, b, 1), (b, 1, 2))[2] + 16 * max([a], [b])[0]

    @kg.kernel
    def each(x):
        i, j = kg.axes(2)
        return ranked(x[i], x[j]).order(i, j)

    assert_array_equal(each(ints(0, 1, 2)), [[ranked(a, b) for b in range(3)] for a in range(3)])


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


def parsed(text, places, wanted):
    (i,) = kg.axes(1)
    value = 0
    if wanted[i]:
        if text[places[i]] == 45:
            value = -1
        elif text[places[i]] != 46:
            value = text[places[i]] - 48
    elif i % 2:
        value = 100 + text[places[i]]
    return value.order(i)


def test_arms_share_a_load_only_where_it_is_checked_anyway(gpu):
    text, wanted = np.int32([45, 46, 55]), np.array([True, True, True, True, False, False])
    kernel = kg.kernel(parsed)
    with gpu:
        np.testing.assert_array_equal(kernel(text, np.int32([0, 1, 2, 2, 99, 0]), wanted), [-1, 0, 7, 7, 0, 145])
        assert len([fault for fault in last_plan(kernel).faults if fault.bounds]) == 2
        for places in [0, 1, 99, 2, 0, 0], [0, 1, 2, 2, 0, 99]:
            with pytest.raises(kg.BoundsError, match="99"):
                np.asarray(kernel(text, np.int32(places), wanted))
