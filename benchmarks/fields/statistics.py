"""Statistics."""

import numpy as np
import torch

import kgen as kg
from benchmarks.case import below, f32, uniform
from benchmarks.fields import field_table

CASES = field_table()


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
def mixture_responsibilities(x, means, precisions, priors):
    n, k, d = kg.axes(3)
    score = priors[k] - 0.5 * kg.sum((x[n, d] - means[k, d]) ** 2 * kg.abs(precisions[k, d]), over=d)
    weight = kg.exp(score - kg.max(score, over=k))
    return (weight / kg.sum(weight, over=k)).order(n, k)


@CASES.peer_of(
    "a Gaussian mixture's E step",
    mixture_responsibilities,
    lambda n=500_000, k=48, d=20: [f32(n, d), f32(k, d), f32(k, d), f32(k)],
    small={"n": 9, "k": 5, "d": 3},
)
def _(x, means, precisions, priors):
    return (priors - 0.5 * ((x[:, None] - means) ** 2 * precisions.abs()).sum(2)).softmax(1)


@kg.kernel
def rank_correlation(a, b):
    series, i, j = kg.axes(3)
    agreement = kg.sign(a[series, i] - a[series, j]) * kg.sign(b[series, i] - b[series, j])
    return kg.mean(agreement, over=(i, j)).order(series)


@CASES.peer_of(
    "Kendall's rank correlation",
    rank_correlation,
    lambda n=2000, length=500: [f32(n, length)] * 2,
    small={"n": 2, "length": 9},
)
def _(a, b):
    return ((a[:, None] - a[..., None]).sign() * (b[:, None] - b[..., None]).sign()).mean((1, 2))


@kg.kernel
def goodness_of_fit(observed):
    table, r, c = kg.axes(3)
    count = observed[table, r, c] + 1.0
    expected = kg.sum(count, over=r) * kg.sum(count, over=c) / kg.sum(count, over=(r, c))
    return kg.sum((count - expected) ** 2 / expected, over=(r, c)).order(table)


@CASES.peer_of(
    "chi-squared tests of contingency tables",
    goodness_of_fit,
    lambda n=10**6, r=5, c=7: [below(100, n, r, c)],
    small={"n": 3, "r": 2, "c": 3},
)
def _(observed):
    count = observed + 1.0
    expected = count.sum(1, keepdim=True) * count.sum(2, keepdim=True) / count.sum((1, 2), keepdim=True)
    return ((count - expected) ** 2 / expected).sum((1, 2))


@kg.kernel
def bootstrap_means(sample, draws):
    replicate, i, feature = kg.axes(3)
    return kg.mean(sample[draws[replicate, i], feature], over=i).order(replicate, feature)


@CASES.peer_of(
    "bootstrapped means",
    bootstrap_means,
    lambda n=5000, replicates=4000, features=6: [f32(n, features), below(n, replicates, n)],
    small={"n": 9, "replicates": 3, "features": 2},
)
def _(sample, draws):
    return sample[draws].mean(1)


@kg.kernel
def cholesky(matrices):
    (n,) = kg.axes(1)
    lower = kg.zeros(matrices.shape, kg.f32)
    for j in range(matrices.shape[1]):
        for i in range(j, matrices.shape[1]):
            rest = matrices[n, i, j] + (8 if i == j else 0)
            for k in range(j):
                rest -= lower[n, i, k] * lower[n, j, k]
            lower[n, i, j] = kg.sqrt(rest) if i == j else rest / lower[n, j, j]
    return lower


@CASES.peer_of(
    "Cholesky factors of damped 7x7 matrices",
    cholesky,
    lambda n=300_000, size=7: [f32(n, size, size, scale=0.5)],
    small={"n": 3, "size": 4},
)
def _(matrices):
    return torch.linalg.cholesky_ex(matrices + 8 * torch.eye(matrices.shape[1], device=matrices.device)).L


@kg.kernel
def ranking_losses(scores):
    """The negative log likelihood of each list's order, by Plackett and Luce's model."""
    query, rank = kg.axes(2)
    score = scores[query, rank]
    rest = kg.scan(lambda a, b: kg.maximum(a, b) + kg.log1p(kg.exp(-kg.abs(a - b))), score, over=rank, reverse=True)
    return kg.sum(rest - score, over=rank).order(query)


@CASES.peer_of(
    "likelihoods of rankings", ranking_losses, lambda n=100_000, ranks=240: [f32(n, ranks)], small={"n": 3, "ranks": 9}
)
def _(scores):
    return (scores.flip(1).logcumsumexp(1).flip(1) - scores).sum(1)


@kg.kernel
def sinkhorn(costs):
    n, i, j = kg.axes(3)
    plan = kg.exp(-costs[n, i, j])
    for _ in range(6):
        plan /= kg.sum(plan, over=j)
        plan /= kg.sum(plan, over=i)
    return plan.order(n, i, j)


@CASES.peer_of(
    "Sinkhorn's scaling of 10x10 matrices",
    sinkhorn,
    lambda n=100_000, size=10: [f32(n, size, size)],
    small={"n": 3, "size": 4},
)
def _(costs):
    plan = (-costs).exp()
    for _ in range(6):
        plan = plan / plan.sum(2, keepdim=True)
        plan = plan / plan.sum(1, keepdim=True)
    return plan


