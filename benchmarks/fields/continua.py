"""Fluids, waves and solids."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import below, f32, uniform
from benchmarks.fields import field_table

CASES = field_table()


@kg.kernel
def heat(u):
    z, y, x = (kg.arange(extent - 2) + 1 for extent in u.shape)
    around = u[z - 1, y, x] + u[z + 1, y, x] + u[z, y - 1, x] + u[z, y + 1, x] + u[z, y, x - 1] + u[z, y, x + 1]
    out = kg.zeros(u.shape, u.dtype)
    out[z, y, x] = 0.4 * u[z, y, x] + 0.1 * around
    return out


@CASES.peer_of("heat step in 3-D", heat, lambda n=384: [f32(n, n, n)], small={"n": 7})
def _(u):
    m = slice(1, -1)
    around = u[:-2, m, m] + u[2:, m, m] + u[m, :-2, m] + u[m, 2:, m] + u[m, m, :-2] + u[m, m, 2:]
    return functional.pad(0.4 * u[m, m, m] + 0.1 * around, (1,) * 6)


_VELOCITIES = tuple((dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1))


def _relaxed(f):
    """The nine populations of a lattice Boltzmann cell, after a collision."""
    density = sum(f) + 20
    uy, ux = (sum(v[side] * each for v, each in zip(_VELOCITIES, f, strict=True)) / density for side in (0, 1))
    relaxed = []
    for (dy, dx), each in zip(_VELOCITIES, f, strict=True):
        along, weight = dy * uy + dx * ux, 4 / 9 / 4 ** (abs(dy) + abs(dx))
        balance = weight * density * (1 + 3 * along + 4.5 * along * along - 1.5 * (uy * uy + ux * ux))
        relaxed.append(each + 0.6 * (balance - each))
    return relaxed


@kg.kernel
def lattice_boltzmann(f):
    _, h, w = f.shape
    y, x, out = kg.arange(h), kg.arange(w), kg.empty(f.shape, f.dtype)
    for q, each in enumerate(_relaxed([f[q, (y - dy) % h, (x - dx) % w] for q, (dy, dx) in enumerate(_VELOCITIES)])):
        out[q, y, x] = each
    return out


@CASES.peer_of("lattice Boltzmann step", lattice_boltzmann, lambda n=2048: [f32(9, n, n)], small={"n": 6})
def _(f):
    return torch.stack(_relaxed([f[q].roll(step, (0, 1)) for q, step in enumerate(_VELOCITIES)]))


@kg.kernel
def seismic_step(now, before, speed):
    y, x = kg.axes(2)
    curve = -5.0 * now[y, x]
    for far, weight in (1, 4 / 3), (2, -1 / 12):
        across = now.get(y, x - far, fill=0) + now.get(y, x + far, fill=0)
        curve += weight * (across + now.get(y - far, x, fill=0) + now.get(y + far, x, fill=0))
    return (2 * now[y, x] - before[y, x] + speed[y, x] * curve).order(y, x)


@CASES.peer_of("seismic wave, fourth order", seismic_step, lambda n=6001: [f32(n, n)] * 3, small={"n": 9})
def _(now, before, speed):
    p, n = functional.pad(now, (2, 2, 2, 2)), len(now)
    curve = -5.0 * now
    for far, weight in (1, 4 / 3), (2, -1 / 12):
        low, high = slice(2 - far, n + 2 - far), slice(2 + far, n + 2 + far)
        curve = curve + weight * (p[2:-2, low] + p[2:-2, high] + p[low, 2:-2] + p[high, 2:-2])
    return 2 * now - before + speed * curve


@kg.kernel
def lorenz(start):
    i = kg.arange(start.shape[0])
    x, y, z = (start[i, c] for c in range(3))
    for _ in range(32):
        x, y, z = x + 0.01 * (y - x), y + 0.001 * (x * (28 - z) - y), z + 0.001 * (x * y - 8 / 3 * z)
    return (x + y + z).order(i)


@CASES.peer_of("32 steps of many Lorenz systems", lorenz, lambda n=2**24: [f32(n, 3)], small={"n": 9})
def _(start):
    x, y, z = start.unbind(1)
    for _ in range(32):
        x, y, z = x + 0.01 * (y - x), y + 0.001 * (x * (28 - z) - y), z + 0.001 * (x * y - 8 / 3 * z)
    return x + y + z


@kg.kernel
def element_energies(displacements, corners, stiffness):
    e, a, b, c = kg.axes(4)
    left, right = (displacements[corners[e, node], c] for node in (a, b))
    return kg.sum(left * stiffness[e, a, b] * right, over=(a, b, c)).order(e)


@CASES.peer_of(
    "strain energies of finite elements",
    element_energies,
    lambda n=10**6: [f32(n, 3), below(n, n, 8), f32(n, 8, 8)],
    small={"n": 9},
)
def _(displacements, corners, stiffness):
    u = displacements[corners]
    return (u[:, :, None] * stiffness[..., None] * u[:, None]).sum((1, 2, 3))


@kg.kernel
def jacobi_sweeps(u, source, *, sweeps=20):
    plate, y, x = kg.axes(3)
    out = u[plate, y, x].order(plate, y, x)
    for _ in range(sweeps):
        near = sum(out.get(plate, y + a, x + b, fill=0) for a, b in ((0, 1), (1, 0), (0, -1), (-1, 0)))
        out[plate, y, x] = (near + source[plate, y, x]) / 4
    return out


@CASES.peer_of(
    "Jacobi sweeps on many small plates",
    jacobi_sweeps,
    lambda n=4096, side=48: [f32(n, side, side)] * 2,
    small={"n": 2, "side": 5},
)
def _(u, source):
    for _ in range(20):
        p = functional.pad(u, (1, 1, 1, 1))
        u = (p[:, 1:-1, 2:] + p[:, 2:, 1:-1] + p[:, 1:-1, :-2] + p[:, :-2, 1:-1] + source) / 4
    return u


@kg.kernel
def yee_step(ez, hx, hy):
    y, x = kg.axes(2)
    hx = (hx[y, x] - 0.5 * (ez.get(y + 1, x, fill=0) - ez[y, x])).order(y, x)
    hy = (hy[y, x] + 0.5 * (ez.get(y, x + 1, fill=0) - ez[y, x])).order(y, x)
    curl = hy[y, x] - hy.get(y, x - 1, fill=0) - hx[y, x] + hx.get(y - 1, x, fill=0)
    return (ez[y, x] + 0.5 * curl).order(y, x), hx, hy


@CASES.peer_of("an electromagnetic field's step", yee_step, lambda n=5000: [f32(n, n)] * 3, small={"n": 7})
def _(ez, hx, hy):
    ahead = functional.pad(ez, (0, 1, 0, 1))
    hx, hy = hx - 0.5 * (ahead[1:, :-1] - ez), hy + 0.5 * (ahead[:-1, 1:] - ez)
    curl = hy - functional.pad(hy, (1, 0))[:, :-1] - hx + functional.pad(hx, (0, 0, 1, 0))[:-1]
    return ez + 0.5 * curl, hx, hy


@kg.kernel
def solve_tridiagonal(lower, upper, right):
    (system,) = kg.axes(1)
    factors, out = kg.empty(right.shape, kg.f32), kg.empty(right.shape, kg.f32)
    factor, value = 0.0, 0.0
    for i in range(right.shape[0]):
        pivot = 4 - lower[i, system] * factor
        factor, value = upper[i, system] / pivot, (right[i, system] - lower[i, system] * value) / pivot
        factors[i, system], out[i, system] = factor, value
    for i in range(right.shape[0] - 2, -1, -1):
        out[i, system] -= factors[i, system] * out[i + 1, system]
    return out


@CASES.peer_of(
    "many tridiagonal systems",
    solve_tridiagonal,
    lambda n=16, systems=10**6: [f32(n, systems, scale=0.3)] * 3,
    small={"n": 11, "systems": 5},
)
def _(lower, upper, right):
    factors, out = [0], [0]
    for i in range(len(right)):
        pivot = 4 - lower[i] * factors[-1]
        factors.append(upper[i] / pivot)
        out.append((right[i] - lower[i] * out[-1]) / pivot)
    for i in range(len(right) - 1, 0, -1):
        out[i] = out[i] - factors[i] * out[i + 1]
    return torch.stack(out[1:])


@kg.kernel
def von_mises(strain, elasticity):
    point, i, j = kg.axes(3)
    xx, yy, zz, xy, yz, zx = kg.unstack(kg.sum(elasticity[i, j] * strain[point, j], over=j), i)
    normal = (xx - yy) ** 2 + (yy - zz) ** 2 + (zz - xx) ** 2
    return kg.sqrt(normal / 2 + 3 * (xy**2 + yz**2 + zx**2)).order(point)


@CASES.peer_of("von Mises stresses", von_mises, lambda n=10**7: [f32(n, 6), f32(6, 6)], small={"n": 5})
def _(strain, elasticity):
    xx, yy, zz, xy, yz, zx = (elasticity * strain[:, None]).sum(2).unbind(1)
    normal = (xx - yy) ** 2 + (yy - zz) ** 2 + (zz - xx) ** 2
    return (normal / 2 + 3 * (xy**2 + yz**2 + zx**2)).sqrt()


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
def element_laplacians(u, derivative, metric):
    e, i, j, k, m = kg.axes(5)
    along_x = (metric[e, 0, i, j, k] * kg.sum(derivative[i, m] * u[e, m, j, k], over=m)).order(e, i, j, k)
    along_y = (metric[e, 1, i, j, k] * kg.sum(derivative[j, m] * u[e, i, m, k], over=m)).order(e, i, j, k)
    along_z = (metric[e, 2, i, j, k] * kg.sum(derivative[k, m] * u[e, i, j, m], over=m)).order(e, i, j, k)
    back = derivative[m, i] * along_x[e, m, j, k] + derivative[m, j] * along_y[e, i, m, k]
    return kg.sum(back + derivative[m, k] * along_z[e, i, j, m], over=m).order(e, i, j, k)


@CASES.peer_of(
    "Laplacians of spectral elements",
    element_laplacians,
    lambda n=20_000, p=8: [f32(n, p, p, p), f32(p, p), f32(n, 3, p, p, p)],
    small={"n": 2, "p": 3},
)
def _(u, derivative, metric):
    directions = "im,emjk->eijk", "jm,eimk->eijk", "km,eijm->eijk"
    return sum(
        torch.einsum(along, derivative.T, metric[:, d] * torch.einsum(along, derivative, u))
        for d, along in enumerate(directions)
    )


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
def polar_rotations(deformations):
    """Newton's method, which averages a matrix with its inverse's transpose."""
    n, i, j = kg.axes(3)

    def shifted(matrix, down, across):
        return matrix.at(i, (i + down) % 3).at(j, (j + across) % 3)

    r = deformations[n, i, j]
    for _ in range(4):
        cofactor = shifted(r, 1, 1) * shifted(r, 2, 2) - shifted(r, 1, 2) * shifted(r, 2, 1)
        r = (r + cofactor / kg.sum(r * cofactor, over=j).at(i, 0)) / 2
    return r.order(n, i, j)


@CASES.peer_of(
    "rotations of a soft body's elements",
    polar_rotations,
    lambda n=2 * 10**6: [uniform(-0.3, 0.3, n, 3, 3) + np.eye(3, dtype=np.float32)],
    small={"n": 5},
)
def _(r):
    for _ in range(4):
        cofactor = torch.linalg.cross(r.roll(-1, 1), r.roll(-2, 1))
        r = (r + cofactor / (r[:, :1] * cofactor[:, :1]).sum(2, keepdim=True)) / 2
    return r


@kg.kernel
def vorticity(v):
    n, y, x = kg.axes(3)
    h, w = v.shape[1], v.shape[2]
    across = v[n, y, (x + 1) % w, 1] - v[n, y, (x - 1) % w, 1]
    return (across - v[n, (y + 1) % h, x, 0] + v[n, (y - 1) % h, x, 0]).order(n, y, x)


@CASES.peer_of(
    "vorticity of a periodic flow",
    vorticity,
    lambda n=24, h=721, w=1440: [f32(n, h, w, 2)],
    small={"n": 2, "h": 5, "w": 6},
)
def _(v):
    a, b = v.unbind(3)
    return b.roll(-1, 2) - b.roll(1, 2) - a.roll(-1, 1) + a.roll(1, 1)
