"""The text form round-trips, the verifiers name each broken rule, and bad text raises only kgen's errors."""

import contextlib
import math
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kgen.errors import CompileError, Source
from kgen.ir.nodes import Block, Node
from kgen.ir.signature import Parameter, parse_signature
from kgen.ir.tensor import Function, Scalar
from kgen.ir.text import parse_function, parse_shader, print_function, print_shader
from kgen.ir.types import DTYPES, f32
from kgen.ir.verify import verify_function, verify_shader
from kgen.runtime import oracle

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)

FUNCTION = """\
kgen ir 1
function "every_op" (doc="Größe²", fast_math=true)
  argument @x.0: f16[x.shape0, x.shape1]
  scalar "n": i
  tensor @out.1: f32[x.shape0]
  axis $r.0 < x.shape0
  axis $c.1 < max(div(n[-2147483648:2147483647], 2) - 1, 0)
  axis $j.2
  returns @out.1
{
  %0 = const(value=0): i32
  %1 = size(expr=<x.shape1>): i32
  %2 = scalar(name="n"): i32
  %3 = le(%2, %1): bool
  assert(%3, %2, error="shape", message="n is {}", remedy=none)
  %4 = index(axis=$r.0): i32 [$r.0]
  %5 = const(value=-inf): f32
  %6 = const(value=true): bool
  %7 = span(%0, %4, over=[$j.2]) [$r.0]
  %8 = tiles(%7, %5) [$r.0] {
    %9 = param(over=[$j.2]) [$r.0]
    %peak.10 = param(): f32 [$r.0]
    %11 = index(axis=$j.2): i32 [$j.2]
    %12 = const(value=0.5): f16
    %13 = load(%4, %11, %12, tensor=@x.0): f16 [$r.0, $j.2]
    %14 = cast(%13): f32 [$r.0, $j.2]
    %15 = reduce(%14, %9, kind="max", over=[$j.2]): f32 [$r.0]
    %16 = maximum(%peak.10, %15): f32 [$r.0]
    -> %16
  }
  %17 = result(%8, position=0): f32 [$r.0]
  %18 = scan(%17, kind="max", over=[$r.0]) [$r.0] {
    %19 = param(): f32
    %20 = param(): f32
    %21 = maximum(%19, %20): f32
    -> %21
  }
  %22 = result(%18, position=0): f32 [$r.0]
  store(%4, %22, %6, mode="set", tensor=@out.1) [$r.0]
  range(%0, %4, step=2) [$r.0] {
    %"the counter".23 = param(): i32 [$r.0]
    %24 = while(%0) [$r.0] {
      %25 = param(): i32 [$r.0]
      %26 = lt(%25, %"the counter".23): bool [$r.0]
      %27 = add(%25, %1): i32 [$r.0]
      -> %26, %27
    }
    %28 = result(%24, position=0): i32 [$r.0]
    %29 = cast(%28): f32 [$r.0]
    store(%4, %29, %6, mode="add", tensor=@out.1) [$r.0, $c.1]
  }
}
"""

A, B, C = "fragment<f16, 16, 16, a, 8>", "fragment<f16, 16, 16, b, 8>", "fragment<f32, 16, 16, c, 8>"
SHADER = f"""\
kgen ir 1
shader "every_kind" (addressed=true, notes=["one", "two"], subgroup_width=32, threads=64)
  buffer @x.0: vector<f32, 4> (access="read", note="the input")
  buffer @x.1: u32 (access="atomic")
  shared @tile.2: vector<f32, 4> (access="write", length=64)
  uniform "<faults>": u32
{{
  %0 = builtin(name="thread"): i32
  %1 = const(value=64): i32
  %2 = lt(%0, %1): bool
  %3 = load(%0, %2, buffer=@x.0): vector<f32, 4>
  store(%0, %3, buffer=@tile.2)
  barrier(storage=false)
  %4 = extract(%3, position=3): f32
  %5 = shuffle(%4, mask=16): f32
  %6 = matrix_load(%1, buffer=@tile.2, stride=2, transposed=false): {A}
  %7 = matrix_load(%1, buffer=@tile.2, stride=2, transposed=true): {B}
  %8 = matrix(%5, %5, %5, %5, %5, %5, %5, %5): {C}
  %sum.9 = var(%8): {C}
  for(%1, %1, step=4) {{
    %k.10 = param(): i32
    %11 = get(%sum.9): {C}
    %12 = matrix_multiply(%6, %7, %11): {C}
    set(%sum.9, %12)
  }}
  exit_if(%2)
  %13 = uniform(name="<faults>"): u32
  %14 = pack_half(%4, %5): u32
  %15 = shl(%14, %13): u32
  %16 = select(%2, %14, %15): u32
  %17 = bitcast(%16): f32
  %18 = convert(%17): i64
  %19 = vector(%17, %4): vector<f32, 2>
  if(%2) {{
    atomic(%0, %13, buffer=@x.1, kind="max")
    loop() {{
      %20 = exchange(%0, %13, %16, buffer=@x.1): bool
      break_if(%20)
    }}
  }}
}}
"""
FORMS = {
    FUNCTION: (parse_function, print_function, verify_function),
    SHADER: (parse_shader, print_shader, verify_shader),
}