@kg.kernel
def importance_samples(weights, dice):
    """Inverts each row's piecewise linear distribution."""
    row, cell, sample = kg.axes(3)
    share = weights[row, cell] / kg.sum(weights[row, cell], over=cell)
    so_far = kg.cumsum(share, over=cell)
    found = kg.minimum(kg.sum(so_far <= dice[row, sample], over=cell), weights.shape[1] - 1)
    return (found + 1 - (so_far.at(cell, found) - dice[row, sample]) / share.at(cell, found)).order(row, sample)


@CASES.peer_of(
    "importance sampling by inverse distributions",
    importance_samples,
    lambda n=160_000, cells=62, samples=128: [uniform(0.1, 1, n, cells), uniform(0, 1, n, samples)],
    small={"n": 3, "cells": 6, "samples": 5},
)
def _(weights, dice):
    share = weights / weights.sum(1, keepdim=True)
    so_far = share.cumsum(1)
    found = torch.searchsorted(so_far, dice, right=True).clamp(max=weights.shape[1] - 1)
    return found + 1 - (so_far.gather(1, found) - dice) / share.gather(1, found)


@kg.kernel
def best_tags(emissions, transitions):
    n, tag, before = kg.axes(3)
    count, words, _ = emissions.shape
    came_from, tags = kg.zeros(emissions.shape, kg.i32), kg.empty((count, words), kg.i32)
    score = emissions[n, 0, tag]
    for word in range(1, words):
        through = score.at(tag, before) + transitions[before, tag]
        came_from[n, word, tag] = kg.argmax(through, over=before)
        score = kg.max(through, over=before) + emissions[n, word, tag]
    best = kg.argmax(score, over=tag)
    for word in reversed(range(words)):
        tags[n, word] = best
        best = came_from[n, word, best]
    return tags


@CASES.peer_of(
    "tagging queries by Viterbi's algorithm",
    best_tags,
    lambda n=300_000, words=12, tags=9: [f32(n, words, tags), f32(tags, tags)],
    small={"n": 4, "words": 10, "tags": 3},
)
def _(emissions, transitions):
    score, came_from = emissions[:, 0], []
    for emission in emissions.unbind(1)[1:]:
        most, before = (score[:, :, None] + transitions).max(1)
        score = most + emission
        came_from.append(before)
    tags = [score.argmax(1, keepdim=True)]
    for before in reversed(came_from):
        tags.append(before.gather(1, tags[-1]))
    return torch.cat(tags[::-1], 1).int()


@kg.kernel
def abilities(items, correct, slopes, difficulties, levels):
    """Each pupil's posterior mean, from the items that an adaptive exam put to them."""
    pupil, k, level = kg.axes(3)
    item = items[pupil, k]
    chance = 0.2 + 0.8 * kg.sigmoid(slopes[item] * (levels[level] - difficulties[item]))
    score = kg.sum(kg.log(kg.where(correct[pupil, k] != 0, chance, 1 - chance)), over=k) - levels[level] ** 2 / 2
    weight = kg.exp(score - kg.max(score, over=level))
    return (kg.sum(weight * levels[level], over=level) / kg.sum(weight, over=level)).order(pupil)


@CASES.peer_of(
    "abilities from an adaptive exam",
    abilities,
    lambda pupils=100_000, asked=30, levels=41: [
        below(900, pupils, asked),
        below(2, pupils, asked, dtype=np.uint8),
        uniform(0.5, 1.5, 900),
        uniform(-2, 2, 900),
        np.linspace(-4, 4, levels, dtype=np.float32),
    ],
    small={"pupils": 4, "asked": 6, "levels": 7},
)
def _(items, correct, slopes, difficulties, levels):
    chance = 0.2 + 0.8 * (slopes[items][..., None] * (levels - difficulties[items][..., None])).sigmoid()
    score = torch.where(correct[..., None] != 0, chance, 1 - chance).log().sum(1) - levels**2 / 2
    return (score.softmax(1) * levels).sum(1)


@kg.kernel
def canberra(a, b):
    i, j, c = kg.axes(3)
    return kg.sum(kg.abs(a[i, c] - b[j, c]) / (kg.abs(a[i, c]) + kg.abs(b[j, c]) + 1e-6), over=c).order(i, j)


@CASES.peer_of(
    "Canberra distances", canberra, lambda n=3001, m=1500, c=72: [f32(n, c), f32(m, c)], small={"n": 5, "m": 4, "c": 7}
)
def _(a, b):
    return ((a[:, None] - b).abs() / (a[:, None].abs() + b.abs() + 1e-6)).sum(2)


@kg.kernel
def mahalanobis(x, precision, mean):
    n, k, i, j = kg.axes(4)
    return kg.sum((x[n, i] - mean[k, i]) * precision[k, i, j] * (x[n, j] - mean[k, j]), over=(i, j)).order(n, k)


@CASES.peer_of(
    "Mahalanobis distances",
    mahalanobis,
    lambda n=400_000, k=12, d=10: [f32(n, d), f32(k, d, d), f32(k, d)],
    small={"n": 7, "k": 3, "d": 4},
)
def _(x, precision, mean):
    d = x[:, None] - mean
    return (torch.einsum("nki,kij->nkj", d, precision) * d).sum(2)
