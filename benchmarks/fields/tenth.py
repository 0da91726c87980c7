"""A tenth round of kernels from other fields, with the same targets."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f32, uniform
from benchmarks.fields import tenth_matrices, tenth_signals

CASES = Table(usual_target=0.8, matrix_target=0.45)


@kg.kernel
def civil_dates(days):
    """The year, month and day of each count of days since 1970. An era is 400 years, which start in March."""
    (i,) = kg.axes(1)
    era, of_era = (days[i] + 719468) // 146097, (days[i] + 719468) % 146097
    year = (of_era - of_era // 1460 + of_era // 36524 - of_era // 146096) // 365
    of_year = of_era - (365 * year + year // 4 - year // 100)
    month = (5 * of_year + 2) // 153
    day = of_year - (153 * month + 2) // 5 + 1
    if month < 10:
        month += 3
    else:
        year, month = year + 1, month - 9
    return (year + 400 * era).order(i), month.order(i), day.order(i)


@CASES.peer_of(
    "calendar dates of a column of days", civil_dates, lambda n=4 * 10**7: [below(40_000, n)], small={"n": 37}
)
def _(days):
    era, of_era = (days + 719468) // 146097, (days + 719468) % 146097
    year = (of_era - of_era // 1460 + of_era // 36524 - of_era // 146096) // 365
    of_year = of_era - (365 * year + year // 4 - year // 100)
    month = (5 * of_year + 2) // 153
    day = of_year - (153 * month + 2) // 5 + 1
    return year + 400 * era + (month >= 10), torch.where(month < 10, month + 3, month - 9), day


@kg.kernel
def evapotranspiration(celsius, humidity, wind, radiation, altitude):
    """The Penman-Monteith equation, in millimetres a day."""
    day, cell = kg.axes(2)
    t, u = celsius[day, cell], wind[day, cell]
    saturated = 0.6108 * kg.exp(17.27 * t / (t + 237.3))
    slope = 4098 * saturated / (t + 237.3) ** 2
    gamma = 0.0674 * (1 - 0.0065 * altitude[cell] / 293) ** 5.26
    drying = gamma * 900 / (t + 273) * u * saturated * (1 - humidity[day, cell])
    return ((0.408 * slope * radiation[day, cell] + drying) / (slope + gamma * (1 + 0.34 * u))).order(day, cell)


@CASES.peer_of(
    "water lost by crops",
    evapotranspiration,
    lambda days=365, cells=100_000: [
        *(uniform(low, high, days, cells) for low, high in ((0, 35), (0.2, 1), (0, 8), (2, 20))),
        uniform(0, 2500, cells),
    ],
    small={"days": 5, "cells": 7},
)
def _(t, humidity, u, radiation, altitude):
    saturated = 0.6108 * (17.27 * t / (t + 237.3)).exp()
    slope = 4098 * saturated / (t + 237.3) ** 2
    gamma = 0.0674 * (1 - 0.0065 * altitude / 293) ** 5.26
    drying = gamma * 900 / (t + 273) * u * saturated * (1 - humidity)
    return (0.408 * slope * radiation + drying) / (slope + gamma * (1 + 0.34 * u))


@kg.kernel
def tax_revenues(incomes, weights, filing, thresholds, rises):
    """What each reform raises from a survey's households. The marginal rate rises at each threshold."""
    reform, household, bracket = kg.axes(3)
    above = kg.maximum(incomes[household] - thresholds[reform, filing[household], bracket], 0)
    owed = kg.sum(above * rises[reform, bracket], over=bracket)
    return kg.sum(owed * weights[household], over=household).order(reform)


@CASES.peer_of(
    "revenues of tax reforms",
    tax_revenues,
    lambda households=250_000, reforms=100, brackets=7: [
        uniform(0, 3e5, households),
        uniform(100, 900, households),
        below(4, households),
        np.sort(uniform(0, 2e5, reforms, 4, brackets)),
        uniform(0.02, 0.1, reforms, brackets),
    ],
    small={"households": 9, "reforms": 3, "brackets": 4},
)
def _(incomes, weights, filing, thresholds, rises):
    return (((incomes[:, None] - thresholds[:, filing]).relu() * rises[:, None]).sum(2) * weights).sum(1)


@kg.kernel
def cox_likelihoods(risks, died):
    """Patients are sorted by their time, so each one's risk set is those from it on."""
    model, patient = kg.axes(2)
    at_risk = kg.cumsum(kg.exp(risks[model, patient]), over=patient, reverse=True)
    return kg.sum(died[patient] * (risks[model, patient] - kg.log(at_risk)), over=patient).order(model)


