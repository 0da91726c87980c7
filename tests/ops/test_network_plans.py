"""Software drivers say nothing about speed, so this holds the plans of the network ops to a shape, at model sizes."""

import dataclasses
import inspect
import math
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kgen as kg
from kgen import ops
from kgen.arrays.kernels import last_plan
from kgen.compiler.frontend import ScalarArgument, TensorArgument, trace
from kgen.compiler.pipeline import compile_plan
from kgen.ir.nodes import walk
from kgen.ir.plan import Fact
from kgen.ops import row_sorts, spectral
from kgen.runtime.device import from_backend
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target

UNITS = 132


class Shaped(NamedTuple):
    dtype: object
    shape: tuple

    @property
    def ndim(self):
        return len(self.shape)


def f32(*shape):
    return Shaped(kg.f32, shape)


def f16(*shape):
    return Shaped(kg.f16, shape)


def _plan_call(kernel, *args, **constants):
    named = list(zip(kernel._parameters.names(len(args)), args, strict=True))
    extents = {f"{name}.shape{d}": n for name, x in named if type(x) is Shaped for d, n in enumerate(x.shape)}
    arguments = [
        TensorArgument(name, x.dtype, x.ndim) if type(x) is Shaped else ScalarArgument(name, "fi"[type(x) is int])
        for name, x in named
    ]
    function = trace(kernel, arguments, constants, extents).function
    target = tensor_core_target()
    target = dataclasses.replace(target, limits=dataclasses.replace(target.limits, compute_units=UNITS))
    return compile_plan(function, {name: Fact(n, n, n) for name, n in extents.items()}, target)


@pytest.fixture
def plan(monkeypatch):
    """Plans the one kernel call that an op makes, for a large GPU and with no data."""
    monkeypatch.setattr(kg.Kernel, "__call__", _plan_call)
    return lambda op, *args, **keywords: inspect.unwrap(op)(*args, **keywords)


def groups(dispatch):
    return math.prod(extent.evaluate({}) for extent in dispatch.grid)


def scratch_elements(plan):
    returned = {tensor.name for tensor in plan.function.returns}
    return sum(tensor.size.evaluate({}) for tensor in plan.tensors if tensor.name not in returned)


def widths(dispatch):
    return {buffer.name: buffer.width for buffer in dispatch.shader.buffers}


HEADS, IMAGES = f16(1, 32, 4096, 128), f16(32, 128, 56, 56)


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (ops.matmul, (f16(8, 16, 512, 64), f16(1, 16, 64, 512))),
        (ops.gemm, (f16(4096, 4096), f16(4096, 4096), f16(4096), 2.0, 1.0, True, True)),
        (ops.linear, (f16(8, 512, 768), f16(3072, 768), f16(3072))),
        (ops.einsum, ("bhid,bhjd->bhij", f16(8, 12, 512, 64), f16(8, 12, 512, 64))),
        (ops.conv2d, (IMAGES, f16(128, 32, 3, 3), f16(128), 1, 1, 1, 4)),
        (ops.conv_transpose2d, (IMAGES, f16(128, 64, 4, 4), None, 2, 1)),
        (ops.attention, (HEADS, f16(1, 8, 4096, 128), f16(1, 8, 4096, 128), None, True)),
        (ops.attention, (HEADS, HEADS, HEADS, Shaped(kg.bool, (1, 1, 1, 4096)))),
        (ops.matmul_q8, (f16(512, 4096), Shaped(kg.i8, (4096, 4096)), f32(4096, 128))),
        (ops.matmul_gguf, (f16(512, 4096), Shaped(kg.u8, (4096, 128 * 18)), "Q4_0")),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_f16_products_use_matrices_and_hold_no_scores_patches_or_expanded_weights(plan, op, args):
    found = plan(op, *args)
    assert sum("matrices" in str(dispatch.schedule) for dispatch in found.dispatches()) == 1
    # An operand may be repacked, which takes about its own size.
    assert scratch_elements(found) <= 1.5 * max(math.prod(x.shape) for x in args if type(x) is Shaped)


