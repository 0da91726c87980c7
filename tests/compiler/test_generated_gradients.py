"""The derived gradients of random kernels match finite differences, and are the same in the simulator."""

import math
import random
import re

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kgen as kg
from kgen.compiler.gradients.inversion import Inversion
from tests.programs import gradients
from tests.programs.control import generate
from tests.programs.devices import TARGETS, open_device
from tests.programs.running import Data, load
from tests.support.differences import check
from tests.support.spread import THOROUGH

SCALE = 20 if THOROUGH else 1


def check_smooth(draw, seed, device):
    source = gradients.generate(draw)
    try:
        return gradients.is_checked(source, device, seed)
    except Exception as error:
        error.add_note(f"seed {seed}\n{source}")
        raise


@settings(
    max_examples=30 * SCALE, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.randoms(use_true_random=False), st.integers(0, 1000))
def test_smooth_kernels_that_hypothesis_draws(draw, seed):
    check_smooth(draw, seed, None)


@pytest.mark.parametrize("name", TARGETS)
def test_numbered_smooth_kernels_in_the_simulator(name):
    seeds = range(list(TARGETS).index(name), 3 * SCALE * len(TARGETS), len(TARGETS))
    assert sum(check_smooth(random.Random(seed), seed, open_device(name)) for seed in seeds)


class Hosts(Data):
    """NumPy arrays, whose floats are never whole, so that few of them sit on a kink."""

    def tensor(self, dtype, shape, most=None, view="dense"):
        if dtype == "f32":
            return np.asarray(self._random.uniform(-1, 1, shape) * min(most or 3, 3), np.float32)
        return self._elements(dtype, shape, most)


def check_general(seed):
    """A program of the whole language. False if it has no gradient to compare."""
    source = re.sub(r"\bb?f16\b", "f32", generate(random.Random(seed), False))
    if re.search(r"^ *(for|while) ", source, re.MULTILINE) or 'tensor("f32"' not in source:
        return False
    module = load(source)
    sizes = min(module["CALLS"], key=lambda sizes: (0 in sizes, math.prod(sizes)))
    if math.prod(sizes) > 5000:
        return False
    try:
        return check(module["program"], module["arguments"](Hosts(None, seed), *sizes), np.random.default_rng(seed))
    except kg.BoundsError:
        return False
    except Exception as error:
        if isinstance(error, kg.Error) and re.search("cannot be derived|cannot be overwritten", error.message):
            return False
        error.add_note(f"seed {seed}, sizes {sizes}\n{source}")
        raise


def test_a_wrong_gather_is_noticed(monkeypatch):
    conditions = Inversion.conditions
    monkeypatch.setattr(Inversion, "conditions", lambda self: conditions(self)[1:])
    with pytest.raises(AssertionError, match=", not "):
        sum(check_smooth(random.Random(seed), seed, None) for seed in range(40))


def test_programs_of_the_whole_language():
    assert sum(map(check_general, range(600 * SCALE))) >= 8 * SCALE
