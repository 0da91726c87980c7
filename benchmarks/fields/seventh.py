"""A seventh round of kernels from other fields, with the same targets."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f32, offsets
from benchmarks.fields import seventh_matrices

CASES = Table(usual_target=0.8, matrix_target=0.45)


def median_of_nine(rows, least, most):
    """The median of three rows of three, given the functions for the lesser and the greater of two."""

    def ordered(a, b, c):
        low, high = least(a, b), most(a, b)
        return least(low, c), most(low, least(high, c)), most(high, c)

    lows, middles, highs = zip(*[ordered(*row) for row in rows], strict=True)
    return ordered(ordered(*lows)[2], ordered(*middles)[1], ordered(*highs)[0])[1]


@kg.kernel
def despeckle(scans):
    n, y, x = kg.axes(3)
    rows = [[scans.get(n, y + i, x + j, mode="clamp") for j in (-1, 0, 1)] for i in (-1, 0, 1)]
    out = kg.empty(scans.shape, kg.u8)
    out[n, y, x] = median_of_nine(rows, kg.minimum, kg.maximum)
    return out


@CASES.peer_of(
    "a 3x3 median of scanned pages",
    despeckle,
    lambda n=10, h=3508, w=2480: [below(256, n, h, w, dtype=np.uint8)],
    small={"n": 2, "h": 4, "w": 5},
)
def _(scans):
    _, h, w = scans.shape
    padded = functional.pad(scans, (1, 1, 1, 1), mode="replicate")
    rows = [[padded[:, i : i + h, j : j + w] for j in range(3)] for i in range(3)]
    return median_of_nine(rows, torch.minimum, torch.maximum)


@kg.kernel
def triangle_counts(density, triangles):
    z, y, x = (kg.arange(extent - 1) for extent in density.shape)
    corner = kg.arange(8)
    inside = density[z + (corner >> 2), y + (corner >> 1 & 1), x + (corner & 1)] > 0
    return triangles[kg.sum(kg.where(inside, 1 << corner, 0), over=corner)].order(z, y, x)


@CASES.peer_of(
    "triangles in each of the marching cubes",
    triangle_counts,
    lambda z=245, n=512: [f32(z, n, n), below(6, 256)],
    small={"z": 3, "n": 4},
)
def _(density, triangles):
    inside, (d, h, w) = (density > 0).int(), (extent - 1 for extent in density.shape)
    return triangles[sum(inside[c >> 2 :, c >> 1 & 1 :, c & 1 :][:d, :h, :w] << c for c in range(8))]


@kg.kernel
def non_local_means(image):
    y, x = (kg.arange(extent) for extent in image.shape)
    dy, dx, i, j = kg.arange(7), kg.arange(7), kg.arange(3), kg.arange(3)
    ours = image.get(y + i - 1, x + j - 1, mode="reflect")
    theirs = image.get(y + dy + i - 4, x + dx + j - 4, mode="reflect")
    weight = kg.exp(-kg.mean((ours - theirs) ** 2, over=(i, j)))
    total = kg.sum(weight * image.get(y + dy - 3, x + dx - 3, mode="reflect"), over=(dy, dx))
    return (total / kg.sum(weight, over=(dy, dx))).order(y, x)


@CASES.peer_of(
    "denoising by non-local means", non_local_means, lambda h=576, w=720: [f32(h, w)], small={"h": 5, "w": 6}
)
def _(image):
    padded = functional.pad(image[None], (4, 4, 4, 4), mode="reflect")[0]
    patches = padded.unfold(0, 3, 1).unfold(1, 3, 1).unfold(0, 7, 1).unfold(1, 7, 1)
    weight = (-(patches - patches[..., 3:4, 3:4]).square().mean((2, 3))).exp()
    return (weight * patches[:, :, 1, 1]).sum((2, 3)) / weight.sum((2, 3))


SPRINGS = tuple((dy, dx, (dy * dy + dx * dx) ** 0.5) for dy in (-1, 0, 1) for dx in (-1, 0, 1) if dy or dx)
"""The way to each neighbour of a knot, and the length of that spring at rest."""


@kg.kernel
def cloth_forces(knots):
    y, x, c = kg.axes(3)
    force = 0.0
    for dy, dx, rest in SPRINGS:
        spring = knots.get(y + dy, x + dx, c, mode="wrap") - knots[y, x, c]
        force += spring * (1 - rest * kg.rsqrt(kg.sum(spring**2, over=c)))
    return force.order(y, x, c)


@CASES.peer_of("forces in a cloth of springs", cloth_forces, lambda n=3001: [f32(n, n, 3)], small={"n": 4})
def _(knots):
    force = 0.0
    for dy, dx, rest in SPRINGS:
        spring = knots.roll((-dy, -dx), (0, 1)) - knots
        force = force + spring * (1 - rest * spring.square().sum(2, keepdim=True).rsqrt())
    return force


@kg.kernel
def mesh_divergence(wind, edges, lengths):
    level, cell, side = kg.axes(3)
    return kg.sum(wind[level, edges[cell, side]] * lengths[cell, side], over=side).order(level, cell)


def nearby_edges(cells: int) -> np.ndarray:
    """Three edges for each cell, whose numbers lie close together, as they do in a mesh that is well ordered."""
    spread = np.random.default_rng(0).integers(-40, 41, (cells, 3))
    return ((np.arange(cells)[:, None] * 3 // 2 + spread) % (cells * 3 // 2)).astype(np.int32)


@CASES.peer_of(
    "divergence on an icosahedral mesh",
    mesh_divergence,
    lambda levels=90, cells=327_680: [f32(levels, cells * 3 // 2), nearby_edges(cells), f32(cells, 3)],
    small={"levels": 3, "cells": 8},
)
def _(wind, edges, lengths):
    return (wind[:, edges] * lengths).sum(2)


@kg.kernel
def bloom_lookups(keys, words):
    key, probe = kg.arange(keys.shape[0]), kg.arange(7)
    first, step = keys[key] * 1540483477, (keys[key] ^ keys[key] >> 15) * 668265263 | 1
    bit = (first + probe * step) % (32 * words.shape[0])
    return kg.all(words[bit >> 5] >> (bit & 31) & 1 == 1, over=probe).astype(kg.i32).order(key)


@CASES.peer_of(
    "looking keys up in a Bloom filter",
    bloom_lookups,
    lambda n=10**7, words=2_995_331: [below(2**31, n), below(2**32, words)],
    small={"n": 600, "words": 11},
)
def _(keys, words):
    first, step = keys * 1540483477, (keys ^ keys >> 15) * 668265263 | 1
    probe = torch.arange(7, device=keys.device, dtype=torch.int32)
    bit = (first[:, None] + probe * step[:, None]) % (32 * len(words))
    return (words[bit >> 5] >> (bit & 31) & 1 == 1).all(1).int()


@kg.kernel
def base64(data, alphabet):
    group, digit = kg.arange(data.shape[0] // 3), kg.arange(4)
    a, b, c = (data[3 * group + i].astype(kg.i32) for i in range(3))
    return alphabet[(a << 16 | b << 8 | c) >> (18 - 6 * digit) & 63].order((group, digit))


@CASES.peer_of(
    "encoding in base 64",
    base64,
    lambda groups=25_000_001: [below(256, 3 * groups, dtype=np.uint8), below(128, 64, dtype=np.uint8)],
    small={"groups": 7},
)
def _(data, alphabet):
    a, b, c = data.view(-1, 3).int().unbind(1)
    shifts = 18 - 6 * torch.arange(4, device=data.device, dtype=torch.int32)
    return alphabet[(a << 16 | b << 8 | c)[:, None] >> shifts & 63].flatten()


@kg.kernel
def decode_texture(blocks):
    row, column = kg.axes(2)
    y, x, c = kg.arange(4), kg.arange(4), kg.arange(3)
    shift, top = kg.stack((11, 5, 0), c), kg.stack((31, 63, 31), c)
    first, second = ((blocks[row, column, 0] >> (half + shift) & top) * 255 // top for half in (0, 16))
    share = (0, 3, 1, 2)[blocks[row, column, 1] >> (8 * y + 2 * x) & 3]
    return (((3 - share) * first + share * second) // 3).astype(kg.u8).order((row, y), (column, x), c)


@CASES.peer_of(
    "decoding a BC1 texture",
    decode_texture,
    lambda rows=1024, columns=2048: [below(2**32, rows, columns, 2)],
    small={"rows": 2, "columns": 3},
)
def _(blocks):
    colours, codes = blocks[:, None, :, None, None].unbind(-1)
    first, second = (
        torch.cat([(colours >> (half + shift) & top) * 255 // top for shift, top in ((11, 31), (5, 63), (0, 31))], -1)
        for half in (0, 16)
    )
    code = codes >> 2 * torch.arange(16, device=blocks.device, dtype=torch.int32).view(4, 1, 4, 1) & 3
    share = torch.where(code < 2, 3 * code, code - 1)
    return (((3 - share) * first + share * second) // 3).to(torch.uint8).view(4 * len(blocks), -1, 3)


@kg.kernel
def deformable_attention(values, places, weights):
    n, query, head, point, c = kg.axes(5)
    y = (places[n, query, head, point, 1] + 1) / 2 * (values.shape[1] - 1)
    x = (places[n, query, head, point, 0] + 1) / 2 * (values.shape[2] - 1)
    sample = 0.0
    for row in (kg.floor(y), kg.floor(y) + 1):
        for column in (kg.floor(x), kg.floor(x) + 1):
            near = values.get(n, row.astype(kg.i32), column.astype(kg.i32), head, c, fill=0)
            sample += (1 - kg.abs(y - row)) * (1 - kg.abs(x - column)) * near
    return kg.sum(weights[n, query, head, point] * sample, over=point).order(n, query, (head, c))


@CASES.peer_of(
    "a detector's deformable attention",
    deformable_attention,
    lambda h=100, w=167, queries=22_223, c=32: [
        f32(2, h, w, 8, c),
        f32(2, queries, 8, 4, 2, scale=0.5),
        f32(2, queries, 8, 4),
    ],
    small={"h": 3, "w": 4, "queries": 3, "c": 2},
)
def _(values, places, weights):
    planes, grid = values.permute(0, 3, 4, 1, 2).flatten(0, 1), places.transpose(1, 2).flatten(0, 1)
    samples = functional.grid_sample(planes, grid, align_corners=True)
    out = (samples * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(3)
    return out.view(len(values), -1, places.shape[1]).mT.contiguous()


MOST_CELLS = 20_000


@kg.kernel
def bounding_boxes(labels):
    y, x = kg.axes(2)
    low, high = kg.empty((MOST_CELLS, 2), kg.i32), kg.zeros((MOST_CELLS, 2), kg.i32)
    low[kg.arange(MOST_CELLS), kg.arange(2)] = 2**15
    for d, place in enumerate((y, x)):
        kg.scatter(low, (labels[y, x], d), place, op="min")
        kg.scatter(high, (labels[y, x], d), place, op="max")
    return low, high


def labelled_cells(n: int) -> np.ndarray:
    """A square image of slanted patches, each with a label of its own."""
    y, x = np.arange(n, dtype=np.int32)[:, None], np.arange(n, dtype=np.int32)
    return ((y + x // 3) // 19 * 131 + (x + y // 4) // 23) % MOST_CELLS


@CASES.peer_of("bounding boxes of labelled cells", bounding_boxes, lambda n=2160: [labelled_cells(n)], small={"n": 30})
def _(labels):
    place = torch.arange(len(labels), device=labels.device, dtype=torch.int32)
    places, cell = torch.cartesian_prod(place, place), labels.view(-1, 1).long().expand(-1, 2)
    low = labels.new_full((MOST_CELLS, 2), 2**15).scatter_reduce(0, cell, places, "amin")
    return low, labels.new_zeros(MOST_CELLS, 2).scatter_reduce(0, cell, places, "amax")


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


@kg.kernel
def read_depths(starts, lengths, reference):
    (read,) = kg.axes(1)
    base = kg.arange(reference.shape[0])
    changes = kg.zeros(reference.shape[0] + 1, kg.i32)
    changes[starts[read]] += 1
    changes[kg.minimum(starts[read] + lengths[read], reference.shape[0])] -= 1
    return kg.where(reference[base] == 4, 0, kg.cumsum(changes[base], over=base)).order(base)


@CASES.peer_of(
    "depth of reads along a chromosome",
    read_depths,
    lambda reads=9 * 10**6, bases=46_709_983: [
        np.sort(np.random.default_rng(0).integers(0, bases, reads, np.int32)),
        below(300, reads),
        below(5, bases, dtype=np.uint8),
    ],
    small={"reads": 30, "bases": 400},
)
def _(starts, lengths, reference):
    ends, ones = (starts + lengths).clamp(max=len(reference)), torch.ones_like(starts)
    changes = starts.new_zeros(len(reference) + 1).index_add(0, starts, ones).index_add(0, ends, -ones)
    return torch.where(reference == 4, 0, changes[:-1].cumsum(0, dtype=torch.int32))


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
def pack_hits(charges, pedestals):
    event, wire = kg.axes(2)
    signal = charges[event, wire] - pedestals[wire]
    slot = kg.cumsum(signal > 0, over=wire) - 1
    hits = kg.zeros(charges.shape, kg.i32)
    if signal > 0:
        hits[event, slot] = wire << 16 | signal
    return hits


@CASES.peer_of(
    "packing the wires that were hit",
    pack_hits,
    lambda events=4000, wires=8256: [below(1024, events, wires, dtype=np.int16), below(4096, wires)],
    small={"events": 3, "wires": 60},
)
def _(charges, pedestals):
    signal, wire = charges - pedestals, torch.arange(len(pedestals), device=charges.device, dtype=torch.int32)
    slot = torch.where(signal > 0, (signal > 0).cumsum(1), 0)
    return signal.new_zeros(len(signal), len(wire) + 1).scatter(1, slot, wire << 16 | signal)[:, 1:].contiguous()


@kg.kernel
def unwrap_phases(phases):
    """Phases are in 65,536ths of a turn, and the result is in radians."""
    echo, t, voxel = kg.axes(3)
    step = phases[echo, t, voxel].astype(kg.i32) - phases.get(echo, t - 1, voxel, fill=0)
    return (kg.cumsum((step + 32768) % 65536 - 32768, over=t) * (kg.pi / 32768)).order(echo, t, voxel)


@CASES.peer_of(
    "unwrapping an MRI's phases through time",
    unwrap_phases,
    lambda t=150, voxels=64 * 64 * 33: [below(2**16, 3, t, voxels, dtype=np.int16)],
    small={"t": 9, "voxels": 4},
)
def _(phases):
    step = functional.pad(phases.int(), (0, 0, 1, 0)).diff(dim=1)
    return ((step + 32768) % 65536 - 32768).cumsum(1, dtype=torch.int32) * (torch.pi / 32768)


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
def decode_adpcm(packets, starts, steps):
    (packet,) = kg.axes(1)
    sound = kg.empty((packets.shape[0], 2 * packets.shape[1]), kg.f32)
    level, index = 0, starts[packet]
    for t in range(2 * packets.shape[1]):
        code = packets[packet, t // 2].astype(kg.i32) >> 4 * (t % 2) & 15
        change = (2 * (code & 7) + 1) * steps[index] >> 3
        level = kg.clip(level + (-change if code >= 8 else change), -32768, 32767)
        index = kg.clip(index + (2 * (code & 3) + 2 if code & 4 != 0 else -1), 0, 88)
        sound[packet, t] = level / 32768
    return sound


@CASES.peer_of(
    "decoding packets of ADPCM sound",
    decode_adpcm,
    lambda n=2 * 10**6: [below(256, n, 8, dtype=np.uint8), below(89, n), np.geomspace(7, 32767, 89).astype(np.int32)],
    small={"n": 5},
)
def _(packets, starts, steps):
    level, index, sound = 0, starts, []
    for t in range(2 * packets.shape[1]):
        code = packets[:, t // 2].int() >> 4 * (t % 2) & 15
        change = (2 * (code & 7) + 1) * steps[index] >> 3
        level = (level + torch.where(code >= 8, -change, change)).clamp(-32768, 32767)
        index = (index + torch.where(code & 4 != 0, 2 * (code & 3) + 2, -1)).clamp(0, 88)
        sound.append(level / 32768)
    return torch.stack(sound, 1)


@kg.kernel
def random_walks(starts, neighbours, dice):
    (walk,) = kg.axes(1)
    path = kg.empty(dice.shape, kg.i32)
    node = walk % (starts.shape[0] - 1)
    for step in range(dice.shape[1]):
        node = neighbours[starts[node] + dice[walk, step] % (starts[node + 1] - starts[node])]
        path[walk, step] = node
    return path


def graph(nodes: int) -> list[np.ndarray]:
    """Where each node's neighbours start, and the neighbours. Every node has at least one."""
    rng = np.random.default_rng(0)
    starts = offsets(rng.geometric(1 / 14, nodes))
    return [starts, rng.integers(0, nodes, starts[-1], np.int32)]


