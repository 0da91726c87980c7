"""What the graph's passes make of a captured or exported function: its dispatches, plans and memory."""

import gc
import logging
import math
import sys

import numpy as np
import pytest

import kgen as kg
from kgen import nn, ops
from kgen.compiler.graph.assign_buffers import DispatchUse, assign_buffers
from kgen.compiler.graph.fuse import _Fuser
from kgen.runtime.device import from_backend
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target
from tests.support.devices import open_device
from tests.support.peers import require


def noise(*shape, dtype=np.float32):
    return (np.random.default_rng(shape).standard_normal(shape) * 0.5).astype(dtype)


@pytest.fixture
def simulator():
    with from_backend(SimulatorBackend(tensor_core_target()), pooled=True) as device:
        yield device


def replayed(function, *hosts, tolerance=1e-4):
    """The events of a replay, whose results are checked against a plain call on the oracle."""
    step, arrays = kg.capture(function), [kg.asarray(host) for host in hosts]
    step(*arrays)
    with kg.profile() as profile:
        got = step(*arrays)
    assert step.cache_info() == (1, 1)
    wanted = function(*arrays)
    for a, b in zip(got, wanted, strict=True) if isinstance(got, tuple) else [(got, wanted)]:
        np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=tolerance, atol=tolerance, strict=True)
    return profile.events


@kg.kernel
def distances(a, b):
    i, j, d = kg.axes(3)
    return kg.sum((a[i, d] - b[j, d]) ** 2, over=d).order(i, j)


def in_place(x, w):
    y = ops.linear(x, w)
    y += x
    y *= 2
    return ops.relu(y)


def rms_norm_by_hand(x, w):
    return x * ops.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[0]


def softmax_by_hand(x, w):
    shifted = ops.exp(x - x.max(-1, keepdims=True))
    return shifted / shifted.sum(-1, keepdims=True)


def gated(x, w):
    both = ops.linear(x[:1], w)
    return ops.silu(both[:, :8]) * both[:, 8:]


def merged_heads(x, w):
    heads = x.reshape(1, 16, 2, 8).swapaxes(1, 2)
    return ops.attention(heads, heads, heads).swapaxes(1, 2).reshape(16, 16)


def written_between(x, w):
    y = ops.linear(x, w)
    before = y.sum(0)
    y[0] = 0
    return ops.tanh(y), before


FUSED = {
    "epilogue": (lambda x, w: ops.gelu(ops.linear(x, w, w[0])) + x, 1),
    "a user's kernel": (lambda x, w: ops.exp(-distances(x, w)), 1),
    "epilogue through a reshape": (lambda x, w: ops.tanh((x @ w).reshape(4, 4, 16) + w[0]), 1),
    "a value with two readers": (lambda x, w: ((y := x @ w), ops.relu(y)), 1),
    "prologue": (lambda x, w: ops.layer_norm(x * w + 1), 1),
    "a norm into a product with a vector": (lambda x, w: ops.linear(ops.rms_norm(x[:1], w[0]), w), 1),
    "gated by other weights": (lambda x, w: ops.silu(x @ w) * (x @ w[::-1]), 1),
    "copy into its consumer": (lambda x, w: ops.cumsum(x[::-1].copy(), 1), 1),
    "siblings": (lambda x, w: (x.sum(1), (x * x).max(1)), 1),
    "dead and repeated work": (lambda x, w: [x @ x, ops.softmax(x) @ w + ops.softmax(x)][1], 2),
    **{f.__name__: (f, 1) for f in (in_place, rms_norm_by_hand, softmax_by_hand, gated, merged_heads)},
    "written_between": (written_between, 4),
}


@pytest.mark.parametrize("name", FUSED)
def test_calls_are_fused(simulator, name):
    function, dispatches = FUSED[name]
    assert len(replayed(function, noise(16, 16), noise(16, 16)[::-1].copy())) <= dispatches
    assert len(kg.compile(function, "f32[16, 16], f32[16, 16]", name="f").dispatches) <= dispatches


def rotated(x):
    return ops.rope(x.reshape(4, 4, 16), x[:4, :8], x[4:8, 8:])


PARTS = {
    "some heads": (rotated, np.s_[1:3], np.s_[2:4, :4]),
    "one row of each": (rotated, np.s_[:, 2], np.s_[:4, 5]),
    "across both halves": (rotated, np.s_[:, :, 5:11], np.s_[:4, 1:5, 3:9]),
    "columns of a product": (lambda x: x @ x, np.s_[:6, 3:], np.s_[0, :, :13]),
}


