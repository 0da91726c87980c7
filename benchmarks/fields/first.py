"""Thirty kernels from other fields, each as it was first written. Their target is 0.8, or 0.45 on tensor cores."""

import math

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f16, f32, offsets
from benchmarks.formulas import softmax_step

CASES = Table(usual_target=0.8, matrix_target=0.45)


@kg.kernel
def gravity(x, mass):
    i, j, c = kg.axes(3)
    d = x[j, c] - x[i, c]
    inverse = kg.rsqrt(kg.sum(d * d, over=c) + 0.01)
    return kg.sum(mass[j] * inverse**3 * d, over=j).order(i, c)


@CASES.peer_of("N-body forces", gravity, lambda n=16384: [f32(n, 3), f32(n)], small={"n": 40})
def _(x, mass):
    d = x[None] - x[:, None]
    return (mass[:, None] * torch.rsqrt((d * d).sum(-1, keepdim=True) + 0.01) ** 3 * d).sum(1)


@kg.kernel
def heat(u):
    z, y, x = (kg.arange(extent - 2) + 1 for extent in u.shape)
    around = u[z - 1, y, x] + u[z + 1, y, x] + u[z, y - 1, x] + u[z, y + 1, x] + u[z, y, x - 1] + u[z, y, x + 1]
    out = kg.zeros(u.shape, u.dtype)
    out[z, y, x] = 0.4 * u[z, y, x] + 0.1 * around
    return out


@CASES.peer_of("heat step in 3-D", heat, lambda n=384: [f32(n, n, n)], small={"n": 7})
def _(u):
    m = slice(1, -1)
    around = u[:-2, m, m] + u[2:, m, m] + u[m, :-2, m] + u[m, 2:, m] + u[m, m, :-2] + u[m, m, 2:]
    return functional.pad(0.4 * u[m, m, m] + 0.1 * around, (1,) * 6)


_VELOCITIES = tuple((dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1))


def _relaxed(f):
    """The nine populations of a lattice Boltzmann cell, after a collision."""
    density = sum(f) + 20
    uy, ux = (sum(v[side] * each for v, each in zip(_VELOCITIES, f, strict=True)) / density for side in (0, 1))
    relaxed = []
    for (dy, dx), each in zip(_VELOCITIES, f, strict=True):
        along, weight = dy * uy + dx * ux, 4 / 9 / 4 ** (abs(dy) + abs(dx))
        balance = weight * density * (1 + 3 * along + 4.5 * along * along - 1.5 * (uy * uy + ux * ux))
        relaxed.append(each + 0.6 * (balance - each))
    return relaxed


@kg.kernel
def lattice_boltzmann(f):
    _, h, w = f.shape
    y, x, out = kg.arange(h), kg.arange(w), kg.empty(f.shape, f.dtype)
    for q, each in enumerate(_relaxed([f[q, (y - dy) % h, (x - dx) % w] for q, (dy, dx) in enumerate(_VELOCITIES)])):
        out[q, y, x] = each
    return out


@CASES.peer_of("lattice Boltzmann step", lattice_boltzmann, lambda n=2048: [f32(9, n, n)], small={"n": 6})
def _(f):
    return torch.stack(_relaxed([f[q].roll(step, (0, 1)) for q, step in enumerate(_VELOCITIES)]))


@kg.kernel
def sobel(image):
    h, w, _ = image.shape
    y, x = kg.arange(h), kg.arange(w)
    grey = (0.299 * image[y, x, 0].astype(kg.f32) + 0.587 * image[y, x, 1].astype(kg.f32)).order(y, x)
    (a, b, c), (d, _, e), (f, g, k) = ([grey.get(y + i, x + j, fill=0) for j in (-1, 0, 1)] for i in (-1, 0, 1))
    across, down = c + 2 * e + k - a - 2 * d - f, f + 2 * g + k - a - 2 * b - c
    return kg.sqrt(across * across + down * down).order(y, x)


