"""Python at compile time, and the form of the IR that a trace gives."""

import functools
import math
import time
import types

import numpy as np
import pytest

import kgen as kg
from kgen.compiler.frontend import Builder, ScalarArgument, TensorArgument, constant_key, infer_arguments, trace
from kgen.ir.nodes import walk
from kgen.ir.verify import verify_function
from kgen.runtime import oracle
from tests.support.frontend_support import A, X, close, each, ints, run, same, traced


@kg.kernel
def doubled(x):
    *rest, c = kg.axes(x.ndim)
    return (2 * x[*rest, c]).order(*rest, c)


def test_ordinary_python():
    def horner(v, *coefficients, scale=1, **rest):
        return v * horner(v, *coefficients[1:]) + coefficients[0] * scale + len(rest) if coefficients else 0

    def kernel(*tensors, mode="a", weights=(1, 2)):
        axes = kg.axes(tensors[0].ndim)
        values = [w * doubled(t)[axes] for t, w in zip(tensors, weights, strict=True) if w]
        total = functools.reduce(kg.maximum, map(lambda v, k=3: v + k, values))
        options = {name: n for n, name in enumerate("ab")}
        assert [last := n for n in range(3)] and last == 2
        if mode == "b":
            return 0
        elif tensors[0].dtype == np.float32 and axes[0] not in axes[1:]:
            return horner(total, *[1, 2], **options, scale=math.prod(tensors[0].shape)).order(*reversed(axes))

    close(run(kernel, A, -A), ((np.maximum(2 * A, -4 * A) + 3) * 2 + 35 + 2).T)


def test_extents_are_pinned_only_by_use_at_compile_time():
    def symbolic(a):
        assert a.shape[0] < 100 and a.shape != (1, 1)
        return a[0, 0] * float(len(a)) ** -0.5 / math.prod(a.shape) + max(a.shape)

    assert traced(symbolic, A).pinned == {}
    close(run(symbolic, A), A[0, 0] / 5**0.5 / 35 + 7)
    assert traced(lambda a: 1 if a.shape[1] / 2 > 3 else 2, A).pinned == {"a.shape1": 7}
    assert traced(lambda a: math.sqrt(a.shape[0]), A).pinned == {"a.shape0": 5}
    assert run(lambda a: sum(a[0, c] * 0 + 1 for c in range(a.shape[1])) + a.shape[0].bit_length(), A) == 10


def test_equalities_are_asserts_of_two_sizes():
    def kernel(a, b):
        assert a.shape == b.shape and a.ndim == 2
        r, c = kg.axes(2)
        return (a[r, c] + b[r, c] + b[c, r]).order(r, c)

    conditions = [node.args[0] for node in traced(kernel, A, A).function.body.nodes if node.op == "assert"]
    assert {(c.op, *(arg.op for arg in c.args)) for c in conditions} == {("eq", "size", "size")}
    assert len(conditions) == 4


def test_the_form_of_the_ir():
    def kernel(a, b, unused):
        m, n, k = kg.axes(3)
        kg.exp(unused[m, k]).dtype  # noqa: B018
        product = a[m, k] * b[k, n].astype(kg.f16)
        result = (kg.sum(product, over=k) + kg.sum(a[m, k] * b[k, n].astype(kg.f16), over=k)).order(m, n)
        return result

    function = traced(kernel, A.astype(np.float16), A.T, A).function
    nodes = list(walk(function.body))
    (reduce,) = (node for node in nodes if node.op == "reduce")
    product = reduce.args[0]
    assert [(f.op, f.type, f.args[0].op, f.args[0].type) for f in product.args] == [
        ("cast", kg.f32, "load", kg.f16),
        ("cast", kg.f32, "cast", kg.f16),
    ]
    assert (product.name, reduce.attrs["over"][0].name, function.returns[0].name) == ("product", "k", "result")
    assert all(node.at for node in nodes) and "exp" not in {node.op for node in nodes}


