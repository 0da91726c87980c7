"""Random programs of arrays give the same plainly, captured and exported.

They have views, writes, gradients, run-time scalars, and Python state that the caller changes between calls.
"""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import kgen as kg
from kgen import ops
from kgen.runtime.device import from_backend
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target
from tests.support.devices import open_device
from tests.support.spread import THOROUGH

WIDTH = 8

# Each takes two arrays of the shape [rows, WIDTH], the state and the scalars, and gives another such array.
VALUES = {
    "add": lambda a, b, s, n, r: a + b,
    "multiply": lambda a, b, s, n, r: ops.tanh(a * b),
    "relu": lambda a, b, s, n, r: ops.relu(a - 0.25),
    "scalars": lambda a, b, s, n, r: a * r + n,
    "python state": lambda a, b, s, n, r: a * s.options["scale"] if s.options["on"] else -a,
    "copy": lambda a, b, s, n, r: a.copy(),
    "linear": lambda a, b, s, n, r: ops.linear(a, s.weight, s.bias),
    "weights alone": lambda a, b, s, n, r: a @ ops.tanh(s.weight.T * 2) + s.weight.sum(0),
    "row mean": lambda a, b, s, n, r: a - b.mean(1, keepdims=True),
    "column sums": lambda a, b, s, n, r: a + ops.tanh(b.sum(0) - (b * b).sum(0)),
    "softmax by hand": lambda a, b, s, n, r: (e := ops.exp(a - a.max(1, keepdims=True))) / e.sum(1, keepdims=True),
    "norm": lambda a, b, s, n, r: ops.layer_norm(a + b, s.bias, s.bias),
    "flip": lambda a, b, s, n, r: a[::-1, ::-1],
    "transposed": lambda a, b, s, n, r: (a.T * 2).T,
    "heads": lambda a, b, s, n, r: (a.reshape(-1, 2, 4) + 1).swapaxes(1, 2).reshape(-1, WIDTH),
    "flat": lambda a, b, s, n, r: (a.reshape(-1) * b.reshape(-1)).reshape(-1, WIDTH),
    "halves": lambda a, b, s, n, r: ops.concatenate([a[:, 4:] * a[:, :4], b[:, ::2]], 1),
    "rows joined": lambda a, b, s, n, r: ops.concatenate([-a, s.bias[None], b])[1 : a.shape[0] + 1],
    "weights joined": lambda a, b, s, n, r: a @ ops.concatenate([s.weight[5:], s.cache[:2], -s.weight[:3]]),
    "stacked": lambda a, b, s, n, r: ops.stack([a[:, :4], b[:, 4:] * r], -1).reshape(-1, WIDTH),
    "last row": lambda a, b, s, n, r: ops.broadcast_to(b[-1], a.shape),
    "row n": lambda a, b, s, n, r: a + s.cache[n],
    "first n": lambda a, b, s, n, r: a + s.cache[: n + 1].sum(0),
    "carried": lambda a, b, s, n, r: a * s.old + s.new,
    "places": lambda a, b, s, n, r: a + s.cache[: a.shape[0]],
    "arange": lambda a, b, s, n, r: a + ops.arange(a.shape[0])[:, None] * 0.5,
    "upload": lambda a, b, s, n, r: a * np.arange(WIDTH, dtype=np.float32) * 0.1,
    "gather": lambda a, b, s, n, r: ops.take(a, s.order, axis=1),
    "scan": lambda a, b, s, n, r: ops.cumsum(a, 1) * 0.25,
    "rope": lambda a, b, s, n, r: ops.rope(a, offset=n),
    "gram": lambda a, b, s, n, r: ops.tanh(a @ b.T) @ b,
    "window": lambda a, b, s, n, r: _convolved(a, s),
}


def _convolved(a, state):
    image = ops.broadcast_to(a[:, :, None, None], (a.shape[0], WIDTH, 3, 3)) * state.cache[:3, :3]
    image = ops.relu(ops.conv2d(image, state.filters, padding=1))
    return (ops.conv2d(image, state.filters, state.bias, padding=1) + image)[:, :, 1:, 0].mean(2)


def _add_in_place(a, b, state, n):
    a += b


def _overwrite(a, b, state, n):
    a[...] = b * 0.5


def _write_columns(a, b, state, n):
    a[:, 2:6] = b[:, :4]


def _write_cache(a, b, state, n):
    state.cache[n] = a[0]


def _write_weight(a, b, state, n):
    state.weight[0] = ops.tanh(b.sum(0))


def _keep(a, b, state, n):
    state.kept = a


def _swap(a, b, state, n):
    state.old, state.new = state.new, state.old


def _carry(a, b, state, n):
    state.new = ops.tanh(state.new + a[0])


def _write_carried(a, b, state, n):
    state.old[...] = state.new * 0.5 + b[0]


WRITES = {write.__name__: write for write in (_add_in_place, _overwrite, _write_columns, _write_cache, _write_weight)}
REBINDINGS = {write.__name__: write for write in (_keep, _swap, _carry, _write_carried)}
CHANGES = ["nothing", "nothing", "scale", "flag", "write a weight", "rebind a weight", "alias"]


def programs(names):
    step = st.tuples(st.sampled_from(sorted(names)), st.integers(0, 3), st.integers(0, 3))
    return st.tuples(st.lists(step, min_size=2, max_size=9), st.sets(st.integers(1, 4), max_size=2))