@CASES.peer_of(
    "Sobel edges of RGB", sobel, lambda h=4320, w=7680: [below(256, h, w, 3, dtype=np.uint8)], small={"h": 7, "w": 9}
)
def _(image):
    grey = functional.pad(0.299 * image[..., 0].float() + 0.587 * image[..., 1].float(), (1, 1, 1, 1))
    smooth_down, smooth_across = grey[:-2] + 2 * grey[1:-1] + grey[2:], grey[:, :-2] + 2 * grey[:, 1:-1] + grey[:, 2:]
    return torch.hypot(smooth_down[:, 2:] - smooth_down[:, :-2], smooth_across[2:] - smooth_across[:-2])


@kg.kernel
def bilateral(image):
    h, w = image.shape
    y, x, r, s = kg.arange(h), kg.arange(w), kg.arange(5), kg.arange(5)
    near = image[kg.clip(y + r - 2, 0, h - 1), kg.clip(x + s - 2, 0, w - 1)]
    weight = kg.exp(-((near - image[y, x]) ** 2) - ((r - 2) ** 2 + (s - 2) ** 2) / 8)
    return (kg.sum(weight * near, over=(r, s)) / kg.sum(weight, over=(r, s))).order(y, x)


@CASES.peer_of("bilateral filter 5x5", bilateral, lambda n=4096: [f32(n, n)], small={"n": 9})
def _(image):
    padded, (h, w) = functional.pad(image[None], (2, 2, 2, 2), mode="replicate")[0], image.shape
    taps = [(padded[r : r + h, s : s + w], ((r - 2) ** 2 + (s - 2) ** 2) / 8) for r in range(5) for s in range(5)]
    weights = [torch.exp(-((near - image) ** 2) - far) for near, far in taps]
    return sum(weight * near for weight, (near, _) in zip(weights, taps, strict=True)) / sum(weights)


@kg.kernel
def life(board):
    h, w = board.shape
    y, x, r, s = kg.arange(h), kg.arange(w), kg.arange(3), kg.arange(3)
    count = kg.sum(board[(y + r - 1) % h, (x + s - 1) % w], over=(r, s)) - board[y, x]
    return ((count == 3) | ((count == 2) & (board[y, x] == 1))).astype(kg.u8).order(y, x)


@CASES.peer_of("Game of Life on a torus", life, lambda n=16384: [below(2, n, n, dtype=np.uint8)], small={"n": 9})
def _(board):
    count = sum(board.roll(step, (0, 1)) for step in _VELOCITIES) - board
    return ((count == 3) | ((count == 2) & (board == 1))).to(torch.uint8)


@kg.kernel
def upsample(x):
    n, c = kg.axes(2)
    h, w = x.shape[2:]
    y, z = kg.arange(2 * h), kg.arange(2 * w)
    fy, fz = kg.maximum((y + 0.5) / 2 - 0.5, 0), kg.maximum((z + 0.5) / 2 - 0.5, 0)
    y0, z0 = fy.astype(kg.i32), fz.astype(kg.i32)
    y1, z1, ty, tz = kg.minimum(y0 + 1, h - 1), kg.minimum(z0 + 1, w - 1), fy - y0, fz - z0
    top, bottom = (x[n, c, row, z0] * (1 - tz) + x[n, c, row, z1] * tz for row in (y0, y1))
    return (top * (1 - ty) + bottom * ty).order(n, c, y, z)


@CASES.peer_of("bilinear upsampling", upsample, lambda c=64, n=128: [f32(16, c, n, n)], small={"c": 2, "n": 5})
def _(x):
    return functional.interpolate(x, scale_factor=2, mode="bilinear")


@kg.kernel
def normalise_photos(images, mean, deviation):
    n, y, x, c = kg.axes(4)
    return ((images[n, y, x, c] / 255 - mean[c]) / (2 + deviation[c] ** 2)).astype(kg.f16).order(n, c, y, x)


