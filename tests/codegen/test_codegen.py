"""What shader languages and their compilers make easy to get wrong. Each run also puts its shader before the judges."""

import os
import struct
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kgen.codegen import naga
from kgen.codegen.glsl import print_glsl
from kgen.codegen.spirv import write_spirv
from kgen.codegen.spirv.spec import Capability, Glsl, Op
from kgen.codegen.wgsl import print_wgsl
from kgen.errors import CompileError
from kgen.ir.types import f32, i32, i64, u32
from tests.support import judges
from tests.support.devices import IMPORT_PATH
from tests.support.routes import Program, Route

ROUTES = [
    Route("wgsl", "wgpu"),
    Route("spirv", "wgpu"),
    Route("spirv", "vulkan", -1, addressed=True),
    Route("glsl", "vulkan"),
    Route("glsl", "vulkan", -1, addressed=True),
]
every_route = pytest.mark.parametrize("route", ROUTES, ids=str)


def stored(route, p, values, kind):
    out = p.output(len(values), kind)
    for place, value in enumerate(values):
        p.store(out, p.int(place), value)
    return route.run(p)[out]


@every_route
def test_float_literals_keep_their_bits(route):
    info, p = np.finfo(np.float32), Program(threads=1)
    values = np.float32([np.inf, -np.inf, np.nan, info.max, info.min, info.tiny, -0.0, 0.1, 1e20, 1 + info.eps, 2**24])
    values = np.concatenate([values, np.random.default_rng(0).integers(2**23, 2**31 - 2**23, 50, np.int32).view("f4")])
    found = stored(route, p, [p.const(value, f32) for value in values.tolist()], np.float32)
    assert_array_equal(found.view(np.uint32), values.view(np.uint32))


@every_route
def test_infinity_in_a_select(route):
    p = Program(threads=2)
    out = p.output(2, np.float32)
    p.store(out, p.thread, p.select(p.op("eq", p.thread, 0), 1, -np.inf, f32))
    assert route.run(p)[out].tolist() == [1, -np.inf]


@every_route
def test_integer_constants_wrap(route):
    p = Program(threads=1)
    values = [
        p.op("add", p.thread, -(2**31)),
        p.op("shl", p.int(1136930381), 1),
        p.op("add", p.int(2**31 - 1), 1),
        p.op("mul", p.int(65537), 65537),
        p.op("neg", p.int(-(2**31))),
        p.op("sub", p.thread, -5),
        p.bitcast(p.op("sub", p.const(0, u32), 1), i32),
        p.convert(p.const(2**32 - 2, u32), i32),
    ]
    expected = [-(2**31), -2021106534, -(2**31), 131073, -(2**31), 5, -1, -2]
    assert stored(route, p, values, np.int32).tolist() == expected


@every_route
def test_undefined_constants_are_harmless_where_never_reached(route):
    p = Program(threads=1)
    out, scratch = p.output(1), p.shared(i32, 4)
    with p.when(p.op("eq", p.thread, 1)):
        p.store(scratch, p.int(4), p.op("div", p.thread, 0))
        p.store(scratch, p.int(0), p.op("rem", p.op("shl", p.thread, 32), -1))
        p.store(out, p.int(-1), p.convert(p.op("sqrt", p.const(-1, f32)), i32))
    p.store(out, p.int(0), p.load(scratch, p.int(-1), p.op("eq", p.thread, 1)))
    assert route.run(p)[out].tolist() == [0]


NAMES = """filter storage f32 main gl_x __x größe _ 变量 x__y 2d params Params Push length size vec4 mat2x2 uint64_t
    half sampler2D texture min select dot step mix abs float_ thread group_x item x x x_1 from_bits agree bitcast
    shared GL_core_profile atomicAdd true a.b a_memory a subgroupBarrier i64vec2 float16_t image2D buffer
    gl gl GL GL length64"""


