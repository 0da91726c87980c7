"""Particle, quantum and plasma physics."""

import itertools

import numpy as np
import torch

import kgen as kg
from benchmarks.case import below, f16, f32, uniform
from benchmarks.fields import field_table

CASES = field_table()


@kg.kernel
def gravity(x, mass):
    i, j, c = kg.axes(3)
    d = x[j, c] - x[i, c]
    inverse = kg.rsqrt(kg.sum(d * d, over=c) + 0.01)
    return kg.sum(mass[j] * inverse**3 * d, over=j).order(i, c)


@CASES.peer_of("N-body forces", gravity, lambda n=16384: [f32(n, 3), f32(n)], small={"n": 40})
def _(x, mass):
    d = x[None] - x[:, None]
    return (mass[:, None] * torch.rsqrt((d * d).sum(-1, keepdim=True) + 0.01) ** 3 * d).sum(1)


@kg.kernel
def deposit(cells, shares):
    i, grid = kg.arange(cells.shape[0]), kg.zeros((1025, 1025), kg.f32)
    for dy in 0, 1:
        for dx in 0, 1:
            grid[cells[i, 0] + dy, cells[i, 1] + dx] += (dy - shares[i, 0]) * (dx - shares[i, 1])
    return grid


@CASES.peer_of("particles onto a grid", deposit, lambda n=2**22: [below(1024, n, 2), f32(n, 2)], small={"n": 9})
def _(cells, shares):
    grid = shares.new_zeros(1025 * 1025)
    for dy in 0, 1:
        for dx in 0, 1:
            grid.index_add_(0, (cells[:, 0] + dy) * 1025 + cells[:, 1] + dx, (dy - shares[:, 0]) * (dx - shares[:, 1]))
    return grid.view(1025, 1025)


@kg.kernel
def ising_energy(spins):
    copy, y, x = kg.axes(3)
    near = spins.get(copy, y + 1, x, mode="wrap") + spins.get(copy, y, x + 1, mode="wrap")
    return kg.sum(-spins[copy, y, x] * near, over=(y, x)).order(copy)


@CASES.peer_of(
    "energies of Ising lattices",
    ising_energy,
    lambda copies=128, n=1024: [below(2, copies, n, n, dtype=np.int8)],
    small={"copies": 2, "n": 6},
)
def _(spins):
    return (-spins * (spins.roll(-1, 1) + spins.roll(-1, 2))).sum((1, 2), dtype=torch.int32)


@kg.kernel
def apply_gate(state, gate, *, qubit=5):
    high, low = kg.arange(state.shape[0] >> qubit + 1), kg.arange(1 << qubit)
    new, old = kg.axes(2)
    re, im = (state[(high * 2 + old << qubit) + low, part] for part in range(2))
    part = kg.arange(2)
    real = kg.sum(gate[new, old, 0] * re - gate[new, old, 1] * im, over=old)
    imaginary = kg.sum(gate[new, old, 0] * im + gate[new, old, 1] * re, over=old)
    return kg.stack((real, imaginary), part).order((high, new, low), part)


@CASES.peer_of("a gate on a quantum state", apply_gate, lambda n=2**25: [f32(n, 2), f32(2, 2, 2)], small={"n": 128})
def _(state, gate):
    re, im = state.view(-1, 1, 2, 32, 2).unbind(-1)
    c, s = gate[:, :, None].unbind(-1)
    return torch.stack([(c * re - s * im).sum(2), (c * im + s * re).sum(2)], -1).view(-1, 2)


@kg.kernel
def trace_of_chain(a, b):
    site, i, j, k = kg.axes(4)
    return kg.sum(a[site, i, j] * b[site, j, k] * a[site, k, i], over=(i, j, k)).order(site)


@CASES.peer_of("traces of 3x3 links on a lattice", trace_of_chain, lambda n=2**22: [f32(n, 3, 3)] * 2, small={"n": 9})
def _(a, b):
    return (a[..., None] * b[:, None] * a.mT[:, :, None]).sum((1, 2, 3))


@kg.kernel
def contract_tensors(left, site, operator):
    a, b, c, w, v, s, t = kg.axes(7)
    half = kg.sum(left[a, w, b] * site[b, s, c], over=b).astype(kg.f16)
    return kg.sum(half * operator[w, s, v, t], over=(w, s)).astype(kg.f16).order(a, t, v, c)


@CASES.peer_of(
    "a step of a tensor network, f16",
    contract_tensors,
    lambda bond=1024, w=8, s=4: [f16(bond, w, bond, scale=0.05), f16(bond, s, bond), f16(w, s, w, s, scale=0.2)],
    needs_matrices=True,
    small={"bond": 5, "w": 3, "s": 2},
)
def _(left, site, operator):
    return torch.einsum("awsc,wsvt->atvc", torch.einsum("awb,bsc->awsc", left, site), operator).contiguous()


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


GLASS = 1.52


@kg.kernel
def reflectances(thicknesses, indices, wavelengths):
    """Takes the two complex fields from the glass out through each film's characteristic matrix."""
    design, colour = kg.axes(2)
    e_re, e_im, h_re, h_im = 1.0, 0.0, GLASS, 0.0
    for film in range(thicknesses.shape[1]):
        n = indices[film, colour]
        phase = 2 * kg.pi * n * thicknesses[design, film] / wavelengths[colour]
        c, s = kg.cos(phase), kg.sin(phase)
        e_re, h_im = c * e_re - s / n * h_im, c * h_im + s * n * e_re
        e_im, h_re = c * e_im + s / n * h_re, c * h_re - s * n * e_im
    back, forth = (e_re - h_re) ** 2 + (e_im - h_im) ** 2, (e_re + h_re) ** 2 + (e_im + h_im) ** 2
    return (back / forth).order(design, colour)


@CASES.peer_of(
    "reflectances of optical coatings",
    reflectances,
    lambda designs=30_000, films=10, colours=401: [
        uniform(20, 150, designs, films),
        uniform(1.38, 2.3, films, colours),
        np.linspace(380, 780, colours, dtype=np.float32),
    ],
    small={"designs": 3, "films": 9, "colours": 5},
)
def _(thicknesses, indices, wavelengths):
    e_re, e_im, h_re, h_im = 1.0, 0.0, GLASS, 0.0
    for thickness, n in zip(thicknesses.unbind(1), indices, strict=True):
        phase = 2 * torch.pi * n * thickness[:, None] / wavelengths
        c, s = phase.cos(), phase.sin()
        e_re, h_im = c * e_re - s / n * h_im, c * h_im + s * n * e_re
        e_im, h_re = c * e_im + s / n * h_re, c * h_re - s * n * e_im
    return ((e_re - h_re) ** 2 + (e_im - h_im) ** 2) / ((e_re + h_re) ** 2 + (e_im + h_im) ** 2)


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
