"""A fourth round of kernels from other fields, with the same targets."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f16, f32

CASES = Table(usual_target=0.8, matrix_target=0.45)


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
def solve_kepler(mean_anomaly, shape):
    planet, t = kg.axes(2)
    eccentricity, angle = 0.5 * kg.sigmoid(shape[planet]), mean_anomaly[planet, t]
    for _ in range(6):
        angle -= (angle - eccentricity * kg.sin(angle) - mean_anomaly[planet, t]) / (1 - eccentricity * kg.cos(angle))
    return angle.order(planet, t)


@CASES.peer_of("Kepler's equation", solve_kepler, lambda n=30_000, t=1000: [f32(n, t), f32(n)], small={"n": 3, "t": 5})
def _(mean_anomaly, shape):
    eccentricity, angle = 0.5 * shape[:, None].sigmoid(), mean_anomaly
    for _ in range(6):
        angle = angle - (angle - eccentricity * angle.sin() - mean_anomaly) / (1 - eccentricity * angle.cos())
    return angle


@kg.kernel
def allele_frequencies(packed):
    variant, person = kg.arange(packed.shape[0]), kg.arange(4 * packed.shape[1])
    genotype = packed[variant, person // 4] >> person % 4 * 2 & 3
    is_called = genotype != 3
    return (kg.sum(genotype * is_called, over=person) / (2 * kg.sum(is_called, over=person) + 1)).order(variant)


@CASES.peer_of(
    "allele frequencies from 2-bit genotypes",
    allele_frequencies,
    lambda variants=50_000, fours=2500: [below(256, variants, fours, dtype=np.uint8)],
    small={"variants": 3, "fours": 7},
)
def _(packed):
    genotype = packed[..., None] >> 2 * torch.arange(4, device=packed.device, dtype=torch.uint8) & 3
    return (genotype * (genotype != 3)).sum((1, 2)) / (2 * (genotype != 3).sum((1, 2)) + 1)


@kg.kernel
def dedisperse(power, delays):
    trial, channel = kg.axes(2)
    t = kg.arange(power.shape[1] - 512)
    return kg.sum(power[channel, t + delays[trial, channel]], over=channel).order(trial, t)


@CASES.peer_of(
    "dedispersing a radio burst",
    dedisperse,
    lambda channels=128, t=16384, trials=128: [f32(channels, t + 512), below(512, trials, channels)],
    small={"channels": 4, "t": 9, "trials": 3},
)
def _(power, delays):
    times = torch.arange(power.shape[1] - 512, device=power.device)
    return power[torch.arange(len(power), device=power.device)[:, None], delays[..., None] + times].sum(1)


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
def bezier_patches(controls, basis):
    patch, i, j, c, u, v = kg.axes(6)
    return kg.sum(controls[patch, i, j, c] * basis[u, i] * basis[v, j], over=(i, j)).order(patch, u, v, c)


@CASES.peer_of(
    "tessellating Bezier patches",
    bezier_patches,
    lambda n=50_000, side=17: [f32(n, 4, 4, 3), f32(side, 4)],
    small={"n": 2, "side": 3},
)
def _(controls, basis):
    rows = (controls[:, None] * basis[:, :, None, None]).sum(2)
    return (rows[:, :, None] * basis[:, :, None]).sum(3)


@kg.kernel
def face_normals(points, faces):
    face, c = kg.arange(faces.shape[0]), kg.arange(3)
    a, b, d = (faces[face, corner] for corner in range(3))
    u, v = ([points[far, (c + n) % 3] - points[a, (c + n) % 3] for n in (1, 2)] for far in (b, d))
    normals = kg.zeros(points.shape, kg.f32)
    for corner in a, b, d:
        normals[corner, c] += u[0] * v[1] - u[1] * v[0]
    return normals


@CASES.peer_of(
    "normals of a mesh's vertices", face_normals, lambda n=10**6: [f32(n, 3), below(n, 2 * n, 3)], small={"n": 9}
)
def _(points, faces):
    a, b, d = points[faces].unbind(1)
    normals = torch.linalg.cross(b - a, d - a)
    return torch.zeros_like(points).index_add_(0, faces.flatten(), normals.repeat_interleave(3, 0))


@kg.kernel
def rank_correlation(a, b):
    series, i, j = kg.axes(3)
    agreement = kg.sign(a[series, i] - a[series, j]) * kg.sign(b[series, i] - b[series, j])
    return kg.mean(agreement, over=(i, j)).order(series)


@CASES.peer_of(
    "Kendall's rank correlation",
    rank_correlation,
    lambda n=2000, length=500: [f32(n, length)] * 2,
    small={"n": 2, "length": 9},
)
def _(a, b):
    return ((a[:, None] - a[..., None]).sign() * (b[:, None] - b[..., None]).sign()).mean((1, 2))


@kg.kernel
def layered_losses(losses, attachments, limits):
    year, event, layer = kg.axes(3)
    paid = kg.clip(kg.exp(losses[year, event]) - kg.abs(attachments[layer]), 0, kg.abs(limits[layer]))
    return kg.mean(kg.minimum(kg.sum(paid, over=event), 20), over=year).order(layer)


@CASES.peer_of(
    "reinsurance layers over simulated years",
    layered_losses,
    lambda years=500_000, events=40, layers=30: [f32(years, events), f32(layers), f32(layers)],
    small={"years": 5, "events": 9, "layers": 3},
)
def _(losses, attachments, limits):
    return (losses.exp()[..., None] - attachments.abs()).relu().minimum(limits.abs()).sum(1).clamp(max=20).mean(0)


@kg.kernel
def check_parity(beliefs, members):
    word, (check, k) = kg.arange(beliefs.shape[0]), kg.axes(2)
    belief = beliefs[word, members[check, k]]
    return (kg.prod(kg.sign(belief), over=k) * kg.min(kg.abs(belief), over=k)).order(word, check)


@CASES.peer_of(
    "parity checks of an LDPC decoder",
    check_parity,
    lambda words=8192, bits=4096: [f32(words, bits), below(bits, bits // 2, 6)],
    small={"words": 3, "bits": 10},
)
def _(beliefs, members):
    belief = beliefs[:, members]
    return belief.sign().prod(2) * belief.abs().amin(2)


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
def nearest_obstacle(arm, obstacles):
    pose, link, ball, c = kg.axes(4)
    joint = kg.cumsum(arm[pose, link, c], over=link)
    return kg.min(kg.sqrt(kg.sum((joint - obstacles[ball, c]) ** 2, over=c)), over=(link, ball)).order(pose)


@CASES.peer_of(
    "a robot arm's clearance",
    nearest_obstacle,
    lambda poses=200_000, links=7, balls=100: [f32(poses, links, 3), f32(balls, 3)],
    small={"poses": 3, "links": 4, "balls": 5},
)
def _(arm, obstacles):
    return ((arm.cumsum(1)[:, :, None] - obstacles) ** 2).sum(3).sqrt().amin((1, 2))


@kg.kernel
def haar_step(signal):
    row, i, half = kg.arange(signal.shape[0]), kg.arange(signal.shape[1] // 2), kg.arange(2)
    even, odd = signal[row, 2 * i], signal[row, 2 * i + 1]
    return (kg.where(half == 0, even + odd, even - odd) / 2).astype(signal.dtype).order(row, (half, i))


@CASES.peer_of(
    "a step of a wavelet transform, f16",
    haar_step,
    lambda rows=1000, n=44_100: [f16(rows, 2 * n)],
    small={"rows": 2, "n": 5},
)
def _(signal):
    even, odd = signal[:, ::2], signal[:, 1::2]
    return torch.cat([even + odd, even - odd], 1) / 2


@kg.kernel
def confusion_matrices(truth, scores):
    image, label, pixel = kg.axes(3)
    counts = kg.zeros((scores.shape[0], scores.shape[1], scores.shape[1]), kg.i32)
    counts[image, truth[image, pixel], kg.argmax(scores[image, label, pixel], over=label)] += 1
    return counts


@CASES.peer_of(
    "confusion matrices of segmentations",
    confusion_matrices,
    lambda images=16, labels=19, pixels=2**18: [
        below(labels, images, pixels, dtype=np.uint8),
        f32(images, labels, pixels),
    ],
    small={"images": 2, "labels": 3, "pixels": 20},
)
def _(truth, scores):
    images, labels, _ = scores.shape
    cells = truth.long() * labels + scores.argmax(1)
    counts = torch.zeros(images, labels * labels, dtype=torch.int32, device=scores.device)
    return counts.scatter_add_(1, cells, torch.ones_like(cells, dtype=torch.int32)).view(images, labels, labels)


@kg.kernel
def lstm_cell(x, hidden, cell, weight, recurrent):
    n, unit, i, j = kg.axes(4)
    gates = [
        kg.sum(x[n, i] * weight[g, unit, i], over=i) + kg.sum(hidden[n, j] * recurrent[g, unit, j], over=j)
        for g in range(4)
    ]
    kept = kg.sigmoid(gates[0]) * cell[n, unit] + kg.sigmoid(gates[1]) * kg.tanh(gates[2])
    return (kg.sigmoid(gates[3]) * kg.tanh(kept)).astype(kg.f16).order(n, unit)


@CASES.peer_of(
    "an LSTM's cell, f16",
    lstm_cell,
    lambda n=4096, width=1024: [f16(n, width)] * 3 + [f16(4, width, width, scale=0.01)] * 2,
    needs_matrices=True,
    small={"n": 3, "width": 5},
)
def _(x, hidden, cell, weight, recurrent):
    gates = torch.addmm(x @ weight.flatten(0, 1).T, hidden, recurrent.flatten(0, 1).T).float().chunk(4, 1)
    return (gates[3].sigmoid() * (gates[0].sigmoid() * cell + gates[1].sigmoid() * gates[2].tanh()).tanh()).half()


@kg.kernel
def gram_matrices(features):
    n, a, b, y, x = kg.axes(5)
    return kg.mean(features[n, a, y, x] * features[n, b, y, x], over=(y, x)).astype(kg.f16).order(n, a, b)


@CASES.peer_of(
    "Gram matrices for style transfer, f16",
    gram_matrices,
    lambda n=8, channels=256, side=128: [f16(n, channels, side, side)],
    needs_matrices=True,
    small={"n": 2, "channels": 3, "side": 4},
)
def _(features):
    flat = features.flatten(2)
    return flat @ flat.mT / flat.shape[2]
