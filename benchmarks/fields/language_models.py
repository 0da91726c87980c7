"""Language models."""

import math

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import below, f16, f32, uniform
from benchmarks.fields import field_table
from benchmarks.formulas import softmax_step

CASES = field_table()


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
def retention(queries, keys, values, rates):
    chunk, head, i, j, d, e = kg.axes(6)
    score = kg.sum(queries[chunk, head, i, d] * keys[chunk, head, j, d], over=d)
    weight = kg.where(i >= j, score * kg.exp(-rates[head] * (i - j)), 0).astype(kg.f16)
    return kg.sum(weight * values[chunk, head, j, e], over=j).astype(kg.f16).order(chunk, head, i, e)


@CASES.peer_of(
    "retention within chunks, f16",
    retention,
    lambda chunks=128, heads=12, length=256, d=64: [
        *[f16(chunks, heads, length, d, scale=0.35)] * 2,
        f16(chunks, heads, length, 2 * d),
        np.geomspace(1 / 32, 1 / 512, heads, dtype=np.float32),
    ],
    needs_matrices=True,
    small={"chunks": 2, "heads": 2, "length": 5, "d": 3},
)
def _(queries, keys, values, rates):
    i = torch.arange(queries.shape[2], device=queries.device)
    decay = (-rates[:, None, None] * (i[:, None] - i)).exp().tril().half()
    return (queries @ keys.mT * decay) @ values


@kg.kernel
def normed_rotary(x, gains, positions, cosines, sines):
    """Normalises each head, and turns its two halves by the angles of the token's position."""
    token, head, d = kg.axes(3)
    half = x.shape[2] // 2
    normed = x[token, head, d] * kg.rsqrt(kg.mean(x[token, head, d] ** 2, over=d) + 1e-6) * gains[d]
    partner = normed.at(d, (d + half) % x.shape[2])
    cos, sin = cosines[positions[token], d % half], sines[positions[token], d % half]
    return (normed * cos + kg.where(d < half, -partner, partner) * sin).astype(kg.f16).order(token, head, d)


def rotary_inputs(tokens: int, heads: int, half: int) -> list:
    angles = np.outer(np.arange(tokens), 1e6 ** -(np.arange(half) / half)).astype(np.float32)
    return [f16(tokens, heads, 2 * half), f16(2 * half), below(tokens, tokens), np.cos(angles), np.sin(angles)]


@CASES.peer_of(
    "normalised heads with rotary positions, f16",
    normed_rotary,
    lambda tokens=24_000, heads=32, half=64: rotary_inputs(tokens, heads, half),
    small={"tokens": 5, "heads": 3, "half": 4},
)
def _(x, gains, positions, cosines, sines):
    a, b = functional.rms_norm(x.float(), gains.shape, gains.float(), 1e-6).chunk(2, 2)
    cos, sin = cosines[positions][:, None], sines[positions][:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], 2).half()


@kg.kernel
def route(logits):
    """Each token's best eight experts, their weights, and how many tokens each expert gets."""
    token, expert, slot = kg.axes(3)
    left, scores, experts = logits[token, expert], [], []
    for _ in range(8):
        scores.append(kg.max(left, over=expert))
        experts.append(kg.argmax(left, over=expert))
        left = kg.where(expert == experts[-1], -kg.inf, left)
    chosen, weight = kg.stack(experts, slot), kg.exp(kg.stack(scores, slot) - scores[0])
    loads = kg.zeros(logits.shape[1], kg.i32)
    loads[chosen] += 1
    return chosen.order(token, slot), (weight / kg.sum(weight, over=slot)).order(token, slot), loads


def distinct_logits(tokens: int, experts: int) -> list[np.ndarray]:
    """No two of a token's logits are close."""
    ranks = np.random.default_rng(0).permuted(np.tile(np.arange(experts, dtype=np.float32), (tokens, 1)), axis=1)
    return [(ranks + uniform(0, 0.5, tokens, experts)) * (8 / experts) - 4]


