"""A gradient is that of what ran, or an error: whichever store wins, wherever a chain is cut, however one writes."""

import collections
import itertools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kgen as kg
from kgen import nn, ops, optim
from kgen.arrays import deferred
from kgen.runtime.device import from_backend, steered
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target
from tests.programs.devices import open_device

pytestmark = pytest.mark.usefixtures("on_the_oracle")


def leaf(values, dtype=kg.f32):
    return kg.asarray(np.asarray(values), dtype, requires_grad=True)


@kg.kernel
def placed(w, ids):
    (i,) = kg.axes(1)
    out = kg.zeros(2)
    out[ids[i]] = w[i]
    return out


@kg.kernel
def through_an_owner(w, ids):
    """The contest is between integers, and only then decides a load."""
    i, j = kg.axes(1)[0], kg.arange(2)
    owner = kg.zeros(2, kg.i32)
    owner[ids[i]] = i
    return w[owner[j]].order(j)


@kg.kernel
def halves(w, ids):
    (i,) = kg.axes(1)
    out = kg.empty(2)
    out[i * 2 // w.shape[0]] = w[i]
    return out


def assigned(w, ids):
    out = ops.zeros(2)
    out[ids] = w
    return out


STORES = [placed, through_an_owner, halves, assigned, lambda w, ids: ops.scatter(ops.zeros(2), 0, ids, w)]


def check_winner(store):
    w = leaf(np.arange(1, 301))
    out = store(w, kg.asarray(np.arange(300) % 2, kg.i32))
    out.sum().backward()
    assert w.grad.tolist() == np.isin(w.numpy(), out.numpy()).tolist()


@pytest.mark.parametrize("store", STORES)
def test_the_gradient_goes_to_the_store_that_won(store, plain_gpu):
    check_winner(store)


@pytest.mark.parametrize("store", STORES)
def test_no_two_recorded_stores_race(store):
    """The simulator refuses stores of different values to one element."""
    with from_backend(SimulatorBackend(tensor_core_target())):
        check_winner(store)


def test_no_gradient_follows_the_order_in_which_atomics_land():
    @kg.kernel
    def packed(w):
        (i,) = kg.axes(1)
        out = kg.zeros(w.shape[0])
        out[kg.atomic(kg.zeros(1, kg.i32), 0, 1 + 0 * i)] = w[i]
        return out

    out = packed(leaf([1, 2, 3]))
    with pytest.raises(kg.GradientError, match="atomic"):
        out.backward(ops.arange(3.0))


@pytest.mark.parametrize("stores", [False, True])
def test_an_extreme_keeps_its_gradient_however_its_operand_rounds(stores):
    """Each dispatch that computes the sum again may take it in another order."""

    @kg.kernel
    def extremes(x, *, stores):
        i, k = kg.axes(2)
        total, t = kg.sum(x[i, k] * 0.1, over=k), kg.arange(3)
        if not stores:
            return kg.cummax(total, over=t).order(i, t)
        out = kg.cast(-kg.inf, kg.f32).order(i, t)
        kg.scatter(out, (i, t), total, op="max")
        return out

    turns = itertools.count()
    with steered(open_device("tensor-cores"), choose=lambda schedules: next(turns) % 2 * (len(schedules) - 1)):
        x = kg.asarray(np.random.default_rng(0).standard_normal((40, 7), np.float32), requires_grad=True)
        extremes(x, stores=stores).sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), 0.3, rtol=1e-5)


def test_a_recorded_store_is_still_checked():
    with pytest.raises(kg.BoundsError):
        placed(leaf([1, 2]), np.int32([0, 2]))


def test_an_array_that_fills_a_border_gets_its_gradient():
    fill = leaf(0.5)
    for x, fills in (leaf([1, 2]), fill), (np.float32([1, 2]), fill), (leaf([1, 2]), [(fill, fill * 3)]):
        ops.pad(x, 1, constant_values=fills).sum().backward()
    assert fill.grad.item() == 2 + 2 + 4


def test_a_result_that_requires_a_gradient_stays_on_the_device():
    mean = leaf([1])
    ops.batch_norm(np.ones((2, 1), np.float32), mean, ops.ones(1), eps=0).sum().backward()
    assert mean.grad.tolist() == [-2]


@kg.kernel
def scaled(x, *, factor):
    return (x[0] * factor).order()


@pytest.mark.parametrize(
    "use",
    [
        lambda w: kg.asarray(collections.deque([w, w])),
        lambda w: ops.full(2, [[[[[[[[[[w]]]]]]]]]]),
        lambda w: scaled(ops.ones(1), factor=w),
        lambda w: ops.arange(w),
        lambda w: ops.linspace(0, w),
        lambda w: ops.ones(2).sum(initial=w),
        lambda w: nn.LayerNorm(2, w)(ops.ones(2)),
        lambda w: nn.Dropout(w),
        lambda w: optim.SGD([w], lr=w),
    ],
)
def test_a_tracked_array_is_not_taken_for_a_number(use):
    with pytest.raises(kg.Error):
        use(leaf(0.5))


