"""The sixth round's small matrices, and its products for tensor cores."""

import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f16, f32

CASES = Table(usual_target=0.8, matrix_target=0.45)


@kg.kernel
def cholesky(matrices):
    (n,) = kg.axes(1)
    lower = kg.zeros(matrices.shape, kg.f32)
    for j in range(matrices.shape[1]):
        for i in range(j, matrices.shape[1]):
            rest = matrices[n, i, j] + (8 if i == j else 0)
            for k in range(j):
                rest -= lower[n, i, k] * lower[n, j, k]
            lower[n, i, j] = kg.sqrt(rest) if i == j else rest / lower[n, j, j]
    return lower


@CASES.peer_of(
    "Cholesky factors of damped 7x7 matrices",
    cholesky,
    lambda n=300_000, size=7: [f32(n, size, size, scale=0.5)],
    small={"n": 3, "size": 4},
)
def _(matrices):
    return torch.linalg.cholesky_ex(matrices + 8 * torch.eye(matrices.shape[1], device=matrices.device)).L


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


@kg.kernel
def sparse_convolution(features, neighbours, weight):
    voxel, tap, c, o = kg.axes(4)
    near = features.get(neighbours[voxel, tap], c, fill=0)
    return kg.maximum(kg.sum(near * weight[tap, c, o], over=(tap, c)), 0).astype(kg.f16).order(voxel, o)


@CASES.peer_of(
    "convolution of sparse voxels, f16",
    sparse_convolution,
    lambda n=120_001, c=64: [f16(n, c), below(2 * n, n, 27), f16(27, c, c, scale=0.03)],
    needs_matrices=True,
    small={"n": 5, "c": 3},
)
def _(features, neighbours, weight):
    near = functional.pad(features, (0, 0, 0, 1))[neighbours.clamp(max=len(features))]
    return (near.flatten(1) @ weight.flatten(0, 1)).relu()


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
def upscale(image, weight, bias):
    n, c, r, s = kg.axes(4)
    y, x = kg.arange(image.shape[2]), kg.arange(image.shape[3])
    o, down, across = kg.arange(weight.shape[0] // 4), kg.arange(2), kg.arange(2)
    plane = 4 * o + 2 * down + across
    near = image.get(n, c, y + r - 1, x + s - 1, fill=0)
    out = kg.sum(near * weight[plane, c, r, s], over=(c, r, s)) + bias[plane]
    return out.astype(kg.f16).order(n, o, (y, down), (x, across))


@CASES.peer_of(
    "upscaling by a convolution and a pixel shuffle, f16",
    upscale,
    lambda h=540, w=960, c=64: [f16(1, c, h, w), f16(4 * c, c, 3, 3, scale=0.04), f16(4 * c)],
    needs_matrices=True,
    small={"h": 3, "w": 4, "c": 2},
)
def _(image, weight, bias):
    return functional.pixel_shuffle(functional.conv2d(image, weight, bias, padding=1), 2)