@CASES.peer_of(
    "u8 photos to planes of f16",
    normalise_photos,
    lambda n=512, side=224: [below(256, n, side, side, 3, dtype=np.uint8), f32(3), f32(3)],
    small={"n": 2, "side": 6},
)
def _(images, mean, deviation):
    return ((images / 255 - mean) / (2 + deviation**2)).half().permute(0, 3, 1, 2).contiguous()


@kg.kernel
def cost_volume(a, b):
    n, c = kg.axes(2)
    y, x, r, s = kg.arange(a.shape[2]), kg.arange(a.shape[3]), kg.arange(5), kg.arange(5)
    return kg.mean(a[n, c, y, x] * b.get(n, c, y + r - 2, x + s - 2, fill=0), over=c).order(n, (r, s), y, x)


@CASES.peer_of(
    "optical flow's cost volume", cost_volume, lambda c=64, n=160: [f32(16, c, n, n)] * 2, small={"c": 3, "n": 6}
)
def _(a, b):
    padded, (h, w) = functional.pad(b, (2, 2, 2, 2)), a.shape[2:]
    return torch.stack([(a * padded[..., r : r + h, s : s + w]).mean(1) for r in range(5) for s in range(5)], 1)


@kg.kernel
def overlaps(a, b):
    i, j = kg.arange(a.shape[0]), kg.arange(b.shape[0])
    wide, high = (
        kg.maximum(kg.minimum(a[i, c] + abs(a[i, c + 2]), b[j, c] + abs(b[j, c + 2])) - kg.maximum(a[i, c], b[j, c]), 0)
        for c in (0, 1)
    )
    return (wide * high / (abs(a[i, 2] * a[i, 3]) + abs(b[j, 2] * b[j, 3]) - wide * high + 0.1)).order(i, j)


@CASES.peer_of("IoU of all pairs of boxes", overlaps, lambda n=10000: [f32(n, 4)] * 2, small={"n": 20})
def _(a, b):
    a, b = a[:, None], b[None]
    ends = torch.minimum(a[..., :2] + a[..., 2:].abs(), b[..., :2] + b[..., 2:].abs())
    shared = (ends - torch.maximum(a[..., :2], b[..., :2])).clamp(min=0).prod(-1)
    return shared / (a[..., 2:].prod(-1).abs() + b[..., 2:].prod(-1).abs() - shared + 0.1)


@kg.kernel
def chamfer(a, b):
    n, i, j, c = kg.axes(4)
    squared = kg.sum((a[n, i, c] - b[n, j, c]) ** 2, over=c)
    return (kg.mean(kg.min(squared, over=j), over=i) + kg.mean(kg.min(squared, over=i), over=j)).order(n)


@CASES.peer_of("Chamfer distance", chamfer, lambda n=4096: [f32(32, n, 3), f32(32, n + 1, 3)], small={"n": 20})
def _(a, b):
    squared = ((a[:, :, None] - b[:, None]) ** 2).sum(-1)
    return squared.amin(2).mean(1) + squared.amin(1).mean(1)


@kg.kernel
def skin(points, bones, joints, weights):
    v, b, r, c = kg.axes(4)
    return kg.sum(weights[v, b] * bones[joints[v, b], r, c] * points[v, c], over=(b, c)).order(v, r)


@CASES.peer_of(
    "skinning a mesh", skin, lambda n=2**22: [f32(n, 4), f32(64, 3, 4), below(64, n, 4), f32(n, 4)], small={"n": 20}
)
def _(points, bones, joints, weights):
    return (weights[..., None, None] * bones[joints] * points[:, None, None]).sum((1, 3))


@kg.kernel
def black_scholes(spot, strike, years):
    (i,) = kg.axes(1)
    s, k, t = kg.exp(spot[i]), kg.exp(strike[i]), abs(years[i]) + 0.1
    d1 = (kg.log(s / k) + 0.065 * t) / (0.3 * kg.sqrt(t))
    d2 = d1 - 0.3 * kg.sqrt(t)
    return (s * (1 + kg.erf(d1 / 2**0.5)) / 2 - k * kg.exp(-0.02 * t) * (1 + kg.erf(d2 / 2**0.5)) / 2).order(i)


