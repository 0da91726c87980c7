"""Arrays on an application's own wgpu buffers."""

from __future__ import annotations

import math
import operator
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from kgen.arrays import conversion
from kgen.arrays.array import Array
from kgen.arrays.storage import Storage
from kgen.errors import CallArgumentError, DeviceArgumentError, DeviceError, ShapeError
from kgen.ir.types import round_up
from kgen.runtime import discovery
from kgen.runtime.backends.backend import BUFFER_GRAIN
from kgen.runtime.layout import check_fits, layout_of

_storages: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()
"""The storages of wrapped buffers, by the identity of the allocation.

One buffer has one storage, so that overlapping arguments are seen.
"""


def from_wgpu(buffer: Any, dtype: Any, shape: int | Sequence[int], offset: int = 0) -> Array:
    """Wraps an application's `wgpu.GPUBuffer` as a row-major `kg.Array`, with no copy.

    The array starts `offset` bytes into the buffer. The buffer needs the usage `STORAGE`, and `COPY_SRC` if it is to be
    read back.
    """
    wgpu = sys.modules.get("wgpu")
    if wgpu is None or not isinstance(buffer, wgpu.GPUBuffer):
        raise DeviceArgumentError(f"kg.from_wgpu takes a wgpu.GPUBuffer, not a {type(buffer).__name__}")
    if not buffer.usage & wgpu.BufferUsage.STORAGE:
        raise DeviceError("the buffer lacks the usage STORAGE", remedy="Create it with wgpu.BufferUsage.STORAGE.")
    element = conversion.as_dtype(dtype)
    try:
        extents = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        first, misaligned = divmod(operator.index(offset), element.itemsize)
    except TypeError:
        raise CallArgumentError(f"the shape {shape} and the offset {offset} must be integers") from None
    if min(first, *extents, 0) < 0 or misaligned:
        raise CallArgumentError(
            f"the shape {shape} or the offset {offset} is negative, or the offset splits an element"
        )
    needed = round_up(max(offset + math.prod(extents) * element.itemsize, 1), BUFFER_GRAIN)
    if buffer.size < needed:
        message = f"{element}{list(extents)} from byte {offset} needs a buffer of {needed} bytes, not {buffer.size}"
        raise ShapeError(message, remedy="Kernels access up to 16 bytes at once: round the buffer's size up to that.")
    device = discovery.device(buffer._device)
    check_fits(device, element, (first + math.prod(extents),), "the buffer")
    context: Any = device._context
    with context.lock:
        allocation = context.backend.wrap(buffer)
        storage = _storages.setdefault(id(allocation), Storage(allocation))
    storage.is_foreign = True
    return Array(storage, layout_of(device, element, extents, None, first))
