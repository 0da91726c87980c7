"""Ordinary model code records once for all values of its integers, and exports with named extents."""

import numpy as np
import pytest

import kgen as kg
from kgen import ops
from tests.support.devices import open_device


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def store_row(x, cache, n):
    cache[n] = x[0]
    return cache


def store_rows(x, cache, n):
    cache[n : n + x.shape[0]] = x
    return cache


def attend_to_a_slice(x, cache, n):
    return ops.attention(x[None, None], cache[None, None, :n], cache[None, None, :n])


def attend_to_a_length(x, cache, n):
    keys = cache[None, None]
    return ops.attention(x[None, None], keys, keys, causal=True, key_length=n + x.shape[0], query_offset=n)


FUNCTIONS = {
    "last row": lambda x, cache, n: x.T[:, -1] * 2,
    "all but the first": lambda x, cache, n: x[1:] - x[:-1],
    "places": lambda x, cache, n: x + cache[: x.shape[0]],
    "places from n": lambda x, cache, n: x + cache[n : n + x.shape[0]],
    "row": lambda x, cache, n: x * cache[n] + cache[-n],
    "prefix": lambda x, cache, n: cache[:n] * 2,
    "suffix in steps": lambda x, cache, n: cache[n::3].sum(0) + cache[n::-2].sum(0),
    "reshape": lambda x, cache, n: cache[:n].reshape(n, 2, -1).max(1),
    "softmax": lambda x, cache, n: ops.softmax(x @ cache[:n].T),
    "concatenate": lambda x, cache, n: ops.concatenate([cache[:n], x]),
    "rolled": lambda x, cache, n: ops.concatenate(
        [ops.concatenate([x.T[:, -1:], x.T[:, :-1]], 1)[..., None], x.T[..., None]], 2
    ),
    "arange": lambda x, cache, n: ops.arange(n, n + x.shape[0])[:, None] * x + ops.arange(n).sum(),
    "zeros and full": lambda x, cache, n: ops.zeros((n, 2)) + ops.full((n, 2), x.shape[0]),
    "mask": lambda x, cache, n: ops.tril(ops.ones((x.shape[0], x.shape[0]))) @ x,
    "seed": lambda x, cache, n: x + ops.random.normal(size=x.shape, seed=n),
    "dropout": lambda x, cache, n: ops.dropout(x, 0.5, seed=7, offset=n),
    "rope": lambda x, cache, n: ops.rope(x, offset=n),
    "isinstance": lambda x, cache, n: x * (2.0 if isinstance(x.shape[0], int) and x.shape[0] else 3.0),
    **{f.__name__: f for f in (store_row, store_rows, attend_to_a_slice, attend_to_a_length)},
}


def plainly(function, rows, n):
    with kg.device("cpu"):
        return function(kg.asarray(noise(rows, 4)), kg.asarray(noise(16, 4)), n).numpy()


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("api", ["cpu", "vulkan"])
def test_one_recording_serves_every_value(api, name):
    step = kg.capture(FUNCTIONS[name])
    with open_device(api):
        for n in 4, 9, 5, 2:
            got = step(kg.asarray(noise(3, 4)), kg.asarray(noise(16, 4)), n)
            assert all(type(extent) is int for extent in got.shape)
            np.testing.assert_allclose(got.numpy(), plainly(FUNCTIONS[name], 3, n), atol=1e-4, strict=True)
    assert step.cache_info() == (3, 1)


@pytest.mark.usefixtures("on_the_oracle")
@pytest.mark.parametrize(
    "function",
    [
        lambda x, cache, n: cache[:n] + 1,
        lambda x, cache, n: cache[n:] + cache[:1],
        lambda x, cache, n: cache[n - 3 : 2 * n : 2],
        lambda x, cache, n: cache[2 * n : n : -1],
        lambda x, cache, n: cache[:n] + x,
        lambda x, cache, n: cache[n],
        lambda x, cache, n: ops.squeeze(cache[:n]),
        lambda x, cache, n: cache[:n].mean(0),
        lambda x, cache, n: x.sum(n),
        lambda x, cache, n: x * {2: 5.0}.get(cache[:n].shape[0], 1.0),
        store_rows,
    ],
)
@pytest.mark.filterwarnings("ignore:.*no replay")
def test_values_at_and_beyond_the_ends_act_as_in_a_plain_call(function):
    def outcome(call):
        try:
            return call()
        except (kg.ShapeError, kg.BoundsError) as error:
            return type(error)

    step = kg.capture(function)
    for n in 3, 2, 1, 0, 3, -1, 15, 16, 17, 2, -16, -17, 1:
        got = outcome(lambda: step(kg.asarray(noise(3, 4)), kg.asarray(noise(16, 4)), n).numpy())  # noqa: B023
        np.testing.assert_equal(got, outcome(lambda: plainly(function, 3, n)), strict=True)  # noqa: B023


