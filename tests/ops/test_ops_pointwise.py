"""Pointwise ops, copies, views, creation and random numbers, against NumPy."""

import math

import numpy as np
import pytest
from hypothesis import strategies as st

import kgen as kg
from kgen import ops
from kgen.ops.random import philox
from tests.support.array_cases import (
    EVERY_TYPE,
    FLOATS,
    INTEGERS,
    Input,
    broadcasting_to,
    inputs,
    same,
    shapes,
    spread,
    values,
    with_axis,
    within,
)

erf, erfc = np.vectorize(math.erf, otypes="d"), np.vectorize(math.erfc, otypes="d")


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def tanh_argument(x):
    return (8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)


# The float64 answer, and the bound in units of 2^-23 of it, as docs/numerics.md states them.
APPROXIMATE = {
    "sqrt": (np.sqrt, lambda x: 4.5),
    "rsqrt": (lambda x: 1 / np.sqrt(x), lambda x: 2),
    "reciprocal": (np.reciprocal, lambda x: 2.5),
    "square": (np.square, lambda x: 0.5),
    "exp": (np.exp, lambda x: 3 + 2 * abs(x)),
    "exp2": (np.exp2, lambda x: 3 + 2 * abs(x)),
    "expm1": (np.expm1, lambda x: 12 + 2 * abs(x)),
    "log": (np.log, lambda x: 6),
    "log2": (np.log2, lambda x: 6),
    "log1p": (np.log1p, lambda x: 6),
    "sin": (np.sin, lambda x: 3),
    "cos": (np.cos, lambda x: 3),
    "tan": (np.tan, lambda x: 7),
    "tanh": (np.tanh, lambda x: 6),
    "sigmoid": (sigmoid, lambda x: 6 + 2 * abs(x)),
    "erf": (erf, lambda x: 4),
    "erfc": (erfc, lambda x: 12 + 3 * x**2),
    "silu": (lambda x: x * sigmoid(x), lambda x: 7 + 2 * abs(x)),
    "gelu": (lambda x: x / 2 * erfc(-x / 2**0.5), lambda x: 16 + 3 * x**2),
    "softplus": (lambda x: np.logaddexp(0, x), lambda x: 12 + 3 * abs(x)),
}
EXACT_UNARY = ["abs", "sign", "floor", "ceil", "round", "isnan", "isinf", "isfinite", "negative", "logical_not"]
EXACT_BINARY = ["minimum", "maximum", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
EXACT_BINARY += ["logical_and", "logical_or", "logical_xor"]
ON_INTEGERS = ["add", "subtract", "multiply", "floor_divide", "remainder", "bitwise_and", "bitwise_or", "bitwise_xor"]
EDGES = np.array([0, 1, -1, 0.5, 2.5, -14, 12, 30, np.inf, -np.inf, np.nan], "f4")


@pytest.fixture
def cpu():
    with kg.device("cpu"), np.errstate(all="ignore"):
        yield


@st.composite
def pairs(draw, dtypes):
    first = draw(inputs(dtypes=dtypes))
    return draw(st.permutations([first, draw(broadcasting_to(first.shape, [first.dtype]))]))


def check_approximate(name, host, array):
    answer, units = APPROXIMATE[name]
    with np.errstate(all="ignore"):
        want = answer(wide := host.astype("f8"))
        within(got := getattr(ops, name)(array), want, np.nan_to_num(units(wide) * 2.0**-23 * abs(want)))
    assert got.dtype == array.dtype


def test_each_function_is_the_one_named(cpu):
    x, y = np.meshgrid(EDGES, EDGES)
    for name in APPROXIMATE:
        check_approximate(name, EDGES, EDGES)
    for name in EXACT_UNARY:
        same(getattr(ops, name)(x), getattr(np, name)(x))
    for name in [*EXACT_BINARY, "add", "subtract", "multiply", "divide"]:
        same(getattr(ops, name)(x, y), getattr(np, name)(x, y))
    same(ops.relu(x), np.maximum(x, 0))
    within(ops.atan2(x, y), np.arctan2(x, y, dtype="f8"), 6 * 2.0**-23 * np.pi)
    a, b = values(50, "int32"), values(50, "int32", 1) % 9
    for name in [*ON_INTEGERS, "left_shift", "right_shift", "power"]:
        same(getattr(ops, name)(a, b), getattr(np, name)(a, b))
    same(ops.invert(a), ~a)
    same(ops.mulhi(a, b), a.astype("i8") * b >> 32)
    same(ops.popcount(b), np.bitwise_count(b), "int32")
    same(ops.clz(b), [32 - int(n).bit_length() for n in b])
    same(ops.bitcast(x, kg.i32), x.view("i4"))
    for decimals in -1, 0, 2:
        same(ops.round(b * 5 - 20, decimals), np.round(b * 5 - 20, decimals))
        same(ops.round(x * 10, decimals), np.round(x * 10, decimals))
    for low, high in (None, 1), (0, None), (None, None), (-1, y):
        same(ops.clip(x, low, high), np.clip(x, -np.inf if low is None else low, high))


@spread(st.sampled_from(list(APPROXIMATE)[::-1]), inputs(dtypes=FLOATS))
def test_approximate_functions(name, case):
    check_approximate(name, *case.made(lambda x: (x * 3).astype(x.dtype)))


@spread()
def test_activations_keep_their_tails():
    x = np.linspace(-9, 25, 1000, dtype="f4")
    for name in "silu", "gelu", "softplus":
        check_approximate(name, x, x)
    want = x * sigmoid(inner := tanh_argument(x.astype("f8")))
    within(ops.gelu(x, approximate="tanh"), want, (7 + 6 * abs(inner)) * 2.0**-23 * abs(want))
    want = np.logaddexp(0, 8 * x.astype("f8")) / 8
    within(ops.softplus(x, beta=8, threshold=1000), want, (12 + 24 * abs(x)) * 2.0**-23 * want)


@spread(st.sampled_from(EXACT_BINARY), pairs(EVERY_TYPE), gpu=6)
def test_comparisons_broadcast(name, cases):
    (a, x), (b, y) = (case.made() for case in cases)
    same(getattr(ops, name)(x, y), getattr(np, name)(a, b))


@spread(st.sampled_from(ON_INTEGERS), pairs(INTEGERS), gpu=6)
def test_integer_arithmetic(name, cases):
    (a, x), (b, y) = (case.made() for case in cases)
    with np.errstate(all="ignore"):
        same(getattr(ops, name)(x, y), getattr(np, name)(a, b))


@spread()
def test_numbers_adapt_and_small_powers_are_exact():
    host = np.array([-2, 0, 5, 1.5], "f2")
    same(ops.subtract(1, host), 1 - host)
    same(ops.power(host, 3), host**3)
    same(ops.power(np.array([2, 3], "i4"), 2.0), [4.0, 9.0])
    same(ops.add(1, 2.5), 3.5)


@spread(inputs(), st.data())
def test_where_and_masked_fill(case, data):
    (a, x), (m, mask) = case.made(), data.draw(broadcasting_to(case.shape, ["bool"])).made()
    b, y = data.draw(broadcasting_to(case.shape, [case.dtype])).made()
    same(ops.where(mask, y, x), np.where(m, b, a))
    same(ops.masked_fill(x, mask, 1), np.where(m, np.ones((), a.dtype), a))


@spread(inputs(dtypes=[*FLOATS, "int8", "bool"]), st.sampled_from(["float16", "int32", "float32", "bool"]))
def test_astype(case, dtype):
    host, array = case.made()
    same(ops.astype(array, dtype), host.astype("f4").astype(dtype))
    same(dense := ops.ascontiguousarray(array), np.ascontiguousarray(host))
    assert dense._layout.is_dense


@spread(with_axis(inputs(least_rank=1)), st.data(), gpu=3)
def test_concatenate_and_stack(case_and_axis, data):
    case, axis = case_and_axis
    other = list(case.shape)
    other[axis] = data.draw(st.integers(0, 5))
    (a, x), (b, y) = case.made(), data.draw(inputs(tuple(other), [case.dtype])).made()
    same(ops.concatenate([y, x, b], axis), np.concatenate([b, a, b], axis))
    same(ops.stack([x, x[::-1]], axis), np.stack([a, a[::-1]], axis))


def test_concatenate_promotes_as_add_does(cpu):
    for a in (values(1, dtype) for dtype in EVERY_TYPE[1:] if dtype != "uint32"):
        for b in (values(1, dtype) for dtype in ("float16", "int8", "uint8", "uint16")):
            assert ops.concatenate([a, b], None).dtype == ops.add(a, b).dtype


@spread(
    inputs(least_rank=1, empty=False), st.sampled_from(["reflect", "constant", "edge", "symmetric", "wrap"]), st.data()
)
def test_pad(case, mode, data):
    host, array = case.made()
    widths = [data.draw(st.sampled_from([(2, 1), (0, 0), (0, 9)])) for _ in case.shape]
    fill = {"constant_values": 1} if mode == "constant" else {}
    same(ops.pad(array, widths, mode, **fill), np.pad(host, widths, mode, **fill))


@spread(inputs(least_rank=2), st.sampled_from(["tril", "triu"]), st.integers(-3, 3), gpu=3)
def test_triangles(case, name, k):
    host, array = case.made()
    same(getattr(ops, name)(array, k), getattr(np, name)(host, k))


VIEWS = [
    ("reshape", (4, -1)),
    ("transpose",),
    ("transpose", (1, -1, 0, 2)),
    ("permute_dims", (3, 2, 0, 1)),
    ("swapaxes", 0, -1),
    ("moveaxis", (0, 1), (-1, 0)),
    ("squeeze",),
    ("squeeze", 1),
    ("expand_dims", (0, -1)),
    ("broadcast_to", (2, 2, 5, 3, 4)),
    ("flip",),
    ("flip", (0, -1)),
]


@pytest.mark.parametrize("call", VIEWS, ids=str)
def test_views_share_memory(cpu, call):
    (name, *arguments), (host, array) = call, Input((2, 1, 3, 4)).made()
    want = getattr(np, name)(host, *arguments)
    same(seen := getattr(ops, name)(array, *arguments), want)
    same(seen_on_host := getattr(ops, name)(host, *arguments), want)
    assert seen._stored() is array._stored() and np.shares_memory(seen_on_host, host)


@spread(shapes(), st.sampled_from([t for t in EVERY_TYPE if t != "bfloat16"]), gpu=3)
def test_filled_arrays(shape, dtype):
    same(ops.zeros(shape, dtype), np.zeros(shape, dtype))
    same(ops.ones_like(values(shape, dtype)), np.ones(shape, dtype))
    same(ops.full_like(ops.empty(shape, dtype), 7.0), np.full(shape, 7, dtype))


@spread()
def test_ranges_and_diagonals():
    for bounds in (1031,), (5, -7, -3), (4, 2), (-(2**31), 2**31 - 1, 2**30 + 1), (0.5, 300, 0.25):
        same(ops.arange(*bounds), np.arange(*bounds))
    same(ops.arange(2**32 - 3, 2**32, dtype=kg.u32), np.arange(2**32 - 3, 2**32, dtype="u4"))
    same(ops.arange(2.0**24, 2.0**24 + 3.5, dtype=int), 2**24 + np.arange(4))
    same(ops.arange(-(2**25) - 1, 2**25, 2**24, dtype=float), np.arange(-(2**25) - 1, 2**25, 2**24).astype("f4"))
    same(ops.full(1, 2.0**24 + 1, int), [2**24 + 1])
    same(ops.eye(5, 67, -2, dtype=bool), np.eye(5, 67, -2, dtype=bool))
    same(ops.full((2, 3), [1, 2, 3]), np.full((2, 3), [1, 2, 3]))
    same(ops.full(1, 2**32 - 1, kg.u32), np.full(1, 2**32 - 1, "u4"))


@kg.kernel
def philox_blocks(counters, keys):
    n, w = kg.axes(1)[0], kg.arange(4)
    a, b, c, d = philox([counters[n, k] for k in range(4)], (keys[n, 0], keys[n, 1]))
    return kg.where(w == 0, a, kg.where(w == 1, b, kg.where(w == 2, c, d))).order(n, w)


# The known answers of Random123 for philox4x32 with 10 rounds: the counter, the key and the block.
KNOWN_BLOCKS = """
00000000 00000000 00000000 00000000  00000000 00000000  6627e8d5 e169c58d bc57ac4c 9b00dbd8
ffffffff ffffffff ffffffff ffffffff  ffffffff ffffffff  408f276d 41c83b0e a20bc7c6 6d5451fd
243f6a88 85a308d3 13198a2e 03707344  a4093822 299f31d0  d16cfe09 94fdcceb 5001e420 24126ea1
"""


def test_philox_gives_the_published_vectors(device):
    known = np.array([int(word, 16) for word in KNOWN_BLOCKS.split()], "u4").reshape(3, 10)
    same(philox_blocks(known[:, :4], known[:, 4:6]), known[:, 6:])


@spread()
def test_random_numbers_are_a_function_of_seed_offset_and_index():
    stream = {"seed": 0xFEDCBA9876543210, "offset": 2**63 + 5}
    counters = np.array([[n, 0, 5, 2**31] for n in range(1025)], "u4")
    with kg.device("cpu"):
        words = philox_blocks(counters, np.tile(np.array([0x76543210, 0xFEDCBA98], "u4"), (1025, 1))).ravel()
    unit = (words >> 8) * 2.0**-24
    same(ops.random.bits((3, 1365), **stream), words[:4095].reshape(3, -1))
    same(ops.random.uniform(size=4097, **stream), unit[:4097])
    same(ops.random.uniform(size=4100, dtype=kg.f16, **stream), (words >> 21) * 2.0**-11, "float16")
    same(ops.random.uniform([0, 0], [[1], [4]], **stream), unit[:4].reshape(2, 2) * [[1], [4]])
    same(ops.random.bernoulli(0.25, 4100, **stream), unit < 0.25)
    same(ops.random.bernoulli(np.full(4100, 0.25, "f4"), **stream), unit < 0.25)
    radius, angle = np.sqrt(-2 * np.log(1 - unit[::2])), 2 * np.pi * unit[1::2]
    want = np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).ravel()
    within(ops.random.normal(1, 2, 4100, **stream), 1 + 2 * want, 2 * radius.repeat(2) * 20 * 2.0**-23)


def test_the_default_stream_advances_and_resumes(cpu):
    ops.random.seed(7)
    first, state, second = ops.random.bits(8), ops.random.get_state(), ops.random.bits(8)
    same(first, ops.random.bits(8, seed=7))
    same(second, ops.random.bits(8, seed=7, offset=1))
    ops.random.set_state(state)
    same(ops.random.bits(8), second)