@CASES.peer_of(
    "Cox's partial likelihoods",
    cox_likelihoods,
    lambda models=2000, patients=20_011: [f32(models, patients), below(2, patients, dtype=np.uint8)],
    small={"models": 3, "patients": 19},
)
def _(risks, died):
    return (died * (risks - risks.exp().flip(1).cumsum(1).flip(1).log())).sum(1)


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
def sweep_costs(prices, sizes, orders):
    """A market order takes each level of the book in turn, until it is filled."""
    (book,) = kg.axes(1)
    left, cost = orders[book], 0.0
    for level in range(prices.shape[1]):
        taken = kg.minimum(left, sizes[book, level])
        cost += taken * prices[book, level]
        left -= taken
        if left == 0:
            break
    return cost.order(book), left.order(book)


@CASES.peer_of(
    "market orders sweeping their books",
    sweep_costs,
    lambda books=1_500_000, levels=20: [
        uniform(90, 110, books, 1) + np.arange(levels, dtype=np.float32) / 100,
        below(500, books, levels),
        below(300 * levels, books),
    ],
    small={"books": 19, "levels": 10},
)
def _(prices, sizes, orders):
    before = sizes.cumsum(1, dtype=torch.int32) - sizes
    taken = torch.minimum((orders[:, None] - before).clamp(min=0), sizes)
    return (taken * prices).sum(1), orders - taken.sum(1, dtype=torch.int32)


@kg.kernel
def epidemics(seeds, contagion, contacts):
    """Twelve steps of a model of susceptible and infected shares, in age groups that mix."""
    run, age, other = kg.axes(3)
    infected = seeds[run, age]
    susceptible = 1 - infected
    for _ in range(12):
        force = contagion[run] * kg.sum(contacts[age, other] * infected.at(age, other), over=other)
        caught = susceptible * (1 - kg.exp(-force))
        susceptible, infected = susceptible - caught, 0.7 * infected + caught
    return infected.order(run, age)


@CASES.peer_of(
    "epidemics among age groups",
    epidemics,
    lambda runs=400_000, ages=16: [uniform(0, 0.05, runs, ages), uniform(0.02, 0.1, runs), uniform(0, 2, ages, ages)],
    small={"runs": 5, "ages": 4},
)
def _(infected, contagion, contacts):
    susceptible = 1 - infected
    for _ in range(12):
        caught = susceptible * (1 - (-contagion[:, None] * (infected @ contacts.T)).exp())
        susceptible, infected = susceptible - caught, 0.7 * infected + caught
    return infected


@kg.kernel
def coil_fields(points, places, currents):
    """The law of Biot and Savart, over short pieces of wire."""
    point, piece, d = kg.axes(3)
    x, y, z = (points[point, k] - places[piece, k] for k in range(3))
    a, b, c = (currents[piece, k] for k in range(3))
    cross = kg.stack((b * z - c * y, c * x - a * z, a * y - b * x), d)
    return kg.sum(cross * kg.rsqrt(x * x + y * y + z * z) ** 3, over=piece).order(point, d)


@CASES.peer_of(
    "magnetic fields of a stellarator's coils",
    coil_fields,
    lambda points=16_384, pieces=2400: [uniform(-1, 1, points, 3), uniform(1.2, 3, pieces, 3), f32(pieces, 3)],
    small={"points": 5, "pieces": 9},
)
def _(points, places, currents):
    (x, y, z), (a, b, c) = (points[:, None] - places).unbind(2), currents.unbind(1)
    fall = (x * x + y * y + z * z).rsqrt() ** 3
    return torch.stack([(part * fall).sum(1) for part in (b * z - c * y, c * x - a * z, a * y - b * x)], 1)