@CASES.peer_of(
    "random walks on a graph",
    random_walks,
    lambda walks=10**6, nodes=169_343, steps=12: [*graph(nodes), below(2**30, walks, steps)],
    small={"walks": 9, "nodes": 7, "steps": 10},
)
def _(starts, neighbours, dice):
    node, path = torch.arange(len(dice), device=dice.device) % (len(starts) - 1), []
    for throw in dice.T:
        node = neighbours[starts[node] + throw % (starts[node + 1] - starts[node])]
        path.append(node)
    return torch.stack(path, 1)


@kg.kernel
def vapour_fractions(moles, log_ratios):
    """Solves the Rachford-Rice equation in each cell by Newton's method."""
    cell, component = kg.axes(2)
    excess, vapour = kg.exp(log_ratios[cell, component]) - 1, 0.5
    for _ in range(10):
        term = excess / (1 + vapour * excess)
        value = kg.sum(moles[cell, component] * term, over=component)
        slope = kg.sum(moles[cell, component] * term**2, over=component)
        vapour = kg.clip(vapour + value / slope, 0, 1)
    return vapour.order(cell)


@CASES.peer_of(
    "vapour in an oil reservoir's cells",
    vapour_fractions,
    lambda cells=1_122_000, components=9: [
        np.random.default_rng(1).uniform(0.02, 0.2, (cells, components)).astype(np.float32),
        f32(cells, components, scale=0.7),
    ],
    small={"cells": 6, "components": 9},
)
def _(moles, log_ratios):
    excess, vapour = log_ratios.exp() - 1, moles.new_full((len(moles),), 0.5)
    for _ in range(10):
        term = excess / (1 + vapour[:, None] * excess)
        vapour = (vapour + (moles * term).sum(1) / (moles * term**2).sum(1)).clamp(0, 1)
    return vapour


