"""Every op of the thread IR gives its answer in WGSL, SPIR-V and GLSL."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from kgen.codegen.glsl import print_glsl
from kgen.ir.pointwise import from_storage, storage_type, to_storage
from kgen.ir.types import Fragment, Vector, bf16, boolean, carrier, f16, f32, i8, i32, i64, integer_range, u32
from tests.support import judges
from tests.support.routes import Program, Route, vulkan_route

WGSL = [Route("wgsl", "wgpu", 0), Route("wgsl", "wgpu", -1)]
VULKAN = [
    Route("spirv", "vulkan", 0, addressed=True),
    Route("spirv", "vulkan", -1),
    Route("spirv", "vulkan", -1, addressed=True),
    Route("glsl", "vulkan", 0),
    Route("glsl", "vulkan", -1, addressed=True),
]
every_route = pytest.mark.parametrize("route", [*WGSL, Route("spirv", "wgpu", -1), *VULKAN], ids=str)


def check_columns(route, inputs, cases, compare=assert_array_equal):
    """Each case maps a name to a function of the emitter and the loaded inputs, and its expected values."""
    count = len(inputs[0])
    p = Program(threads=count)
    args = [p.load(p.buffer(array), p.thread) for array in inputs]
    places = {}
    for name, (build, _) in cases.items():
        value = build(p, *args)
        value = p.select(value, 1, 0, i32) if value.type == boolean else value
        places.setdefault(value.type, {})[name] = value
    outputs = {dtype: p.output((len(named), count), storage_type(dtype)) for dtype, named in places.items()}
    for dtype, named in places.items():
        for row, value in enumerate(named.values()):
            p.store(outputs[dtype], p.op("add", p.thread, row * count), value)
    results = route.run(p)
    for dtype, named in places.items():
        for name, found in zip(named, results[outputs[dtype]], strict=True):
            compare(found, cases[name][1], err_msg=name)


def plain(op, *places):
    return lambda p, *args: p.op(op, *(args[place] for place in places))


COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}
ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
BITS = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


@every_route
@pytest.mark.parametrize("dtype", [i32, u32, i64], ids=str)
def test_integer_ops(route, dtype):
    if dtype == i64:
        route.require("i64")
    (low, high), kind = integer_range(dtype), storage_type(dtype)
    edges = np.array([0, 1, 7, low + 1, high, high - 5, low // 3, high // 3], kind)
    a, b = np.repeat(edges, 8), np.tile(edges, 8)
    counts = np.arange(64, dtype=np.uint32) % (8 * dtype.itemsize)
    dividend, divisor = a & high, np.maximum(b & high, 1)

    def dividing(op):
        return lambda p, a, b, _: p.op(op, p.op("and", a, high), p.op("max", p.op("and", b, high), 1))

    cases = {op: (plain(op, 0, 1), f(a, b)) for op, f in (ARITHMETIC | COMPARISONS | BITS).items()}
    cases |= {op: (plain(op, 0), f(a)) for op, f in {"neg": np.negative, "abs": np.abs, "not": np.invert}.items()}
    cases |= {
        "div": (dividing("div"), dividend // divisor),
        "rem": (dividing("rem"), dividend % divisor),
        "div by a constant": (lambda p, a, *_: p.op("div", p.op("and", a, high), 6), dividend // 6),
        "shl": (plain("shl", 0, 2), a << counts.astype(kind)),
        "shr": (plain("shr", 0, 2), a >> counts.astype(kind)),
        "select": (lambda p, a, b, _: p.select(p.op("lt", a, 7), b, low), np.where(a < 7, b, kind.type(low))),
        "nested": (
            lambda p, a, b, _: p.op("sub", a, p.op("sub", p.op("mul", b, p.op("add", a, 3)), high)),
            a - (b * (a + 3) - high),
        ),
    }
    for other in i32, u32, f32:
        cases[f"to {other}"] = (lambda p, a, *_, t=other: p.convert(a, t), a.astype(storage_type(other)))
    if dtype == u32:
        cases["popcount"] = (plain("popcount", 0), np.bitwise_count(a))
        cases["clz"] = (plain("clz", 0), [32 - int(x).bit_length() for x in a])
    check_columns(route, [a, b, counts], cases)


@every_route
def test_conversions(route):
    route.require("i64")
    x = np.array([0, 0.9, 1.5, 255.99, 2.0**31 - 128, 16777216, 3.25, 1e9], np.float32)
    word = np.array([0, 0x800001, 0x80000000, 0xFF800000, 0x3F800000, 0xC0490FDB, 0x7F7FFFFF, 0xBC003C00], np.uint32)
    signed = word.view(np.int32)
    cases = {
        "f32 to i32": (lambda p, x, *_: p.convert(p.op("neg", x), i32), (-x).astype(np.int32)),
        "f32 to u32": (lambda p, x, *_: p.convert(p.op("add", x, x), u32), (x + x).astype(np.uint32)),
        "f32 to i64": (lambda p, x, *_: p.convert(p.op("mul", x, -1024), i64), (x * -1024).astype(np.int64)),
        "u32 to i64": (lambda p, _, w, __: p.convert(w, i64), word.astype(np.int64)),
        "i32 to i64": (lambda p, _, __, s: p.convert(s, i64), signed.astype(np.int64)),
    }
    for place, array in enumerate([x, word, signed]):
        for dtype in f32, i32, u32:
            expected = array.view(storage_type(dtype))
            cases[f"{array.dtype} as {dtype}"] = (lambda p, *args, n=place, t=dtype: p.bitcast(args[n], t), expected)
    check_columns(route, [x, word, signed], cases)


@every_route
def test_exact_float_and_logical_ops(route):
    edges = np.array([0, 0.5, -0.5, 1.5, 2.5, -3.75, 1024, -7], np.float32)
    a, b = np.repeat(edges, 8), np.tile(edges, 8)
    unary = {"neg": np.negative, "abs": np.abs, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": np.rint}
    cases = {op: (plain(op, 0, 1), f(a, b)) for op, f in (ARITHMETIC | COMPARISONS).items()}
    cases |= {op: (plain(op, 0), f(a)) for op, f in unary.items()}
    cases["fma"] = (plain("fma", 0, 1, 0), a * b + a)
    cases["twice negated"] = (lambda p, a, b: p.op("sub", a, p.op("neg", p.op("neg", p.op("mul", b, -2)))), a + 2 * b)
    for op, f in (BITS | {"eq": operator.eq, "ne": operator.ne}).items():
        cases[f"bool {op}"] = (lambda p, a, b, op=op: p.op(op, p.op("lt", a, 1), p.op("lt", b, 0)), f(a < 1, b < 0))
    cases["bool not"] = (lambda p, a, b: p.op("not", p.op("le", a, b)), a > b)
    cases["bool select"] = (
        lambda p, a, b: p.select(p.op("lt", a, 0), p.op("lt", b, 2), p.op("eq", a, 1.5)),
        np.where(a < 0, b < 2, a == 1.5),
    )
    check_columns(route, [a, b], cases)


@every_route
@pytest.mark.parametrize("op", ["lt", "le"])
def test_comparisons_side_by_side_are_no_template(route, op):
    """WGSL would take the arguments `a < b, b > 2` for a name with two parameters."""
    a, b = np.random.default_rng(0).integers(-5, 5, (2, 64)).astype(np.int32)

    def chosen(p, a, b):
        return p.select(p.op("lt", a, 0), p.op(op, 2, b), p.op("lt", a, b))

    check_columns(route, [a, b], {"select": (chosen, np.where(a < 0, COMPARISONS[op](2, b), a < b))})


@every_route
def test_approximate_float_ops(route):
    x = np.linspace(0.1, 3, 16, dtype=np.float32)
    functions = {op: getattr(np, op) for op in ("sqrt", "exp", "exp2", "log", "log2", "sin", "cos")}
    cases = {op: (plain(op, 0), f(x)) for op, f in functions.items()}
    cases |= {"rsqrt": (plain("rsqrt", 0), x**-0.5), "div": (lambda p, x: p.op("div", 3, x), 3 / x)}
    # The loosest promise among them, that of sin and cos.
    check_columns(route, [x], cases, lambda found, expected, **k: assert_allclose(found, expected, 0, 2.0**-11, **k))


@every_route
def test_unpack_half(route):
    halves = np.array([1, -2, 65504, 0.333, 0, np.inf, -np.inf, 2.0**-14], np.float16)

    def half(position):
        return lambda p, word: p.extract(p.pure("unpack_half", Vector(f32, 2), word), position)

    check_columns(route, [halves.view(np.uint32)], {f"half {n}": (half(n), halves[n::2]) for n in (0, 1)})


@pytest.mark.parametrize("language", ["spirv", "glsl"])
def test_pack_half_rounds_to_nearest_even(language):
    route = vulkan_route(language, "pack_half", lambda target: "half_rounding" in target.features)
    x = np.array([1.0007, 2051, 65520, 2049, -2051, 65519, 1e-7, -0.1], np.float32)
    with np.errstate(over="ignore"):
        low, high = (a.astype(np.float16).view(np.uint16).astype(np.uint32) for a in (x, -x))
    cases = {
        "both": (lambda p, x: p.pure("pack_half", u32, x, p.op("neg", x)), low | high << 16),
        "one constant": (lambda p, x: p.pure("pack_half", u32, x, p.const(2051, f32)), low | low[1] << 16),
        "constants": (lambda p, x: p.pure("pack_half", u32, *[p.const(2051, f32)] * 2), low[1] * 0x10001),
    }
    check_columns(route, [x], cases)


@every_route
@pytest.mark.parametrize("count", [1, 40])
def test_uniforms(route, count):
    """Forty do not fit the push constants."""
    route.require("i64")
    p = Program(threads=1)
    out = p.output(count + 4, np.int64)
    values = [p.uniform("n", -3, i32), p.uniform("n", 2**40 + 1, i64), p.uniform("n", 2**32 - 1, u32)]
    values += [p.uniform("scale", 7.0, f32), *(p.uniform(f"u{n}", n, i32) for n in range(count))]
    for place, value in enumerate(values):
        p.store(out, p.int(place), p.convert(value, i64))
    assert route.run(p)[out].tolist() == [-3, 2**40 + 1, 2**32 - 1, 7, *range(count)]


@every_route
def test_builtins_and_exit(route):
    p = Program(threads=4, groups=(3, 2))
    out = p.output((2, 12))
    p.add("exit_if", None, p.op("eq", p.thread, 3))
    row = p.builtin("group_y")
    p.store(out, p.op("add", p.op("mul", row, 12), p.index), p.op("add", p.op("mul", row, 100), p.index))
    expected = np.where(np.arange(12) % 4 == 3, 99, np.arange(12) + np.array([[0], [100]]))
    assert_array_equal(route.run(p)[out], expected)


@every_route
@pytest.mark.parametrize(("kind", "width"), [(np.float32, 4), (np.int32, 2), (np.uint32, 4)])
def test_vectors_and_guarded_loads(route, kind, width):
    p, data = Program(), np.arange(1, 1 + 5 * width, dtype=kind).reshape(5, width)
    source, out = p.buffer(data, width=width), p.output((2, 8, width), kind, width)
    # The constant comes back out of a negative index.
    before = p.op("sub", p.thread, 3)
    inside = p.op("lt", p.thread, 5)
    first, second = p.load(source, p.op("add", before, 3), inside), p.load(source, p.op("sub", 4, p.thread), inside)
    p.store(out, p.thread, p.vector([p.extract(first, n) for n in reversed(range(width))]))
    p.store(out, p.op("add", p.thread, 8), second)
    expected = np.zeros((2, 8, width), kind)
    expected[:, :5] = data[:, ::-1], data[::-1]
    assert_array_equal(route.run(p)[out], expected)


@pytest.mark.parametrize("route", [route for route in VULKAN if route.addressed], ids=str)
def test_addresses_reach_past_4_gib(route):
    """The buffer is given as if it began 4 GiB earlier, so none that large is needed."""
    p, data = Program(), np.arange(32, dtype=np.float32)
    source, out = p.buffer(data, width=4), p.output(32, np.float32, 4)
    p.starts = [-(2**32), 0]
    p.store(out, p.thread, p.load(source, p.op("or", p.thread, 2**28)))
    assert_array_equal(route.run(p)[out], data)


@every_route
def test_loops_and_variables(route):
    p = Program()
    out = p.output((3, 8))
    a, b, total = p.var(p.int(0), "a"), p.var(p.int(1), "b"), p.var(p.int(0), "total")
    with p.count(p.int(1), p.op("mul", p.thread, 2), step=2, rolled=True) as counter:
        old_a, old_b = p.get(a), p.get(b)
        following = p.op("add", old_a, p.get(b))
        p.set(a, old_b)
        p.set(b, following)
        fresh = p.var(p.int(0), "fresh")
        with p.count(p.int(0), counter), p.when(p.op("lt", p.get(fresh), 4)):
            p.set(fresh, p.op("add", p.get(fresh), 1))
        p.set(total, p.op("add", p.get(total), p.get(fresh)))
    rest, halvings = p.var(p.thread), p.var(p.int(0))
    with p.loop():
        p.add("break_if", None, p.op("eq", p.get(rest), 0))
        p.set(rest, p.op("shr", p.get(rest), 1))
        p.set(halvings, p.op("add", p.get(halvings), 1))
    for row, variable in enumerate([a, total, halvings]):
        p.store(out, p.op("add", p.thread, 8 * row), p.get(variable))
    expected = [[0, 1, 1, 2, 3, 5, 8, 13], [0, 1, 4, 8, 12, 16, 20, 24], [0, 1, 2, 2, 3, 3, 3, 3]]
    assert route.run(p)[out].tolist() == expected


@every_route
def test_a_value_keeps_what_its_variable_and_buffer_held(route):
    p = Program()
    out = p.output((2, 8))
    variable = p.var(p.int(3))
    stop, doubled, loaded = p.get(variable), p.op("mul", p.get(variable), 2), p.load(out, p.thread)
    with p.count(p.int(0), stop):
        p.set(variable, p.op("add", p.get(variable), 10))
    p.store(out, p.thread, p.op("add", doubled, p.get(variable)))
    p.store(out, p.op("add", p.thread, 8), loaded)
    assert route.run(p)[out].tolist() == [[39] * 8, [99] * 8]


@every_route
def test_barriers(route):
    p = Program(threads=64, groups=(2, 1))
    passed, out, scratch = p.output(128), p.output(128), p.shared(i32, 64, width=2)
    p.store(scratch, p.thread, p.vector([p.index, p.thread]))
    p.barrier()
    p.store(passed, p.index, p.extract(p.load(scratch, p.op("sub", 63, p.thread)), 0))
    p.barrier(storage=True)
    p.store(out, p.index, p.load(passed, p.op("xor", p.index, 32)))
    assert_array_equal(route.run(p)[out], np.arange(128) ^ 63 ^ 32)


@every_route
@pytest.mark.parametrize("kind", [np.int32, np.uint32])
def test_atomics(route, kind):
    p, data = Program(threads=32, groups=(2, 1)), (np.arange(64) * 4 - 79).astype(kind)
    start = np.array([5, 5, 5, -1, 2, 0, 0]).astype(kind)
    cells = p.buffer(start, "atomic")
    value, local = p.load(p.buffer(data), p.index), p.shared(cells.element, 1, access="atomic")
    for place, name in enumerate(["add", "min", "max", "and", "or"]):
        p.add("atomic", None, p.int(place), value, buffer=cells, kind=name)
    with p.when(p.op("eq", p.thread, 0)):
        p.store(local, p.int(0), p.const(1, cells.element))
    p.barrier()
    p.add("atomic", None, p.int(0), value, buffer=local, kind="add")
    p.barrier()
    with p.when(p.op("eq", p.thread, 0)):
        p.store(cells, p.op("add", p.builtin("group_x"), 5), p.load(local, p.int(0)))
    folds = [np.add, np.minimum, np.maximum, np.bitwise_and, np.bitwise_or]
    expected = [fold.reduce(data, initial=first, dtype=kind) for fold, first in zip(folds, start, strict=False)]
    assert_array_equal(route.run(p)[cells], [*expected, *(data.reshape(2, 32).sum(1, dtype=kind) + 1)])


@pytest.mark.parametrize("route", [*WGSL, *VULKAN, Route("simulator", "simulator", 0)], ids=str)
def test_float_atomics(route):
    route.require("float_atomics")
    p, data = Program(threads=32, groups=(2, 1)), np.arange(64, dtype=np.float32) / 4 - 3
    cells = p.buffer(np.float32([0.5, -2, 7, 0]), "atomic")
    p.add("atomic", None, p.op("and", p.index, 1), p.load(p.buffer(data), p.index), buffer=cells, kind="add")
    with p.when(p.op("eq", p.index, 0)):
        p.store(cells, p.int(3), p.load(cells, p.int(2)))
    assert_array_equal(route.run(p)[cells], [data[::2].sum() + 0.5, data[1::2].sum() - 2, 7, 7])


@pytest.mark.parametrize("route", WGSL + VULKAN, ids=str)
@pytest.mark.parametrize("kind", [np.int32, np.uint32])
def test_exchange(route, kind):
    """The naga 29 in wgpu crashes on any use of this result in SPIR-V. Version 30 is among the judges."""
    p, data = Program(threads=32, groups=(2, 1)), (np.arange(64) * 4 - 79).astype(kind)
    cell, value = p.buffer(np.ones(1, kind), "atomic"), p.load(p.buffer(data), p.index)
    with p.loop():
        seen = p.load(cell, p.int(0))
        p.add("break_if", None, p.add("exchange", boolean, p.int(0), seen, p.op("mul", seen, value), buffer=cell))
    assert route.run(p)[cell][0] == data.prod(dtype=kind)


@every_route
def test_shuffles(route):
    route.require("subgroups")
    p = Program(threads=128)
    out = p.output((5, 128))
    values = [p.builtin("lane"), p.builtin("subgroup_width")]
    for mask, dtype in (1, f32), (2, i32), (3, u32):
        values.append(p.convert(p.add("shuffle", dtype, p.convert(p.thread, dtype), mask=mask), i32))
    for row, value in enumerate(values):
        p.store(out, p.op("add", p.thread, 128 * row), value)
    (lane, width, *shuffled), thread = route.run(p)[out], np.arange(128)
    assert width[0] in (4, 8, 16, 32, 64, 128)
    assert_array_equal(lane, thread % width)
    assert_array_equal(shuffled, [thread ^ 1, thread ^ 2, thread ^ 3])


def matrix_program(a_type, b_type, c_type, width, built=False):
    """`a @ b + 1`, with b stored by columns and rows padded. If `built`, a is first taken apart and doubled."""
    p, random = Program(threads=width), np.random.default_rng(0)
    p.shader.subgroup_width, fragments, operands = width, [], []
    for type, transposed in (a_type, False), (b_type, True):
        values = random.integers(-7, 8, (type.rows, type.columns)).astype(storage_type(carrier(type.element)))
        lines = to_storage(values.T if transposed else values, type.element)
        words = np.ascontiguousarray(np.pad(lines, [(0, 0), (0, 16 // lines.itemsize)])).view(np.uint32)
        per_item = 4 if words.shape[1] % 4 == 0 and not transposed else 1
        source, items = p.buffer(words, width=per_item), words.size // per_item
        staged = p.shared(u32, items + 16, per_item)
        with p.count(p.thread, p.int(items), step=width) as item:
            p.store(staged, p.op("add", item, 16), p.load(source, item))
        p.barrier()
        stride = words.shape[1] // per_item
        fragments.append(p.add("matrix_load", type, p.int(16), buffer=staged, stride=stride, transposed=transposed))
        operands.append(from_storage(to_storage(values, type.element), type.element))
    if built:
        doubled = [p.op("mul", p.extract(fragments[0], n), 2) for n in range(a_type.length)]
        fragments[0], operands[0] = p.add("matrix", a_type, *doubled), operands[0] * 2
    total = p.var(p.add("matrix", c_type, *[p.const(1, c_type.element)] * c_type.length), "total")
    p.set(total, p.add("matrix_multiply", c_type, *fragments, p.get(total)))
    out, result = p.output((c_type.length, width), storage_type(c_type.element)), p.get(total)
    for position in range(c_type.length):
        p.store(out, p.op("add", p.thread, position * width), p.extract(result, position))
    return p, out, operands[0] @ operands[1] + 1


@pytest.mark.parametrize("language", ["spirv", "glsl"])
@pytest.mark.parametrize("built", [False, True], ids=["loaded", "built"])
def test_cooperative_matrices(language, built):
    route = vulkan_route(language, "cooperative matrices", lambda target: target.matrix_units, addressed=built)
    for unit in route.target.matrix_units:
        width = unit.c.rows * unit.c.columns // unit.c.length
        p, out, expected = matrix_program(unit.a, unit.b, unit.c, width, built)
        where = {"row": 0, "column": 0}
        for numbers, bits in zip(
            np.indices((unit.c.length, width)), (unit.c_map.elements, unit.c_map.lanes), strict=True
        ):
            for place, (axis, bit) in enumerate(bits):
                where[axis] = where[axis] | (numbers >> place & 1) << bit
        assert_array_equal(route.run(p)[out], expected[where["row"], where["column"]], err_msg=str(unit.a))


@pytest.mark.parametrize(("operand", "result", "depth"), [(f16, f32, 16), (bf16, f32, 16), (i8, i32, 32)], ids=str)
@pytest.mark.parametrize("addressed", [False, True])
def test_the_matrices_of_tensor_cores_are_valid(operand, result, depth, addressed):
    """No software driver has these shapes, or bf16. Atomics and barriers differ under their memory model."""
    judges.require("spirv-val", "glslang")
    a, b = Fragment(operand, 16, depth, "a", depth // 2), Fragment(operand, depth, 16, "b", depth // 2)
    p, out, _ = matrix_program(a, b, Fragment(result, 16, 16, "c", 8), 32, built=True)
    p.barrier(storage=True)
    flag = p.buffer(np.zeros(1, np.int32), "atomic")
    p.add("atomic", None, p.int(0), p.bitcast(p.load(out, p.int(0)), i32), buffer=flag, kind="max")
    shader, _ = p.finish(addressed)
    judges.validate_spirv(judges.compile_glsl(print_glsl(shader)))
