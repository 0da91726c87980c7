"""The ops take NumPy's and PyTorch's arguments, and refuse clearly what they do not take."""

import operator

import numpy as np
import pytest

import kgen as kg
from kgen import ops
from tests.support.array_cases import Input, same, spread, values, within
from tests.support.devices import open_device


@pytest.fixture
def cpu():
    with kg.device("cpu"):
        yield


@pytest.mark.parametrize("place", [np.asarray, kg.asarray])
def test_other_libraries_names(cpu, place):
    host = values((3, 4), "int16")
    x = place(host)
    for name, keywords in [
        ("sum", {"a": x, "axis": 1}),
        ("flip", {"m": x}),
        ("tril", {"m": x}),
        ("clip", {"a": x, "a_min": 0, "a_max": 9}),
        ("pad", {"array": x, "pad_width": 1}),
        ("take_along_axis", {"arr": x, "indices": np.int32([[1]]), "axis": 0}),
        ("argsort", {"a": x, "kind": "stable", "order": None}),
    ]:
        answer = getattr(np, name)(**{key: host if value is x else value for key, value in keywords.items()})
        same(getattr(ops, name)(**keywords), answer)
    same(ops.subtract(x2=x, x1=1), 1 - host)
    same(ops.where(x > 0, y=x, x=1), np.where(host > 0, 1, host))
    same(ops.embedding(input=[2], weight=x), host[[2]])
    same(ops.conv1d(input=x, weight=x[None]), ops.conv1d(x, x[None]))
    same(ops.fft(a=x[:, :2].astype("f4"), norm=None), ops.fft(x[:, :2].astype("f4")))


def test_out(cpu):
    host, x = Input((3, 4), "int32").made(lambda x: x % 9)
    out, kept = ops.zeros((3, 4)), np.zeros(4, "i4")
    assert ops.add(x, 1, out=out) is out and ops.sum(host, 0, out=kept) is kept
    same(out, host + 1.0)
    same(kept, host.sum(0))
    ops.subtract(x[1:], x[:-1], out=x[1:])
    same(x[1:], host[1:] - host[:-1])


@spread()
def test_initial_and_where():
    (host, x), mask = Input((3, 67), "int8", "stepped").made(), values(67, "bool")
    for name in "sum", "max", "min":
        same(getattr(ops, name)(x, 1, initial=5, where=mask), getattr(np, name)(host, 1, initial=5, where=mask))
    same(ops.max(x[:0], 0, initial=-3), host[:0].max(0, initial=-3))


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8", "bool"])
def test_every_reduction_with_a_mask(cpu, dtype):
    mask = np.array([True, False, True, True])
    host, x = Input((3, 4), dtype).made(lambda x: np.where(mask, x, np.nan).astype(dtype) if "f" in dtype else x)
    for name in "sum", "prod", "max", "min", "any", "all", "mean", "var", "std":
        given = {"initial": 1} if name in ("sum", "prod", "max", "min") else {"ddof": 1} if name == "var" else {}
        got = getattr(np, name)(x, 1, where=mask, keepdims=True, **given)
        want = getattr(np, name)(host.astype(float), 1, where=mask, keepdims=True, **given)
        assert got.dtype == getattr(ops, name)(x).dtype
        within(got, want, 2.0**-20 * np.abs(want)) if got.dtype.kind == "f" else same(got, want, got.numpy().dtype.name)


def test_what_a_mask_leaves_out_has_no_gradient(cpu):
    x = kg.asarray([1.0, np.nan, 3.0], requires_grad=True)
    (x.var(where=[True, False, True]) + x.sum(where=[True, False, False])).backward()
    assert x.grad.tolist() == [0, 0, 1]


@spread()
def test_take_modes_where_alone_and_fills_for_each_side():
    host, x = Input((3, 200), "int16").made()
    for mode in "wrap", "clip":
        for indices in np.int8([-128, -1, 2, 127]), np.uint32([3, 777]):
            same(np.take(x, indices, 1, mode=mode), np.take(host, indices, 1, mode=mode))
    same(ops.where(x[0] > 0)[0], np.where(host[0] > 0)[0])
    for fills in (7, 8), ((1, 2), (3, 4)):
        same(ops.pad(x, ((1, 2), (0, 3)), constant_values=fills), np.pad(host, ((1, 2), (0, 3)), constant_values=fills))


