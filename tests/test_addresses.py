"""Loads that are rewritten to move whole vectors give the same answers."""

import numpy as np
import pytest

import kgen as kg
from examples.kernels import conv2d, matmul
from kgen.runtime.device import from_backend
from kgen.runtime.kernels import last_plan
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target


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
