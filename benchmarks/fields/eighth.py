"""An eighth round of kernels from other fields, with the same targets."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f32, offsets, uniform
from benchmarks.fields import eighth_images, eighth_matrices
from benchmarks.fields.seventh import graph

CASES = Table(usual_target=0.8, matrix_target=0.45)


@kg.kernel
def code_points(text):
    """The character that starts at each byte, or -1."""
    (i,) = kg.axes(1)
    lead = text[i].astype(kg.i32)

    def tail(k):
        return text.get(i + k, fill=0).astype(kg.i32) & 63

    if lead < 0x80:
        code = lead
    elif lead < 0xC0:
        code = -1
    elif lead < 0xE0:
        code = (lead & 31) << 6 | tail(1)
    elif lead < 0xF0:
        code = (lead & 15) << 12 | tail(1) << 6 | tail(2)
    else:
        code = (lead & 7) << 18 | tail(1) << 12 | tail(2) << 6 | tail(3)
    return code.order(i)


def mixed_text(size: int) -> np.ndarray:
    """Mostly ASCII, with some Cyrillic, Chinese and emoji."""
    rng = np.random.default_rng(0)
    codes = rng.choice([0x30, 0x410, 0x4E00, 0x1F600], 100_003, p=[0.7, 0.15, 0.1, 0.05]) + rng.integers(0, 64, 100_003)
    return np.resize(np.frombuffer("".join(map(chr, codes)).encode(), np.uint8), size)


@CASES.peer_of("decoding UTF-8", code_points, lambda n=60_000_001: [mixed_text(n)], small={"n": 90})
def _(text):
    lead, tails = text.int(), functional.pad(text, (0, 3)) & 63
    code = torch.where(lead < 0xE0, lead & 31, torch.where(lead < 0xF0, lead & 15, lead & 7))
    for k, least in enumerate((0xC0, 0xE0, 0xF0), 1):
        code = torch.where(lead >= least, code << 6 | tails[k : k + len(text)], code)
    return torch.where(lead < 0x80, lead, torch.where(lead < 0xC0, -1, code))


@kg.kernel
def deferred_shading(places, normals, materials, lights, colours):
    """A GGX highlight over a matt surface. The eye is at the origin, and a material is a colour and a roughness."""
    y, x, light, d = kg.axes(4)
    c = kg.arange(3)

    def dot(a, b):
        return kg.sum(a * b, over=d)

    def unit(a):
        return a * kg.rsqrt(dot(a, a))

    way = lights[light, d] - places[y, x, d]
    normal, view = unit(normals[y, x, d]), unit(-places[y, x, d])
    half, facing = unit(unit(way) + view), kg.maximum(dot(normal, unit(way)), 0)
    rough = (0.3 + 0.7 * materials[y, x, 3] / 255) ** 4
    spread = rough / (kg.pi * (dot(normal, half) ** 2 * (rough - 1) + 1) ** 2)
    fresnel = 0.04 + 0.96 * (1 - dot(view, half)) ** 5
    surface = (1 - fresnel) * materials[y, x, c] / (255 * kg.pi) + fresnel * spread / (4 * dot(view, half) ** 2)
    return kg.sum(surface * colours[light, c] * facing / dot(way, way), over=light).astype(kg.f16).order(y, x, c)


@CASES.peer_of(
    "deferred shading under many lights",
    deferred_shading,
    lambda h=1080, w=1920, lights=14: [
        uniform(4, 9, h, w, 3),
        f32(h, w, 3),
        below(256, h, w, 4, dtype=np.uint8),
        uniform(-3, 3, lights, 3),
        uniform(10, 50, lights, 3),
    ],
    small={"h": 3, "w": 4, "lights": 2},
)
def _(places, normals, materials, lights, colours):
    def dot(a, b):
        return (a * b).sum(3, keepdim=True)

    def unit(a):
        return a * dot(a, a).rsqrt()

    way, material = lights - places[:, :, None], materials[:, :, None] / 255
    normal, view = unit(normals[:, :, None]), unit(-places[:, :, None])
    half, facing = unit(unit(way) + view), dot(normal, unit(way)).clamp(min=0)
    rough = (0.3 + 0.7 * material[..., 3:]) ** 4
    spread = rough / (torch.pi * (dot(normal, half) ** 2 * (rough - 1) + 1) ** 2)
    fresnel = 0.04 + 0.96 * (1 - dot(view, half)) ** 5
    surface = (1 - fresnel) * material[..., :3] / torch.pi + fresnel * spread / (4 * dot(view, half) ** 2)
    return (surface * colours * (facing / dot(way, way))).sum(2).half()


def fade(t):
    return t * t * t * (t * (6 * t - 15) + 10)


@kg.kernel
def fractal_noise(points, shuffle, slopes):
    (p,) = kg.axes(1)
    height = 0.0
    for octave in range(5):
        x, y = points[p, 0] * 2**octave, points[p, 1] * 2**octave
        column, row = kg.floor(x).astype(kg.i32), kg.floor(y).astype(kg.i32)
        for i, j in ((0, 0), (0, 1), (1, 0), (1, 1)):
            pick = shuffle[shuffle[column + i & 255] + row + j & 255]
            dx, dy = x - (column + i), y - (row + j)
            share = fade(1 - kg.abs(dx)) * fade(1 - kg.abs(dy))
            height += share * (slopes[pick, 0] * dx + slopes[pick, 1] * dy) / 2**octave
    return height.order(p)


@CASES.peer_of(
    "five octaves of Perlin's noise",
    fractal_noise,
    lambda n=4 * 10**6: [f32(n, 2, scale=30), np.random.default_rng(0).permutation(256).astype(np.int32), f32(256, 2)],
    small={"n": 9},
)
def _(points, shuffle, slopes):
    corner, height = torch.arange(4, device=points.device, dtype=torch.int32)[:, None], 0.0
    for octave in range(5):
        x, y = (points * 2**octave).unbind(1)
        column, row = x.floor().int() + corner // 2, y.floor().int() + corner % 2
        pick, dx, dy = shuffle[shuffle[column & 255] + row & 255], x - column, y - row
        share = fade(1 - dx.abs()) * fade(1 - dy.abs())
        height = height + (share * (slopes[pick, 0] * dx + slopes[pick, 1] * dy)).sum(0) / 2**octave
    return height


JUMP = 16
FAR = 2**30


@kg.kernel
def jump_flood(seeds):
    """Each pixel holds the nearest seed that it knows, as `y << 16 | x`, or -1."""
    y, x = kg.axes(2)
    best, least = seeds[y, x], FAR
    for dy in (-JUMP, 0, JUMP):
        for dx in (-JUMP, 0, JUMP):
            seed = seeds.get(y + dy, x + dx, fill=-1)
            distance = ((seed >> 16) - y) ** 2 + ((seed & 65535) - x) ** 2
            if seed >= 0 and distance < least:
                best, least = seed, distance
    return best.order(y, x)


def known_seeds(n: int) -> np.ndarray:
    y, x, known = uniform(0, n, 3, n, n).astype(np.int32)
    return np.where(known < n // 3, y << 16 | x, np.int32(-1))


@CASES.peer_of("a pass of jump flooding", jump_flood, lambda n=5000: [known_seeds(n)], small={"n": 20})
def _(seeds):
    n, padded = len(seeds), functional.pad(seeds, (JUMP,) * 4, value=-1)
    place = torch.arange(n, device=seeds.device, dtype=torch.int32)
    best, least = seeds, torch.full_like(seeds, FAR)
    for i in range(9):
        seed = padded[i // 3 * JUMP :, i % 3 * JUMP :][:n, :n]
        distance = ((seed >> 16) - place[:, None]) ** 2 + ((seed & 65535) - place) ** 2
        nearer = (seed >= 0) & (distance < least)
        best, least = torch.where(nearer, seed, best), torch.where(nearer, distance, least)
    return best


@kg.kernel
def shallow_water(state):
    """A step by Rusanov's fluxes. The state is the depth, and the discharges along y and x."""
    part, y, x = kg.axes(3)

    def cell(dy, dx, along):
        here = state.get(part, y + dy, x + dx, mode="clamp")
        depth = here.at(part, 0)
        speed = here.at(part, along) / depth if depth > 1e-3 else 0.0
        return here, here * speed + kg.where(part == along, 4.9 * depth**2, 0), kg.abs(speed) + kg.sqrt(9.8 * depth)

    def flux(a, b):
        return (a[1] + b[1] - kg.maximum(a[2], b[2]) * (b[0] - a[0])) / 2

    new = state[part, y, x]
    for along, dy, dx in ((1, 1, 0), (2, 0, 1)):
        before, here, after = (cell(k * dy, k * dx, along) for k in (-1, 0, 1))
        new -= 0.02 * (flux(here, after) - flux(before, here))
    return new.order(part, y, x)


