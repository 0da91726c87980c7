"""Hypothesis strategies for the network ops: each draws a call, with its float64 answer and its bound."""

import dataclasses
import math
import random
import zlib
from collections.abc import Callable

import ml_dtypes
import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

import kgen as kg
from kgen import ops
from tests.support import network_answers as answers
from tests.support.network_answers import U, blocked, products

FLOATS = [np.float32, np.float32, np.float16, ml_dtypes.bfloat16]
CASES = {}


def half_ulp(dtype):
    return float(ml_dtypes.finfo(dtype).eps) / 2


@dataclasses.dataclass
class Input:
    """A view that is taken on the device, so that the op meets its strides."""

    base: np.ndarray
    view: Callable = lambda x, _: x

    @property
    def wide(self):
        return self.view(self.base, np).astype(bool if self.base.dtype == bool else np.float64)

    def resident(self):
        return self.view(kg.asarray(self.base), ops)


@dataclasses.dataclass
class Case:
    op: str
    args: tuple
    keywords: dict
    answer: np.ndarray
    bound: np.ndarray | float
    dtype: type
    is_product: bool = False


class Drawer:
    """With `full`, nothing is empty and most extents cross a tile: the few cases that a GPU gets should count."""

    def __init__(self, draw, full, salt):
        seed = draw(st.integers(0, 2**32)) + zlib.crc32(salt.encode())
        self.draw, self.full, self.random, self.values = draw, full, random.Random(seed), np.random.default_rng(seed)
        self.dtype = self.pick(*FLOATS)

    def pick(self, *choices):
        return self.random.choice(choices) if self.full else self.draw(st.sampled_from(choices))

    def flag(self):
        return self.pick(False, True)

    def extent(self, most, least=0):
        if self.full:
            return self.random.randint(max(least, (most + 3) // 4), most)
        return self.pick(*[n for n in (2, 1, 3, 0, 5, 8, 17, most // 2, most - 1, most) if least <= n <= most])

    def shape(self, most_rank, most=3):
        return tuple(self.extent(most) for _ in range(self.pick(*range(most_rank + 1))))

    def several(self, count, most, least=1):
        return tuple(self.pick(*range(least, most + 1)) for _ in range(count))

    def shrunk(self, shape):
        """A shape that broadcasts to `shape`."""
        return tuple(self.pick(n, n, 1) for n in shape[self.pick(0, 0, *range(len(shape) + 1)) :])

    def tensor(self, *shape, fill=None):
        layout = self.pick("dense", "dense", "transposed", "sliced", "broadcast") if shape else "dense"
        stored, view = {
            "dense": (shape, lambda x, _: x),
            "transposed": (shape[::-1], lambda x, _: x.T),
            "sliced": ((*shape[:-1], 2 * sum(shape[-1:]) + 1), lambda x, _: x[..., 1::2][::-1]),
            "broadcast": ((1, *shape[1:]), lambda x, library: library.broadcast_to(x, shape)),
        }[layout]
        return Input(np.asarray(fill(stored) if fill else self.values.standard_normal(stored).astype(self.dtype)), view)

    def shares(self, *shape):
        """From 0 to 1, with some at exactly 0."""
        return self.tensor(*shape, fill=lambda s: np.maximum(self.values.uniform(-0.2, 1, s), 0).astype(self.dtype))

    def maybe(self, *shape):
        return self.tensor(*shape) if self.flag() else None

    def case(self, op, args, keywords, answer, bound, **rest):
        return Case(op, args, keywords, answer, bound, **{"dtype": self.dtype, **rest})


def case(function):
    @st.composite
    def strategy(draw, full, salt):
        with np.errstate(all="ignore"):
            return function(Drawer(draw, full, function.__name__ + salt))

    CASES[function.__name__] = strategy


def wide(given, default):
    return np.asarray(default, np.float64) if given is None else given.wide


@case
def matmul(d):
    batch, m, k, n = d.shape(2), d.extent(140), d.extent(70), d.extent(140)
    a = d.tensor(*d.pick(*[(*d.shrunk(batch), m, k)] * 3, (k,)))
    b = d.tensor(*d.pick(*[(*d.shrunk(batch), k, n)] * 3, (k,)))
    return d.case("matmul", (a, b), {}, *products(np.matmul, k, a.wide, b.wide), is_product=True)


@case
def gemm(d):
    m, k, n, trans_a, trans_b = d.extent(140), d.extent(70), d.extent(70), d.flag(), d.flag()
    a, b = d.tensor(*(m, k)[:: -1 if trans_a else 1]), d.tensor(*(k, n)[:: -1 if trans_b else 1])
    c, alpha, beta = d.maybe(*d.shrunk((m, n))), d.pick(1, -0.75), d.pick(1, 0, 2.5)
    left, right = a.wide.T if trans_a else a.wide, b.wide.T if trans_b else b.wide
    expected = products(lambda a, b, c: a @ b + c, k + 1, alpha * left, right, beta * wide(c, 0))
    return d.case("gemm", (a, b, c, alpha, beta, trans_a, trans_b), {}, *expected, is_product=True)


@case
def linear(d):
    k, n = d.extent(300), d.extent(70)
    x, w, bias = d.tensor(*d.shape(2, 12), k), d.tensor(n, k), d.maybe(n)
    expected = products(lambda x, w, b: x @ w.T + b, k + 1, x.wide, w.wide, wide(bias, 0))
    return d.case("linear", (x, w, bias), {}, *expected, is_product=True)


@case
def einsum(d):
    extents, hidden = {"i": d.extent(20), "j": d.extent(20), "k": d.extent(12), "B": d.extent(3)}, d.shape(2, 2)
    terms, operands = [], []
    for _ in range(d.pick(2, 1, 2, 3, 4)):
        letters = [d.pick(*extents) for _ in range(d.pick(2, 0, 1, 2, 3))]
        own = {letter: d.pick(extent, extent, extent, 1) for letter, extent in extents.items()}
        shape = [own[letter] for letter in letters]
        if d.flag():
            place = d.pick(*range(len(letters) + 1))
            letters[place:place], shape[place:place] = ["..."], d.shrunk(hidden)
        terms.append("".join(letters))
        operands.append(d.tensor(*shape))
    equation = ", ".join(terms)
    if d.flag():
        kept = [letter for letter in (*extents, "...") if letter == "..." or (letter in equation and d.flag())]
        equation += "->" + "".join(d.random.sample(kept, len(kept)))
    values = [x.wide for x in operands]
    count = np.max(np.einsum(equation, *map(np.ones_like, values)), initial=0)
    rounded = 2 * (len(operands) - 1) * half_ulp(d.dtype)
    size = np.einsum(equation, *map(np.abs, values))
    smallest = count * float(ml_dtypes.finfo(d.dtype).smallest_subnormal) * 5 ** len(operands)
    bound = ((count + 2) * U + rounded) * size + smallest
    return d.case("einsum", (equation, *operands), {}, np.einsum(equation, *values), bound)


def convolution(d, rank):
    groups, size, stride, dilation = d.pick(1, 1, 2, 3), d.several(rank, 3), d.several(rank, 3), d.several(rank, 2)
    spans = [(k - 1) * step for k, step in zip(size, dilation, strict=True)]
    padding = d.pick(d.several(rank, 2, 0), 1, "valid", "same")
    if padding == "same":
        stride, pads = (1,) * rank, [(span // 2, span - span // 2) for span in spans]
    else:
        pads = [(p, p) for p in np.broadcast_to(0 if padding == "valid" else padding, rank)]
    image = [max(span + 1 - sum(p), 1) + d.extent((60, 14, 5)[rank - 1]) for span, p in zip(spans, pads, strict=True)]
    depth, filters, batched = d.pick(1, d.extent(6)), groups * d.pick(1, *[d.extent(20)] * 2), d.pick(True, True, False)
    x, w = d.tensor(*[d.extent(3)] * batched, depth * groups, *image), d.tensor(filters, depth, *size)
    bias = d.maybe(filters)

    def formula(x, w, bias):
        out = answers.conv(x if batched else x[None], w, bias, stride, pads, dilation, groups)
        return out if batched else out[0]

    expected = products(formula, depth * math.prod(size) + 1, x.wide, w.wide, wide(bias, [0]))
    return d.case(f"conv{rank}d", (x, w, bias, stride, padding, dilation, groups), {}, *expected, is_product=True)


@case
def conv1d(d):
    return convolution(d, 1)


@case
def conv2d(d):
    return convolution(d, 2)


@case
def conv3d(d):
    return convolution(d, 3)


@case
def conv_transpose2d(d):
    groups, size, stride, padding = d.pick(1, 2), d.several(2, 4), d.several(2, 3), d.several(2, 3, 0)
    dilation, image = (d.pick(1, 1, 2), d.pick(1, 1, 3)), (d.extent(9, 1), d.extent(9, 1))
    extra = tuple(d.pick(*range(max(pair))) for pair in zip(stride, dilation, strict=True))
    assume(all((image[n] - 1) * stride[n] + dilation[n] * (size[n] - 1) + extra[n] >= 2 * padding[n] for n in (0, 1)))
    channels, filters = groups * d.extent(6), d.extent(10)
    x, w, bias = d.tensor(d.extent(2), channels, *image), d.tensor(channels, filters, *size), d.maybe(filters * groups)
    settings = stride, padding, extra, groups, dilation
    operands = x.wide, w.wide, wide(bias, [0])
    expected = products(lambda *t: answers.conv_transpose(*t, *settings), channels * math.prod(size) + 1, *operands)
    return d.case("conv_transpose2d", (x, w, bias, *settings), {}, *expected, is_product=True)


def patch_grid(d):
    size, dilation, padding, stride = d.several(2, 3), d.several(2, 2), d.several(2, 2, 0), d.several(2, 3)
    image = [max((size[n] - 1) * dilation[n] + 1 - 2 * padding[n], 1) + d.extent(12) for n in (0, 1)]
    lead = (*[d.extent(3)] * d.flag(), d.extent(4))
    x = d.tensor(*lead, *image)
    seen = answers.patches(answers.padded(x.wide, [(p, p) for p in padding]), size, stride, dilation)
    columns = (*lead[:-1], lead[-1] * math.prod(size), math.prod(seen.shape[-4:-2]))
    return x, np.moveaxis(seen, (-2, -1), (-4, -3)), columns, (size, dilation, padding, stride)


@case
def unfold(d):
    x, seen, columns, settings = patch_grid(d)
    return d.case("unfold", (x, *settings), {}, seen.reshape(columns), 0)


@case
def fold(d):
    x, seen, columns, (size, dilation, padding, stride) = patch_grid(d)
    given, image = d.tensor(*columns), x.wide.shape[-2:]
    pieces = np.moveaxis(given.wide.reshape(seen.shape), (-4, -3), (-2, -1))
    answer, total = (answers.stamped(p, image, stride, padding, dilation) for p in (pieces, np.abs(pieces)))
    return d.case("fold", (given, image, size, dilation, padding, stride), {}, answer, blocked(9) * total)


def pool(d, dilation):
    size, stride, ceil_mode = d.several(2, 4), d.pick(None, d.several(2, 3)), d.flag()
    padding = tuple(d.pick(*range(k // 2 + 1)) for k in size)
    image = [(size[n] - 1) * dilation[n] + 1 + d.extent(9) for n in (0, 1)]
    x = d.tensor(*[d.extent(2)] * d.flag(), d.extent(5), *image)
    windows = list(answers.pool_windows(image, size, stride or size, padding, dilation, ceil_mode))
    return x, windows, {"kernel_size": size, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}


@case
def max_pool2d(d):
    dilation = d.several(2, 2)
    x, windows, keywords = pool(d, dilation)
    peak = answers.pooled(x.wide, windows, lambda values, *_: values.max(-1))
    if d.flag():
        return d.case("max_pool2d", (x,), keywords | {"dilation": dilation}, peak, 0)
    first = answers.pooled(x.wide, windows, lambda values, flat, *_: flat[values.argmax(-1)])
    return d.case("max_pool2d", (x,), keywords | {"dilation": dilation, "return_indices": True}, (peak, first), 0)


@case
def avg_pool2d(d):
    x, windows, keywords = pool(d, (1, 1))
    with_padding, divisor = d.flag(), d.pick(None, None, 3)
    ends = np.add(x.wide.shape[-2:], keywords["padding"])

    def mean(values, flat, rows, columns):
        count = sum(rows < ends[0]) * sum(columns < ends[1]) if with_padding else len(flat)
        return values.sum(-1) / (divisor or count)

    answer, size = (answers.pooled(values, windows, mean) for values in (x.wide, np.abs(x.wide)))
    keywords |= {"count_include_pad": with_padding, "divisor_override": divisor}
    return d.case("avg_pool2d", (x,), keywords, answer, blocked(16) * size)


@case
def attention(d):
    batch, heads, sharing, width = d.extent(2), d.extent(2), d.pick(1, 1, 2, 4), d.pick(16, d.extent(40))
    queries, keys = d.pick((d.extent(80), d.extent(150)), (d.extent(80), d.extent(150)), (d.extent(9), 1100))
    q, k = d.tensor(batch, heads * sharing, queries, width), d.tensor(batch, heads, keys, width)
    v, shape = d.tensor(batch, heads, keys, d.pick(width, d.extent(40))), d.shrunk((*q.wide.shape[:3], keys))

    def additive(shape):
        return np.where(d.values.random(shape) < 0.3, -np.inf, d.values.standard_normal(shape)).astype(d.dtype)

    fill = d.pick(None, additive, lambda shape: d.values.random(shape) < 0.7)
    mask, causal, scale = fill and d.tensor(*shape, fill=fill), d.flag(), d.pick(None, 0.3)
    rounding = half_ulp(d.dtype) * (d.dtype != np.float32)
    answer, bound, _ = answers.attention(q.wide, k.wide, v.wide, mask and mask.wide, causal, scale, rounding)
    return d.case("attention", (q, k, v, mask, causal, scale), {}, answer, bound)


@case
def rope(d):
    rows, pairs, interleaved = (*d.shape(2), d.extent(40)), d.extent(24), d.flag()
    if d.flag():
        x, shape = d.tensor(*rows, 2 * pairs + d.pick(0, 0, 3)), (*d.shrunk(rows), pairs)
        cos, sin = d.shares(*shape), d.shares(*shape)
        answer, size = answers.rotated(x.wide, cos.wide, sin.wide, interleaved)
        return d.case("rope", (x, cos, sin), {"interleaved": interleaved}, answer, 4 * U * size)
    x, offset, base = d.tensor(*rows, 2 * pairs), d.pick(0, 7, 30_000), d.pick(10000.0, 500_000)
    place = np.arange(rows[-1])[:, None] + offset
    angle = place * float(base) ** (-np.arange(pairs) / max(pairs, 1))
    answer, size = answers.rotated(x.wide, np.cos(angle), np.sin(angle), interleaved)
    keywords = {"offset": offset, "base": base, "interleaved": interleaved}
    return d.case("rope", (x,), keywords, answer, 8 * (1 + place) * U * size)


def rows_along(d, most):
    before, after = d.shape(2), d.shape(1, 5)
    return d.tensor(*before, d.extent(most), *after), len(before) - d.flag() * (len(before) + len(after) + 1)


@case
def softmax(d):
    x, axis = rows_along(d, d.pick(70, 5000))
    answer = np.exp(answers.log_softmax(x.wide, axis))
    return d.case("softmax", (x, axis), {}, answer, answers.softmax_bound(x.wide, axis) * answer)


@case
def log_softmax(d):
    x, axis = rows_along(d, d.pick(70, 5000))
    return d.case("log_softmax", (x, axis), {}, answers.log_softmax(x.wide, axis), answers.softmax_bound(x.wide, axis))


@case
def layer_norm(d):
    width, eps = d.extent(d.pick(70, 5000)), d.pick(1e-5, 0.5)
    x, weight, bias = d.tensor(*d.shape(2, 5), width), d.maybe(width), d.maybe(width)
    expected = answers.norm(x.wide, (-1,), wide(weight, 1), wide(bias, 0), eps)
    return d.case("layer_norm", (x, weight, bias, eps), {}, *expected)


@case
def rms_norm(d):
    width = d.extent(d.pick(70, 5000))
    x, weight = d.tensor(*d.shape(2, 5), width), d.maybe(width)
    return d.case("rms_norm", (x, weight), {}, *answers.norm(x.wide, (-1,), wide(weight, 1), 0, 1e-6, centred=False))


@case
def batch_norm(d):
    channels, rest, training = d.extent(9), d.shape(2, 20), d.flag()
    x, weight, bias = d.tensor(d.extent(9), channels, *rest), d.maybe(channels), d.maybe(channels)
    assume(not training or x.wide.shape[0] * math.prod(rest) > 1)
    running = (None, None) if training else (d.tensor(channels), d.shares(channels))

    def column(given, default=None):
        return wide(given, default).reshape(-1, *[1] * len(rest))

    statistics = None if training else tuple(map(column, running))
    axes = (0, *range(2, 2 + len(rest)))
    expected = answers.norm(x.wide, axes, column(weight, 1), column(bias, 0), 1e-5, statistics=statistics)
    return d.case("batch_norm", (x, *running, weight, bias, training), {}, *expected)


@case
def dropout(d):
    x, p, stream = d.tensor(*d.shape(3, 20)), d.pick(0.5, 0.1, 0, 1), {"seed": d.pick(3, 2**63), "offset": d.pick(0, 5)}
    dropped = ops.random.bernoulli(p, x.wide.shape, **stream, device="cpu").numpy()
    answer = np.where(dropped, 0, x.wide / np.float64(1 - p))
    return d.case("dropout", (x, p), stream, answer, 2 * U * np.abs(answer))


def quantised_product(d, op, weights, dequantised, *rest):
    x = d.tensor(*d.shape(2, 9), dequantised.shape[1])
    answer, bound = products(lambda x, w: x @ w.T, dequantised.shape[1], x.wide, dequantised)
    bound += half_ulp(d.dtype) * (np.abs(x.wide) @ np.abs(dequantised).T)
    return d.case(op, (x, *weights, *rest), {}, answer, bound, is_product=True)


@case
def matmul_q8(d):
    n, blocks = d.extent(70), d.extent(5)
    quants = d.tensor(n, 32 * blocks, fill=lambda shape: d.values.integers(-127, 128, shape, np.int8))
    scales = d.tensor(n, blocks, fill=lambda shape: d.values.uniform(0.001, 0.02, shape).astype(np.float32))
    return quantised_product(d, "matmul_q8", (quants, scales), quants.wide * scales.wide.repeat(32, 1))


@case
def matmul_gguf(d):
    import gguf

    kind = gguf.GGMLQuantizationType[d.pick("Q8_0", "Q4_0")]
    blocks = gguf.quantize(d.values.standard_normal((d.extent(70, 1), 32 * d.extent(5, 1)), np.float32), kind)
    given = d.pick(Input(blocks), Input(np.pad(blocks, ((0, 0), (1, 2))), lambda x, _: x[:, 1:-2]))
    return quantised_product(d, "matmul_gguf", (given,), gguf.dequantize(blocks, kind).astype(np.float64), kind)


@case
def fft(d):
    before, after, op = d.shape(1), d.shape(1), d.pick("fft", "ifft")
    n = d.pick(8, 12, 20, 32) if d.full else d.pick(1, 2, 3, 7, 13, 16, 17, 30, 64, 101, 512)
    x = d.tensor(*before, n, *after, 2)
    axis = d.pick(len(before), -1 - len(after))
    spectrum = getattr(np.fft, op)(x.wide[..., 0] + 1j * x.wide[..., 1], axis=axis)
    bound = 4 * (math.log2(n) + 2) * U * np.linalg.norm(spectrum, axis=axis, keepdims=True)[..., None]
    return d.case(op, (x, axis), {}, np.stack([spectrum.real, spectrum.imag], -1), bound, dtype=np.float32)


@case
def pointwise_losses(d):
    shape, op = (*d.shape(2), d.extent(300)), d.pick("mse_loss", "huber_loss", "kl_div", "kl_div")
    given = d.tensor(*d.shrunk(shape)), d.shares(*d.shrunk(shape))
    (x, y), keywords = np.broadcast_arrays(given[0].wide, given[1].wide), {}
    if op == "kl_div":
        keywords["log_target"] = d.flag()
        share, log = (np.exp(y), y) if keywords["log_target"] else (y, np.log(np.where(y == 0, 1, y)))
        loss, size = share * (log - x), share * (np.abs(log) + np.abs(x))
    elif op == "huber_loss":
        delta = keywords["delta"] = d.pick(1, 0.25)
        loss = size = np.where(np.abs(x - y) < delta, (x - y) ** 2 / 2, delta * (np.abs(x - y) - delta / 2))
    else:
        loss = size = (x - y) ** 2
    reduction = d.pick("mean", "sum", "none", *["batchmean"] * (op == "kl_div"))
    return d.case(op, (*given, reduction), keywords, *answers.reduced(loss, size, reduction))


@case
def binary_cross_entropy_with_logits(d):
    shape, reduction = (*d.shape(2), d.extent(300)), d.pick("mean", "sum", "none")
    x, y = d.tensor(*shape), d.shares(*shape)
    weight, positive = (d.shares(*d.shrunk(shape)) if d.flag() else None for _ in range(2))
    loss = wide(positive, 1) * y.wide * np.logaddexp(0, -x.wide) + (1 - y.wide) * np.logaddexp(0, x.wide)
    loss *= wide(weight, 1)
    args = x, y, weight, reduction, positive
    return d.case("binary_cross_entropy_with_logits", args, {}, *answers.reduced(loss, loss, reduction))


@case
def cross_entropy(d):
    batch, classes = (d.extent(90),) * d.pick(1, 1, 0), d.extent(d.pick(10, 300), 1)
    rest, reduction, smoothing = d.shape(2 * len(batch)), d.pick("mean", "sum", "none"), d.pick(0, 0, 0.1)
    x, weight = d.tensor(*batch, classes, *rest), d.shares(classes) if d.flag() else None
    logits, weights = np.moveaxis(x.wide, len(batch), -1), wide(weight, np.ones(classes))
    ignored, counts, count = d.pick(-100, 0), 1, None
    if d.flag():
        target = d.shares(*x.wide.shape)
        shares = np.moveaxis(target.wide, len(batch), -1)
    else:
        labels = np.array([ignored, *range(classes)], np.int32)
        target = d.tensor(*batch, *rest, fill=lambda shape: d.values.choice(labels, shape))
        counts = (target.wide != ignored)[..., None]
        shares = (target.wide[..., None] == np.arange(classes)) * counts
        count = (shares * weights).sum() if reduction == "mean" else None
        assume(count != 0 or not smoothing)
    shares = (shares * (1 - smoothing) + smoothing / classes) * counts * weights
    loss = -(shares * answers.log_softmax(logits, -1)).sum(-1)
    size = (loss * blocked(classes) + shares.sum(-1) * answers.softmax_bound(logits, -1)) / (32 * U) + loss
    args = x, target, weight, ignored, reduction, smoothing
    return d.case("cross_entropy", args, {}, *answers.reduced(loss, size, reduction, count))
