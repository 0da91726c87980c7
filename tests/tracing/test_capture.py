"""A captured function must give what the plain one gives, call after call."""

import dataclasses
import functools
import gc
import math
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import kgen as kg
from kgen import nn, ops
from kgen.runtime.device import from_backend
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target
from tests.support.devices import open_device
from tests.support.vulkan_support import open_device as open_backend  # noqa: F401
from tests.support.vulkan_support import physical, private_cache  # noqa: F401


@functools.cache
def _simulator():
    return from_backend(SimulatorBackend(tensor_core_target()))


@pytest.fixture(params=["cpu", "simulator", "wgpu", "vulkan", "vulkan webgpu"])
def device(request):
    with _simulator() if request.param == "simulator" else open_device(*request.param.split()) as device:
        yield device
        device.synchronize()


@pytest.fixture(params=["cpu", "vulkan"])
def either(request):
    """For what is decided above the backends."""
    with open_device(request.param) as device:
        yield device


@kg.kernel
def axpy(a, x, y):
    (i,) = kg.axes(1)
    return (a * x[i] + y[i]).order(i)


@kg.kernel
def bump(x, by):
    (i,) = kg.axes(1)
    x[i] += by


@kg.kernel
def put(cache, row, position):
    assert position < cache.shape[0], "the cache is full"
    (d,) = kg.axes(1)
    cache[position, d] = row[d]


@kg.kernel
def sum_rows(cache, count):
    (d,) = kg.axes(1)
    j = kg.arange(count)
    return kg.sum(cache[j, d], over=j).order(d)


@kg.kernel
def count_to(like, n):
    i = kg.arange(n)
    return i.order(i)


def array(*values):
    return kg.asarray(np.array(values, np.float32))


def test_scalars_arrays_and_results_are_those_of_each_call(device):
    w = array(10, 20, 30)
    step = kg.capture(lambda x, a: axpy(a / 2, axpy(a, x, w), axpy(2.0, x, x)))
    inputs = [array(n, n + 1, n + 2) for n in range(5)]
    results = [step(x, n + 0.5) for n, x in enumerate(inputs)]
    for n, result in enumerate(results):
        x, a = np.arange(n, n + 3), n + 0.5
        np.testing.assert_allclose(result.numpy(), a / 2 * (a * x + [10, 20, 30]) + 3 * x)
    assert step.cache_info() == (4, 1)


def test_updates_land_once_a_call(device):
    state = array(0, 0, 0)

    @kg.capture
    def step(x, by):
        bump(state, 1.0)
        bump(x, by)
        return x

    xs = [array(1, 2, 3), array(4, 5, 6)]
    for n in range(5):
        assert step(xs[n % 2], float(n)).tolist() == xs[n % 2].tolist()
        assert state.tolist() == [n + 1] * 3
    assert [x.tolist() for x in xs] == [[7, 8, 9], [8, 9, 10]]
    assert step.cache_info().recordings == 1


def test_decoding_with_a_position_and_a_cache(device):
    cache = kg.asarray(np.zeros((6, 3), np.float32))

    @kg.capture
    def decode(row, position):
        put(cache, row, position)
        return sum_rows(cache, position + 1)

    row, expected = array(1, 2, 3), np.array([1.0, 2, 3])
    for position in range(6):
        row = decode(row, position)
        np.testing.assert_array_equal(row.numpy(), expected * 2**position)
    assert decode.cache_info() == (5, 1)
    with pytest.raises(kg.Error, match=r"the cache is full|outside"):
        decode(row, 6)


def test_many_launches_take_several_submissions(device):
    count = 40 if device.name.startswith(("cpu", "simulator")) else 1100

    @kg.capture
    def chain(x, by):
        for _ in range(count):
            bump(x, by)

    x = array(0, 0, 0)
    for by in 1.0, 2.0, 3.0, 3.0:
        chain(x, by)
    assert x.tolist() == [9 * count] * 3


