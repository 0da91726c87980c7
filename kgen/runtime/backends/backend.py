"""The small interface that a GPU API implements. Arrays, caches and plans are written once, above it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kgen.ir.plan import Dispatch
from kgen.ir.target import Target
from kgen.ir.thread import Shader

Bytes = NDArray[np.uint8]
"""Contiguous, with one dimension."""


ADDRESS_BYTES = 8


def address_bytes(shader: Shader) -> int:
    """Gives how much of a shader's parameter block is the addresses of its buffers, which come before its uniforms."""
    return ADDRESS_BYTES * len(shader.buffers) if shader.addressed else 0


@dataclass(frozen=True, slots=True)
class Adapter:
    """A device that an API lists. `problem` says why kgen cannot use it."""

    api: str
    number: int
    name: str
    kind: str
    """discrete, integrated, virtual, cpu or unknown."""
    driver: str
    problem: str | None = None

    def __str__(self) -> str:
        return f"{self.api}:{self.number} {self.name}"


class Step(NamedTuple):
    """One launch of a replay. `slots` number its buffers."""

    kernel: str
    dispatch: Dispatch
    pipeline: Any
    slots: Sequence[int]
    starts: Sequence[int] | None
    uniforms: bytes
    x: int
    y: int
    patches: Sequence[tuple[int, int]] = ()
    """Offsets in `uniforms`, each with the number of the 32-bit word that a run puts there."""


class Replay:
    """Launches to run again and again. Each run gives the first `given` buffers, and the `fixed` ones follow."""

    def __init__(self, launch: Callable[..., None], steps: Sequence[Step], given: int, fixed: Sequence[Any]) -> None:
        self._launch, self.steps, self.given, self.fixed = launch, steps, given, fixed
        every = [*[None] * given, *fixed]
        self._ready = [self._arguments(step, every, b"") for step in steps]
        self._changing = [(n, s) for n, s in enumerate(steps) if s.patches or any(slot < given for slot in s.slots)]

    def run(self, buffers: Sequence[Any], words: bytes) -> None:
        launch = self._launch
        for arguments in self.launches(buffers, words):
            launch(*arguments)

    def launches(self, buffers: Sequence[Any], words: bytes) -> list[tuple[Any, ...]]:
        """The arguments of `Backend.launch` for each step."""
        every = [*buffers, *self.fixed]
        for n, step in self._changing:
            self._ready[n] = self._arguments(step, every, words)
        return self._ready

    @staticmethod
    def _arguments(step: Step, buffers: Sequence[Any], words: bytes) -> tuple[Any, ...]:
        uniforms = step.uniforms
        for offset, word in step.patches:
            uniforms = uniforms[:offset] + words[4 * word : 4 * word + 4] + uniforms[offset + 4 :]
        return step.pipeline, [buffers[slot] for slot in step.slots], step.starts, uniforms, step.x, step.y


class Backend(ABC):
    """One open device. Work runs in the order of the calls, and only `read` and `synchronize` wait for it.

    The caller holds a lock around every call. Failures are DeviceErrors; after a lost device, every call raises one.
    """

    adapter: Adapter
    target: Target
    has_timestamps = False
    """If not, launches are timed on the host, between two waits."""
    _host_times: list[float] | None = None

    @abstractmethod
    def allocate(self, size: int) -> Any:
        """A buffer of `size` bytes, a positive multiple of 16, with any content."""

    @abstractmethod
    def free(self, buffer: Any) -> None:
        """Gives a buffer up. Work that is already queued may still use it."""

    @abstractmethod
    def write(self, buffer: Any, data: Bytes) -> None:
        """Copies `data` to the start of a buffer; up to three bytes after it may change. `data` is free at once."""

    @abstractmethod
    def read(self, buffer: Any, offset: int, out: Bytes) -> None:
        """Fills `out` from `offset` on. Neither need be aligned."""

    @abstractmethod
    def build(self, shader: Shader) -> Any:
        """A pipeline. It is destroyed once it is unreferenced and the work that uses it is done."""

    @abstractmethod
    def launch(
        self, pipeline: Any, buffers: Sequence[Any], starts: Sequence[int] | None, uniforms: bytes, x: int, y: int
    ) -> None:
        """Queues `x` by `y` workgroups.

        `starts` holds the first byte of each binding, or is None if all are 0. `uniforms` is the shader's parameter
        block, less the addresses at its start.
        """

    def launch_timed(self, *arguments: Any) -> None:
        """As `launch`, but no other work overlaps it, and `take_times` tells when it started and ended."""
        self.synchronize()
        start = time.perf_counter()
        self.launch(*arguments)
        self.synchronize()
        self._host_times = self._host_times or []
        self._host_times += start, time.perf_counter()

    def take_times(self) -> list[float]:
        """Waits, and gives two times in seconds for each timed launch since the last call."""
        times, self._host_times = self._host_times or [], None
        return times

    def registers(self, shader: Shader) -> int | None:
        """How many a thread takes, if the driver tells."""
        return None

    def record(self, steps: Sequence[Step], given: int, fixed: Sequence[Any]) -> Replay:
        """The caller keeps the fixed buffers for as long as it runs the replay."""
        return Replay(self.launch, steps, given, fixed)

    @abstractmethod
    def flush(self) -> None:
        """Submits what is queued, and does not wait."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
