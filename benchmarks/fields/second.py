"""A second round of kernels from other fields, each as it was first written, with the same targets."""

import math

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f16, f32, offsets
from benchmarks.formulas import softmax_step, sparse_rows

CASES = Table(usual_target=0.8, matrix_target=0.45)


@kg.kernel
def seismic_step(now, before, speed):
    y, x = kg.axes(2)
    curve = -5.0 * now[y, x]
    for far, weight in (1, 4 / 3), (2, -1 / 12):
        across = now.get(y, x - far, fill=0) + now.get(y, x + far, fill=0)
        curve += weight * (across + now.get(y - far, x, fill=0) + now.get(y + far, x, fill=0))
    return (2 * now[y, x] - before[y, x] + speed[y, x] * curve).order(y, x)


@CASES.peer_of("seismic wave, fourth order", seismic_step, lambda n=6001: [f32(n, n)] * 3, small={"n": 9})
def _(now, before, speed):
    p, n = functional.pad(now, (2, 2, 2, 2)), len(now)
    curve = -5.0 * now
    for far, weight in (1, 4 / 3), (2, -1 / 12):
        low, high = slice(2 - far, n + 2 - far), slice(2 + far, n + 2 + far)
        curve = curve + weight * (p[2:-2, low] + p[2:-2, high] + p[low, 2:-2] + p[high, 2:-2])
    return 2 * now - before + speed * curve


@kg.kernel
def rotate(q, v):
    i, out = kg.arange(v.shape[0]), kg.empty(v.shape, v.dtype)
    (w, *u), p = (q[i, c] for c in range(4)), [v[i, c] for c in range(3)]
    t = [2 * (u[c - 2] * p[c - 1] - u[c - 1] * p[c - 2]) for c in range(3)]
    for c in range(3):
        out[i, c] = p[c] + w * t[c] + u[c - 2] * t[c - 1] - u[c - 1] * t[c - 2]
    return out


@CASES.peer_of("vectors turned by quaternions", rotate, lambda n=2**23: [f32(n, 4), f32(n, 3)], small={"n": 9})
def _(q, v):
    t = 2 * torch.linalg.cross(q[:, 1:], v)
    return v + q[:, :1] * t + torch.linalg.cross(q[:, 1:], t)


@kg.kernel
def blend(top, bottom):
    y, x, c = kg.axes(3)
    alpha = top[y, x, 3] / 255
    return (top[y, x, c] * alpha + bottom[y, x, c] * (1 - alpha) + 0.5).astype(kg.u8).order(y, x, c)


@CASES.peer_of(
    "alpha blending of RGBA",
    blend,
    lambda h=4320, w=7680: [below(256, h, w, 4, dtype=np.uint8), below(255, h, w, 4, dtype=np.uint8)],
    small={"h": 5, "w": 7},
)
def _(top, bottom):
    alpha = top[..., 3:] / 255
    return (top * alpha + bottom * (1 - alpha) + 0.5).to(torch.uint8)