@pytest.mark.parametrize("name", PARTS)
def test_a_part_of_a_result_is_written_by_the_call_that_makes_it(simulator, name, monkeypatch):
    if name in ("across both halves", "columns of a product"):  # These cut words, so the estimate sees no gain.
        monkeypatch.setattr(_Fuser, "_pays", lambda *_: True)
    function, taken, written = PARTS[name]
    x, state = noise(16, 16, dtype=np.float16), noise(5, 6, 16, dtype=np.float16)
    cache = kg.asarray(state)

    def step(x):
        made = function(x)
        cache[written] = made[taken] * 2
        return made

    assert len({event.kernel for event in replayed(step, x, tolerance=0)}) == 1
    cache[...] = state
    made = kg.capture(step)(kg.asarray(x)).numpy()
    state[written] = made[taken] * 2
    np.testing.assert_array_equal(cache.numpy(), state)


@kg.kernel
def look_up(out, table, places):
    (i,) = kg.axes(1)
    out[i] = table[places[i]]


def test_values_outside_the_part_that_is_written_are_no_indices(simulator):
    out, table = ops.zeros(2), kg.asarray(noise(10))
    step = kg.capture(lambda pairs: look_up(out, table, pairs.sum(1)[1:]))
    step(kg.asarray(np.int32([[99, 1], [1, 2], [4, 4]])))
    np.testing.assert_array_equal(out.numpy(), noise(10)[[3, 8]])


def test_sibling_products_have_no_barrier_between_them(monkeypatch):
    from kgen.runtime.backends.vulkan import replays

    found, original = [], replays.needs_barrier
    monkeypatch.setattr(replays, "needs_barrier", lambda steps: found.extend(original(steps)) or original(steps))
    with open_device("vulkan"):
        up, down, *weights = (kg.asarray(noise(*shape)) for shape in [(16, 256), (256, 16), *[(16, 16)] * 3])

        def block(x):
            # The wide buffers are dead by then, so the three results lie side by side in the place of one.
            hidden = ops.softmax(x @ up, 0) @ down
            return ops.attention(*((hidden @ w).reshape(1, 1, 16, 16) for w in weights))

        replayed(block, noise(16, 16))
    assert found == [False, True, True, True, False, False, True]


def test_named_extents_fuse_too():
    def block(x, y, w):
        return ops.relu(x * 2 + y) * y, ops.layer_norm(ops.gelu(ops.linear(x, w)) + y)

    assert len(kg.compile(block, "f32[B, L, 64], f32[B, L, 64], f32[64, 64]").dispatches) == 3


def test_each_op_still_rounds_to_its_own_type(simulator):
    x = np.full((8, 8), 1 + 2.0**-10, np.float16)
    assert len(replayed(lambda x: (x @ x).astype(kg.f32) - 8, x, tolerance=0)) == 1


def test_a_backward_pass_is_fused(simulator):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16), nn.Tanh()), kg.asarray(noise(16, 16))

    def step(x):
        model.zero_grad()
        model(x).sum().backward()
        return tuple(parameter.grad for parameter in model.parameters())

    with kg.profile() as plain:
        wanted = step(x)
    captured = kg.capture(step)
    captured(x)
    with kg.profile() as fused:
        got = captured(x)
    assert captured.cache_info() == (1, 1) and len(fused.events) <= len(plain.events) - 3
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), atol=1e-5)


def test_a_profile_names_the_ops_and_lines(simulator):
    def block(x, w):
        y = ops.linear(x, w)
        y = ops.tanh(y)
        return y + x

    first = block.__code__.co_firstlineno
    names = [f"{op} (test_graphs.py:{first + n})" for n, op in enumerate(["linear", "tanh", "add"], 1)]
    assert [event.kernel for event in replayed(block, noise(16, 16), noise(16, 16))] == [" + ".join(names)]


def test_convolutions_go_channels_last(simulator):
    filters = [kg.asarray(noise(16, 16, size, size, dtype=np.float16) * 0.2) for size in (1, 3, 1)]

    def block(x):
        x = ops.relu(ops.conv2d(x, filters[0]))
        return ops.conv2d(ops.relu(ops.conv2d(x, filters[1], padding=1)) + x, filters[2])

    assert len(replayed(block, noise(1, 16, 4, 4, dtype=np.float16), tolerance=1e-2)) == 3
    program = kg.compile(block, "f16[1, 16, 4, 4]")
    assert [tensor["shape"] for tensor in program.manifest["setup"]["tensors"]] == [[16, 3, 3, 16]]
    first, *_ = (plan for plan in program._bundle.plans if plan.function.name != "copy")
    assert first.function.returns[0].shape[-3:] == (4, 4, 16)


