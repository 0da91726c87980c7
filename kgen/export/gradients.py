"""The backward kernel of a kernel, as the entry point of a bundle."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from kgen.arrays.autograd.calls import derive
from kgen.arrays.kernels import Kernel
from kgen.errors import CompileError, CompileGradientError
from kgen.export.entry_points import EntryPoint, KernelEntryPoint
from kgen.export.recording import FunctionEntryPoint
from kgen.export.signatures import Signature
from kgen.ir.index import Expr, variable
from kgen.ir.signature import Parameter
from kgen.ir.tensor import Tensor


def backward_entry_point(
    kernel: object, signature: str | None, constants: Mapping[str, Any], typical: Mapping[str, int]
) -> EntryPoint:
    """Gives the entry point that `kg.compile(kernel, grad=True)` compiles.

    A derived backward kernel takes the kernel's arguments, and then a gradient for each float result. A rule takes the
    gradients, the results and the arguments.
    """
    if not isinstance(kernel, Kernel):
        name = getattr(kernel, "__name__", "this")
        raise CompileGradientError(
            f"{name} is no kernel, so it has no backward kernel", remedy="Put @kg.kernel above it."
        )
    entry_point = KernelEntryPoint(kernel, signature, constants, typical)
    function, given = entry_point._function, entry_point.signature
    extents = dict(given.typical)
    results = [_parameter(tensor, f"out{n}", given, extents) for n, tensor in enumerate(function.returns)]
    arguments = list(given.parameters.values())
    if rule := kernel._rule:
        written = [parameter for name, parameter in given.parameters.items() if name in entry_point.written]
        seeds = [parameter for parameter in results + written if parameter.dtype.kind == "f"]
        text = ", ".join(map(str, seeds + results + arguments))
        kind, body = (KernelEntryPoint, rule) if isinstance(rule, Kernel) else (FunctionEntryPoint, _without_none(rule))
        ruled = kind(body, text, constants, extents)
        ruled.name = f"{function.name}_backward"
        return ruled
    wanted = [n for n, param in enumerate(function.params) if isinstance(param, Tensor) and param.dtype.kind == "f"]
    seeded = [n for n, tensor in enumerate(function.returns) if tensor.dtype.kind == "f"]
    backward = derive(entry_point.traced, wanted, seeded)
    if not (wanted and seeded):
        message = f"{function.name} has no gradient: it {'returns' if wanted else 'takes'} no tensor of floats"
        raise CompileError(message, function.at)
    names = [param.name for param in backward.params]
    entry_point.signature = Signature(names, arguments + [results[n] for n in seeded], extents)
    entry_point._function, entry_point.name, entry_point.doc = backward, backward.name, backward.doc
    return entry_point


def _parameter(tensor: Tensor, hint: str, signature: Signature, typical: dict[str, int]) -> Parameter:
    """Gives the type of a result in the signature's terms.

    An extent with no name there gets one, and joins `typical`.
    """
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
    """Wraps a rule so that it leaves out the gradients that are None, which a bundle cannot return."""

    @functools.wraps(rule)
    def gradients(*args: Any, **constants: Any) -> Any:
        given = rule(*args, **constants)
        return tuple(x for x in given if x is not None) if isinstance(given, tuple | list) else given

    return gradients
