"""A fifth round of kernels from other fields, with the same targets."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f16, f32

CASES = Table(usual_target=0.8, matrix_target=0.45)


@kg.kernel
def yee_step(ez, hx, hy):
    y, x = kg.axes(2)
    hx = (hx[y, x] - 0.5 * (ez.get(y + 1, x, fill=0) - ez[y, x])).order(y, x)
    hy = (hy[y, x] + 0.5 * (ez.get(y, x + 1, fill=0) - ez[y, x])).order(y, x)
    curl = hy[y, x] - hy.get(y, x - 1, fill=0) - hx[y, x] + hx.get(y - 1, x, fill=0)
    return (ez[y, x] + 0.5 * curl).order(y, x), hx, hy


@CASES.peer_of("an electromagnetic field's step", yee_step, lambda n=5000: [f32(n, n)] * 3, small={"n": 7})
def _(ez, hx, hy):
    ahead = functional.pad(ez, (0, 1, 0, 1))
    hx, hy = hx - 0.5 * (ahead[1:, :-1] - ez), hy + 0.5 * (ahead[:-1, 1:] - ez)
    curl = hy - functional.pad(hy, (1, 0))[:, :-1] - hx + functional.pad(hx, (0, 0, 1, 0))[:-1]
    return ez + 0.5 * curl, hx, hy


@kg.kernel
def solve_tridiagonal(lower, upper, right):
    (system,) = kg.axes(1)
    factors, out = kg.empty(right.shape, kg.f32), kg.empty(right.shape, kg.f32)
    factor, value = 0.0, 0.0
    for i in range(right.shape[0]):
        pivot = 4 - lower[i, system] * factor
        factor, value = upper[i, system] / pivot, (right[i, system] - lower[i, system] * value) / pivot
        factors[i, system], out[i, system] = factor, value
    for i in range(right.shape[0] - 2, -1, -1):
        out[i, system] -= factors[i, system] * out[i + 1, system]
    return out


@CASES.peer_of(
    "many tridiagonal systems",
    solve_tridiagonal,
    lambda n=16, systems=10**6: [f32(n, systems, scale=0.3)] * 3,
    small={"n": 11, "systems": 5},
)
def _(lower, upper, right):
    factors, out = [0], [0]
    for i in range(len(right)):
        pivot = 4 - lower[i] * factors[-1]
        factors.append(upper[i] / pivot)
        out.append((right[i] - lower[i] * out[-1]) / pivot)
    for i in range(len(right) - 1, 0, -1):
        out[i] = out[i] - factors[i] * out[i + 1]
    return torch.stack(out[1:])


@kg.kernel
def invariant_masses(particles):
    event, i, j = kg.axes(3)
    energy, *momentum = (particles[event, i, c] + particles[event, j, c] for c in range(4))
    mass = energy**2 - sum(p**2 for p in momentum)
    return kg.max(kg.where(i < j, mass, -kg.inf), over=(i, j)).order(event)


@CASES.peer_of(
    "the heaviest pair in each collision",
    invariant_masses,
    lambda n=500_000, k=20: [f32(n, k, 4)],
    small={"n": 3, "k": 5},
)
def _(particles):
    energy, *momentum = (particles[:, :, None] + particles[:, None]).unbind(3)
    place = torch.arange(particles.shape[1], device=particles.device)
    return torch.where(place[:, None] < place, energy**2 - sum(p**2 for p in momentum), -torch.inf).amax((1, 2))


@kg.kernel
def inverse_distances(wells, levels, sites):
    site, well, c = kg.axes(3)
    weight = 1 / (kg.sum((sites[site, c] - wells[well, c]) ** 2, over=c) + 0.01)
    return (kg.sum(weight * levels[well], over=well) / kg.sum(weight, over=well)).order(site)


@CASES.peer_of(
    "interpolation by inverse distances",
    inverse_distances,
    lambda wells=2000, sites=500_000: [f32(wells, 2), f32(wells), f32(sites, 2)],
    small={"wells": 9, "sites": 5},
)
def _(wells, levels, sites):
    weight = 1 / (((sites[:, None] - wells) ** 2).sum(2) + 0.01)
    return (weight * levels).sum(1) / weight.sum(1)


@kg.kernel
def grade_colours(image, table):
    (pixel,), c = kg.axes(1), kg.arange(3)
    red, green, blue = (image[pixel, n] >> 3 for n in range(3))
    return table[red, green, blue, c].order(pixel, c)


@CASES.peer_of(
    "colour grading by a table",
    grade_colours,
    lambda n=2**24: [below(256, n, 3, dtype=np.uint8), below(256, 32, 32, 32, 3, dtype=np.uint8)],
    small={"n": 9},
)
def _(image, table):
    return table[(image >> 3).long().unbind(1)]


@kg.kernel
def block_matches(frame, earlier):
    y, x = kg.arange(frame.shape[0] // 8), kg.arange(frame.shape[1] // 8)
    dy, dx, r, s = kg.arange(9), kg.arange(9), kg.arange(8), kg.arange(8)
    moved = earlier.get(8 * y + r + dy - 4, 8 * x + s + dx - 4, fill=0)
    return kg.min(kg.sum(kg.abs(frame[8 * y + r, 8 * x + s] - moved.astype(kg.i32)), over=(r, s)), over=(dy, dx)).order(
        y, x
    )


@CASES.peer_of(
    "a video encoder's motion search",
    block_matches,
    lambda h=270, w=480: [below(256, 8 * h, 8 * w, dtype=np.uint8)] * 2,
    small={"h": 2, "w": 3},
)
def _(frame, earlier):
    h, w = frame.shape
    moved = functional.pad(earlier.int(), (4, 4, 4, 4)).unfold(0, h, 1).unfold(1, w, 1)
    return (frame - moved).abs().reshape(81, h // 8, 8, w // 8, 8).sum((2, 4), dtype=torch.int32).amin(0)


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
def tour_lengths(tours, distances):
    tour, stop = kg.axes(2)
    return kg.sum(distances[tours[tour, stop], tours.get(tour, stop + 1, mode="wrap")], over=stop).order(tour)


@CASES.peer_of(
    "lengths of a salesman's tours",
    tour_lengths,
    lambda tours=100_000, cities=200: [below(cities, tours, cities, dtype=np.int16), f32(cities, cities)],
    small={"tours": 3, "cities": 7},
)
def _(tours, distances):
    return distances[tours.long(), tours.roll(-1, 1).long()].sum(1)


@kg.kernel
def von_mises(strain, elasticity):
    point, i, j = kg.axes(3)
    xx, yy, zz, xy, yz, zx = kg.unstack(kg.sum(elasticity[i, j] * strain[point, j], over=j), i)
    normal = (xx - yy) ** 2 + (yy - zz) ** 2 + (zz - xx) ** 2
    return kg.sqrt(normal / 2 + 3 * (xy**2 + yz**2 + zx**2)).order(point)


@CASES.peer_of("von Mises stresses", von_mises, lambda n=10**7: [f32(n, 6), f32(6, 6)], small={"n": 5})
def _(strain, elasticity):
    xx, yy, zz, xy, yz, zx = (elasticity * strain[:, None]).sum(2).unbind(1)
    normal = (xx - yy) ** 2 + (yy - zz) ** 2 + (zz - xx) ** 2
    return (normal / 2 + 3 * (xy**2 + yz**2 + zx**2)).sqrt()


@kg.kernel
def cfar(power):
    sweep, cell = kg.axes(2)
    t = kg.arange(12)
    around = power.get(sweep, cell - 3 - t, fill=0) ** 2 + power.get(sweep, cell + 3 + t, fill=0) ** 2
    return (power[sweep, cell] ** 2 - kg.mean(around, over=t)).order(sweep, cell)


@CASES.peer_of(
    "a radar's detector", cfar, lambda sweeps=8192, cells=4000: [f32(sweeps, cells)], small={"sweeps": 2, "cells": 33}
)
def _(power):
    means = (functional.pad(power, (14, 14)) ** 2).unfold(1, 12, 1).mean(2)
    return power**2 - means[:, : power.shape[1]] - means[:, 17:]


@kg.kernel
def phase_locking(phases):
    trial, a, b, t = kg.axes(4)
    difference = phases[trial, a, t] - phases[trial, b, t]
    return kg.hypot(kg.mean(kg.cos(difference), over=t), kg.mean(kg.sin(difference), over=t)).order(trial, a, b)


@CASES.peer_of(
    "phase locking between electrodes",
    phase_locking,
    lambda trials=100, channels=64, t=1000: [f32(trials, channels, t)],
    small={"trials": 2, "channels": 3, "t": 9},
)
def _(phases):
    difference = phases[:, :, None] - phases[:, None]
    return difference.cos().mean(3).hypot(difference.sin().mean(3))


@kg.kernel
def scores_of_boards(boards, features, hidden):
    board, piece, unit = kg.axes(3)
    summed = kg.sum(features[boards[board, piece], unit], over=piece)
    return kg.sum(kg.clip(summed, 0, 1) ** 2 * hidden[unit], over=unit).order(board)


@CASES.peer_of(
    "evaluating chess positions, f16",
    scores_of_boards,
    lambda n=50_000, units=256: [below(40_960, n, 30), f16(40_960, units, scale=0.1), f32(units)],
    small={"n": 3, "units": 5},
)
def _(boards, features, hidden):
    return (features[boards].float().sum(1).clamp(0, 1) ** 2 * hidden).sum(1)


@kg.kernel
def shares_of_market(tastes, traits, prices):
    market, buyer, product, k = kg.axes(4)
    appeal = kg.exp(kg.sum(tastes[buyer, k] * traits[market, product, k], over=k) - prices[market, product])
    return kg.mean(appeal / (1 + kg.sum(appeal, over=product)), over=buyer).order(market, product)


@CASES.peer_of(
    "market shares in a mixed logit",
    shares_of_market,
    lambda markets=2000, buyers=1000, products=25: [
        f32(buyers, 5),
        f32(markets, products, 5, scale=0.3),
        f32(markets, products),
    ],
    small={"markets": 2, "buyers": 9, "products": 3},
)
def _(tastes, traits, prices):
    appeal = (traits @ tastes.T - prices[..., None]).exp()
    return (appeal / (1 + appeal.sum(1, keepdim=True))).mean(2)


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
