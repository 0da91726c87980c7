"""Kernels with control flow or checked indices read as a person would write them, and keep their meaning."""

import itertools
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kgen as kg
from kgen.codegen.glsl import print_glsl
from kgen.codegen.wgsl import print_wgsl
from kgen.ir.target import PROFILES
from kgen.ir.thread import Buffer
from kgen.ir.types import boolean, f32, i32, u32
from tests.support import judges
from tests.support.plans import plan_of
from tests.support.routes import Program, Route

either_language = pytest.mark.parametrize("print_shader", [print_wgsl, print_glsl])
every_printer = pytest.mark.parametrize("route", [Route("wgsl", "wgpu"), Route("glsl", "vulkan")], ids=str)


def code_of(print_shader, kernel, signature):
    """The text of a kernel's one shader, which the validators accept, less its comments."""
    (dispatch,) = plan_of(kernel, signature, PROFILES["webgpu"], typical=2048).dispatches()
    judges.judge(dispatch.shader)
    return re.sub(r" *//.*\n", "", print_shader(dispatch.shader))


def median(x):
    p, c = kg.axes(2)
    a = kg.empty((x.shape[0], 5), kg.f32)
    a[p, c] = x[p, c]
    for n in range(1, 5):
        key, j = a[p, n], n - 1
        while j >= 0 and a[p, j] > key:
            a[p, j + 1] = a[p, j]
            j -= 1
        a[p, j + 1] = key
    return a[p, 2].order(p)


@either_language
def test_bounds_checks_call_one_function(print_shader):
    text = code_of(print_shader, median, "f32[N, 5]")
    assert text.count("atomicMax(") == 1 and text.count(" report_fault(") == 1 + 4 * 4


@either_language
def test_each_shape_of_record_has_its_function(print_shader):
    def talkative(x, k):
        (i,) = kg.axes(1)
        kg.debug_print(x[i], k[i])
        kg.debug_print(2 * x[i], 1 + k[i])
        assert x[i] > 0, f"{x[i]} is too small"
        return x[k[i]].order(i)

    helpers, main = code_of(print_shader, talkative, "f32[1], i32[1]").split(" main(")
    assert sorted(re.findall(r"^(?:fn|void) (\w+)", helpers, re.MULTILINE)) == [
        "print_line",
        "report_assert",
        "report_fault",
    ]
    assert "atomic" not in main and main.count("print_line(") == 2


def test_an_array_of_floats_is_declared_so():
    text = code_of(print_wgsl, median, "f32[N, 5]")
    assert "var<private> a: array<f32, 5>" in text and "bitcast" not in text.split(" main(")[1]


@every_printer
def test_an_array_of_two_types_keeps_its_bits(route):
    p = Program(threads=1)
    out, words = p.output(2), Buffer("words", u32, access="private", length=3)
    p.shader.private.append(words)
    p.store(words, p.thread, p.bitcast(p.load(p.buffer(np.float32([1])), p.thread), u32))
    p.store(words, p.int(1), p.bitcast(p.op("sub", p.thread, 7), u32))
    p.store(words, p.int(2), p.load(words, p.thread))
    for place in 0, 1:
        p.store(out, p.int(place), p.bitcast(p.load(words, p.int(place + 1)), i32))
    assert route.run(p)[out].tolist() == [-7, 0x3F800000]


def first_over(x, r):
    for t in range(x.shape[1]):
        ch = x[r, t]
        if ch == 0:
            continue
        if ch > 0:
            return t, ch
    return -1, 0


def search(x):
    r = kg.arange(x.shape[0])
    place, found = first_over(x, r)
    return (place + found).order(r)


def collatz(x):
    (i,) = kg.axes(1)
    n, steps = x[i], 0
    while n != 1:
        if steps >= 50:
            break
        n, steps = n // 2 if n % 2 == 0 else 3 * n + 1, steps + 1
    return steps.order(i)


@either_language
def test_loops_have_their_tests_in_their_heads(print_shader):
    assert re.search(r"for \((var|int) t = 0; t < params.x_shape1; t\+\+\)", code_of(print_shader, search, "i32[R, C]"))
    assert re.search(r"while \(in_range .*n\w* != 1", code_of(print_shader, collatz, "i32[N]"))


@either_language
def test_a_thread_leaves_its_loop_in_the_branch_that_reports(print_shader):
    assert len(re.findall(r"report_fault\(.*\n *break;", code_of(print_shader, median, "f32[N, 5]"))) == 3 * 4


@every_printer
@pytest.mark.parametrize("use", ["none", "after the loop", "inside the loop", "as the bound", "in an outer loop"])
def test_a_counter_keeps_its_values_however_else_it_is_used(route, use):
    def program():
        p = Program(threads=4)
        out, total, five = p.output(4), p.var(p.int(0), "total"), p.int(5)
        kept = p.var(p.int(0), "n")
        with p.count(p.int(0), p.int(2)):
            counter = kept if use == "in an outer loop" else p.var(p.int(0), "n")
            with p.loop():
                number = p.get(counter)
                p.add("break_if", None, p.op("le", number if use == "as the bound" else five, number))
                p.set(counter, p.op("add", number, 1))
                p.set(total, p.op("add", p.get(total), p.get(counter) if use == "inside the loop" else number))
                p.add("break_if", None, p.op("lt", p.thread, number))
            if use == "after the loop":
                p.set(total, p.op("mul", p.get(total), p.get(counter)))
        p.store(out, p.thread, p.get(total))
        return p, out

    (p, out), (scalar, expected) = program(), program()
    assert_array_equal(route.run(p)[out], Route("spirv", "vulkan").run(scalar)[expected])
    assert ("for (var n = 0" in print_wgsl(p.finish()[0])) == (use == "none")


