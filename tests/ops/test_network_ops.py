"""The network ops against float64 NumPy, on inputs that Hypothesis draws."""

import functools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings

from kgen import ops
from kgen.runtime.device import from_backend
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target
from tests.support.devices import GPUS, open_device
from tests.support.network_cases import CASES, Input, half_ulp
from tests.support.spread import THOROUGH, spread


def assert_within(got, answer, bound, dtype):
    """The bound gains half an ULP of the result's type, unless it is 0."""
    assert got.shape == np.shape(answer)
    assert got.dtype == dtype
    if np.ndim(bound) or bound:
        bound = bound + half_ulp(dtype) * (np.abs(answer) + bound + float(ml_dtypes.finfo(dtype).tiny))
    got = got.astype(np.float64)
    is_right = (np.abs(got - answer) <= bound) | (np.isnan(got) & np.isnan(answer))
    assert is_right.all(), f"{np.sum(~is_right)} of {got.size} are wrong, by up to {np.abs(got - answer).max():.3g}"


def check(case):
    args = [arg.resident() if isinstance(arg, Input) else arg for arg in case.args]
    got, answer = getattr(ops, case.op)(*args, **case.keywords), case.answer
    if isinstance(answer, tuple):
        np.testing.assert_array_equal(got[1].numpy(), answer[1].astype(np.int32), strict=True)
        got, answer = got[0], answer[0]
    got = got.numpy()
    assert_within(got, answer, case.bound, case.dtype)
    if case.is_product and case.dtype == np.float32 and got.size >= 64:
        assert np.linalg.norm(got - answer) <= 1e-5 * np.linalg.norm(answer)


def run(name, device, examples, full=False, salt=""):
    @seed(f"{name}{salt}")
    @settings(
        max_examples=examples * (8 if THOROUGH else 1),
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate] if full else [Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
    )
    @given(CASES[name](full, salt))
    def test(case):
        with device:
            check(case)

    test()


@functools.cache
def simulator():
    return from_backend(SimulatorBackend(tensor_core_target()))


@pytest.mark.parametrize("name", CASES)
def test_on_the_oracle(name):
    run(name, open_device("cpu"), 25)


@pytest.mark.parametrize("name", CASES)
def test_edges_in_the_simulator(name):
    run(name, simulator(), 5, salt="edges")


@pytest.mark.parametrize("name", CASES)
def test_across_tiles_in_the_simulator(name):
    run(name, simulator(), 1, full=True, salt="tiles")


@pytest.mark.parametrize(("name", "api", "profile"), spread(CASES, GPUS))
def test_on_a_gpu(name, api, profile):
    run(name, open_device(api, profile), 1, full=True, salt=f"{api}{profile}")
