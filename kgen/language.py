"""Private. The names that a kernel is written with, which `kgen` exports.

The compiler reads a kernel's source and never runs it, so these hold only signatures and documentation.
"""

from __future__ import annotations

import builtins
import math
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from kgen.errors import CompileError
from kgen.ir.types import DType, bf16, boolean, f16, f32, i8, i16, i32, i64, u8, u16, u32

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from numpy.typing import DTypeLike


__all__ = [
    "Tensor", "Value", "abs", "acos", "acosh", "all", "any", "arange", "argmax", "argmin", "asin", "asinh", "atan",
    "atan2", "atanh", "atomic", "axes", "bf16", "bitcast", "bool", "cast", "ceil", "clip", "clz", "copysign", "cos",
    "cosh", "ctz", "cummax", "cumprod", "cumsum", "debug_print", "empty", "erf", "erfc", "erfinv", "exp", "exp2",
    "expm1", "f16", "f32", "floor", "fmod", "hypot", "i8", "i16", "i32", "i64", "inf", "isfinite", "isinf", "isnan",
    "lgamma", "log", "log1p", "log2", "log10", "max", "maximum", "mean", "min", "minimum", "mulhi", "nan", "pi",
    "popcount", "prod", "rand", "reduce", "round", "rsqrt", "scan", "scatter", "sigmoid", "sign", "sin", "sinh", "sqrt",
    "stack", "sum", "tan", "tanh", "tiles", "trunc", "u8", "u16", "u32", "unstack", "where", "zeros",
]  # fmt: skip

bool = boolean
inf = math.inf
nan = math.nan
pi = math.pi


def _outside(name: str) -> CompileError:
    """The error for a name of the language that Python itself has called."""
    remedy = "Call it from a function marked @kg.kernel, or from one that such a function calls."
    return CompileError(f"kg.{name} works only inside a kernel", remedy=remedy)


class Value:
    """What a kernel computes with: an array whose dimensions are named axes, and which is stored nowhere.

    Indexing a tensor gives one, and an axis is one too. Values have Python's operators, and broadcast by axis.
    """

    dtype: DType
    """The type of the elements."""

    def __init__(self) -> None:
        raise _outside("Value")

    def astype(self, dtype: DType | DTypeLike) -> Value:
        """This value in another type. Floats round to nearest even; to an integer, they truncate and saturate."""
        raise _outside("Value")

    def order(self, *axes: Value | Sequence[Value]) -> Tensor:
        """Stores this value as a new tensor, with one dimension for each of `axes`.

        Every axis of the value must be named. An extra axis broadcasts, and a tuple of axes merges into one dimension.
        """
        raise _outside("Value")

    def at(self, axis: Value, index: Value | int) -> Value:
        """This value at one position of `axis`. The index may be a value, with axes of its own."""
        raise _outside("Value")

    if TYPE_CHECKING:

        def __add__(self, other: Value | float) -> Value: ...
        def __eq__(self, other: Value | float) -> Value: ...  # type: ignore[override]
        def __ne__(self, other: Value | float) -> Value: ...  # type: ignore[override]
        def __neg__(self) -> Value: ...
        def __index__(self) -> int: ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = __add__
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __add__
        __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __lt__ = __le__ = __gt__ = __ge__ = __add__
        __pos__ = __abs__ = __invert__ = __neg__


class Tensor:
    """An array in memory, as a kernel sees it: one of its arguments, or one that it makes.

    `x[i, j]` loads a `Value` from it, and `x[i, j] = v` stores one.
    """

    shape: tuple[int, ...]
    """The extent of each dimension."""
    ndim: int
    """The number of dimensions."""
    dtype: DType
    """The type of the elements."""

    def __init__(self) -> None:
        raise _outside("Tensor")

    def get(
        self, *indices: Value | int, fill: Value | float = 0, mode: Literal["fill", "clamp", "wrap", "reflect"] = "fill"
    ) -> Value:
        """Loads an element at indices that may lie outside the tensor.

        Outside, it gives `fill`. The modes "clamp", "wrap" and "reflect" move the index inside instead.
        """
        raise _outside("Tensor")

    if TYPE_CHECKING:

        def __getitem__(self, index: Value | int | tuple[Value | int, ...]) -> Value: ...
        def __setitem__(self, index: Value | int | tuple[Value | int, ...], value: Value | float) -> None: ...
        def __len__(self) -> int: ...


