"""Tensors on the CPU that come from other libraries, or go to them, through DLPack."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

_UNSIGNED, _BFLOAT = 1, 4
"""DLPack's codes for these kinds of type."""
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))


class _Tensor(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """The start of a DLManagedTensorVersioned."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("owner", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _relabel(capsule: Any, old: int, new: int) -> bool:
    """Changes the type code of the tensor in a capsule, if it has 16 bits and the code `old`. Says whether it did."""
    tensor = None
    if _is_named(capsule, b"dltensor"):
        tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
    elif _is_named(capsule, b"dltensor_versioned"):
        versioned = _Versioned.from_address(_pointer_in(capsule, b"dltensor_versioned"))
        tensor = versioned.tensor if versioned.major == 1 else None
    if tensor is None or (tensor.code, tensor.bits) != (old, 16):
        return False
    tensor.code = new
    return True


def capsule_of(elements: NDArray[Any], is_bf16: bool, **options: Any) -> Any:
    """A DLPack capsule of stored elements. Those of bf16 are u16 to NumPy, which makes it."""
    capsule = elements.__dlpack__(**options)
    if is_bf16:
        _relabel(capsule, _UNSIGNED, _BFLOAT)
    return capsule


class _AsBits:
    """An exporter that passes another's tensor on, with bf16 labelled as u16, since NumPy refuses bf16."""

    def __init__(self, source: Any) -> None:
        self._source, self.was_bf16 = source, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        self.was_bf16 = _relabel(capsule, _BFLOAT, _UNSIGNED)
        return capsule

    def __dlpack_device__(self) -> Any:
        return self._source.__dlpack_device__()


def view_of(source: Any) -> NDArray[Any]:
    """A NumPy view of another library's tensor."""
    exporter = _AsBits(source)
    array: NDArray[Any] = np.from_dlpack(exporter)
    if not exporter.was_bf16:
        return array
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError("it holds bf16, which needs the package ml_dtypes") from None
    typed: NDArray[Any] = array.view(ml_dtypes.bfloat16)
    return typed