@kg.kernel
def diagonal_means(contacts):
    sample, i, distance = (kg.arange(extent) for extent in contacts.shape)
    total = kg.sum(contacts.get(sample, i, i + distance, fill=0), over=i)
    return (total / (contacts.shape[1] - distance)).order(sample, distance)


@CASES.peer_of(
    "a genome's contacts by distance",
    diagonal_means,
    lambda samples=3, n=4981: [f32(samples, n, n)],
    small={"samples": 2, "n": 7},
)
def _(contacts):
    samples, n, _ = contacts.shape
    sheared = functional.pad(contacts.triu().flatten(1), (0, n)).view(samples, n, n + 1)
    return sheared.sum(1)[:, :n] / (n - torch.arange(n, device=contacts.device))


@kg.kernel
def joint_positions(heat):
    n, y, x, joint = kg.axes(4)
    weight = kg.exp(heat[n, y, x, joint] - kg.max(heat[n, y, x, joint], over=(y, x)))
    total = kg.sum(weight, over=(y, x))
    return tuple((kg.sum(weight * place, over=(y, x)) / total).order(n, joint) for place in (y, x))


@CASES.peer_of(
    "joints' positions from heat maps, channels last",
    joint_positions,
    lambda n=384, h=96, w=72, joints=17: [f32(n, h, w, joints, scale=3)],
    small={"n": 2, "h": 4, "w": 3, "joints": 3},
)
def _(heat):
    weight = heat.flatten(1, 2).softmax(1).view_as(heat)
    y, x = (torch.arange(extent, device=heat.device)[:, None] for extent in heat.shape[1:3])
    return (weight.sum(2) * y).sum(1), (weight.sum(1) * x).sum(1)


