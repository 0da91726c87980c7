"""kg.Array's operators, subscripts and methods, and what all ops do with their arguments."""

import operator
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st

import kgen as kg
from kgen import ops
from kgen.runtime.launch import cache
from tests.support.array_cases import Input, same, spread, values
from tests.support.devices import open_device

ARITHMETIC = ["add", "sub", "mul", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]


@pytest.fixture
def cpu():
    with kg.device("cpu"):
        yield


@pytest.mark.parametrize("name", [*ARITHMETIC, "truediv", "lt", "le", "gt", "ge", "eq", "ne", "matmul"])
def test_operators(cpu, name):
    a, b = np.array([[1, 2], [4, 8]], "i4"), np.array([2, 4], "i4")
    x, y, use = kg.asarray(a), kg.asarray(b), getattr(operator, f"__{name}__")
    for left, right, want in [(x, y, use(a, b)), (a, y, use(a, b)), (x, b.tolist(), use(a, b))] + (
        [] if name == "matmul" else [(x, 2, use(a, 2)), (3, x, use(3, a)), (np.int32(3), x, use(3, a))]
    ):
        same(got := use(left, right), want)
        assert type(got) is kg.Array
    if name in ARITHMETIC:
        row, update = x[1], getattr(operator, f"__i{name}__")
        assert update(x, y) is x
        same(row, update(a, b)[1])


@spread()
def test_updates_in_place_reach_views_and_read_old_values():
    host, array = Input((67, 9), "int16").made()
    for x in host, array:
        x[1:] += x[:-1]
        x.T[2] = -3
        x[::-2, 3] *= x[0, 0]
        x[0] = np.arange(9.0)[None]
        x[x < -100] = 1
        x[[1, 3], ::4] += 5
    same(array, host)


def test_methods_and_conversions(cpu):
    host, array = Input((2, 3, 4), "int32").made(lambda x: x % 4)
    for name in "sum prod max min argmax argmin any all cumsum cumprod".split():  # noqa: SIM905
        same(getattr(array, name)(axis=1), getattr(host, name)(axis=1))
        same(got := getattr(np, name)(array, 0), getattr(host, name)(0))
        assert type(got) is kg.Array
    for use in (
        lambda x: (x.mean(2), x.var(2), np.std(x, 0)),
        lambda x: (-x, +x, ~x, abs(x - 2), x.clip(1, 2), x.astype("float16"), x.round(), x.take([1, 0], 2)),
        lambda x: (x.transpose(), x.transpose(1, 0, 2), x.transpose((2, 0, 1)), x.mT, x.swapaxes(0, 1)),
        lambda x: (x.T.ravel(), x.flatten(), x[:1].squeeze(), *x.nonzero()),
    ):
        for got, want in zip(use(array), use(host), strict=True):
            same(got, want)
    assert (3 in array, 4 in array, array == None, array.nbytes) == (True, False, False, 96)  # noqa: E711
    assert array.tolist() == host.tolist() and range(9)[array.max()] == 3 and f"{array.max() / 2:.2f}" == "1.50"


def test_repr_shows_the_elements(cpu):
    assert repr(kg.asarray([[1, 2], [3, 4]])) == "kg.Array([[1, 2],\n          [3, 4]], dtype=i32, device='cpu')"
    assert repr(ops.arange(5000)) == (
        "kg.Array([   0,    1,    2, ..., 4997, 4998, 4999], shape=(5000,), dtype=i32, device='cpu')"
    )


SHAPE = (4, 3, 5, 67)


@st.composite
def subscripts(draw):
    items, dimension = [], 0
    for kind in draw(st.lists(st.sampled_from("amsi:n.cb"), min_size=1, max_size=4)):
        if dimension >= len(SHAPE) or (kind == "." and any(item is ... for item in items)):
            break
        extent, count = SHAPE[dimension], draw(st.integers(1, 2))
        mask = values(SHAPE[dimension : dimension + count], "bool", count)
        choices = {"a": np.array([-1, 0, 1]), "c": [[2], [0]], "m": mask, "b": count == 1, "i": extent - 2, "n": None}
        items.append((choices | {"s": slice(None, None, -2), ":": slice(None), ".": ...})[kind])
        dimension += mask.ndim if kind == "m" else kind not in "n.b"
    return tuple(items)


@spread(subscripts(), st.booleans(), st.booleans(), oracle=120, gpu=4)
def test_subscripts(index, on_device, is_number):
    host, array = Input(SHAPE, "float16").made()
    try:
        want = host[index]
    except IndexError:
        assume(False)
    resident = tuple(kg.asarray(i.tolist()) if on_device and isinstance(i, np.ndarray) else i for i in index)
    same(array[resident], want)
    # Positions that repeat get equal values, so it does not matter which wins.
    value = 2.5 if is_number else -want
    host[index], array[resident] = value, value
    same(array, host)


