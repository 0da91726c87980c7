"""The operators and methods of `kg.Array` that are ops.

The op library stands above this package, so nothing here imports it: the package says where it is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from kgen.arrays.autograd.history import is_recorded
from kgen.errors import CallGradientError
from kgen.runtime.symbolic import Placeholder
from kgen.source import located

if TYPE_CHECKING:
    from kgen.arrays.array import Array


class OpLibrary:
    """The op library, as the methods of an array see it.

    It has the functions of the module that `load` gives, which is first called when one is needed.
    """

    load: Callable[[], object]

    def __getattr__(self, name: str) -> Callable[..., Array]:
        function: Callable[..., Array] = getattr(object.__getattribute__(self, "load")(), name)
        setattr(self, name, function)
        return function


library = OpLibrary()
_OPERANDS = (int, float, np.ndarray, np.generic, list, tuple, Placeholder)
_OPERATOR_UFUNCS = frozenset({
    "add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power", "matmul", "bitwise_and",
    "bitwise_or", "bitwise_xor", "left_shift", "right_shift", "less", "less_equal", "greater", "greater_equal", "equal",
    "not_equal",
})  # fmt: skip


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], Array]:
    """Makes the method of a binary operator, which calls the op `name`."""

    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, (Methods, _OPERANDS)):
            return NotImplemented
        return getattr(library, name)(other, self) if reflected else getattr(library, name)(self, other)

    return method


def _operators(name: str) -> tuple[Callable[[Any, Any], Array], ...]:
    """Makes the plain, reflected and in-place methods of an operator."""
    return _operator(name), _operator(name, reflected=True), _operator(f"{name}_in_place")


def _method(name: str) -> Callable[..., Array]:
    """Makes the method that calls the op `name`."""

    def method(self: Any, *args: Any, **keywords: Any) -> Any:
        # np.sum(a) and its like call the method, and pass these whether or not their own caller did.
        for unused in ("out", "dtype"):
            if keywords.get(unused, True) is None:
                del keywords[unused]
        return getattr(library, name)(self, *args, **keywords)

    method.__name__, method.__doc__ = name, f"Calls `ops.{name}` on this array."
    return method


def _on_host(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, Methods) else value


def _refuse_tracked(name: str, arguments: Iterable[Any]) -> None:
    """Refuses to compute floats on the host from a tracked array: the gradient through them would be lost unseen."""
    for argument in arguments:
        if isinstance(argument, list | tuple):
            _refuse_tracked(name, argument)
        elif isinstance(argument, Methods) and is_recorded([argument]):
            message = f"np.{name} runs on the host, so no gradient would flow through it"
            raise located(CallGradientError(message, remedy="Use kgen.ops, or pass x.detach() if none should."))


def _holds_floats(result: Any) -> bool:
    if isinstance(result, list | tuple):
        return any(map(_holds_floats, result))
    return isinstance(result, np.ndarray | np.generic) and result.dtype.kind in "fcV"


class Methods:
    """The base of `Array` that holds its operators, and the methods that are ops."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        """Runs `host + array` and its like on the device.

        Any other ufunc reads the array back, so `host += array` writes to `host`.
        """
        name, first = ufunc.__name__, inputs[0]
        is_operator = method == "__call__" and not keywords and name in _OPERATOR_UFUNCS
        if is_operator and isinstance(first, np.ndarray | np.generic):
            return getattr(library, name)(first if first.ndim else np.asarray(first)[()], self)
        written = (first,) if method == "at" else keywords.get("out", ())
        if any(isinstance(x, Methods) for x in written):
            return NotImplemented
        may_give_floats = any("f" in types.partition("->")[2] for types in ufunc.types)
        if may_give_floats:
            _refuse_tracked(name, inputs)
        keywords = {key: _on_host(x) for key, x in keywords.items()}
        return getattr(ufunc, method)(*map(_on_host, inputs), **keywords)

    def __array_function__(self, function: Any, types: Iterable[type], args: Any, keywords: Any) -> Any:
        """Runs NumPy's own code, which calls a method, as `np.sum` does, or reads the array back."""
        if not all(issubclass(kind, Methods | np.ndarray) for kind in types):
            return NotImplemented
        result = np.empty(0).__array_function__(function, (np.ndarray,), args, keywords)
        if _holds_floats(result) and not function.__name__.endswith("_like"):
            _refuse_tracked(function.__name__, (args, tuple(keywords.values())))
        return result

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __neg__, __pos__, __abs__, __invert__ = map(_method, ("negative", "positive", "abs", "invert"))
    __hash__ = None  # type: ignore[assignment]

    sum, prod, mean, var, std = map(_method, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin, any, all = map(_method, ("max", "min", "argmax", "argmin", "any", "all"))
    cumsum, cumprod, argsort, take, nonzero = map(_method, ("cumsum", "cumprod", "argsort", "take", "nonzero"))
    astype, clip, round, squeeze, swapaxes = map(_method, ("astype", "clip", "round", "squeeze", "swapaxes"))

    def transpose(self, *axes: Any) -> Array:
        """A view with the dimensions in this order, or with none given, reversed."""
        return library.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    @property
    def mT(self) -> Array:
        """A view with the last two dimensions exchanged."""
        return library.swapaxes(self, -1, -2)

    def __setitem__(self, index: object, value: Any) -> None:
        library.setitem(self, index, value)

    def __divmod__(self, other: Any) -> tuple[Array, Array]:
        return library.floor_divide(self, other), library.remainder(self, other)

    def __contains__(self, value: Any) -> bool:
        return bool(library.any(library.equal(self, value)))

    def __repr__(self) -> str:
        return str(library.describe(self))