@kg.kernel
def inside_polygon(points, outline):
    point, edge = kg.axes(2)
    ax, ay = (outline[edge, d] - points[point, d] for d in range(2))
    bx, by = (outline.get(edge + 1, d, mode="wrap") - points[point, d] for d in range(2))
    crosses = ((ay > 0) != (by > 0)) & ((ax * by > bx * ay) == (by > ay))
    return (kg.sum(crosses, over=edge) % 2).order(point)


@CASES.peer_of(
    "points inside a polygon",
    inside_polygon,
    lambda n=160_000, edges=613: [below(30_000, n, 2), below(30_000, edges, 2)],
    small={"n": 20, "edges": 7},
)
def _(points, outline):
    ax, ay = (outline[:, d] - points[:, d, None] for d in range(2))
    bx, by = (outline[:, d].roll(-1) - points[:, d, None] for d in range(2))
    return (((ay > 0) != (by > 0)) & ((ax * by > bx * ay) == (by > ay))).sum(1, dtype=torch.int32) % 2


WINDOW = 50


@kg.kernel
def matrix_profile(series):
    i, j, t = kg.arange(series.shape[0] - WINDOW + 1), kg.arange(series.shape[0] - WINDOW + 1), kg.arange(WINDOW)

    def standard(start):
        centred = series[start + t] - kg.mean(series[start + t], over=t)
        return centred * kg.rsqrt(kg.sum(centred**2, over=t))

    likeness = kg.where(kg.abs(i - j) > WINDOW // 4, kg.sum(standard(i) * standard(j), over=t), -1)
    return kg.sqrt(2 * WINDOW * (1 - kg.max(likeness, over=j))).order(i)


@CASES.peer_of("the matrix profile of a series", matrix_profile, lambda n=12_000: [f32(n)], small={"n": 80})
def _(series):
    windows = series.unfold(0, WINDOW, 1)
    standard = functional.normalize(windows - windows.mean(1, keepdim=True))
    i = torch.arange(len(windows), device=series.device, dtype=torch.int32)
    likeness = torch.where((i[:, None] - i).abs() > WINDOW // 4, standard @ standard.T, -1)
    return (2 * WINDOW * (1 - likeness.amax(1))).sqrt()


CASES.extend(seventh_matrices.CASES)
