"""Traces a plain function and runs it on the oracle, with no kernel and no device."""

import collections

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import kgen as kg
from kgen.compiler.frontend import ScalarArgument, TensorArgument, trace
from kgen.compiler.frontend.promotion import as_dtype
from kgen.ir.nodes import walk
from kgen.ir.tensor import extent_symbol
from kgen.ir.verify import verify_function
from kgen.runtime import oracle

RNG = np.random.default_rng(0)
X = RNG.standard_normal(11).astype(np.float32)
A = RNG.standard_normal((5, 7)).astype(np.float32)


def traced(fn, *args, **constants):
    arguments, extents = [], {}
    for name, arg in zip([*fn.__code__.co_varnames[: fn.__code__.co_argcount], "p", "q", "r"], args, strict=False):
        if isinstance(arg, np.ndarray):
            arguments.append(TensorArgument(name, as_dtype(arg.dtype), arg.ndim))
            extents.update((extent_symbol(name, n), size) for n, size in enumerate(arg.shape))
        elif isinstance(arg, np.generic):
            arguments.append(ScalarArgument(name, "f" if arg.dtype.kind == "f" else "i", as_dtype(arg.dtype)))
        else:
            arguments.append(ScalarArgument(name, type(arg).__name__[0]))
    result = trace(fn, arguments, constants, extents)
    verify_function(result.function)
    return result


def run(fn, *args, chunk=3, **constants):
    result = traced(fn, *args, **constants)
    outputs = oracle.run(result.function, args, chunk)
    return outputs[0] if result.single else outputs


def ops(fn, *args, **constants):
    return collections.Counter(node.op for node in walk(traced(fn, *args, **constants).function.body))


def each(*tensors, f):
    (i,) = kg.axes(1)
    return f(*(x[i] if isinstance(x, kg.Tensor) else x for x in tensors)).order(i)


def same(got, want, dtype=None):
    assert_array_equal(got, want)
    assert got.dtype == (dtype or np.asarray(want).dtype)


def close(got, want):
    assert_allclose(got, want, rtol=2e-5, atol=2e-6)


def ints(*values, dtype=np.int32):
    return np.array(values, dtype)
