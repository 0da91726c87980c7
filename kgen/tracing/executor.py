"""Runs a graph on a device, again and again."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Mapping, Sequence

from kgen.arrays.storage import Storage
from kgen.compiler.graph.assign_buffers import assign_buffers
from kgen.compiler.graph.facts import fingerprint
from kgen.ir.graph import Buffer, Call, Graph, View
from kgen.runtime.backends.backend import BUFFER_GRAIN
from kgen.runtime.backends.pool import Allocation
from kgen.runtime.device import Device
from kgen.tracing.plans import PlannedCall, Planner
from kgen.tracing.stages import (
    CallGuard,
    DirectCall,
    DirectGuard,
    Memory,
    RecordedCalls,
    Values,
    allocate,
    is_recordable,
)

Homes = dict[Buffer, tuple[Allocation, int]]
"""The memory and the first byte of each buffer that stays in one place from run to run."""


class Workspace:
    """What the recordings of one captured function share on one device: plans, scratch and constants."""

    def __init__(self, device: Device) -> None:
        self.device, self.planner = device, Planner(device)
        self.constants: weakref.WeakValueDictionary[Hashable, Allocation] = weakref.WeakValueDictionary()
        """The memory of what is computed from weights alone, by how it is computed."""
        self._blocks: list[tuple[int, Allocation]] = []
        self._users: list[weakref.ref[_StageSequence]] = []

    def scratch(self, user: _StageSequence, sizes: Sequence[int]) -> list[Allocation]:
        """Gives blocks of at least these sizes, which fall. Where one must grow, its earlier users record anew."""
        context = self.device._context
        assert context is not None
        most = context.backend.target.limits.max_buffer_bytes
        self._users = [each for each in self._users if each() not in (None, user)]
        for number, size in enumerate(sizes):
            if number < len(self._blocks) and self._blocks[number][0] >= size:
                continue
            if number < len(self._blocks):
                for earlier in filter(None, [each() for each in self._users]):
                    earlier.forget()
            shelf = context.pool.shelf(min(size, most // BUFFER_GRAIN * BUFFER_GRAIN) if most else size)
            self._blocks[number : number + 1] = [(max(shelf.size, size), context.pool.take(shelf))]
        self._users.append(weakref.ref(user))
        return [allocation for _, allocation in self._blocks[: len(sizes)]]


class _StageSequence:
    """Some calls as stages that run in order. Consecutive calls that the backend can record make one stage."""

    def __init__(self, calls: list[Call], planned: Mapping[Call, PlannedCall], workspace: Workspace, values: Values):
        self._workspace, context = workspace, workspace.device._context
        self._stages: list[DirectCall | RecordedCalls] = []
        self.guards: dict[Hashable, CallGuard | DirectGuard] = {}
        prepared: dict[Hashable, object] = {}
        for call in calls:
            if context is None or call not in planned or not is_recordable(planned[call]):
                self._stages.append(alone := DirectCall(call, workspace.planner, prepared))
                if asserts := DirectGuard(call):
                    self.guards[alone.kind] = asserts
                continue
            stage = self._stages[-1] if self._stages else None
            if not isinstance(stage, RecordedCalls):
                self._stages.append(stage := RecordedCalls(context))
            stage.add(planned[call], values)
            if guard := CallGuard(planned[call], values):
                self.guards[guard.key] = guard
        self._recorded = [stage for stage in self._stages if isinstance(stage, RecordedCalls)]
        last = {buffer: stage for stage in self._stages for buffer in stage.buffers if buffer.role == "scratch"}
        self._ending: dict[object, list[Buffer]] = {stage: [] for stage in self._stages}
        """For each stage, the buffers whose memory goes back to the pool after it."""
        direct = {buffer for stage in self._stages if isinstance(stage, DirectCall) for buffer in stage.buffers}
        uses = [use for stage in self._recorded for use in stage.uses()]
        # Only a buffer of a fixed size, which no direct call uses, can have a place in the shared blocks.
        scratch = {
            b for use in uses for b in use.bound if b.role == "scratch" and b not in direct and not b.bytes.terms
        }
        sizes = {buffer: buffer.bytes.constant for buffer in scratch}
        self._blocks = assign_buffers(uses, sizes)
        for buffer, stage in last.items():
            if buffer not in scratch:
                self._ending[stage].append(buffer)
        self._scratch: list[Allocation] | None = None

    def forget(self) -> None:
        """Drops the backend's recordings, since the scratch that they bind is about to move."""
        self._scratch = None
        for stage in self._recorded:
            stage.forget()

    def run(self, fixed: Memory, memory: Memory, values: Values) -> None:
        """Runs the stages. `fixed` has the weights, the state and the constants.

        `memory` has the arguments, and gains what the calls make.
        """
        if self._scratch is None and self._recorded:
            scratch = self._workspace.scratch(self, [block.size for block in self._blocks])
            homes: Homes = {buffer: (allocation, 0) for buffer, allocation in fixed.items()}
            for block, allocation in zip(self._blocks, scratch, strict=True):
                homes.update((buffer, (allocation, start)) for buffer, start in block.starts.items())
            for stage in self._recorded:
                stage.record(homes)
            self._scratch = scratch
        if len(self._recorded) < len(self._stages):
            memory.update(fixed)
        for each in self._stages:
            each.run(memory, values)
            for buffer in self._ending[each]:
                memory.pop(buffer, None)