@kg.kernel
def block_dct(image, basis):
    u, v, r, s = kg.axes(4)
    y, x = kg.arange(image.shape[0] // 8), kg.arange(image.shape[1] // 8)
    rows = kg.sum(image[8 * y + r, 8 * x + s] * basis[v, s], over=s)
    return kg.sum(rows * basis[u, r], over=r).order((y, u), (x, v))


@CASES.peer_of("DCT of 8x8 blocks", block_dct, lambda n=8192: [f32(n, n), f32(8, 8)], small={"n": 16})
def _(image, basis):
    blocks = image.view(len(image) // 8, 8, -1, 8)
    return torch.einsum("yrxs,vs,ur->yuxv", blocks, basis, basis).reshape(image.shape)


@kg.kernel
def integral_image(x):
    n, i, j = kg.axes(3)
    return kg.cumsum(kg.cumsum(x[n, i, j], over=j), over=i).order(n, i, j)


@CASES.peer_of("summed-area tables", integral_image, lambda h=1080, w=1920: [f32(16, h, w)], small={"h": 5, "w": 7})
def _(x):
    return x.cumsum(2).cumsum(1)


@kg.kernel
def beamform(signal, steering):
    beam, t, sensor = kg.axes(3)
    (a, b), (c, d) = ((z[outer, sensor, part] for part in (0, 1)) for z, outer in ((signal, t), (steering, beam)))
    real, imaginary = kg.sum(a * c - b * d, over=sensor), kg.sum(a * d + b * c, over=sensor)
    return (real * real + imaginary * imaginary).order(beam, t)


@CASES.peer_of(
    "beamforming, complex", beamform, lambda n=16384, k=256: [f32(n, k, 2), f32(n // 16, k, 2)], small={"n": 32, "k": 5}
)
def _(signal, steering):
    (a, b), (c, d) = signal.unbind(-1), steering.unbind(-1)
    return (c @ a.T - d @ b.T) ** 2 + (d @ a.T + c @ b.T) ** 2


@kg.kernel
def nearest_codes(queries, codes):
    i, j, w = kg.axes(3)
    return kg.min(kg.sum(kg.popcount(queries[i, w] ^ codes[j, w]), over=w), over=j).order(i)


@CASES.peer_of(
    "least Hamming distance",
    nearest_codes,
    lambda n=4096, w=8: [below(2**31, n, w), below(2**31 - 1, 16 * n, w)],
    small={"n": 5},
)
def _(queries, codes):
    x = queries[:, None] ^ codes
    x = x - (x >> 1 & 0x55555555)
    x = (x & 0x33333333) + (x >> 2 & 0x33333333)
    return (((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).sum(-1).amin(1).int()


@kg.kernel
def quantised_distances(tables, codes):
    q, n, m = kg.axes(3)
    return kg.sum(tables[q, m, codes[n, m]], over=m).order(q, n)


@CASES.peer_of(
    "distances by product quantisation",
    quantised_distances,
    lambda n=10**6: [f32(32, 16, 256), below(256, n, 16, dtype=np.uint8)],
    small={"n": 9},
)
def _(tables, codes):
    return tables[:, torch.arange(16, device=codes.device), codes.long()].sum(-1)


@kg.kernel
def late_interaction(query, documents):
    n, i, j, d = kg.axes(4)
    return kg.sum(kg.max(kg.sum(query[i, d] * documents[n, j, d], over=d).astype(kg.f32), over=j), over=i).order(n)


@CASES.peer_of(
    "late-interaction scores of documents",
    late_interaction,
    lambda n=4096, j=180: [f32(32, 128), f32(n, j, 128)],
    small={"n": 3, "j": 5},
)
def _(query, documents):
    return (documents @ query.T).amax(1).sum(1)


@kg.kernel
def sparse_times_dense(starts, columns, values, x):
    row, (d,) = kg.arange(starts.shape[0] - 1), kg.axes(1)
    total = 0.0
    for j in range(starts[row], starts[row + 1]):
        total += values[j] * x[columns[j], d]
    return total.order(row, d)


@CASES.peer_of(
    "CSR times a matrix, as a loop",
    sparse_times_dense,
    lambda n=200_000, d=64: [*sparse_rows(np.random.default_rng(0).geometric(1 / 16, n), 200_000), f32(200_000, d)],
    small={"n": 9, "d": 3},
)
@torch.compiler.disable
def _(starts, columns, values, x):
    return torch.sparse_csr_tensor(starts, columns, values, (len(starts) - 1, len(x)), check_invariants=False) @ x


@kg.kernel
def segment_softmax(scores, starts):
    row, out = kg.arange(starts.shape[0] - 1), kg.empty(scores.shape, scores.dtype)
    total = 0.0
    for j in kg.tiles(starts[row], starts[row + 1]):
        total += kg.sum(kg.exp(scores[j]), over=j)
    for j in kg.tiles(starts[row], starts[row + 1]):
        out[j] = kg.exp(scores[j]) / total
    return out


def _segments(n=10**6):
    starts = offsets(np.random.default_rng(0).geometric(1 / 20, n))
    return [f32(int(starts[-1])), starts]


@CASES.peer_of("softmax within segments", segment_softmax, _segments, small={"n": 5})
def _(scores, starts):
    row = torch.repeat_interleave(starts.diff(), output_size=len(scores))
    return scores.exp() / scores.new_zeros(len(starts) - 1).index_add_(0, row, scores.exp())[row]


@kg.kernel
def deposit(cells, shares):
    i, grid = kg.arange(cells.shape[0]), kg.zeros((1025, 1025), kg.f32)
    for dy in 0, 1:
        for dx in 0, 1:
            grid[cells[i, 0] + dy, cells[i, 1] + dx] += (dy - shares[i, 0]) * (dx - shares[i, 1])
    return grid


@CASES.peer_of("particles onto a grid", deposit, lambda n=2**22: [below(1024, n, 2), f32(n, 2)], small={"n": 9})
def _(cells, shares):
    grid = shares.new_zeros(1025 * 1025)
    for dy in 0, 1:
        for dx in 0, 1:
            grid.index_add_(0, (cells[:, 0] + dy) * 1025 + cells[:, 1] + dx, (dy - shares[:, 0]) * (dx - shares[:, 1]))
    return grid.view(1025, 1025)


@kg.kernel
def column_moments(x):
    n, c = kg.axes(2)
    centred = x[n, c] - kg.mean(x[n, c], over=n)
    variance = kg.mean(centred**2, over=n)
    return variance.order(c), (kg.mean(centred**4, over=n) / variance**2).order(c), kg.max(x[n, c], over=n).order(c)


@CASES.peer_of("moments of a tall table", column_moments, lambda n=4 * 10**6, c=21: [f32(n, c)], small={"n": 30})
def _(x):
    centred = x - x.mean(0)
    variance = (centred**2).mean(0)
    return variance, (centred**4).mean(0) / variance**2, x.amax(0)


@kg.kernel
def logistic_gradient(x, y, w):
    n, d = kg.axes(2)
    error = kg.sigmoid(kg.sum(x[n, d] * w[d], over=d)) - y[n]
    return kg.mean(error * x[n, d], over=n).order(d)


@CASES.peer_of(
    "gradient of a logistic regression",
    logistic_gradient,
    lambda n=10**6, d=100: [f32(n, d), f32(n), f32(d, scale=0.1)],
    small={"n": 30, "d": 5},
)
def _(x, y, w):
    return (torch.sigmoid(x @ w) - y) @ x / len(x)


@kg.kernel
def predict_covariances(p, f):
    b, i, j, k, m = kg.axes(5)
    return kg.sum(kg.sum(f[b, i, k] * p[b, k, m], over=k) * f[b, j, m], over=m).order(b, i, j)


@CASES.peer_of(
    "Kalman filters' 6x6 covariances", predict_covariances, lambda n=10**6: [f32(n, 6, 6)] * 2, small={"n": 5}
)
def _(p, f):
    return f @ p @ f.mT


@kg.kernel
def composite_rays(density, colour):
    r, s, c = kg.axes(3)
    thick = abs(density[r, s]) * 0.05
    weight = kg.exp(thick - kg.cumsum(thick, over=s)) * (1 - kg.exp(-thick))
    return kg.sum(weight * colour[r, s, c], over=s).order(r, c)


@CASES.peer_of(
    "volume rendering along rays",
    composite_rays,
    lambda n=2**17, s=192: [f32(n, s), f32(n, s, 3)],
    small={"n": 5, "s": 9},
)
def _(density, colour):
    thick = density.abs() * 0.05
    return ((torch.exp(thick - thick.cumsum(1)) * (1 - torch.exp(-thick)))[..., None] * colour).sum(1)


@kg.kernel
def lorenz(start):
    i = kg.arange(start.shape[0])
    x, y, z = (start[i, c] for c in range(3))
    for _ in range(32):
        x, y, z = x + 0.01 * (y - x), y + 0.001 * (x * (28 - z) - y), z + 0.001 * (x * y - 8 / 3 * z)
    return (x + y + z).order(i)


@CASES.peer_of("32 steps of many Lorenz systems", lorenz, lambda n=2**24: [f32(n, 3)], small={"n": 9})
def _(start):
    x, y, z = start.unbind(1)
    for _ in range(32):
        x, y, z = x + 0.01 * (y - x), y + 0.001 * (x * (28 - z) - y), z + 0.001 * (x * y - 8 / 3 * z)
    return x + y + z


@kg.kernel
def causal_conv(x, w):
    (b, c, k), t = kg.axes(3), kg.arange(x.shape[1])
    h = kg.sum(x.get(b, t + k - 3, c, fill=0) * w[c, k], over=k)
    return (h * kg.sigmoid(h)).astype(kg.f16).order(b, t, c)


@CASES.peer_of(
    "causal convolution, channels last, f16",
    causal_conv,
    lambda t=2048, c=4096: [f16(8, t, c), f16(c, 4)],
    small={"t": 9, "c": 5},
)
def _(x, w):
    padded = functional.pad(x.float(), (0, 0, 3, 0))
    return functional.silu(sum(padded[:, k : k + x.shape[1]] * w[:, k] for k in range(4))).half()


@kg.kernel
def quantise_rows(x):
    r, c = kg.axes(2)
    scale = kg.max(abs(x[r, c]), over=c).astype(kg.f32) / 127
    return (x[r, c] / scale + 128.5).astype(kg.u8).order(r, c), scale.order(r)


@CASES.peer_of("rows rounded to 8 bits", quantise_rows, lambda r=16384, c=5120: [f16(r, c)], small={"r": 5, "c": 9})
def _(x):
    scale = x.abs().amax(1, keepdim=True).float() / 127
    return (x / scale + 128.5).to(torch.uint8), scale[:, 0]


@kg.kernel
def low_rank_linear(x, w, down, up):
    m, n, k, r = kg.axes(4)
    narrow = kg.sum(x[m, k] * down[r, k], over=k).astype(kg.f16)
    return (kg.sum(x[m, k] * w[n, k], over=k) + 2 * kg.sum(narrow * up[n, r], over=r)).astype(kg.f16).order(m, n)


@CASES.peer_of(
    "linear layer with a LoRA, f16",
    low_rank_linear,
    lambda n=4096: [f16(n, n), f16(n, n, scale=n**-0.5), f16(16, n, scale=n**-0.5), f16(n, 16, scale=0.1)],
    small={"n": 20},
    needs_matrices=True,
)
def _(x, w, down, up):
    return functional.linear(x, w) + 2 * functional.linear(functional.linear(x, down), up)


@kg.kernel
def biased_attention(q, k, v, bias):
    b, h, i, d, e = kg.axes(5)
    state = (-kg.inf, 0.0, 0.0)
    for j in kg.tiles(k.shape[2]):
        score = kg.sum(q[b, h, i, d] * k[b, h, j, d], over=d) / math.sqrt(32) + bias[h, i, j]
        state = softmax_step(state, score, v[b, h, j, e], j)
    return (state[2] / state[1]).astype(q.dtype).order(b, h, i, e)


@CASES.peer_of(
    "attention in 7x7 windows with a bias, f16",
    biased_attention,
    lambda b=4096, n=49: [*[f16(b, 4, n, 32)] * 3, f16(4, n, n)],
    small={"b": 2, "n": 5},
    needs_matrices=True,
)
def _(q, k, v, bias):
    return functional.scaled_dot_product_attention(q, k, v, attn_mask=bias)
