"""The entry point of a bundle: the kernel or the function that it is made from."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from kgen.arrays.kernels import Kernel
from kgen.codegen.manifest import Json, describe_plan
from kgen.compiler.frontend import ScalarArgument, TensorArgument, infer_arguments, trace
from kgen.compiler.pipeline import compile_plan
from kgen.errors import CompileError
from kgen.export.signatures import Signature
from kgen.ir.graph import Buffer
from kgen.ir.nodes import walk
from kgen.ir.plan import Facts, Plan
from kgen.ir.signature import Parameter, parse_signature
from kgen.ir.target import Target
from kgen.ir.tensor import Function
from kgen.ir.types import DTYPES, DType, i64
from kgen.runtime.launch.checks import checks_of
from kgen.runtime.launch.steering import attach_hints, warn_of
from kgen.runtime.launch.traces import Traced

if TYPE_CHECKING:
    from kgen.export.weights import Weight


class EntryPoint(ABC):
    """A kernel or a recorded function, with its signature. It can be compiled for any number of targets."""

    name: str
    doc: str
    signature: Signature
    written: frozenset[str]
    """The names of the arguments that it writes."""
    weights: Mapping[Buffer, Weight] = MappingProxyType({})
    scalar_types: list[tuple[str, DType]]
    """The types that each integer scalar travels as."""

    @abstractmethod
    def compile(self, target: Target, multiple: int) -> tuple[list[Plan], dict[str, Json]]:
        """Gives the plans of its kernels, and their description as one plan of a manifest.

        The named extents that end a tensor are taken to be multiples of `multiple`.
        """


class KernelEntryPoint(EntryPoint):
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
        self.scalar_types = [(name, dtype) for name, _, _, dtype in traced.integer_limits]

    def compile(self, target: Target, multiple: int) -> tuple[list[Plan], dict[str, Json]]:
        plan = plan_for(self.signature.asserted_in(self._function), self.signature.facts(multiple), target)
        warn_of(plan, self._warned)
        return [plan], describe_plan(plan, target)


def argument_for(name: str, parameter: Parameter) -> TensorArgument | ScalarArgument:
    """Gives what a kernel is traced with, for one parameter of a signature."""
    dtype = parameter.dtype
    if parameter.dims is not None:
        return TensorArgument(name, dtype, len(parameter.dims))
    return ScalarArgument(name, "i" if dtype.kind == "u" else dtype.kind, dtype, parameter.is_none)


def plan_for(function: Function, facts: Facts, target: Target) -> Plan:
    """Compiles a function. It refuses one that the target cannot run, or whose asserts no call can pass."""
    if "i64" not in target.features and any(node.type == i64 for node in walk(function.body)):
        raise CompileError(f"{function.name} uses i64, which the profile lacks", function.at, "Add the feature i64.")
    literals = {symbol: fact.low for symbol, fact in facts.items() if fact.low == fact.high}
    _enforce_known(function, literals)
    plan = compile_plan(function, facts, target)
    _enforce_known(plan.function, literals)
    return plan


def kernel_parameters(kernel: Kernel, signature: str | None, constants: Mapping[str, Any]) -> dict[str, Parameter]:
    """Gives the type of each positional argument: from `signature`, else from the kernel's own, else from its body."""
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
    """Raises if an assert fails whatever the call, given the extents that are numbers."""
    for check in checks_of(function):
        if check.names <= literals.keys() and not check.holds(literals):
            # The message may show an extent that only a call gives.
            with contextlib.suppress(KeyError):
                check.enforce(literals)
            raise CompileError("an assert fails for every call with this signature", check.node.at)