@CASES.peer_of("Black-Scholes prices", black_scholes, lambda n=2**25: [f32(n, scale=0.3)] * 3, small={"n": 20})
def _(spot, strike, years):
    s, k, t = spot.exp(), strike.exp(), years.abs() + 0.1
    d1 = ((s / k).log() + 0.065 * t) / (0.3 * t.sqrt())
    return s * torch.special.ndtr(d1) - k * torch.exp(-0.02 * t) * torch.special.ndtr(d1 - 0.3 * t.sqrt())


@kg.kernel
def worst_drawdown(returns):
    p, t = kg.axes(2)
    wealth = kg.exp(kg.cumsum(returns[p, t], over=t))
    return kg.max(1 - wealth / kg.cummax(wealth, over=t), over=t).order(p)


@CASES.peer_of(
    "worst drawdown of paths", worst_drawdown, lambda n=2**18, t=252: [f32(n, t, scale=0.01)], small={"n": 5, "t": 30}
)
def _(returns):
    wealth = returns.cumsum(1).exp()
    return (1 - wealth / wealth.cummax(1).values).amax(1)


@kg.kernel
def rolling_deviation(x):
    (s,), t, k = kg.axes(1), kg.arange(x.shape[1] - 19), kg.arange(20)
    window = x[s, t + k]
    return kg.sqrt(kg.mean((window - kg.mean(window, over=k)) ** 2, over=k)).order(s, t)


@CASES.peer_of(
    "rolling deviation over 20", rolling_deviation, lambda n=4096, t=8192: [f32(n, t)], small={"n": 3, "t": 30}
)
def _(x):
    return x.unfold(1, 20, 1).std(-1, correction=0)


@kg.kernel
def fir(x, taps):
    c, k = kg.axes(2)
    t = kg.arange(x.shape[1] - taps.shape[0] + 1)
    return kg.sum(x[c, t + k] * taps[k], over=k).order(c, t)


@CASES.peer_of("FIR filter of 127 taps", fir, lambda n=2**19, k=127: [f32(64, n), f32(k)], small={"n": 40, "k": 9})
def _(x, taps):
    return functional.conv1d(x[:, None], taps[None, None])[:, 0]


@kg.kernel
def hmm_forward(emitted, moves):
    b, i, j = kg.axes(3)
    alpha = emitted[b, 0, j].order(b, j)
    for t in range(1, emitted.shape[1]):
        paths = alpha[b, i] + moves[i, j]
        best = kg.max(paths, over=i)
        alpha[b, j] = best + kg.log(kg.sum(kg.exp(paths - best), over=i)) + emitted[b, t, j]
    return alpha


@CASES.peer_of(
    "an HMM's forward pass", hmm_forward, lambda b=1024, s=64: [f32(b, 24, s), f32(s, s)], small={"b": 2, "s": 5}
)
def _(emitted, moves):
    alpha = emitted[:, 0]
    for t in range(1, emitted.shape[1]):
        alpha = torch.logsumexp(alpha[:, :, None] + moves, 1) + emitted[:, t]
    return alpha


@kg.kernel
def advantages(errors):
    (b,) = kg.axes(1)
    out, running = kg.empty(errors.shape, errors.dtype), 0.0
    for t in range(errors.shape[1] - 1, -1, -1):
        running = errors[b, t] + 0.99 * running
        out[b, t] = running
    return out


@CASES.peer_of("discounted returns, as a loop", advantages, lambda n=65536, t=512: [f32(n, t)], small={"n": 3, "t": 20})
def _(errors):
    discounts = 0.99 ** torch.arange(errors.shape[1], device=errors.device)
    return (errors * discounts).flip(1).cumsum(1).flip(1) / discounts


