"""An interpreter of the thread IR, for tests. It finds the faults that a driver would hide, at any subgroup width."""

from kgen.runtime.simulator.backend import SimulatorBackend
from kgen.runtime.simulator.batch import SimulationError
from kgen.runtime.simulator.matrices import tensor_core_target

__all__ = ["SimulationError", "SimulatorBackend", "tensor_core_target"]
