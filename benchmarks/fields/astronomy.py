"""Astronomy."""

import numpy as np
import torch

import kgen as kg
from benchmarks.case import below, f16, f32, uniform
from benchmarks.fields import field_table

CASES = field_table()


@kg.kernel
def periodogram(times, brightness, frequencies):
    star, t, f = kg.axes(3)
    phase = frequencies[f] * times[star, t]
    re, im = (kg.sum(brightness[star, t] * wave(phase), over=t) for wave in (kg.cos, kg.sin))
    return (re * re + im * im).order(star, f)


@CASES.peer_of(
    "periodograms of stars",
    periodogram,
    lambda stars=512, times=300, n=2000: [f32(stars, times, scale=5), f32(stars, times), f32(n, scale=2)],
    small={"stars": 2, "times": 9, "n": 5},
)
def _(times, brightness, frequencies):
    phase = frequencies[:, None] * times[:, None]
    return (brightness[:, None] * phase.cos()).sum(2) ** 2 + (brightness[:, None] * phase.sin()).sum(2) ** 2


@kg.kernel
def solve_kepler(mean_anomaly, shape):
    planet, t = kg.axes(2)
    eccentricity, angle = 0.5 * kg.sigmoid(shape[planet]), mean_anomaly[planet, t]
    for _ in range(6):
        angle -= (angle - eccentricity * kg.sin(angle) - mean_anomaly[planet, t]) / (1 - eccentricity * kg.cos(angle))
    return angle.order(planet, t)


@CASES.peer_of("Kepler's equation", solve_kepler, lambda n=30_000, t=1000: [f32(n, t), f32(n)], small={"n": 3, "t": 5})
def _(mean_anomaly, shape):
    eccentricity, angle = 0.5 * shape[:, None].sigmoid(), mean_anomaly
    for _ in range(6):
        angle = angle - (angle - eccentricity * angle.sin() - mean_anomaly) / (1 - eccentricity * angle.cos())
    return angle


@kg.kernel
def dedisperse(power, delays):
    trial, channel = kg.axes(2)
    t = kg.arange(power.shape[1] - 512)
    return kg.sum(power[channel, t + delays[trial, channel]], over=channel).order(trial, t)


@CASES.peer_of(
    "dedispersing a radio burst",
    dedisperse,
    lambda channels=128, t=16384, trials=128: [f32(channels, t + 512), below(512, trials, channels)],
    small={"channels": 4, "t": 9, "trials": 3},
)
def _(power, delays):
    times = torch.arange(power.shape[1] - 512, device=power.device)
    return power[torch.arange(len(power), device=power.device)[:, None], delays[..., None] + times].sum(1)


@kg.kernel
def correlate_antennas(real, imaginary):
    channel, a, b, t = kg.axes(4)
    same = real[channel, t, a] * real[channel, t, b] + imaginary[channel, t, a] * imaginary[channel, t, b]
    cross = imaginary[channel, t, a] * real[channel, t, b] - real[channel, t, a] * imaginary[channel, t, b]
    return tuple(kg.sum(part, over=t).astype(kg.f16).order(channel, a, b) for part in (same, cross))


@CASES.peer_of(
    "a radio telescope's correlator, f16",
    correlate_antennas,
    lambda channels=96, t=2000, antennas=394: [f16(channels, t, antennas), f16(channels, t, antennas)],
    needs_matrices=True,
    small={"channels": 2, "t": 9, "antennas": 3},
)
def _(real, imaginary):
    return real.mT @ real + imaginary.mT @ imaginary, imaginary.mT @ real - real.mT @ imaginary


@kg.kernel
def pair_counts(galaxies):
    i, j, c = kg.axes(3)
    apart = (galaxies[i, c] - galaxies[j, c] + 512) % 1024 - 512
    shell = kg.sum(apart**2, over=c) >> 10
    counts = kg.zeros(256, kg.i32)
    if i < j and shell < 256:
        counts[shell] += 1
    return counts


@CASES.peer_of("pairs of galaxies by distance", pair_counts, lambda n=7001: [below(1024, n, 3)], small={"n": 20})
def _(galaxies):
    apart = (galaxies[:, None] - galaxies + 512) % 1024 - 512
    shell, i = (apart**2).sum(2, dtype=torch.int32) >> 10, torch.arange(len(galaxies), device=galaxies.device)
    return torch.where(i[:, None] < i, shell + 0.5, -1).histc(256, 0, 256).int()


GRID = 1024


@kg.kernel
def grid_samples(places, samples):
    """Spreads complex samples over 6 by 6 cells, as a non-uniform Fourier transform does first."""
    sample, part = kg.axes(2)
    i, j = kg.arange(6), kg.arange(6)
    v, u = places[sample, 0], places[sample, 1]
    row, column = kg.floor(v).astype(kg.i32) + i - 2, kg.floor(u).astype(kg.i32) + j - 2
    grid = kg.zeros((GRID, GRID, 2), kg.f32)
    grid[row % GRID, column % GRID, part] += kg.exp(-((row - v) ** 2 + (column - u) ** 2) / 2) * samples[sample, part]
    return grid


@CASES.peer_of(
    "gridding scattered Fourier samples",
    grid_samples,
    lambda n=800_000: [f32(n, 2, scale=150), f32(n, 2)],
    small={"n": 9},
)
def _(places, samples):
    cells = places.floor().long()[..., None] + torch.arange(-2, 4, device=places.device)
    (down, across), (row, column) = (-((cells - places[..., None]) ** 2) / 2).exp().unbind(1), (cells % GRID).unbind(1)
    spread = (down[:, :, None] * across[:, None])[..., None] * samples[:, None, None]
    cell = (row[:, :, None] * GRID + column[:, None]).flatten()
    return samples.new_zeros(GRID * GRID, 2).index_add(0, cell, spread.view(-1, 2)).view(GRID, GRID, 2)


@kg.kernel
def ephemeris(series, times):
    """Each unit of time has a Chebyshev series for each coordinate, which Clenshaw's recurrence sums."""
    n, d = kg.axes(2)
    span = times[n].astype(kg.i32)
    x = 2 * (times[n] - span) - 1
    last, before = 0.0, 0.0
    for k in reversed(range(1, series.shape[2])):
        last, before = series[span, d, k] + 2 * x * last - before, last
    return (series[span, d, 0] + x * last - before).order(n, d)


@CASES.peer_of(
    "places of a planet from an ephemeris",
    ephemeris,
    lambda n=8_000_000, spans=3400, terms=9: [
        uniform(-1, 1, spans, 3, terms) * 0.5 ** np.arange(terms, dtype=np.float32),
        uniform(0, spans - 0.01, n),
    ],
    small={"n": 9, "spans": 4, "terms": 5},
)
def _(series, times):
    terms, x = series[times.long()], 2 * times.frac()[:, None] - 1
    last, before = 0, 0
    for k in range(series.shape[2] - 1, 0, -1):
        last, before = terms[..., k] + 2 * x * last - before, last
    return terms[..., 0] + x * last - before
