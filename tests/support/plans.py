"""Compiles a kernel as far as its plan, for any target and with no device, and looks into plans."""

from kgen.arrays.kernels import last_plan
from kgen.compiler.frontend import ScalarArgument, TensorArgument, trace
from kgen.compiler.pipeline import compile_plan
from kgen.ir.plan import MAX_ELEMENTS, Fact
from kgen.ir.signature import parse_signature
from kgen.ir.tensor import extent_symbol


def plan_of(kernel, signature, target, typical=2**22, **constants):
    """A named extent is a uniform, whose value is usually `typical`."""
    function = getattr(kernel, "__kgen_function__", kernel)
    parameters = dict(zip(function.__code__.co_varnames, parse_signature(signature), strict=False))
    arguments = [
        ScalarArgument(name, p.dtype.kind) if p.dims is None else TensorArgument(name, p.dtype, len(p.dims))
        for name, p in parameters.items()
    ]
    extents = {extent_symbol(name, d): dim for name, p in parameters.items() for d, dim in enumerate(p.dims or ())}
    literals = {symbol: dim for symbol, dim in extents.items() if isinstance(dim, int)}
    facts = {s: Fact(n, n, n) if s in literals else Fact(typical, 0, MAX_ELEMENTS) for s, n in extents.items()}
    return compile_plan(trace(function, arguments, constants, literals).function, facts, target)


def shaders_of(kernel):
    return [dispatch.shader for dispatch in last_plan(kernel).dispatches()]