@pytest.mark.parametrize("text", FORMS, ids=["function", "shader"])
def test_text_round_trips_and_verifies(text):
    parse, write, verify = FORMS[text]
    verify(parse(text))
    assert write(parse(text)) == text


def test_a_parsed_function_runs():
    x = np.arange(12, dtype=np.float16).reshape(4, 3)
    assert oracle.run(parse_function(FUNCTION), [x, 3])[0].tolist() == [-np.inf, 3, 7, 11]


def test_the_examples_in_the_manual_are_valid():
    manual = (Path(__file__).parents[2] / "docs/ir.md").read_text(encoding="utf-8")
    examples = re.findall(r"```\n(kgen ir .*?)```", manual, re.DOTALL)
    for example, (parse, write, verify) in zip(examples, FORMS.values(), strict=True):
        verify(parse(example))
        assert write(parse(example)) == example


@settings(seeded, max_examples=100)
@given(st.text(), st.floats() | st.integers() | st.booleans())
def test_any_name_and_number_survives(name, value):
    at = Source(name, 3, name, 1, 2)
    node = Node("const", f32, attrs={"value": value}, at=at, name=name)
    function = Function(name, (Scalar(name, "f"),), [], Block([node]), (), doc=name, at=at)
    copy = parse_function(print_function(function, positions=True))
    (twin,) = copy.body.nodes
    assert (copy.name, copy.doc, copy.params, copy.at, twin.name, twin.at) == (
        name,
        name,
        function.params,
        at,
        name,
        at,
    )
    assert repr(twin.attrs["value"]) == repr(value)
    assert math.copysign(1, twin.attrs["value"]) == math.copysign(1, value)


def broken(text, cases):
    return [pytest.param(text, *case, id=case[2]) for case in cases]