def test_written_and_index_only():
    def kernel(out, ids, labels, starts):
        (i,) = kg.axes(1)
        for _ in range(starts[0]):
            out[ids[i] + 1] += labels[i] + out[labels[i]]

    wide = ints(0, dtype=np.int64)
    result = traced(kernel, X, wide, wide, wide)
    assert (result.written, result.index_only, result.single) == ({"out"}, {"ids", "starts"}, False)


SCALE = 2


def scaled(v):
    return v * SCALE


def test_rebinding_what_was_read_makes_a_trace_stale(monkeypatch):
    offset, settings = 1, types.ModuleType("settings")
    settings.gain = 3

    def kernel(x):
        return abs(scaled(x[0]) + offset) * settings.gain

    def rebind_the_closure():
        nonlocal offset
        offset += 1

    for change in (
        rebind_the_closure,
        lambda: setattr(settings, "gain", 4),
        lambda: monkeypatch.setitem(globals(), "SCALE", 3),
        lambda: monkeypatch.setattr(scaled, "__code__", doubled.__kgen_function__.__code__),
    ):
        result = traced(kernel, X)
        assert result.is_current()
        change()
        assert not result.is_current()


def test_an_inherited_builtin_method_leaves_the_trace_current():
    class Name(str):
        pass

    name = Name("abc")

    def bits(n):
        return n.bit_length()

    def kernel(x):
        total = x[0] * name.count("b")
        for n in range(3):
            total += bits(n)
        return total

    assert traced(kernel, X).is_current()


def test_constant_keys():
    def make(n):
        return lambda: n

    different = [1, 1.0, True, 0.0, -0.0, "1", (1,), (1.0,), None, kg.f32, np.float32, np.float32(1), make(1), make(2)]
    assert len(set(map(constant_key, different))) == len(different)
    assert len({constant_key((lambda v: v + 1, math.nan, doubled)) for _ in range(3)}) == 1
    for mutable in [], (1, {}), X, types.SimpleNamespace(), [].append:
        with pytest.raises(kg.CompileError, match="could change after the kernel is compiled"):
            constant_key(mutable)


def test_the_default_signature():
    def corner(w):
        return w[0, 0, 0]

    def kernel(alpha, x, w, any_rank):
        assert x.ndim == 1 or x.shape[2] > 0
        return alpha * x.get(0, 0, 0, 0) * corner(w), doubled(any_rank)

    assert infer_arguments(kernel, {}) == [
        ScalarArgument("alpha", "f", kg.f32),
        *(TensorArgument(name, kg.f32, rank) for name, rank in (("x", 4), ("w", 3), ("any_rank", 2))),
    ]


def test_the_builder_needs_no_source():
    b = Builder()
    a, scale = b.tensor("a", kg.f32, 2), b.scalar("scale", "f")
    r, c = b.axes.new_free(2)
    function = b.finish("built", ((a[r, c] * scale).order(r, c), b.reductions.reduce("sum", a[r, c], c).order(r)))
    verify_function(function)
    scaled, total = oracle.run(function, [A, 3.0])
    close(scaled, A * 3), close(total, A.sum(1))


def test_tracing_takes_linear_time():
    def kernel(x, n, *, size):
        v, count = x[0], n
        for k in [*range(size)]:
            for _ in range(n):
                v = v + k
            count = (count * 3 + 1) // 2
        return v, count

    def seconds(size):
        start = time.process_time()
        trace(kernel, [TensorArgument("x", kg.f32, 1), ScalarArgument("n", "i")], {"size": size}, {})
        return time.process_time() - start

    assert min(seconds(2000) for _ in range(2)) < 30 * min(seconds(200) for _ in range(3))


def test_the_remedies_for_sorted_and_a_key_agree_with_python():
    def by_hand(x):
        v, best = [x, 0.0, -1.0], x
        for item in v[1:]:
            best = item if abs(item) > abs(best) else best
        for _ in v:
            for n in range(len(v) - 1):
                if v[n + 1] < v[n]:
                    v[n], v[n + 1] = v[n + 1], v[n]
        return v[1] + 10 * best

    x = np.float32([1, -2, -0.5, 3])
    same(run(each, x, f=by_hand), np.float32([sorted([v, 0, -1])[1] + 10 * max(v, 0, -1, key=abs) for v in x]))
