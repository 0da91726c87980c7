"""The devices that programs run on: simulated ones with odd limits, and real ones."""

import dataclasses
import functools

import kgen as kg
from kgen.export.targets import opaque_unit
from kgen.ir.target import PROFILES, FragmentMap, Limits, MatrixUnit, Target
from kgen.ir.types import Fragment, f16, f32, i8, i32
from kgen.runtime.device import from_backend
from kgen.runtime.simulator import SimulatorBackend, tensor_core_target


def _subgroups(width, units, *features):
    return Target(Limits(1024, 65535, 32 << 10, 16, 1 << 30, None, width, units), frozenset({"subgroups", *features}))


def _limited(target, **limits):
    return dataclasses.replace(target, limits=dataclasses.replace(target.limits, **limits))


def _with_units(width, *units, **traits):
    return dataclasses.replace(_subgroups(width, 2), matrix_units=units, **traits)


def _intel_unit(width, operand, depth, total):
    """Eight rows, and a column for each lane."""
    lanes = tuple(("column", n) for n in range(width.bit_length() - 1))
    spread = FragmentMap(lanes, (("row", 0), ("row", 1), ("row", 2)))
    a, b = Fragment(operand, 8, depth, "a", 8 * depth // width), Fragment(operand, depth, width, "b", depth)
    return MatrixUnit(a, b, Fragment(total, 8, width, "c", 8), spread, None, None)


TARGETS = {
    "tensor-cores": tensor_core_target(),
    "small-tensor-cores": _limited(tensor_core_target(), compute_units=2),
    "width-4": _subgroups(4, 1, "i64"),
    "width-8": _subgroups(8, 4, "i64", "addresses"),
    "narrow-stores": _subgroups(32, 4, "i64", "addresses", "narrow_stores"),
    "width-16": _subgroups(16, 16, "half_rounding"),
    "width-64": _subgroups(64, 60, "i64"),
    "width-128": _subgroups(128, 1),
    "webgpu": PROFILES["webgpu"],
    "vulkan1.3": PROFILES["vulkan1.3"],
    "few-groups": _limited(_subgroups(32, 2), max_groups=7),
    "small-pages": _limited(PROFILES["webgpu"], max_binding_bytes=4096, max_bindings=24, compute_units=1),
    "few-pages": _limited(PROFILES["webgpu"], max_binding_bytes=1024, compute_units=1),
    "intel-8": _with_units(8, _intel_unit(8, f16, 16, f32), _intel_unit(8, i8, 32, i32)),
    "intel-16": _with_units(16, _intel_unit(16, f16, 16, f32), _intel_unit(16, i8, 32, i32)),
    "opaque-8": _with_units(8, opaque_unit(8, 8), reassociates=True),
    "opaque-16": _with_units(32, opaque_unit(16, 32), flushes_halves=True),
}


@functools.cache
def open_device(name):
    """`name` is one of TARGETS, or a real device with an optional profile, as in "vulkan:1/webgpu"."""
    if name in TARGETS:
        return from_backend(SimulatorBackend(TARGETS[name]))
    return kg.device(*name.split("/"))


def expand(names):
    """A list with commas, in which "simulator" stands for all of TARGETS."""
    return [each for name in names.split(",") for each in (TARGETS if name == "simulator" else [name])]
