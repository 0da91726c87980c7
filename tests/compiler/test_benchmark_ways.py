"""The benchmark's formulas give the oracle's answers in the simulator, whatever the search decides.

Random programs seldom have the shape that a rewrite looks for. These kernels are why the rewrites exist.
"""

import random
from unittest import mock

import numpy as np
import pytest

import kgen as kg
from kgen.compiler import pipeline, selection
from kgen.compiler.planning.decisions import Decisions
from kgen.ir.machine import Sizes
from kgen.runtime.device import steered
from tests.programs.devices import open_device
from tests.programs.running import SMALL_SIZES, as_if_large
from tests.support.peers import torch as load_torch
from tests.support.spread import THOROUGH

load_torch()

from benchmarks.measure import TOLERANCES  # noqa: E402
from benchmarks.tables import CASES  # noqa: E402

WAYS = 40 if THOROUGH else 2
TARGETS = "small-tensor-cores", "webgpu", "narrow-stores", "width-8"
SIZES = SMALL_SIZES, Sizes(large_call=1, phase_rows=0, phase_points=1, repack_reuses=4, repack_products=1)
MOST_ELEMENTS = 40_000


def inputs_of(case):
    """The small case with one extent four times as long, so that threads must share it, if that is not too large."""
    name = random.Random(case.name).choice(list(case.small))
    longer = case.inputs(**case.small | {name: 4 * case.small[name]})
    return longer if sum(each.size for each in longer) <= MOST_ELEMENTS else case.inputs(**case.small)


def results_of(case, inputs, device):
    with device:
        results = kg.kernel(case.op)(*(each.copy() for each in inputs))
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.filterwarnings("ignore::kgen.PerformanceWarning")
@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if case.small and isinstance(case.op, kg.Kernel)]
)
def test_random_decisions_and_schedules_give_the_oracles_answer(name):
    case, draw, questions = CASES[name], random.Random(name), {}
    inputs = inputs_of(case)
    expected = results_of(case, inputs, kg.device("cpu"))

    def choose(schedules):
        return draw.randrange(min(draw.choice([3, 100]), max(len(schedules) - 1, 1)))

    for _ in range(WAYS):
        decisions = Decisions(frozenset(question for question in questions if draw.random() < 0.5))
        with (
            as_if_large(draw.choice(SIZES)),
            mock.patch.object(pipeline, "Decisions", return_value=decisions),
            mock.patch.object(selection.Effort, "can_improve", return_value=False),
        ):
            results = results_of(case, inputs, steered(open_device(draw.choice(TARGETS)), choose=choose))
        questions |= decisions.answers
        for result, answer in zip(results, expected, strict=True):
            most = 2 * TOLERANCES[answer.dtype] * np.abs(answer.astype(np.float64)).max()
            np.testing.assert_allclose(np.float64(result), answer, 0, most, err_msg=str(decisions.overruled))