def test_work_on_weights_is_done_once_and_again_after_a_write(simulator):
    variance, x = kg.asarray(np.full(16, 4, np.float32)), kg.asarray(noise(4, 16))
    step = kg.capture(lambda x: x * ops.rsqrt(ops.cumsum(variance)))
    for scale, dispatches in (1, 2), (1, 1), (4, 2), (1, 1):
        if scale != 1:
            variance *= scale
        with kg.profile() as profile:
            got = step(x)
        assert len(profile.events) == dispatches
        np.testing.assert_allclose(got.numpy(), x.numpy() / np.sqrt(variance.numpy().cumsum()), rtol=1e-5)
    assert step.cache_info() == (3, 1)


def compilations(caplog):
    return sum(record.getMessage().startswith("compiled") for record in caplog.records)


def test_equal_layers_share_a_plan_and_new_lengths_seldom_compile(simulator, caplog):
    caplog.set_level(logging.INFO, "kgen.runtime")
    layers = [kg.asarray(noise(8, 8) + n) for n in range(5)]

    def model(x):
        for w in layers:
            x = ops.tanh(x @ w)
        return x

    step = kg.capture(model)
    step(kg.asarray(noise(9, 8)))
    assert compilations(caplog) == 1
    results = [step(kg.asarray(noise(length, 8))).numpy() for length in range(10, 24)]
    assert compilations(caplog) == 4
    np.testing.assert_allclose(results[-1], model(kg.asarray(noise(23, 8))).numpy(), atol=1e-5)


@pytest.mark.driver
def test_recordings_share_their_scratch():
    with open_device("vulkan") as device:
        pool, w = device._context.pool, kg.asarray(noise(64, 64))
        step = kg.capture(lambda x: ops.cumsum(ops.cumsum(ops.cumsum(x + w.sum(0), 1), 1), 1).sum(1))
        gc.collect()
        before = pool.held_bytes - pool.idle_bytes
        for length in [*range(1000, 1200, 10), 1000]:
            got = step(ops.zeros((length, 64))).numpy()
            np.testing.assert_allclose(
                got, np.full(length, w.numpy().sum(0).cumsum().cumsum().cumsum().sum()), rtol=1e-3
            )
        assert pool.held_bytes - pool.idle_bytes - before <= 1.25 * 2 * 1190 * 64 * 4
        assert step.cache_info().replays == 1


@pytest.mark.parametrize("batch", ["4", "B"])
def test_a_bundles_scratch_is_little_more_than_is_live_at_once(batch):
    def tower(x):
        for _ in range(12):
            x = ops.cumsum(ops.cumsum(x, 1), 1)
        return x

    manifest = kg.compile(tower, f"f32[{batch}, 64]").manifest
    assert len(manifest["dispatches"]) == 24 and len({each["file"] for each in manifest["dispatches"]}) == 1
    assert len(manifest["tensors"]) == 3


def test_a_transformers_scratch_is_little_more_than_is_live_at_once():
    uses, sizes = [], {}
    for n in range(3):
        layer = {
            f"norm{n}": [f"x{n}"],
            **{f"{name}{n}": [f"norm{n}"] for name in "qkv"},
            f"heads{n}": [f"{name}{n}" for name in "qkv"],
            f"y{n}": [f"heads{n}", f"x{n}"],
            f"again{n}": [f"y{n}"],
            f"wide{n}": [f"again{n}"],
            f"x{n + 1}": [f"wide{n}", f"y{n}"],
        }
        uses += [DispatchUse([made, *read], [made]) for made, read in layer.items()]
        sizes |= {made: 4096 if made.startswith("wide") else 1024 for made in layer}
    assert sum(block.size for block in assign_buffers(uses, sizes)) <= 1.25 * 6 * 1024


@pytest.mark.parametrize("seed", range(10))
def test_live_buffers_never_overlap(seed):
    random, count = np.random.default_rng(seed), 60
    sizes = {n: int(random.choice([1, 3, 8, 30])) << 10 for n in range(count)}
    uses = [DispatchUse({n, *random.integers(max(n - 12, 0), n + 1, 2).tolist()}, {n}) for n in range(count)]
    blocks = assign_buffers(uses, sizes)
    homes = {n: (block, start) for block in blocks for n, start in block.starts.items()}
    most = 0
    for now, use in enumerate(uses):
        live = [n for n in range(now + 1) if any(n in later.bound for later in uses[now:])]
        taken = [(homes[n][0], byte) for n in live for byte in range(homes[n][1], homes[n][1] + sizes[n], 1 << 10)]
        assert len(set(taken)) == len(taken) and all(byte < block.size for block, byte in taken)
        assert all(homes[n][0] is not homes[now][0] for n in use.bound - {now})
        most = max(most, sum(sizes[n] for n in live))
    assert sum(block.size for block in blocks) <= 1.25 * most


