"""The eleventh round's kernels from graphics, imaging, science and data processing."""

import itertools

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f32, offsets, uniform

CASES = Table(usual_target=0.8, matrix_target=0.45)


@kg.kernel
def ambient_occlusion(depths, taps):
    """Nearer neighbours shade a pixel, unless they are far in front. The taps repeat every four pixels."""
    y, x, k = kg.axes(3)
    other = depths.get(y + taps[y % 4, x % 4, k, 0], x + taps[y % 4, x % 4, k, 1], mode="clamp")
    ahead = depths[y, x] - other
    return (1 - kg.mean(kg.clip(8 * ahead - 0.1, 0, 1) / (1 + ahead**2), over=k)).order(y, x)


@CASES.peer_of(
    "ambient occlusion in screen space",
    ambient_occlusion,
    lambda h=1440, w=2560, taps=16: [uniform(4, 6, h, w), uniform(-20, 20, 4, 4, taps, 2).astype(np.int32)],
    small={"h": 6, "w": 9, "taps": 3},
)
def _(depths, taps):
    h, w = depths.shape
    y, x = torch.arange(h, device=taps.device)[:, None], torch.arange(w, device=taps.device)
    rows = (y[..., None] + taps[y % 4, x % 4, :, 0]).clamp_(0, h - 1)
    columns = (x[..., None] + taps[y % 4, x % 4, :, 1]).clamp_(0, w - 1)
    ahead = depths[..., None] - depths[rows, columns]
    del rows, columns
    return 1 - ((8 * ahead - 0.1).clamp(0, 1) / (1 + ahead**2)).mean(2)


@kg.kernel
def trace_blobs(rays, centres, radii):
    """Eight steps along each ray from the origin, each as long as the distance to a smooth union of spheres."""
    y, x, blob, d = kg.axes(4)
    depth = 0.0
    for _ in range(8):
        gap = kg.sqrt(kg.sum((depth * rays[y, x, d] - centres[blob, d]) ** 2, over=d)) - radii[blob]
        depth = kg.minimum(depth - kg.log(kg.sum(kg.exp(-6 * gap), over=blob)) / 6, 6)
    return depth.order(y, x)


def blob_scene(h: int, w: int, blobs: int) -> list[np.ndarray]:
    rays = np.stack(np.broadcast_arrays(np.linspace(-0.6, 0.6, w), np.linspace(-0.35, 0.35, h)[:, None], 1), 2)
    rays = (rays / np.linalg.norm(rays, axis=2, keepdims=True)).astype(np.float32)
    return [rays, uniform(-1, 1, blobs, 3) + np.float32([0, 0, 3]), uniform(0.2, 0.5, blobs)]


@CASES.peer_of(
    "sphere tracing of blobs",
    trace_blobs,
    lambda h=1080, w=1920, blobs=12: blob_scene(h, w, blobs),
    small={"h": 4, "w": 5, "blobs": 3},
)
def _(rays, centres, radii):
    depth = torch.zeros_like(rays[..., :1])
    for _ in range(8):
        gap = ((depth * rays)[:, :, None] - centres).square().sum(3).sqrt() - radii
        depth = (depth - (-6 * gap).exp().sum(2, keepdim=True).log() / 6).clamp(max=6)
    return depth[..., 0]


@kg.kernel
def merge_exposures(shots, response, log_times):
    """Debevec's radiance map. `response` is the logarithm of the light that gives each level, in each channel."""
    shot, y, x, c = kg.axes(4)
    level = shots[shot, y, x, c]
    trust = kg.minimum(level, 255 - level) + 1
    total = kg.sum(trust * (response[level, c] - log_times[shot]), over=shot)
    return kg.exp(total / kg.sum(trust, over=shot)).order(y, x, c)


@CASES.peer_of(
    "merging bracketed exposures",
    merge_exposures,
    lambda shots=5, h=3000, w=4000: [
        below(256, shots, h, w, 3, dtype=np.uint8),
        np.log(np.arange(1, 257, dtype=np.float32) / 128)[:, None] * np.float32([2.1, 2.2, 2.3]),
        np.linspace(-2, 2, shots, dtype=np.float32),
    ],
    small={"shots": 3, "h": 4, "w": 5},
)
def _(shots, response, log_times):
    total, weight, channels = 0, 0, torch.arange(3, device=shots.device)
    for shot, log_time in zip(shots, log_times, strict=True):
        trust = torch.minimum(shot, 255 - shot) + 1.0
        total, weight = total + trust * (response[shot.int(), channels] - log_time), weight + trust
    return (total / weight).exp()


