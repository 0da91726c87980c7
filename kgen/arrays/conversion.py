"""Turns what users pass into elements of kgen's types, and back."""

from __future__ import annotations

import array as plain_arrays
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgen.arrays.autograd.history import is_recorded
from kgen.errors import CallArgumentError, CallGradientError, PrecisionWarning, ShapeError
from kgen.interrupts import ignoring_float_errors, is_from_signal_handler
from kgen.ir.pointwise import from_storage, storage_type, to_storage
from kgen.ir.types import DTYPES, DType, bf16, f32, i32, integer_range, u32
from kgen.source import warn

Host = NDArray[Any]
"""An array on the host."""

_BY_CODE: dict[tuple[str, int], DType] = {(t.kind, t.itemsize): t for t in DTYPES.values() if t != bf16}
_NARROWED = {("f", 8): f32, ("i", 8): i32, ("u", 8): u32}
_MOST_DIMENSIONS = 16
"""No tensor has more, so lists are searched no deeper. That also ends the search in one that holds itself."""
_TYPES = f"The types are {', '.join(DTYPES)}."


def exact_type(dtype: np.dtype[Any]) -> DType | None:
    """Gives kgen's type for one of NumPy's, or None if it has no such type."""
    found = _BY_CODE.get((dtype.kind, dtype.itemsize))
    return bf16 if found is None and dtype.name == "bfloat16" else found


def argument_type(dtype: np.dtype[Any], what: str) -> DType:
    """Gives the type that NumPy data has in a kernel, where 64 bits become 32."""
    found = _NARROWED.get((dtype.kind, dtype.itemsize)) or exact_type(dtype)
    if found is None:
        raise ShapeError(f"{what} has the type {dtype}, which kgen lacks", remedy=_TYPES)
    return found


def as_dtype(value: Any) -> DType:
    """Gives the type that a `dtype=` argument names: one of kgen's, its name, or NumPy's for it.

    float and int are f32 and i32.
    """
    if isinstance(value, DType):
        return value
    if value is float or value is int:
        return f32 if value is float else i32
    if isinstance(value, str) and value in DTYPES:
        return DTYPES[value]
    try:
        found = exact_type(np.dtype(value))
    except (TypeError, ValueError):
        found = None
    if found is None:
        raise CallArgumentError(f"kgen has no type {getattr(value, '__name__', value)}", remedy=_TYPES)
    return found


def as_host(value: Any, what: str) -> Host:
    """Gives anything that holds numbers as a NumPy array, with no copy if possible. `what` names it in errors."""
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray and hasattr(value, "mask"):
            raise ShapeError(f"{what} is a masked array, and its mask would be lost", remedy="Pass .filled(...).")
        return np.asarray(value)
    if _may_hold_arrays(type(value)) and _holds_tracked(value):
        message = f"{what} is a {type(value).__name__} of arrays, and their gradients would be lost"
        raise CallGradientError(message, remedy="Join them with kgen.ops.stack, or detach them.")
    try:
        array = _foreign(value)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        if is_from_signal_handler(error):
            raise
        raise ShapeError(f"{what} cannot be read as an array: {error}") from None
    if array.dtype.kind in "OSU":
        raise ShapeError(f"{what} is a {type(value).__name__}, which is no number and no array of numbers")
    return array


def is_array_type(kind: type) -> bool:
    """Whether a type is `Array`. It is for the modules that `array.py` imports, which cannot import that."""
    return hasattr(kind, "_stored")


def _may_hold_arrays(kind: type) -> bool:
    return issubclass(kind, Sequence) and not issubclass(
        kind, str | bytes | bytearray | memoryview | range | plain_arrays.array
    )


def _holds_tracked(items: Sequence[Any], depth: int = _MOST_DIMENSIONS) -> bool:
    """Whether nested sequences hold an Array whose use would be recorded."""
    kinds = set(map(type, items))  # A long list of numbers is passed over at once.
    if any(map(is_array_type, kinds)) and is_recorded([x for x in items if is_array_type(type(x))]):
        return True
    nested = set(filter(_may_hold_arrays, kinds))
    return bool(depth and nested) and any(_holds_tracked(item, depth - 1) for item in items if type(item) in nested)