@pytest.mark.driver
def test_scratch_that_was_chosen_for_a_small_call_does_not_limit_a_large_one(tmp_path):
    program = kg.compile(ops.linear, "f32[M, 1536], f32[384, 1536]", typical={"M": 64})
    grids = [dispatch["grid"] for dispatch in program.manifest["dispatches"]]
    assert len(grids) == 3 and all("min" in str(grid) for grid in grids)
    linear = kg.load_program(program.save(tmp_path)[-1], open_device("wgpu"))
    assert (linear(np.ones((16, 1536), np.float32), np.ones((384, 1536), np.float32)) == 1536).all()


@pytest.mark.usefixtures("on_the_oracle")
def test_recording_takes_work_in_line_with_the_calls():
    w = kg.asarray(noise(4, 4))

    def calls_of_python(layers):
        def model(x):
            for _ in range(layers):
                x = ops.tanh(x @ w) + x
            return x

        count = 0

        def counter(*_):
            nonlocal count
            count += 1

        sys.settrace(counter)
        try:
            kg.capture(model)(w.copy())
        finally:
            sys.settrace(None)
        return count

    calls_of_python(1)
    small, medium, large = map(calls_of_python, (20, 40, 80))
    assert math.isclose(large - medium, 2 * (medium - small), rel_tol=0.1)


def test_a_bundle_names_its_weights_and_leaves_python_as_it_was():
    class Model(nn.Module):
        def __init__(self):
            self.inner, self.table = nn.Linear(4, 4), None
            self.register_buffer("total", np.zeros(4, np.float32))

        def forward(self, tokens):
            self.table = self.last = ops.arange(4) * 2.0 if self.table is None else self.table
            self.total[...] += tokens.sum(0)
            return self.inner(tokens) + self.table

    with kg.device("cpu"):
        model = Model()
    manifest = kg.compile(model, "f32[N, 4]", typical=[{"N": 2}, {"N": 4096}]).manifest
    roles = {weight["name"]: weight["role"] for weight in manifest["weights"]}
    assert roles == {"inner.weight": "weight", "inner.bias": "weight", "total": "state"}
    assert (manifest["name"], manifest["version"], manifest["arguments"][0]["name"]) == ("Model", 2, "tokens")
    assert [plan["typical"] for plan in (manifest, *manifest["variants"])] == [{"tokens.shape0": n} for n in (2, 4096)]
    assert model.table is None and not hasattr(model, "last") and model.total.tolist() == [0] * 4


def test_a_bundle_refuses_python_state_that_would_move_on():
    class Counter:
        steps, last = 0, kg.asarray([1.0], device="cpu")

        def count(self, x):
            self.steps += 1
            return x * self.steps

        def replace(self, x):
            self.last = self.last + x
            return self.last

    counter = Counter()
    counter.steps, counter.last = Counter.steps, Counter.last
    for method, text in (counter.count, "counts in"), (counter.replace, "replaces"):
        with pytest.raises(kg.CompileError, match=text):
            kg.compile(method, "f32[1]")


@pytest.mark.parametrize("name", ["ResNet-50, batch 1", "BERT-base, 1 x 128", "Llama 1B, one token at 1,024"])
@pytest.mark.usefixtures("on_the_oracle")
def test_the_benchmarks_models_agree_with_pytorch(name):
    torch, running = require("torch"), require("benchmarks.models.running")
    options = type("Options", (), {"small": True})
    with torch.no_grad():
        answer = running.in_pytorch(name, options).facts["output"].astype(np.float32)
    got = running.in_kgen(name, "cpu", options).facts["output"]
    np.testing.assert_allclose(got, answer, rtol=0, atol=2e-2 * np.abs(answer).max())


def test_the_parts_of_a_concatenation_fuse_into_what_uses_it(simulator):
    def rotated(x, sines):
        return x + ops.concatenate([-x[..., 4:], x[..., :1], x[..., 1:4] * 2], -1) * sines

    assert len(replayed(rotated, noise(2, 3, 8), noise(3, 8))) == 1


def test_weights_are_concatenated_once(simulator):
    weights = [kg.asarray(noise(rows, 16)) for rows in (16, 8, 1)]
    assert len(replayed(lambda x: ops.linear(x, ops.concatenate(weights) * 2), noise(1, 16))) == 1


def test_a_part_is_what_its_operand_held_at_the_time(simulator):
    def function(x):
        y, out = x + 1, ops.empty((2, 8))
        out[0] = y[0]
        y[:1] = 5
        out[1] = y[0]
        return out, y

    replayed(function, noise(2, 8))