@every_route
@pytest.mark.parametrize("role", ["uniform", "shared", "buffer", "value"])
def test_any_name_works(route, role):
    names = [*NAMES.split(), "", "n" * 2000, "line\nbreak\\"]
    for batch in np.array_split(names, 10) if role == "buffer" else [names]:
        p = Program(threads=1)
        p.shader.name, p.shader.notes = "größe\n*/", ("a note\r\nthat ends in \\", "\u2028\0\u202e")
        total = p.op("abs", p.op("min", p.index, 7))
        for number, name in enumerate(dict.fromkeys(map(str, batch)) if role == "uniform" else map(str, batch)):
            if role == "uniform":
                value = p.uniform(name, 1, i32)
            elif role == "buffer":
                value = p.load(p.buffer(np.ones(1, np.int32), name=name), p.thread)
            elif role == "shared":
                p.store(scratch := p.shared(i32, 1, name=name), p.thread, p.int(1))
                value = p.load(scratch, p.thread)
            else:
                value = p.get(p.var(p.int(1), name))
            total, count = p.op("add", total, value), number + 1
        assert stored(route, p, [p.op("min", total, 1000)], np.int32).tolist() == [count]


@every_route
def test_mixed_operators_and_long_chains(route):
    p = Program(threads=1)
    x = total = p.load(p.buffer(np.int32([5])), p.thread)
    for number in range(2000):
        total = p.op("add", total, number)
    mixed = p.op("or", p.op("and", x, 1), 2)
    shifted = p.op("shl", p.op("add", x, 1), p.bitcast(p.op("sub", x, 3), u32))
    like_a_template = p.op("eq", p.op("lt", x, 9), p.op("lt", 1, p.op("shr", x, 1)))
    values = [total, mixed, shifted, p.select(like_a_template, 1, 0, i32)]
    assert stored(route, p, values, np.int32).tolist() == [5 + sum(range(2000)), 3, 24, 1]


@every_route
def test_barriers_may_depend_on_what_the_workgroup_agrees_on(route):
    """Browsers cannot see that a value read from shared memory is the same for every thread."""
    p = Program(threads=4, groups=(2, 1))
    out, bound, cells = p.output(8), p.shared(i32, 1), p.shared(i32, 4)
    with p.when(p.op("eq", p.thread, 0)):
        p.store(bound, p.int(0), p.op("mul", p.builtin("group_x"), 3))
    p.barrier()
    rounds, held = p.load(bound, p.int(0)), p.var(p.thread)
    p.add("exit_if", None, p.op("eq", rounds, 0))
    with p.count(p.int(0), rounds), p.when(p.op("lt", rounds, 9)):
        p.store(cells, p.thread, p.get(held))
        p.barrier()
        p.set(held, p.load(cells, p.op("and", p.op("add", p.thread, 1), 3)))
        p.barrier()
    with p.loop():
        p.barrier()
        p.add("break_if", None, p.op("eq", rounds, 3))
    p.store(out, p.index, p.get(held))
    assert route.run(p)[out].tolist() == [99, 99, 99, 99, 3, 0, 1, 2]


@every_route
def test_unused_buffers_and_uniforms(route):
    p = Program(threads=1)
    p.buffer(np.zeros(1, np.float32))
    p.buffer(np.zeros(1, np.uint32), "atomic")
    p.uniform("unused", 1, i32)
    assert stored(route, p, [p.int(4)], np.int32).tolist() == [4]


@pytest.mark.parametrize("device", [0, -1])
@pytest.mark.driver
def test_spirv_sums_are_not_reassociated(device):
    p = Program(threads=1)
    source = p.buffer(np.float32([1e8, 1]))
    a, b = p.load(source, p.int(0)), p.load(source, p.int(1))
    assert stored(Route("spirv", "vulkan", device), p, [p.op("sub", p.op("add", a, b), a)], np.float32) == [0]


def instructions(binary):
    words, at = struct.unpack(f"<{len(binary) // 4}I", binary), 5
    while at < len(words):
        yield words[at] & 0xFFFF, words[at + 1 : at + (words[at] >> 16)]
        at += words[at] >> 16


def example(extra=lambda p, x: x, addressed=False):
    p = Program()
    x = p.load(
        p.buffer(np.zeros(8, np.float32), name="weights"), p.thread, p.op("lt", p.thread, p.uniform("n", 8, i32))
    )
    p.store(p.output(8, np.float32), p.thread, extra(p, p.op("fma", x, x, p.op("add", p.op("mul", x, 3), 1))))
    return p.finish(addressed)[0]


