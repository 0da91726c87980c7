"""The language by example."""

import kgen as kg


@kg.kernel
def saxpy(alpha, x, y):
    (i,) = kg.axes(1)
    return (alpha * x[i] + y[i]).order(i)


@kg.kernel(signature="f32[M, K], f32[K, N]")
def matmul(a, b):
    m, n, k = kg.axes(3)
    return kg.sum(a[m, k] * b[k, n], over=k).order(m, n)


@kg.kernel
def softmax(x):
    """Over the last dimension, at any rank and any length."""
    *rows, c = kg.axes(x.ndim)
    e = kg.exp(x[*rows, c] - kg.max(x[*rows, c], over=c))
    return (e / kg.sum(e, over=c)).order(*rows, c)


@kg.kernel
def dot_and_peak(x, y):
    """One long reduction: the compiler spreads it over the whole device."""
    (i,) = kg.axes(1)
    return kg.sum(x[i] * y[i], over=i), kg.argmax(x[i], over=i)


def gelu(v):
    return 0.5 * v * (1 + kg.erf(v * 0.5**0.5))


@kg.kernel
def norm_linear(x, gain, w, bias, *, act=gelu, eps=1e-5):
    """RMS norm, matrix product, bias and activation, with no intermediate tensor of size M x K."""
    m, n, k = kg.axes(3)
    scale = kg.rsqrt(kg.mean(x[m, k] ** 2, over=k) + eps)
    return act(kg.sum(x[m, k] * gain[k] * w[n, k], over=k) * scale + bias[n]).order(m, n)


@kg.kernel
def q8_linear(x, quants, scales):
    """x @ w.T, where w is int8 with one scale for every 32 values."""
    m, n, k = kg.axes(3)
    weight = (quants[n, k] * scales[n, k // 32]).astype(x.dtype)
    return kg.sum(x[m, k] * weight, over=k).order(m, n)


@kg.kernel
def conv2d(x, w, *, stride=1, pad=0):
    """A convolution is a sum of products too. `.get` supplies the padding, and no patch is copied."""
    b, f, c, r, s = kg.axes(5)
    row = kg.arange((x.shape[2] + 2 * pad - w.shape[2]) // stride + 1)
    col = kg.arange((x.shape[3] + 2 * pad - w.shape[3]) // stride + 1)
    patch = x.get(b, c, row * stride + r - pad, col * stride + s - pad, fill=0)
    return kg.sum(patch * w[f, c, r, s], over=(c, r, s)).order(b, f, row, col)


@kg.kernel
def attention(q, k, v, *, causal=False):
    """One pass over the keys; the score matrix never reaches memory."""
    assert k.shape[2] == v.shape[2], "k and v must have the same length"
    b, h, i, d, e = kg.axes(5)
    peak, total, acc = -kg.inf, 0.0, 0.0
    for j in kg.tiles(kg.minimum(i + 1, k.shape[2]) if causal else k.shape[2]):
        score = kg.sum(q[b, h, i, d] * k[b, h, j, d], over=d) * q.shape[3] ** -0.5
        top = kg.maximum(peak, kg.max(score, over=j))
        shift = kg.where(top == -kg.inf, 0.0, top)  # a chunk may hold nothing but -inf
        weight, decay = kg.exp(score - shift), kg.exp(peak - shift)
        total = total * decay + kg.sum(weight, over=j)
        acc = acc * decay + kg.sum(weight.astype(v.dtype) * v[b, h, j, e], over=j)
        peak = top
    return (acc / total).order(b, h, i, e)


@kg.kernel
def momentum_step(p, m, g, lr, *, beta=0.9):
    """Updates two tensors in place and returns a sum, in one pass over memory."""
    (i,) = kg.axes(1)
    drift = kg.sum(g[i] - m[i], over=i)
    m[i] = beta * m[i] + (1 - beta) * g[i]
    p[i] -= lr * m[i]
    return drift


@kg.kernel
def histogram(x, *, bins):
    """Counts numbers from 0 to 1 in equal bins. With `+=`, all the elements that meet in a bin count."""
    (i,) = kg.axes(1)
    counts = kg.zeros((bins,), kg.i32)
    counts[kg.clip((x[i] * bins).astype(kg.i32), 0, bins - 1)] += 1
    return counts


@kg.kernel
def box_blur(image, *, radius):
    """Two stages: `wide` is read at other positions than it was written, so it goes through memory."""
    y, x = kg.arange(image.shape[0]), kg.arange(image.shape[1])
    t = kg.arange(2 * radius + 1)
    wide = kg.mean(image.get(y, x + t - radius, fill=0), over=t).order(y, x)
    return kg.mean(wide.get(y + t - radius, x, fill=0), over=t).order(y, x)


@kg.kernel
def running_share(x):
    """A scan and a reduction along the same axis: each row's running sum, as a share of its total."""
    r, c = kg.axes(2)
    return (kg.cumsum(x[r, c], over=c) / kg.sum(x[r, c], over=c)).order(r, c)


@kg.kernel
def cube_root(x, steps):
    """Newton's method, in a loop whose number of rounds is given at run time."""
    (i,) = kg.axes(1)
    root = kg.maximum(x[i], 1.0)
    for _ in range(steps):
        root = (2 * root + x[i] / root**2) / 3
    return root.order(i)