def flooded_land(h: int, w: int) -> np.ndarray:
    """A fifth of the cells are dry."""
    state = uniform(-0.5, 2, 3, h, w)
    state[0] = np.maximum(state[0], 0)
    state[1:] *= state[0]
    return state


@CASES.peer_of(
    "a flood's step, with dry cells", shallow_water, lambda h=3000, w=4500: [flooded_land(h, w)], small={"h": 4, "w": 5}
)
def _(state):
    new, part = state, torch.arange(3, device=state.device)[:, None, None]
    for along, margins in ((1, (0, 0, 1, 1)), (2, (1, 1, 0, 0))):
        cells, faces = functional.pad(state, margins, mode="replicate"), state.shape[along] + 1
        speed = torch.where(cells[:1] > 1e-3, cells[along] / cells[:1], 0)
        flow = cells * speed + torch.where(part == along, 4.9 * cells[:1] ** 2, 0)
        wave = speed.abs() + (9.8 * cells[:1]).sqrt()
        fastest = torch.maximum(wave.narrow(along, 0, faces), wave.narrow(along, 1, faces))
        flux = (flow.narrow(along, 0, faces) + flow.narrow(along, 1, faces) - fastest * cells.diff(dim=along)) / 2
        new = new - 0.02 * flux.diff(dim=along)
    return new