MISUSE = [
    (lambda x: ops.sum(x, axis=2), "sum: axis 2 is out of range for an array of 2 dimensions"),
    (lambda x: x.sum((0, -2)), r"sum: axis \(0, -2\) names a dimension twice"),
    (lambda x: x + x.T, r"add: the shapes \(2, 3\) and \(3, 2\) do not broadcast"),
    (lambda x: x[:0].max(0), "max: an array of shape .* has no elements"),
    (lambda x: x & x, "bitwise_and: an operand of &"),
    (lambda x: x.astype(int) ** -1, "power: an integer cannot be raised to a negative power"),
    (lambda x: operator.iadd(x.astype(int), 0.5), "add: the result is f32, and cannot be stored in place in i32"),
    (lambda x: operator.iadd(x[0], x), r"add: a result of shape \(2, 3\) does not fit"),
    (lambda x: operator.setitem(x, 0, [1, 2]), r"assignment: a value of shape \(2,\) does not fit"),
    (lambda x: operator.setitem(ops.broadcast_to(x, (2, 2, 3)), ..., 1), "assignment: .* broadcast view"),
    (lambda x: x[x[0] > 0], r"indexing: a mask of shape \(3,\) does not fit"),
    (lambda x: ops.exp("text"), "exp: x is a str"),
    (lambda x: ops.exp(None), "exp: x is a NoneType"),
    (lambda x: ops.sum(None), "sum: x .*None"),
    (lambda x: ops.gelu(x, "fast"), "gelu: approximate must be"),
    (lambda x: ops.stack([x, x.T]), "stack: the arrays must have one shape"),
    (lambda x: ops.concatenate([x, x.T]), "concatenate: .* may differ only along axis 0"),
    (lambda x: ops.concatenate([]), "concatenate: there must be at least one array"),
    (lambda x: ops.pad(x, -1), "pad: pad_width must be at least 0"),
    (lambda x: ops.reshape(x.numpy(), 5), "reshape: .* cannot be reshaped"),
    (lambda x: ops.broadcast_to(x, (3, 3)), "broadcast_to: .* cannot be broadcast"),
    (lambda x: ops.squeeze(x, 0), "squeeze: axis 0 .* does not have extent 1"),
    (lambda x: ops.zeros((2, -1)), "zeros: shape is .* negative"),
    (lambda x: ops.full(2, 300, kg.u8), "full: fill_value is 300, which does not fit u8"),
    (lambda x: ops.arange(0, 5, 0), "arange: there is no range"),
    (lambda x: ops.topk(x, 4), "topk: k is 4, and axis 1 has only 3"),
    (lambda x: ops.take(x, x), "take: indices must be integers"),
    (lambda x: ops.take_along_axis(x, [[0]] * 3), "take_along_axis: .* must broadcast"),
    (lambda x: ops.scatter_add(x, 0, [[0] * 4], x), "scatter_add: .* no larger than src"),
    (lambda x: ops.random.bernoulli(1.5), "bernoulli: p must be between 0 and 1"),
    (lambda x: ops.random.normal(seed=-1), "normal: seed must be at least 0"),
]


@pytest.mark.parametrize(("use", "text"), MISUSE, ids=[text.partition(":")[0] for _, text in MISUSE])
def test_errors_name_the_op_and_point_at_its_caller(cpu, use, text):
    with pytest.raises(kg.Error, match=f"^{text}") as raised:
        use(ops.ones((2, 3)))
    assert (raised.value.at.file, raised.value.at.line) == (__file__, use.__code__.co_firstlineno)


def test_numpy_in_gives_numpy_out_and_one_array_keeps_the_result_on_its_device(cpu):
    host = np.ones(3, "f4")
    assert type(ops.add(host, 1)) is np.ndarray and type(ops.topk(host, 1).indices) is np.ndarray
    device = open_device("wgpu")
    assert ops.add(host, kg.asarray(host, device=device)).device is device
    with pytest.warns(kg.PrecisionWarning, match="b is float64"):
        ops.add(host, np.ones(3))


def test_shapes_ranks_and_axes_share_compilations(monkeypatch):
    built, build = [], cache.Executable
    monkeypatch.setattr(cache, "Executable", lambda *given: built.append(given) or build(*given))
    with open_device("wgpu"):
        for n in range(2, 22):
            x = ops.ones((n, 3, 2, n + 1, 2)[: 3 + n % 3])
            same(ops.sum(x + x, 1 + n % (x.ndim - 2)), np.full(x.shape, 2.0).sum(1 + n % (x.ndim - 2)))
    assert len(built) <= 8


def test_the_library_is_loaded_at_its_first_use():
    code = "import sys, kgen; assert 'kgen.ops' not in sys.modules; assert int(kgen.asarray(1, device='cpu') + 2) == 3"
    subprocess.run([sys.executable, "-c", code], check=True)
