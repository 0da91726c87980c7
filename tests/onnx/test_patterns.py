"""Patterns become ops where that keeps the answer, and stay as they are written where it would not."""

import numpy as np
import pytest

import kgen as kg
from kgen import ops
from tests.support.onnx_models import agrees_with_onnx_runtime, model_of, normal, saved

LOWEST = float(np.finfo(np.float32).min)
CAUSAL = np.tril(np.ones((5, 5), bool))
ONE_ROW_HIDDEN = CAUSAL & (np.arange(5) != 2)[:, None]
CONSTANTS = {
    "zero": 0.0, "one": 1.0, "two": 2.0, "three": 3.0, "half": 0.5, "root2": 2**0.5, "eps": 1e-3, "lowest": LOWEST,
    "low": -1e4, "cubic": 0.044715, "tanh_scale": (2 / np.pi) ** 0.5, "minus_inf": -np.inf,
    "last": [-1], "middle": [1], "gain": normal(8), "shift": normal(8) + 1, "table": normal(5, 8),
    "causal": CAUSAL, "holed": ONE_ROW_HIDDEN, "hidden": ~ONE_ROW_HIDDEN,
    "padding": np.float32([[0, 0, 0, LOWEST, LOWEST], [LOWEST] * 5]).reshape(2, 1, 1, 5),
    "left_padding": np.float32([-1e4, 0, 0, 0, 0]), "heads": normal(3, 5, 5), "wide": normal(4, 2, 3, 5, 5),
    "flat": [6, 5, -1], "split": [2, 3, 5, 5],
}  # fmt: skip


@pytest.fixture
def ops_called(tmp_path, monkeypatch, on_the_oracle):
    """Checks a graph's body against ONNX Runtime, and gives which of the fused ops it called."""

    def run(body, **inputs):
        called = set()
        for name in "attention", "layer_norm", "rms_norm", "gelu":
            op = getattr(ops, name)
            monkeypatch.setattr(ops, name, lambda *a, name=name, op=op, **k: called.add(name) or op(*a, **k))
        declared = ", ".join(f"float{list(x.shape)} {name}" for name, x in inputs.items())
        model = model_of(f"g({declared}) => (float y) {{ {body} }}", **CONSTANTS)
        model.graph.output[0].type.tensor_type.ClearField("shape")
        agrees_with_onnx_runtime(saved(model, tmp_path), inputs)
        return called

    return run


@pytest.mark.parametrize(
    ("scores", "is_fused"),
    [
        ("s = Div(r, two)", True),
        ("a = Mul(half, r) s = Add(padding, a)", True),
        ("a = Add(r, heads) b = Add(a, padding) s = Mul(b, half)", True),
        ("s = Where(holed, r, lowest)", True),
        ("s = Where(hidden, low, r)", True),
        ("a = Where(causal, r, lowest) s = Add(a, left_padding)", True),
        ("a = Add(r, padding) b = Add(a, padding) s = Max(b, lowest)", True),
        ("a = Cast<to=1>(r) s = Add(a, one)", True),
        # A fill of -10000 and then a mask of -10000 let a padded query see later keys.
        ("a = Where(causal, r, low) s = Add(a, left_padding)", False),
        ("s = Where(causal, r, zero)", False),
        ("s = Mul(r, heads)", False),
        ("s = Max(r, zero)", False),
        ("s = Add(r, wide)", False),
        ("s = Div(two, r)", False),
        ("a = Cast<to=6>(r) s = Cast<to=1>(a)", False),
    ],
)
def test_attention(ops_called, scores, is_fused):
    body = f"t = Transpose<perm=[0,1,3,2]>(k) r = MatMul(q, t) {scores} p = Softmax(s) y = MatMul(p, v)"
    called = ops_called(body, q=normal(2, 3, 5, 8), k=normal(2, 3, 5, 8)[::-1].copy(), v=normal(2, 3, 5, 4))
    assert called == ({"attention"} if is_fused else set())


@pytest.mark.parametrize(
    ("q", "k", "v"),
    [((5, 8), (8, 7), (7, 4)), ((3, 5, 8), (8, 7), (3, 7, 4)), ((2, 2, 3, 5, 8), (2, 2, 1, 8, 7), (2, 2, 1, 7, 4))],
)
def test_attention_at_other_ranks(ops_called, q, k, v):
    body = "r = MatMul(q, k) s = Add(r, bias) p = Softmax(s) y = MatMul(p, v)"
    assert ops_called(body, q=normal(*q), k=normal(*k), v=normal(*v), bias=normal(*q[:-2], 1, 7)) == {"attention"}