@kg.kernel
def embedding_bag(table, ids, starts):
    bag, (d,) = kg.arange(starts.shape[0] - 1), kg.axes(1)
    total = 0.0
    for j in kg.tiles(starts[bag], starts[bag + 1]):
        total += kg.sum(table[ids[j], d], over=j)
    return total.order(bag, d)


def _bags(n=65536, d=128):
    starts = offsets(np.random.default_rng(0).integers(1, 40, n))
    return [f32(16 * n, d), below(16 * n, int(starts[-1])), starts]


@CASES.peer_of("embedding bags", embedding_bag, _bags, small={"n": 5, "d": 6})
def _(table, ids, starts):
    return functional.embedding_bag(ids, table, starts, mode="sum", include_last_offset=True)


@kg.kernel
def gather_messages(x, source, target, weight):
    e, d = kg.axes(2)
    out = kg.zeros(x.shape, x.dtype)
    out[target[e], d] += weight[e] * x[source[e], d]
    return out


@CASES.peer_of(
    "messages along a graph's edges",
    gather_messages,
    lambda n=200_000, d=64: [f32(n, d), below(n, 10 * n), below(n - 1, 10 * n), f32(10 * n)],
    small={"n": 9, "d": 5},
)
def _(x, source, target, weight):
    return torch.zeros_like(x).index_add_(0, target, weight[:, None] * x[source])


@kg.kernel
def edge_scores(x, source, target):
    e, d = kg.axes(2)
    return kg.sigmoid(kg.sum(x[source[e], d] * x[target[e], d], over=d) / 8).order(e)


@CASES.peer_of(
    "dot products along edges",
    edge_scores,
    lambda n=200_000, d=96: [f32(n, d), below(n, 10 * n), below(n - 1, 10 * n)],
    small={"n": 9, "d": 5},
)
def _(x, source, target):
    return torch.sigmoid((x[source] * x[target]).sum(1) / 8)


@kg.kernel
def shortest_paths_step(d):
    i, j, k = kg.axes(3)
    return kg.min(d[i, k] + d[k, j], over=k).order(i, j)


@CASES.peer_of("min-plus product", shortest_paths_step, lambda n=1024: [f32(n, n)], small={"n": 20})
def _(d):
    return (d[:, :, None] + d[None]).amin(1)


@kg.kernel
def gaussian_process_mean(x, known, alpha):
    i, j, d = kg.axes(3)
    return kg.sum(kg.exp(-kg.sum((x[i, d] - known[j, d]) ** 2, over=d) / 8) * alpha[j], over=j).order(i)


@CASES.peer_of(
    "an RBF kernel times a vector",
    gaussian_process_mean,
    lambda n=20000, d=8: [f32(n, d), f32(n + 1, d), f32(n + 1)],
    small={"n": 20},
)
def _(x, known, alpha):
    return (torch.exp(-((x[:, None] - known[None]) ** 2).sum(-1) / 8) * alpha).sum(1)


@kg.kernel
def covariance(x):
    n, i, j = kg.axes(3)
    left, right = (x[n, c] - kg.mean(x[n, c], over=n) for c in (i, j))
    return kg.mean(left * right, over=n).order(i, j)


@CASES.peer_of("covariance of 256 features", covariance, lambda n=200_000, d=256: [f32(n, d)], small={"n": 30, "d": 9})
def _(x):
    centred = x - x.mean(0)
    return centred.T @ centred / len(x)


@kg.kernel
def joint_histogram(a, b):
    (i,) = kg.axes(1)
    counts = kg.zeros((256, 256), kg.i32)
    counts[a[i], b[i]] += 1
    return counts


@CASES.peer_of(
    "joint histogram of two images",
    joint_histogram,
    lambda n=2**25: [below(256, n, dtype=np.uint8), below(255, n, dtype=np.uint8)],
    small={"n": 50},
)
def _(a, b):
    ones = torch.ones(len(a), dtype=torch.int32, device=a.device)
    return ones.new_zeros(65536).index_add_(0, a.int() * 256 + b, ones).view(256, 256)