@kg.kernel
def lamb_step(weights, gradients, means, squares):
    layer, i, j = kg.axes(3)
    weight, gradient = weights[layer, i, j], gradients[layer, i, j]
    mean, square = 0.9 * means[layer, i, j] + 0.1 * gradient, 0.999 * squares[layer, i, j] + 0.001 * gradient**2
    update = mean / (kg.sqrt(square) + 1e-6) + 0.01 * weight
    trust = kg.sqrt(kg.sum(weight**2, over=(i, j)) / kg.sum(update**2, over=(i, j)))
    return tuple(v.order(layer, i, j) for v in (weight - 0.01 * trust * update, mean, square))


@CASES.peer_of(
    "a step of the LAMB optimiser",
    lamb_step,
    lambda layers=12, h=768, w=3072: [*[f32(layers, h, w)] * 3, uniform(0.1, 2, layers, h, w)],
    small={"layers": 2, "h": 3, "w": 5},
)
def _(weights, gradients, means, squares):
    means, squares = 0.9 * means + 0.1 * gradients, 0.999 * squares + 0.001 * gradients**2
    update = means / (squares.sqrt() + 1e-6) + 0.01 * weights
    trust = weights.norm(dim=(1, 2), keepdim=True) / update.norm(dim=(1, 2), keepdim=True)
    return weights - 0.01 * trust * update, means, squares


@kg.kernel
def price_bars(starts, prices, sizes):
    """The opening, highest, lowest, closing and mean price of each bar's trades."""
    bar, field = kg.arange(starts.shape[0] - 1), kg.arange(5)
    high, low, value, volume = -kg.inf, kg.inf, 0.0, 0
    for trade in kg.tiles(starts[bar], starts[bar + 1]):
        high = kg.maximum(high, kg.max(prices[trade], over=trade))
        low = kg.minimum(low, kg.min(prices[trade], over=trade))
        value += kg.sum(prices[trade] * sizes[trade], over=trade)
        volume += kg.sum(sizes[trade], over=trade)
    fields = prices[starts[bar]], high, low, prices[starts[bar + 1] - 1], value / volume
    return kg.stack(fields, field).order(bar, field)


def trades(bars: int, usual: int) -> list[np.ndarray]:
    starts = offsets(np.random.default_rng(0).geometric(1 / usual, bars))
    return [starts, uniform(90, 110, starts[-1]), uniform(1, 500, starts[-1]).astype(np.int32)]


