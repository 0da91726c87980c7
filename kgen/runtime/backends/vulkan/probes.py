"""Runs the probes that a Vulkan device needs, and remembers their verdicts on disk.

Vulkan promises none of what they look for, so a feature or a matrix unit is offered only once it was seen to work.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from kgen.codegen.spirv import write_spirv
from kgen.errors import DeviceError
from kgen.ir.target import MatrixUnit
from kgen.ir.thread import Shader
from kgen.runtime.backends import probes
from kgen.runtime.backends.backend import Backend
from kgen.runtime.backends.probes import ProbeError
from kgen.runtime.backends.vulkan.api import OutOfMemoryError, log
from kgen.runtime.backends.vulkan.disk import CacheFile
from kgen.runtime.backends.vulkan.matrix_probes import judge_matrices, matrix_unit
from kgen.runtime.backends.vulkan.matrix_shaders import fragments, matrix_shader
from kgen.runtime.backends.vulkan.physical import MatrixShape, PhysicalDevice
from kgen.runtime.backends.vulkan.requirements import capabilities, missing_abilities
from kgen.runtime.backends.waiting import DeviceTimeout

_VERSION = b"2"
"""Raise this when the judging changes. A change in the shaders is noticed without it."""
_SUBGROUPS_PROBED = 4


class Findings(NamedTuple):
    """What the probes saw to work."""

    features: frozenset[str]
    matrix_units: tuple[MatrixUnit, ...]
    flushes_halves: bool


class _Probe(NamedTuple):
    """A shader that tries a feature, and the function that runs it and gives the finding."""

    shader: Shader
    judge: Callable[[Shader], Any]


def probe(backend: Backend, physical: PhysicalDevice, shapes: Sequence[MatrixShape]) -> Findings:
    """Finds which features and matrix shapes work, and logs why any does not."""
    name, width = backend.adapter.name, physical.limits.subgroup_width or 1
    masks = probes.shuffle_masks(width)
    threads = min(_SUBGROUPS_PROBED * physical.widest, physical.limits.max_threads)
    wanted = {
        "subgroups": _Probe(probes.lane_shader(threads, masks), partial(probes.judge_lanes, backend, masks)),
        "half_rounding": _Probe(probes.packing_shader(), partial(probes.judge_packing, backend)),
        "half_unpacking": _Probe(probes.unpacking_shader(), partial(probes.judge_unpacking, backend)),
    }
    for shape in shapes:
        if all(side.bit_count() == 1 for side in shape[1:]) and all(f.length for f in fragments(shape, width)):
            judge = partial(judge_matrices, backend, shape, width)
            wanted[str(shape)] = _Probe(matrix_shader(shape, width, with_elements=True), judge)
        else:
            log.info("%s: not using %s: it is no power of two, or smaller than a subgroup", name, shape)
    passed = {}
    for subject, verdict in _verdicts(physical, wanted).items():
        if not isinstance(verdict, str):
            passed[subject] = verdict
        elif subject.startswith("half"):  # Integer ops do the same at little cost.
            log.info("%s: not using %s: %s", name, subject, verdict)
        else:
            log.warning("%s: not using %s: %s", name, subject, verdict)
    usable = [shape for shape in shapes if str(shape) in passed] if "subgroups" in passed else []
    return Findings(
        features=frozenset(passed.keys() & {"subgroups", "half_rounding"}),
        matrix_units=tuple(matrix_unit(shape, width, passed[str(shape)]) for shape in usable),
        flushes_halves="half_unpacking" not in passed,
    )


def _verdicts(physical: PhysicalDevice, wanted: dict[str, _Probe]) -> dict[str, Any]:
    """Gives what each probe found, or as a string why it failed."""
    codes = {subject: write_spirv(shader) for subject, (shader, _) in wanted.items()}
    file = CacheFile("probes", physical.identity, _VERSION + b"".join(codes.values()))
    if saved := file.load():
        return dict(json.loads(saved))
    verdicts, are_lasting = {}, True
    for subject, (shader, judge) in wanted.items():
        log.debug("%s: probing %s", physical.adapter.name, subject)
        try:
            # A matrix probe has a second form that needs less.
            if not shader.subgroup_width and (missing := missing_abilities(physical, capabilities(codes[subject]))):
                raise ProbeError(f"it lacks {' and '.join(missing)}")
            verdicts[subject] = judge(shader)
        except ProbeError as error:
            verdicts[subject] = str(error)
        except (OutOfMemoryError, DeviceTimeout):
            raise
        except DeviceError as error:
            verdicts[subject], are_lasting = error.message, False
    if are_lasting:
        file.store(json.dumps(verdicts).encode())
    return verdicts
