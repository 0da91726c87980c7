"""Kernels with control flow or checked indices read as a person would write them, and keep their meaning."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kgen as kg
from kgen.codegen.glsl import print_glsl
from kgen.codegen.wgsl import print_wgsl
from kgen.ir.target import PROFILES
from tests.support import judges
from tests.support.plans import plan_of

either_language = pytest.mark.parametrize("print_shader", [print_wgsl, print_glsl])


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
