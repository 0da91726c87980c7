"""Kernels from many fields give NumPy's answers on the oracle, in the simulator and through both runtimes."""

import numpy as np
import pytest

import kgen as kg
from examples import images, sequences, simulation, sparse
from kgen.ir.target import PROFILES
from kgen.runtime.device import from_backend, steered
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target
from tests.support.devices import GPUS, open_device
from tests.support.example_cases import disagreement
from tests.support.field_cases import CASES
from tests.support.spread import spread

SIMULATED = {"tensor cores": tensor_core_target(), **PROFILES}
SHAPES = ("literal", "uniform")


def check(name, shapes="literal"):
    kernel, make = CASES[name]
    assert disagreement(kg.kernel(kernel, shapes=shapes), *make()) is None


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("chunk", [None, 3])
def test_on_the_oracle(name, chunk):
    with steered(kg.device("cpu"), chunk=chunk):
        check(name)


@pytest.mark.parametrize(("name", "target", "shapes"), spread(CASES, [(t, s) for s in SHAPES for t in SIMULATED]))
def test_in_the_simulator(name, target, shapes):
    with from_backend(SimulatorBackend(SIMULATED[target])):
        check(name, shapes)


@pytest.mark.parametrize(("name", "api", "profile", "shapes"), spread(CASES, [(*g, s) for g in GPUS for s in SHAPES]))
def test_on_a_driver(name, api, profile, shapes):
    with open_device(api, profile):
        check(name, shapes)


@pytest.mark.parametrize("name", ["equalize", "pendulums"])
def test_padding_decides_no_address_and_no_branch(name):
    with from_backend(SimulatorBackend(tensor_core_target())):
        check(name)


@pytest.mark.parametrize("module", [images, sequences, simulation, sparse])
@pytest.mark.parametrize("profile", PROFILES)
def test_the_examples_compile_ahead_of_time(module, profile):
    """Guessed extents must not make a result, or the partial sums of a split, too large for the bindings."""
    kernels = [value for value in vars(module).values() if isinstance(value, kg.Kernel)]
    assert len(kernels) >= 3
    for kernel in kernels:
        assert all("@compute" in dispatch.code for dispatch in kg.compile(kernel, profile=profile).dispatches)


def test_a_loop_may_write_more_tensors_than_there_are_bindings():
    @kg.kernel
    def moments(x):
        (i,) = kg.axes(1)
        outs, total = [kg.empty(x.shape, kg.f32) for _ in range(5)], 0.0
        for t in range(x.shape[0]):
            total += x[t, i]
            for n, out in enumerate(outs):
                out[t, i] = total**n
        return *outs, total.order(i)

    x = np.arange(60, dtype=np.float32).reshape(12, 5) % 3
    with from_backend(SimulatorBackend(PROFILES["vulkan1.3"])):
        assert disagreement(moments, (x,), {}, [*(x.cumsum(0) ** n for n in range(5)), x.sum(0)]) is None