def test_uploads_inside_are_the_same_in_each_call(device):
    @kg.capture
    def step(x):
        counter, made = array(1, 2, 3), ops.empty(3)
        bump(counter, 1.0)
        made[...] = 5.0
        return axpy(2.0, counter, axpy(1.0, array(7, 7, 7), x)), counter, array(9), made

    for n in range(3):
        results = step(array(n, n, n))
        assert [r.tolist() for r in results] == [[11 + n, 13 + n, 15 + n], [2, 3, 4], [9], [5, 5, 5]]
        bump(results[1], 100.0)
    assert step.cache_info() == (2, 1)


def test_a_fault_in_a_replay_raises(device):
    @kg.kernel
    def pick(x, ids):
        (i,) = kg.axes(1)
        return x[ids[i]].order(i)

    x, step = array(5, 6), kg.capture(lambda ids: pick(x, ids))
    assert step(kg.asarray([1])).tolist() == [6]
    with pytest.raises(kg.BoundsError):
        step(kg.asarray([2])).numpy()


def test_a_scalar_that_counts_the_rounds_of_a_plan(device):
    @kg.kernel
    def rotate(x, rounds):
        (i,) = kg.axes(1)
        for _ in range(rounds):
            x[i] = x[(i + 1) % x.shape[0]]

    step = kg.capture(lambda x, rounds: rotate(x, rounds))
    for rounds in 1, 2, 1, 0, 2:
        x = array(0, 1, 2, 3)
        step(x, rounds)
        assert x.tolist() == np.roll(np.arange(4), -rounds).tolist()


@pytest.mark.parametrize(
    "use",
    [
        lambda n: math.sqrt(n),
        lambda n: float(sum(range(n))),
        lambda n: [5.0, 6.0, 7.0, 8.0][n],
        lambda n: {1: 2.0, 2: 3.0, 3: 9.0}[n],
        lambda n: 1.0 if n > 1 else 2.0,
        lambda n: float(np.exp(n)),
        lambda n: np.float32(n) * 2,
        lambda n: np.float32(2) * n,
        lambda n: float(f"{n}.5"),
        lambda n: float(n.bit_length()),
        lambda n: max(n, 2) * 1.0,
        lambda n: 0.9**n + 6 // n - abs(-n) + round(n / 3),
        lambda n: float(divmod(7, n)[1]),
        lambda n: 2 ** (2 - n) * 1.0,
        lambda n: float(isinstance(n, int)) + n,
    ],
)
def test_whatever_python_does_with_a_scalar(use):
    with kg.device("cpu"):
        x, zero = array(1), array(0)
        step = kg.capture(lambda n: axpy(use(n), x, zero))
        for n in 1, 2, 3, 1, 2, 3:
            assert step(n).item() == np.float32(use(n))
        assert step.cache_info().replays >= 3


def test_scalars_as_sizes_slices_and_constants(either):
    @kg.kernel
    def scaled(x, *, by):
        (i,) = kg.axes(1)
        return (x[i] * by).order(i)

    x = array(1, 2, 3, 4)
    step = kg.capture(lambda n: (count_to(x, n), x[n:], scaled(x, by=n), x * n, n - x, n + 1))
    sized = kg.capture(lambda n: count_to(x, n))
    for n in 1, 2, 1, 2:
        *arrays, number = step(n)
        host = x.numpy()
        assert [a.tolist() for a in arrays] == [e.tolist() for e in (np.arange(n), host[n:], *[host * n] * 2, n - host)]
        assert type(number) is int and number == n + 1
        assert sized(n).tolist() == list(range(n))
    assert (step.cache_info(), sized.cache_info()) == ((2, 2), (3, 1))


def test_scalars_that_do_not_fit(either):
    x, ints = array(1), kg.asarray([0])
    step, whole = kg.capture(lambda a: axpy(a, x, x)), kg.capture(lambda by: bump(ints, by))
    assert [step(a).item() for a in (1.0, 1e300, -1e300, np.float32(2), 3)] == [2, np.inf, -np.inf, 3, 4]
    whole(1)
    with pytest.raises(kg.ShapeError, match="cannot hold"):
        whole(2**40)
    assert ints.item() == 1


