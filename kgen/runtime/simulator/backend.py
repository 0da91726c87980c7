"""The simulator as a device. It holds its caller to the target's limits and to the rules of the strictest API."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from kgen.interrupts import ignoring_float_errors
from kgen.ir.nodes import Node, walk
from kgen.ir.pointwise import Array, storage_type
from kgen.ir.target import BINDING_ALIGNMENT, Target
from kgen.ir.thread import Buffer, Shader, Uniform, moves_part, parameter_layout
from kgen.ir.types import Fragment, f32, i64, round_up
from kgen.ir.uniformity import needed_shared_bytes
from kgen.ir.verify import verify_shader
from kgen.runtime.backends.backend import (
    BUFFER_GRAIN,
    WORD_BYTES,
    Adapter,
    Backend,
    Bytes,
    address_bytes,
)
from kgen.runtime.simulator.batch import Batch, SimulationError
from kgen.runtime.simulator.buffers import GARBAGE, BufferView, SimulatedBuffer, item_bytes
from kgen.runtime.simulator.interpreter import Interpreter, Pipeline
from kgen.runtime.simulator.lanes import Causes
from kgen.runtime.simulator.matrices import map_of
from kgen.runtime.simulator.races import MOST_GROUPS, MOST_THREADS, AccessHistory

_WIDTHS = (4, 8, 16, 32, 64, 128)
_BATCH_THREADS = 1 << 15
_BATCH_SHARED_BYTES = 1 << 22
"""Workgroups run together up to these sizes, which spread Python's cost over arrays that still fit the cache."""
_CONTENDED_BATCH_THREADS = 1 << 10
"""The threads in a batch whose shader compares and swaps.

Each round of its loop lets only one thread through each place, and costs as much as the whole batch.
"""


