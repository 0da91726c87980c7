"""Each pointwise op, built from the hardware's, against its definition. The bounds are those of docs/numerics.md."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from kgen.compiler.numerics import Numerics
from kgen.ir.pointwise import POINTWISE, evaluate, from_storage, storage_type, to_storage
from kgen.ir.types import DTYPES, bf16, boolean, carrier, f16, f32, i32, i64, integer_range, u32
from tests.support.routes import Program, Route, vulkan_route

ROUTES = [
    Route("wgsl", "wgpu", 0),
    Route("wgsl", "wgpu", -1),
    Route("spirv", "vulkan", 0, addressed=True),
    Route("spirv", "vulkan", -1, addressed=True),
    Route("none", "simulator"),
]
every_route = pytest.mark.parametrize("route", ROUTES, ids=str)

THREADS, COUNT = 64, 8192
TINY, HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
NARROW = [dtype for dtype in DTYPES.values() if dtype.itemsize < 4]

ULPS = {
    "div": lambda x, y: 2.5,
    "sqrt": lambda x: 4.5,
    "rsqrt": lambda x: 2,
    "exp": lambda x: 3 + 2 * abs(x),
    "exp2": lambda x: 3 + 2 * abs(x),
    "expm1": lambda x: 12 + 2 * abs(x),
    "sigmoid": lambda x: 6 + 2 * abs(x),
    "log": lambda x: 6,
    "log2": lambda x: 6,
    "log10": lambda x: 7,
    "log1p": lambda x: 6,
    "hypot": lambda x, y: 6,
    "asin": lambda x: 8,
    "acos": lambda x: 8,
    "atan": lambda x: 6,
    "sinh": lambda x: 6 + 2 * abs(x),
    "cosh": lambda x: 6 + 2 * abs(x),
    "asinh": lambda x: 10,
    "acosh": lambda x: 10,
    "atanh": lambda x: 10,
    "erfinv": lambda x: 8,
    "lgamma": lambda x: 16,
    "sin": lambda x: 3,
    "cos": lambda x: 3,
    "tan": lambda x: 7,
    "atan2": lambda y, x: 6,
    "tanh": lambda x: 6,
    "erf": lambda x: 4,
    "erfc": lambda x: 12 + 3 * x * x,
    "pow": lambda x, y: 4 + np.minimum(abs(y), 32) + 10 * abs(y * np.log2(abs(x))),
    "floordiv": lambda x, y: np.where(abs(x / y) < 2**21, 0, 4),
}
"""Every other op is exact."""


def samples(dtype, seed=0):
    """Two arrays in the type's carrier: every pair of edge values, then random ones."""
    random = np.random.default_rng(seed)
    if dtype.kind == "f":
        edges = [0, 0.5, 1, 1.5, 2, 2.5, 3, 5, 31, 32, 33, 100, 127.5, 255.5, 1000, 1e5, 1e-7, 0.1, 0.625, np.pi / 2]
        edges += [np.pi, 1 - 2**-24, 2051, 8192, 65504, 65520, 2.0**31, 2.0**32, 2.0**63, 1e30, TINY, HUGE, np.inf]
        edges = np.array([*edges, np.nan], np.float32)
        edges = np.concatenate([edges, -edges])
        spreads = [random.uniform(-scale, scale, COUNT) for scale in (1, 4, 12, 90, 9000)]
        spreads += [random.integers(-40, 40, COUNT), random.normal(size=COUNT) * 10.0 ** random.uniform(-30, 37, COUNT)]
        rest = np.concatenate(spreads).astype(np.float32)
    else:
        low, high = integer_range(dtype)
        edges = [0, 1, 2, 3, 7, 31, 32, 33, 40, 63, 64, 768, 65535, 2**24 + 1, 2**31, 2**32, 2**32 + 1, high - 1, high]
        edges = np.array([n for n in (*edges, *(-n for n in edges), low) if low <= n <= high], np.int64)
        wide = random.integers(low, high, COUNT, endpoint=True)
        rest = np.concatenate([wide, wide >> random.integers(0, 8 * dtype.itemsize, COUNT) * (dtype != boolean)])
    pairs = np.repeat(edges, len(edges)), np.tile(edges, len(edges))
    columns = [np.concatenate([pair, random.choice(rest, 2 * COUNT - len(pair))]) for pair in pairs]
    return [from_storage(to_storage(column.astype(storage_type(carrier(dtype))), dtype), dtype) for column in columns]