@pytest.mark.parametrize("read", [float, np.asarray, lambda x: axpy(1.0, *[np.ones(1, np.float32)] * 2)])
def test_a_read_back_raises(either, read):
    with pytest.raises(kg.DeviceError, match="captured, so it cannot read an array back"):
        kg.capture(read)(array(1))
    assert array(2).item() == 2


def test_an_argument_that_is_also_closed_over(either):
    w, other = array(1, 1, 1), array(5, 5, 5)
    step = kg.capture(lambda x: axpy(2.0, x, w))
    assert [step(x).tolist()[0] for x in (w, other, w, array(7, 7, 7))] == [3, 11, 3, 15]

    @kg.capture
    def update(x):
        bump(x, 1.0)
        return axpy(1.0, w, w)

    assert [update(x).tolist()[0] for x in (other, other, w, other, w)] == [2, 2, 4, 4, 6]


def test_batches_that_a_trainer_holds_are_replayed(either):
    class Trainer:
        def __init__(self):
            self.batches = [array(n, n, n) for n in range(6)]

        @kg.capture
        def step(self, x):
            return axpy(1.0, x, x)

    trainer = Trainer()
    assert [trainer.step(x).tolist()[0] for x in trainer.batches] == [0, 2, 4, 6, 8, 10]
    assert Trainer.step.cache_info().recordings <= 2


def test_arguments_that_share_memory(either):
    step = kg.capture(lambda x, y: (bump(x, 1.0), axpy(1.0, y, y))[1])
    a, b = array(1, 1, 1), array(5, 5, 5)
    assert [step(*pair).tolist()[0] for pair in ((a, a), (a, b), (b, b), (b, a))] == [4, 10, 12, 6]


def test_state_that_the_first_call_sets_up(either):
    model = SimpleNamespace(total=None, last=None)

    @kg.capture
    def step(by):
        if model.total is None:
            model.total = ops.zeros(3)
        bump(model.total, by)
        model.last = axpy(1.0, model.total, model.total)
        return model.last

    results = [step(1.0) for _ in range(6)]
    assert [r.tolist()[0] for r in results] == [2, 4, 6, 8, 10, 12]
    assert model.last.tolist()[0] == 12
    assert step.cache_info() == (4, 2)
    model.last = None
    step(1.0)
    assert model.last.tolist()[0] == 14


@pytest.mark.parametrize(("keeps_history", "cause"), [(False, "replaces model"), (True, "appends to history")])
def test_state_that_cannot_be_followed_is_named_in_a_warning(either, keeps_history, cause):
    model, one, history = SimpleNamespace(x=array(0, 0, 0), y=None), array(1, 1, 1), []

    @kg.capture
    def step():
        history.extend([model.x] * keeps_history)
        model.x = axpy(1.0, model.x, one)
        if not keeps_history and model.y is not one:
            model.y = model.x

    with pytest.warns(RuntimeWarning, match=cause):
        for _ in range(10):
            step()
    assert model.x.tolist()[0] == 10


def test_a_scalar_that_python_needs_is_named_in_a_warning():
    with kg.device("cpu"):
        x = array(*range(10))
        step = kg.capture(lambda n: x[int(n) :] + 1)
        with pytest.warns(RuntimeWarning, match=r"value of a scalar at .*test_capture\.py"):
            assert [step(n).tolist()[0] for n in range(9)] == list(range(1, 10))


def test_rebound_variables_and_attributes(either):
    rate, model, runs = 1.0, SimpleNamespace(w=array(1, 1, 1)), 0

    @kg.capture
    def step():
        nonlocal runs
        runs += 1
        return axpy(rate, model.w, model.w)

    assert [step().tolist()[0] for _ in range(2)] == [2, 2]
    rate = 2.0
    assert [step().tolist()[0] for _ in range(2)] == [3, 3]
    model.w = array(2, 2, 2)
    assert [step().tolist()[0] for _ in range(2)] == [6, 6]
    assert (runs, step.cache_info().recordings) == (6, 3)