def axes(count: int) -> tuple[Value, ...]:
    """Makes a tuple of `count` new axes, as in `i, j = kg.axes(2)`.

    Each takes its extent from the dimensions that it indexes on its own, as in `x[i]`. Those must agree.
    """
    raise _outside("axes")


def arange(extent: Value | int) -> Value:
    """Makes one axis that runs from 0 to `extent - 1`.

    The extent is made of shapes, constants and integer scalars. If it is negative, the axis is empty.
    """
    raise _outside("arange")


def tiles(start: Value | int, stop: Value | int | None = None, /) -> Iterator[Value]:
    """Loops over a range one chunk at a time, as in `for j in kg.tiles(stop)` or `kg.tiles(start, stop)`.

    In each round, `j` is an axis over the chunk. The compiler picks the size of the chunks, so the result must not
    depend on it.
    """
    raise _outside("tiles")


def empty(shape: Value | int | Sequence[Value | int], dtype: DType | DTypeLike = f32) -> Tensor:
    """Makes a tensor whose elements are undefined until they are stored."""
    raise _outside("empty")


def zeros(shape: Value | int | Sequence[Value | int], dtype: DType | DTypeLike = f32) -> Tensor:
    """Makes a tensor of zeros."""
    raise _outside("zeros")


_StoreOp = Literal["set", "add", "min", "max", "and", "or", "xor"]
_Struct = TypeVar("_Struct")
"""A value, or a tuple, named tuple or frozen dataclass of values."""


def scatter(
    out: Tensor,
    index: Value | int | Sequence[Value | int],
    value: Value | float,
    op: _StoreOp = "set",
    where: Value | builtins.bool = True,
) -> None:
    """Stores `value` at `out[index]`, or combines it with what is there. `index` has an item for each dimension.

    `op` is "set", "add", "min", "max", "and", "or" or "xor". Where positions repeat, any one wins with "set", and all
    count with the others. Positions that `where` rules out are neither checked nor written.
    """
    raise _outside("scatter")


def atomic(
    out: Tensor,
    index: Value | int | Sequence[Value | int],
    v: Value | float,
    op: _StoreOp = "add",
    expected: Value | float | None = None,
    where: Value | builtins.bool = True,
) -> Value:
    """Updates `out[index]` with `v`, and gives what it held just before.

    Elements that meet at one position take turns, in any order. `op` is one of `kg.scatter`'s on i32 and u32, and
    "add", "min", "max" or "set" on f32. With `expected`, "set" stores only where that value was there. Where `where` is
    false, nothing is stored and the result is 0.
    """
    raise _outside("atomic")


def scan(
    combine: Callable[[_Struct, _Struct], _Struct], values: _Struct, over: Value, reverse: builtins.bool = False
) -> _Struct:
    """The inclusive running combination of `values` along the axis `over`.

    `values` is a value, or a tuple, named tuple or frozen dataclass of them. `combine(earlier, later)` takes two things
    of that form, gives a third, and must be associative. With `reverse`, the scan starts at the far end, so that
    `earlier` has the higher positions.
    """
    raise _outside("scan")


def reduce(
    combine: Callable[[_Struct, _Struct], _Struct], values: _Struct, over: Value | Sequence[Value], initial: Any
) -> _Struct:
    """Combines `values` along the axis or axes `over`, which gives the last position of `kg.scan`.

    `combine(earlier, later)` must be associative. `initial` is its identity, and the result if the axis is empty.
    """
    raise _outside("reduce")


