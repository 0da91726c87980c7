"""Layers of neural networks."""

import math

import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import below, f16
from benchmarks.fields import field_table
from benchmarks.formulas import softmax_step

CASES = field_table()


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


@kg.kernel
def embed_patches(video, weight, bias):
    n, c, f, dt, dy, dx = kg.axes(6)
    t, y, x = (kg.arange(video.shape[d] // weight.shape[d]) for d in (2, 3, 4))
    pixels = video[n, c, 2 * t + dt, 16 * y + dy, 16 * x + dx]
    return (
        (kg.sum(pixels * weight[f, c, dt, dy, dx], over=(c, dt, dy, dx)) + bias[f])
        .astype(kg.f16)
        .order(n, (t, y, x), f)
    )


@CASES.peer_of(
    "embedding the patches of videos, f16",
    embed_patches,
    lambda n=8, side=14, f=768: [f16(n, 3, 16, 16 * side, 16 * side), f16(f, 3, 2, 16, 16, scale=0.03), f16(f)],
    needs_matrices=True,
    small={"n": 1, "side": 1, "f": 3},
)
def _(video, weight, bias):
    n, c, t, h, w = video.shape
    patches = video.view(n, c, t // 2, 2, h // 16, 16, w // 16, 16).permute(0, 2, 4, 6, 1, 3, 5, 7)
    return functional.linear(patches.flatten(4).flatten(1, 3), weight.flatten(1), bias)


@kg.kernel
def lstm_cell(x, hidden, cell, weight, recurrent):
    n, unit, i, j = kg.axes(4)
    gates = [
        kg.sum(x[n, i] * weight[g, unit, i], over=i) + kg.sum(hidden[n, j] * recurrent[g, unit, j], over=j)
        for g in range(4)
    ]
    kept = kg.sigmoid(gates[0]) * cell[n, unit] + kg.sigmoid(gates[1]) * kg.tanh(gates[2])
    return (kg.sigmoid(gates[3]) * kg.tanh(kept)).astype(kg.f16).order(n, unit)


@CASES.peer_of(
    "an LSTM's cell, f16",
    lstm_cell,
    lambda n=4096, width=1024: [f16(n, width)] * 3 + [f16(4, width, width, scale=0.01)] * 2,
    needs_matrices=True,
    small={"n": 3, "width": 5},
)
def _(x, hidden, cell, weight, recurrent):
    gates = torch.addmm(x @ weight.flatten(0, 1).T, hidden, recurrent.flatten(0, 1).T).float().chunk(4, 1)
    return (gates[3].sigmoid() * (gates[0].sigmoid() * cell + gates[1].sigmoid() * gates[2].tanh()).tanh()).half()


@kg.kernel
def capsule_votes(poses, transforms):
    n, low, high, i, j = kg.axes(5)
    return kg.sum(poses[n, low, i] * transforms[low, high, i, j], over=i).astype(kg.f16).order(n, low, high, j)


@CASES.peer_of(
    "votes of capsules, f16",
    capsule_votes,
    lambda n=512, low=1152: [f16(n, low, 8), f16(low, 10, 8, 16)],
    small={"n": 3, "low": 2},
)
def _(poses, transforms):
    return torch.einsum("nli,lhij->nlhj", poses, transforms).contiguous()


@kg.kernel
def mix_tokens(x, weight, bias):
    n, token, other, c = kg.axes(4)
    mixed = kg.sum(weight[token, other] * x[n, other, c], over=other) + bias[token]
    return (x[n, token, c] * mixed).astype(kg.f16).order(n, token, c)


@CASES.peer_of(
    "gating by other tokens, f16",
    mix_tokens,
    lambda n=128, tokens=196, c=1536: [f16(n, tokens, c), f16(tokens, tokens, scale=0.07), f16(tokens)],
    needs_matrices=True,
    small={"n": 2, "tokens": 5, "c": 3},
)
def _(x, weight, bias):
    return x * (weight @ x + bias[:, None])


@kg.kernel
def upscale(image, weight, bias):
    n, c, r, s = kg.axes(4)
    y, x = kg.arange(image.shape[2]), kg.arange(image.shape[3])
    o, down, across = kg.arange(weight.shape[0] // 4), kg.arange(2), kg.arange(2)
    plane = 4 * o + 2 * down + across
    near = image.get(n, c, y + r - 1, x + s - 1, fill=0)
    out = kg.sum(near * weight[plane, c, r, s], over=(c, r, s)) + bias[plane]
    return out.astype(kg.f16).order(n, o, (y, down), (x, across))


@CASES.peer_of(
    "upscaling by a convolution and a pixel shuffle, f16",
    upscale,
    lambda h=540, w=960, c=64: [f16(1, c, h, w), f16(4 * c, c, 3, 3, scale=0.04), f16(4 * c)],
    needs_matrices=True,
    small={"h": 3, "w": 4, "c": 2},
)
def _(image, weight, bias):
    return functional.pixel_shuffle(functional.conv2d(image, weight, bias, padding=1), 2)


@kg.kernel
def dilated_gate(sound, filters, gates):
    n, c, o, tap = kg.axes(4)
    t = kg.arange(sound.shape[2])
    past = sound.get(n, c, t - 4 * (2 - tap), fill=0)
    value, gate = (kg.sum(past * weight[o, c, tap], over=(c, tap)) for weight in (filters, gates))
    return (kg.tanh(value) * kg.sigmoid(gate)).astype(kg.f16).order(n, o, t)


@CASES.peer_of(
    "a vocoder's gated, dilated convolution, f16",
    dilated_gate,
    lambda n=8, c=256, t=22_050: [f16(n, c, t), f16(c, c, 3, scale=0.03), f16(c, c, 3, scale=0.03)],
    needs_matrices=True,
    small={"n": 2, "c": 3, "t": 11},
)
def _(sound, filters, gates):
    past = functional.pad(sound, (8, 0))
    return functional.conv1d(past, filters, dilation=4).tanh() * functional.conv1d(past, gates, dilation=4).sigmoid()


@kg.kernel
def block_sparse_linear(x, blocks, columns):
    token, row, kept, i, j = kg.axes(5)
    terms = x[token, columns[row, kept] * blocks.shape[3] + j] * blocks[row, kept, i, j]
    return kg.sum(terms, over=(kept, j)).astype(kg.f16).order(token, (row, i))


@CASES.peer_of(
    "a linear layer pruned by blocks, f16",
    block_sparse_linear,
    lambda tokens=3000, rows=64, kept=12, size=64: [
        f16(tokens, rows * size),
        f16(rows, kept, size, size, scale=0.04),
        below(rows, rows, kept),
    ],
    needs_matrices=True,
    small={"tokens": 3, "rows": 3, "kept": 2, "size": 4},
)
def _(x, blocks, columns):
    picked = x.view(len(x), -1, blocks.shape[3])[:, columns]
    return torch.einsum("trkj,rkij->tri", picked, blocks).flatten(1)


@kg.kernel
def biaffine_scores(dependents, heads, weight):
    n, i, j, label, d, e = kg.axes(6)
    left = kg.sum(dependents[n, i, d] * weight[label, d, e], over=d).astype(kg.f16)
    return kg.sum(left * heads[n, j, e], over=e).astype(kg.f16).order(n, i, j, label)


@CASES.peer_of(
    "a parser's biaffine scores, f16",
    biaffine_scores,
    lambda n=128, words=75, labels=47, d=257: [f16(n, words, d), f16(n, words, d), f16(labels, d, d, scale=0.004)],
    needs_matrices=True,
    small={"n": 2, "words": 3, "labels": 2, "d": 5},
)
def _(dependents, heads, weight):
    left = torch.einsum("nid,lde->nile", dependents, weight)
    return torch.einsum("nile,nje->nijl", left, heads).contiguous()


@kg.kernel
def transposed_convolution(images, filters):
    """With 4 by 4 filters and a stride of 2, each pixel gets two taps along each side."""
    n, c, o = kg.axes(3)
    y, x, r, s = kg.arange(2 * images.shape[2]), kg.arange(2 * images.shape[3]), kg.arange(2), kg.arange(2)
    near = images.get(n, c, (y + 1) // 2 - r, (x + 1) // 2 - s, fill=0)
    total = kg.sum(near * filters[c, o, (y + 1) % 2 + 2 * r, (x + 1) % 2 + 2 * s], over=(c, r, s))
    return kg.maximum(total, 0).astype(kg.f16).order(n, o, y, x)


@CASES.peer_of(
    "a generator's transposed convolution, f16",
    transposed_convolution,
    lambda n=64, c=256, o=128, side=32: [f16(n, c, side, side), f16(c, o, 4, 4, scale=0.03)],
    needs_matrices=True,
    small={"n": 2, "c": 3, "o": 2, "side": 3},
)
def _(images, filters):
    return functional.conv_transpose2d(images, filters, stride=2, padding=1).relu()


@kg.kernel
def mix_modes(x_re, x_im, w_re, w_im):
    """A complex matrix mixes the channels of each Fourier mode."""
    mode, n, i, o = kg.axes(4)
    a, b, c, d = x_re[mode, n, i], x_im[mode, n, i], w_re[mode, i, o], w_im[mode, i, o]
    return tuple(kg.sum(v, over=i).astype(kg.f16).order(mode, n, o) for v in (a * c - b * d, a * d + b * c))


@CASES.peer_of(
    "a Fourier neural operator's modes, f16",
    mix_modes,
    lambda modes=544, n=256, c=256: [*[f16(modes, n, c)] * 2, *[f16(modes, c, c, scale=0.05)] * 2],
    needs_matrices=True,
    small={"modes": 2, "n": 3, "c": 5},
)
def _(x_re, x_im, w_re, w_im):
    return torch.baddbmm(x_re @ w_re, x_im, w_im, alpha=-1), torch.baddbmm(x_re @ w_im, x_im, w_re)


@kg.kernel
def monarch(x, first, second):
    """Two block-diagonal matrices, with a transposition between them."""
    n, block, i, j, o = kg.axes(5)
    middle = kg.sum(x[n, block, i] * first[block, j, i], over=i).astype(kg.f16)
    return kg.sum(middle * second[j, o, block], over=block).astype(kg.f16).order(n, o, j)


@CASES.peer_of(
    "a Monarch matrix's two factors, f16",
    monarch,
    lambda n=8192, side=64: [f16(n, side, side), *[f16(side, side, side, scale=0.12)] * 2],
    needs_matrices=True,
    small={"n": 3, "side": 5},
)
def _(x, first, second):
    return torch.einsum("nbj,job->noj", torch.einsum("nbi,bji->nbj", x, first), second).contiguous()


@kg.kernel
def grouped_convolution(images, filters, bias):
    n, c, r, s = kg.axes(4)
    groups = images.shape[1] // filters.shape[1]
    width = filters.shape[0] // groups
    group, o, y, x = kg.arange(groups), kg.arange(width), kg.arange(images.shape[2]), kg.arange(images.shape[3])
    near = images.get(n, group * filters.shape[1] + c, y + r - 1, x + s - 1, fill=0)
    total = kg.sum(near * filters[group * width + o, c, r, s], over=(c, r, s)) + bias[group * width + o]
    return kg.maximum(total, 0).astype(kg.f16).order(n, (group, o), y, x)


@CASES.peer_of(
    "a RegNet's grouped convolution, f16",
    grouped_convolution,
    lambda n=128, groups=8, width=56, side=28: [
        f16(n, groups * width, side, side),
        f16(groups * width, width, 3, 3, scale=0.05),
        f16(groups * width),
    ],
    needs_matrices=True,
    small={"n": 2, "groups": 2, "width": 3, "side": 4},
)
def _(images, filters, bias):
    return functional.conv2d(images, filters, bias, padding=1, groups=images.shape[1] // filters.shape[1]).relu()


@kg.kernel
def mode_product(x, u):
    b, i, j, k, r = kg.axes(5)
    return kg.sum(x[b, i, j, k] * u[j, r], over=j).order(b, i, r, k)


@CASES.peer_of(
    "a mode product of a Tucker layer, f16",
    mode_product,
    lambda b=16, i=48, j=192, k=200, r=96: [f16(b, i, j, k), f16(j, r, scale=0.1)],
    needs_matrices=True,
    small={"b": 2, "i": 3, "j": 5, "k": 4, "r": 3},
)
def _(x, u):
    return u.T @ x