class Executor:
    """A compiled graph, with the memory that stays the same from run to run."""

    def __init__(
        self, graph: Graph, storages: Mapping[Buffer, Storage], workspace: Workspace, values: Values, bakes_sizes: bool
    ) -> None:
        """`storages` has the weights and the state. Unless `bakes_sizes`, sizes that keep changing become uniforms."""
        self._device, context, planner = workspace.device, workspace.device._context, workspace.planner
        self._lock = context.lock if context else contextlib.nullcontext()
        calls = [call for call in (*graph.setup, *graph.calls) if context and call.runner is None]
        planned: dict[Call, PlannedCall] = {}
        planning = (planned.setdefault(call, planner.plan(call, values, not bakes_sizes)) for call in calls)
        planner.build(planning, are_replayed=True)
        self._fixed: Memory = {buffer: storage.allocation for buffer, storage in storages.items()}
        read = dict.fromkeys(buffer for call in graph.setup for buffer in call.reads if buffer in storages)
        self._weights = [storages[buffer] for buffer in read]
        self._versions: list[int] | None = None if graph.setup else []
        """The versions that the weights had when the constants were last computed, or None before that."""
        self._constants = [buffer for call in graph.setup for buffer in call.results if buffer.role == "constant"]
        with self._lock:
            if context:
                self._share_constants(graph.setup, storages, workspace)
            self._setup = _StageSequence(graph.setup, planned, workspace, values)
            self._main = _StageSequence(graph.calls, planned, workspace, values)
        self._guards = list(self._main.guards.values())

    def _share_constants(self, setup: list[Call], storages: Mapping[Buffer, Storage], workspace: Workspace) -> None:
        """Gives each constant its memory, which is that of another recording's if that computes it in the same way."""
        recipes: dict[Buffer, Hashable] = dict(storages)
        for call in setup:
            args = tuple(
                (recipes[arg.buffer], arg.strides, arg.offset) if isinstance(arg, View) else repr(arg)
                for arg in call.args
            )
            recipe = _Recipe((fingerprint(call), args))
            for number, buffer in enumerate(call.results):
                recipes[buffer] = recipe, number
                if buffer.role == "constant":
                    known = workspace.constants.get((recipe, number))
                    is_taken = known is None or known in self._fixed.values()
                    self._fixed[buffer] = allocate(self._device, buffer, {}) if is_taken or known is None else known
                    workspace.constants[recipe, number] = self._fixed[buffer]

    def admits(self, values: Values) -> bool:
        """Whether the recorded launches are right for these scalars."""
        return all(guard.admits(values) for guard in self._guards)

    def run(self, arguments: Memory, results: Sequence[Buffer], values: Values) -> list[Allocation]:
        """Queues one run, and gives the memory of `results`. It does not wait."""
        with self._lock:
            if self._weights or self._versions is None:
                versions = [storage.version for storage in self._weights]
                if versions != self._versions:
                    made: Memory = {}
                    self._setup.run(self._fixed, made, values)
                    self._fixed.update((buffer, made[buffer]) for buffer in self._constants if buffer in made)
                    self._versions = versions
            self._main.run(self._fixed, arguments, values)
            return [arguments.get(buffer) or allocate(self._device, buffer, values) for buffer in results]


class _Recipe:
    """A nested key whose hash is worked out once."""

    def __init__(self, key: Hashable) -> None:
        self._key, self._hash = key, hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Recipe) and self._key == other._key)