class Bench(Program):
    """Computes many values of the same inputs in one shader."""

    def __init__(self, route, count=2 * COUNT, fast_math=False, target=None):
        super().__init__(THREADS, (count // THREADS, 1))
        self.route, self.length, self.wanted = route, count, {}
        self.numerics = Numerics(self, target or route.target, fast_math)

    def input(self, array):
        if array.dtype == bool:
            return self.op("ne", self.input(array.astype(np.int32)), 0)
        return self.load(self.buffer(array), self.index)

    def results(self):
        """Each wanted value, by its key."""
        rows = {}
        for key, value in self.wanted.items():
            word = self.select(value, 1, 0, u32) if value.type == boolean else value
            word = word if word.type == i64 else self.bitcast(word, u32)
            rows.setdefault(word.type, {})[key] = word
        outputs = {t: self.output((len(words), self.length), storage_type(t)) for t, words in rows.items()}
        for t, words in rows.items():
            for row, word in enumerate(words.values()):
                self.store(outputs[t], self.op("add", self.index, row * self.length), word)
        arrays = self.route.run(self)
        found = {key: row for t, words in rows.items() for key, row in zip(words, arrays[outputs[t]], strict=True)}
        types = {key: storage_type(value.type) for key, value in self.wanted.items()}
        return {key: row != 0 if types[key].kind == "b" else row.view(types[key]) for key, row in found.items()}


def faults(op, dtype, args, arg_types, found):
    """A description of the worst result, if any is beyond the op's bound."""
    args = np.broadcast_arrays(*args, found)[:-1]
    expected = evaluate(op, dtype, args, arg_types)
    with np.errstate(all="ignore"):
        wrong, error = found != expected, 0
        if dtype.kind == "f":
            wrong &= ~(np.isnan(found) & np.isnan(expected))
        if dtype == f32 and op not in ("cast", "bitcast", "where"):
            wrong &= ~((abs(expected) < TINY) & (found == 0))
        # Denormals may flush on the way to these.
        if dtype == f32 and op == "mul":
            wrong &= ~((abs(args[0].astype(np.float64) * args[1]) < TINY) & (found == 0))
        if dtype == f32 and op == "pow":
            wrong &= ~((args[1] < 0) & (abs(expected) > 1 / TINY) & (found == expected * np.inf))
        if dtype == f32 and op in ULPS:
            wide = [arg.astype(np.float64) for arg in args]
            exact = expected if op == "floordiv" else evaluate(op, dtype, wide, arg_types)
            # Infinity counts as the float after the greatest, and underflow may come one step early.
            distance = abs(np.clip(found.astype(np.float64), -(2.0**128), 2.0**128) - exact)
            error = distance / np.spacing(np.minimum(abs(expected), HUGE / 2 + 2.0**104))
            if op == "lgamma":
                # Below 0 it is a difference, whose error is that of the larger side.
                sides = 1 + abs(evaluate(op, dtype, [abs(args[0])], arg_types))
                error = np.where(args[0] < 0, distance / np.spacing(np.maximum(abs(expected), sides)), error)
            wrong &= ~(np.isfinite(expected) & ((error <= np.minimum(ULPS[op](*wide), 2000)) | (distance <= TINY)))
    if not wrong.any():
        return []
    worst = np.argmax(np.where(wrong, np.nan_to_num(error + 1, nan=np.inf), 0))
    operands = ", ".join(f"{type} {arg[worst]!s}" for type, arg in zip(arg_types, args, strict=True))
    return [f"{op}({operands}) is {dtype} {found[worst]!s}, not {expected[worst]!s} ({wrong.sum()} wrong)"]


def check(bench, cases):
    """Each case is an op, its result's type, its operands' types, and its operands: arrays or numbers."""
    loaded = {}
    for number, (op, dtype, arg_types, args) in enumerate(cases):
        for arg, type in zip(args, arg_types, strict=True):
            if id(arg) not in loaded:
                loaded[id(arg)] = bench.input(arg) if arg.ndim else bench.const(arg.item(), carrier(type))
        bench.wanted[number] = bench.numerics.apply(op, dtype, [loaded[id(arg)] for arg in args], arg_types)
    results = bench.results()
    problems = [faults(op, dtype, args, types, results[n]) for n, (op, dtype, types, args) in enumerate(cases)]
    assert not any(problems), "\n".join(itertools.chain(*problems))


def ops_of(dtype):
    for op, rule in POINTWISE.items():
        if rule.function and dtype.kind in rule.kinds and op != "where":
            yield op, rule.arity, boolean if rule.gives_bool else dtype


@every_route
@pytest.mark.parametrize("dtype", [f32, i32, u32, i64, boolean], ids=str)
def test_every_op(route, dtype):
    if dtype == i64:
        route.require("i64")
    x, y = samples(dtype)
    cases = [(op, result, [dtype] * arity, [x, y][:arity]) for op, arity, result in ops_of(dtype)]
    cases += [(op, boolean, [dtype] * 2, [x, x]) for op in ("eq", "ne")]
    check(Bench(route), [*cases, ("where", dtype, [boolean, dtype, dtype], [samples(boolean)[0], x, y])])


CONSTANTS = {
    f32: [0, 1, -1, 2, 3, -2, 0.5, -0.5, 2.5, 31, 33, np.inf, -np.inf, np.nan],
    i32: [0, 1, -1, 3, -3, 8, 31, 32, 768, -(2**31)],
    u32: [0, 1, 3, 8, 31, 32, 2**31, 2**32 - 1],
    i64: [0, -1, 3, 63, 64, 2**32, -(2**63)],
}


@every_route
@pytest.mark.parametrize("dtype", CONSTANTS, ids=str)
def test_ops_that_take_short_cuts_on_a_constant(route, dtype):
    if dtype == i64:
        route.require("i64")
    edges, random = np.split(samples(dtype)[1], 2)
    x = np.concatenate([edges[:128], random[:1920]])
    ops = ["pow", *(["minimum", "maximum"] if dtype == f32 else ["shl", "shr", "mulhi"])]
    divisions = ["floordiv", "mod", *["div"] * (dtype == f32)]
    constants = [np.array(value, storage_type(dtype)) for value in CONSTANTS[dtype]]
    cases = [(op, dtype, [dtype] * 2, [x, constant]) for op in ops + divisions for constant in constants]
    cases += [(op, dtype, [dtype] * 2, [constant, x]) for op in ops for constant in constants]
    cases += [(op, dtype, [dtype] * 2, [constants[-1], constants[2]]) for op in ops + divisions]
    check(Bench(route, len(x)), cases)


@every_route
@pytest.mark.parametrize("divisor", [-9, 360, 4095 / 2**14, 4097])
def test_remainders_by_a_constant_are_exact_beside_its_multiples(route, divisor):
    multiples = np.float32(divisor) * np.float32([*range(-300, 300), *range(1900, 2100), *range(4000, 8300, 20)])[:1000]
    below, above = (np.nextafter(multiples, np.float32(end)) for end in (-np.inf, np.inf))
    x = np.concatenate([multiples, below, above, samples(f32)[1][:1096]])
    x = np.where(np.abs(x) < TINY, np.float32(0), x)
    check(Bench(route, len(x)), [(op, f32, [f32] * 2, [x, np.float32(divisor)]) for op in ("fmod", "mod", "floordiv")])


@every_route
def test_nested_extrema_keep_nan(route):
    bench, (x, y), z = Bench(route), samples(f32), samples(f32, seed=1)[0][::-1].copy()
    a, b, c = map(bench.input, (x, y, z))
    pairs = list(itertools.product(["minimum", "maximum"], repeat=2))
    for outer, inner in pairs:
        first = bench.numerics.apply(inner, f32, [a, b], [f32, f32])
        bench.wanted[outer, inner] = bench.numerics.apply(outer, f32, [c, first], [f32, f32])
    for (outer, inner), found in bench.results().items():
        np.testing.assert_array_equal(found, getattr(np, outer)(z, getattr(np, inner)(x, y)))


def conversions(source, x, types):
    cases = [("cast", dtype, [source], [x]) for dtype in types]
    return cases + [("bitcast", t, [source], [x]) for t in types if t.itemsize == source.itemsize]


@every_route
def test_every_cast_and_bitcast(route):
    route.require("i64")
    for sources in (list(DTYPES.values())[:6], list(DTYPES.values())[6:]):
        check(Bench(route), [case for t in sources for case in conversions(t, samples(t)[0], DTYPES.values())])


def rounding_cases():
    """Every f16, the ties between neighbours and the f32 on each side of those, with the same for some bf16."""
    halves = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype(np.float32)
    halves[-1] = 65536
    ties = np.concatenate(
        [(halves[:-1] + halves[1:]) / 2, (np.arange(0x80, 0x7F80, 32, dtype=np.uint32) << 16 | 0x8000).view(np.float32)]
    )
    x = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), samples(f32)[1][:128]])
    x = np.resize(x, len(x) + -len(x) % THREADS)
    return x * np.random.default_rng(0).choice(np.float32([-1, 1]), len(x))


