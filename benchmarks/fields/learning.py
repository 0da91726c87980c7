"""Recommenders, trees and reinforcement learning."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import below, f16, f32, offsets, uniform
from benchmarks.fields import field_table

CASES = field_table()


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
def factorisation_machine(ids, factors, weights):
    n, field, d = kg.axes(3)
    v = factors[ids[n, field], d]
    pairs = kg.sum(kg.sum(v, over=field) ** 2 - kg.sum(v * v, over=field), over=d) / 2
    return kg.sigmoid(pairs + kg.sum(weights[ids[n, field]], over=field)).order(n)


@CASES.peer_of(
    "a factorisation machine's scores",
    factorisation_machine,
    lambda n=200_000, rows=10**6: [below(rows, n, 39), f32(rows, 16, scale=0.1), f32(rows, scale=0.1)],
    small={"n": 5, "rows": 20},
)
def _(ids, factors, weights):
    v = factors[ids]
    return ((v.sum(1) ** 2 - (v * v).sum(1)).sum(1) / 2 + weights[ids].sum(1)).sigmoid()


@kg.kernel
def forest(x, features, thresholds, leaves, *, depth=6):
    n, tree = kg.arange(x.shape[0]), kg.arange(features.shape[0])
    node = 0
    for _ in range(depth):
        node = 2 * node + 1 + (x[n, features[tree, node]] > thresholds[tree, node])
    return kg.sum(leaves[tree, node - (2**depth - 1)], over=tree).order(n)


@CASES.peer_of(
    "a forest of decision trees",
    forest,
    lambda n=100_000, trees=200: [f32(n, 50), below(50, trees, 63), f32(trees, 63), f32(trees, 64)],
    small={"n": 5, "trees": 3},
)
def _(x, features, thresholds, leaves):
    tree = torch.arange(len(features), device=x.device)
    node = torch.zeros(len(x), len(features), dtype=torch.long, device=x.device)
    for _ in range(6):
        node = 2 * node + 1 + (x.gather(1, features[tree, node].long()) > thresholds[tree, node])
    return leaves[tree, node - 63].sum(1)


@kg.kernel
def bellman_backup(values, successors, chances, rewards):
    state, action, outcome = kg.axes(3)
    expected = kg.sum(chances[state, action, outcome] * values[successors[state, action, outcome]], over=outcome)
    worth = rewards[state, action] + 0.95 * expected
    return kg.max(worth, over=action).order(state)


@CASES.peer_of(
    "a Bellman backup",
    bellman_backup,
    lambda n=500_000, actions=6: [f32(n), below(n, n, actions, 5), f32(n, actions, 5), f32(n, actions)],
    small={"n": 9, "actions": 3},
)
def _(values, successors, chances, rewards):
    return (rewards + 0.95 * (chances * values[successors]).sum(2)).amax(1)


@kg.kernel
def split_histograms(bins, leaves, gradients):
    row, feature, moment = kg.axes(3)
    sums = kg.zeros((16, bins.shape[1], 256, gradients.shape[1]), kg.f32)
    sums[leaves[row], feature, bins[row, feature], moment] += gradients[row, moment]
    return sums


@CASES.peer_of(
    "histograms for boosting trees",
    split_histograms,
    lambda n=10**6, features=28: [below(256, n, features, dtype=np.uint8), below(16, n), f32(n, 2)],
    small={"n": 40, "features": 3},
)
def _(bins, leaves, gradients):
    features = bins.shape[1]
    slot = (leaves[:, None] * features + torch.arange(features, device=bins.device)) * 256 + bins
    each = gradients[:, None].expand(-1, features, -1).reshape(-1, 2)
    return gradients.new_zeros(16 * features * 256, 2).index_add(0, slot.flatten(), each).view(16, features, 256, 2)


@kg.kernel
def project_returns(chances, rewards):
    sample, atom = kg.axes(2)
    last = chances.shape[1] - 1
    place = kg.clip(rewards[sample] + 0.99 * (atom - last / 2) + last / 2, 0, last)
    lower = kg.minimum(place.astype(kg.i32), last - 1)
    out = kg.zeros(chances.shape, kg.f32)
    out[sample, lower] += chances[sample, atom] * (lower + 1 - place)
    out[sample, lower + 1] += chances[sample, atom] * (place - lower)
    return out


@CASES.peer_of(
    "projecting distributions of returns",
    project_returns,
    lambda n=2**18, atoms=51: [f32(n, atoms), f32(n, scale=2.5)],
    small={"n": 4, "atoms": 7},
)
def _(chances, rewards):
    last = chances.shape[1] - 1
    atom = torch.arange(last + 1, device=chances.device)
    place = (rewards[:, None] + 0.99 * (atom - last / 2) + last / 2).clamp(0, last)
    lower = place.long().clamp(max=last - 1)
    out = torch.zeros_like(chances).scatter_add(1, lower, chances * (lower + 1 - place))
    return out.scatter_add(1, lower + 1, chances * (place - lower))


@kg.kernel
def cross_layer(first, x, down, up, bias):
    """A recommender's features are crossed with a low-rank map of the layer before."""
    n, i, rank, o = kg.axes(4)
    low = kg.sum(x[n, i] * down[rank, i], over=i).astype(kg.f16)
    return (first[n, o] * (kg.sum(low * up[o, rank], over=rank) + bias[o]) + x[n, o]).astype(kg.f16).order(n, o)


@CASES.peer_of(
    "a recommender's cross layer, f16",
    cross_layer,
    lambda n=16_384, c=3456, rank=512: [*[f16(n, c)] * 2, f16(rank, c, scale=0.02), f16(c, rank, scale=0.04), f16(c)],
    needs_matrices=True,
    small={"n": 3, "c": 7, "rank": 4},
)
def _(first, x, down, up, bias):
    return first * functional.linear(functional.linear(x, down), up, bias) + x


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
