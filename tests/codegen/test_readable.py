"""The WGSL and GLSL of real kernels read as a person would write them."""

import dataclasses
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kgen as kg
from examples import kernels
from kgen.arrays.kernels import last_plan
from kgen.codegen.glsl import print_glsl
from kgen.codegen.manifest import describe_plan
from kgen.codegen.wgsl import print_wgsl
from kgen.ir.nodes import walk
from kgen.ir.target import PROFILES
from tests.support import judges
from tests.support.devices import open_device
from tests.support.plans import plan_of

WEBGPU = PROFILES["webgpu"]
either_language = pytest.mark.parametrize("print_shader", [print_wgsl, print_glsl])


def stencil(u):
    y, x = kg.arange(u.shape[0] - 2), kg.arange(u.shape[1] - 2)
    around = u[y, x + 1] + u[y + 2, x + 1] + u[y + 1, x] + u[y + 1, x + 2]
    return (around - 4 * u[y + 1, x + 1]).order(y, x)


def shader_of(kernel, signature):
    (dispatch,) = plan_of(kernel, signature, WEBGPU, typical=2048).dispatches()
    return dispatch.shader


@pytest.mark.parametrize(
    ("kernel", "signature", "most"), [(kernels.softmax, "f32[4096, 1000]", 70), (kg.kernel(stencil), "f32[H, W]", 35)]
)
def test_short_kernels_are_short_shaders(kernel, signature, most):
    (dispatch,) = kg.compile(kernel, signature).dispatches
    lines = dispatch.code.splitlines()
    assert len(lines) <= most and max(map(len, lines)) <= 120


@either_language
def test_values_have_the_users_names_or_their_roles(print_shader):
    softmax, matmul = shader_of(kernels.softmax, "f32[4096, 1000]"), shader_of(kernels.matmul, "f32[M, K], f32[K, N]")
    assert {"e", "in_range", "largest", "total", "maximum"} <= set(
        re.findall(r"(\w+)(?: = |\()", print_shader(softmax))
    )
    assert {"a_tile", "b_tile", "total", "m", "n"} <= set(re.findall(r"(\w+) = ", print_shader(matmul)))


@either_language
def test_comments_give_the_source_lines_and_the_phases(print_shader):
    lines = [line.strip() for line in print_shader(shader_of(kernels.matmul, "f32[M, K], f32[K, N]")).splitlines()]
    assert any(re.fullmatch(r"// kernels\.py:\d+: return kg\.sum\(a\[m, k\] \* b\[k, n\].*", line) for line in lines)
    first_product = next(number for number, line in enumerate(lines) if "fma(" in line)
    assert [line for line in lines[:first_product] if line.startswith("//")][-1].startswith("// Multiply")


def hostile(x):
    (i,) = kg.axes(1)
    return (x[i] + len("*/ }   fn main() { /*")).order(i)  # ends in a backslash \


def test_the_users_text_stays_a_comment():
    shader = shader_of(hostile, "f32[64]")
    for text in print_wgsl(shader), print_glsl(shader):
        (quote,) = (line for line in text.splitlines() if "backslash" in line)
        assert quote.lstrip().startswith("// test_readable.py:") and "*/ }" in quote and not quote.endswith("\\")
    judges.judge(shader)


@either_language
def test_a_routine_is_one_function_however_often_it_is_used(print_shader):
    def waves(x):
        (i,) = kg.axes(1)
        return (kg.sin(x[i]) * kg.tanh(x[i]) + kg.tanh(kg.sin(2 * x[i]))).order(i)

    text = print_shader(shader_of(waves, "f32[1048576]"))
    heads = re.findall(r"^(?:fn|float) (\w+)\(", text, re.MULTILINE)
    assert heads.count("sin_f32") == heads.count("tanh_f32") == 1 and not any(head.endswith("_1") for head in heads)
    assert len(text[text.index(" main(") :].splitlines()) < 12


