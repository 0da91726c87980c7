"""An eleventh round, with the same targets. Half are the kernels that people write by hand for their models."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f16, f32, uniform
from benchmarks.fields import eleventh_matrices, eleventh_sciences

CASES = Table(usual_target=0.8, matrix_target=0.45)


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
def rms_norm_backward(upstream, x, gains):
    row, c = kg.axes(2)
    inverse = kg.rsqrt(kg.mean(x[row, c] ** 2, over=c) + 1e-6)
    normed, pulled = x[row, c] * inverse, upstream[row, c] * gains[c]
    of_x = (pulled - normed * kg.mean(pulled * normed, over=c)) * inverse
    return of_x.astype(kg.f16).order(row, c), kg.sum(upstream[row, c] * normed, over=row).order(c)


@CASES.peer_of(
    "the gradients of an RMS norm, f16",
    rms_norm_backward,
    lambda rows=16_384, c=3584: [f16(rows, c, scale=0.1), f16(rows, c), f16(c)],
    small={"rows": 5, "c": 11},
)
def _(upstream, x, gains):
    upstream, x = upstream.float(), x.float()
    inverse = (x.square().mean(1, keepdim=True) + 1e-6).rsqrt()
    normed, pulled = x * inverse, upstream * gains
    of_x = (pulled - normed * (pulled * normed).mean(1, keepdim=True)) * inverse
    return of_x.half(), (upstream * normed).sum(0).half()


@kg.kernel
def policy_losses(logits, tokens, old, reference, advantages, lengths):
    """GRPO's clipped loss for each answer, with a penalty for drifting from the reference model."""
    answer, t, word = kg.axes(3)
    peak = kg.max(logits[answer, t, word], over=word)
    total = kg.sum(kg.exp(logits[answer, t, word] - peak), over=word)
    chosen = logits[answer, t, tokens[answer, t]] - peak - kg.log(total)
    ratio, drift = kg.exp(chosen - old[answer, t]), reference[answer, t] - chosen
    gain = kg.minimum(ratio * advantages[answer], kg.clip(ratio, 0.8, 1.2) * advantages[answer])
    loss = 0.04 * (kg.exp(drift) - drift - 1) - gain
    return (kg.sum(kg.where(t < lengths[answer], loss, 0), over=t) / lengths[answer]).order(answer)


@CASES.peer_of(
    "a policy's clipped loss, f16",
    policy_losses,
    lambda answers=8, t=200, words=128_256: [
        f16(answers, t, words),
        below(words, answers, t),
        *(uniform(-spread, 0, answers, t) - np.float32(np.log(words)) for spread in (1, 1.2)),
        f32(answers),
        np.linspace(t // 2 + 1, t, answers).astype(np.int32),
    ],
    small={"answers": 3, "t": 4, "words": 13},
)
def _(logits, tokens, old, reference, advantages, lengths):
    chosen = logits.gather(2, tokens[..., None].long())[..., 0] - logits.float().logsumexp(2)
    ratio, drift = (chosen - old).exp(), reference - chosen
    gain = torch.minimum(ratio * advantages[:, None], ratio.clamp(0.8, 1.2) * advantages[:, None])
    is_live = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
    return ((0.04 * (drift.exp() - drift - 1) - gain) * is_live).sum(1) / lengths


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
def regulate_lengths(phonemes, durations, positions):
    """Repeats each phoneme's features for as many frames as it lasts, and adds the frames' positions."""
    n, phoneme, frame, c = kg.axes(4)
    spoken = kg.sum(kg.cumsum(durations[n, phoneme], over=phoneme) <= frame, over=phoneme)
    return (phonemes.get(n, spoken, c, fill=0) + positions[frame, c]).order(n, frame, c)


@CASES.peer_of(
    "stretching phonemes into frames of speech",
    regulate_lengths,
    lambda n=256, phonemes=150, frames=870, c=384: [f32(n, phonemes, c), below(12, n, phonemes), f32(frames, c)],
    small={"n": 2, "phonemes": 3, "frames": 19, "c": 4},
)
def _(phonemes, durations, positions):
    frames = torch.arange(len(positions), device=positions.device).repeat(len(phonemes), 1)
    spoken = torch.searchsorted(durations.cumsum(1), frames, right=True)
    return functional.pad(phonemes, (0, 0, 0, 1)).take_along_dim(spoken[..., None], 1) + positions


@kg.kernel
def roi_align(features, boxes):
    """Pools each box into 7 x 7 bins, each the mean of four bilinear samples. A box is a corner and a size."""
    box, c = kg.axes(2)
    row, column, sy, sx = kg.arange(7), kg.arange(7), kg.arange(2), kg.arange(2)
    x = boxes[box, 0] + boxes[box, 2] * (column + (sx + 0.5) / 2) / 7 - 0.5
    y = boxes[box, 1] + boxes[box, 3] * (row + (sy + 0.5) / 2) / 7 - 0.5
    left, top = kg.floor(x).astype(kg.i32), kg.floor(y).astype(kg.i32)
    sample = 0.0
    for dy, tall in enumerate((1 - (y - top), y - top)):
        for dx, wide in enumerate((1 - (x - left), x - left)):
            sample += tall * wide * features.get(c, top + dy, left + dx, fill=0)
    return kg.mean(sample, over=(sy, sx)).astype(kg.f16).order(box, c, row, column)


@CASES.peer_of(
    "aligning a detector's regions, f16",
    roi_align,
    lambda boxes=1000, c=256, h=200, w=304: [
        f16(c, h, w),
        uniform(0.02, 1, boxes, 4) * np.float32([0.85 * w, 0.85 * h, 0.15 * w, 0.2 * h]),
    ],
    small={"boxes": 2, "c": 2, "h": 9, "w": 11},
)
def _(features, boxes):
    c, h, w = features.shape
    steps = (torch.arange(14, device=boxes.device) + 0.5) / 14
    x, y = (boxes[:, :1] + boxes[:, 2:3] * steps) / w, (boxes[:, 1:2] + boxes[:, 3:] * steps) / h
    grid = 2 * torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), 3) - 1
    samples = functional.grid_sample(features[None].float(), grid.view(1, -1, 14, 2), align_corners=False)
    return functional.avg_pool2d(samples, 2).view(c, -1, 7, 7).transpose(0, 1).half().contiguous()


@kg.kernel
def dot_interactions(features):
    """DLRM's dense feature, followed by the dot product of every pair of features."""
    n, i, j = kg.axes(3)
    count, width = features.shape[1], features.shape[2]
    c = kg.arange(width)
    out = kg.empty((features.shape[0], width + count * (count - 1) // 2), kg.f16)
    out[n, c] = features[n, 0, c]
    dot = kg.sum(features[n, i, c] * features[n, j, c], over=c)
    kg.scatter(out, (n, width + i * (i - 1) // 2 + j), dot, where=j < i)
    return out


@CASES.peer_of(
    "a recommender's pairs of features, f16",
    dot_interactions,
    lambda n=55_296, features=27, c=128: [f16(n, features, c, scale=0.3)],
    small={"n": 3, "features": 5, "c": 6},
)
def _(features):
    i, j = torch.tril_indices(features.shape[1], features.shape[1], -1, device=features.device)
    return torch.cat([features[:, 0], (features @ features.mT)[:, i, j]], 1)


CASES.extend(eleventh_sciences.CASES + eleventh_matrices.CASES)