@CASES.peer_of(
    "bars of prices from trades",
    price_bars,
    lambda bars=195_000, usual=170: trades(bars, usual),
    small={"bars": 5, "usual": 4},
)
def _(starts, prices, sizes):
    def each(values, how):
        return torch.segment_reduce(values, how, offsets=starts, unsafe=True)

    mean = each(prices * sizes, "sum") / each(sizes.float(), "sum")
    return torch.stack((prices[starts[:-1]], each(prices, "max"), each(prices, "min"), prices[starts[1:] - 1], mean), 1)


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
def running_balances(accounts, amounts):
    """SUM(amount) OVER (PARTITION BY account), of rows that are sorted by account."""
    (row,) = kg.axes(1)
    is_first = accounts[row] != accounts.get(row - 1, fill=-1)
    _, balance = kg.scan(
        lambda a, b: (a[0] | b[0], kg.where(b[0], b[1], a[1] + b[1])), (is_first, amounts[row]), over=row
    )
    return balance.order(row)


@CASES.peer_of(
    "running balances of accounts",
    running_balances,
    lambda n=20_000_003: [np.cumsum(uniform(0, 1, n) < 0.04, dtype=np.int32), below(100, n)],
    small={"n": 120},
)
def _(accounts, amounts):
    total = amounts.cumsum(0, dtype=torch.int32)
    return total - (total - amounts)[torch.searchsorted(accounts, accounts, out_int32=True)]


@kg.kernel
def waiting_times(services, gaps):
    (queue,) = kg.axes(1)
    waits, wait = kg.empty(gaps.shape, kg.f32), 0.0
    for customer in range(gaps.shape[1]):
        wait = kg.maximum(wait + services[queue, customer] - gaps[queue, customer], 0)
        waits[queue, customer] = wait
    return waits


@CASES.peer_of(
    "waits in queues, by Lindley's recursion",
    waiting_times,
    lambda n=50_000, customers=500: [uniform(0.2, 1.7, n, customers), uniform(0, 2, n, customers)],
    small={"n": 3, "customers": 11},
)
def _(services, gaps):
    backlog = (services - gaps).cumsum(1)
    return backlog - backlog.cummin(1).values.clamp(max=0)


MOST_PROBES = 10


def home_of(key, slots):
    return (key * 1540483477 >> 7) % slots


@kg.kernel
def probe_join(keys, table, payloads):
    (row,) = kg.axes(1)
    slot, found = home_of(keys[row], table.shape[0]), -1
    for _ in range(MOST_PROBES):
        if table[slot] == keys[row]:
            found = payloads[slot]
            break
        if table[slot] < 0:
            break
        slot = (slot + 1) % table.shape[0]
    return found.order(row)


def hash_join(rows: int, slots: int) -> list:
    """Keys of which half are in a table that is half full, the table, and what its slots stand for."""
    rng = np.random.default_rng(0)
    keys, table = rng.integers(0, 2**31, slots, np.int32), np.full(slots, -1, np.int32)
    waiting = keys[::2]
    for probe in range(MOST_PROBES):
        slot = (home_of(waiting, slots) + probe) % slots
        is_free = table[slot] < 0
        table[slot[is_free]] = waiting[is_free]
        waiting = waiting[table[slot] != waiting]
    return [rng.choice(keys, rows), table, below(2**30, slots)]


@CASES.peer_of(
    "probing a hash join's table",
    probe_join,
    lambda rows=15 * 10**6, slots=3_000_017: hash_join(rows, slots),
    small={"rows": 50, "slots": 31},
)
def _(keys, table, payloads):
    home, found = home_of(keys, len(table)), -1
    for probe in range(MOST_PROBES):
        slot = (home + probe) % len(table)
        found = torch.where(table[slot] == keys, slot, found)
    return torch.where(found < 0, -1, payloads[found])


@kg.kernel
def autocall_payoffs(levels):
    """A note ends early once all its shares are above par. If not, it bears the loss if one ever fell below 60%."""
    path, share = kg.axes(2)
    dates, lowest, payoff = levels.shape[1], 1.0, 0.0
    for date in range(dates):
        worst = kg.min(levels[path, date, share], over=share)
        if worst >= 1:
            payoff = (1 + 0.02 * (date + 1)) * kg.exp(-0.01 * (date + 1))
            break
        lowest = kg.minimum(lowest, worst)
        if date == dates - 1:
            payoff = (worst if lowest < 0.6 else 1.0) * kg.exp(-0.01 * dates)
    return payoff.order(path)


def share_paths(paths: int, dates: int) -> np.ndarray:
    steps = np.random.default_rng(0).normal(0, 0.1, (min(paths, 100_003), dates, 3))
    return np.resize(np.exp(steps.cumsum(1)).astype(np.float32), (paths, dates, 3))


