"""Weather, terrain and earthquakes."""

import itertools

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import below, f16, f32, offsets, uniform
from benchmarks.fields import field_table

CASES = field_table()


@kg.kernel
def haversine(cities, depots):
    i, j = kg.axes(2)
    north, east = (kg.sin((cities[i, c] - depots[j, c]) / 2) for c in range(2))
    a = north**2 + kg.cos(cities[i, 0]) * kg.cos(depots[j, 0]) * east**2
    return (12742 * kg.asin(kg.sqrt(a))).order(i, j)


@CASES.peer_of(
    "great-circle distances",
    haversine,
    lambda n=8000, m=6000: [f32(n, 2, scale=0.2), f32(m, 2, scale=0.2)],
    small={"n": 9, "m": 7},
)
def _(cities, depots):
    north, east = ((cities[:, None] - depots) / 2).sin().unbind(-1)
    return 12742 * (north**2 + cities[:, :1].cos() * depots[:, 0].cos() * east**2).sqrt().asin()


@kg.kernel
def hillshade(height):
    y, x = kg.axes(2)
    east = height.get(y, x + 1, mode="clamp") - height.get(y, x - 1, mode="clamp")
    south = height.get(y + 1, x, mode="clamp") - height.get(y - 1, x, mode="clamp")
    slope, aspect = kg.atan(kg.hypot(east, south) / 2), kg.atan2(south, -east)
    return (0.7 * kg.cos(slope) + 0.7 * kg.sin(slope) * kg.cos(2.4 - aspect)).order(y, x)


@CASES.peer_of("hill shading of a terrain", hillshade, lambda n=7200: [f32(n, n)], small={"n": 7})
def _(height):
    p = functional.pad(height[None], (1, 1, 1, 1), "replicate")[0]
    east, south = p[1:-1, 2:] - p[1:-1, :-2], p[2:, 1:-1] - p[:-2, 1:-1]
    slope, aspect = (east.hypot(south) / 2).atan(), south.atan2(-east)
    return 0.7 * slope.cos() + 0.7 * slope.sin() * (2.4 - aspect).cos()