@kg.kernel
def sudoku_candidates(boards):
    """How many digits each empty cell may still take. An empty cell holds 0."""
    n, y, x = kg.axes(3)
    seen = 0
    for k in range(9):
        seen |= 1 << boards[n, y, k].astype(kg.i32) | 1 << boards[n, k, x].astype(kg.i32)
        seen |= 1 << boards[n, y // 3 * 3 + k // 3, x // 3 * 3 + k % 3].astype(kg.i32)
    return kg.where(boards[n, y, x] == 0, 9 - kg.popcount(seen >> 1), 0).astype(kg.u8).order(n, y, x)


def sudokus(n: int) -> list[np.ndarray]:
    digits = below(27, n, 9, 9, dtype=np.uint8).draw(np.random.default_rng(0))
    return [digits * (digits < 10)]


@CASES.peer_of("candidates in Sudoku boards", sudoku_candidates, lambda n=300_000: sudokus(n), small={"n": 2})
def _(boards):
    has = boards[..., None] == torch.arange(1, 10, device=boards.device)
    in_box = has.view(-1, 3, 3, 3, 3, 9).any(4).any(2).repeat_interleave(3, 1).repeat_interleave(3, 2)
    seen = has.any(2, keepdim=True) | has.any(1, keepdim=True) | in_box
    return (~seen).sum(3, dtype=torch.uint8) * (boards == 0)


@kg.kernel
def visit_ages(times):
    """How long each click comes after the first of its visit. A gap of half an hour starts a new visit."""
    user, click = kg.axes(2)
    time = times[user, click]
    starts = time - times.get(user, click - 1, fill=-10_000) > 1800
    ages = time - kg.cummax(kg.where(starts, time, 0), over=click)
    return ages.order(user, click), kg.sum(starts, over=click).order(user)


@CASES.peer_of(
    "visits in streams of clicks",
    visit_ages,
    lambda users=100_000, clicks=300: [uniform(0, 2200, users, clicks).astype(np.int32).cumsum(1, dtype=np.int32)],
    small={"users": 3, "clicks": 17},
)
def _(times):
    starts = times - functional.pad(times[:, :-1], (1, 0), value=-10_000) > 1800
    return times - torch.where(starts, times, 0).cummax(1).values, starts.sum(1, dtype=torch.int32)


@kg.kernel
def cluster_roots(parents):
    """Follows a forest of disjoint sets up to its roots."""
    (i,) = kg.axes(1)
    node = parents[i]
    while parents[node] != node:
        node = parents[node]
    return node.order(i)


def forest(n: int, cluster: int) -> list[np.ndarray]:
    """Each node's parent is an earlier one of its cluster, and no path is longer than 32."""
    node = np.arange(n, dtype=np.int32)
    return [node - node % cluster + (node % cluster * uniform(0, 0.75, n)).astype(np.int32)]


@CASES.peer_of(
    "roots of percolating clusters",
    cluster_roots,
    lambda n=2 * 10**7, cluster=4096: forest(n, cluster),
    small={"n": 41, "cluster": 12},
)
def _(parents):
    for _ in range(5):
        parents = parents[parents]
    return parents


@kg.kernel
def binned_spectra(masses, intensities):
    """Shares each peak between the two bins of unit width that it lies between."""
    scan, peak = kg.axes(2)
    bins = kg.zeros((masses.shape[0], 2000))
    low = kg.floor(masses[scan, peak])
    share, height = masses[scan, peak] - low, kg.sqrt(intensities[scan, peak])
    bins[scan, low.astype(kg.i32)] += (1 - share) * height
    bins[scan, low.astype(kg.i32) + 1] += share * height
    return bins


@CASES.peer_of(
    "binning mass spectra",
    binned_spectra,
    lambda scans=30_000, peaks=400: [np.sort(uniform(100, 1990, scans, peaks)), uniform(0, 1e4, scans, peaks)],
    small={"scans": 2, "peaks": 11},
)
def _(masses, intensities):
    low, share, height = masses.long(), masses.frac(), intensities.sqrt()
    bins = masses.new_zeros(len(masses), 2000)
    return bins.scatter_add_(1, low, (1 - share) * height).scatter_add_(1, low + 1, share * height)


@kg.kernel
def internet_checksums(packets, lengths):
    """The ones' complement of the sum of each packet's big-endian words. `lengths` counts words."""
    (packet,) = kg.axes(1)
    total = 0
    for word in kg.tiles(lengths[packet]):
        total += kg.sum(packets[packet, 2 * word].astype(kg.i32) * 256 + packets[packet, 2 * word + 1], over=word)
    for _ in range(2):
        total = (total & 0xFFFF) + (total >> 16)
    return (total ^ 0xFFFF).order(packet)


@CASES.peer_of(
    "checksums of packets",
    internet_checksums,
    lambda n=200_000, words=750: [below(256, n, 2 * words, dtype=np.uint8), below(words + 1, n)],
    small={"n": 5, "words": 13},
)
def _(packets, lengths):
    words = packets[:, ::2].int() * 256 + packets[:, 1::2]
    total = (words * (torch.arange(words.shape[1], device=words.device) < lengths[:, None])).sum(1, dtype=torch.int32)
    for _ in range(2):
        total = (total & 0xFFFF) + (total >> 16)
    return total ^ 0xFFFF


CASES.extend(tenth_signals.CASES + tenth_matrices.CASES)
