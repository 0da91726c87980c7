"""Compiles a kernel as far as its plan, for any target and with no device, and looks into plans."""

from kgen.arrays.kernels import last_plan
from kgen.compiler.frontend import ScalarArgument, TensorArgument, trace
from kgen.compiler.gradients import differentiate
from kgen.compiler.pipeline import compile_plan
from kgen.ir.index import INT_MAX, INT_MIN
from kgen.ir.plan import MAX_ELEMENTS, Fact
from kgen.ir.signature import parse_signature
from kgen.ir.tensor import Scalar, extent_symbol


def plan_of(kernel, signature, target, typical=2**22, **constants):
    """A named extent is a uniform, whose value is usually `typical`."""
    return compile_plan(*_traced(kernel, signature, typical, constants), target)


def backward_plan_of(kernel, signature, target, wanted=(0,), scalars=(), typical=2**22, **constants):
    """The plan of the gradients of the `wanted` arguments. `scalars` are the usual values of the scalar arguments."""
    function, facts = _traced(kernel, signature, typical, constants)
    names = [param.name for param in function.params if isinstance(param, Scalar)]
    facts |= {name: Fact(value, INT_MIN, INT_MAX) for name, value in zip(names, scalars, strict=True)}
    values = {name: fact.typical for name, fact in facts.items()}
    for d, extent in enumerate(function.returns[0].shape):
        n, known = extent.evaluate(values), all(facts[a.text].low == facts[a.text].high for a in extent.variables())
        facts[extent_symbol("grad", d)] = Fact(n, n, n) if known else Fact(n, 0, MAX_ELEMENTS)
    return compile_plan(differentiate(function, wanted, [0]), facts, target)


def _traced(kernel, signature, typical, constants):
    function = getattr(kernel, "__kgen_function__", kernel)
    parameters = dict(zip(function.__code__.co_varnames, parse_signature(signature), strict=False))
    arguments = [
        ScalarArgument(name, p.dtype.kind) if p.dims is None else TensorArgument(name, p.dtype, len(p.dims))
        for name, p in parameters.items()
    ]
    extents = {extent_symbol(name, d): dim for name, p in parameters.items() for d, dim in enumerate(p.dims or ())}
    literals = {symbol: dim for symbol, dim in extents.items() if isinstance(dim, int)}
    facts = {s: Fact(n, n, n) if s in literals else Fact(typical, 0, MAX_ELEMENTS) for s, n in extents.items()}
    return trace(function, arguments, constants, literals).function, facts


def shaders_of(kernel):
    return [dispatch.shader for dispatch in last_plan(kernel).dispatches()]
