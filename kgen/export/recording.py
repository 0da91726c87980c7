"""Exports an op, or any Python function of arrays, by running it on arrays with no content."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import numpy as np

from kgen.arrays.array import Array
from kgen.arrays.conversion import argument_type
from kgen.arrays.copies import assign
from kgen.arrays.kernels import Kernel, _check_written, _separated
from kgen.arrays.storage import Storage
from kgen.arrays.tracer import recorder
from kgen.codegen.manifest import Json, constant, describe_plan, expression
from kgen.compiler.frontend import ScalarArgument, TensorArgument, trace
from kgen.errors import CompileArgumentError, CompileError, Error
from kgen.export.joining import Part, join
from kgen.export.subjects import Signature, Subject, plan_for, scalar_argument
from kgen.ir.index import INT_MAX, INT_MIN, Expr, at_most, maximum, variable
from kgen.ir.nodes import Block
from kgen.ir.plan import MAX_ELEMENTS, Fact, Plan
from kgen.ir.signature import Parameter, parse_signature
from kgen.ir.target import Target
from kgen.ir.tensor import Function
from kgen.ir.types import DType, f32, u8
from kgen.runtime.backends.context import DeviceContext
from kgen.runtime.backends.pool import Allocation
from kgen.runtime.device import Device
from kgen.runtime.launch.facts import extents_of, placement_of
from kgen.runtime.launch.traces import Traced
from kgen.runtime.layout import layout_of
from kgen.tracing.symbols import Assumptions, Extent, Scalar, expr_of

_MOST_CALLS = 1000
_WIDEST_MULTIPLE = 16


@dataclass(frozen=True, slots=True)
class _Buffer:
    """The handle of a storage: a tensor of the manifest."""

    name: str
    bytes: Expr


@dataclass(frozen=True, slots=True)
class _Call:
    function: Function
    symbols: dict[str, Expr]
    """Its extents, strides and offsets, in terms of the signature."""
    scalars: dict[str, Expr | Json]
    buffers: dict[str, Expr]
    """The elements in the buffer of each view."""
    tensors: dict[str, str]


class _Memory:
    """Stands in for a device's link and its pool: it names buffers, and refuses to move data."""

    def __init__(self) -> None:
        self.lock, self.pool = contextlib.nullcontext(), self
        self.made: list[_Buffer] = []

    def shelf(self, size: Any) -> Expr:
        return expr_of(size)

    def take(self, size: Expr) -> Allocation:
        self.made.append(_Buffer(f"<buffer {len(self.made)}>", size))
        return Allocation(self.made[-1])

    def upload(self, *_: object) -> NoReturn:
        raise CompileError("a bundle cannot hold data from the host", remedy="Make that array an argument.")

    def read(self, *_: object) -> NoReturn:
        remedy = "Python cannot depend on what an array holds. Move that step into a kernel."
        raise CompileError("an exported function cannot read an array back", remedy=remedy)

    def synchronize(self) -> None:
        pass


def _buffer(array: Array) -> Any:
    return array._stored().allocation.handle


