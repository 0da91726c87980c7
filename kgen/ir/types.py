"""Element types, and the vector and matrix types that only the thread IR has."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

_NUMPY_KINDS = {"f": "float", "i": "int", "u": "uint"}


@dataclass(frozen=True, slots=True, repr=False)
class DType:
    """An element type, such as `kg.f32`."""

    name: str
    """The name that signatures use, such as "f32"."""
    kind: Literal["f", "i", "u", "b"]
    """Float, signed integer, unsigned integer or bool, as NumPy abbreviates them."""
    itemsize: int
    """The bytes that an element takes in memory."""

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: Any) -> bool:
        """Compares with another element type, or with a NumPy type, so that `x.dtype == np.float32` can be true."""
        if type(other) is DType:
            return self.name == other.name
        if isinstance(other, np.dtype) or (isinstance(other, type) and issubclass(other, np.generic | bool)):
            return np.dtype(other).name == self._numpy_name
        return NotImplemented

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles it by its public name."""
        import pkgutil

        return pkgutil.resolve_name, (f"kgen:{self.name}",)

    @property
    def _numpy_name(self) -> str:
        """The name of this type in NumPy, such as "float32"."""
        if self.kind == "b":
            return "bool"
        return "bfloat16" if self.name == "bf16" else f"{_NUMPY_KINDS[self.kind]}{8 * self.itemsize}"

    @property
    def __numpy_dtype__(self) -> np.dtype[Any]:
        """The matching NumPy type, through which NumPy 2.4 and later accept this as a `dtype`."""
        return np.dtype(self._numpy_name)


f32, f16, bf16 = DType("f32", "f", 4), DType("f16", "f", 2), DType("bf16", "f", 2)
i64, i32, i16, i8 = DType("i64", "i", 8), DType("i32", "i", 4), DType("i16", "i", 2), DType("i8", "i", 1)
u32, u16, u8 = DType("u32", "u", 4), DType("u16", "u", 2), DType("u8", "u", 1)
boolean = DType("bool", "b", 1)

DTYPES = {t.name: t for t in (f32, f16, bf16, i64, i32, u32, i16, u16, i8, u8, boolean)}
ROUNDS_TO_INFINITY = 2.0**128 - 2.0**103
"""The least magnitude that becomes infinite as an f32, which is half a step above the greatest one."""


def carrier(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done: f32 or i32 for a narrow type, and otherwise itself."""
    if dtype.itemsize >= 4 or dtype.kind == "b":
        return dtype
    return f32 if dtype.kind == "f" else i32


def divide_up(size: int, divisor: int) -> int:
    """The quotient of two integers, rounded up."""
    return (size + divisor - 1) // divisor


def round_up(size: int, multiple: int) -> int:
    """The least multiple of `multiple` that is at least `size`."""
    return divide_up(size, multiple) * multiple


def integer_range(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer or boolean type."""
    bits = 1 if dtype.kind == "b" else 8 * dtype.itemsize
    if dtype.kind == "i":
        return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    return 0, 2**bits - 1


@dataclass(frozen=True, slots=True)
class Vector:
    """Two or four scalars that move to or from memory together."""

    element: DType
    width: int


@dataclass(frozen=True, slots=True)
class Fragment:
    """A cooperative matrix, spread over one subgroup. Each thread holds `length` of its elements."""

    element: DType
    rows: int
    columns: int
    use: Literal["a", "b", "c"]
    """Its place in the product `a @ b + c`."""
    length: int


Type = DType | Vector | Fragment
"""The type of a value in either IR."""


def element_of(type: Type) -> DType:
    """The type of each element of a vector or a fragment. A scalar type is its own."""
    return type if isinstance(type, DType) else type.element
