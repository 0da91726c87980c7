"""Float64 NumPy answers for the network ops, written the plain way, and the bounds of docs/numerics.md."""

import itertools
import math

import numpy as np

U = 2.0**-23


def blocked(n):
    """The bound of a plain sum of `n` terms, over the sum of their magnitudes."""
    return 4 * (32 + math.log2(max(n / 32, 1))) * U


def products(formula, n, *operands):
    """The answer and the bound of a sum of `n` products."""
    return formula(*operands), (n + 2) * U * formula(*map(np.abs, operands))


def padded(x, pads, value=0.0):
    return np.pad(x, [(0, 0)] * (x.ndim - len(pads)) + list(pads), constant_values=value)


def patches(x, size, stride, dilation):
    """`[..., *places, *taps]`."""
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    every = np.lib.stride_tricks.sliding_window_view(x, spans, range(-len(size), 0))
    return every[..., *[slice(None, None, step) for step in (*stride, *dilation)]]


def conv(x, w, bias, stride, pads, dilation, groups):
    rank = w.ndim - 2
    seen, (places, taps) = patches(padded(x, pads), w.shape[2:], stride, dilation), ("xyz"[:rank], "rst"[:rank])
    pairs = zip(np.split(seen, groups, 1), np.split(w, groups), strict=True)
    out = np.concatenate([np.einsum(f"bc{places}{taps},fc{taps}->bf{places}", *pair) for pair in pairs], 1)
    return out + bias.reshape(-1, *[1] * rank)


def stamped(pieces, image, stride, padding, dilation):
    """Adds `pieces[..., row, column, r, s]` into an image."""
    *lead, down, across, rows, columns = pieces.shape
    out = np.zeros((*lead, *[n + 2 * p for n, p in zip(image, padding, strict=True)]))
    for r, s in itertools.product(range(rows), range(columns)):
        reached = out[..., r * dilation[0] :: stride[0], s * dilation[1] :: stride[1]]
        reached[..., :down, :across] += pieces[..., r, s]
    return out[..., padding[0] : padding[0] + image[0], padding[1] : padding[1] + image[1]]


def conv_transpose(x, w, bias, stride, padding, extra, groups, dilation):
    pairs = zip(np.split(x, groups, 1), np.split(w, groups), strict=True)
    pieces = np.concatenate([np.einsum("bcxy,cfrs->bfxyrs", *pair) for pair in pairs], 1)
    image = [
        (x.shape[2 + n] - 1) * stride[n] - 2 * padding[n] + dilation[n] * (w.shape[2 + n] - 1) + extra[n] + 1
        for n in range(2)
    ]
    return stamped(pieces, image, stride, padding, dilation) + bias[:, None, None]


def pool_windows(shape, size, stride, padding, dilation, ceil_mode):
    """For each dimension, the positions that each window covers."""
    for n, k, s, p, d in zip(shape, size, stride, padding, dilation, strict=True):
        count = (math.ceil if ceil_mode else math.floor)((n + 2 * p - d * (k - 1) - 1) / s) + 1
        count -= ceil_mode and (count - 1) * s >= n + p
        yield [np.arange(k) * d + place * s - p for place in range(count)]


def pooled(x, windows, reduce):
    """`reduce(values, flat indices, rows, columns)` of each window, where the first two leave out the padding."""
    height, width = x.shape[-2:]

    def one(rows, columns):
        flat = [r * width + c for r in rows for c in columns if 0 <= r < height and 0 <= c < width]
        return reduce(x.reshape(*x.shape[:-2], height * width)[..., flat], np.array(flat), rows, columns)

    return np.stack([np.stack([one(rows, columns) for columns in windows[1]], -1) for rows in windows[0]], -2)


def log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax_bound(x, axis):
    """Relative for softmax, and absolute for its logarithm."""
    return blocked(x.shape[axis]) + (16 + 12 * np.abs(x).max(initial=0)) * U


def norm(x, axes, weight, bias, eps, centred=True, statistics=None):
    count = math.prod(x.shape[axis] for axis in axes)
    mean = x.sum(axes, keepdims=True) / count * centred
    mean, variance = statistics or (mean, ((x - mean) ** 2).sum(axes, keepdims=True) / count)
    deviation = np.sqrt(variance + eps)
    unit, offset = (x - mean) / deviation, np.abs(x).sum(axes, keepdims=True) / count / deviation
    size = (1 + np.abs(unit)) * (1 + offset) * np.abs(weight) + np.abs(bias)
    return unit * weight + bias, (blocked(count) + 16 * U) * size


def attention(q, k, v, mask, causal, scale, rounding):
    """Also gives the log-sum-exp of each row. `rounding` is half an ULP of v's type, if that is narrow."""
    k, v = (x.repeat(q.shape[1] // max(k.shape[1], 1), 1) for x in (k, v))
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else scale
    score, reach = q @ k.swapaxes(2, 3) * scale, np.abs(q) @ np.abs(k).swapaxes(2, 3) * abs(scale)
    if mask is not None:
        added = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
        score, reach = score + added, reach + np.where(np.isfinite(added), np.abs(added), 0)
    if causal:
        score = np.where(np.tri(*score.shape[2:], dtype=bool), score, -np.inf)
    weights = np.nan_to_num(np.exp(log_softmax(score, 3)))
    share = (k.shape[2] + 32 + 2 * (q.shape[3] + 8) * reach.max(initial=0)) * U + rounding
    total = np.logaddexp.reduce(score, 3, initial=-np.inf)
    return weights @ v, share * np.abs(v).max(2, keepdims=True, initial=0), total


def rotated(x, cos, sin, interleaved):
    """Also gives the summed magnitudes of each element's pair."""
    pairs = cos.shape[-1]
    first = np.arange(pairs) * (1 + interleaved)
    second = first + (1 if interleaved else pairs)
    turned = (x[..., first] + 1j * x[..., second]) * (cos + 1j * sin)
    out, size = x.copy(), np.zeros(x.shape)
    out[..., first], out[..., second] = turned.real, turned.imag
    size[..., first] = size[..., second] = np.abs(x[..., first]) + np.abs(x[..., second])
    return out, size


def reduced(loss, size, reduction, count=None):
    """`size` is the summed magnitudes of what makes up each element of `loss`."""
    if reduction == "none":
        return loss, 32 * U * size
    count = {"sum": 1, "mean": loss.size, "batchmean": math.prod(loss.shape[:1])}[reduction] if count is None else count
    return loss.sum() / np.float64(count), (2 * blocked(loss.size) + 32 * U) * size.sum() / np.float64(count)