@pytest.mark.parametrize(("kernel", "signature"), [(search, "i32[R, C]"), (collatz, "i32[N]"), (median, "f32[N, 5]")])
def test_no_step_does_nothing(kernel, signature):
    text = code_of(print_wgsl, kernel, signature)
    assert not re.search(r"select\((true|false)|!\(!|!\(\w+ == |\+ 0u?\b|> -1i", text)


@every_printer
def test_logic_on_constants_is_folded_and_keeps_its_meaning(route):
    """The first condition compares floats, one of them a NaN, so its negation is not the opposite comparison."""
    p, x = Program(threads=6), np.float32([-1, -1, 1, 1, np.nan, np.nan])
    tests = {
        "first": (lambda: p.add("lt", boolean, p.load(source, p.thread), p.const(0, f32)), x < 0),
        "second": (lambda: p.add("lt", boolean, p.op("and", p.thread, 1), p.int(1)), np.arange(6) % 2 < 1),
        "true": (lambda: p.const(True, boolean), np.full(6, True)),
        "false": (lambda: p.const(False, boolean), np.full(6, False)),
    }
    source, out, expected = p.buffer(x), p.output((2 * 4**3, 6)), []
    for is_negated, *cases in itertools.product((False, True), *[tests.values()] * 3):
        (condition, yes, no), (holds, a, b) = (make() for make, _ in cases), (values for _, values in cases)
        chosen = p.add("select", boolean, p.add("not", boolean, condition) if is_negated else condition, yes, no)
        place = p.op("add", p.thread, 6 * len(expected))
        p.store(out, place, p.int(0))
        with p.when(chosen):
            p.store(out, place, p.int(1))
        expected.append(np.where(holds != is_negated, a, b))
    assert_array_equal(route.run(p)[out], expected)
    assert not re.search("true|false", print_wgsl(p.finish()[0]))


@every_printer
def test_arithmetic_on_constants_is_folded_unless_devices_may_differ(route):
    p = Program(threads=1)
    out, tenth, large = p.output(3, np.float32), p.const(0.1, f32), p.const(3e38, f32)
    p.store(out, p.op("sub", p.op("mul", p.int(2**30), 4), 0), p.op("mul", tenth, 3))
    p.store(out, p.int(1), p.op("add", large, large))
    assert route.run(p)[out].tolist()[:2] == [np.float32(0.1) * np.float32(3), np.inf]
    assert "[0] = 0.3;" in print_wgsl(p.finish()[0])


@every_printer
def test_a_constant_that_leaves_its_variable_is_still_harmless_where_never_reached(route):
    p = Program(threads=1)
    out, zeros = p.output(1), p.get(p.var(p.vector([p.int(0)] * 4)))
    with p.when(p.op("eq", p.thread, 1)):
        p.store(out, p.thread, p.op("div", p.thread, p.extract(zeros, 1)))
    assert route.run(p)[out].tolist() == [99]


@either_language
def test_conditions_are_named_for_what_they_test(print_shader):
    names = set(re.findall(r"(\w+) = ", code_of(print_shader, search, "i32[R, C]")))
    assert {"return_value_0", "return_value_1"} <= names and any("ch_is_positive" in name for name in names)
    assert not any(name.startswith(("condition", "the_")) for name in names)
    assert "is_outside = " in code_of(print_shader, median, "f32[N, 5]")


def wrapped_sum(g):
    y, x = kg.arange(3), kg.arange(4)
    return sum(g.get(y + a, x + b, mode="wrap") for a in (-1, 0, 1) for b in (-1, 0, 1)).order(y, x)


def test_loads_that_wrap_around_share_one_check():
    assert code_of(print_wgsl, wrapped_sum, "i32[H, W]").count(" report_fault(") == 2


@pytest.mark.parametrize(("shape", "dimension"), [((0, 5), 0), ((5, 0), 1), ((0, 0), 0)])
def test_wrapping_around_an_empty_array_is_still_a_fault(device, shape, dimension):
    kernel, g = kg.kernel(wrapped_sum, shapes="uniform"), np.arange(12, dtype=np.int32).reshape(3, 4)
    expected = sum(np.roll(g, shift, (0, 1)) for shift in itertools.product((-1, 0, 1), repeat=2))
    assert_array_equal(kernel(kg.asarray(g, device=device)).numpy(), expected)
    with pytest.raises(IndexError, match=f"outside dimension {dimension} of g, whose extent is 0"):
        kernel(kg.asarray(np.zeros(shape, np.int32), device=device)).numpy()
