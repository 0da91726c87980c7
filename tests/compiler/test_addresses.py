"""Addresses that are rewritten for speed give the same answers."""

import numpy as np
import pytest

import kgen as kg
from examples.kernels import conv2d, matmul
from kgen.arrays.kernels import last_plan
from kgen.ir.nodes import walk
from kgen.runtime.device import from_backend
from kgen.runtime.launch import facts
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target
from tests.programs.running import as_if_large


@pytest.fixture(autouse=True)
def _simulator():
    with from_backend(SimulatorBackend(tensor_core_target())):
        yield


def whole_numbers(dtype, *shape):
    return np.random.default_rng(len(shape)).integers(-3, 4, shape).astype(dtype)


def read_widths(dispatch):
    return {buffer.width for buffer in dispatch.shader.buffers if buffer.access == "read"}


@pytest.mark.parametrize("dtype", [np.float16, np.int8])
def test_odd_rows_of_a_large_product_are_copied_into_aligned_ones(dtype):
    a, b, kernel = whole_numbers(dtype, 513, 131), whole_numbers(dtype, 131, 515), kg.kernel(matmul)
    np.testing.assert_array_equal(kernel(a, b), a.astype(np.int32) @ b)
    assert read_widths(last_plan(kernel).steps[-1]) == {4}


def test_a_window_of_one_position_is_read_in_vectors():
    x, w, kernel = whole_numbers("f4", 2, 32, 100, 102), whole_numbers("f4", 64, 32, 1, 1), kg.kernel(conv2d)
    np.testing.assert_array_equal(kernel(x, w), np.einsum("bcyx,fc->bfyx", x, w[:, :, 0, 0]))
    (dispatch,) = last_plan(kernel).steps
    assert 1 not in read_widths(dispatch)


def split_positions(x, n):
    """The axes are fused, so each thread divides its position by the uniform."""
    i, j = kg.arange(x.shape[0]), kg.arange(n.shape[0])
    return (i * 1024 + j).order(i, j)


def test_positions_that_are_divided_in_floats_are_exact(plain_gpu, monkeypatch):
    monkeypatch.setattr(facts, "_EXTENT_CLASSES", (1, 724))  # Its square is the most that is divided so.
    kernel = kg.kernel(split_positions, shapes="uniform")
    with plain_gpu, as_if_large():
        for width in range(8, 724, 11):
            found = kernel(np.zeros(724, "f4"), np.zeros(width, "f4"))
            np.testing.assert_array_equal(found, np.arange(724)[:, None] * 1024 + np.arange(width))
    assert [node.type for node in walk(last_plan(kernel).steps[0].shader.body) if node.op == "div"] == [kg.f32]