@CASES.peer_of(
    "payoffs of autocallable notes",
    autocall_payoffs,
    lambda paths=2 * 10**6, dates=20: [share_paths(paths, dates)],
    small={"paths": 30, "dates": 12},
)
def _(levels):
    worst, dates = levels.amin(2), levels.shape[1]
    end = torch.where(worst >= 1, torch.arange(1.0, dates + 1, device=levels.device), torch.inf).amin(1)
    payoff = torch.where(end <= dates, 1 + 0.02 * end, torch.where(worst.amin(1) < 0.6, worst[:, -1], 1))
    return payoff * (-0.01 * end.clamp(max=dates)).exp()


SCREEN = (720, 1280)
TRIANGLE_SPAN = 8


def edge_areas(xs, ys, x, y):
    """Twice the signed area that a point makes with the side opposite each corner."""
    return [(xs[a] - x) * (ys[b] - y) - (xs[b] - x) * (ys[a] - y) for a, b in ((1, 2), (2, 0), (0, 1))]


@kg.kernel
def depth_buffer(corners):
    (triangle,) = kg.axes(1)
    xs, ys, zs = ([corners[triangle, k, d] for k in range(3)] for d in range(3))
    depths = kg.empty(SCREEN, kg.i32)
    depths[kg.arange(SCREEN[0]), kg.arange(SCREEN[1])] = 2**16
    area = sum(edge_areas(xs, ys, 0, 0))
    if area > 0:
        for y in range(min(ys), max(ys) + 1):
            for x in range(min(xs), max(xs) + 1):
                a, b, c = edge_areas(xs, ys, x, y)
                if a >= 0 and b >= 0 and c >= 0:
                    kg.scatter(depths, (y, x), (a * zs[0] + b * zs[1] + c * zs[2]) // area, op="min")
    return depths


def small_triangles(n: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    origins = rng.integers(0, (SCREEN[1] - 2 * TRIANGLE_SPAN, SCREEN[0] - 2 * TRIANGLE_SPAN, 60_000), (n, 1, 3))
    return (origins + rng.integers(0, (TRIANGLE_SPAN, TRIANGLE_SPAN, 500), (n, 3, 3))).astype(np.int32)


@CASES.peer_of("rasterising small triangles", depth_buffer, lambda n=500_000: [small_triangles(n)], small={"n": 12})
def _(corners):
    xs, ys, zs = corners.permute(2, 1, 0)[..., None, None]
    step = torch.arange(TRIANGLE_SPAN, device=corners.device, dtype=torch.int32)
    x, y = xs.amin(0) + step, ys.amin(0) + step[:, None]
    (a, b, c), area = edge_areas(xs, ys, x, y), sum(edge_areas(xs, ys, 0, 0))
    inside = (area > 0) & (a >= 0) & (b >= 0) & (c >= 0)
    depth = torch.where(inside, (a * zs[0] + b * zs[1] + c * zs[2]) // area.clamp(min=1), 2**16)
    depths = corners.new_full((SCREEN[0] * SCREEN[1],), 2**16)
    return depths.scatter_reduce(0, (y * SCREEN[1] + x).flatten().long(), depth.flatten(), "amin").view(SCREEN)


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
def relax_frontier(starts, neighbours, lengths, distances, changed):
    node = kg.arange(starts.shape[0] - 1)
    shorter = distances[node].order(node)
    if changed[node]:
        for edge in range(starts[node], starts[node + 1]):
            kg.scatter(shorter, neighbours[edge], distances[node] + lengths[edge], op="min")
    return shorter


def frontier(nodes: int) -> list:
    starts, neighbours = graph(nodes)
    return [starts, neighbours, below(100, len(neighbours)), below(1000, nodes), uniform(0, 1, nodes) < 0.25]


@CASES.peer_of(
    "relaxing a frontier of shortest paths",
    relax_frontier,
    lambda nodes=1_632_803: frontier(nodes),
    small={"nodes": 20},
)
def _(starts, neighbours, lengths, distances, changed):
    source = torch.repeat_interleave(starts.diff(), output_size=len(neighbours))
    offers = torch.where(changed, distances, FAR)[source] + lengths
    return distances.scatter_reduce(0, neighbours.long(), offers, "amin")


CASES.extend(eighth_images.CASES + eighth_matrices.CASES)