def check_rounding(route):
    x = rounding_cases()
    check(Bench(route, len(x)), [("cast", dtype, [f32], [x]) for dtype in (f16, bf16)])


@every_route
def test_floats_round_to_nearest_even(route):
    check_rounding(route)


@pytest.mark.driver
def test_floats_round_to_nearest_even_in_hardware():
    check_rounding(vulkan_route("spirv", "pack_half", lambda target: "half_rounding" in target.features))


@every_route
def test_words_unpack_and_pack(route):
    words = np.random.default_rng(0).integers(0, 2**32, 2 * COUNT).astype(np.uint32)
    words[::2] &= 0x01010101
    bench, expected, floats = Bench(route), {}, samples(f32)
    word, numerics, wide = bench.input(words), bench.numerics, [bench.input(x) for x in floats]
    for dtype in NARROW:
        count = 4 // dtype.itemsize
        raw = words.view(np.uint8) != 0 if dtype == boolean else words.view(storage_type(dtype))
        elements = from_storage(raw, dtype).reshape(-1, count)
        parts = [numerics.unpack(word, position, dtype) for position in range(count)]
        for position, part in enumerate(parts):
            bench.wanted[dtype, position], expected[dtype, position] = part, elements[:, position]
        bench.wanted[dtype, "moving"] = numerics.unpack(word, bench.op("and", bench.index, count - 1), dtype)
        expected[dtype, "moving"] = elements[np.arange(len(words)), np.arange(len(words)) % count]
        for name, order in ("same", slice(None)), ("reversed", slice(None, None, -1)), ("first", slice(1)):
            kept = np.zeros((len(words), count), raw.dtype)
            kept[:, : len(parts[order])] = raw.reshape(-1, count)[:, order]
            bench.wanted[dtype, name] = numerics.pack(parts[order], dtype)
            expected[dtype, name] = kept.view(np.uint32)[:, 0]
    for dtype in f16, bf16:
        rounded = [numerics.apply("cast", dtype, [x], [f32]) for x in wide]
        bench.wanted[dtype, "rounded"] = numerics.pack(rounded, dtype)
        expected[dtype, "rounded"] = np.stack([evaluate("cast", dtype, [x], [f32]) for x in floats], 1)
    for key, found in bench.results().items():
        if key[1] == "rounded":
            found = from_storage(found.view(storage_type(key[0])), key[0]).reshape(-1, 2)
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(found, expected[key], err_msg=str(key))


@every_route
def test_fast_math_is_right_on_ordinary_values(route):
    x, y = np.random.default_rng(0).uniform(-100, 100, (2, 2 * COUNT)).astype(np.float32)
    cases = [(op, f32, [f32], [x]) for op in ("sin", "cos", "tan")]
    cases += [(op, f32, [f32, f32], [x, y]) for op in ("minimum", "maximum")]
    target = replace(route.target, features=frozenset())
    check(Bench(route, fast_math=True, target=target), cases + conversions(f32, x, [f16, bf16, i32, u32]))


def test_the_check_notices_small_errors():
    x = np.float32([0.3, 2, 1000])
    assert not faults("sin", f32, [x], [f32], np.sin(x))
    assert faults("sin", f32, [x], [f32], np.sin(x) * np.float32(1 + 2**-20))
    assert faults("log", f32, [-x], [f32], np.log(x))
    assert faults("neg", f32, [x], [f32], -np.nextafter(x, 0))