@kg.kernel
def depth_of_field(image, radii):
    """Each pixel spreads its light over a soft disc of its own radius."""
    (c,), y, x = kg.axes(1), kg.arange(image.shape[1]), kg.arange(image.shape[2])
    dy, dx = kg.arange(7), kg.arange(7)
    radius = radii.get(y + dy - 3, x + dx - 3, mode="clamp")
    weight = kg.clip(radius - kg.hypot(dy - 3, dx - 3) + 0.5, 0, 1) / radius**2
    total = kg.sum(weight * image.get(c, y + dy - 3, x + dx - 3, mode="clamp"), over=(dy, dx))
    return (total / kg.sum(weight, over=(dy, dx))).order(c, y, x)


@CASES.peer_of(
    "a lens's depth of field",
    depth_of_field,
    lambda h=1080, w=1920: [uniform(0, 1, 3, h, w), uniform(0.5, 3.5, h, w)],
    small={"h": 5, "w": 8},
)
def _(image, radii):
    def windows(plane):
        return functional.pad(plane[None], (3, 3, 3, 3), mode="replicate")[0].unfold(0, 7, 1).unfold(1, 7, 1)

    steps, radius = torch.arange(-3.0, 4.0, device=image.device), windows(radii)
    weight = (radius - torch.hypot(steps[:, None], steps) + 0.5).clamp(0, 1) / radius**2
    return torch.stack([(weight * windows(plane)).sum((2, 3)) for plane in image]) / weight.sum((2, 3))


def cubic_taps(out, tap, extent):
    """The pixels that an output reads when a side shrinks to two fifths, and their weights."""
    centre = (out + 0.5) * 2.5
    source = kg.floor(centre - 4.5).astype(kg.i32) + tap
    t = kg.abs(source + 0.5 - centre) / 2.5
    weight = kg.where(t < 1, (1.5 * t - 2.5) * t * t + 1, ((2.5 - 0.5 * t) * t - 4) * t + 2)
    weight = kg.where((t < 2) & (source >= 0) & (source < extent), weight, 0)
    return source, weight / kg.sum(weight, over=tap)


