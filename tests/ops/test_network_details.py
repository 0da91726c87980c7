"""What drawn inputs seldom reach: hard numbers, other types, state, outside judges, and bad arguments."""

import re

import gguf
import numpy as np
import pytest

import kgen as kg
from kgen import ops
from kgen.ops import normalising, products, rotary, scaled_attention
from tests.ops.test_network_ops import assert_within, simulator
from tests.support import network_answers as answers
from tests.support.devices import GPUS, open_device
from tests.support.spread import spread

CHECKS = {}


def on_devices(function):
    CHECKS[function.__name__] = function


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def f32(x):
    return np.array(x, np.float32)


def close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=2e-6)


@on_devices
def softmax_of_extremes():
    x = f32([[-100000, -100001], [0, -np.inf], [200, 0]])
    np.testing.assert_allclose(ops.softmax(x), [[0.7310586, 0.2689414], [1, 0], [1, 0]], rtol=2e-6, atol=1e-37)
    close(ops.log_softmax(x)[1:], [[0, -np.inf], [0, -200]])
    close(ops.log_softmax(f32([[0, -18], [3, 3]])), [[-np.exp(-18), -18], [-np.log(2)] * 2])


@on_devices
def norms_far_from_zero():
    close(ops.layer_norm(f32([10000, 10001, 10002, 10003]))[0], -1.341635)
    large = np.array([300, -300, 300, -300], np.float16)
    assert ops.layer_norm(large).tolist() == ops.rms_norm(large).tolist() == [1, -1, 1, -1]


@on_devices
def infinity_stays_in_its_row():
    a = np.ones((2, 17), np.float32)
    a[1] = np.inf
    assert ops.matmul(a, np.ones((17, 1), np.float32)).tolist() == [[17], [np.inf]]
    assert ops.gemm(a[:1], a[:1].T, f32([np.nan]), beta=0).tolist() == [[17]]


@on_devices
def integer_products():
    a, b = (np.round(40 * normal(*shape)).astype(np.int8) for shape in ((9, 33), (33, 10)))
    np.testing.assert_array_equal(ops.matmul(a, b), a @ b, strict=True)
    np.testing.assert_array_equal(ops.linear(a, b.T), a.astype(np.int32) @ b, strict=True)
    np.testing.assert_array_equal(ops.einsum("ij,jk", a > 50, b > 20), (a > 50) @ (b > 20), strict=True)


@on_devices
def padding_never_wins_a_pool():
    for lowest in np.float32(-np.inf), np.int8(-128), np.uint8(0):
        peak, index = ops.max_pool2d(np.full((1, 2, 2), lowest), 2, padding=1, return_indices=True)
        np.testing.assert_array_equal(peak, np.full((1, 2, 2), lowest), strict=True)
        assert index.ravel().tolist() == [0, 1, 2, 3]
    peak, index = ops.max_pool2d(f32([[[1, 9], [np.nan, 2]]]), 2, return_indices=True)
    assert np.isnan(peak.item()) and index.item() == 2