MISUSE = [
    (lambda x: x + 300, "add: u8 cannot hold 300"),
    (lambda x: -1 * x, "multiply: u8 cannot hold -1"),
    (lambda x: operator.ior(x, 256), "bitwise_or: u8 cannot hold 256"),
    (lambda x: x**300, "power: u8 cannot hold 300"),
    (lambda x: x.clip(300), "clip: u8 cannot hold 300"),
    (lambda x: ops.where(x > 0, x, -1), "where: u8 cannot hold -1"),
    (lambda x: ops.where(x > 0, x), "where: give both"),
    (lambda x: ops.max(x, initial=256), "max: initial is 256"),
    (lambda x: ops.max(x, where=x > 0), "max: .* needs initial"),
    (lambda x: ops.sum(x, where=x), "sum: where must be bool"),
    (lambda x: ops.sum(x[0], where=x > 0), "sum: .* cannot be broadcast"),
    (lambda x: ops.exp(x, where=x > 0), "exp: the argument where= is not supported"),
    (lambda x: ops.zeros(2, order="F"), "zeros: the argument order= is not supported"),
    (lambda x: ops.sum(x=x, a=x), "sum: x is given twice"),
    (lambda x: ops.add(x, x, x), "add: too many positional"),
    (lambda x: ops.exp(x, out=x), "exp: the result is f32, and cannot be stored"),
    (lambda x: ops.sum(x, out=x), "sum: a result of shape"),
    (lambda x: ops.abs(x, out=x.numpy()), "abs: out must be a kg.Array"),
    (lambda x: ops.topk(x, 1, out=x), "topk: .* one array"),
    (lambda x: ops.take(x, [0], mode="edge"), "take: there is no mode"),
    (lambda x: ops.pad(x, 1, constant_values=(1, 2, 3)), "pad: constant_values .* a pair"),
]


@pytest.mark.parametrize(("use", "text"), MISUSE, ids=[text.partition(":")[0] for _, text in MISUSE])
def test_refusals_point_at_the_caller(cpu, use, text):
    with pytest.raises(kg.ShapeError, match=f"^{text}") as raised:
        use(ops.ones((2, 3), kg.u8))
    assert (raised.value.at.file, raised.value.at.line) == (__file__, use.__code__.co_firstlineno)


def test_integers_out_of_range_that_numpy_takes(cpu):
    host, x = Input((9,), "uint8").made()
    for use in lambda x: x < 300, lambda x: x == -1, lambda x: x / 512, lambda x: x.clip(-1, 300), lambda x: x + 255:
        same(use(x), use(host))


def test_numpy_does_not_end_a_history_unseen(cpu):
    x = kg.asarray([1.0, 2.0], requires_grad=True)
    for use in np.exp, np.linalg.norm, np.add.reduce, lambda x: np.stack([x, x]), lambda x: np.dot(x, x):
        with pytest.raises(kg.ShapeError, match="no gradient would flow"):
            use(x)
        same(use(x.detach()), use(x.numpy()))
    assert np.sum(x).requires_grad and np.take(x, [0]).requires_grad
    assert np.isfinite(x).all() and np.allclose(x, [1, 2]) and np.zeros_like(x).shape == (2,)


def test_a_bad_index_on_the_device_names_its_op_and_its_line():
    with open_device("wgpu") as device:
        x, good, bad = ops.ones((4, 3)), kg.asarray([1]), kg.asarray([4])
        for name, use in ("take", lambda: ops.take(x, bad, 0)), ("indexing", lambda: x[bad]):
            use()
            with pytest.raises(kg.BoundsError, match=f"^{name}: index 4 is outside dimension 0") as raised:
                ops.exp(np.ones(1, "f4"))
            assert (raised.value.at.file, raised.value.at.line) == (__file__, use.__code__.co_firstlineno)
        ops.take(x, good, 0)
        x[bad]
        with pytest.raises(kg.BoundsError, match=r"(?s)^take or indexing: .*take\(x, good, 0\).*x\[bad\]"):
            device.synchronize()