@pytest.mark.parametrize(
    ("heads", "key_heads", "queries"), [(1, 1, 1), (32, 32, 1), (32, 8, 1), (64, 8, 1), (8, 8, 64)]
)
def test_few_queries_against_a_long_cache_fill_the_gpu(plan, heads, key_heads, queries):
    cache = f16(1, key_heads, 32768, 128)
    found = plan(ops.attention, f16(1, heads, queries, 128), cache, cache)
    for name in "kv":
        (reader,) = [dispatch for dispatch in found.dispatches() if name in widths(dispatch)]
        assert groups(reader) >= UNITS
        assert widths(reader)[name] > 1
    assert scratch_elements(found) <= math.prod(cache.shape) / 8


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (ops.softmax, (f32(16384, 4096),)),
        (ops.log_softmax, (f32(16384, 4096),)),
        (ops.layer_norm, (f32(16384, 4096), f32(4096), f32(4096))),
        (ops.rms_norm, (f16(16384, 4096), f16(4096))),
        (ops.dropout, (f32(16384, 4096),)),
        (ops.rope, (HEADS,)),
        (ops.rope, (HEADS, f32(4096, 64), f32(4096, 64), 0, 1e4, True)),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_ops_that_memory_bounds_are_one_pass_of_vectors(plan, op, args):
    (dispatch,) = plan(op, *args).dispatches()
    assert set(widths(dispatch).values()) == {4}


def test_a_mean_of_row_reductions_spreads_the_rows_over_the_gpu(plan):
    found = plan(ops.cross_entropy, f32(4096, 50257), Shaped(kg.i32, (4096,)))
    (reader,) = [dispatch for dispatch in found.dispatches() if "input" in widths(dispatch)]
    assert groups(reader) >= UNITS


def test_each_pass_of_a_transform_is_one_dispatch(plan):
    assert len(list(plan(spectral._complex_transform, f32(64, 256, 2), -1, False).dispatches())) == 2


@pytest.mark.parametrize("length", [100, 1000, 2048])
def test_many_rows_are_sorted_in_one_dispatch_with_no_scratch(plan, length):
    run, merges = row_sorts._merges_for(length)
    found = row_sorts._sort_by_merging(f32(4096, length), key=row_sorts.ascending, run=run, merges=merges, tracks=True)
    assert (len(list(found.dispatches())), scratch_elements(found), found.warnings) == (1, 0, [])


def test_einsum_multiplies_the_cheap_pair_first(plan):
    found = plan(ops.einsum, "ij,jk,kl,l", f32(2048, 2048), f32(2048, 2048), f32(2048, 2048), f32(2048))
    sums = [node for node in walk(found.function.body) if node.op == "reduce"]
    assert scratch_elements(found) < 2048 * 2048 / 8
    assert all(len(node.axes) == 1 for node in sums)


@kg.kernel(shapes="literal")
def two_stores(out, *, down, across, gap):
    i, j = kg.arange(3), kg.arange(4)
    out[40 + i * down + j * across] = 1
    out[40 + i * down + j * across + gap] = 2


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(st.integers(-12, 12), st.integers(-1, 4), st.integers(0, 13))
def test_stores_into_one_tensor_share_a_dispatch_only_if_they_never_meet(down, across, gap):
    first = 40 + np.add.outer(np.arange(3) * down, np.arange(4) * across)
    out, expected = np.zeros(128, np.int32), np.zeros(128, np.int32)
    expected[first], expected[first + gap] = 1, 2
    with from_backend(SimulatorBackend(tensor_core_target(), duplicate_stores=True)):
        two_stores(out, down=down, across=across, gap=gap)
    np.testing.assert_array_equal(out, expected)
    assert len(list(last_plan(two_stores).dispatches())) == 2 or not np.isin(first, first + gap).any()


@kg.kernel(shapes="literal")
def butterfly_in_place(x):
    i = kg.arange(x.shape[0] // 2)
    a, b = x[2 * i], x[2 * i + 1]
    x[2 * i] = a + b
    x[2 * i + 1] = a - b


def test_stores_that_share_a_dispatch_leave_earlier_loads_alone():
    x = np.arange(600, dtype=np.float32) ** 2
    expected = np.stack([x[::2] + x[1::2], x[::2] - x[1::2]], 1).ravel()
    with from_backend(SimulatorBackend(tensor_core_target())):
        butterfly_in_place(x)
    np.testing.assert_array_equal(x, expected)
