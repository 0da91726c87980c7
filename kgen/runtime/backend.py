"""The small interface that a GPU API implements. Arrays, caches and plans are written once, above it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgen.ir.target import Target
from kgen.ir.thread import Shader

Bytes = NDArray[np.uint8]
"""Contiguous, with one dimension."""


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


class Backend(ABC):
    """One open device. Work runs in the order of the calls, and only `read` and `synchronize` wait for it.

    The caller holds a lock around every call. Failures are DeviceErrors; after a lost device, every call raises one.
    """

    adapter: Adapter
    target: Target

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

    @abstractmethod
    def flush(self) -> None:
        """Submits what is queued, and does not wait."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