@pytest.mark.parametrize(
    ("text", "old", "new", "problem"),
    broken(
        FUNCTION,
        [
            ("ir 1", "ir 2", "has version 2"),
            ("kgen ir 1", "", "starts with"),
            ("le(%2, %1)", "le(%2, %4)", "%4 is not defined yet"),
            ("%3 =", "%2 =", "%2 is defined twice"),
            (": bool", ": f64", "f64 is not one of"),
            ("], 2)", "], -2)", "divisor may be negative"),
            ("\n}\n", "", "ends too soon"),
            ("le(", "le((", "unexpected"),
            ("le(", "less(", "no such op"),
            ("le(%2, %1)", "le(%2)", "cannot take 1 arguments"),
            ("le(%2, %1): bool", "le(%2, %1): i32", "cannot give i32"),
            ("value=0.5", "value=0.1", "does not hold 0.1 exactly"),
            ("<x.shape1>", "<x.shape2>", "no extent of an argument"),
            ('name="n"', 'name="m"', "no scalar argument"),
            ("n is {}", "n is {1}", "lacks a value"),
            ("%17, kind", "%16, kind", "not in scope"),
            ("reduce(%14, %9", "reduce(%13, %9", "narrow types"),
            ("reduce(%14, %9", "reduce(%14, %7", "without its chunk"),
            ("%15): f32 [$r.0]", "%15): f32", "its axes must be"),
            ("-> %16", "-> %14", "lacks an axis that it is given"),
            ("%peak.10 = param(): f32 [$r.0]", "%peak.10 = param(): f32 [$r.0, $j.2]", "the loop's own axis"),
            ("axis=$r.0): i32 [$r.0]", "axis=$j.2): i32 [$j.2]", "outside its loop"),
            ("%8, position=0", "%8, position=1", "no value at position 1"),
            ("maximum(%19, %20)", "add(%19, %20)", "not a max"),
            ("maximum(%19, %20): f32", "maximum(%19, %17): f32 [$r.0]", "has no axes"),
            ('mode="set"', 'mode="mul"', "mode cannot be 'mul'"),
            ("store(%4, %22", "store(%4, %4", "its arguments must be"),
            ("step=2", "step=0", "step is 0"),
            ("%25 = param(): i32 [$r.0]", "%25 = param(): i32", "bounds or condition"),
            ('%4, %29, %6, mode="add", tensor=@out.1) [$r.0, ', '%0, %5, %6, mode="add", tensor=@out.1) [', "a range"),
            ("-> %16", 'assert(%3, error="shape", message="") -> %16', "top level"),
        ],
    )
    + broken(
        SHADER,
        [
            ("threads=64", "threads=0", "no threads"),
            ("threads=64", 'threads="64"', "must be of type int"),
            ("@x.1: u32", "@x.1: i64", "cannot hold i64"),
            ("value=64): i32", "value=64): i16", "no type of the thread IR"),
            ("value=64): i32", "value=64): u32", "its arguments must be"),
            ("%3, buffer=@tile.2", "%3, buffer=@x.0", "read-only"),
            ('"atomic"', '"write"', "not atomic"),
            ("position=3", "position=4", "below 4"),
            ("shuffle(%4, mask=16): f32", "shuffle(%2, mask=16): bool", "cannot give bool"),
            ("subgroup_width=32, ", "", "subgroup width must be 32"),
            ("(%6, %7, %11)", "(%6, %7, %sum.9)", "take a var first"),
            ("(%6, %7, %11)", "(%7, %6, %11)", "cannot give Fragment"),
            ("step=4", "step=-4", "positive"),
            ("exit_if(%2)", "break_if(%2)", "directly in a loop"),
            ("break_if(%20)", "break_if(%20) exit_if(%20)", "top level"),
            ("break_if(%20)", "", "no break_if"),
            ('uniform "<faults>": u32', 'uniform "<faults>": i32', "lacks this uniform"),
            ("shl(%14, %13)", "shl(%14, %0)", r"must be \[u32, u32\]"),
            ("if(%2) {", "if(%2) { %x.99 = add(%k.10, %0): i32", "not in scope"),
        ],
    ),
)
def test_each_fault_is_named(text, old, new, problem):
    parse, _, verify = FORMS[text]
    assert old in text
    with pytest.raises(CompileError, match=problem):
        verify(parse(text.replace(old, new, 1)))


def test_deep_nesting_is_refused():
    with pytest.raises(CompileError, match="nested too deeply"):
        parse_shader('kgen ir 1 shader "" (threads=1) {' + "loop() {" * 2000 + "}" * 2001)


@st.composite
def damaged(draw, text):
    """Mostly, a token becomes another of its kind, so that the damage gets past the grammar."""
    tokens, random = re.findall(r'[%@$]?"[^"]*"[.\d]*|[%@$]?[\w.]+|\s+|.', text), draw(st.randoms(use_true_random=True))
    for _ in range(random.randint(1, 3)):
        place = random.choice([n for n, token in enumerate(tokens) if token.strip()])
        first = tokens[place][0]
        alike = [t for t in tokens if t[:1] == first or (t[:1].isalnum() and first.isalnum())]
        tokens[place] = random.choice(random.choice([alike] * 6 + [tokens, ["", draw(st.text(max_size=3))]]))
    return "".join(tokens)


@pytest.mark.parametrize("text", FORMS, ids=["function", "shader"])
@seeded
@given(data=st.data())
def test_damaged_text_raises_only_compile_errors(text, data):
    parse, write, verify = FORMS[text]
    try:
        parsed = parse(data.draw(damaged(text)))
    except CompileError as error:
        assert error.message in str(error)
        return
    assert write(parse(write(parsed))) == write(parsed)
    with contextlib.suppress(CompileError):
        verify(parsed)


@seeded
@given(st.lists(st.sampled_from([*DTYPES, "Float32", "M", "7", "9" * 30, *"[[]],, \n"]) | st.text(max_size=2)))
def test_any_signature_parses_or_raises_a_compile_error(parts):
    try:
        parameters = parse_signature("".join(parts))
    except CompileError as error:
        assert "signature" in str(error)
    else:
        assert parse_signature(", ".join(map(str, parameters))) == parameters


@settings(seeded, max_examples=50)
@given(
    st.lists(
        st.builds(
            Parameter,
            st.sampled_from(list(DTYPES.values())),
            st.none() | st.lists(st.integers(0, 2**31 - 1) | st.sampled_from(["M", "größe", "f32"])).map(tuple),
        )
    )
)
def test_signatures_round_trip(parameters):
    assert parse_signature(", ".join(map(str, parameters))) == parameters
