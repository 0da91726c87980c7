"""Kernels as their users would first write them, each one step away from the shapes that kgen was tuned for."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f16, f32, offsets, uniform
from kgen import ops

CASES = Table()


def _sorted_below(limit: int, count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).integers(0, limit, count, dtype=np.int32))


def softmax_step(state, score, value, j):
    """Takes one chunk of keys into a softmax's running maximum, its total and its weighted sum."""
    peak, total, weighted = state
    top = kg.maximum(peak, kg.max(score, over=j))
    weight, decay = kg.exp(score - top), kg.exp(peak - top)
    return top, total * decay + kg.sum(weight, over=j), weighted * decay + kg.sum(weight.astype(kg.f16) * value, over=j)


@kg.kernel
def paged_decode(q, keys, values, table, lengths):
    """q is [batch, kv head, group, d], and the caches are [page, slot, kv head, d]."""
    b, h, g, d, e = kg.axes(5)
    size = keys.shape[1]
    state = (-kg.inf, 0.0, 0.0)
    for j in kg.tiles(lengths[b]):
        page = table[b, j // size]
        score = kg.sum(q[b, h, g, d] * keys[page, j % size, h, d], over=d) * q.shape[3] ** -0.5
        state = softmax_step(state, score, values[page, j % size, h, e], j)
    return (state[2] / state[1]).astype(q.dtype).order(b, h, g, e)


def paged_arguments(batch: int = 32, heads: int = 8, group: int = 4, pages: int = 256) -> list[Any]:
    rng, cache = np.random.default_rng(0), f16(batch * pages, 16, heads, 128)
    table = rng.permutation(batch * pages).astype(np.int32).reshape(batch, pages)
    lengths = rng.integers(pages * 8, pages * 16 + 1, batch, dtype=np.int32)
    return [f16(batch, heads, group, 128), cache, cache, table, lengths]


@CASES.peer_of(
    "paged decode, 4 queries a head, f16",
    paged_decode,
    paged_arguments,
    1.5,
    small={"batch": 3, "heads": 2, "pages": 2},
    needs_matrices=True,
)
def paged_decode_in_torch(q, keys, values, table, lengths):
    k, v = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (keys, values))
    is_filled = torch.arange(k.shape[2], device=q.device) < lengths[:, None]
    return functional.scaled_dot_product_attention(q, k, v, attn_mask=is_filled[:, None, None])


@kg.kernel
def document_attention(q, k, v, start):
    h, i, d, e = kg.axes(4)
    state = (-kg.inf, 0.0, 0.0)
    for j in kg.tiles(start[i], i + 1):
        state = softmax_step(state, kg.sum(q[h, i, d] * k[h, j, d], over=d) * q.shape[2] ** -0.5, v[h, j, e], j)
    return (state[2] / state[1]).astype(q.dtype).order(h, i, e)


def _documents(heads: int = 8, n: int = 8192, d: int = 64) -> list[Any]:
    edges = np.concatenate([[0], _sorted_below(n, 7)]).astype(np.int32)
    return [*[f16(heads, n, d)] * 3, edges[np.searchsorted(edges, np.arange(n), "right") - 1]]


@CASES.peer_of(
    "attention within 8 documents, f16",
    document_attention,
    _documents,
    1.5,
    small={"heads": 2, "n": 40, "d": 16},
    needs_matrices=True,
)
def _(q, k, v, start):
    j = torch.arange(len(start), device=q.device)
    is_seen = (j <= j[:, None]) & (j >= start[:, None])
    return functional.scaled_dot_product_attention(q[None], k[None], v[None], attn_mask=is_seen)[0]


@kg.kernel
def segment_sum(x, segment, *, count=50_000):
    i, d = kg.axes(2)
    out = kg.zeros((count, x.shape[1]), x.dtype)
    out[segment[i], d] += x[i, d]
    return out


@CASES.peer_of(
    "segment sum, sorted",
    segment_sum,
    lambda n=10**6, d=64: [f32(n, d), _sorted_below(50_000, n)],
    0.8,
    small={"n": 60, "d": 6},
)
def _(x, segment):
    return x.new_zeros(50_000, x.shape[1]).index_add_(0, segment, x)


