"""The benchmark's formulas: right at small sizes, and with no cliff in their work at any size."""

import dataclasses
import inspect

import numpy as np
import pytest

import kgen as kg
from kgen.ir.types import DTYPES
from kgen.runtime.simulator import tensor_core_target
from tests.support.peers import torch as load_torch
from tests.support.plans import backward_plan_of, plan_of
from tests.support.spread import THOROUGH

torch = load_torch()

from benchmarks import measure  # noqa: E402
from benchmarks.gradients import Backward  # noqa: E402
from benchmarks.tables import CASES, FIELDS, TABLES  # noqa: E402

SMALL = [name for name, case in CASES.items() if case.small]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", SMALL)
def test_a_formula_agrees_with_its_peer(name, on_the_oracle):
    case = CASES[name]
    inputs = case.inputs(**case.small)
    measure.error(case.op(*map(kg.asarray, inputs)), case.peer(*map(torch.from_numpy, inputs)), is_exact=False)


TARGET = dataclasses.replace(
    tensor_core_target(), features=tensor_core_target().features | {"addresses", "narrow_stores"}
)
MOST_JUMP = 4
"""Rows of an odd length are not aligned, so each vector of four becomes four loads."""


def planned(kernel, arguments):
    types = {np.dtype(dtype): dtype for dtype in DTYPES.values() if dtype != kg.bf16}
    tensors = [f"{types[np.dtype(each.dtype)]}{list(each.shape)}" for each in arguments]
    if isinstance(kernel, Backward):
        signature = ", ".join(tensors[:-1] + ["i32"] * len(kernel.scalars))
        return backward_plan_of(kernel.kernel, signature, TARGET, kernel.wanted, kernel.scalars)
    return plan_of(kernel, ", ".join(tensors), TARGET)


def defaults_of(case):
    parameters = inspect.signature(case.arguments).parameters
    return {name: parameters[name].default for name in case.small}


def sizes_around(extent):
    """A small value, odd ones beside the usual one, and a large one."""
    sizes = [max(extent // 8, 2) | 1, extent - 1, extent + 1, 2 * extent]
    return sizes if THOROUGH else sizes[:1] + sizes[2:3]


SWEPT_IN_A_FIELD = 3
SLOW_TO_SWEEP = {case.name for case in TABLES["gradients"]} | {
    case.name for cases in FIELDS.values() for case in cases[SWEPT_IN_A_FIELD:]
}
"""Planning these at every size takes minutes, so only a thorough run does."""


@pytest.mark.parametrize("name", [name for name in SMALL if THOROUGH or name not in SLOW_TO_SWEEP])
def test_no_extent_makes_the_time_for_each_unit_of_work_jump(name):
    """A call with less work may take as long as the usual one, but no longer. One with more may grow with it."""
    case = CASES[name]

    def time_and_floor(**sizes):
        plan = planned(case.op, case.arguments(**sizes))
        return plan.seconds, plan.least_seconds or 0, plan.warnings

    usual, usual_floor, warnings = time_and_floor()
    assert bool(warnings) == ("an expert for each row" in name)
    for extent, default in defaults_of(case).items():
        for size in sizes_around(default):
            seconds, floor, _ = time_and_floor(**{extent: size})
            assert seconds <= MOST_JUMP * usual * max(floor / usual_floor, 1), (extent, size)