def check_attention(queries, keys, heads, causal=False):
    q, k, v = normal(1, heads, queries, 8), normal(1, 1, keys, 8), normal(1, 1, keys, 9)
    mask = normal(heads, queries, keys) > 0
    mask[0, 0], mask[-1, -1, : keys // 2] = False, False
    answer, bound, total = answers.attention(*[x.astype(np.float64) for x in (q, k, v)], mask, causal, None, 0)
    constants = scaled_attention._attention_constants(q.shape, k.shape, v.shape, mask.shape, causal)
    out, logsumexp = scaled_attention._attention(q, k, v, mask, **constants, logsumexp=True)
    assert_within(out, answer, bound, np.float32)
    assert not out[0, 0, 0].any()
    np.testing.assert_allclose(logsumexp, total, rtol=0, atol=1e-5)
    return constants["part"]


@on_devices
@np.errstate(all="ignore")
def attention_with_empty_rows():
    assert not check_attention(20, 30, 1, causal=True)


@on_devices
@np.errstate(all="ignore")
def attention_over_parts_of_the_keys():
    assert check_attention(3, 1100, 4)


@on_devices
@np.errstate(all="ignore")
def attention_of_one_query():
    check_attention(1, 32768, 2)


@on_devices
def batch_norm_updates_running_statistics():
    x = 3 * normal(4, 3, 5) + 1
    for place in np.array, kg.asarray:
        mean, variance = place(f32([0, 1, 2])), place(f32([1, 1, 1]))
        ops.batch_norm(place(x), mean, variance, training=True, momentum=0.25)
        close(np.asarray(mean), 0.75 * np.arange(3) + 0.25 * x.mean((0, 2), np.float64))
        close(np.asarray(variance), 0.75 + 0.25 * x.var((0, 2), np.float64, ddof=1))


@on_devices
def q8_is_ggufs_bit_for_bit():
    # Halves make exact ties common, and so does a peak of 127.
    w = np.concatenate([normal(40, 96), normal(40, 96, dtype=np.float16), 1e-6 * normal(2, 96), np.zeros((2, 96))])
    w[-1, :32] = 127, *np.arange(-15, 16) + 0.5
    w = f32(w)
    quants, scales = ops.quantize_q8(w)
    blocks = gguf.quantize(w, gguf.GGMLQuantizationType.Q8_0).reshape(-1, 3, 34)
    np.testing.assert_array_equal(quants, blocks[..., 2:].view(np.int8).reshape(w.shape), strict=True)
    np.testing.assert_array_equal(scales, np.abs(w).reshape(-1, 3, 32).max(2) / 127, strict=True)
    np.testing.assert_array_equal(ops.dequantize_q8(quants, scales), quants * scales.repeat(32, 1), strict=True)


@on_devices
def gguf_blocks_are_read_as_stored():
    # The smallest rows have scales that are f16 denormals.
    w = normal(2, 5, 96) * f32([1, 1e-3, 1e-5, 0, 1e4])[:, None]
    for kind in gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.Q4_0:
        blocks = gguf.quantize(w, kind)
        np.testing.assert_array_equal(ops.dequantize_gguf(blocks, kind), gguf.dequantize(blocks, kind), strict=True)


@on_devices
def losses_of_extremes():
    logits = f32([-200, 200, 0])
    close(ops.binary_cross_entropy_with_logits(logits, f32([1, 0, 1]), reduction="none"), [200, 200, np.log(2)])
    close(ops.cross_entropy(f32([[0, -np.inf, -1000], [np.nan, 0, 0]]), [2, -100]), 1000)
    with pytest.raises(kg.BoundsError):
        ops.cross_entropy(f32([[0, 1, 2], [0, 1, 2]]), [0, 3])


@pytest.mark.parametrize("name", CHECKS)
def test_on_the_oracle(name):
    with open_device("cpu"):
        CHECKS[name]()


@pytest.mark.parametrize("name", CHECKS)
def test_in_the_simulator(name):
    with simulator():
        CHECKS[name]()


@pytest.mark.parametrize(("name", "api", "profile"), spread(CHECKS, GPUS))
def test_on_a_gpu(name, api, profile):
    with open_device(api, profile):
        CHECKS[name]()


@pytest.fixture
def oracle():
    with open_device("cpu"):
        yield


@np.errstate(all="ignore")
@pytest.mark.driver
def test_causal_attention_over_parts_of_the_keys():
    with open_device("vulkan"):
        assert check_attention(1030, 1100, 1, causal=True)


@pytest.mark.parametrize("n", [1, 2 * 3 * 5 * 7 * 11, 4096, 47_017])
def test_complex_numbers_of_any_length(oracle, n):
    x = normal(n, 2, 2).view(np.complex64)[..., 0]
    for ours, theirs in (ops.fft, np.fft.fft), (ops.ifft, np.fft.ifft):
        got, answer = ours(x, 0), theirs(x.astype(np.complex128), axis=0)
        assert got.dtype == np.complex64 and got.shape == x.shape
        assert np.linalg.norm(got - answer) <= 4 * (np.log2(n) + 2) * answers.U * np.linalg.norm(answer)


def test_dropout_draws_afresh_unless_seeded(oracle):
    x = np.ones(4000, np.float32)
    first = ops.dropout(x, 0.25)
    assert abs((first == 0).mean() - 0.25) < 0.05
    assert (first != ops.dropout(x, 0.25)).any()
    assert (ops.dropout(x, training=False) == x).all()


def test_new_lengths_and_scalars_share_compilations():
    for kernel, call in [
        (products._matmul, lambda n: ops.matmul(normal(n, 2, 3), normal(1, 3, 2))),
        (normalising._row_norm, lambda n: ops.layer_norm(normal(n, 8), eps=1 / n)),
        (rotary._rope, lambda n: ops.rope(normal(1, 8), offset=n)),
        (
            scaled_attention._attention,
            lambda n: ops.attention(normal(1, 2, 1, 8), normal(1, 2, n, 8), normal(1, 2, n, 8)),
        ),
    ]:
        kernel.cache_clear()
        with simulator():
            for n in range(2, 12):
                call(n)
        assert kernel.cache_info().misses <= 2


def z(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


QKV, IMAGE = z(1, 2, 3, 4), z(1, 4, 5, 5)
MISTAKES = [
    ("matmul", (z(2, 3), z(4, 5)), "a has 3 columns, but b has 4 rows"),
    ("matmul", (z(2, 1), z(4, 5)), "a has 1 columns, but b has 4 rows"),
    ("matmul", (z(2, 2, 3), z(3, 3, 5)), "do not broadcast"),
    ("matmul", (2.0, z(3)), "at least one dimension"),
    ("gemm", (z(2, 3), z(3, 5), z(2)), "c has the shape (2,), which does not broadcast to (2, 5)"),
    ("gemm", (z(3), z(3, 5), z(5)), "must be matrices"),
    ("gemm", (z(2, 3), z(3, 5), None, "2"), "alpha must be a number"),
    ("linear", (z(2, 3), z(5, 4)), "x has 3 features, but weight takes 4"),
    ("linear", (z(2, 3), z(5, 3), z(1, 5)), "bias must have the shape (5,), not (1, 5)"),
    ("einsum", ("ij,jk", z(2, 3), z(4, 5)), "the letter j stands for both 3 and 4"),
    ("einsum", ("ii", z(3, 1)), "the letter i stands for both 3 and 1"),
    ("einsum", ("i.j", z(2, 3)), "cannot be read at column 2"),
    ("einsum", ("ij,jk", z(2, 3)), "terms for 2 operands, but 1 are given"),
    ("einsum", ("i", z(2, 3)), "does not fit operand 0"),
    ("einsum", ("ij->k", z(2, 3)), "the letter k and no operand does"),
    ("einsum", ("ij->ii", z(2, 3)), "the letter i twice"),
    ("einsum", ("...j->j", z(2, 3)), "lacks the ..."),
    ("conv2d", (IMAGE, z(2, 3, 3, 3)), "x has 4 channels, but w takes 3"),
    ("conv2d", (IMAGE, z(3, 2, 3, 3), None, 1, 0, 1, 2), "3 filters, which do not divide into 2 groups"),
    ("conv2d", (IMAGE, z(2, 4, 6, 3)), "the window spans 6, but the padded image only 5"),
    ("conv2d", (IMAGE, z(2, 4, 3, 3), None, 0), "stride must be at least 1"),
    ("conv2d", (IMAGE, z(2, 4, 3, 3), None, 1.5), "stride must be an integer"),
    ("conv2d", (IMAGE, z(2, 4, 3, 3), None, 1, [1, 1, 1]), "padding must be one integer or 2"),
    ("conv2d", (IMAGE, z(2, 4, 3, 3), None, 2, "same"), "needs a stride of 1"),
    ("conv2d", (IMAGE, z(2, 4, 3, 3), z(3)), "bias must have the shape (2,)"),
    ("conv1d", (IMAGE, z(2, 4, 3)), "x must have 3 dimensions"),
    ("conv_transpose2d", (IMAGE, z(4, 2, 3, 3), None, 2, 0, 2), "output_padding must be less"),
    ("fold", (z(1, 4, 5), 3, 2), "x has 5 patches, but the image has 2 x 2"),
    ("max_pool2d", (IMAGE, 2, None, 2), "at most half of kernel_size"),
    ("avg_pool2d", (z(5, 5), 2), "x must have 4 dimensions"),
    ("attention", (z(3, 4), z(3, 4), z(3, 4)), "[batch, heads, length, width]"),
    ("attention", (z(1, 3, 3, 4), QKV, QKV), "q has 3 heads, which is no multiple of k's 2"),
    ("attention", (QKV, QKV, z(1, 2, 5, 4)), "k and v may differ only in width"),
    ("attention", (QKV, QKV, QKV, z(3, 2)), "mask has the shape (3, 2)"),
    ("attention", (QKV, QKV, QKV, z(3, 3, dtype=np.int32)), "mask must hold bools or floats"),
    ("rope", (z(3, 5),), "an even width"),
    ("rope", (z(3, 4), z(3, 4), z(3, 4)), "4 angles do not fit a width of 4"),
    ("softmax", (z(3), 1), "axis 1 is out of range"),
    ("layer_norm", (z(2, 3), None, z(4)), "bias must have the shape (3,), not (4,)"),
    ("batch_norm", (IMAGE,), "running_mean and running_var must both be given"),
    ("batch_norm", (z(1, 3), None, None, None, None, True), "more than one value a channel"),
    ("dropout", (z(3), 1.5), "p must be from 0 to 1"),
    ("quantize_q8", (z(2, 33),), "multiples of 32"),
    ("matmul_q8", (z(64), z(2, 64, dtype=np.int8), z(2, 3)), "one scale for each 32"),
    ("matmul_gguf", (z(64), z(2, 34, dtype=np.uint8), "Q8_0"), "x has 64 features, but the weights take 32"),
    ("matmul_gguf", (z(32), z(2, 34, dtype=np.uint8), "Q4_0"), "not whole Q4_0 blocks"),
    ("dequantize_gguf", (z(2, 34, dtype=np.uint8), "Q5_K"), "kind must be"),
    ("fft", (z(8),), "must be complex, or pairs"),
    ("ifft", (z(0, 2),), "no points"),
    ("mse_loss", (z(2), z(3)), "do not broadcast"),
    ("mse_loss", (z(2), z(2), "average"), "reduction must be one of"),
    ("cross_entropy", (z(2, 3), [0, 1, 2]), "must have the shape (2,), not (3,)"),
    ("binary_cross_entropy_with_logits", (z(2, 1), z(2)), "input has the shape (2, 1), but target (2,)"),
]


@pytest.mark.parametrize(("name", "args", "message"), MISTAKES, ids=[f"{m[0]}-{n}" for n, m in enumerate(MISTAKES)])
def test_a_mistake_is_named_in_the_ops_terms_at_the_callers_line(oracle, name, args, message):
    with pytest.raises(kg.ShapeError, match=f"^{name}: .*{re.escape(message)}") as caught:
        getattr(ops, name)(*args)
    assert caught.value.at.file == __file__
