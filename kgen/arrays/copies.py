"""Copies between arrays, on their device. They are kernels like any other."""

from typing import Any

from kgen.arrays.array import Array
from kgen.arrays.kernels import Kernel
from kgen.ir.types import DType
from kgen.language import axes


@Kernel
def _copy(source: Any, *, dtype: DType) -> Any:
    every = axes(source.ndim)
    return source[*every].astype(dtype).order(*every)


@Kernel
def _assign(target: Any, source: Any) -> None:
    every = axes(source.ndim)
    target[*every] = source[*every]


def copy_of(source: Array, dtype: DType | None = None) -> Array:
    """A row-major copy of `source`, in another type if one is given."""
    copy: Array = _copy(source, dtype=dtype or source.dtype)
    return copy


def assign(target: Array, source: Array) -> None:
    """Copies `source` into `target`, which has its shape."""
    _assign(target, source)
