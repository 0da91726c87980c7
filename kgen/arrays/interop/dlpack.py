"""Views of other libraries' CPU tensors, through DLPack."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

_UNSIGNED, _BFLOAT = 1, 4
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
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("owner", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class _AsBits:
    """NumPy refuses bf16, so this tells it that such a tensor holds u16."""

    def __init__(self, source: Any) -> None:
        self._source, self.was_bf16 = source, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        tensor = None
        if _is_named(capsule, b"dltensor"):
            tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
        elif _is_named(capsule, b"dltensor_versioned"):
            versioned = _Versioned.from_address(_pointer_in(capsule, b"dltensor_versioned"))
            tensor = versioned.tensor if versioned.major == 1 else None
        if tensor and (tensor.code, tensor.bits) == (_BFLOAT, 16):
            tensor.code, self.was_bf16 = _UNSIGNED, True
        return capsule

    def __dlpack_device__(self) -> Any:
        return self._source.__dlpack_device__()


def view_of(source: Any) -> NDArray[Any]:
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