def test_attributes_and_items_that_the_function_names():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        x: object

    with kg.device("cpu"):
        options, state = {"rates": [1.0]}, SimpleNamespace(inner=SimpleNamespace(shift=0.0))
        step = kg.capture(lambda batch, given: batch.x * options["rates"][0] + given.inner.shift)
        batch, results = Batch(array(2)), []
        for rate, shift in (1.0, 0.0), (1.0, 0.0), (3.0, 0.0), (3.0, 1.0), (3.0, 1.0):
            options["rates"][0], state.inner.shift = rate, shift
            results.append(step(batch, state).item())
        assert results == [2, 2, 6, 7, 7] and step.cache_info() == (2, 3)
        assert step(Batch(array(5)), state).item() == 16


def test_a_scalar_in_the_closure_of_a_kernel_and_empty_arrays(either):
    def step(x, by):
        @kg.kernel
        def scaled(x):
            (i,) = kg.axes(1)
            return (x[i] * by).order(i)

        return scaled(x), scaled(x[:0])

    captured, x = kg.capture(step), array(1)
    for by in 2, 3, 2, 0.5, 1.5, 0.5, np.float32(2.5), np.float32(3.5):
        assert [result.tolist() for result in captured(x, by)] == [[by], []]


def test_a_module_is_recorded_for_each_mode():
    with kg.device("cpu"):
        model, x = nn.Sequential(nn.Dropout(1.0)), array(3)
        step, results = kg.capture(lambda x: model(x) + 0), []
        for mode in True, False, True, False:
            model.train(mode)
            results.append(step(x).item())
        assert results == [0, 3, 0, 3] and step.cache_info() == (2, 2)


def test_a_training_step_is_that_of_plain_calls(either):
    def train(wrap):
        w = kg.asarray(np.ones(3, np.float32), requires_grad=True)

        @wrap
        def step(x, rate):
            w.grad = None
            loss = ((w * x - 1) ** 2).sum()
            loss.backward()
            with kg.no_grad():
                w[...] -= rate * w.grad
            return loss

        losses = [step(array(1, 2, n), 0.01 * n) for n in range(1, 7)]
        return step, [loss.item() for loss in losses] + w.tolist() + w.grad.tolist()

    step, captured = train(kg.capture)
    assert captured == train(lambda step: step)[1]
    assert step.cache_info() == (4, 2)


def test_gradients_reach_the_argument_of_each_call(either):
    step = kg.capture(lambda w: (w * w).sum().backward())
    a, b = (kg.asarray(np.full(3, n, np.float32), requires_grad=True) for n in (1, 2))
    for w in a, a, a, b, a, b, b:
        step(w)
    assert (a.grad.tolist(), b.grad.tolist()) == ([8] * 3, [12] * 3)
    a.grad = None
    step(a)
    assert a.grad.tolist() == [2] * 3


def test_a_gradient_is_never_silently_lost(either):
    w = kg.asarray(np.ones(3, np.float32), requires_grad=True)
    forward = kg.capture(lambda x: (w * x).sum())
    for _ in range(3):
        with pytest.raises(kg.CompileError, match="no gradient flows back"):
            (forward(array(1, 2, 3)) + w.sum()).backward()
    assert forward.cache_info() == (2, 1)


def test_a_replay_overwrites_in_order_with_deferred_work_and_backward_passes(either):
    x, w = array(1, 1, 1), kg.asarray(np.ones(3, np.float32), requires_grad=True)
    step = kg.capture(lambda: bump(x, 1.0))
    step()
    before, loss = x * 2, (w * x).sum()
    step()
    assert before.tolist() == [4] * 3
    with pytest.raises(kg.Error, match=r"overwr|written|changed"):
        loss.backward()


def test_random_numbers_are_those_of_plain_calls(either):
    def draw(n):
        return ops.random.bits(4), ops.random.bits(4) if n > 2 else None, ops.random.bits(4, seed=n)

    def sequence(function):
        ops.random.seed(7)
        return [[part.tolist() for part in function(n) if part is not None] for n in range(6)]

    step = kg.capture(draw)
    assert sequence(step) == sequence(draw)
    assert step.cache_info() == (4, 2)


