"""Random programs give just the oracle's results. `python -m tests.programs` runs many more."""

import contextlib
import os
import random
import re
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import kgen as kg
from tests.programs.control import generate
from tests.programs.devices import TARGETS, open_device
from tests.programs.running import Refused, disagreement
from tests.support.devices import open_device as open_gpu
from tests.support.spread import THOROUGH

SCALE = 10 if THOROUGH else 1


def check(draw, device, seed):
    source = generate(draw, "i64" in device.features)
    wrong = disagreement(source, device, seed)
    assert wrong is None, f"program {seed}: {wrong}\n\n{source}"


def check_all(device, seeds):
    compared = 0
    for seed in seeds:
        with contextlib.suppress(Refused):
            check(random.Random(seed), device, seed)
            compared += 1
    assert compared >= len(seeds) / 2


@pytest.mark.parametrize("name", TARGETS)
def test_numbered_programs_in_the_simulator(name):
    """The same ones as the command's first."""
    check_all(open_device(name), range(list(TARGETS).index(name), 6 * SCALE * len(TARGETS), len(TARGETS)))


@pytest.mark.parametrize("choice", [("vulkan", None), ("wgpu", None), ("vulkan", "vulkan1.3"), ("wgpu", "webgpu")])
def test_numbered_programs_on_drivers(choice):
    first = 1000 * len("".join(filter(None, choice)))
    check_all(open_gpu(*choice), range(first, first + 2 * SCALE))


@settings(
    max_examples=40 * SCALE,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate, Phase.shrink],
    report_multiple_bugs=False,
)
@given(st.randoms(use_true_random=False), st.sampled_from(list(TARGETS)), st.integers(0, 1000))
def test_programs_that_hypothesis_draws(draw, name, seed):
    with contextlib.suppress(Refused):
        check(draw, open_device(name), seed)


def test_a_number_names_the_same_program_in_every_process():
    code = (
        "import random; from tests.programs.control import generate\n"
        "for n in range(300): print(generate(random.Random(n), True))"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}, text=True)
        for seed in "12"
    )
    assert first.splitlines() == second.splitlines()


def test_programs_use_the_whole_language():
    text = "".join(generate(random.Random(seed)) for seed in range(3000))
    used = set(re.findall(r"\bkg\.(\w+)", text))
    assert set(kg.language.__all__) - used == {"Tensor", "Value", "pi"}
    for construct in "while ", " in range(", ".get(", "] += ", "] -= ", 'op="min"', "where=", "[::-1]", '"broadcast"':
        assert construct in text
