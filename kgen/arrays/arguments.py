"""Sorts out the arguments of a kernel call: their kinds, their device, and those that are written or overlap."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kgen.arrays import conversion
from kgen.arrays.array import Array
from kgen.arrays.conversion import Host
from kgen.errors import DeviceError, ShapeError
from kgen.ir.tensor import Tensor
from kgen.runtime.device import Device
from kgen.runtime.launch.calls import check_distinct, overlap, refuse_overlap
from kgen.runtime.launch.traces import Traced
from kgen.runtime.layout import Layout, layout_of

if TYPE_CHECKING:
    from kgen.compiler.frontend import ScalarArgument

_SCALARS = (int, float, np.generic, type(None))


def scalar_argument(name: str, kind: type) -> ScalarArgument:
    """Describes a number of this Python or NumPy type to the front end."""
    from kgen.compiler.frontend import ScalarArgument

    if kind is type(None):
        return ScalarArgument(name, "b", is_none=True)
    if issubclass(kind, np.generic):
        dtype = conversion.argument_type(np.dtype(kind), name)
        return ScalarArgument(name, "i" if dtype.kind == "u" else dtype.kind, dtype)
    return ScalarArgument(name, "b" if issubclass(kind, bool) else "i" if issubclass(kind, int) else "f")


def with_host_arrays(names: Sequence[str], args: Sequence[Any]) -> list[Any]:
    """Gives the arguments, with whatever is neither an Array nor a number turned into a NumPy array."""
    pairs = zip(names, args, strict=True)
    return [arg if isinstance(arg, (Array, *_SCALARS)) else _as_host(name, arg) for name, arg in pairs]


def _as_host(name: str, arg: object) -> Host:
    """Gives an argument as a NumPy array.

    A list of arrays is refused, since they would be taken for the rows of one.
    """
    if isinstance(arg, tuple | list) and any(getattr(item, "ndim", 0) for item in arg):
        message = f"{name} is a {type(arg).__name__} of arrays, and a kernel's argument is one array"
        raise ShapeError(message, remedy="Pass each on its own, as with *arrays, or join them with kgen.ops.stack.")
    return conversion.as_host(arg, name)


def argument_layouts(names: Sequence[str], given: Sequence[Any], device: Device) -> dict[str, Layout]:
    """Gives the layout on `device` of each tensor argument, by name."""
    pairs = zip(names, given, strict=True)
    return {name: _layout(name, arg, device) for name, arg in pairs if not isinstance(arg, _SCALARS)}


def _layout(name: str, arg: Array | Host, device: Device) -> Layout:
    if isinstance(arg, Array):
        return arg._layout
    return layout_of(device, conversion.argument_type(arg.dtype, name), arg.shape)


def common_device(names: Sequence[str], args: Sequence[Any]) -> Device | None:
    """Gives the device of the first Array, or None if there is no Array.

    The others must share its memory, as devices that differ only in their profile do.
    """
    arrays = [(name, arg.device) for name, arg in zip(names, args, strict=True) if isinstance(arg, Array)]
    for name, device in arrays[1:]:
        if device._context is not arrays[0][1]._context:
            message = f"{arrays[0][0]} is on {arrays[0][1].name}, but {name} is on {device.name}"
            raise DeviceError(message, remedy="Move one with kg.asarray(x, device=...).")
    return arrays[0][1] if arrays else None


def check_written(traced: Traced, originals: Sequence[Any], given: Sequence[Any]) -> None:
    """Refuses a written argument that cannot be written, or that overlaps itself or another written one."""
    function = traced.function
    for count, n in enumerate(traced.written):
        arg, name = given[n], traced.names[n]
        if isinstance(arg, Array):
            check_distinct(traced, n, arg.shape, arg._layout.strides)
        elif not conversion.shares_memory(originals[n]):
            message = f"{function.name} writes to {name}, which is a {type(originals[n]).__name__}"
            raise ShapeError(message, function.at, "Pass a NumPy array or a kg.Array.")
        else:
            check_distinct(traced, n, arg.shape, arg.strides)
            if not arg.flags.writeable:
                raise ShapeError(f"{function.name} writes to {name}, which is read-only", function.at, "Pass a copy.")
        for earlier in traced.written[:count]:
            if _share_elements(arg, given[earlier]):
                raise refuse_overlap(traced, earlier, n)


def _share_elements(a: Array | Host, b: Array | Host) -> bool:
    if isinstance(a, Array) and isinstance(b, Array):
        return a._stored() is b._stored() and overlap(a._layout.phantom(), b._layout.phantom())
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and overlap(a, b)


def separated(traced: Traced, given: Sequence[Any]) -> tuple[list[Any], list[int]]:
    """Copies each Array that shares its storage with a written one. It gives the arguments, and which to copy back.

    Views that do not overlap are copied too, since wgpu refuses to bind one buffer both for reading and for writing.
    """
    args, copied = list(given), []
    for written in traced.written:
        for other in traced.tensors:
            pair = args[written], args[other]
            if other != written and all(isinstance(x, Array) for x in pair) and pair[0]._stored() is pair[1]._stored():
                args[other] = args[other].copy()
                if other in traced.written:
                    copied.append(other)
    return args, copied


def host_elements(traced: Traced, position: int, host: Host) -> Host:
    """Converts a NumPy argument to the stored elements of its parameter's type."""
    tensor = traced.function.params[position]
    assert isinstance(tensor, Tensor)
    elements = conversion.to_elements(host, tensor.dtype, tensor.name)
    if tensor.name not in traced.trace.index_only:
        conversion.warn_if_narrowed(host, tensor.dtype, tensor.name)
    return elements