@kg.kernel
def shrink_photos(photos):
    n, c = kg.axes(2)
    h, w = photos.shape[2], photos.shape[3]
    y, x, dy, dx = kg.arange(h * 2 // 5), kg.arange(w * 2 // 5), kg.arange(10), kg.arange(10)
    (row, tall), (column, wide) = cubic_taps(y, dy, h), cubic_taps(x, dx, w)
    level = kg.sum(tall * kg.sum(wide * photos.get(n, c, row, column, fill=0), over=dx), over=dy)
    return kg.clip(kg.round(level), 0, 255).astype(kg.u8).order(n, c, y, x)


@CASES.peer_of(
    "shrinking photos by an antialiased cubic",
    shrink_photos,
    lambda n=8, h=1080, w=1920: [below(256, n, 3, h, w, dtype=np.uint8)],
    small={"n": 1, "h": 10, "w": 15},
)
def _(photos):
    size = [side * 2 // 5 for side in photos.shape[2:]]
    return functional.interpolate(photos.float(), size, mode="bicubic", antialias=True).round().clamp(0, 255).byte()


@kg.kernel
def angular_symmetries(bonds, shells, angles):
    """Describes each atom by the lengths and angles of its pairs of bonds, for a neural potential."""
    atom, j, k, d, shell, angle = kg.axes(6)
    first, second = (kg.sqrt(kg.sum(bonds[atom, each, d] ** 2, over=d)) for each in (j, k))
    theta = kg.acos(0.95 * kg.sum(bonds[atom, j, d] * bonds[atom, k, d], over=d) / (first * second))
    fade = (kg.cos(kg.pi * first / 3.5) + 1) * (kg.cos(kg.pi * second / 3.5) + 1) / 4
    radial = kg.where(j < k, fade, 0) * kg.exp(-8 * ((first + second) / 2 - shells[shell]) ** 2)
    angular = ((1 + kg.cos(theta - angles[angle])) / 2) ** 8
    return kg.sum(radial * angular, over=(j, k)).order(atom, shell, angle)


@CASES.peer_of(
    "angular symmetry functions of atoms",
    angular_symmetries,
    lambda atoms=30_000, bonds=24, shells=4, angles=8: [
        uniform(-2, 2, atoms, bonds, 3),
        np.linspace(0.9, 2.85, shells, dtype=np.float32),
        np.linspace(0.2, 2.95, angles, dtype=np.float32),
    ],
    small={"atoms": 3, "bonds": 5, "shells": 2, "angles": 3},
)
def _(bonds, shells, angles):
    j, k = torch.triu_indices(bonds.shape[1], bonds.shape[1], 1, device=bonds.device)
    lengths = bonds.norm(dim=2)
    first, second, fade = lengths[:, j], lengths[:, k], ((torch.pi * lengths / 3.5).cos() + 1) / 2
    theta = (0.95 * (bonds[:, j] * bonds[:, k]).sum(2) / (first * second)).acos()
    radial = (fade[:, j] * fade[:, k])[..., None] * (-8 * (((first + second) / 2)[..., None] - shells) ** 2).exp()
    return radial.mT @ ((1 + (theta[..., None] - angles).cos()) / 2) ** 8


def cross(a, b, d):
    (ax, ay, az), (bx, by, bz) = kg.unstack(a, d), kg.unstack(b, d)
    return kg.stack((ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx), d)


@kg.kernel
def boris_push(places, velocities, electric, magnetic):
    """A tenth of a unit of time for a plasma's particles, in fields on a periodic grid."""
    (p,), d = kg.axes(1), kg.arange(3)
    i, j, k = kg.arange(2), kg.arange(2), kg.arange(2)
    corner = [kg.floor(places[p, axis]).astype(kg.i32) + step for axis, step in enumerate((i, j, k))]
    wx, wy, wz = (1 - kg.abs(places[p, axis] - corner[axis]) for axis in range(3))
    kick, turn = (
        0.05 * kg.sum(wx * wy * wz * field.get(*corner, d, mode="wrap"), over=(i, j, k))
        for field in (electric, magnetic)
    )
    before = velocities[p, d] + kick
    after = before + cross(before + cross(before, turn, d), turn, d) * 2 / (1 + kg.sum(turn**2, over=d)) + kick
    return (places[p, d] + 0.1 * after).order(p, d), after.order(p, d)


@CASES.peer_of(
    "pushing a plasma's particles",
    boris_push,
    lambda n=4_000_000, side=48: [uniform(0, side, n, 3), f32(n, 3), *[f32(side, side, side, 3)] * 2],
    small={"n": 7, "side": 3},
)
def _(places, velocities, electric, magnetic):
    low, share, kick, turn = places.floor().long().unbind(1), places.frac().split(1, 1), 0, 0
    for steps in itertools.product((0, 1), repeat=3):
        corner = tuple((low[axis] + step) % electric.shape[axis] for axis, step in enumerate(steps))
        wx, wy, wz = (share[axis] if step else 1 - share[axis] for axis, step in enumerate(steps))
        weight = 0.05 * wx * wy * wz
        kick, turn = kick + weight * electric[corner], turn + weight * magnetic[corner]
    before = velocities + kick
    turned = torch.linalg.cross(before + torch.linalg.cross(before, turn), turn)
    after = before + turned * 2 / (1 + turn.square().sum(1, keepdim=True)) + kick
    return places + 0.1 * after, after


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


@kg.kernel
def genotype_likelihoods(starts, bases, qualities, alleles):
    """Phred-scaled likelihoods of 0, 1 and 2 copies of each site's second allele, from the reads piled on it."""
    site, copies = kg.arange(starts.shape[0] - 1), kg.arange(3)
    total = 0.0
    for read in kg.tiles(starts[site], starts[site + 1]):
        wrong = 10 ** (qualities[read] / -10)
        first, second = (kg.where(bases[read] == alleles[site, k], 1 - wrong, wrong / 3) for k in range(2))
        total += kg.sum(kg.log10(first * (1 - copies / 2) + second * copies / 2), over=read)
    return (10 * (kg.max(total, over=copies) - total)).order(site, copies)


def pileups(sites: int, depth: int) -> list:
    starts = offsets(np.random.default_rng(0).negative_binomial(8, 8 / (8 + depth), sites))
    reads = int(starts[-1])
    alleles = (uniform(0, 4, sites, 1).astype(np.uint8) + np.uint8([0, 2])) % 4
    return [starts, below(4, reads, dtype=np.uint8), uniform(10, 41, reads).astype(np.uint8), alleles]


@CASES.peer_of(
    "genotypes' likelihoods from piles of reads",
    genotype_likelihoods,
    lambda sites=400_000, depth=30: pileups(sites, depth),
    small={"sites": 5, "depth": 6},
)
def _(starts, bases, qualities, alleles):
    site = torch.repeat_interleave(starts.diff(), output_size=len(bases))
    wrong, share = 10 ** (qualities[:, None] / -10), torch.arange(3, device=bases.device) / 2
    first, second = torch.where(bases[:, None] == alleles[site], 1 - wrong, wrong / 3).split(1, 1)
    total = wrong.new_zeros(len(alleles), 3).index_add_(0, site, (first * (1 - share) + second * share).log10())
    return 10 * (total.amax(1, keepdim=True) - total)


@kg.kernel
def parse_cents(text, starts):
    """Reads a column of strings such as -12.50 as whole numbers, passing over the point."""
    row = kg.arange(starts.shape[0] - 1)
    value, sign = 0, 1
    for at in range(starts[row], starts[row + 1]):
        if text[at] == ord("-"):
            sign = -1
        elif text[at] != ord("."):
            value = 10 * value + text[at] - ord("0")
    return (sign * value).order(row)


def amounts(n: int) -> list[np.ndarray]:
    """Strings of five to eight characters, of which one in four has a sign."""
    starts = offsets(uniform(5, 8.99, n).astype(np.int32))
    text = below(10, int(starts[-1]), dtype=np.uint8).draw(np.random.default_rng(0)) + ord("0")
    text[starts[1:] - 3] = ord(".")
    text[starts[:-1][uniform(0, 1, n) < 0.25]] = ord("-")
    return [text, starts]


@CASES.peer_of("parsing amounts of money", parse_cents, lambda n=2 * 10**7: amounts(n), small={"n": 13})
def _(text, starts):
    first, ends = starts[:-1], starts[1:]
    value = torch.zeros_like(first)
    for k in range(8):
        digit = text[(first + k).clamp(max=len(text) - 1)].int() - ord("0")
        value = torch.where((first + k < ends) & (digit >= 0), 10 * value + digit, value)
    return torch.where(text[first] == ord("-"), -value, value)


@kg.kernel
def hyperloglog(users, pages):
    """For each of 64 pages, 1,024 registers that keep the longest run of zeros in its visitors' hashes."""
    (i,) = kg.axes(1)
    mixed = users[i].astype(kg.u32)
    mixed = (mixed ^ mixed >> 16) * 0x85EBCA6B
    mixed = (mixed ^ mixed >> 13) * 0xC2B2AE35
    mixed ^= mixed >> 16
    registers = kg.zeros((64, 1024), kg.i32)
    rank = kg.minimum(kg.clz(mixed << 10), 22) + 1
    kg.scatter(registers, (pages[i], mixed >> 22), rank.astype(kg.i32), op="max")
    return registers


@CASES.peer_of(
    "HyperLogLog sketches of visitors",
    hyperloglog,
    lambda n=2 * 10**7: [np.random.default_rng(1).integers(0, 2**31, n, np.int32), below(64, n)],
    small={"n": 37},
)
def _(users, pages):
    mixed = users.long()
    mixed = (mixed ^ mixed >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    mixed = (mixed ^ mixed >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    mixed = mixed ^ mixed >> 16
    rank = 23 - torch.frexp((mixed & 0x3FFFFF).float()).exponent
    return users.new_zeros(64 * 1024).scatter_reduce_(0, pages * 1024 + (mixed >> 22), rank, "amax").view(64, 1024)


BIT_SPREADS = (16, 0x030000FF), (8, 0x0300F00F), (4, 0x030C30C3), (2, 0x09249249)


@kg.kernel
def morton_codes(points):
    """Interleaves ten bits of each coordinate of the points in a unit cube."""
    p, d = kg.axes(2)
    bits = kg.clip(points[p, d] * 1024, 0, 1023).astype(kg.i32)
    for shift, mask in BIT_SPREADS:
        bits = (bits | bits << shift) & mask
    return kg.sum(bits << d, over=d).order(p)


@CASES.peer_of("Morton codes of points", morton_codes, lambda n=3 * 10**7: [uniform(0, 1, n, 3)], small={"n": 19})
def _(points):
    bits = (points * 1024).clamp(0, 1023).int()
    for shift, mask in BIT_SPREADS:
        bits = (bits | bits << shift) & mask
    return bits[:, 0] | bits[:, 1] << 1 | bits[:, 2] << 2


@kg.kernel
def rolling_ranks(prices):
    """The share of the last twenty days on which each stock was cheaper than it is today."""
    (stock,) = kg.axes(1)
    day, back = kg.arange(prices.shape[0] - 20), kg.arange(20)
    return kg.mean(prices[day + back, stock] < prices[day + 20, stock], over=back).order(day, stock)


@CASES.peer_of(
    "rolling ranks of prices",
    rolling_ranks,
    lambda days=2500, stocks=6000: [uniform(10, 200, days + 20, stocks)],
    small={"days": 5, "stocks": 3},
)
def _(prices):
    return (prices[:-1].unfold(0, 20, 1) < prices[20:, :, None]).float().mean(2)
