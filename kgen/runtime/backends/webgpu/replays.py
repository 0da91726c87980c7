"""Replays for wgpu. WebGPU cannot run a command buffer twice, so they record anew, with all else worked out before."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kgen.runtime.backends.backend import SUBMISSION_WEIGHT, Replay, Step
from kgen.runtime.backends.webgpu.bindings import BindGroups, GroupKey
from kgen.runtime.backends.webgpu.commands import UNIFORM_BYTES, Queue, weight_of
from kgen.runtime.backends.webgpu.native import NULL, dispatch, ffi, set_bind_group, set_pipeline

FIRST_BATCH_WEIGHT = 32
"""The first batch is short and the next ones double, so that the device works while the rest are recorded."""


@dataclass(slots=True)
class _Command:
    """One launch, as the arguments of the three calls that record it."""

    key: GroupKey
    pipeline: Any
    """None if the launch before has set it."""
    offset_count: int
    offset: Any
    """A pointer to the offset of its uniforms, if it has any."""
    x: int
    y: int


@dataclass(slots=True)
class _Batch:
    """The launches of one submission, and their uniforms."""

    commands: list[_Command] = field(default_factory=list)
    uniforms: bytearray = field(default_factory=bytearray)


class BatchedReplay(Replay):
    """A replay that is cut into submissions beforehand."""

    def __init__(
        self,
        launch: Callable[..., None],
        steps: Sequence[Step],
        given: int,
        fixed: Sequence[Any],
        queue: Queue,
        groups: BindGroups,
    ) -> None:
        super().__init__(launch, steps, given, fixed)
        self._queue, self._groups = queue, groups
        self._batches: list[_Batch] = []
        self._places: list[tuple[_Command, _Batch, int]] = []
        """For each step, its command, its batch, and where its uniforms lie in the batch's."""
        budget, bound = 0.0, None
        for pipeline, buffers, starts, uniforms, x, y, seconds in self._ready:
            layout = pipeline.layout
            if budget <= 0 or len(self._batches[-1].uniforms) + layout.uniform_stride > UNIFORM_BYTES:
                budget, bound = min(FIRST_BATCH_WEIGHT << len(self._batches), SUBMISSION_WEIGHT), None
                self._batches.append(_Batch())
            batch = self._batches[-1]
            at = len(batch.uniforms)
            offset_count, offset = (1, ffi.new("uint32_t[1]", [at])) if layout.uniform_bytes else (0, NULL)
            key = (layout, tuple(starts) if starts else None, *buffers)
            command = _Command(key, None if pipeline is bound else pipeline.handle, offset_count, offset, x, y)
            batch.commands.append(command)
            batch.uniforms += uniforms.ljust(layout.uniform_stride, b"\0")
            self._places.append((command, batch, at))
            budget, bound = budget - weight_of(x * y, seconds), pipeline

    def run(self, buffers: Sequence[Any], words: bytes) -> None:
        launches = self.launches(buffers, words)
        for n, _ in self._changing:
            _, bound, _, uniforms, *_ = launches[n]
            command, batch, at = self._places[n]
            command.key = (*command.key[:2], *bound)
            batch.uniforms[at : at + len(uniforms)] = uniforms
        queue, groups = self._queue, self._groups
        for batch in self._batches:
            queue.begin()
            queue.uniforms[: len(batch.uniforms)] = batch.uniforms
            queue.uniform_bytes = len(batch.uniforms)
            compute_pass = queue.compute_pass
            for command in batch.commands:
                if command.pipeline is not None:
                    set_pipeline(compute_pass, command.pipeline)
                set_bind_group(compute_pass, 0, groups[command.key], command.offset_count, command.offset)
                dispatch(compute_pass, command.x, command.y, 1)
        queue.submit()