@pytest.mark.driver
@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_bundle_serves_every_size(name, tmp_path):
    files = kg.compile(FUNCTIONS[name], "f32[L, 4], f32[16, 4], i32", name="function").save(tmp_path)
    program = kg.load_program(files[-1], open_device("wgpu"))
    for rows, n in (3, 4), (1, 9), (6, 1):
        got = program(noise(rows, 4), noise(16, 4), n)
        np.testing.assert_allclose(got, plainly(FUNCTIONS[name], rows, n), atol=1e-4, strict=True)


@pytest.mark.driver
@pytest.mark.parametrize(
    ("function", "rows", "n"),
    [
        (FUNCTIONS["places"], 17, 0),
        (FUNCTIONS["last row"], 0, 0),
        (FUNCTIONS["isinstance"], 0, 0),
        (store_row, 2, 16),
        (attend_to_a_length, 2, 15),
        (lambda x, cache, n: ops.squeeze(x).sum(0), 1, 0),
    ],
)
def test_a_bundle_refuses_a_call_that_would_take_another_path(function, rows, n, tmp_path):
    files = kg.compile(function, "f32[L, 4], f32[16, 4], i32", name="function").save(tmp_path)
    with pytest.raises(kg.ShapeError):
        kg.load_program(files[-1], open_device("wgpu"))(noise(rows, 4), noise(16, 4), n)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * {2: 20.0}.get(x.shape[0], 3.0),
        lambda x: x * {(2,): 20.0}.get(x.shape, 3.0),
        lambda x: x * (x.shape[0] in {2, 3}),
        lambda x: x * (2.0 if type(x.shape[0]) is int else 3.0),
        lambda x: x * float(np.prod(x.shape)),
    ],
)
def test_what_no_check_can_guard_is_refused(function):
    with pytest.raises(kg.CompileError, match=r"known only at run time|type\(\.\.\.\)"):
        kg.compile(function, "f32[N]")


@pytest.mark.parametrize("mask", [None, "bool", "float"])
@pytest.mark.parametrize("api", ["cpu", "vulkan"])
def test_attention_reads_only_the_keys_that_are_filled(api, mask):
    q, k, v, length, offset = noise(1, 4, 3, 8), noise(1, 2, 12, 8), noise(1, 2, 12, 8)[..., ::-1].copy(), 7, 5
    given = {None: None, "bool": noise(3, 12) > -1, "float": noise(3, 12)}[mask]
    is_visible = np.arange(length) <= np.arange(3)[:, None] + offset
    bias = 0 if mask is None else (np.where(given, 0, -np.inf) if mask == "bool" else given)[:, :length]
    scores = np.where(is_visible, q @ k[:, :, :length].repeat(2, 1).swapaxes(2, 3) / 8**0.5 + bias, -np.inf)
    wanted = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True) @ v[:, :, :length].repeat(2, 1)
    k[:, :, length:] = v[:, :, length:] = np.nan
    with open_device(api):
        tracked = kg.asarray(k, requires_grad=True)
        for keys in k, tracked:
            got = ops.attention(kg.asarray(q), keys, v, given, causal=True, key_length=length, query_offset=offset)
            np.testing.assert_allclose(got.detach().numpy(), wanted, atol=1e-5)
        got.sum().backward()
        assert tracked.grad[:, :, :length].numpy().any() and not tracked.grad[:, :, length:].numpy().any()
        with pytest.raises(kg.ShapeError, match="key_length is 13"):
            ops.attention(q, k, v, key_length=13)


def or_else_one(find):
    def function(x):
        try:
            scale = find(x)
        except Exception:
            scale = 1
        return x * scale

    return function


@pytest.mark.parametrize(
    "find", [lambda x: int(x.shape[0]), lambda x: x.max().item(), lambda x: ops.random.uniform(size=1)]
)
def test_an_exported_function_cannot_catch_its_refusal(find):
    with pytest.raises(kg.CompileError, match=r"only at run time|read an array back|default stream"):
        kg.compile(or_else_one(find), "f32[N]")


@pytest.mark.usefixtures("on_the_oracle")
def test_a_captured_function_cannot_catch_its_refusal():
    with pytest.raises(kg.DeviceError, match="read an array back"):
        kg.capture(or_else_one(lambda x: x.max().item()))(ops.ones(2))


def test_a_flag_that_is_asked_for_its_identity_is_refused():
    with pytest.raises(kg.CompileError, match="flag is known only at run time"):
        kg.compile(lambda x, flag: x * 2 if flag is True else x + 1, "f32[N], bool")


@pytest.mark.parametrize(("dtype", "kind"), [("f32", float), ("f16", float), ("u32", int), ("bool", bool)])
def test_an_exported_scalar_is_an_instance_of_pythons_type(dtype, kind):
    def function(x, scalar):
        assert isinstance(scalar, kind)
        return x * scalar

    kg.compile(function, f"f32[N], {dtype}")
