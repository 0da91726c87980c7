"""Products on matrix units unlike NVIDIA's: Intel's oblong ones, and Dawn's, whose elements are opaque."""

import numpy as np
import pytest

import kgen as kg
from examples import kernels
from kgen.ir.machine import Sizes
from kgen.ir.nodes import walk
from tests.compiler.test_products import HALF_ULP, PRODUCTS, check, heads, linear, small
from tests.programs.devices import open_device
from tests.programs.running import as_if_large


@pytest.fixture(autouse=True)
def _every_call_is_large():
    with as_if_large():
        yield


def uses_matrices(schedule):
    return schedule.unit is not None


def ops_of(plan):
    return {node.op for dispatch in plan.dispatches() for node in walk(dispatch.shader.body)}


@pytest.mark.parametrize("device", ["intel-8", "intel-16"])
@pytest.mark.parametrize(("kernel", "right"), [(kernels.matmul, (96, 48)), (linear, (48, 96))])
def test_bytes_are_loaded_at_the_alignment_that_vulkan_requires(device, kernel, right):
    """The simulator refuses a load that is not."""
    operands = small(40, 96, dtype=np.int8), small(*right, dtype=np.int8)
    assert "matrix_load" in ops_of(check(open_device(device), kernel, [operands], uses_matrices))


@pytest.mark.parametrize("device", ["opaque-8", "opaque-16"])
@pytest.mark.parametrize("case", ["rows by columns", "odd rows", "dequantised"])
def test_opaque_totals_leave_through_shared_memory(device, case):
    kernel, calls = PRODUCTS[case]
    assert "matrix_store" in ops_of(check(open_device(device), kernel, calls[:1], uses_matrices))


def offset_linear(x, w, offsets):
    m, n, k = kg.axes(3)
    return (offsets[m, n] + kg.sum(x[m, k] * w[n, k], over=k)).order(m, n)


@pytest.mark.parametrize("device", ["opaque-8", "opaque-16"])
def test_opaque_totals_get_their_addend_at_the_end(device):
    operands = small(48, 64), small(80, 64), small(48, 80, dtype=np.float32)
    assert "matrix_store" in ops_of(check(open_device(device), offset_linear, [operands], uses_matrices))


def activated_linear(x, w, bias):
    m, n, k = kg.axes(3)
    return kg.floor((kg.sum(x[m, k] * w[n, k], over=k) + bias[n]).astype(kg.f16) / 4).order(m, n)


@pytest.mark.parametrize("columns", [80, 77])
def test_an_opaque_product_transposes_its_weights_and_leaves_its_epilogue_for_later(columns):
    with as_if_large(Sizes(repack_reuses=4, large_call=1)):
        plan = check(open_device("opaque-16"), activated_linear, [(small(48, 64), small(columns, 64), small(columns))])
    (product,) = (each for each in plan.dispatches() if each.shader.subgroup_width)
    nodes = list(walk(product.shader.body))
    assert not any(node.op == "floor" or node.attrs.get("transposed") for node in nodes)


def test_attention_leaves_a_unit_unused_that_cannot_take_its_scores():
    plan = check(open_device("opaque-16"), kernels.attention, [heads(80, 144, 32)], atol=HALF_ULP)
    assert "matrix_multiply" not in ops_of(plan)