@kg.kernel
def group_norm_silu(x, scale):
    n, y, z = kg.axes(3)
    g, c = kg.arange(32), kg.arange(x.shape[1] // 32)
    value = x[n, g * (x.shape[1] // 32) + c, y, z].astype(kg.f32)
    centred = value - kg.mean(value, over=(c, y, z))
    h = centred * kg.rsqrt(kg.mean(centred**2, over=(c, y, z)) + 1e-5) * scale[g * (x.shape[1] // 32) + c]
    return (h * kg.sigmoid(h)).astype(kg.f16).order(n, (g, c), y, z)


@CASES.peer_of(
    "group norm and SiLU, f16", group_norm_silu, lambda c=320, n=64: [f16(32, c, n, n), f16(c)], small={"c": 64, "n": 3}
)
def _(x, scale):
    return functional.silu(functional.group_norm(x, 32, scale))


@kg.kernel
def distillation_loss(student, teacher):
    r, v = kg.axes(2)

    def log_softmax(x):
        shifted = x[r, v] - kg.max(x[r, v], over=v).astype(kg.f32)
        return shifted - kg.log(kg.sum(kg.exp(shifted), over=v))

    wanted = log_softmax(teacher)
    return kg.sum(kg.exp(wanted) * (wanted - log_softmax(student)), over=v).order(r)


@CASES.peer_of(
    "KL divergence of two models' logits, f16",
    distillation_loss,
    lambda n=2048, v=32000: [f16(n, v), f16(n, v, scale=2)],
    small={"n": 3, "v": 50},
)
def _(student, teacher):
    wanted = teacher.float().log_softmax(1)
    return (wanted.exp() * (wanted - student.float().log_softmax(1))).sum(1)


@kg.kernel
def triangle_update(a, b):
    i, j, k, c = kg.axes(4)
    return kg.sum(a[i, k, c] * b[j, k, c], over=k).order(i, j, c)


@CASES.peer_of(
    "a protein model's triangle update, f16",
    triangle_update,
    lambda n=512, c=128: [f16(n, n, c, scale=0.2)] * 2,
    small={"n": 9, "c": 3},
    needs_matrices=True,
)
def _(a, b):
    return torch.einsum("ikc,jkc->ijc", a, b).contiguous()


@kg.kernel
def local_attention(q, k, v, *, window=256):
    h, i, d, e = kg.axes(4)
    state = (-kg.inf, 0.0, 0.0)
    for j in kg.tiles(kg.maximum(i - window + 1, 0), i + 1):
        state = softmax_step(state, kg.sum(q[h, i, d] * k[h, j, d], over=d) * q.shape[2] ** -0.5, v[h, j, e], j)
    return (state[2] / state[1]).astype(q.dtype).order(h, i, e)


@CASES.peer_of(
    "attention in a sliding window, f16",
    local_attention,
    lambda n=8192, d=64: [f16(16, n, d)] * 3,
    small={"n": 20, "d": 8},
    needs_matrices=True,
)
def _(q, k, v):
    back = torch.arange(q.shape[1], device=q.device)[:, None] - torch.arange(q.shape[1], device=q.device)
    return functional.scaled_dot_product_attention(q[None], k[None], v[None], attn_mask=(back >= 0) & (back < 256))[0]


@kg.kernel
def int8_linear(x, w, x_scale, w_scale):
    m, n, k = kg.axes(3)
    return (kg.sum(x[m, k] * w[n, k], over=k) * x_scale[m] * w_scale[n]).astype(kg.f16).order(m, n)


@CASES.peer_of(
    "linear layer of int8 by int8",
    int8_linear,
    lambda n=4096: [*[below(256, n, n, dtype=np.int8)] * 2, *[f32(n, scale=1 / math.sqrt(64 * n))] * 2],
    small={"n": 32},
    needs_matrices=True,
)
def _(x, w, x_scale, w_scale):
    return (torch._int_mm(x, w.T) * x_scale[:, None] * w_scale).half()