@kg.kernel
def selective_scan(u, delta, A, B, C, D):
    b, d, n = kg.axes(3)
    y, h = kg.empty(u.shape, u.dtype), 0.0
    for t in range(u.shape[2]):
        dt = delta[b, d, t]
        h = kg.exp(dt * A[d, n]) * h + dt * B[b, n, t] * u[b, d, t]
        y[b, d, t] = kg.sum(h * C[b, n, t], over=n) + D[d] * u[b, d, t]
    return y


def _mamba(d: int = 1536, n: int = 16, t: int = 2048) -> list[Any]:
    rng = np.random.default_rng(0)
    delta, decay = np.abs(f32(2, d, t, scale=0.1).draw(rng)), -np.abs(f32(d, n).draw(rng))
    return [f32(2, d, t), delta, decay, f32(2, n, t), f32(2, n, t), f32(d)]


@CASES.peer_of("Mamba's scan, as a loop of steps", selective_scan, _mamba, 2, small={"d": 5, "n": 4, "t": 19})
def _(u, delta, A, B, C, D):
    """A doubling scan, since a loop of steps takes minutes to compile."""
    a, h = torch.exp(delta[:, :, None] * A[..., None]), (delta * u)[:, :, None] * B[:, None]
    for power in range((u.shape[2] - 1).bit_length()):
        step = 1 << power
        h = h + a * functional.pad(h[..., :-step], (step, 0))
        a = a * functional.pad(a[..., :-step], (step, 0), value=1.0)
    return (h * C[:, None]).sum(2) + D[:, None] * u


@kg.kernel
def scaled_matmul(a, b):
    m, n, k = kg.axes(3)
    return kg.sum(0.5 * a[m, k] * b[k, n], over=k).order(m, n)


@CASES.peer_of(
    "matmul with a scale inside its sum, f16",
    scaled_matmul,
    lambda m=4096, n=4096, k=4096: [f16(m, k, scale=0.1), f16(k, n, scale=0.1)],
    0.42,
    small={"m": 20, "n": 24, "k": 32},
    needs_matrices=True,
)
def _(a, b):
    return 0.5 * (a @ b)


@kg.kernel
def expert_for_each_row(x, w, expert):
    m, n, k = kg.axes(3)
    return kg.sum(x[m, k] * w[expert[m], n, k], over=k).astype(x.dtype).order(m, n)


@kg.kernel
def experts_by_offsets(x, w, starts):
    n, k = kg.axes(2)
    e, out = kg.arange(w.shape[0]), kg.empty((x.shape[0], w.shape[1]), x.dtype)
    for m in kg.tiles(starts[e], starts[e + 1]):
        out[m, n] = kg.sum(x[m, k] * w[e, n, k], over=k)
    return out


def _loop_over_experts(edges: list[int]) -> Callable[..., Any]:
    """PyTorch is told the groups' sizes on the host."""
    return lambda x, w, _: torch.cat([functional.linear(x[edges[e] : edges[e + 1]], w[e]) for e in range(len(w))])


_EXPERTS, _EDGES = _sorted_below(8, 4096), [0, *_sorted_below(16384, 7).tolist(), 16384]
CASES.peer_of(
    "grouped GEMM, an expert for each row, f16",
    expert_for_each_row,
    lambda n=1024, k=1024: [f16(4096, k), f16(8, n, k, scale=k**-0.5), _EXPERTS],
    small={"n": 4, "k": 8},
    needs_matrices=True,
)(_loop_over_experts(np.searchsorted(_EXPERTS, np.arange(9)).tolist()))
CASES.peer_of(
    "grouped GEMM by offsets, f16",
    experts_by_offsets,
    lambda n=2048, k=2048: [f16(16384, k), f16(8, n, k, scale=k**-0.5), np.int32(_EDGES)],
    0.4,
    small={"n": 4, "k": 8},
    needs_matrices=True,
)(_loop_over_experts(_EDGES))


