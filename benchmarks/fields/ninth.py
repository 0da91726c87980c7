"""A ninth round of kernels from other fields, with the same targets."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f32, offsets, uniform
from benchmarks.fields import ninth_matrices, ninth_signals

CASES = Table(usual_target=0.8, matrix_target=0.45)

KYBER_PRIME = 3329


@kg.kernel
def kyber_products(matrices, secrets, roots):
    """A matrix of transformed polynomials times a vector. Each pair of coefficients is taken modulo `x^2 - root`."""
    key, row, column, pair, part = kg.axes(5)
    a0, a1 = (matrices[key, row, column, pair, k].astype(kg.i32) for k in range(2))
    b0, b1 = (secrets[key, column, pair, k].astype(kg.i32) for k in range(2))
    product = kg.stack((a0 * b0 + a1 * b1 % KYBER_PRIME * roots[pair], a0 * b1 + a1 * b0), part)
    return (kg.sum(product, over=column) % KYBER_PRIME).order(key, row, pair, part)


@CASES.peer_of(
    "products of Kyber's polynomials",
    kyber_products,
    lambda keys=40_000: [
        below(KYBER_PRIME, keys, 3, 3, 128, 2, dtype=np.int16),
        below(KYBER_PRIME, keys, 3, 128, 2, dtype=np.int16),
        below(KYBER_PRIME, 128),
    ],
    small={"keys": 2},
)
def _(matrices, secrets, roots):
    (a0, a1), (b0, b1) = matrices.int().unbind(4), secrets[:, None].int().unbind(4)
    parts = a0 * b0 + a1 * b1 % KYBER_PRIME * roots, a0 * b1 + a1 * b0
    return torch.stack([part.sum(2, dtype=torch.int32) for part in parts], 3) % KYBER_PRIME


@kg.kernel
def add_big_numbers(a, b):
    """The limbs have 30 bits, and the lowest is first. Each makes a carry, passes one on, or stops it."""
    n, limb = kg.axes(2)
    total = a[n, limb] + b[n, limb]
    below_it = a.get(n, limb - 1, fill=0) + b.get(n, limb - 1, fill=0)
    carry, _ = kg.scan(
        lambda low, high: (high[0] | high[1] & low[0], low[1] & high[1]),
        (below_it >= 2**30, below_it == 2**30 - 1),
        over=limb,
    )
    return (total + carry.astype(kg.i32) & 2**30 - 1).order(n, limb)


def addends(n: int, limbs: int) -> list[np.ndarray]:
    """A quarter of the limbs pass a carry on."""
    a, b = (each.draw(np.random.default_rng(seed)) for seed, each in enumerate([below(2**30, n, limbs)] * 2))
    return [a, np.where(b % 4 == 0, 2**30 - 1 - a, b)]


@CASES.peer_of(
    "sums of 4096-bit numbers",
    add_big_numbers,
    lambda n=200_000, limbs=137: addends(n, limbs),
    small={"n": 3, "limbs": 21},
)
def _(a, b):
    total, limb = a + b, torch.arange(a.shape[1], device=a.device, dtype=torch.int32)
    deciding = torch.where(total == 2**30 - 1, 0, 2 * limb + (total >> 30)).cummax(1).values
    return total + functional.pad(deciding[:, :-1] & 1, (1, 0)) & 2**30 - 1


LAMINAR = 2300e-6
"""The most speed times diameter of a smooth flow. That is one product, so every device rounds it alike."""


@kg.kernel
def pressure_losses(speeds, diameters, roughness):
    """Water's loss for each metre of pipe. Turbulent flow takes Colebrook's friction factor."""
    hour, pipe = kg.axes(2)
    speed, diameter = speeds[hour, pipe], diameters[pipe]
    reynolds = kg.abs(speed) * diameter * 1e6
    if kg.abs(speed) * diameter < LAMINAR:
        loss = 0.032 * speed / diameter**2
    else:
        root = 7.0
        for _ in range(5):
            root = -2 * kg.log10(roughness[pipe] / (3.7 * diameter) + 2.51 * root / reynolds)
        loss = 500 * speed * kg.abs(speed) / (diameter * root**2)
    return loss.order(hour, pipe)


@CASES.peer_of(
    "friction in a city's water pipes",
    pressure_losses,
    lambda hours=168, pipes=180_001: [
        f32(hours, pipes, scale=0.3),
        uniform(0.05, 0.4, pipes),
        uniform(1e-5, 1e-3, pipes),
    ],
    small={"hours": 7, "pipes": 9},
)
def _(speeds, diameters, roughness):
    reynolds, root = speeds.abs() * diameters * 1e6, 7.0
    for _ in range(5):
        root = -2 * (roughness / (3.7 * diameters) + 2.51 * root / reynolds).log10()
    turbulent = 500 * speeds * speeds.abs() / (diameters * root**2)
    return torch.where(speeds.abs() * diameters < LAMINAR, 0.032 * speeds / diameters**2, turbulent)


@kg.kernel
def production_rates(temperatures, concentrations, arrhenius, reactants, yields):
    """Each reaction has two reactants, and a rate constant of `A T^b exp(-E / T)`."""
    cell, reaction, species, side = kg.axes(4)
    factor, power, energy = (arrhenius[reaction, k] for k in range(3))
    constant = factor * kg.exp(power * kg.log(temperatures[cell]) - energy / temperatures[cell])
    rate = constant * kg.prod(concentrations[cell, reactants[reaction, side]], over=side)
    return kg.sum(rate * yields[reaction, species], over=reaction).order(cell, species)


@CASES.peer_of(
    "rates of a flame's reactions",
    production_rates,
    lambda cells=400_000, species=22, reactions=104: [
        uniform(0.8, 2.5, cells),
        uniform(0, 1, cells, species),
        uniform(0.1, 3, reactions, 3),
        below(species, reactions, 2),
        uniform(-1.2, 1.2, reactions, species).round(),
    ],
    small={"cells": 5, "species": 4, "reactions": 6},
)
def _(temperatures, concentrations, arrhenius, reactants, yields):
    (factor, power, energy), heat = arrhenius.unbind(1), temperatures[:, None]
    constant = factor * (power * heat.log() - energy / heat).exp()
    return (constant * concentrations[:, reactants[:, 0]] * concentrations[:, reactants[:, 1]]) @ yields


@kg.kernel
def cahn_hilliard(phase):
    z, y, x = kg.axes(3)
    steps = ((1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, 1), (0, 0, -1))

    def laplacian(field):
        return sum(field.get(z + dz, y + dy, x + dx, mode="wrap") for dz, dy, dx in steps) - 6 * field[z, y, x]

    potential = (phase[z, y, x] ** 3 - phase[z, y, x] - 0.5 * laplacian(phase)).order(z, y, x)
    return (phase[z, y, x] + 0.01 * laplacian(potential)).order(z, y, x)


@CASES.peer_of(
    "an alloy's phases parting, in 3-D", cahn_hilliard, lambda n=320: [uniform(-1, 1, n, n, n)], small={"n": 5}
)
def _(phase):
    def laplacian(field):
        return sum(field.roll(step, side) for side in range(3) for step in (-1, 1)) - 6 * field

    return phase + 0.01 * laplacian(phase**3 - phase - 0.5 * laplacian(phase))


@kg.kernel
def unpack_deltas(words, starts, widths, least, firsts):
    """A block of 128 numbers holds their differences, less the least of those, in as few bits as they need."""
    (block,) = kg.axes(1)
    i = kg.arange(128)
    bit = i * widths[block]
    word, shift = starts[block] + bit // 32, bit % 32
    low, high = (kg.bitcast(words.get(word + k, fill=0), kg.u32) for k in range(2))
    packed = (low >> shift | high << 32 - shift).astype(kg.i32) & (1 << widths[block].astype(kg.i32)) - 1
    return (firsts[block] + kg.cumsum(packed + least[block], over=i)).order((block, i))


def packed_blocks(blocks: int) -> list:
    rng = np.random.default_rng(0)
    widths = rng.integers(1, 18, blocks, np.uint8)
    starts = offsets(4 * widths)
    words = rng.integers(-(2**31), 2**31, starts[-1], np.int32)
    return [words, starts[:-1], widths, below(50, blocks), below(10**6, blocks)]


@CASES.peer_of(
    "unpacking a Parquet column's deltas",
    unpack_deltas,
    lambda blocks=200_000: packed_blocks(blocks),
    small={"blocks": 3},
)
def _(words, starts, widths, least, firsts):
    width, padded = widths[:, None].int(), functional.pad(words, (0, 1))
    bit = torch.arange(128, device=words.device, dtype=torch.int32) * width
    word = starts[:, None] + bit // 32
    both = padded[word].long() & 0xFFFFFFFF | padded[word + 1].long() << 32
    packed = (both >> bit % 32).int() & (1 << width) - 1
    return (firsts[:, None] + (packed + least[:, None]).cumsum(1, dtype=torch.int32)).flatten()


@kg.kernel
def croston_forecasts(sales):
    """Smooths the size of each sale and the gap before it, and leaves both alone in a week with none."""
    (item,) = kg.axes(1)
    size, gap, waited = 1.0, 1.0, 1
    for week in range(sales.shape[1]):
        if sales[item, week] > 0:
            size += 0.15 * (sales[item, week] - size)
            gap += 0.15 * (waited - gap)
            waited = 1
        else:
            waited += 1
    return (size / gap).order(item)


@CASES.peer_of(
    "forecasts of intermittent demand",
    croston_forecasts,
    lambda items=12 * 10**6, weeks=13: [uniform(-20, 10, items, weeks).clip(0).astype(np.int16)],
    small={"items": 6, "weeks": 11},
)
def _(sales):
    size = gap = waited = torch.ones(len(sales), device=sales.device)
    for sold in sales.unbind(1):
        size = torch.where(sold > 0, size + 0.15 * (sold - size), size)
        gap = torch.where(sold > 0, gap + 0.15 * (waited - gap), gap)
        waited = torch.where(sold > 0, 1, waited + 1)
    return size / gap


@kg.kernel
def slide_tiles(boards):
    """A move to the left in the game 2048. A cell holds its tile's exponent, or 0."""
    game, row = kg.axes(2)
    moved = kg.zeros(boards.shape, kg.i32)
    filled, last = 0, 0
    for column in range(4):
        tile = boards[game, row, column].astype(kg.i32)
        if tile == 0:
            continue
        if tile == last:
            moved[game, row, filled - 1] = tile + 1
            last = 0
        else:
            moved[game, row, filled] = tile
            filled, last = filled + 1, tile
    return moved