class SimulatorBackend(Backend):
    """A backend that runs each launch at once, and raises a SimulationError for what a device would leave undefined.

    `subgroup_width` is by default the least that the target allows. With `duplicate_stores`, unordered stores to one
    place of a storage buffer are no race: any one wins.

    An undefined value raises where it decides an address or a branch, or is stored to a storage buffer. It may pass
    through shared memory, be stored as part of an item, like padding, or be copied from one storage buffer to another,
    like the unwritten part of a tensor. Then it raises if `read` comes upon it.
    """

    def __init__(self, target: Target, subgroup_width: int | None = None, *, duplicate_stores: bool = False) -> None:
        self._width = subgroup_width or target.limits.subgroup_width or 32
        if self._width not in _WIDTHS:
            raise SimulationError(f"a subgroup has 4, 8, 16, 32, 64 or 128 lanes, not {self._width}")
        self.target, self._duplicate_stores = target, duplicate_stores
        self.adapter = Adapter("simulator", 0, f"simulator with subgroups of {self._width}", "cpu", "kgen")
        self._causes = Causes()

    def allocate(self, size: int) -> SimulatedBuffer:
        if size <= 0 or size % BUFFER_GRAIN:
            raise SimulationError(f"a buffer's size is a positive multiple of {BUFFER_GRAIN}, not {size}")
        if size > (self.target.limits.max_buffer_bytes or size):
            raise SimulationError(f"{size} bytes exceed max_buffer_bytes, {self.target.limits.max_buffer_bytes}")
        return SimulatedBuffer(size)

    def free(self, buffer: SimulatedBuffer) -> None:
        _check_range(buffer, 0, 0)
        buffer.freed = True

    def write(self, buffer: SimulatedBuffer, data: Bytes) -> None:
        end = len(data)
        _check_range(buffer, 0, end)
        padded = round_up(end, WORD_BYTES)
        buffer.data[:end], buffer.poison[:end] = data, 0
        buffer.data[end:padded], buffer.poison[end:padded] = GARBAGE, 0xFF
        buffer.cause[: padded // WORD_BYTES] = 0

    def read(self, buffer: SimulatedBuffer, offset: int, out: Bytes) -> None:
        """Fills `out`. Bytes that nothing wrote come back as garbage, as those of `kg.empty` may."""
        _check_range(buffer, offset, len(out))
        undefined = np.flatnonzero(buffer.poison[offset : offset + len(out)]) + offset
        if (causes := buffer.cause[undefined // WORD_BYTES]).any():
            first = np.argmax(causes != 0)
            cause = self._causes.text(causes[first])
            raise SimulationError(f"the value stored at byte {undefined[first]} is undefined: it comes from {cause}")
        out[:] = buffer.data[offset : offset + len(out)]

    def build(self, shader: Shader) -> Pipeline:
        verify_shader(shader)
        width = shader.subgroup_width or self._width
        for problem in _unmet_needs(shader, self.target, width):
            raise SimulationError(f"shader {shader.name} {problem}")
        return Pipeline(shader, self.target, width)

    @ignoring_float_errors
    def launch(
        self,
        pipeline: Pipeline,
        buffers: Sequence[SimulatedBuffer],
        starts: Sequence[int] | None,
        uniforms: bytes,
        x: int,
        y: int,
        seconds: float = 0.0,
    ) -> None:
        shader, most = pipeline.shader, self.target.limits.max_groups
        if not (0 <= x <= most and 0 <= y <= most):
            raise SimulationError(f"the grid of shader {shader.name}, {x} by {y}, exceeds max_groups, {most}")
        if x * y > MOST_GROUPS:
            raise SimulationError(f"the simulator runs at most {MOST_GROUPS} workgroups, not {x * y}")
        storage, values = self._bind(shader, buffers, starts or [0] * len(buffers)), _unpack(shader, uniforms)
        contended = any(node.op == "exchange" for node in walk(shader.body))
        threads = _CONTENDED_BATCH_THREADS if contended else _BATCH_THREADS
        count = max(1, min(threads // shader.threads, _BATCH_SHARED_BYTES // max(1, shader.shared_bytes)))
        for first in range(0, x * y, count):
            groups = range(first, min(first + count, x * y))
            batch = Batch(shader, pipeline.width, groups, x, self._causes, self.target.flushes_halves)
            Interpreter(pipeline, batch, storage, values, self._duplicate_stores).run(shader.body, None)

    def _bind(
        self, shader: Shader, allocations: Sequence[SimulatedBuffer], starts: Sequence[int]
    ) -> dict[Buffer, BufferView]:
        """Gives a view for each of the shader's storage buffers. Views of one allocation share a history."""
        if not len(shader.buffers) == len(allocations) == len(starts):
            raise SimulationError(f"shader {shader.name} has {len(shader.buffers)} buffers, not {len(allocations)}")
        bound: dict[SimulatedBuffer, list[tuple[Buffer, int, int]]] = {}
        for buffer, allocation, start in zip(shader.buffers, allocations, starts, strict=True):
            _check_range(allocation, start, item_bytes(buffer))
            if start % (alignment := item_bytes(buffer) if shader.addressed else BINDING_ALIGNMENT):
                raise SimulationError(f"{buffer.name} is bound at byte {start}, which is no multiple of {alignment}")
            size = len(allocation.data)
            stop = size if shader.addressed else min(size, start + self.target.limits.max_binding_bytes)
            bound.setdefault(allocation, []).append((buffer, start, stop))
        storage: dict[Buffer, BufferView] = {}
        parts = _smallest_parts(shader)
        for allocation, views in bound.items():
            if not shader.addressed:
                _check_aliases(shader, views)
            cell = min(parts.get(buffer) or item_bytes(buffer) for buffer, _, _ in views)
            cannot_race = {buffer.access for buffer, _, _ in views} in ({"read"}, {"atomic"})
            history = None if cannot_race else AccessHistory(len(allocation.data) // cell)
            for buffer, start, stop in views:
                storage[buffer] = BufferView(buffer, allocation, start, stop, history, cell)
                storage[buffer].has_parts = buffer in parts
        return storage

    def flush(self) -> None:
        """Does nothing, since nothing is ever queued."""

    def synchronize(self) -> None:
        """Does nothing, since nothing is ever queued."""

    def close(self) -> None:
        """Does nothing, since there is nothing to release."""


def _smallest_parts(shader: Shader) -> dict[Buffer, int]:
    """Gives the bytes of the smallest part that the shader stores, for each buffer that it stores parts of."""
    parts: dict[Buffer, int] = {}
    for node in walk(shader.body):
        if node.op == "store_part":
            buffer, size = node.attrs["buffer"], node.attrs["size"]
            parts[buffer] = min(parts.get(buffer, size), size)
    return parts


def _check_range(buffer: SimulatedBuffer, offset: int, size: int) -> None:
    if buffer.freed:
        raise SimulationError("a buffer is used after it was freed")
    if offset < 0 or offset + size > len(buffer.data):
        raise SimulationError(f"{size} bytes at {offset} are out of range for a buffer of {len(buffer.data)}")


def _check_aliases(shader: Shader, views: list[tuple[Buffer, int, int]]) -> None:
    """Holds the bindings of one allocation to wgpu's rule: all are read, or all are written and lie apart."""
    for (a, a_start, a_stop), (b, b_start, b_stop) in itertools.combinations(views, 2):
        reads = [a.access, b.access].count("read")
        overlap = max(a_start, b_start) < min(a_stop, b_stop)
        if reads == 1 or (reads == 0 and overlap):
            raise SimulationError(f"shader {shader.name} binds one written buffer as both {a.name} and {b.name}")


def _unpack(shader: Shader, block: bytes) -> dict[Uniform, Array]:
    """Reads the value of each uniform from a launch's parameter block."""
    offsets, size = parameter_layout(shader)
    skipped = address_bytes(shader)
    if len(block) < size - skipped:
        raise SimulationError(f"shader {shader.name} has {size - skipped} bytes of uniforms, not {len(block)}")
    return {
        uniform: np.frombuffer(block, storage_type(uniform.dtype), 1, offset - skipped)[None]
        for uniform, offset in zip(shader.uniforms, offsets, strict=True)
    }


def _unmet_needs(shader: Shader, target: Target, width: int) -> Iterator[str]:
    """Yields each way in which a shader asks for more than the target has."""
    limits, nodes = target.limits, list(walk(shader.body))
    for used, what, name, limit in (
        (shader.threads, "threads", "max_threads", min(limits.max_threads, MOST_THREADS)),
        (needed_shared_bytes(shader), "bytes of shared memory", "shared_bytes", limits.shared_bytes),
        (0 if shader.addressed else len(shader.buffers), "bindings", "max_bindings", limits.max_bindings),
    ):
        if used > limit:
            yield f"has {used} {what}, which exceeds {name}, {limit}"
    types = {node.type for node in nodes} | {b.element for b in (*shader.buffers, *shader.shared, *shader.private)}
    needs = {
        "addresses": shader.addressed,
        "i64": i64 in types or any(uniform.dtype == i64 for uniform in shader.uniforms),
        "half_rounding": any(node.op == "pack_half" for node in nodes),
        "narrow_stores": any(map(moves_part, nodes)),
        "float_atomics": any(buffer.access == "atomic" and buffer.element == f32 for buffer in shader.buffers),
        "subgroups": any(map(_uses_subgroups, nodes)),
    }
    yield from (f'needs the feature "{name}"' for name, used in needs.items() if used and name not in target.features)
    for node in nodes:
        if node.op == "shuffle" and node.attrs["mask"] >= width:
            yield f"shuffles with the mask {node.attrs['mask']} in subgroups of {width}"
        if isinstance(fragment := node.args[0].type if node.op == "extract" else node.type, Fragment):
            yield from _unmet_matrix_needs(node, fragment, shader, target)


def _uses_subgroups(node: Node) -> bool:
    return node.op == "shuffle" or (node.op == "builtin" and node.attrs["name"] in ("lane", "subgroup_width"))


def _unmet_matrix_needs(node: Node, fragment: Fragment, shader: Shader, target: Target) -> Iterator[str]:
    """Yields each way in which a matrix op does not fit the target's matrix units."""
    units = [(unit.a, unit.b, unit.c) for unit in target.matrix_units]
    width = fragment.rows * fragment.columns // fragment.length
    if not any(fragment in unit for unit in units):
        yield f"uses {fragment}, which no matrix unit has"
    if node.op == "matrix_multiply" and tuple(arg.type for arg in node.args) not in units:
        yield "multiplies fragments of different matrix units"
    if node.op in ("matrix", "extract") and not map_of(fragment, target):
        yield f"takes {fragment} by its elements, whose places the target does not give"
    is_opaque = any(unit.is_opaque and fragment == unit.c for unit in target.matrix_units)
    if is_opaque and (node.op == "extract" or (node.op == "matrix" and len(set(node.args)) > 1)):
        yield f"takes {fragment} by its elements, which are opaque"
    if shader.threads % width:
        yield f"has matrix ops, so its threads must fill subgroups of {width}"