class RecordedSubject(Subject):
    def __init__(
        self, function: Callable[..., Any], text: str | None, constants: Mapping[str, Any], typical: Mapping[str, int]
    ) -> None:
        if not callable(function):
            raise CompileArgumentError(f"kg.compile takes a kernel or a function, not a {type(function).__name__}")
        self.name = getattr(function, "__name__", type(function).__name__).strip("<>")
        self.doc, self.uses, self.written = inspect.getdoc(function) or "", [], frozenset()
        if text is None:
            remedy = 'Give one, such as "f32[M, K], f32[K, N]". If it is a kernel, put @kg.kernel above it.'
            raise CompileArgumentError(f"{self.name} is no kernel, so it needs a signature", remedy=remedy)
        parameters = parse_signature(text)
        if getattr(function, "takes_list", False):
            function = _listing(function)
        self.signature = Signature(self._names(function, len(parameters), constants), parameters, typical)
        self._known = _assumptions(self.signature, typical)
        self._calls: list[_Call] = []
        self._memory, self._device = _Memory(), Device(None)
        self._device._context = cast(DeviceContext, self._memory)
        args = [self._argument(name, parameter) for name, parameter in self.signature.parameters.items()]
        self._given = {arg._stored(): arg._layout for arg in args if isinstance(arg, Array)}
        token = recorder.set(self._record)
        try:
            with self._device:
                self._results = self._whole(function(*args, **constants))
        except Error:
            raise
        except Exception as error:
            message = f"{self.name} fails on arrays with no content: {type(error).__name__}: {error}"
            raise CompileError(message, remedy="Numbers in place of the signature's names may help.") from error
        finally:
            recorder.reset(token)
        self.signature.fit(buffer.bytes // 4 for buffer in self._memory.made)

    def _names(self, function: Callable[..., Any], count: int, constants: Mapping[str, Any]) -> list[str]:
        signature = inspect.signature(function)
        try:
            bound = signature.bind(*range(count), **constants)
        except TypeError as error:
            message = f"the signature lists {count} arguments, which do not fit {self.name}: {error}"
            raise CompileError(message, remedy=f"Its parameters are: {', '.join(signature.parameters)}.") from None
        names: list[str] = []
        for name, value in bound.arguments.items():
            is_rest = signature.parameters[name].kind == inspect.Parameter.VAR_POSITIONAL
            names += [f"{name}[{n}]" for n in range(len(value))] if is_rest else [name]
        return names[:count]

    def _argument(self, name: str, parameter: Parameter) -> Any:
        if parameter.dims is None:
            return Extent(variable(name, INT_MIN), self._known) if parameter.dtype.name == "i32" else Scalar(name)
        shape = tuple(
            dim if isinstance(dim, int) else Extent(variable(self.signature.symbols[dim], 0, MAX_ELEMENTS), self._known)
            for dim in parameter.dims
        )
        return self._array(name, parameter.dtype, shape)

    def _array(self, name: str, dtype: DType, shape: tuple[Any, ...]) -> Array:
        size = expr_of(math.prod(shape)) * dtype.itemsize
        return Array(Storage(Allocation(_Buffer(name, size))), layout_of(self._device, dtype, shape))

    def _record(self, kernel: Kernel, given: Sequence[Any], constants: dict[str, Any]) -> Any:
        if len(self._calls) >= _MOST_CALLS:
            raise CompileError(f"{self.name} calls more than {_MOST_CALLS} kernels", remedy="Loop inside a kernel.")
        for value in _flattened(tuple(constants.values())):
            if isinstance(value, Extent | Scalar):
                value.refuse()
        names = kernel._parameters.names(len(given))
        arguments = [self._kernel_argument(name, arg) for name, arg in zip(names, given, strict=True)]
        layouts = {name: arg._layout for name, arg in zip(names, given, strict=True) if isinstance(arg, Array)}
        literals = {symbol: extent for symbol, extent in extents_of(layouts).items() if isinstance(extent, int)}
        traced = Traced(trace(kernel.__kgen_function__, arguments, constants, literals, fast_math=kernel._fast_math))
        _check_written(traced, given, given)
        args, copied = _separated(traced, given)
        made = self._note(traced, dict(zip(names, args, strict=True)))
        for n in copied:
            assign(given[n], args[n])
        self.written |= {given[n]._stored().allocation.handle.name for n in traced.written}
        arrays = dict(zip(names, given, strict=True)) | made
        results = [arrays[tensor.name] for tensor in traced.function.returns]
        return results[0] if traced.trace.single else tuple(results) or None

    def _kernel_argument(self, name: str, arg: Any) -> TensorArgument | ScalarArgument:
        if isinstance(arg, Array) and arg.device is self._device:
            return TensorArgument(name, arg.dtype, arg.ndim)
        if isinstance(arg, Scalar):
            return scalar_argument(name, self.signature.parameters[arg.name].dtype)
        if isinstance(arg, np.generic):
            return scalar_argument(name, argument_type(arg.dtype, name))
        if isinstance(arg, int | float | Extent):
            return ScalarArgument(name, "b" if isinstance(arg, bool) else "f" if isinstance(arg, float) else "i")
        self._memory.upload()

    def _note(self, traced: Traced, args: Mapping[str, Any]) -> dict[str, Array]:
        """Adds a call, and gives the arrays that it makes and returns."""
        function, prefix = traced.function, f"{len(self._calls)}:"
        arrays = {name: arg for name, arg in args.items() if isinstance(arg, Array)}
        layouts = {name: array._layout for name, array in arrays.items()}
        symbols = {name: expr_of(n) for name, n in (extents_of(layouts) | placement_of(layouts)).items()}
        scalars = {name: self._scalar(arg) for name, arg in args.items() if name not in arrays}
        for name, low, high, dtype in traced.integer_limits:
            if isinstance(args[name], Scalar):
                self.uses.append((args[name].name, dtype))
            elif dtype.kind != "f" and not low <= args[name] <= high:
                raise CompileError(f"{name} is {args[name]}, and is used as {dtype}, which cannot hold that")
        buffers = {name: _buffer(array).bytes // array.dtype.itemsize for name, array in arrays.items()}
        tensors = {name: array._stored().allocation.handle.name for name, array in arrays.items()}
        self._calls.append(_Call(function, symbols, scalars, buffers, tensors))
        values = symbols | {name: value for name, value in scalars.items() if isinstance(value, Expr)}
        self.signature.fit(tensor.size.substitute(values) for tensor in function.made)
        made = {}
        for tensor in function.returns:
            if tensor in function.made:
                shape = tuple(self._known.number(maximum(extent.substitute(values), 0)) for extent in tensor.shape)
                made[tensor.name] = self._array(prefix + tensor.name, tensor.dtype, shape)
        return made

    def _scalar(self, arg: Any) -> Expr | Json:
        if isinstance(arg, Scalar):
            is_float = self.signature.parameters[arg.name].dtype.kind == "f"
            return {"op": "scalar", "type": "f32", "name": arg.name} if is_float else variable(arg.name, 0, 2**32 - 1)
        if isinstance(arg, Extent | int | np.integer | np.bool_):
            return expr_of(arg if isinstance(arg, Extent) else int(arg))
        with np.errstate(over="ignore"):
            return constant(float(np.float32(arg)), f32)

    def _whole(self, returned: Any) -> list[Array]:
        """A result must be the whole of its buffer, so any other view is copied."""
        results = [] if returned is None else list(returned) if isinstance(returned, tuple | list) else [returned]
        seen = dict(self._given)
        for place, array in enumerate(results):
            if not (isinstance(array, Array) and array.device is self._device):
                remedy = "Return arrays that are made from its arguments: one, or a flat tuple."
                raise CompileError(f"{self.name} returns a {type(array).__name__} that no kernel made", remedy=remedy)
            layout, size = array._layout, expr_of(array.size) * array.dtype.itemsize
            is_whole = layout.is_dense and expr_of(layout.offset) == 0 and size == _buffer(array).bytes
            if not is_whole or seen.setdefault(array._stored(), layout) is not layout:
                results[place] = array.copy()
        return results

    def compile(self, machine: Target, multiple: int) -> tuple[list[Plan], dict[str, Json]]:
        rounded = {symbol: variable(symbol) * step for symbol, step in self.signature.multiples(multiple).items()}
        usual = dict(self._known.probes) | {s: fact.typical for s, fact in self.signature.facts(multiple).items()}
        plans, parts = [], []
        for call in self._calls:
            facts = {name: _fact(value, usual, rounded) for name, value in call.symbols.items()}
            facts |= {
                f"{name}.span": Fact(size.evaluate(usual), 0, MAX_ELEMENTS) for name, size in call.buffers.items()
            }
            for name, value in call.scalars.items():
                if isinstance(value, Expr) and INT_MIN <= (number := value.evaluate(usual)) <= INT_MAX:
                    facts[name] = Fact(number, INT_MIN, INT_MAX)
            plans.append(plan_for(call.function, facts, machine))
            values = {n: expression(v) if isinstance(v, Expr) else v for n, v in (call.symbols | call.scalars).items()}
            parts.append(Part(describe_plan(plans[-1], machine), values, call.tensors))
        outline = Function(self.name, (), [], Block([]), ())
        whole = describe_plan(Plan(self.signature.asserted_in(outline), [], []), machine)
        whole["checks"] += map(self._assumed, self._known.conditions)
        whole["tensors"] = [
            {"name": b.name, "dtype": u8.name, "shape": [expression(b.bytes)]} for b in self._memory.made
        ]
        whole["results"] = [array._stored().allocation.handle.name for array in self._results]
        joined = join(whole, parts)
        for array in self._results:
            for tensor in joined["tensors"]:
                if tensor["name"] == array._stored().allocation.handle.name:
                    tensor.update(dtype=array.dtype.name, shape=[expression(expr_of(n)) for n in array.shape])
        return plans, joined

    def _assumed(self, condition: tuple[str, Expr, Expr]) -> Json:
        op, *sides = condition
        text = self._known.describe(condition).replace("{", "{{").replace("}", "}}")
        return {
            "condition": {"op": op, "type": "bool", "args": [expression(side) for side in sides]},
            "error": "shape",
            "message": f"this bundle was compiled for {text}, but the two are {{0}} and {{1}}",
            "shown": [expression(side) for side in sides],
            "remedy": "Compile it for such a call too, with numbers in the signature or typical extents.",
            "source": None,
        }


def _listing(op: Callable[..., Any]) -> Callable[..., Any]:
    """An op of a list of arrays, as one that takes them in turn: a signature has no lists."""
    return lambda *arrays, **constants: op(arrays, **constants)


def _assumptions(signature: Signature, typical: Mapping[str, int]) -> Assumptions:
    """Extents with different names are taken to differ, unless `typical` makes them equal."""
    probes = {name: 2 for name, parameter in signature.parameters.items() if parameter.dims is None}
    for place, (dim, symbol) in enumerate(signature.symbols.items()):
        probes[symbol] = max(typical.get(dim, signature.typical[dim] + place), 2)
    return Assumptions(probes, {symbol: dim for dim, symbol in signature.symbols.items()})


def _fact(value: Expr, usual: Mapping[str, int], rounded: Mapping[str, Expr]) -> Fact:
    if value.literal is not None:
        return Fact(value.literal, value.literal, value.literal)
    coarse = value.substitute(rounded)
    low, high = (0 if at_most(0, value) else -MAX_ELEMENTS), (0 if at_most(value, 0) else MAX_ELEMENTS)
    return Fact(value.evaluate(usual), low, high, math.gcd(coarse.step, coarse.constant, _WIDEST_MULTIPLE))


def _flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from _flattened(item)
    else:
        yield value
