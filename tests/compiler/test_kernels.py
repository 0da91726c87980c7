"""The example kernels give NumPy's answers on every device, and under the simulator's checks."""

import dataclasses

import pytest

import kgen as kg
from kgen.runtime.backends import vulkan
from kgen.runtime.device import from_backend
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target
from tests.support.devices import open_device
from tests.support.example_cases import cases, disagreement

NAMES = [name for name, *_ in cases()]


def check(name, shapes="literal"):
    kernel, *case = next(case for found, *case in cases() if found == name)
    assert disagreement(kg.kernel(kernel, shapes=shapes), *case) is None


@pytest.mark.parametrize("name", NAMES)
def test_example(device, name):
    check(name)


@pytest.mark.parametrize("name", NAMES)
def test_example_with_uniform_shapes(plain_gpu, name):
    check(name, "uniform")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("width", [4, 32, 128])
def test_example_in_the_simulator(name, width):
    target = tensor_core_target()
    if width != 32:
        limits = dataclasses.replace(target.limits, subgroup_width=width)
        target = dataclasses.replace(target, limits=limits, matrix_units=())
    with from_backend(SimulatorBackend(target, width)):
        check(name)


@pytest.mark.parametrize("name", [name for name in NAMES if "float16" in name])
@pytest.mark.driver
def test_example_on_the_last_vulkan_driver(name):
    """In CI that is the lavapipe with matrix units, which also folds away constant infinities."""
    open_device("vulkan")
    usable = [adapter.number for adapter in vulkan.adapters() if not adapter.problem]
    with open_device(f"vulkan:{usable[-1]}"):
        check(name)
