"""A sixth round of kernels from other fields, with the same targets."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f32
from benchmarks.fields import sixth_matrices

CASES = Table(usual_target=0.8, matrix_target=0.45)


def weno(a, b, c, d, e):
    """The value at the face between cells `c` and `d`, to fifth order where the five cells are smooth."""
    first = 0.1 / (1e-6 + 13 / 12 * (a - 2 * b + c) ** 2 + (a - 4 * b + 3 * c) ** 2 / 4) ** 2
    second = 0.6 / (1e-6 + 13 / 12 * (b - 2 * c + d) ** 2 + (b - d) ** 2 / 4) ** 2
    third = 0.3 / (1e-6 + 13 / 12 * (c - 2 * d + e) ** 2 + (3 * c - 4 * d + e) ** 2 / 4) ** 2
    blend = first * (2 * a - 7 * b + 11 * c) + second * (5 * c - b + 2 * d) + third * (2 * c + 5 * d - e)
    return blend / (6 * (first + second + third))


@kg.kernel
def face_values(u):
    z, y, x = (kg.arange(extent) for extent in u.shape)
    return weno(*(u.get(z, y + step, x, mode="wrap") for step in range(-2, 3))).order(z, y, x)


@CASES.peer_of(
    "WENO reconstruction along a middle axis",
    face_values,
    lambda z=300, y=400, x=350: [f32(z, y, x)],
    small={"z": 2, "y": 7, "x": 3},
)
def _(u):
    return weno(*(u.roll(-step, 1) for step in range(-2, 3)))


@kg.kernel
def coarsen(fine):
    z, y, x = (kg.arange((extent + 1) // 2) for extent in fine.shape)
    i, j, k = kg.arange(3), kg.arange(3), kg.arange(3)
    weight = (2 - kg.abs(i - 1)) * (2 - kg.abs(j - 1)) * (2 - kg.abs(k - 1)) / 64
    near = fine.get(2 * z + i - 1, 2 * y + j - 1, 2 * x + k - 1, fill=0)
    return kg.sum(weight * near, over=(i, j, k)).order(z, y, x)


@CASES.peer_of("multigrid restriction in 3-D", coarsen, lambda n=321: [f32(n, n, n)], small={"n": 7})
def _(fine):
    line = 2.0 - (torch.arange(3, device=fine.device) - 1).abs()
    weight = line[:, None, None] * line[:, None] * line / 64
    return functional.conv3d(fine[None, None], weight[None, None], stride=2, padding=1)[0, 0]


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
def paeth_filter(images):
    n, y, x, c = kg.axes(4)
    left, up, corner = (images.get(n, y - dy, x - dx, c, fill=0).astype(kg.i32) for dy, dx in ((0, 1), (1, 0), (1, 1)))
    to_left, to_up, to_corner = kg.abs(up - corner), kg.abs(left - corner), kg.abs(left + up - 2 * corner)
    guess = left if to_left <= to_up and to_left <= to_corner else up if to_up <= to_corner else corner
    return (images[n, y, x, c] - guess).astype(kg.u8).order(n, y, x, c)


@CASES.peer_of(
    "PNG's Paeth filter",
    paeth_filter,
    lambda n=12, h=1080, w=1920: [below(256, n, h, w, 3, dtype=np.uint8)],
    small={"n": 2, "h": 4, "w": 5},
)
def _(images):
    padded = functional.pad(images.short(), (0, 0, 1, 0, 1, 0))
    left, up, corner = padded[:, 1:, :-1], padded[:, :-1, 1:], padded[:, :-1, :-1]
    to_left, to_up, to_corner = (up - corner).abs(), (left - corner).abs(), (left + up - 2 * corner).abs()
    guess = torch.where((to_left <= to_up) & (to_left <= to_corner), left, torch.where(to_up <= to_corner, up, corner))
    return (images - guess).to(torch.uint8)


@kg.kernel
def advect(smoke, velocity):
    y, x = kg.axes(2)
    down, across = -velocity[y, x, 0], -velocity[y, x, 1]
    row, column = y + kg.floor(down).astype(kg.i32), x + kg.floor(across).astype(kg.i32)
    s, t = down - kg.floor(down), across - kg.floor(across)
    a, b, c, d = (smoke.get(row + i, column + j, mode="wrap") for i in range(2) for j in range(2))
    return ((1 - s) * ((1 - t) * a + t * b) + s * ((1 - t) * c + t * d)).order(y, x)


@CASES.peer_of(
    "semi-Lagrangian advection of smoke", advect, lambda n=4500: [f32(n, n), f32(n, n, 2, scale=2)], small={"n": 7}
)
def _(smoke, velocity):
    n = len(smoke)
    place = torch.arange(n, device=smoke.device)
    down, across = (-velocity).unbind(2)
    row, column = place[:, None] + down.floor().int(), place + across.floor().int()
    s, t = down - down.floor(), across - across.floor()
    a, b, c, d = (smoke[(row + i) % n, (column + j) % n] for i in range(2) for j in range(2))
    return (1 - s) * ((1 - t) * a + t * b) + s * ((1 - t) * c + t * d)


@kg.kernel
def hash_encoding(points, tables):
    point, level, feature = kg.axes(3)
    corner = kg.arange(8)
    slot, weight = 0, 1.0
    for d, prime in enumerate((1, 19349663, 83492791)):
        place, side = points[point, d] * (16 << level), (corner >> d) & 1
        slot ^= (kg.floor(place).astype(kg.i32) + side) * prime
        weight *= kg.where(side == 1, place - kg.floor(place), 1 - (place - kg.floor(place)))
    return kg.sum(weight * tables[level, slot % tables.shape[1], feature], over=corner).order(point, (level, feature))


@CASES.peer_of(
    "a radiance field's hash grids",
    hash_encoding,
    lambda n=2**18, levels=12, slots=2**19: [f32(n, 3, scale=0.3), f32(levels, slots, 2)],
    small={"n": 5, "levels": 3, "slots": 16},
)
def _(points, tables):
    level = torch.arange(len(tables), device=points.device)[:, None]
    corner = torch.arange(8, device=points.device)
    slot, weight = 0, 1.0
    for d, prime in enumerate((1, 19349663, 83492791)):
        place, side = points[:, d, None, None] * (16 << level), (corner >> d) & 1
        slot = slot ^ (place.floor().int() + side).int() * prime
        weight = weight * torch.where(side == 1, place - place.floor(), 1 - (place - place.floor()))
    return (weight[..., None] * tables[level, slot % tables.shape[1]]).sum(2).flatten(1)


@kg.kernel
def cross_sections(energies, grid, table):
    neutron, reaction = kg.axes(2)
    low, high = 0, grid.shape[0] - 1
    while high - low > 1:
        middle = (low + high) // 2
        if grid[middle] <= energies[neutron]:
            low = middle
        else:
            high = middle
    share = (energies[neutron] - grid[low]) / (grid[high] - grid[low])
    return ((1 - share) * table[low, reaction] + share * table[high, reaction]).order(neutron, reaction)


@CASES.peer_of(
    "looking up neutrons' cross sections",
    cross_sections,
    lambda n=5 * 10**6, points=113_003: [f32(n), np.sinh(np.linspace(-3, 3, points, dtype=np.float32)), f32(points, 5)],
    small={"n": 9, "points": 13},
)
def _(energies, grid, table):
    high = torch.searchsorted(grid, energies, right=True).clamp(1, len(grid) - 1)
    share = (energies - grid[high - 1]) / (grid[high] - grid[high - 1])
    return torch.lerp(table[high - 1], table[high], share[:, None])


@kg.kernel
def parity_shards(shards, coefficients, products):
    parity, shard, i = kg.axes(3)
    terms = products[coefficients[parity, shard], shards[shard, i]]
    return kg.reduce(lambda a, b: a ^ b, terms, over=shard, initial=0).astype(kg.u8).order(parity, i)


@CASES.peer_of(
    "Reed-Solomon parity shards",
    parity_shards,
    lambda n=2**23, shards=10: [below(256, *shape, dtype=np.uint8) for shape in [(shards, n), (4, shards), (256, 256)]],
    small={"n": 9, "shards": 3},
)
def _(shards, coefficients, products):
    parity = 0
    for column, shard in zip(coefficients.T, shards, strict=True):
        parity = parity ^ products[column.int()[:, None], shard.int()]
    return parity


@kg.kernel
def height_map(cloud):
    (point,) = kg.axes(1)
    row, column = (kg.floor(cloud[point, d] * 8).astype(kg.i32) + 400 for d in range(2))
    heights = kg.zeros((800, 800), kg.f32)
    inside = (row >= 0) & (row < 800) & (column >= 0) & (column < 800)
    kg.scatter(heights, (row, column), cloud[point, 2], op="max", where=inside)
    return heights


@CASES.peer_of("a lidar's points seen from above", height_map, lambda n=10**7: [f32(n, 4, scale=20)], small={"n": 50})
def _(cloud):
    row, column = ((cloud[:, :2] * 8).floor().long() + 400).unbind(1)
    inside = (row >= 0) & (row < 800) & (column >= 0) & (column < 800)
    cell, height = row % 800 * 800 + column % 800, torch.where(inside, cloud[:, 2], 0)
    return cloud.new_zeros(800 * 800).scatter_reduce(0, cell, height, "amax").view(800, 800)


@kg.kernel
def hough_votes(edges, normals):
    edge, angle = kg.axes(2)
    distance = (edges[edge, 0] * normals[angle, 0] + edges[edge, 1] * normals[angle, 1]) >> 10
    votes = kg.zeros((normals.shape[0], 2 * 1449), kg.i32)
    votes[angle, distance + 1449] += 1
    return votes


def normals_in_fixed_point(angles: int) -> np.ndarray:
    angle = np.linspace(0, np.pi, angles, endpoint=False)
    return np.round(1024 * np.stack([np.cos(angle), np.sin(angle)], 1)).astype(np.int32)


@CASES.peer_of(
    "Hough votes for lines",
    hough_votes,
    lambda n=200_000, angles=180: [below(1024, n, 2), normals_in_fixed_point(angles)],
    small={"n": 30, "angles": 5},
)
def _(edges, normals):
    distance = (normals[:, :1] * edges[:, 0] + normals[:, 1:] * edges[:, 1]) >> 10
    return edges.new_zeros(len(normals), 2 * 1449).scatter_add(1, distance.long() + 1449, torch.ones_like(distance))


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
def overlap_add(frames, window):
    clip, frame, t = kg.axes(3)
    sound = kg.zeros((frames.shape[0], (frames.shape[1] - 1) * 160 + frames.shape[2]), kg.f32)
    sound[clip, frame * 160 + t] += frames[clip, frame, t] * window[t]
    return sound


@CASES.peer_of(
    "overlapping frames added into sound",
    overlap_add,
    lambda clips=48, frames=3001: [f32(clips, frames, 400), f32(400)],
    small={"clips": 2, "frames": 4},
)
def _(frames, window):
    length = (frames.shape[1] - 1) * 160 + 400
    return functional.fold((frames * window).mT, (1, length), (1, 400), stride=(1, 160)).flatten(1)


@kg.kernel
def fill_forward(readings, quality):
    t, sensor = kg.axes(2)
    latest = kg.cummax(kg.where(quality[t, sensor] > 0, t, 0), over=t)
    return readings[latest, sensor].order(t, sensor)


@CASES.peer_of(
    "filling the gaps in sensors' readings",
    fill_forward,
    lambda t=1440, sensors=20_011: [f32(t, sensors), below(3, t, sensors, dtype=np.uint8)],
    small={"t": 11, "sensors": 3},
)
def _(readings, quality):
    t = torch.arange(len(readings), device=readings.device)[:, None]
    return readings.gather(0, torch.where(quality > 0, t, 0).cummax(0).values)


@kg.kernel
def nesting_depths(text):
    (i,) = kg.axes(1)
    quoted = kg.cumsum(text[i] == ord('"'), over=i) % 2 == 1
    step = kg.where(text[i] == ord("{"), 1, 0) - kg.where(text[i] == ord("}"), 1, 0)
    return kg.cumsum(kg.where(quoted, 0, step), over=i).order(i)


@CASES.peer_of(
    "depths of nesting in JSON", nesting_depths, lambda n=50_000_017: [below(128, n, dtype=np.uint8)], small={"n": 2000}
)
def _(text):
    quoted = (text == ord('"')).cumsum(0, dtype=torch.int32) % 2 == 1
    step = (text == ord("{")).int() - (text == ord("}")).int()
    return torch.where(quoted, 0, step).cumsum(0, dtype=torch.int32)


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
def checksums(messages, table):
    (message,) = kg.axes(1)
    crc = 0
    for i in range(messages.shape[1]):
        crc = ((crc << 8) ^ table[(crc >> 16) ^ messages[message, i]]) & 0xFFFFFF
    return crc.order(message)


@CASES.peer_of(
    "CRC-24 of aircraft's messages",
    checksums,
    lambda n=2 * 10**7, length=11: [below(256, n, length, dtype=np.uint8), below(2**24, 256)],
    small={"n": 5, "length": 11},
)
def _(messages, table):
    crc = table.new_zeros(len(messages))
    for byte in messages.T:
        crc = ((crc << 8) ^ table[(crc >> 16) ^ byte]) & 0xFFFFFF
    return crc


@kg.kernel
def edit_distances(reads, barcodes):
    (pair,) = kg.axes(1)
    length = barcodes.shape[1]
    j = kg.arange(length + 1)
    row = kg.empty((reads.shape[0], length + 1), kg.i32)
    row[pair, j] = j
    for i in range(reads.shape[1]):
        diagonal = row[pair, 0]
        row[pair, 0] = i + 1
        for k in range(length):
            above = row[pair, k + 1]
            changed = diagonal + kg.where(reads[pair, i] == barcodes[pair, k], 0, 1)
            row[pair, k + 1] = kg.minimum(changed, kg.minimum(above, row[pair, k]) + 1)
            diagonal = above
    return row[pair, length].order(pair)


@CASES.peer_of(
    "edit distances of DNA barcodes",
    edit_distances,
    lambda n=200_000, length=12: [below(4, n, length, dtype=np.uint8), below(4, n, length + 2, dtype=np.uint8)],
    small={"n": 5, "length": 4},
)
def _(reads, barcodes):
    j = torch.arange(barcodes.shape[1] + 1, device=reads.device, dtype=torch.int32)[:, None]
    row = j.expand(-1, len(reads))
    for base in reads.T:
        row = torch.cat([row[:1] + 1, torch.minimum(row[:-1] + (base != barcodes.T), row[1:] + 1)])
        row = (row - j).cummin(0).values + j
    return row[-1]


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
def common_ancestors(parents, pairs):
    (pair,) = kg.axes(1)
    a, b = pairs[pair, 0], pairs[pair, 1]
    while a != b:
        a, b = kg.minimum(a, b), parents[kg.maximum(a, b)]
    return a.order(pair)


@CASES.peer_of(
    "common ancestors in a taxonomy",
    common_ancestors,
    lambda n=10**7, taxa=2_000_003: [np.arange(-1, taxa - 1, dtype=np.int32).clip(0) // 8, below(taxa, n, 2)],
    small={"n": 20, "taxa": 100},
)
def _(parents, pairs):
    a, b = pairs.unbind(1)
    for _ in range(14):  # The tree is seven levels deep, and one of the two climbs at a time.
        a, b = a.minimum(b), torch.where(a == b, b, parents[a.maximum(b)])
    return a


@kg.kernel
def fock_matrix(integrals, density):
    p, q, r, s = kg.axes(4)
    return kg.sum(density[r, s] * (integrals[p, q, r, s] - 0.5 * integrals[p, r, q, s]), over=(r, s)).order(p, q)


@CASES.peer_of("a molecule's Fock matrix", fock_matrix, lambda n=95: [f32(n, n, n, n), f32(n, n)], small={"n": 5})
def _(integrals, density):
    return torch.einsum("pqrs,rs->pq", integrals, density) - 0.5 * torch.einsum("prqs,rs->pq", integrals, density)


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
def domination_counts(costs):
    design, rival, goal = kg.axes(3)
    theirs, ours = costs[rival, goal], costs[design, goal]
    return kg.sum(kg.all(theirs <= ours, over=goal) & kg.any(theirs < ours, over=goal), over=rival).order(design)


@CASES.peer_of(
    "Pareto domination among designs",
    domination_counts,
    lambda n=20_000, goals=3: [f32(n, goals)],
    small={"n": 19, "goals": 3},
)
def _(costs):
    return ((costs <= costs[:, None]).all(2) & (costs < costs[:, None]).any(2)).sum(1, dtype=torch.int32)


@kg.kernel
def debye_scattering(atoms, factors, wavenumbers):
    q, i, j, c = kg.axes(4)
    phase = wavenumbers[q] * kg.sqrt(kg.sum((atoms[i, c] - atoms[j, c]) ** 2, over=c))
    return kg.sum(factors[i] * factors[j] * kg.where(phase == 0, 1, kg.sin(phase) / phase), over=(i, j)).order(q)


@CASES.peer_of(
    "X-ray scattering by Debye's formula",
    debye_scattering,
    lambda n=1231, angles=101: [f32(n, 3, scale=10), below(9, n), np.linspace(0.01, 0.5, angles, dtype=np.float32)],
    small={"n": 7, "angles": 3},
)
def _(atoms, factors, wavenumbers):
    distances = (atoms[:, None] - atoms).norm(dim=2)
    return (factors[:, None] * factors * torch.sinc(wavenumbers[:, None, None] / torch.pi * distances)).sum((1, 2))


CASES.extend(sixth_matrices.CASES)