def _foreign(value: Any) -> Host:
    """Gives another library's array, a buffer or a sequence as a NumPy array."""
    if hasattr(value, "__dlpack__") and not is_array_type(type(value)):
        try:
            return _through_dlpack(value)
        except (TypeError, ValueError, BufferError, RuntimeError):
            # JAX can copy from its GPU, and PyTorch says better why it cannot.
            if not hasattr(value, "__array__"):
                raise
    return np.asarray(memoryview(value) if isinstance(value, bytes) else value)


def _through_dlpack(value: Any) -> Host:
    """A NumPy view of another library's tensor."""
    from kgen.arrays.interop.dlpack import view_of

    # PyTorch negates some views lazily, and DLPack would drop the sign.
    if getattr(value, "is_neg", bool)():
        raise BufferError("it is a negated view")
    return view_of(value)


def shares_memory(value: Any) -> bool:
    """Whether a write to `as_host(value)` reaches `value`. What `__array__` gives may be a copy."""
    if isinstance(value, np.ndarray):
        return True
    try:
        (_through_dlpack if hasattr(value, "__dlpack__") else memoryview)(value)
    except (TypeError, ValueError, BufferError, RuntimeError):
        return False
    return True


@ignoring_float_errors
def to_elements(array: Host, dtype: DType, what: str) -> Host:
    """Converts `array` to the stored elements of `dtype`, with no copy if possible.

    It refuses integers that do not fit.
    """
    stored = storage_type(dtype)
    if exact_type(array.dtype) == bf16:
        bits = array.view(np.uint16)
        if dtype == bf16:
            return bits
        array = from_storage(bits, bf16)
    if array.dtype == stored and dtype != bf16:
        return array
    argument_type(array.dtype, what)
    if dtype.kind in "iu" and array.dtype.kind in "iu" and array.size and not np.can_cast(array.dtype, stored):
        low, high = integer_range(dtype)
        for value in int(array.min()), int(array.max()):
            if not low <= value <= high:
                remedy = "kg.asarray(x, dtype=kg.i64) keeps 64 bits, on devices that have them."
                raise ShapeError(f"{what} holds {value}, which does not fit {dtype}", remedy=remedy)
    if dtype == bf16:
        return to_storage(array.astype(np.float32), bf16)
    if dtype.kind in "iu" and array.dtype.kind == "f":
        return _saturate(array.astype(np.float64), dtype)
    return array.astype(stored)


def _saturate(array: Host, dtype: DType) -> Host:
    """Converts floats to an integer type as a kernel does: they truncate and saturate, and NaN gives 0."""
    low, high = integer_range(dtype)
    inside = np.where((array > low) & (array < high), array, 0).astype(storage_type(dtype))
    return np.where(array >= high, high, np.where(array <= low, low, inside))


def from_elements(elements: Host, dtype: DType) -> Host:
    """Gives stored elements as users see them. bf16 is widened to f32 unless ml_dtypes is installed."""
    if dtype != bf16:
        return elements
    try:
        import ml_dtypes
    except ImportError:
        return from_storage(elements, bf16)
    typed: Host = elements.view(ml_dtypes.bfloat16)
    return typed


def write_back(original: Host, before: Host, after: Host) -> None:
    """Updates a NumPy argument, whose elements went from `before` to `after`."""
    if original.itemsize > after.itemsize and after.dtype.kind == "f":
        # The elements that the kernel left alone keep their 64 bits.
        np.copyto(original, after, where=before.view(np.uint32) != after.view(np.uint32))
    elif exact_type(original.dtype) == bf16:
        original.view(np.uint16)[...] = after
    else:
        original[...] = after


def warn_if_narrowed(array: Host, dtype: DType, what: str) -> None:
    """Warns if NumPy data loses bits on its way to `dtype`."""
    if array.itemsize <= dtype.itemsize:
        return
    remedy = f"pass {storage_type(dtype).name} to avoid this"
    warn(f"{what} is {array.dtype.name} and was narrowed to {dtype}; {remedy}", PrecisionWarning)