@kg.kernel
def climate_anomalies(field):
    years, month = kg.arange(field.shape[0] // 12), kg.arange(12)
    y, x = kg.axes(2)
    value = field[12 * years + month, y, x]
    return (value - kg.mean(value, over=years)).order((years, month), y, x)


@CASES.peer_of(
    "monthly anomalies of a climate field",
    climate_anomalies,
    lambda years=40, h=241, w=480: [f32(12 * years, h, w)],
    small={"years": 3, "h": 3, "w": 5},
)
def _(field):
    by_month = field.view(-1, 12, *field.shape[1:])
    return (by_month - by_month.mean(0)).view(field.shape)


@kg.kernel
def spectral_angles(cube, minerals):
    band, y, x, mineral = kg.axes(4)
    pixel, known = cube[band, y, x], minerals[mineral, band]
    lengths = kg.sum(pixel * pixel, over=band) * kg.sum(known * known, over=band)
    return kg.max(kg.sum(pixel * known, over=band) * kg.rsqrt(lengths), over=mineral).order(y, x)


@CASES.peer_of(
    "spectral angles in a hyperspectral cube",
    spectral_angles,
    lambda bands=224, n=614, minerals=12: [f32(bands, n, n), f32(minerals, bands)],
    small={"bands": 9, "n": 4, "minerals": 3},
)
def _(cube, minerals):
    products = torch.tensordot(minerals, cube, 1)
    return (products * ((cube * cube).sum(0) * (minerals * minerals).sum(1)[:, None, None]).rsqrt()).amax(0)


@kg.kernel
def column_pressure(temperature, thickness):
    time, level, y, x = kg.axes(4)
    weight = kg.abs(thickness[level]) / (250 + 10 * temperature[time, level, y, x])
    return (1000 * kg.exp(-kg.cumsum(weight, over=level))).order(time, level, y, x)


@CASES.peer_of(
    "pressure up an atmosphere's columns",
    column_pressure,
    lambda times=4, levels=37, h=361, w=720: [f32(times, levels, h, w), f32(levels)],
    small={"times": 2, "levels": 5, "h": 3, "w": 4},
)
def _(temperature, thickness):
    return 1000 * (-(thickness.abs()[:, None, None] / (250 + 10 * temperature)).cumsum(1)).exp()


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


COMPASS = ((0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1))


@kg.kernel
def flow_directions(height):
    y, x = kg.axes(2)
    steepest, direction = 0.0, 0
    for n, (dy, dx) in enumerate(COMPASS):
        slope = (height[y, x] - height.get(y + dy, x + dx, mode="clamp")) * (0.70710678 if dy and dx else 1.0)
        if slope > steepest:
            steepest, direction = slope, 1 << n
    return kg.cast(direction, kg.u8).order(y, x)


@CASES.peer_of(
    "where water flows on a terrain", flow_directions, lambda n=7201: [below(900, n, n, dtype=np.int16)], small={"n": 7}
)
def _(height):
    h, w = height.shape
    padded = functional.pad(height.float()[None], (1, 1, 1, 1), mode="replicate")[0]
    steepest, direction = torch.zeros_like(height, dtype=torch.float32), torch.zeros_like(height, dtype=torch.uint8)
    for n, (dy, dx) in enumerate(COMPASS):
        slope = (height - padded[1 + dy : 1 + dy + h, 1 + dx : 1 + dx + w]) * (0.70710678 if dy and dx else 1.0)
        steepest, direction = steepest.maximum(slope), torch.where(slope > steepest, 1 << n, direction)
    return direction


@kg.kernel
def hidden_ground(terrain, rays):
    site, ray, step = kg.axes(3)
    slope = (terrain[site, rays[ray, step]] - terrain[site, terrain.shape[1] // 2]) / (step + 1)
    return kg.mean(kg.atan(kg.cummax(slope, over=step) - slope), over=step).order(site, ray)


def spokes(rays: int, steps: int) -> np.ndarray:
    """The cells along each ray from the middle of a square of `2 * steps + 1` cells a side."""
    places = np.exp(2j * np.pi * np.arange(rays) / rays)[:, None] * np.arange(1, steps + 1)
    return ((steps + places.imag.round()) * (2 * steps + 1) + steps + places.real.round()).astype(np.int32)


@CASES.peer_of(
    "ground hidden along lines of sight",
    hidden_ground,
    lambda sites=1000, rays=360, steps=100: [f32(sites, (2 * steps + 1) ** 2, scale=10), spokes(rays, steps)],
    small={"sites": 2, "rays": 3, "steps": 9},
)
def _(terrain, rays):
    eye = terrain[:, terrain.shape[1] // 2, None, None]
    slope = (terrain[:, rays] - eye) / torch.arange(1, rays.shape[1] + 1, device=rays.device)
    return (slope.cummax(2).values - slope).atan().mean(2)


@kg.kernel
def runoff(rain, warmth):
    (cell,) = kg.axes(1)
    out = kg.empty(rain.shape, kg.f32)
    snow, soil = 0.0, 0.5
    for month in range(rain.shape[1]):
        fall, heat = kg.abs(rain[cell, month]), kg.maximum(warmth[cell, month], 0)
        frozen = fall * kg.sigmoid(-4 * warmth[cell, month])
        melt = kg.minimum(snow + frozen, heat)
        snow += frozen - melt
        water = soil * kg.exp(-0.3 * heat) + fall - frozen + melt
        soil = kg.minimum(water, 1)
        out[cell, month] = water - soil
    return out


@CASES.peer_of(
    "a year of snow, soil and runoff",
    runoff,
    lambda cells=3 * 10**6, months=12: [f32(cells, months), f32(cells, months)],
    small={"cells": 5, "months": 12},
)
def _(rain, warmth):
    snow, soil, out = 0.0, 0.5, []
    for fall, degrees in zip(rain.abs().T, warmth.T, strict=True):
        frozen, heat = fall * (-4 * degrees).sigmoid(), degrees.relu()
        melt = torch.minimum(snow + frozen, heat)
        snow = snow + frozen - melt
        water = soil * (-0.3 * heat).exp() + fall - frozen + melt
        soil = water.clamp(max=1)
        out.append(water - soil)
    return torch.stack(out, 1)


@kg.kernel
def clearest_pixels(scenes):
    date, band, y, x = kg.axes(4)
    clearest = kg.argmin(scenes[date, 0, y, x], over=date)
    return (scenes[clearest, band, y, x] * 1e-4).order(band, y, x)


@CASES.peer_of(
    "a cloudless mosaic of satellite scenes",
    clearest_pixels,
    lambda dates=11, n=1830: [below(10_000, dates, 4, n, n, dtype=np.int16)],
    small={"dates": 5, "n": 3},
)
def _(scenes):
    return scenes.take_along_dim(scenes[:, :1].argmin(0, keepdim=True), 0)[0] * 1e-4


@kg.kernel
def ranked_probability_scores(forecasts, truth):
    member, other, y, x = kg.axes(4)
    miss = kg.mean(kg.abs(forecasts[member, y, x] - truth[y, x]), over=member)
    spread = kg.mean(kg.abs(forecasts[member, y, x] - forecasts[other, y, x]), over=(member, other))
    return (miss - spread / 2).order(y, x)


@CASES.peer_of(
    "scores of a weather ensemble",
    ranked_probability_scores,
    lambda members=51, h=241, w=480: [f32(members, h, w), f32(h, w)],
    small={"members": 5, "h": 2, "w": 3},
)
def _(forecasts, truth):
    return (forecasts - truth).abs().mean(0) - (forecasts[:, None] - forecasts).abs().mean((0, 1)) / 2


@kg.kernel
def legendre_transform(fields, polynomials):
    field, latitude, degree, order = kg.axes(4)
    terms = fields[field, latitude, order] * polynomials[order, degree, latitude]
    return kg.sum(terms, over=latitude).astype(kg.f16).order(field, degree, order)


@CASES.peer_of(
    "a Legendre transform on the sphere, f16",
    legendre_transform,
    lambda fields=384, latitudes=721, modes=240: [
        f16(fields, latitudes, modes),
        f16(modes, modes, latitudes, scale=0.04),
    ],
    needs_matrices=True,
    small={"fields": 2, "latitudes": 7, "modes": 3},
)
def _(fields, polynomials):
    return torch.einsum("fkm,mlk->flm", fields, polynomials).contiguous()


@kg.kernel
def longest_droughts(rain):
    day, y, x = kg.axes(3)
    last_wet = kg.cummax(kg.where(rain[day, y, x] >= 1, day, -1), over=day)
    return kg.max(day - last_wet, over=day).order(y, x)


@CASES.peer_of(
    "the longest dry spell of a year",
    longest_droughts,
    lambda days=365, h=281, w=464: [f32(days, h, w)],
    small={"days": 15, "h": 2, "w": 3},
)
def _(rain):
    day = torch.arange(len(rain), device=rain.device, dtype=torch.int32)[:, None, None]
    return (day - torch.where(rain >= 1, day, -1).cummax(0).values).amax(0)


@kg.kernel
def parcel_shapes(starts, corners):
    """The area and the perimeter of each polygon, whose last corner repeats its first."""
    parcel = kg.arange(starts.shape[0] - 1)
    area, perimeter = 0.0, 0.0
    for k in kg.tiles(starts[parcel], starts[parcel + 1] - 1):
        x0, y0, x1, y1 = corners[k, 0], corners[k, 1], corners[k + 1, 0], corners[k + 1, 1]
        area += kg.sum(x0 * y1 - x1 * y0, over=k) / 2
        perimeter += kg.sum(kg.hypot(x1 - x0, y1 - y0), over=k)
    return kg.abs(area).order(parcel), perimeter.order(parcel)


def parcels(n: int) -> list[np.ndarray]:
    """Most have under a dozen corners, and a few have hundreds."""
    starts = offsets(4 + np.random.default_rng(0).lognormal(1.5, 1, n).astype(np.int32))
    corners = uniform(-50, 50, starts[-1], 2)
    corners[starts[1:] - 1] = corners[starts[:-1]]
    return [starts, corners]


@CASES.peer_of("areas and perimeters of land parcels", parcel_shapes, lambda n=2 * 10**6: parcels(n), small={"n": 6})
def _(starts, corners):
    (x0, y0), (x1, y1) = corners.unbind(1), corners.roll(-1, 0).unbind(1)
    sides = torch.stack(((x0 * y1 - x1 * y0) / 2, torch.hypot(x1 - x0, y1 - y0)), 1)
    sides = sides.index_fill(0, starts[1:].long() - 1, 0)
    area, perimeter = torch.segment_reduce(sides, "sum", offsets=starts, unsafe=True).unbind(1)
    return area.abs(), perimeter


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


AROUND = tuple(step for step in itertools.product((-1, 0, 1), repeat=2) if step != (0, 0))


@kg.kernel
def wildfire(states, fuel, luck, spread):
    """A cell is unburnt, burning or spent. Each burning neighbour adds the heat that the wind brings from it."""
    n, y, x = kg.axes(3)
    state = states[n, y, x].astype(kg.i32)
    if state == 0:
        heat = sum(kg.where(states.get(n, y + i, x + j, fill=0) == 1, spread[n, i + 1, j + 1], 0) for i, j in AROUND)
        if heat * fuel[y, x] > luck[n, y, x].astype(kg.i32) * 256:
            state = 1
    else:
        state = 2
    return state.astype(kg.u8).order(n, y, x)


@CASES.peer_of(
    "a step of many wildfires",
    wildfire,
    lambda n=64, side=1000: [
        below(3, n, side, side, dtype=np.uint8),
        below(256, side, side, dtype=np.uint8),
        below(256, n, side, side, dtype=np.uint8),
        below(100, n, 3, 3),
    ],
    small={"n": 2, "side": 6},
)
def _(states, fuel, luck, spread):
    burning, side = functional.pad(states, (1, 1, 1, 1)) == 1, len(fuel)
    heat = sum(
        burning[:, 1 + i : 1 + i + side, 1 + j : 1 + j + side] * spread[:, i + 1, j + 1, None, None] for i, j in AROUND
    )
    return torch.where(states == 0, (heat * fuel > luck.int() * 256).byte(), 2)


@kg.kernel
def semblance(gathers, moveouts):
    """How alike a gather's traces are along the curve of each trial velocity."""
    gather, trace, velocity, t = kg.axes(4)
    sample = gathers.get(gather, trace, t + moveouts[velocity, trace, t], fill=0)
    energy = gathers.shape[1] * kg.sum(sample**2, over=trace) + 1e-3
    return (kg.sum(sample, over=trace) ** 2 / energy).order(gather, velocity, t)


def seismic_gathers(n: int, traces: int, velocities: int, samples: int) -> list:
    t, far = np.arange(samples), np.outer(np.linspace(0.1, 0.5, velocities), np.linspace(0, samples, traces))
    return [f32(n, traces, samples), (np.hypot(t, far[..., None]) - t).astype(np.int32)]


@CASES.peer_of(
    "semblance of seismic velocities",
    semblance,
    lambda n=32, traces=60, velocities=64, samples=1501: seismic_gathers(n, traces, velocities, samples),
    small={"n": 2, "traces": 4, "velocities": 3, "samples": 9},
)
def _(gathers, moveouts):
    _, traces, samples = gathers.shape
    times = (moveouts + torch.arange(samples, device=gathers.device)).clamp(max=samples)
    sample = functional.pad(gathers, (0, 1))[:, torch.arange(traces, device=gathers.device)[:, None], times]
    return sample.sum(2) ** 2 / (traces * sample.square().sum(2) + 1e-3)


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