STEPS = [
    ops.multiply, ops.divide, ops.maximum, ops.power, lambda a, _: ops.sqrt(a), lambda a, _: ops.log(a),
    lambda a, _: a * 0, lambda a, _: a * 2.0**-14, lambda a, _: a * 2.0**14, lambda a, _: a.astype(kg.f16),
    lambda a, _: ops.relu(a), lambda a, b: ops.where(a > 0.1, a, b), lambda a, _: ops.clip(a, 0.5, 2),
    lambda a, _: a.max(keepdims=True), lambda a, _: a.std(keepdims=True),
]  # fmt: skip


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.booleans()), min_size=2, max_size=5))
@example([(STEPS[4], True), (STEPS[11], False)])
@example([(STEPS[9], True), (STEPS[7], True), (STEPS[7], True), (STEPS[8], True)])
def test_looking_at_an_array_changes_no_gradient(program):
    def gradients(looks):
        y, other = x, w = leaf([0, -1, 0.75, 3]), leaf([np.inf, 0, 2, 0])
        for step, is_looked_at in program:
            y = step(y, other)
            if looks and is_looked_at:
                repr(y)
        y.sum().backward()
        return [np.zeros(4) if a.grad is None else a.grad.numpy() for a in (x, w)]

    np.testing.assert_allclose(gradients(True), gradients(False), rtol=1e-6)


@kg.kernel
def clear(x):
    x[*kg.axes(x.ndim)] = 0


def in_no_grad(y):
    with kg.no_grad():
        y[0] = 0


WRITES = [
    lambda y: y.detach().__setitem__(0, 0.0),
    lambda y: y.detach()[:1].__imul__(3),
    lambda y: y.detach()[:1].__setitem__([0], 0.0),
    lambda y: y.detach()[:1].__setitem__(np.bool_([1]), 0.0),
    lambda y: ops.exp(ops.ones(1), out=y.detach()[:1]),
    lambda y: ops.batch_norm(ops.ones((2, 1)), y.detach()[:1], ops.ones(1), training=True),
    lambda y: clear(y.detach()[:1]),
    in_no_grad,
]


@pytest.mark.parametrize("write", WRITES)
def test_no_gradient_passes_through_a_write_that_was_not_recorded(write):
    for _ in range(2):  # The second call is warm.
        x = leaf([1, 2])
        y = x + 1
        earlier, beside = y * 2, y[1:]
        write(y)
        with pytest.raises(kg.GradientError, match="overwritten through a detached view"):
            y.sum().backward()
        assert x.grad is None
        (earlier.sum() + beside.sum()).backward()
        assert x.grad.tolist() == [2, 3]


def test_a_recorded_write_mends_one_that_was_not():
    x = leaf([1, 2])
    y = x + 1
    y.detach()[0] = 0
    y[...] = x * 3
    y.sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_assigning_an_array_its_own_detached_elements_cuts_the_flow():
    x = leaf([1, 2])
    y = x + 1
    y[:1] = y.detach()[:1]
    y.sum().backward()
    assert x.grad.tolist() == [0, 1]


def test_a_running_total_of_detached_losses_keeps_no_growing_history():
    total = (leaf([1]) * 2).sum().detach()
    for _ in range(3):
        total += 1
        total[None][...] += 1
    assert total.item() == 8
    assert not hasattr(total._stored().origin.step.before.step, "before")


def test_a_write_visits_only_the_work_that_reads_its_array(monkeypatch):
    deferred.launch_all()
    arrays = [ops.ones(1) for _ in range(200)]
    doubled, visited, alive = [x * 2 for x in arrays], [], deferred._alive
    monkeypatch.setattr(deferred, "_alive", lambda entries: visited.append(len(entries)) or alive(entries))
    for x in arrays:
        x += 1
    assert sum(visited) == len(arrays)
    assert {x.item() for x in doubled} == {2}


def test_an_array_that_is_never_written_keeps_few_of_its_past_readers():
    deferred.launch_all()
    x = ops.ones(1)
    for _ in range(500):
        x * 2
    assert len(x._stored().readers) < 10


@pytest.mark.parametrize(
    ("mistake", "new", "released"),
    [
        (lambda: ops.ones(1).backward(), kg.GradientError, kg.ShapeError),
        (lambda: leaf([1]).__iadd__(1), kg.GradientError, kg.ShapeError),
        (lambda: np.exp(leaf([1])), kg.GradientError, kg.ShapeError),
        (lambda: kg.asarray([leaf(1)]), kg.GradientError, kg.ShapeError),
        (lambda: kg.compile(clear, "f32[N]", grad=True), kg.GradientError, kg.CompileError),
        (lambda: ops.sum(ops.ones(1), 3), kg.ArgumentError, kg.ShapeError),
        (lambda: ops.ones(1, "f64"), kg.ArgumentError, kg.ShapeError),
        (lambda: nn.Conv1d(1, 1, 1, padding_mode=["zeros"]), kg.ArgumentError, kg.ShapeError),
        (lambda: scaled(), kg.ArgumentError, kg.ShapeError),
        (lambda: optim.Adam([leaf(1)], lr=-1), kg.ArgumentError, kg.ShapeError),
        (lambda: kg.kernel(shapes="some"), kg.ArgumentError, kg.CompileError),
        (lambda: kg.compile(clear, "f32[N]", target="cuda"), kg.ArgumentError, kg.CompileError),
        (lambda: kg.device("abacus"), kg.ArgumentError, kg.DeviceError),
    ],
)
def test_an_error_is_still_of_the_class_that_the_first_release_raised(mistake, new, released):
    with pytest.raises(new) as caught:
        mistake()
    old = kg.ShapeError, kg.CompileError, kg.DeviceError
    assert [kind for kind in old if isinstance(caught.value, kind)] == [released]
