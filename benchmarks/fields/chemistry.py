"""Chemistry and materials."""

import numpy as np
import torch

import kgen as kg
from benchmarks.case import below, f16, f32, uniform
from benchmarks.fields import field_table

CASES = field_table()


@kg.kernel
def triangle_update(a, b):
    i, j, k, c = kg.axes(4)
    return kg.sum(a[i, k, c] * b[j, k, c], over=k).order(i, j, c)


@CASES.peer_of(
    "a protein model's triangle update, f16",
    triangle_update,
    lambda n=512, c=128: [f16(n, n, c, scale=0.2)] * 2,
    small={"n": 9, "c": 3},
    needs_matrices=True,
)
def _(a, b):
    return torch.einsum("ikc,jkc->ijc", a, b).contiguous()


@kg.kernel
def lennard_jones(positions, neighbours):
    i, n, c = kg.axes(3)
    apart = positions[i, c] - positions[neighbours[i, n], c]
    inverse = 1 / (kg.sum(apart * apart, over=c) + 1)
    sixth = inverse**3
    return kg.sum(24 * sixth * (2 * sixth - 1) * inverse * apart, over=n).order(i, c)


@CASES.peer_of(
    "Lennard-Jones forces by neighbour lists",
    lennard_jones,
    lambda n=400_000, near=60: [f32(n, 3), below(n, n, near)],
    small={"n": 9, "near": 4},
)
def _(positions, neighbours):
    apart = positions[:, None] - positions[neighbours]
    inverse = 1 / ((apart * apart).sum(2, keepdim=True) + 1)
    sixth = inverse**3
    return (24 * sixth * (2 * sixth - 1) * inverse * apart).sum(1)


@kg.kernel
def fock_matrix(integrals, density):
    p, q, r, s = kg.axes(4)
    return kg.sum(density[r, s] * (integrals[p, q, r, s] - 0.5 * integrals[p, r, q, s]), over=(r, s)).order(p, q)


@CASES.peer_of("a molecule's Fock matrix", fock_matrix, lambda n=95: [f32(n, n, n, n), f32(n, n)], small={"n": 5})
def _(integrals, density):
    return torch.einsum("pqrs,rs->pq", integrals, density) - 0.5 * torch.einsum("prqs,rs->pq", integrals, density)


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
def ring_correlations(a, b):
    """How well two half spectra of each particle agree at each distance from the origin."""
    n, y, x, part = kg.axes(4)
    count, side, rings, _ = a.shape
    ring = kg.round(kg.hypot(kg.minimum(y, side - y), x)).astype(kg.i32)
    sums = kg.zeros((3, count, rings), kg.f32)
    if ring < rings:
        for k, (p, q) in enumerate(((a, b), (a, a), (b, b))):
            sums[k, n, ring] += kg.sum(p[n, y, x, part] * q[n, y, x, part], over=part)
    return (sums[0, n, x] * kg.rsqrt(sums[1, n, x] * sums[2, n, x])).order(n, x)


@CASES.peer_of(
    "Fourier ring correlations in cryo-EM",
    ring_correlations,
    lambda n=600, side=256: [f32(n, side, side // 2 + 1, 2)] * 2,
    small={"n": 2, "side": 8},
)
def _(a, b):
    count, side, rings, _ = a.shape
    y = torch.arange(float(side), device=a.device)
    ring = torch.hypot(torch.minimum(y, side - y)[:, None], y[:rings]).round().long().clamp(max=rings)
    products = torch.stack([(p * q).sum(3) for p, q in ((a, b), (a, a), (b, b))]).flatten(2)
    sums = a.new_zeros(3, count, rings + 1).index_add(2, ring.flatten(), products)[..., :rings]
    return sums[0] * (sums[1] * sums[2]).rsqrt()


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
def outer_product_mean(left, right, weights):
    """Turns a protein's aligned sequences into features of its pairs of residues."""
    s, i, j, a, b, o = kg.axes(6)
    outer = kg.mean(left[s, i, a] * right[s, j, b], over=s).astype(kg.f16)
    return kg.sum(outer * weights[a, b, o], over=(a, b)).astype(kg.f16).order(i, j, o)


@CASES.peer_of(
    "an alignment's mean outer product, f16",
    outer_product_mean,
    lambda s=512, residues=256, c=32, o=128: [*[f16(s, residues, c)] * 2, f16(c, c, o, scale=0.1)],
    needs_matrices=True,
    small={"s": 5, "residues": 3, "c": 3, "o": 4},
)
def _(left, right, weights):
    return torch.einsum("ijab,abo->ijo", torch.einsum("sia,sjb->ijab", left, right) / len(left), weights)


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


@kg.kernel
def electron_density(orbitals, matrix):
    """The density at each point of a grid, from the basis functions' values there and the density matrix."""
    point, i, j = kg.axes(3)
    mixed = kg.sum(orbitals[point, i] * matrix[i, j], over=i)
    return kg.sum(mixed * orbitals[point, j], over=j).astype(kg.f16).order(point)


@CASES.peer_of(
    "a molecule's electron density, f16",
    electron_density,
    lambda points=250_000, basis=600: [f16(points, basis, scale=0.3), f16(basis, basis, scale=0.1)],
    needs_matrices=True,
    small={"points": 7, "basis": 5},
)
def _(orbitals, matrix):
    return (orbitals @ matrix * orbitals).sum(1)