@CASES.peer_of(
    "routing tokens to their best experts",
    route,
    lambda tokens=65_536, experts=160: distinct_logits(tokens, experts),
    small={"tokens": 5, "experts": 11},
)
def _(logits):
    scores, chosen = logits.topk(8)
    loads = logits.new_zeros(logits.shape[1], dtype=torch.int32)
    loads.index_add_(0, chosen.flatten(), loads.new_ones(chosen.numel()))
    return chosen.int(), scores.softmax(1), loads


@kg.kernel
def delta_rule_step(state, q, k, v, gates, rates):
    """Decodes one token of a gated DeltaNet: the state fades, and is corrected towards the key's new value."""
    n, head, i, o = kg.axes(4)
    faded = state[n, head, i, o] * kg.exp(gates[n, head])
    surprise = (v[n, head, o] - kg.sum(faded * k[n, head, i], over=i)) * kg.sigmoid(rates[n, head])
    updated = faded + k[n, head, i] * surprise
    return kg.sum(updated * q[n, head, i], over=i).order(n, head, o), updated.order(n, head, i, o)


@CASES.peer_of(
    "a step of the gated delta rule",
    delta_rule_step,
    lambda n=120, heads=32, keys=128, values=128: [
        f32(n, heads, keys, values),
        *[f32(n, heads, keys, scale=0.09)] * 2,
        f32(n, heads, values),
        uniform(-1, 0, n, heads),
        f32(n, heads),
    ],
    small={"n": 2, "heads": 2, "keys": 5, "values": 6},
)
def _(state, q, k, v, gates, rates):
    faded = state * gates.exp()[..., None, None]
    surprise = (v - (faded * k[..., None]).sum(2)) * rates.sigmoid()[..., None]
    updated = faded + k[..., None] * surprise[:, :, None]
    return (updated * q[..., None]).sum(2), updated


FP4_MIDPOINTS = 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0


