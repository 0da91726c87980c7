"""The process behind a `Compiler`. It reads pickled shaders from its input, and writes a report on each."""

import os
import pickle
import signal
import sys
import time
from dataclasses import replace
from typing import BinaryIO

from benchmarks.vendors.compilers import Report
from kgen.errors import DeviceError
from kgen.ir.target import FragmentMap, MatrixUnit, Target
from kgen.ir.thread import Printed
from kgen.ir.types import Fragment
from kgen.runtime.backends.vendors import adjusted
from kgen.runtime.backends.vulkan.commands import Queue
from kgen.runtime.backends.vulkan.device import VulkanDevice
from kgen.runtime.backends.vulkan.instance import shared_instance
from kgen.runtime.backends.vulkan.matrix_shaders import fragments
from kgen.runtime.backends.vulkan.physical import MatrixShape, PhysicalDevice, physical_devices
from kgen.runtime.backends.vulkan.pipelines import CAPTURE_STATISTICS, Pipelines
from kgen.runtime.backends.vulkan.statistics import registers_in, spills_in, statistics_of

_PATIENCE_SECONDS = 20
"""The processor time after which a compilation ends the process."""
_WAVES = ("Subgroups per SIMD", "Max Waves Per Core")
"""As Mesa names them for Radeons, and for Adreno."""


def assumed_target(physical: PhysicalDevice) -> Target:
    """Gives the card's target as if every probe had passed, since none can run."""
    width, features = physical.limits.subgroup_width or 1, {"subgroups"}
    if "shaderRoundingModeRTEFloat16" in physical.abilities:
        features.add("half_rounding")
    units = tuple(_assumed_unit(shape, width) for shape in physical.matrix_shapes())
    target = replace(physical.target, features=physical.target.features | features, matrix_units=units)
    target = adjusted(target, physical.adapter)
    if target.machine.name == "amd-rdna3":  # Its operands are held twice over, so the probe finds no map for them.
        target = replace(target, matrix_units=tuple(replace(unit, a_map=None, b_map=None) for unit in units))
    return target


def _assumed_unit(shape: MatrixShape, width: int) -> MatrixUnit:
    a, b, c = fragments(shape, width)
    return MatrixUnit(a, b, c, _assumed_map(c, width), _assumed_map(a, width), _assumed_map(b, width))


def _assumed_map(fragment: Fragment, width: int) -> FragmentMap:
    """Lays the lanes along the columns, and then down the rows. The true map would need the same registers."""
    columns = [("column", bit) for bit in range(fragment.columns.bit_length() - 1)]
    rows = [("row", bit) for bit in range(fragment.rows.bit_length() - 1)]
    bits, lane_bits = (*columns, *rows), width.bit_length() - 1
    return FragmentMap(bits[:lane_bits], bits[lane_bits:])


def report_on(shader: Printed, device: VulkanDevice, pipelines: Pipelines) -> Report:
    signal.setitimer(signal.ITIMER_PROF, _PATIENCE_SECONDS)
    start = time.process_time()
    try:
        pipeline = pipelines.create(shader, shader.code, CAPTURE_STATISTICS)
    except DeviceError as error:
        return Report(failure=error.message)
    seconds = time.process_time() - start
    statistics = statistics_of(device, pipeline.handle)
    waves = next((int(statistics[name]) for name in _WAVES if name in statistics), None)
    return Report(seconds, registers_in(statistics), spills_in(statistics), waves)


def serve(questions: BinaryIO, answers: BinaryIO) -> None:
    def answer(value: object) -> None:
        pickle.dump(value, answers)
        answers.flush()

    (physical,) = physical_devices(shared_instance(False))
    device = VulkanDevice(physical, robust=pickle.load(questions))
    pipelines = Pipelines(device, Queue(device))
    answer(assumed_target(physical))
    while questions.peek(1):
        answer(report_on(pickle.load(questions), device, pipelines))


if __name__ == "__main__":
    # The pipes get new descriptors, since drivers print warnings, and close the 0 that a shim gives them for a file.
    pipes = os.fdopen(os.dup(sys.stdin.fileno()), "rb"), os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    serve(*pipes)
    os._exit(0)  # The pretend card would never finish what a driver waits for at exit.
