"""The eleventh round's products for tensor cores."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f16, uniform

CASES = Table(usual_target=0.8, matrix_target=0.45)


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
def attention_backward(q, k, v, out, upstream, log_totals):
    """Computes the weights again, from the logarithms of their totals that the forward pass kept."""
    h, i, j, d, e = kg.axes(5)
    scale = q.shape[2] ** -0.5
    weight = kg.exp(kg.sum(q[h, i, d] * k[h, j, d], over=d) * scale - log_totals[h, i])
    of_weight = kg.sum(upstream[h, i, e] * v[h, j, e], over=e)
    of_score = (weight * (of_weight - kg.sum(upstream[h, i, e] * out[h, i, e], over=e)) * scale).astype(kg.f16)
    return (
        kg.sum(of_score * k[h, j, d], over=j).astype(kg.f16).order(h, i, d),
        kg.sum(of_score * q[h, i, d], over=i).astype(kg.f16).order(h, j, d),
        kg.sum(weight.astype(kg.f16) * upstream[h, i, e], over=i).astype(kg.f16).order(h, j, e),
    )


@CASES.peer_of(
    "the gradients of attention, f16",
    attention_backward,
    lambda heads=40, t=1500, d=64: [
        *[f16(heads, t, d)] * 3,
        f16(heads, t, d, scale=0.05),
        f16(heads, t, d),
        uniform(0.4, 0.6, heads, t) + np.float32(np.log(t)),
    ],
    needs_matrices=True,
    small={"heads": 2, "t": 7, "d": 4},
)
def _(q, k, v, out, upstream, log_totals):
    scale = q.shape[2] ** -0.5
    weight = (q @ k.mT * scale - log_totals[..., None]).exp()
    of_score = (weight * (upstream @ v.mT - (upstream.float() * out).sum(2, keepdim=True)) * scale).half()
    return of_score @ k, of_score.mT @ q, weight.half().mT @ upstream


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
def capped_head_losses(hidden, embeddings, targets):
    """A language model's last layer and its cross-entropy, with logits that are softly capped at 30."""
    token, word, c = kg.axes(3)
    logit = 30 * kg.tanh(kg.sum(hidden[token, c] * embeddings[word, c], over=c) / 30)
    peak = kg.max(logit, over=word)
    log_total = peak + kg.log(kg.sum(kg.exp(logit - peak), over=word))
    return (log_total - logit.at(word, targets[token])).astype(kg.f16).order(token)


@CASES.peer_of(
    "a language model's head and capped loss, f16",
    capped_head_losses,
    lambda tokens=2048, words=50_304, c=1152: [f16(tokens, c), f16(words, c, scale=0.06), below(words, tokens)],
    needs_matrices=True,
    small={"tokens": 4, "words": 11, "c": 6},
)
def _(hidden, embeddings, targets):
    logits = 30 * ((hidden @ embeddings.T).float() / 30).tanh()
    return functional.cross_entropy(logits, targets.long(), reduction="none").half()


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


@kg.kernel
def electron_density(orbitals, matrix):
    """The density at each point of a grid, from the basis functions' values there and the density matrix."""
    point, i, j = kg.axes(3)
    mixed = kg.sum(orbitals[point, i] * matrix[i, j], over=i)
    return kg.sum(mixed * orbitals[point, j], over=j).astype(kg.f16).order(point)


@CASES.peer_of(
    "a molecule's electron density, f16",
    electron_density,
    lambda points=250_000, basis=600: [f16(points, basis, scale=0.3), f16(basis, basis, scale=0.1)],
    needs_matrices=True,
    small={"points": 7, "basis": 5},
)
def _(orbitals, matrix):
    return (orbitals @ matrix * orbitals).sum(1)


@kg.kernel
def matched_filters(traces, templates):
    """Slides known earthquakes along a network's records, and divides each match by the size of its window."""
    template, channel, tap = kg.axes(3)
    t = kg.arange(traces.shape[1] - templates.shape[2] + 1)
    window = traces[channel, t + tap]
    match = kg.sum(window * templates[template, channel, tap], over=(channel, tap))
    return (match * kg.rsqrt(kg.sum(window**2, over=(channel, tap)))).astype(kg.f16).order(template, t)


@CASES.peer_of(
    "matching templates of earthquakes, f16",
    matched_filters,
    lambda templates=256, channels=24, taps=100, t=180_000: [
        f16(channels, t + taps - 1),
        f16(templates, channels, taps, scale=0.02),
    ],
    needs_matrices=True,
    small={"templates": 3, "channels": 2, "taps": 4, "t": 9},
)
def _(traces, templates):
    energy = traces.float().square().sum(0).unfold(0, templates.shape[2], 1).sum(1)
    return (functional.conv1d(traces[None], templates)[0] * energy.rsqrt()).half()
