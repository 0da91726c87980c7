"""A trace, with what the runtime needs to know of it at each call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from kgen.errors import CallArgumentError, ShapeError
from kgen.ir.nodes import walk
from kgen.ir.tensor import Function, Scalar
from kgen.ir.types import DType, i32, i64, integer_range
from kgen.runtime.device import Device
from kgen.runtime.launch.checks import checks_of, names_read
from kgen.runtime.launch.facts import ShapeHistory
from kgen.runtime.symbolic import peek

if TYPE_CHECKING:
    from kgen.compiler.frontend import Trace

CONVERTERS: dict[str, Callable[[Any], Any]] = {"f": float, "i": int, "b": bool}
_FLOAT_BOUND = 2**128
"""No f32 is this large."""


class Parameters:
    """A kernel's parameters, and how the arguments of a call match them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = function.__name__
        self._signature = inspect.signature(function, follow_wrapped=False)
        every = self._signature.parameters.values()
        self.positional = [p.name for p in every if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self.named = frozenset(self.positional)
        self.rest = next((p.name for p in every if p.kind == p.VAR_POSITIONAL), None)
        self._accepted: tuple[object, ...] = ()

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Gives the positional arguments, defaults included, and the constants that were given."""
        try:
            bound = self._signature.bind(*args, **keywords)
        except TypeError as error:
            listed = ", ".join(str(p.replace(annotation=p.empty)) for p in self._signature.parameters.values())
            raise CallArgumentError(
                f"{self._name}: {error}", remedy=f"Its parameters are: {listed or 'none'}."
            ) from None
        bound.apply_defaults()
        return bound.args, {name: value for name, value in keywords.items() if name not in self.named}

    def check(self, args: Sequence[Any], constants: Mapping[str, Any]) -> None:
        """Refuses what `bind` would, but is quick where it is called as before."""
        if (form := (len(args), *constants)) != self._accepted:
            self.bind(args, constants)
            self._accepted = form

    def names(self, count: int) -> list[str]:
        """Names each of `count` positional arguments. Those of `*rest` are numbered."""
        names = self.positional[:count]
        for number in range(count - len(names)):
            name = f"{self.rest}{number}"
            while name in self._signature.parameters:
                name += "_"
            names.append(name)
        return names


class Traced:
    """A kernel's tensor IR for some types and constants, with what each call needs to know of it worked out."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.function = trace, trace.function
        params = self.function.params
        self.names = [param.name for param in params]
        self.scalars = [(n, p.name, CONVERTERS[p.kind]) for n, p in enumerate(params) if isinstance(p, Scalar)]
        """The position, name and conversion of each scalar parameter. `tensors` and `written` are positions too."""
        self.tensors = [n for n, param in enumerate(params) if not isinstance(param, Scalar)]
        self.written = [n for n in self.tensors if self.names[n] in trace.written]
        self.checks = checks_of(self.function)
        self.integer_limits = _integer_limits(self.function)
        self.needs_i64 = any(node.type == i64 for node in walk(self.function.body))
        self.backward_kernels: dict[Any, Any] = {}
        """The kernels that `arrays/autograd` has derived from it."""
        self.histories: WeakKeyDictionary[Device, ShapeHistory] = WeakKeyDictionary()

    @functools.cached_property
    def size_scalars(self) -> list[str]:
        """The scalars that are part of an extent or a size."""
        return _size_scalars(self.function)

    def scalar_values(self, args: Sequence[Any] | Mapping[int, Any]) -> dict[str, Any]:
        """Gives a call's scalars by name, as Python numbers. It refuses an integer that its type cannot hold."""
        values = {}
        for position, name, convert in self.scalars:
            values[name] = convert(peek(args[position]))
        for name, low, high, dtype in self.integer_limits:
            if not low <= values[name] <= high:
                shown = values[name] if abs(values[name]) < _FLOAT_BOUND else "huge"
                raise ShapeError(f"{name} is {shown}, and is used as {dtype}, which cannot hold that", self.function.at)
        return values


def _size_scalars(function: Function) -> list[str]:
    sizes = [extent for tensor in function.made for extent in tensor.shape]
    for node in walk(function.body):
        sizes += (axis.extent for axis in (*node.axes, *node.attrs.get("over", ())) if axis.extent is not None)
        if node.op == "size":
            sizes.append(node.attrs["expr"])
    names = {atom.text for size in set(sizes) for atom in size.variables()}
    return [param.name for param in function.params if isinstance(param, Scalar) and param.name in names]


def _integer_limits(function: Function) -> list[tuple[str, int, int, DType]]:
    """Gives the range that each integer scalar must lie in, lest it wrap unseen on its way to the device."""
    integers = {param.name for param in function.params if isinstance(param, Scalar) and param.kind == "i"}
    uses: dict[tuple[str, DType], None] = {}
    for node in walk(function.body):
        if node.op == "scalar" and node.attrs["name"] in integers and node.dtype.kind != "b":
            uses[node.attrs["name"], node.dtype] = None
        elif node.op == "size":
            uses.update(((name, i32), None) for name in sorted(names_read([node]) & integers))
    limits = []
    for name, dtype in uses:
        low, high = (-_FLOAT_BOUND, _FLOAT_BOUND) if dtype.kind == "f" else integer_range(dtype)
        limits.append((name, low, high, dtype))
    return limits