def noise(seed, *shape):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def function_of(program, state, is_trained=False):
    steps, returned = program

    def function(x, y, n, rate):
        arrays = [x, y, x, y]
        for name, first, second in steps:
            a, b = arrays[-1 - first], arrays[-1 - second]
            if name in VALUES:
                arrays.append(VALUES[name](a, b, state, n, rate))
            else:
                (WRITES | REBINDINGS)[name](a.copy() if name != "_keep" and _is_broadcast(a) else a, b, state, n)
        if is_trained:
            state.bias.grad = None
            (ops.tanh(arrays[-1] + state.bias) * ops.linear(arrays[-2], state.weight)).sum().backward()
            with kg.no_grad():
                state.bias[...] -= rate * 0.1 * state.bias.grad
        return tuple(array.detach() for array in [arrays[-1], *(arrays[-n] for n in sorted(returned))])

    return function


def _is_broadcast(array):
    return any(type(stride) is int and stride == 0 for stride in array._layout.strides[:1])


def new_state(is_trained=False):
    return SimpleNamespace(
        weight=kg.asarray(noise(1, WIDTH, WIDTH), requires_grad=is_trained),
        bias=kg.asarray(noise(2, WIDTH), requires_grad=is_trained),
        cache=kg.asarray(noise(3, 6, WIDTH)),
        filters=kg.asarray(noise(4, WIDTH, WIDTH, 3, 3) * 0.3),
        order=kg.asarray([3, 1, 0, 7, 7, 2, 5, 4]),
        options={"scale": 2.0, "on": True},
        kept=None,
        old=kg.asarray(noise(5, WIDTH)),
        new=kg.asarray(noise(6, WIDTH)),
    )


def change(state, how):
    if how == "scale":
        state.options["scale"] += 1
    elif how == "flag":
        state.options["on"] = not state.options["on"]
    elif how == "alias":
        state.old = state.new
    elif how == "write a weight":
        with kg.no_grad():
            state.weight[1] *= -1
    elif how == "rebind a weight":
        state.weight = kg.asarray(state.weight.numpy() * 0.5, requires_grad=state.weight.requires_grad)


def history(wrap, program, calls, is_trained=False):
    """All that a caller can see after a series of calls. It is read last, so later calls must leave it alone."""
    state, seen = new_state(is_trained), []
    function = wrap(function_of(program, state, is_trained))
    for number, (how, rows, n) in enumerate(calls):
        change(state, how)
        x, y = kg.asarray(noise(number, rows, WIDTH)), kg.asarray(noise(number + 9, rows, WIDTH))
        seen += (*function(x, y, n, 0.5 + number), x, y, state.kept, state.old, state.new, state.bias.grad)
    seen += state.weight, state.bias, state.cache, state.weight.grad
    return [None if array is None else array.detach().numpy() for array in seen]


def assert_same(got, wanted):
    for a, b in zip(got, wanted, strict=True):
        assert (a is None) == (b is None)
        if a is not None:
            np.testing.assert_allclose(a, b, rtol=2e-3, atol=2e-4 * max(1, np.abs(b).max(initial=0)), strict=True)


def examples(count):
    count *= 15 if THOROUGH else 1
    return settings(
        max_examples=count,
        deadline=None,
        derandomize=not THOROUGH,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


CALLS = st.lists(
    st.tuples(st.sampled_from(CHANGES), st.sampled_from([3, 3, 3, 1, 4]), st.integers(0, 5)), min_size=2, max_size=3
).map(lambda calls: [("nothing", calls[0][1], 1), *calls, *[("nothing", calls[-1][1], n) for n in (2, 4)]])
"""What changes before each call, its rows and its `n`. The calls at the ends are there to be replayed."""
COUNTS = {"cpu": 40, "simulator": 3, "vulkan": 3, "wgpu": 3}


@pytest.mark.parametrize("is_trained", [False, True], ids=["writes", "gradients"])
@pytest.mark.parametrize("name", COUNTS)
def test_a_captured_program_is_the_plain_one(name, is_trained):
    device = from_backend(SimulatorBackend(tensor_core_target())) if name == "simulator" else open_device(name)

    @examples(COUNTS[name] // (1 + is_trained))
    @given(programs(VALUES if is_trained else VALUES | WRITES | REBINDINGS), CALLS)
    def check(program, calls):
        with kg.device("cpu"):
            wanted = history(lambda function: function, program, calls, is_trained)
        with device, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*no replay", RuntimeWarning)
            warnings.filterwarnings("error", category=kg.PerformanceWarning)
            assert_same(history(kg.capture, program, calls, is_trained), wanted)

    check()


@pytest.mark.driver
@pytest.mark.parametrize("rows", ["3", "N"])
def test_an_exported_program_is_the_plain_one(rows, tmp_path_factory):
    device = open_device("wgpu")

    @examples(6)
    @given(
        programs(VALUES | WRITES),
        st.lists(st.tuples(st.integers(1, 5), st.integers(0, 5)), min_size=2, max_size=3),
    )
    def check(program, calls):
        with kg.device("cpu"):
            plain = function_of(program, new_state())
            signature = f"f32[{rows}, {WIDTH}], f32[{rows}, {WIDTH}], i32, f32"
            files = kg.compile(function_of(program, new_state()), signature).save(tmp_path_factory.mktemp("bundle"))
        loaded = kg.load_program(files[-1], device)
        for number, (count, n) in enumerate(calls):
            inputs = [noise(number + seed, 3 if rows == "3" else count, WIDTH) for seed in (0, 9)]
            arrays = [kg.asarray(x, device="cpu") for x in inputs]
            with kg.device("cpu"):
                wanted = [array.numpy() for array in (*plain(*arrays, n, 0.5), *arrays)]
            got = loaded(*inputs, n, 0.5)
            assert_same([*(got if isinstance(got, tuple) else [got]), *inputs], wanted)

    check()