@kg.kernel
def to_mxfp4(x):
    """Packs two 4-bit floats to a byte. Each 32 share a power of two, so scaling rounds nothing."""
    (row,) = kg.axes(1)
    block, pair, side = kg.arange(x.shape[1] // 32), kg.arange(16), kg.arange(2)
    value = x[row, 32 * block + 2 * pair + side].astype(kg.f32)
    exponent = kg.maximum((kg.bitcast(kg.max(kg.abs(value), over=(pair, side)), kg.i32) >> 23) - 2, 1)
    size = kg.abs(value) * kg.bitcast((254 - exponent) << 23, kg.f32)
    code = sum([(size > midpoint).astype(kg.i32) for midpoint in FP4_MIDPOINTS]) + kg.where(value < 0, 8, 0)
    packed = kg.sum(code << 4 * side, over=side)
    return packed.astype(kg.u8).order(row, (block, pair)), exponent.astype(kg.u8).order(row, block)


@CASES.peer_of(
    "quantising to MXFP4",
    to_mxfp4,
    lambda rows=16_384, blocks=180: [f16(rows, 32 * blocks)],
    small={"rows": 3, "blocks": 2},
)
def _(x):
    value = x.unflatten(1, (-1, 32)).float()
    exponent = ((value.abs().amax(2, keepdim=True).view(torch.int32) >> 23) - 2).clamp(min=1)
    size = value.abs() * ((254 - exponent) << 23).view(torch.float32)
    code = (sum((size > midpoint).byte() for midpoint in FP4_MIDPOINTS) + 8 * (value < 0).byte()).flatten(1)
    return code[:, ::2] | code[:, 1::2] << 4, exponent[..., 0].byte()


@kg.kernel
def sample_min_p(logits, temperatures, floors, waits):
    """Drops the words under a share of the likeliest one's chance. The rest race, with exponential waits."""
    n, word = kg.axes(2)
    scaled = logits[n, word] / temperatures[n]
    chance = kg.exp(scaled - kg.max(scaled, over=word))
    return kg.argmax(kg.where(chance >= floors[n], chance / waits[n, word], 0), over=word).order(n)


@CASES.peer_of(
    "sampling words by min-p",
    sample_min_p,
    lambda n=384, words=151_936: [
        f16(n, words, scale=2),
        uniform(0.6, 1.2, n),
        uniform(0.02, 0.1, n),
        -np.log(uniform(1e-6, 0.9999, n, words)),
    ],
    small={"n": 3, "words": 23},
)
def _(logits, temperatures, floors, waits):
    chance = (logits / temperatures[:, None]).softmax(1)
    return (chance.masked_fill(chance < floors[:, None] * chance.amax(1, keepdim=True), 0) / waits).argmax(1).int()


@kg.kernel
def latent_decode(q, q_rotary, latents, k_rotary, lengths):
    """Every head attends to one compressed cache, which serves as both keys and values."""
    n, head, c, r, o = kg.axes(5)
    peak, total, weighted = -kg.inf, 0.0, 0.0
    for t in kg.tiles(lengths[n]):
        score = kg.sum(q[n, head, c] * latents[n, t, c], over=c)
        score = (score + kg.sum(q_rotary[n, head, r] * k_rotary[n, t, r], over=r)) * 192**-0.5
        top = kg.maximum(peak, kg.max(score, over=t))
        weight, decay = kg.exp(score - top), kg.exp(peak - top)
        total = total * decay + kg.sum(weight, over=t)
        weighted = weighted * decay + kg.sum(weight.astype(kg.f16) * latents[n, t, o], over=t)
        peak = top
    return (weighted / total).astype(kg.f16).order(n, head, o)


@CASES.peer_of(
    "decoding by latent attention, f16",
    latent_decode,
    lambda n=64, heads=128, t=4000, c=512, r=64: [
        f16(n, heads, c, scale=0.4),
        f16(n, heads, r, scale=0.4),
        f16(n, t, c),
        f16(n, t, r),
        np.linspace(3 * t // 4, t, n).astype(np.int32),
    ],
    needs_matrices=True,
    small={"n": 2, "heads": 3, "t": 9, "c": 6, "r": 4},
)
def _(q, q_rotary, latents, k_rotary, lengths):
    score = torch.baddbmm(q_rotary @ k_rotary.mT, q, latents.mT) * 192**-0.5
    is_past = torch.arange(latents.shape[1], device=q.device) >= lengths[:, None, None]
    return score.masked_fill(is_past, -torch.inf).softmax(2) @ latents


@kg.kernel
def index_scores(q, k, gates):
    """The cheap scores by which sparse attention picks each query's keys."""
    query, key, head, d = kg.axes(4)
    match = kg.maximum(kg.sum(q[query, head, d] * k[key, d], over=d), 0)
    return kg.sum(gates[query, head] * match, over=head).astype(kg.f16).order(query, key)


@CASES.peer_of(
    "sparse attention's indexer, f16",
    index_scores,
    lambda queries=512, keys=9000, heads=64, d=128: [
        f16(queries, heads, d, scale=0.1),
        f16(keys, d),
        f16(queries, heads, scale=0.2),
    ],
    needs_matrices=True,
    small={"queries": 3, "keys": 7, "heads": 4, "d": 5},
)
def _(q, k, gates):
    return (gates[..., None] * (q @ k.T).relu()).sum(1)


@kg.kernel
def int4_prefill(x, packed, zeros, scales):
    """Each word holds the weights of eight inputs, and each group of inputs has a zero and a scale for each output."""
    token, i, o = kg.axes(3)
    group = i // (x.shape[1] // scales.shape[0])
    level = (packed[i // 8, o] >> 4 * (i % 8)) & 15
    weight = ((level - zeros[group, o]) * scales[group, o]).astype(kg.f16)
    return kg.sum(x[token, i] * weight, over=i).astype(kg.f16).order(token, o)


@CASES.peer_of(
    "a prompt through GPTQ's 4-bit weights, f16",
    int4_prefill,
    lambda tokens=700, groups=32, words=16, o=11_008: [
        f16(tokens, 8 * words * groups),
        np.random.default_rng(0).integers(-(2**31), 2**31, (words * groups, o), np.int32),
        below(16, groups, o, dtype=np.uint8),
        f16(groups, o, scale=0.004),
    ],
    needs_matrices=True,
    small={"tokens": 3, "groups": 2, "words": 2, "o": 5},
)
def _(x, packed, zeros, scales):
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=x.device)
    levels = (packed[:, None] >> shifts[:, None] & 15).view(len(scales), -1, packed.shape[1])
    return x @ ((levels - zeros[:, None]) * scales[:, None]).flatten(0, 1)