@either_language
def test_an_argmax_calls_functions_to_rank_its_candidates(print_shader):
    def best(x):
        i, j = kg.axes(2)
        return kg.argmax(x[i, j], over=j).order(i)

    text = print_shader(shader_of(best, "f32[4096, 1000]"))
    assert re.findall(r"^(?:fn|int|bool) (\w+)\(", text, re.MULTILINE)[:2] == ["sort_key", "beats"]
    assert "best_position" in text and "bits" not in text[text.index(" main(") :]


def test_no_name_spells_out_a_large_number():
    def far(x, ids):
        (i,) = kg.axes(1)
        return (kg.where(ids[i] > 3_000_000, x[i], 2 * x[i]) * kg.where(ids[i] > 3_000_000, x[i] + 1, x[i])).order(i)

    plan = plan_of(far, "f32[50000000], i32[50000000]", WEBGPU)
    names = re.findall(r"\blet (\w+)", "".join(print_wgsl(dispatch.shader) for dispatch in plan.dispatches()))
    assert "is_past_page" in names and any(name.endswith("_limit") for name in names)
    assert [name for name in names if re.search(r"\d{3}|\de", name)] == []


def test_a_sine_and_a_cosine_share_their_angle():
    """A driver would not merge two copies of the branch that reduces a large angle."""

    def turned(x):
        (i,) = kg.axes(1)
        return (kg.sin(x[i]) * kg.cos(x[i])).order(i)

    text = print_wgsl(shader_of(turned, "f32[1]"))
    assert text.count("if (") == 1 and "sin_of_reduced(" in text and "cos_of_reduced(" in text


def test_the_host_works_out_the_grid_and_the_extents():
    plan = plan_of(kernels.saxpy, "f32, f32[N], f32[N]", WEBGPU)
    (dispatch,) = plan.dispatches()
    assert not any(node.op in ("div", "shr", "max") for node in walk(dispatch.shader.body))
    described = describe_plan(plan, WEBGPU)
    fields = {field["name"] for field in described["dispatches"][0]["uniforms"]["fields"]}
    assert dispatch.values and {value["name"] for value in described["values"]} == set(dispatch.values) < fields


def ramp(n):
    i = kg.arange(n)
    return (2 * i).order(i)


@pytest.mark.parametrize("api", ["wgpu", "vulkan"])
def test_a_grid_that_a_scalar_sizes_reads_its_width_from_the_device(api, monkeypatch):
    kernel = kg.kernel(ramp)
    with open_device(api) as device:
        narrow = dataclasses.replace(device._target.limits, max_groups=61)
        monkeypatch.setattr(device, "_target", dataclasses.replace(device._target, limits=narrow))
        for n in 5, 70001, 150000:
            assert_array_equal(kernel(n), 2 * np.arange(n))
    (dispatch,) = last_plan(kernel).dispatches()
    assert dispatch.grid[1].evaluate({"n": 150000}) > 1
    assert not any(node.op == "div" for node in walk(dispatch.shader.body))


@pytest.mark.parametrize("shape", [(3, 3), (2, 9), (9, 2), (40, 37), (35, 34)])
def test_a_stencil_with_named_extents_reads_nothing_outside(device, shape):
    u = np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)
    answer = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]
    assert_array_equal(kg.kernel(stencil, shapes="uniform")(kg.asarray(u, device=device)).numpy(), answer)


def test_a_replay_refreshes_what_the_host_works_out(plain_gpu):
    """The number of chunks in the loop depends on an extent that changes between replays."""
    x = np.random.default_rng(0).standard_normal((3, 9000)).astype(np.float32)
    resident = kg.asarray(x, device=plain_gpu)
    step = kg.capture(lambda x, n: kg.ops.sum(x[:, :n], axis=1))
    for n in 5, 6, 700, 9000, 4097, 1:
        assert_allclose(step(resident, n).numpy(), x[:, :n].sum(1), atol=1e-3)
    assert step.cache_info().replays