def stack(items: Sequence[Any], axis: Value) -> Any:
    """Makes a value over `axis` from `items`, which has a value or a number for each position of the axis."""
    raise _outside("stack")


def unstack(v: _Struct, axis: Value) -> tuple[_Struct, ...]:
    """The tuple of `v` at each position of `axis`, whose extent must be known at compile time."""
    raise _outside("unstack")


def rand(seed: Value | int, counter: Value | int) -> Value:
    """A random f32 in [0, 1). It depends only on the low 32 bits of the integers `seed` and `counter`."""
    raise _outside("rand")


def debug_print(*things: object, where: Value | builtins.bool = True) -> None:
    """Prints `things` while the kernel runs, on one line for each position where `where` holds.

    A call of the kernel prints 1,024 lines at most, and waits for the device.
    """
    raise _outside("debug_print")


def where(condition: Value | builtins.bool, a: Value | float, b: Value | float) -> Value:
    """`a` where the condition holds, else `b`. Both are computed, so the indices of both must be in range."""
    raise _outside("where")


def clip(x: Value | float, low: Value | float | None, high: Value | float | None) -> Value:
    """`minimum(maximum(x, low), high)`. A bound that is None is left out."""
    raise _outside("clip")


def cast(x: Value | float, dtype: DType | DTypeLike) -> Value:
    """Converts `x` to another type, as `x.astype(dtype)` does. It takes numbers and extents too."""
    raise _outside("cast")


def bitcast(x: Value | float, dtype: DType | DTypeLike) -> Value:
    """The bits of `x`, as another type of the same size."""
    raise _outside("bitcast")


class _Unary(Protocol):
    """The type of a pointwise function of one value."""

    def __call__(self, x: Value | float, /) -> Value: ...


class _Binary(Protocol):
    """The type of a pointwise function of two values."""

    def __call__(self, a: Value | float, b: Value | float, /) -> Value: ...


class _Reduction(Protocol):
    """The type of a built-in reduction, such as `kg.sum`."""

    def __call__(self, value: Value | float, over: Value | Sequence[Value]) -> Value: ...


class _RunningTotal(Protocol):
    """The type of a built-in scan, such as `kg.cumsum`."""

    def __call__(
        self, value: Value | float, over: Value | Sequence[Value], reverse: builtins.bool = False
    ) -> Value: ...