@CASES.peer_of(
    "a move in many games of 2048",
    slide_tiles,
    lambda games=3 * 10**6: [below(5, games, 4, 4, dtype=np.uint8)],
    small={"games": 9},
)
def _(boards):
    cell = torch.arange(4, device=boards.device, dtype=torch.uint8)
    moved, filled, last = torch.zeros_like(boards), torch.zeros_like(boards[..., :1]), 0
    for tile in boards.split(1, 2):
        merges = (tile > 0) & (tile == last)
        filled = filled + ((tile > 0) & ~merges)
        moved = torch.where((tile > 0) & (cell + 1 == filled), tile + merges, moved)
        last = torch.where(tile > 0, tile * ~merges, last)
    return moved.int()


@kg.kernel
def next_hops(addresses, trie):
    """A node has an entry for each value of the next byte: a child's number, or the complement of a port's."""
    (packet,) = kg.axes(1)
    entry = 0
    for byte in range(4):
        entry = trie[entry, addresses[packet, byte]]
        if entry < 0:
            break
    return (~entry).order(packet)


def routing_trie(nodes: int) -> np.ndarray:
    """Most routes end at the second or third byte."""
    rng = np.random.default_rng(0)
    trie = ~rng.integers(0, 64, (257 + nodes + nodes // 8 + 1, 256), np.int32)
    edges = (0, 1, 257, 257 + nodes, len(trie))
    for level, share in enumerate((0.9, 0.6, 0.02)):
        entries = trie[edges[level] : edges[level + 1]]
        children = rng.integers(edges[level + 1], edges[level + 2], entries.shape, np.int32)
        np.copyto(entries, children, where=rng.random(entries.shape) < share)
    return trie


@CASES.peer_of(
    "routing packets by their longest prefixes",
    next_hops,
    lambda packets=30 * 10**6, nodes=25_000: [
        np.random.default_rng(1).integers(0, 256, (packets, 4), np.uint8),
        routing_trie(nodes),
    ],
    small={"packets": 200, "nodes": 5},
)
def _(addresses, trie):
    entry = trie[0, addresses[:, 0].int()]
    for byte in addresses.unbind(1)[1:]:
        entry = torch.where(entry < 0, entry, trie[entry.clamp(min=0), byte.int()])
    return ~entry


@kg.kernel
def bus_powers(voltages, angles, ends, admittances):
    """The active and reactive power that leaves each bus along its lines, in each scenario."""
    scenario, line, end, part = kg.axes(4)
    here, there = ends[line, end], ends[line, 1 - end]
    g, b = admittances[line, 0], admittances[line, 1]
    own, both = voltages[scenario, here] ** 2, voltages[scenario, here] * voltages[scenario, there]
    turn = angles[scenario, here] - angles[scenario, there]
    active = g * own - both * (g * kg.cos(turn) + b * kg.sin(turn))
    reactive = -b * own - both * (g * kg.sin(turn) - b * kg.cos(turn))
    powers = kg.zeros((*voltages.shape, 2), kg.f32)
    powers[scenario, here, part] += kg.stack((active, reactive), part)
    return powers


def power_lines(buses: int) -> list:
    """Lines between buses whose numbers are close, and their admittances."""
    rng, lines = np.random.default_rng(0), buses * 7 // 4
    first = np.sort(rng.integers(0, buses, lines))
    return [np.stack((first, (first + rng.geometric(0.02, lines)) % buses), 1).astype(np.int32), f32(lines, 2)]


@CASES.peer_of(
    "power flows in an electric grid",
    bus_powers,
    lambda scenarios=600, buses=9241: [
        uniform(0.9, 1.1, scenarios, buses),
        f32(scenarios, buses, scale=0.3),
        *power_lines(buses),
    ],
    small={"scenarios": 3, "buses": 9},
)
def _(voltages, angles, ends, admittances):
    here, there, (g, b) = ends.flatten(), ends.flip(1).flatten(), admittances.repeat_interleave(2, 0).unbind(1)
    own, both = voltages[:, here] ** 2, voltages[:, here] * voltages[:, there]
    turn = angles[:, here] - angles[:, there]
    active = g * own - both * (g * turn.cos() + b * turn.sin())
    reactive = -b * own - both * (g * turn.sin() - b * turn.cos())
    return voltages.new_zeros(*voltages.shape, 2).index_add(1, here, torch.stack((active, reactive), 2))


@kg.kernel
def waked_speeds(places, directions):
    """The share of the wind that reaches each turbine, behind Gaussian wakes. Lengths are in rotors' diameters."""
    layout, wind, turbine, other = kg.axes(4)
    dx, dy = (places[layout, turbine, k] - places[layout, other, k] for k in range(2))
    cosine, sine = kg.cos(directions[wind]), kg.sin(directions[wind])
    behind, aside = dx * cosine + dy * sine, dy * cosine - dx * sine
    deficit = 0.0
    if behind > 0:
        width = 0.35 + 0.032 * behind
        deficit = (1 - kg.sqrt(1 - 0.1 / width**2)) * kg.exp(-0.5 * (aside / width) ** 2)
    return (1 - kg.sqrt(kg.sum(deficit**2, over=other))).order(layout, wind, turbine)


def wind_farms(layouts: int, turbines: int) -> np.ndarray:
    """Rows of nine, far enough apart that no wake reaches a turbine that stands abreast of its source."""
    grid = np.stack(np.divmod(np.arange(turbines), 9), 1).astype(np.float32)
    return 6 * grid + uniform(-1, 1, layouts, turbines, 2)


@CASES.peer_of(
    "wakes in a wind farm",
    waked_speeds,
    lambda layouts=128, winds=72, turbines=81: [wind_farms(layouts, turbines), uniform(0, 6.28, winds)],
    small={"layouts": 2, "winds": 5, "turbines": 11},
)
def _(places, directions):
    dx, dy = (places[:, None, :, None] - places[:, None, None]).unbind(4)
    cosine, sine = directions.cos()[:, None, None], directions.sin()[:, None, None]
    behind, aside = dx * cosine + dy * sine, dy * cosine - dx * sine
    width = 0.35 + 0.032 * behind
    deficit = torch.where(behind > 0, (1 - (1 - 0.1 / width**2).sqrt()) * (-0.5 * (aside / width) ** 2).exp(), 0)
    return 1 - deficit.square().sum(3).sqrt()


@kg.kernel
def bond_yields(prices, payments, dates):
    """Newton's method, until the step is too small to matter."""
    bond, k = kg.axes(2)
    rate, step = 0.05, 1.0
    while kg.abs(step) > 1e-5:
        worth = payments[bond, k] * kg.exp(-rate * dates[bond, k])
        step = (kg.sum(worth, over=k) - prices[bond]) / kg.sum(worth * dates[bond, k], over=k)
        rate += step
    return rate.order(bond)


def bonds(n: int, coupons: int) -> list[np.ndarray]:
    payments = np.repeat(uniform(0.5, 4, n, 1), coupons, 1)
    payments[:, -1] += 100
    return [uniform(70, 110, n), payments, uniform(0.1, 0.5, n, 1) + np.arange(coupons, dtype=np.float32) / 2]


@CASES.peer_of(
    "yields of bonds", bond_yields, lambda n=1_500_000, coupons=20: bonds(n, coupons), small={"n": 7, "coupons": 12}
)
def _(prices, payments, dates):
    rate = torch.full_like(prices, 0.05)
    for _ in range(5):
        worth = payments * (-rate[:, None] * dates).exp()
        rate = rate + (worth.sum(1) - prices) / (worth * dates).sum(1)
    return rate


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


CASES.extend(ninth_signals.CASES + ninth_matrices.CASES)
