"""Compiling takes work in line with the kernel. Work is counted in steps of Python, since times vary."""

import sys

import numpy as np
import pytest

import kgen as kg
from kgen.ir.nodes import walk
from kgen.ir.target import PROFILES
from kgen.runtime.device import from_backend
from kgen.runtime.simulator import SimulatorBackend
from tests.support.plans import plan_of
from tests.support.spread import THOROUGH

CHAINS = {}


def chain(function):
    """A kernel of one matrix, which unrolls one link for each of `links`."""
    CHAINS[function.__name__] = function
    return function


@chain
def formulas(x, *, links):
    i, j = kg.axes(2)
    v = x[i, j]
    for k in links:
        v = v / 2 + x.get(i, j + k, fill=0)
    return v.order(i, j)


@chain
def updates(x, *, links):
    i, j = kg.axes(2)
    for k in links:
        x[i, j] = x[i, j] / 2 + k


@chain
def columns(x, *, links):
    (i,) = kg.axes(1)
    for k in links:
        x[i, k + 1] = x[i, k] / 2 + k


@chain
def outputs(x, *, links):
    i, j = kg.axes(2)
    v, outs = x[i, j], []
    for k in links:
        v = v / 2 + k
        outs += [v.order(i, j)]
    return tuple(outs)


@chain
def lookups(x, *, links):
    i, j = kg.axes(2)
    v = x[i, j]
    for _ in links:
        v = x[i, (v * 32).astype(kg.i32)]
    return v.order(i, j)


@chain
def reductions(x, *, links):
    i, j = kg.axes(2)
    v = x[i, j]
    for k in links:
        v = v / kg.max(v, over=j) + k % 2
    return v.order(i, j)


@chain
def rows_and_columns(x, *, links):
    i, j = kg.axes(2)
    v = x[i, j]
    for k in links:
        v = v / kg.sum(v, over=(i, j)[k % 2])
    return v.order(i, j)


@chain
def loops(x, *, links):
    (i,) = kg.axes(1)
    v = 0.0
    for k in links:
        for j in kg.tiles(i):
            v += kg.sum(x[i, j] + k, over=j)
    return v.order(i)


@chain
def stencils(x, *, links):
    i, j = kg.axes(2)
    for _ in links:
        x = (x[i, j] / 2 + x.get(i - 1, j, fill=0) / 2).order(i, j)
    return x


@chain
def stencils_in_place(x, *, links):
    i, j = kg.axes(2)
    for _ in links:
        x[i, j] = x[i, j] / 2 + x.get(i - 1, j, fill=0) / 2


def compiled(kernel, length):
    return plan_of(kernel, "f32[512, 512]", PROFILES["webgpu"], links=tuple(range(length)))


def cost(kernel, length):
    """(calls and resumed generators while compiling, nodes in the shaders)."""
    steps, outer = 0, sys.gettrace()

    def count(*_):
        nonlocal steps
        steps += 1

    sys.settrace(count)
    try:
        plan = compiled(kernel, length)
    finally:
        sys.settrace(outer)
    return np.array([steps, sum(1 for dispatch in plan.dispatches() for _ in walk(dispatch.shader.body))])


@pytest.mark.parametrize("name", CHAINS)
def test_the_cost_of_a_link_does_not_grow_with_the_chain(name):
    """Even the short chain is long enough to have its schedules compared, which adds a fixed share to each link."""
    kernel, short, long = CHAINS[name], 27, 540 if THOROUGH else 108
    compiled(kernel, 2)
    assert (cost(kernel, long) / long <= 1.3 * cost(kernel, short) / short).all()


def test_a_long_chain_of_lookups_needs_no_deep_stack():
    assert len(list(compiled(lookups, 400).dispatches())) == 1


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_that_is_cut_into_stages_is_right(name):
    def run(device):
        x = np.random.default_rng(0).random((33, 36), np.float32)
        with device:
            out = kg.kernel(CHAINS[name])(x, links=tuple(range(21)))
        return [x, *(out if isinstance(out, tuple) else [] if out is None else [out])]

    for got, expected in zip(
        run(from_backend(SimulatorBackend(PROFILES["webgpu"]))), run(kg.device("cpu")), strict=True
    ):
        np.testing.assert_allclose(got, expected, rtol=1e-5)


def test_updates_of_one_position_are_one_pass():
    (dispatch,) = compiled(updates, 30).dispatches()
    assert [binding.tensor for binding in dispatch.bindings] == ["x"]


def test_each_stencil_of_a_chain_reads_only_the_one_before():
    assert [len(dispatch.bindings) for dispatch in compiled(stencils, 30).dispatches()] == [2] * 30


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_store_that_is_read_before_it_is_replaced_stays(in_loop):
    @kg.kernel
    def peek(x, rounds):
        (i,) = kg.axes(1)
        x[i] = x[i] + 1
        seen = 0.0 if in_loop else x.get(i + 1, fill=0)
        for _ in range(rounds if in_loop else 0):
            seen += x[i]
        x[i] = 7
        return seen.order(i)

    x = np.arange(3, dtype=np.float32)
    with from_backend(SimulatorBackend(PROFILES["webgpu"])):
        assert peek(x, 2).tolist() == ([2, 4, 6] if in_loop else [2, 3, 0])
    assert x.tolist() == [7, 7, 7]
