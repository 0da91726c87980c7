"""What a bundle is made from, and what its signature lets the compiler assume."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from kgen.arrays.kernels import Kernel
from kgen.codegen.manifest import Json, describe_plan
from kgen.compiler.frontend import ScalarArgument, TensorArgument, infer_arguments, trace
from kgen.compiler.pipeline import compile_plan
from kgen.errors import CompileArgumentError, CompileError
from kgen.ir.graph import Buffer
from kgen.ir.index import Expr, variable
from kgen.ir.nodes import Block, Node, walk
from kgen.ir.plan import MAX_ELEMENTS, Fact, Facts, Plan
from kgen.ir.signature import Parameter, parse_signature
from kgen.ir.target import Target
from kgen.ir.tensor import Function, extent_symbol
from kgen.ir.types import DTYPES, DType, boolean, i32, i64
from kgen.runtime.launch.checks import checks_of
from kgen.runtime.launch.steering import attach_hints, warn_of
from kgen.runtime.launch.traces import Traced

if TYPE_CHECKING:
    from kgen.export.weights import Weight

_TYPICAL_ELEMENTS = 1 << 22
"""Uniform extents are scheduled for tensors of about this size."""


class Signature:
    """Named parameters. `typical` gives the extents to be fast at, by their names in the signature."""

    def __init__(self, names: Sequence[str], parameters: Sequence[Parameter], typical: Mapping[str, int]) -> None:
        self.parameters = dict(zip(names, parameters, strict=True))
        self.dimensions = {
            extent_symbol(name, d): dim for name, p in self.parameters.items() for d, dim in enumerate(p.dims or ())
        }
        self.literals = {symbol: dim for symbol, dim in self.dimensions.items() if isinstance(dim, int)}
        self.symbols: dict[str, str] = {}
        """For each named extent, the first symbol that has it."""
        for symbol, dim in self.dimensions.items():
            if isinstance(dim, str):
                self.symbols.setdefault(dim, symbol)
        for dim, extent in typical.items():
            is_scalar = dim in self.parameters and self.parameters[dim].dims is None
            if dim not in self.symbols and not is_scalar:
                known = ", ".join(self.symbols) or "none"
                raise CompileArgumentError(
                    f"the signature has no extent {dim}", remedy=f"Its named extents are: {known}."
                )
            if type(extent) is not int or not (is_scalar or extent > 0) or abs(extent) > MAX_ELEMENTS:
                raise CompileArgumentError(
                    f"the typical {dim} must be an integer from 1 to {MAX_ELEMENTS}, not {extent!r}"
                )
        self._guessed = [dim for dim in self.symbols if dim not in typical]
        self.typical = self._guess_extents(typical) | dict(typical)

    def __str__(self) -> str:
        return ", ".join(map(str, self.parameters.values()))

    def _guess_extents(self, given: Mapping[str, int]) -> dict[str, int]:
        typical: dict[str, int] = {}
        for name, parameter in self.parameters.items():
            fixed = math.prod(dim for dim in parameter.dims or () if isinstance(dim, int))
            if fixed > MAX_ELEMENTS:
                raise CompileError(f"{name} has {fixed} elements, and kgen indexes at most {MAX_ELEMENTS}")
            named = [dim for dim in parameter.dims or () if isinstance(dim, str)]
            fixed *= math.prod(given.get(dim, 1) for dim in named)
            free = [dim for dim in named if dim not in given]
            for dim in free:
                bits = max((_TYPICAL_ELEMENTS // max(fixed, 1)).bit_length() - 1, 0) // len(free)
                typical[dim] = min(typical.get(dim, _TYPICAL_ELEMENTS), max(1 << bits, 2))
        return typical

    def fit(self, sizes: Iterable[Expr]) -> None:
        """Lowers the guessed extents until tensors of these sizes are usual too: an outer product would not be."""
        for size in sizes:
            dims = {atom.text: self.dimensions.get(atom.text, 1) for atom in size.variables()}
            while free := [dim for dim in self._guessed if dim in dims.values() and self.typical[dim] > 2]:
                values = {symbol: self.typical[d] if isinstance(d, str) else d for symbol, d in dims.items()}
                if size.evaluate(values) <= 4 * _TYPICAL_ELEMENTS:
                    break
                self.typical[max(free, key=self.typical.__getitem__)] //= 2

    def typical_symbols(self) -> dict[str, int]:
        """The typical values, by the names that a host knows them by."""
        return {self.symbols.get(name, name): value for name, value in self.typical.items()}

    def multiples(self, multiple: int) -> dict[str, int]:
        """Gives `multiple` to the symbol of each named extent that ends a tensor: vector loads depend on those."""
        last = {p.dims[-1] for p in self.parameters.values() if p.dims}
        return {symbol: multiple for dim, symbol in self.symbols.items() if dim in last and multiple > 1}

    def facts(self, multiple: int) -> dict[str, Fact]:
        multiples, facts = self.multiples(multiple), {}
        for symbol, dim in self.dimensions.items():
            if isinstance(dim, int):
                facts[symbol] = Fact(dim, dim, dim)
            else:
                step = multiples.get(self.symbols[dim], 1)
                facts[symbol] = Fact(-(-max(self.typical[dim], 2) // step) * step, 0, MAX_ELEMENTS, step)
        return facts

    def asserted_in(self, function: Function) -> Function:
        """The function, first asserting what the signature says: so the compiler knows it, and a host checks it."""
        nodes: list[Node] = []
        for symbol, dim in self.dimensions.items():
            message = f"{symbol} is {{0}}, but the signature has {dim}"
            if isinstance(dim, int):
                wanted = Node("const", i32, attrs={"value": dim})
            elif self.symbols[dim] != symbol:
                wanted = Node("size", i32, attrs={"expr": variable(self.symbols[dim])})
                message += ", which is {1}"
            else:
                continue
            actual = Node("size", i32, attrs={"expr": variable(symbol)})
            equal = Node("eq", boolean, (actual, wanted))
            attrs = {"error": "shape", "message": message, "remedy": None}
            nodes += [wanted, actual, equal, Node("assert", None, (equal, actual, wanted), attrs, at=function.at)]
        return dataclasses.replace(function, body=Block(nodes + function.body.nodes))


class Subject(ABC):
    """What a bundle is made from: a kernel or a recorded function, with its signature."""

    name: str
    doc: str
    signature: Signature
    written: frozenset[str]
    weights: Mapping[Buffer, Weight] = MappingProxyType({})
    uses: list[tuple[str, DType]]
    """The types that each integer scalar travels as."""

    @abstractmethod
    def compile(self, machine: Target, multiple: int) -> tuple[list[Plan], dict[str, Json]]:
        """The plans of its kernels, and their description as one plan."""


class KernelSubject(Subject):
    """One kernel, traced for a signature and for its constants."""

    def __init__(
        self, kernel: Kernel, signature: str | None, constants: Mapping[str, Any], typical: Mapping[str, int]
    ) -> None:
        body, parameters = kernel.__kgen_function__, kernel_parameters(kernel, signature, constants)
        self.signature = Signature(list(parameters), list(parameters.values()), typical)
        arguments = [argument_for(name, parameter) for name, parameter in self.signature.parameters.items()]
        traced = Traced(trace(body, arguments, constants, self.signature.literals, fast_math=kernel._fast_math))
        attach_hints(traced.function, kernel._hints)
        self.signature.fit(tensor.size for tensor in traced.function.made)
        self.traced, self._function, self.written = traced, traced.function, traced.trace.written
        self._warned: set[object] = set()
        self.name, self.doc = traced.function.name, traced.function.doc
        self.uses = [(name, dtype) for name, _, _, dtype in traced.integer_limits]

    def compile(self, machine: Target, multiple: int) -> tuple[list[Plan], dict[str, Json]]:
        plan = plan_for(self.signature.asserted_in(self._function), self.signature.facts(multiple), machine)
        warn_of(plan, self._warned)
        return [plan], describe_plan(plan, machine)


def argument_for(name: str, parameter: Parameter) -> TensorArgument | ScalarArgument:
    """What a kernel is traced with, for one parameter of a signature."""
    dtype = parameter.dtype
    if parameter.dims is not None:
        return TensorArgument(name, dtype, len(parameter.dims))
    return ScalarArgument(name, "i" if dtype.kind == "u" else dtype.kind, dtype, parameter.is_none)


def plan_for(function: Function, facts: Facts, machine: Target) -> Plan:
    """Refuses a function that the machine cannot run, or whose asserts no call can pass."""
    if "i64" not in machine.features and any(node.type == i64 for node in walk(function.body)):
        raise CompileError(f"{function.name} uses i64, which the profile lacks", function.at, "Add the feature i64.")
    literals = {symbol: fact.low for symbol, fact in facts.items() if fact.low == fact.high}
    _enforce_known(function, literals)
    plan = compile_plan(function, facts, machine)
    _enforce_known(plan.function, literals)
    return plan


def kernel_parameters(kernel: Kernel, signature: str | None, constants: Mapping[str, Any]) -> dict[str, Parameter]:
    """The type of each positional argument: from `signature`, else from the kernel's own, else from its body."""
    body, signature = kernel.__kgen_function__, kernel._signature if signature is None else signature
    if signature is None:
        parameters = [_default_parameter(argument) for argument in infer_arguments(body, constants)]
    else:
        parameters = parse_signature(signature)
    expected = kernel._parameters.positional
    if len(parameters) < len(expected) or (len(parameters) > len(expected) and not kernel._parameters.rest):
        message = f"the signature lists {len(parameters)} arguments, but {body.__name__} takes {len(expected)}"
        raise CompileError(message, remedy=f"List one type for each of: {', '.join(expected) or 'none'}.")
    return dict(zip(kernel._parameters.names(len(parameters)), parameters, strict=True))


def _default_parameter(argument: TensorArgument | ScalarArgument) -> Parameter:
    if isinstance(argument, TensorArgument):
        return Parameter(argument.dtype, tuple(f"{argument.name}_{d}" for d in range(argument.ndim)))
    return Parameter(argument.dtype or DTYPES[{"f": "f32", "i": "i32", "b": "bool"}[argument.kind]], None)


def _enforce_known(function: Function, literals: Mapping[str, int]) -> None:
    for check in checks_of(function):
        if check.names <= literals.keys() and not check.holds(literals):
            # The message may show an extent that only a call gives.
            with contextlib.suppress(KeyError):
                check.enforce(literals)
            raise CompileError("an assert fails for every call with this signature", check.node.at)
