"""Loops in which each thread stores along a row of its own, and trades those stores with its neighbours."""

import numpy as np
import pytest

import kgen as kg
from kgen.arrays.kernels import last_plan
from kgen.ir.nodes import walk
from tests.programs.devices import open_device
from tests.programs.running import SMALL_SIZES, as_if_large
from tests.support.ways import outcome, whole


def forwards(x, out):
    (row,) = kg.axes(1)
    level = 0
    for t in range(x.shape[1]):
        level = kg.maximum(level + x[row, t].astype(kg.i32), 0) % 50
        out[row, t] = level


def backwards(x, out):
    (row,) = kg.axes(1)
    level = 0
    for t in range(x.shape[1] - 1, -1, -1):
        level = (level * 3 + x[row, t].astype(kg.i32)) % 50
        out[row, t] = level
    return level.order(row)


def only_some(x, out):
    (row,) = kg.axes(1)
    level = 0
    for t in range(x.shape[1]):
        level += x[row, t].astype(kg.i32)
        if row % 3:
            out[row, t] = level % 50


def trades(kernel):
    return any(node.op == "shuffle" for each in last_plan(kernel).dispatches() for node in walk(each.shader.body))


def check(function, shape, dtype, device):
    arguments, kernel = [whole(*shape), np.full(shape, 77, dtype)], kg.kernel(function)
    with as_if_large(SMALL_SIZES):
        out = arguments[1].copy()
        with device:
            result = kernel(arguments[0], out)
    *results, _, expected = outcome(function, arguments, kg.device("cpu"))
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal([] if result is None else [result], results)
    return kernel


@pytest.mark.parametrize("shape", [(37, 20), (19, 12), (11, 128), (21, 140), (3, 64)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint8])
@pytest.mark.parametrize("function", [forwards, backwards, only_some])
def test_traded_stores_land_in_their_own_rows(function, shape, dtype):
    assert trades(check(function, shape, dtype, open_device("tensor-cores")))


@pytest.mark.parametrize("shape", [(37, 20), (21, 140)])
def test_rows_are_walked_on_a_driver(shape, gpu):
    check(forwards, shape, np.float32, gpu)
