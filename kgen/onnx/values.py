"""The values that flow through a model, and their types.

A tensor is a `kg.Array` on the device, or a NumPy array on the host. Those on the host are constants, shapes, and
what is computed from them. While a model is exported, a shape may hold symbolic extents; it is then an array of
Python objects, and counts as int64. A sequence is a Python list of tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from kgen import ops
from kgen.arrays.array import Array, asarray
from kgen.arrays.conversion import Host
from kgen.errors import ShapeError
from kgen.interrupts import ignoring_float_errors
from kgen.ir.index import INT_MAX, INT_MIN
from kgen.ir.pointwise import storage_type
from kgen.ir.types import DType, bf16, boolean, f16, f32, i8, i16, i32, u8, u16, u32
from kgen.runtime.symbolic import Symbolic, is_concrete

Tensor = Any
"""A `kg.Array` or a NumPy array."""

DTYPES = {
    "float32": f32, "float16": f16, "bfloat16": bf16, "bool": boolean,
    "int32": i32, "int16": i16, "int8": i8, "uint32": u32, "uint16": u16, "uint8": u8,
    "float64": f32, "int64": i32, "uint64": u32, "object": i32,
}  # fmt: skip
"""The type on the device, by NumPy's name for that on the host. As in any call, 64 bits become 32."""

WIDE_TYPES = (7, 11, 13)
"""ONNX's numbers for int64, float64 and uint64."""

_INT64 = np.iinfo(np.int64)
_MOST_FILLED = 8
"""A host tensor up to this size reaches the device as scalar arguments, which a recording can follow."""


@functools.cache
def numpy_type(code: int) -> np.dtype[Any]:
    """The NumPy type for one of ONNX's type numbers."""
    from onnx.helper import tensor_dtype_to_np_dtype

    return np.dtype(tensor_dtype_to_np_dtype(code))


def type_problem(code: int) -> str | None:
    """Describes one of ONNX's type numbers if kgen lacks that type, and otherwise gives None."""
    from onnx import TensorProto

    if code not in TensorProto.DataType.values():
        return f"the unknown type {code}"
    if code in (TensorProto.UNDEFINED, TensorProto.STRING) or numpy_type(code).name not in DTYPES:
        return f"the type {TensorProto.DataType.Name(code).lower()}"
    return None


def device_type(code: int) -> DType:
    """The type on the device for one of ONNX's type numbers."""
    return DTYPES[numpy_type(code).name]


def dtype_of(tensor: Tensor) -> DType:
    """The type that a tensor has on the device, or would have."""
    return tensor.dtype if isinstance(tensor, Array) else DTYPES[tensor.dtype.name]


def is_host(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def library(*tensors: Tensor) -> Any:
    """Gives NumPy for tensors that are all on the host, and else `kgen.ops`, whose functions have the same names."""
    return np if all(map(is_host, tensors)) else ops


def host_integers(numbers: Sequence[Any]) -> Host:
    """A vector of integers, any of which may be symbolic."""
    if is_concrete(numbers):
        return np.array(numbers, np.int64)
    vector = np.empty(len(numbers), object)
    for place, number in enumerate(numbers):
        vector[place] = number
    return vector


def as_tensor(result: Any) -> Any:
    """Gives an operator's result as a tensor. NumPy gives a bare number for one with no dimensions."""
    if isinstance(result, Symbolic) or type(result) is int:
        return host_integers([result]).reshape(())
    if isinstance(result, np.generic | bool):
        return np.asarray(result)
    if is_host(result) and result.dtype == object:
        return host_integers(list(result.flat)).reshape(result.shape)
    return result


def as_setting(tensor: Tensor) -> Any:
    """A tensor as Python numbers in nested lists. One that depends on the data must be read from the device."""
    host = tensor.detach().numpy() if isinstance(tensor, Array) else tensor
    return (host.astype(np.float64) if dtype_of(host).kind == "f" else host).tolist()


def as_number(tensor: Tensor) -> Any:
    """A host tensor of one element as a Python number that its device type holds. An Array stays as it is."""
    return tensor if tensor is None or isinstance(tensor, Array) else as_setting(_narrowed(tensor).reshape(()))


def only(setting: Any) -> Any:
    """Gives the one number in a setting, which exporters write both as a scalar and as a vector of one."""
    while isinstance(setting, list):
        (setting,) = setting
    return setting


def upload(host: Host, dtype: DType | None = None) -> Array:
    """A copy of a host tensor on the default device."""
    return asarray(_narrowed(host), dtype or dtype_of(host))


def on_device(tensor: Any) -> Any:
    """A tensor, or each one of a sequence, on the default device."""
    if isinstance(tensor, list):
        return [on_device(item) for item in tensor]
    if not is_host(tensor):
        return tensor
    dtype = dtype_of(tensor)
    if tensor.size == 0:
        return ops.empty(tensor.shape, dtype)
    if tensor.size == 1:
        return ops.full(tensor.shape, as_number(tensor), dtype)
    if tensor.size > _MOST_FILLED and tensor.dtype != object:
        return upload(tensor)
    elements = [ops.full((1,), number, dtype) for number in as_setting(_narrowed(tensor).reshape(-1))]
    return ops.concatenate(elements).reshape(tensor.shape)


def cast(tensor: Array, dtype: DType) -> Array:
    """An Array in a type, with no copy if it has that already."""
    return tensor if tensor.dtype == dtype else ops.astype(tensor, dtype)


@ignoring_float_errors
def _narrowed(host: Host) -> Host:
    """A host tensor in 32 bits. The ends of int64, which exporters write for "no limit", become those of i32."""
    if host.dtype.itemsize < 8 or host.dtype == object:
        return host
    if host.dtype.kind == "f":
        return host.astype(np.float32)
    if host.dtype == np.int64:
        host = np.where(host == _INT64.max, INT_MAX, np.where(host <= _INT64.min + 1, INT_MIN, host))
    narrow = host.astype(storage_type(dtype_of(host)))
    if not np.array_equal(narrow, host):
        raise ShapeError(f"the integer {host[narrow != host][0]} does not fit the 32 bits that kgen computes with")
    return narrow