def test_spirv_leaves_products_free_to_fuse():
    found = list(instructions(write_spirv(example())))
    decorated = {operands[0] for op, operands in found if op == Op.Decorate}
    fused = [operands[1] for op, operands in found if op == Op.FAdd or (op == Op.ExtInst and operands[3] == Glsl.Fma)]
    assert len(fused) == 2 and decorated.isdisjoint(fused)


@pytest.mark.parametrize(
    ("extra", "addressed", "expected"),
    [
        (lambda p, x: x, False, ""),
        (lambda p, x: x, True, "Int64 PhysicalStorageBufferAddresses"),
        (lambda p, x: p.convert(p.convert(x, i64), f32), False, "Int64"),
        (lambda p, x: p.convert(p.builtin("lane"), f32), False, "GroupNonUniform"),
        (lambda p, x: p.add("shuffle", f32, x, mask=1), False, "GroupNonUniform GroupNonUniformShuffle"),
        (lambda p, x: p.bitcast(p.pure("pack_half", u32, x, x), f32), False, "Float16 RoundingModeRTE"),
    ],
)
def test_spirv_declares_only_the_capabilities_that_it_uses(extra, addressed, expected):
    found = {args[0] for op, args in instructions(write_spirv(example(extra, addressed))) if op == Op.Capability}
    assert found == {getattr(Capability, name) for name in ("Shader", *expected.split())}


def outputs():
    shader = example(lambda p, x: p.convert(p.op("add", p.builtin("lane"), p.builtin("group_y")), f32))
    return print_wgsl(shader) + print_glsl(shader) + write_spirv(shader).hex()


def test_output_is_the_same_in_another_process():
    code = f"from {__name__} import judges, outputs; judges.judge = id; print(outputs(), end='')"
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": IMPORT_PATH}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == outputs()


def test_text_says_what_each_binding_is():
    for text in print_wgsl(example()), print_glsl(example()):
        assert "// binding 0: weights (read)\n" in text and "// binding 2: params (uniform): n\n" in text


def test_wgsl_refuses_addresses():
    with pytest.raises(CompileError, match="cannot pass buffers by address"):
        print_wgsl(example(addressed=True))


@pytest.mark.parametrize(("language", "entry"), [("msl", "kernel void main"), ("hlsl", "[numthreads(8, 1, 1)]")])
def test_naga_translates(language, entry):
    judges.require("naga")
    text = naga.translate(example(lambda p, x: p.add("shuffle", f32, x, mask=1)), language)
    assert text.startswith("// test: generated by kgen") and entry in text and "weights" in text


def test_metal_buffers_have_the_numbers_of_the_bindings():
    judges.require("naga")
    p = Program()
    p.buffer(np.zeros(1, np.int32), name="unused")
    p.store(p.output(8, name="result"), p.thread, p.uniform("n", 1, i32))
    text = naga.translate(p.finish()[0], "msl")
    assert all(f"{name} [[buffer({n})]]" in text for n, name in enumerate(["unused", "result", "params"]))


def test_a_missing_or_failing_naga_is_explained(monkeypatch, tmp_path):
    shader = example()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(CompileError, match="cargo install naga-cli"):
        naga.translate(shader, "msl")
    (tmp_path / "naga").write_text("#!/bin/sh\necho too old >&2\nexit 1\n")
    (tmp_path / "naga").chmod(0o755)
    with pytest.raises(CompileError, match="could not translate test to hlsl:\ntoo old"):
        naga.translate(shader, "hlsl")


@pytest.mark.parametrize(
    ("tool", "ask"),
    [
        ("tint", lambda: judges.validate_with_tint("fn f(x: i32) -> i32 { return x & 1 | 2; }")),
        ("naga", lambda: judges.validate_with_naga("fn f() -> i32 { return true; }")),
        ("glslang", lambda: judges.compile_glsl("#version 450\nvoid main() { int x = 1.5; }")),
        ("spirv-val", lambda: judges.validate_spirv(write_spirv(example())[:-8])),
    ],
)
def test_each_judge_can_refuse(tool, ask):
    judges.require(tool)
    with pytest.raises(judges.Rejected, match=f"(?i)^{tool}"):
        ask()
