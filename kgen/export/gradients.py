"""The backward kernel of a kernel, as something to export."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from kgen.arrays.autograd.calls import derive
from kgen.arrays.kernels import Kernel
from kgen.errors import CompileError, CompileGradientError
from kgen.export.recording import RecordedSubject
from kgen.export.subjects import KernelSubject, Signature, Subject
from kgen.ir.index import Expr, variable
from kgen.ir.signature import Parameter
from kgen.ir.tensor import Tensor


def backward_subject(
    kernel: object, signature: str | None, constants: Mapping[str, Any], typical: Mapping[str, int]
) -> Subject:
    """A derived one takes the kernel's arguments, then a gradient for each float result. A rule takes its own."""
    if not isinstance(kernel, Kernel):
        name = getattr(kernel, "__name__", "this")
        raise CompileGradientError(
            f"{name} is no kernel, so it has no backward kernel", remedy="Put @kg.kernel above it."
        )
    subject = KernelSubject(kernel, signature, constants, typical)
    function, given = subject._function, subject.signature
    extents = dict(given.typical)
    results = [_parameter(tensor, f"out{n}", given, extents) for n, tensor in enumerate(function.returns)]
    arguments = list(given.parameters.values())
    if rule := kernel._rule:
        written = [parameter for name, parameter in given.parameters.items() if name in subject.written]
        seeds = [parameter for parameter in results + written if parameter.dtype.kind == "f"]
        text = ", ".join(map(str, seeds + results + arguments))
        kind, body = (KernelSubject, rule) if isinstance(rule, Kernel) else (RecordedSubject, _without_none(rule))
        ruled = kind(body, text, constants, extents)
        ruled.name = f"{function.name}_backward"
        return ruled
    wanted = [n for n, param in enumerate(function.params) if isinstance(param, Tensor) and param.dtype.kind == "f"]
    seeded = [n for n, tensor in enumerate(function.returns) if tensor.dtype.kind == "f"]
    backward = derive(subject.traced, wanted, seeded)
    if not (wanted and seeded):
        message = f"{function.name} has no gradient: it {'returns' if wanted else 'takes'} no tensor of floats"
        raise CompileError(message, function.at)
    names = [param.name for param in backward.params]
    subject.signature = Signature(names, arguments + [results[n] for n in seeded], extents)
    subject._function, subject.name, subject.doc = backward, backward.name, backward.doc
    return subject


def _parameter(tensor: Tensor, hint: str, signature: Signature, typical: dict[str, int]) -> Parameter:
    """A result, in the signature's terms. An extent that has no name there gets one, and joins `typical`."""
    known = {
        symbol: Expr(dim) if isinstance(dim, int) else variable(dim) for symbol, dim in signature.dimensions.items()
    }
    dims: list[int | str] = []
    for d, extent in enumerate(extent.substitute(known) for extent in tensor.shape):
        if extent.literal is not None:
            dims.append(extent.literal)
        elif extent.atom and extent.atom.text in signature.symbols:
            dims.append(extent.atom.text)
        else:
            name = f"{hint}_{d}"
            while name in typical:
                name += "_"
            values = {atom.text: typical.get(atom.text, 1) for atom in extent.variables()}
            typical[name] = max(extent.evaluate(values), 1)
            dims.append(name)
    return Parameter(tensor.dtype, tuple(dims))


def _without_none(rule: Any) -> Any:
    @functools.wraps(rule)
    def gradients(*args: Any, **constants: Any) -> Any:
        given = rule(*args, **constants)
        return tuple(x for x in given if x is not None) if isinstance(given, tuple | list) else given

    return gradients
