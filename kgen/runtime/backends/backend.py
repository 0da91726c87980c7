"""The small interface that a GPU API implements. Arrays, caches and plans are written once, above it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kgen.ir.plan import Dispatch
from kgen.ir.target import Target
from kgen.ir.thread import Shader

Bytes = NDArray[np.uint8]
"""An array of bytes that is contiguous and has one dimension."""

ADDRESS_BYTES = 8
WORD_BYTES = 4
BUFFER_GRAIN = 16
"""The size of every buffer is a multiple of this, so that its last vector can be loaded whole."""

SUBMISSION_WEIGHT = 128
"""Backends gather launches into submissions of up to this weight. The smallest launch weighs 1."""
SUBMISSION_SECONDS = 0.005
"""The estimated time that weighs as much as a whole submission.

Windows and most phones reset a GPU that spends 2 s on one submission. This leaves room for a GPU that is hundreds of
times slower than the estimate took it for, and a submission still costs under 1% of its time.
"""
WEIGHT_PER_SECOND = SUBMISSION_WEIGHT / SUBMISSION_SECONDS


def address_bytes(shader: Shader) -> int:
    """Gives how much of a shader's parameter block is the addresses of its buffers, which come before its uniforms."""
    return ADDRESS_BYTES * len(shader.buffers) if shader.addressed else 0


@dataclass(frozen=True, slots=True)
class Adapter:
    """A device that an API lists, before it is opened."""

    api: str
    number: int
    name: str
    kind: str
    """One of discrete, integrated, virtual, cpu and unknown."""
    driver: str
    problem: str | None = None
    """Why kgen cannot use it, if it cannot."""
    vendor: str = ""
    """Its maker, as `vendors.vendor_of` names it."""
    device_id: int = 0
    """The maker's PCI number for the model."""
    native_api: str = "Vulkan"
    """The API that runs the shaders in the end, such as Metal under wgpu or under MoltenVK."""

    def __str__(self) -> str:
        return f"{self.api}:{self.number} {self.name}"


class Step(NamedTuple):
    """One launch of a replay. `slots` has the place of each binding's buffer in the list that a run is given.

    `kernel` is its name in a profile, and the other fields are as for `Backend.launch`.
    """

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
    seconds: float = 0.0
    regions: Mapping[int, range] | None = None
    """For the bindings that keep to a part of their buffer, by position, the bytes of that part."""

    def arguments(self, buffers: Sequence[Any], words: bytes = b"") -> tuple[Any, ...]:
        """Gives the arguments of `Backend.launch`, from a buffer for every slot and the words that patches take."""
        uniforms = self.uniforms
        for offset, word in self.patches:
            patch = words[WORD_BYTES * word : WORD_BYTES * (word + 1)].ljust(WORD_BYTES, b"\0")
            uniforms = uniforms[:offset] + patch + uniforms[offset + WORD_BYTES :]
        bound = [buffers[slot] for slot in self.slots]
        return self.pipeline, bound, self.starts, uniforms, self.x, self.y, self.seconds


class Replay:
    """Launches to run again and again. Each run gives the first `given` buffers, and the `fixed` ones follow.

    This one launches its steps one by one. A backend may have a quicker kind.
    """

    def __init__(self, launch: Callable[..., None], steps: Sequence[Step], given: int, fixed: Sequence[Any]) -> None:
        self._launch, self.steps, self.given, self.fixed = launch, steps, given, fixed
        every = [*[None] * given, *fixed]
        self._ready = [step.arguments(every) for step in steps]
        self._changing = [(n, s) for n, s in enumerate(steps) if s.patches or any(slot < given for slot in s.slots)]
        """The steps whose arguments differ from run to run, with their numbers."""

    def run(self, buffers: Sequence[Any], words: bytes) -> None:
        """Queues every step, on the given buffers, and with `words` patched into the uniforms."""
        launch = self._launch
        for arguments in self.launches(buffers, words):
            launch(*arguments)

    def launches(self, buffers: Sequence[Any], words: bytes) -> list[tuple[Any, ...]]:
        """Gives the arguments of `Backend.launch` for each step."""
        every = [*buffers, *self.fixed]
        for n, step in self._changing:
            self._ready[n] = step.arguments(every, words)
        return self._ready


class Backend(ABC):
    """One open device. Work runs in the order of the calls, and only `read` and `synchronize` must wait for it.

    The caller holds a lock around every call. Failures are DeviceErrors; after a lost device, every call raises one.
    A signal handler may raise during any call, and the backend is then still usable and has lost no earlier work.
    """

    adapter: Adapter
    target: Target
    has_timestamps = False
    """Whether the device's own clock times launches. If not, they are timed on the host, between two waits."""
    builds_in_parallel = False
    """Whether several threads may call `build` at once, while one of them holds the lock for all."""
    _host_times: list[float] | None = None

    @abstractmethod
    def allocate(self, size: int) -> Any:
        """Makes a buffer with any content. `size` is in bytes, and is a positive multiple of BUFFER_GRAIN."""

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
        """Compiles a shader into a pipeline, or raises ShaderRefused.

        The pipeline is destroyed once it is unreferenced and the work that uses it is done.
        """

    @abstractmethod
    def launch(
        self,
        pipeline: Any,
        buffers: Sequence[Any],
        starts: Sequence[int] | None,
        uniforms: bytes,
        x: int,
        y: int,
        seconds: float = 0.0,
    ) -> None:
        """Queues `x` by `y` workgroups.

        `starts` holds the first byte of each binding, or is None if all are 0. `uniforms` is the shader's parameter
        block, less the addresses at its start. `seconds` is the compiler's estimate, which bounds submissions.
        """

    def launch_timed(self, *arguments: Any) -> None:
        """Queues a launch that no other work overlaps, and whose start and end `take_times` will tell.

        The caller holds interrupts back. If this raises, `take_times` has nothing for the launch.
        """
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
        """Gives how many registers a thread of this shader takes, if the driver tells."""
        return None

    def spills(self, pipeline: Any) -> int:
        """Gives how many registers the driver's compiler moved to memory, or 0 if it does not tell."""
        return 0

    def prepare_to_change(self, pipeline: Any, shader: Shader) -> None:  # noqa: B027
        """Builds ahead of time whatever a replay needs, to launch a pipeline with other buffers or scalars each run."""

    def record(self, steps: Sequence[Step], given: int, fixed: Sequence[Any]) -> Replay:
        """Makes a replay of some steps. The caller keeps the fixed buffers for as long as it runs the replay."""
        return Replay(self.launch, steps, given, fixed)

    @abstractmethod
    def flush(self) -> None:
        """Submits what is queued, and does not wait."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all queued work."""

    @abstractmethod
    def close(self) -> None:
        """Releases the device. Nothing can be done with it afterwards."""