def _named(function: Any, name: str, doc: str) -> None:
    """Gives a generated function its own name and documentation."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc


def _unary(name: str, doc: str) -> _Unary:
    def function(x: Value | float, /) -> Value:
        raise _outside(name)

    _named(function, name, doc)
    return function


def _binary(name: str, doc: str) -> _Binary:
    def function(a: Value | float, b: Value | float, /) -> Value:
        raise _outside(name)

    _named(function, name, doc)
    return function


def _reduction(name: str, doc: str) -> _Reduction:
    def function(value: Value | float, over: Value | Sequence[Value]) -> Value:
        raise _outside(name)

    _named(function, name, doc)
    return function


def _running_total(name: str, doc: str) -> _RunningTotal:
    def function(value: Value | float, over: Value | Sequence[Value], reverse: builtins.bool = False) -> Value:
        raise _outside(name)

    _named(function, name, f"{doc} With `reverse`, it starts at the far end.")
    return function


sum = _reduction("sum", "The sum along an axis or a tuple of axes. Narrow integers and bools give i32.")
prod = _reduction("prod", "The product along an axis or a tuple of axes. Narrow integers and bools give i32.")
mean = _reduction("mean", "The mean along an axis or a tuple of axes. It is NaN if there are no values.")
max = _reduction("max", "The greatest value along `over`, or NaN if there is one. With none, the type's least value.")
min = _reduction("min", "The least value along `over`, or NaN if there is one. With none, the type's greatest value.")
any = _reduction("any", "Whether some value along `over` is true, or not zero.")
all = _reduction("all", "Whether every value along `over` is true, or not zero.")
argmax = _reduction("argmax", "The lowest index of the greatest value. It counts row-major through several axes.")
argmin = _reduction("argmin", "The lowest index of the least value. It counts row-major through several axes.")
cumsum = _running_total("cumsum", "The inclusive running sum along one axis, which stays.")
cumprod = _running_total("cumprod", "The inclusive running product along one axis, which stays.")
cummax = _running_total("cummax", "The inclusive running maximum along one axis, which stays.")

minimum = _binary("minimum", "The lesser of two values, or NaN if either is.")
maximum = _binary("maximum", "The greater of two values, or NaN if either is.")
atan2 = _binary("atan2", "The angle of the point whose y is `a` and whose x is `b`.")
hypot = _binary("hypot", "`sqrt(a * a + b * b)`, with no overflow on the way.")
copysign = _binary("copysign", "The magnitude of `a` with the sign of `b`.")
fmod = _binary("fmod", "The remainder of `a / b` that has the sign of `a`. That of `%` has the sign of `b`.")
mulhi = _binary("mulhi", "The upper half of the full product of two integers.")

abs = _unary("abs", "The absolute value.")
sign = _unary("sign", "-1, 0 or 1, in the type of `x`.")
floor = _unary("floor", "Rounds down, and keeps the type.")
ceil = _unary("ceil", "Rounds up, and keeps the type.")
round = _unary("round", "Rounds to the nearest integer, ties to even, and keeps the type.")
trunc = _unary("trunc", "Rounds towards zero, and keeps the type.")
sqrt = _unary("sqrt", "The square root.")
rsqrt = _unary("rsqrt", "`1 / sqrt(x)`.")
exp = _unary("exp", "`e ** x`.")
exp2 = _unary("exp2", "`2 ** x`.")
expm1 = _unary("expm1", "`exp(x) - 1`, accurate near 0.")
log = _unary("log", "The natural logarithm.")
log2 = _unary("log2", "The logarithm to base 2.")
log10 = _unary("log10", "The logarithm to base 10.")
log1p = _unary("log1p", "`log(1 + x)`, accurate near 0.")
sin = _unary("sin", "The sine of an angle in radians.")
cos = _unary("cos", "The cosine of an angle in radians.")
tan = _unary("tan", "The tangent of an angle in radians.")
asin = _unary("asin", "The inverse sine, from -pi / 2 to pi / 2.")
acos = _unary("acos", "The inverse cosine, from 0 to pi.")
atan = _unary("atan", "The inverse tangent, from -pi / 2 to pi / 2.")
sinh = _unary("sinh", "The hyperbolic sine.")
cosh = _unary("cosh", "The hyperbolic cosine.")
tanh = _unary("tanh", "The hyperbolic tangent.")
asinh = _unary("asinh", "The inverse hyperbolic sine.")
acosh = _unary("acosh", "The inverse hyperbolic cosine.")
atanh = _unary("atanh", "The inverse hyperbolic tangent.")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`.")
erf = _unary("erf", "The error function.")
erfc = _unary("erfc", "`1 - erf(x)`, accurate for large `x`.")
erfinv = _unary("erfinv", "The inverse of the error function.")
lgamma = _unary("lgamma", "The natural logarithm of the magnitude of the gamma function.")
isnan = _unary("isnan", "Whether `x` is NaN.")
isinf = _unary("isinf", "Whether `x` is infinite.")
isfinite = _unary("isfinite", "Whether `x` is neither NaN nor infinite.")
popcount = _unary("popcount", "The number of one bits of an integer.")
clz = _unary("clz", "The number of leading zero bits of an integer, in the width of its type.")
ctz = _unary("ctz", "The number of trailing zero bits of an integer. For 0, it is the width of its type.")