def test_attention_whose_heads_are_part_of_the_batch(ops_called):
    body = """r = MatMul(q, k) a = Reshape(r, split) b = Add(a, padding) s = Reshape(b, flat) p = Softmax(s)
        y = MatMul(p, v)"""
    assert ops_called(body, q=normal(6, 5, 8), k=normal(6, 8, 5), v=normal(6, 5, 4)) == {"attention"}


def test_attention_with_a_bias_for_each_head_and_a_reshape_after_its_softmax(ops_called):
    body = """r = MatMul(q, k) t = Add(r, slopes) a = Reshape(t, split) s = Add(a, padding) p = Softmax(s)
        w = Reshape(p, flat) y = MatMul(w, v)"""
    inputs = {"q": normal(6, 5, 8), "k": normal(6, 8, 5), "v": normal(6, 5, 4), "slopes": normal(6, 1, 5)}
    assert ops_called(body, **inputs) == {"attention"}


def test_attention_that_zeroes_a_row_with_no_keys(ops_called):
    body = """a = Mul(q, half) b = Mul(k, half) r = MatMul(a, b) m = Where(holed, zero, minus_inf) s = Add(r, m)
        p = Softmax(s) n = IsNaN(p) w = Where(n, zero, p) y = MatMul(w, v)"""
    assert ops_called(body, q=normal(1, 2, 5, 8), k=normal(1, 2, 8, 5), v=normal(1, 2, 5, 4)) == {"attention"}


def test_a_softmax_over_the_queries_is_no_attention(ops_called):
    body = "r = MatMul(q, k) p = Softmax<axis=1>(r) y = MatMul(p, v)"
    assert not ops_called(body, q=normal(2, 5, 8), k=normal(2, 8, 5), v=normal(2, 5, 4))


CENTRED = "m = ReduceMean(x, {0}) d = Sub(x, m) q = Pow(d, two) v = ReduceMean(q, {1}) e = Add(v, eps) r = Sqrt(e)"
SQUARED = "q = Mul(x, x) v = ReduceMean(q, {0}) e = Add(eps, v) r = Sqrt(e) i = Reciprocal(r) n = Mul(i, x)"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (CENTRED.format("last", "last") + " n = Div(d, r) g = Mul(gain, n) y = Add(g, shift)", "layer_norm"),
        (CENTRED.format("last", "last") + " n = Div(d, r) g = Mul(n, table) y = Add(g, d)", "layer_norm"),
        (CENTRED.format("middle", "middle") + " n = Div(d, r) y = Mul(n, gain)", None),
        (CENTRED.format("middle", "last") + " y = Div(d, r)", None),
        (SQUARED.format("last") + " y = Mul(n, gain)", "rms_norm"),
        (SQUARED.format("middle") + " y = Mul(n, gain)", None),
        ("a = Div(x, root2) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)", "gelu"),
        ("a = Div(x, root2) b = Erf(a) c = Add(one, b) d = Mul(half, c) y = Mul(x, d)", "gelu"),
        ("a = Div(x, two) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)", None),
        (
            """a = Pow(x, three) b = Mul(a, cubic) c = Add(x, b) d = Mul(c, tanh_scale) t = Tanh(d) u = Add(t, one)
            h = Mul(x, half) y = Mul(h, u)""",
            "gelu",
        ),
    ],
)
def test_norms_and_gelu(ops_called, body, expected):
    assert ops_called(body, x=normal(2, 5, 8)) == ({expected} if expected else set())


def test_an_exported_atan2_is_zero_at_the_origin(tmp_path, on_the_oracle):
    text = """g(float[5] y, float[5] x) => (float[5] z) { s = Div(y, x) a = Atan(s) up = Greater(y, zero)
        p = Add(a, pi) m = Sub(a, pi) turned = Where(up, p, m) left = Less(x, zero) z = Where(left, turned, a) }"""
    y, x = np.float32([[0, 1, -2, 3, -1], [0, 2, -1, -1, 0]])
    model = kg.load_onnx(saved(model_of(text, zero=0.0, pi=np.pi), tmp_path))
    np.testing.assert_allclose(model(y, x), np.arctan2(y, x), rtol=1e-6)