def test_nested_arguments_results_and_captures(either):
    @dataclasses.dataclass
    class Out:
        y: object
        tag: str

    inner = kg.capture(lambda x, a: axpy(a, x, x))

    @kg.capture
    def step(batch, *, a, double=False):
        y = inner(batch["x"][0], a * 2 if double else a)
        return {"out": Out(y, "tag"), "views": [y[::-1], y]}

    for n in range(4):
        result = step({"x": [array(n, 0, 0)]}, a=float(n), double=n % 2 == 1)
        first = n + n * n * (1 + n % 2)
        assert (result["out"].y.tolist(), result["out"].tag) == ([first, 0, 0], "tag")
        assert result["views"][0].tolist() == [0, 0, first]
    assert step.cache_info() == (2, 2)
    with pytest.raises(kg.ShapeError, match="returns a SimpleNamespace"):
        kg.capture(lambda x: SimpleNamespace(y=x))(array(1))


def test_numpy_arguments(either):
    step = kg.capture(lambda x, by: (bump(x, by), axpy(1.0, x, x))[1])
    x = np.zeros(3, np.float32)
    for n in range(1, 4):
        result = step(x, 1.0)
        assert type(result) is np.ndarray and result[0] == 2 * n and x[0] == n
    assert step.cache_info() == (2, 1)


def test_another_thread_is_not_recorded(either):
    x, y = array(0, 0, 0), array(0, 0, 0)

    @kg.capture
    def step():
        other = threading.Thread(target=lambda: (bump(y, 1.0), y.numpy()))
        other.start()
        other.join()
        bump(x, 1.0)

    step(), step()
    assert (x.tolist()[0], y.tolist()[0]) == (2, 1)


@pytest.mark.parametrize("force_staging", [False, True])
def test_replays_and_timestamps_pass_the_validation_layer(private_cache, open_backend, force_staging):  # noqa: F811
    @kg.kernel
    def total(*xs):
        """Has more parameters than push constants hold."""
        (i,) = kg.axes(1)
        return sum([x[i] for x in xs]).order(i)

    with from_backend(open_backend(force_staging), pooled=True) as device:
        ones = [array(1, 1, 1) for _ in range(17)]
        step = kg.capture(lambda x, a: axpy(a, total(*ones), total(x, *ones[1:])))
        results = [step(array(n, n, n), float(n)) for n in range(4)]
        with kg.profile() as profile:
            results.append(step(array(4, 4, 4), 4.0))
        assert [r.tolist()[0] for r in results] == [18 * n + 16 for n in range(5)]
        assert len(profile.events) == 2  # The sum of the weights is made once.
        del step
        device.synchronize()


@pytest.mark.driver
def test_memory_stays_flat_and_is_given_back():
    with open_device("vulkan") as device:
        link, x = device._context, array(1, 2, 3)

        def in_use():
            gc.collect()
            device.synchronize()
            return link.pool.held_bytes - link.pool.idle_bytes, len(link.backend._replays.resources)

        before = in_use()
        step = kg.capture(lambda x: functools.reduce(lambda y, _: axpy(0.0, x, y), range(50), x))
        for _ in range(100):
            x = step(x)
        assert x.tolist() == [1, 2, 3]
        assert in_use()[0] <= before[0] + 2 * 256
        del step
        assert in_use() == before


def in_another_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def test_a_recording_leaves_out_the_deferred_work_of_other_threads(either):
    source, doubles = array(1), []

    @kg.capture
    def step(x):
        in_another_thread(lambda: doubles.append(source * 2))
        return x + 1

    expected = []
    for n in range(5):
        assert step(array(n)).item() == n + 1
        expected += [2 * source.item()] * (len(doubles) - len(expected))
        source += 1
    assert [double.item() for double in doubles] == expected
    assert step.cache_info().recordings == 1


@pytest.mark.usefixtures("on_the_oracle")
def test_another_threads_replay_leaves_a_recordings_deferred_work_alone():
    other, zero = kg.capture(lambda z: z + 1), array(0)

    @kg.capture
    def step(x):
        double = x * 2
        in_another_thread(lambda: other(zero))
        return double.cumsum()

    assert [step(array(n)).item() for n in range(4)] == [0, 2, 4, 6]
    assert step.cache_info() == (3, 1)