@kg.kernel
def max_pool(x):
    n, c = kg.axes(2)
    y, z, r, s = kg.arange((x.shape[2] + 1) // 2), kg.arange((x.shape[3] + 1) // 2), kg.arange(3), kg.arange(3)
    return kg.max(x.get(n, c, 2 * y + r - 1, 2 * z + s - 1, fill=-kg.inf), over=(r, s)).order(n, c, y, z)


@CASES.peer_of(
    "max pool 3x3, stride 2",
    max_pool,
    lambda c=64, h=112, w=112: [f32(128, c, h, w)],
    0.9,
    small={"c": 1, "h": 9, "w": 10},
)
def _(x):
    return functional.max_pool2d(x, 3, 2, 1)


@kg.kernel
def depthwise(x, w):
    n, c, r, s = kg.axes(4)
    y, z, pad = kg.arange(x.shape[2]), kg.arange(x.shape[3]), w.shape[1] // 2
    return kg.sum(x.get(n, c, y + r - pad, z + s - pad, fill=0) * w[c, r, s], over=(r, s)).order(n, c, y, z)


def _planes(c: int = 192, side: int = 56, size: int = 3) -> list[Any]:
    return [f32(64, c, side, side), f32(c, size, size)]


@CASES.peer_of(
    "depthwise 7x7, after a call with 3x3",
    kg.kernel(depthwise),
    functools.partial(_planes, size=7),
    4.05,
    earlier_call=lambda x, w: (x, kg.asarray(np.ones((192, 3, 3), np.float32), device=x.device)),
)
@CASES.peer_of("depthwise 7x7", kg.kernel(depthwise), functools.partial(_planes, size=7), 4.5)
@CASES.peer_of("depthwise 3x3", depthwise, _planes, 2.2, small={"c": 2, "side": 9})
def _(x, w):
    return functional.conv2d(x, w[:, None], padding=w.shape[1] // 2, groups=len(w))


@kg.kernel
def gaussian_blur(image, taps):
    """Blurs the rows into a temporary, and then its columns. The edges repeat."""
    h, w, _ = image.shape
    c, t = kg.axes(2)
    y, x, radius = kg.arange(h), kg.arange(w), taps.shape[0] // 2
    rows = kg.sum(image[y, kg.clip(x + t - radius, 0, w - 1), c] * taps[t], over=t).order(y, x, c)
    out = kg.sum(rows[kg.clip(y + t - radius, 0, h - 1), x, c] * taps[t], over=t)
    return (out + 0.5).astype(kg.u8).order(y, x, c)


def _photo(h: int = 4320, w: int = 7680) -> list[Any]:
    taps = np.exp(-(np.arange(-4, 5, dtype=np.float32) ** 2) / 8)
    return [below(256, h, w, 3, dtype=np.uint8), taps / taps.sum()]


@CASES.peer_of("Gaussian blur 9x9, u8 channels last", gaussian_blur, _photo, 7, small={"h": 13, "w": 17})
def _(image, taps):
    planes = functional.pad(image.permute(2, 0, 1)[:, None].float(), (4, 4, 4, 4), mode="replicate")
    planes = functional.conv2d(functional.conv2d(planes, taps.view(1, 1, 1, 9)), taps.view(1, 1, 9, 1))
    return (planes[:, 0] + 0.5).to(torch.uint8).permute(1, 2, 0).contiguous()


@kg.kernel
def nearest_centre(x, centres):
    i, j, d = kg.axes(3)
    return kg.argmin(kg.sum((x[i, d] - centres[j, d]) ** 2, over=d), over=j).order(i)


def _clusters(n: int = 2**18, k: int = 1024, d: int = 64) -> list[Any]:
    """Each point lies near one centre, so there are no near ties."""
    rng = np.random.default_rng(0)
    centres = f32(k, d).draw(rng)
    return [centres[rng.integers(0, k, n)] + f32(n, d, scale=0.1).draw(rng), centres]


@CASES.peer_of("k-means assignment", nearest_centre, _clusters, 0.8, small={"n": 50, "k": 7, "d": 5})
def _(x, centres):
    return torch.cdist(x, centres).argmin(1).int()


@kg.kernel
def max_and_argmax(x):
    a, b, c = kg.axes(3)
    return kg.max(x[a, b, c], over=b).order(a, c), kg.argmax(x[a, b, c], over=b).order(a, c)


@CASES.peer_of(
    "max and argmax of a middle axis",
    max_and_argmax,
    lambda a=128, b=4096, c=255: [f32(a, b, c)],
    0.9,
    small={"a": 3, "b": 11, "c": 7},
)
def _(x):
    values, places = x.max(1)
    return values, places.int()


@kg.kernel
def add_rms_norm(x, residual, w):
    r, c = kg.axes(2)
    h = x[r, c] + residual[r, c]
    y = h * kg.rsqrt(kg.mean(h * h, over=c) + 1e-6) * w[c]
    return y.astype(x.dtype).order(r, c), h.astype(x.dtype).order(r, c)


@CASES.peer_of(
    "add and RMS norm, f16",
    add_rms_norm,
    lambda r=16384, c=4096: [f16(r, c), f16(r, c), f16(c)],
    0.95,
    small={"r": 9, "c": 40},
)
def _(x, residual, w):
    h = x.float() + residual.float()
    return (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6) * w).half(), h.half()


@kg.kernel
def sparse_times_vector(starts, columns, values, x):
    row = kg.arange(starts.shape[0] - 1)
    total = 0.0
    for j in kg.tiles(starts[row], starts[row + 1]):
        total += kg.sum(values[j] * x[columns[j]], over=j)
    return total.order(row)


def sparse_rows(lengths: np.ndarray, width: int) -> list[Any]:
    """The offsets, columns and values of a CSR matrix with rows of these lengths. A row's columns rise."""
    starts = offsets(lengths)
    step = np.repeat(width // np.maximum(lengths, 1), lengths).astype(np.int32)
    place = np.arange(starts[-1], dtype=np.int32) - np.repeat(starts[:-1], lengths)
    jitter = below(2**30, len(place)).draw(np.random.default_rng(0)) % step
    return [starts, place * step + jitter, f32(len(place))]


def _log_normal_rows(rows: int = 10**6) -> list[Any]:
    lengths = np.random.default_rng(0).lognormal(math.log(24) - 0.5, 1.0, rows)
    return [*sparse_rows(np.minimum(lengths, 4800).astype(np.int32), 10**6), f32(10**6)]


def _power_law_rows(rows: int = 10**6) -> list[Any]:
    lengths = 4 * np.random.default_rng(0).pareto(1.15, rows)
    return [*sparse_rows(np.minimum(lengths, 500_000).astype(np.int32), 10**6), f32(10**6)]


@CASES.peer_of("CSR times a vector, rows of a power law", kg.kernel(sparse_times_vector), _power_law_rows)
@CASES.peer_of("CSR times a vector, log-normal rows", sparse_times_vector, _log_normal_rows, 0.9, small={"rows": 20})
@torch.compiler.disable  # Inductor has no sparse tensors, so both modes call cuSPARSE.
def csr_times_in_torch(starts, columns, values, x):
    return torch.sparse_csr_tensor(starts, columns, values, (len(starts) - 1, len(x)), check_invariants=False) @ x


@kg.kernel
def int4_linear(x, packed, scales, *, group=128):
    m, n, k = kg.axes(3)
    q = (packed[n, k // 2] >> (k % 2 * 4)) & 15
    w = ((q - 8) * scales[n, k // group]).astype(kg.f16)
    return kg.sum(x[m, k] * w, over=k).astype(kg.f16).order(m, n)


def int4_arguments(m: int = 1, n: int = 28672, groups: int = 64) -> list[Any]:
    return [f16(m, 128 * groups), below(256, n, 64 * groups, dtype=np.uint8), f16(n, groups, scale=0.01)]


@CASES.peer_of("int4 linear, one row of f16", int4_linear, int4_arguments, 3.5, small={"n": 24, "groups": 2})
def int4_linear_in_torch(x, packed, scales):
    q = torch.stack([packed & 15, packed >> 4], -1).view(*scales.shape, -1)
    return functional.linear(x, ((q.half() - 8) * scales[..., None]).flatten(1))


def _gguf_case(kind: str, size: int) -> None:
    """PyTorch has no such product, so it is timed on f16 weights."""

    def arguments() -> list[Any]:
        blocks = below(256, 49152, 128, size, dtype=np.uint8).draw(np.random.default_rng(0))
        blocks[..., 1] = 0x20  # The high byte of each scale, which is then about 0.01.
        return [f16(1, 4096), blocks.reshape(49152, -1)]

    def expanded(x: torch.Tensor, blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        blocks = blocks.to(torch.uint8).view(49152, 128, size)
        scales, quants = blocks[..., :2].contiguous().view(torch.float16), blocks[..., 2:]
        steps = quants.view(torch.int8) if kind == "Q8_0" else torch.cat([quants & 15, quants >> 4], -1).half() - 8
        return x, (steps * scales).flatten(1).to(x.dtype)

    name = f"GGUF {kind}, one row of f16"
    CASES.peer_of(name, lambda x, blocks: ops.matmul_gguf(x, blocks, kind), arguments, peer_arguments=expanded)(
        functional.linear
    )


_gguf_case("Q4_0", 18)
_gguf_case("Q8_0", 34)


@kg.kernel
def swiglu(x, gate, up):
    m, n, k = kg.axes(3)
    g = kg.sum(x[m, k] * gate[n, k], over=k)
    u = kg.sum(x[m, k] * up[n, k], over=k)
    return (g * kg.sigmoid(g) * u).astype(x.dtype).order(m, n)


@CASES.peer_of(
    "SwiGLU's two products, f16",
    swiglu,
    lambda m=2048, n=11008, k=4096: [f16(m, k), *[f16(n, k, scale=k**-0.5)] * 2],
    0.5,
    small={"m": 20, "n": 24, "k": 32},
    needs_matrices=True,
)
def _(x, gate, up):
    return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)


@kg.kernel
def linear_with_zero_points(x, w, zeros, scales):
    m, n, k = kg.axes(3)
    return (kg.sum((x[m, k] - zeros[m]) * w[n, k], over=k) * scales[n]).astype(kg.f16).order(m, n)


def zero_point_arguments(n: int = 4096) -> list[Any]:
    return [below(256, n, n, dtype=np.uint8), below(256, n, n, dtype=np.int8), below(256, n), f32(n, scale=1e-5)]


@CASES.peer_of(
    "linear layer of u8 less a zero point, by i8",
    linear_with_zero_points,
    zero_point_arguments,
    0.45,
    small={"n": 32},
    needs_matrices=True,
)
def _(x, w, zeros, scales):
    products = torch._int_mm((x.int() - 128).to(torch.int8), w.T)
    return ((products + (128 - zeros[:, None]) * w.sum(1, dtype=torch.int32)) * scales).half()


@kg.kernel
def pruned_linear(x, w, keep):
    m, n, k = kg.axes(3)
    return kg.sum(x[m, k] * kg.where(keep[n, k] > 0, w[n, k], 0), over=k).astype(kg.f16).order(m, n)


@CASES.peer_of(
    "linear layer with masked weights, f16",
    pruned_linear,
    lambda n=4096: [f16(n, n), f16(n, n, scale=n**-0.5), below(2, n, n, dtype=np.uint8)],
    0.45,
    small={"n": 32},
    needs_matrices=True,
)
def _(x, w, keep):
    return functional.linear(x, torch.where(keep > 0, w, 0))


@kg.kernel
def potential_energy(positions, masses):
    i, j, c = kg.axes(3)
    square = kg.sum((positions[i, c] - positions[j, c]) ** 2, over=c)
    return kg.sum(masses[i] * masses[j] * kg.rsqrt(square + 0.1), over=(i, j)).order()


@CASES.peer_of(
    "one sum over all pairs of bodies",
    potential_energy,
    lambda n=16384: [f32(n, 3), uniform(0.5, 1, n)],
    0.8,
    small={"n": 20},
)
def _(positions, masses):
    square = sum((along[:, None] - along) ** 2 for along in positions.T)
    return (masses[:, None] * masses * torch.rsqrt(square + 0.1)).sum()


@kg.kernel
def depthwise_filter_gradient(x, grad):
    (n, c, i, j), u, v = kg.axes(4), kg.arange(7), kg.arange(7)
    return kg.sum(x.get(n, c, i + u - 3, j + v - 3, fill=0) * grad[n, c, i, j], over=(n, i, j)).order(c, u, v)


@CASES.peer_of(
    "gradient of a depthwise 7x7 filter",
    depthwise_filter_gradient,
    lambda n=64, c=96, side=56: [f32(n, c, side, side)] * 2,
    0.8,
    small={"n": 2, "c": 3, "side": 9},
)
def _(x, grad):
    channels = x.shape[1]
    return torch.nn.grad.conv2d_weight(x, (channels, 1, 7, 7), grad, padding=3, groups=channels)[:, 0]
