"""Runs a kernel by each of the ways that the compiler could choose, on data whose answers are exact."""

import dataclasses
import itertools
from unittest import mock

import numpy as np

import kgen as kg
from kgen.compiler import pipeline, selection
from kgen.compiler.planning.decisions import Decisions
from kgen.compiler.planning.state import PlanningState
from kgen.runtime.device import steered
from tests.programs.running import SMALL_SIZES

SIZES = dataclasses.replace(
    SMALL_SIZES, row_window=(64, 4096), column_window=(8, 64), product_window=(32, 64), cheap_reduction=8
)
rng = np.random.default_rng(0)


def whole(*shape, dtype=np.float32, most=3):
    """Sums and products of these are exact, so every plan must give the very same answer."""
    return rng.integers(-most, most + 1, shape).astype(dtype)


def half(*shape):
    return whole(*shape, dtype=np.float16)


def outcome(function, arguments, device):
    copies = [argument.copy() if isinstance(argument, np.ndarray) else argument for argument in arguments]
    with device:
        results = kg.kernel(function)(*copies)
    return [*(results if isinstance(results, tuple) else () if results is None else [results]), *copies]


class Ways:
    """Runs a kernel with each choice overruled in turn, and with the first few schedules of each family."""

    def __init__(self, function, arguments, device):
        self._function, self._arguments, self._device = function, arguments, device
        self._expected = outcome(function, arguments, kg.device("cpu"))
        self.seen, self.questions = set(), {}

    def run(self, overruled=frozenset(), number=0):
        def choose(schedules):
            families = itertools.groupby(range(len(schedules) - 1), lambda n: (schedules[n].dims, schedules[n].unit))
            by_turns = itertools.zip_longest(*(list(family) for _, family in families))
            picks = [n for turn in by_turns for n in turn if n is not None] or [0]
            self.seen.add(str(schedules[picks[number % len(picks)]]))
            return picks[number % len(picks)]

        decisions = Decisions(overruled)
        with (
            mock.patch.object(PlanningState, "sizes", SIZES),
            mock.patch.object(pipeline, "Decisions", lambda _: decisions),
            mock.patch.object(selection.Effort, "can_improve", lambda *_: False),
        ):
            got = outcome(self._function, self._arguments, steered(self._device, choose=choose))
        self.questions |= decisions.answers
        self.seen.update(question.describe(answer) for question, answer in decisions.answers.items())
        for actual, expected in zip(got, self._expected, strict=True):
            np.testing.assert_array_equal(actual, expected, f"{[q.describe(True) for q in overruled]}, way {number}")

    def run_all(self, schedules):
        for number in range(schedules):
            self.run(number=number)
        questions = list(self.questions)
        for overruled in {*(frozenset([question]) for question in questions), frozenset(questions)} - {frozenset()}:
            for number in range(2):
                self.run(overruled, number)
