"""Medicine and the brain."""

import math

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import below, f16, f32, uniform
from benchmarks.fields import field_table

CASES = field_table()


@kg.kernel
def back_project(sinogram, cosines, sines):
    n, (angle,) = sinogram.shape[1], kg.axes(1)
    y, x = kg.arange(n), kg.arange(n)
    place = kg.clip((x - n / 2) * cosines[angle] + (y - n / 2) * sines[angle] + n / 2, 0, n - 2)
    left = place.astype(kg.i32)
    share = place - left
    return kg.sum(sinogram[angle, left] * (1 - share) + sinogram[angle, left + 1] * share, over=angle).order(y, x)


def _scan_of(angles: int = 360, n: int = 1024) -> list:
    turns = np.linspace(0, math.pi, angles, dtype=np.float32)
    return [f32(angles, n), np.cos(turns), np.sin(turns)]


@CASES.peer_of("a tomograph's back-projection", back_project, _scan_of, small={"angles": 5, "n": 8})
def _(sinogram, cosines, sines):
    n = sinogram.shape[1]
    line = torch.arange(n, device=sinogram.device) - n / 2
    place = (line * cosines[:, None, None] + line[:, None] * sines[:, None, None] + n / 2).clamp(0, n - 2).flatten(1)
    left = place.long()
    share = place - left
    return (sinogram.gather(1, left) * (1 - share) + sinogram.gather(1, left + 1) * share).sum(0).view(n, n)


@kg.kernel
def erode(volume):
    z, y, x = kg.axes(3)
    dz, dy, dx = kg.arange(3), kg.arange(3), kg.arange(3)
    near = volume.get(z + dz - 1, y + dy - 1, x + dx - 1, fill=kg.inf)
    return (volume[z, y, x] - kg.min(near, over=(dz, dy, dx))).order(z, y, x)


@CASES.peer_of("a volume less its erosion", erode, lambda n=320: [f32(n, n, n)], small={"n": 5})
def _(volume):
    return volume + functional.max_pool3d(-volume[None], 3, 1, 1)[0]


@kg.kernel
def survival(hazards):
    patient, day = kg.axes(2)
    alive = kg.cumprod(1 - kg.sigmoid(hazards[patient, day] - 5), over=day)
    return kg.sum(alive, over=day).order(patient)


@CASES.peer_of(
    "expected survival from daily hazards",
    survival,
    lambda n=200_000, days=365: [f32(n, days)],
    small={"n": 4, "days": 9},
)
def _(hazards):
    return (1 - (hazards - 5).sigmoid()).cumprod(1).sum(1)


@kg.kernel
def spiking_neurons(currents):
    (neuron,) = kg.axes(1)
    spikes, potential = kg.empty(currents.shape, kg.u8), 0.0
    for t in range(currents.shape[0]):
        potential = 0.5 * potential + currents[t, neuron]
        spikes[t, neuron] = potential > 1
        potential = kg.where(potential > 1, 0.0, potential)
    return spikes


@CASES.peer_of("leaky spiking neurons", spiking_neurons, lambda t=32, n=2 * 10**6: [f32(t, n)], small={"t": 12, "n": 7})
def _(currents):
    spikes, potential = [], torch.zeros_like(currents[0])
    for current in currents:
        potential = 0.5 * potential + current
        spikes.append((potential > 1).to(torch.uint8))
        potential = torch.where(potential > 1, 0, potential)
    return torch.stack(spikes)


@kg.kernel
def dice_scores(logits, labels):
    n, c, voxel = kg.axes(3)
    weight = kg.exp(logits[n, c, voxel] - kg.max(logits[n, c, voxel], over=c))
    chance, is_label = weight / kg.sum(weight, over=c), labels[n, voxel] == c
    return (2 * kg.sum(chance * is_label, over=voxel) / kg.sum(chance + is_label, over=voxel)).order(n, c)


@CASES.peer_of(
    "Dice scores of a segmentation",
    dice_scores,
    lambda n=2, classes=14, voxels=2**21: [f32(n, classes, voxels), below(classes, n, voxels, dtype=np.uint8)],
    small={"n": 2, "classes": 3, "voxels": 20},
)
def _(logits, labels):
    chance = logits.softmax(1)
    is_label = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)[:, None]
    return 2 * (chance * is_label).sum(2) / (chance + is_label).sum(2)


@kg.kernel
def phase_locking(phases):
    trial, a, b, t = kg.axes(4)
    difference = phases[trial, a, t] - phases[trial, b, t]
    return kg.hypot(kg.mean(kg.cos(difference), over=t), kg.mean(kg.sin(difference), over=t)).order(trial, a, b)


@CASES.peer_of(
    "phase locking between electrodes",
    phase_locking,
    lambda trials=100, channels=64, t=1000: [f32(trials, channels, t)],
    small={"trials": 2, "channels": 3, "t": 9},
)
def _(phases):
    difference = phases[:, :, None] - phases[:, None]
    return difference.cos().mean(3).hypot(difference.sin().mean(3))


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
def volume_convolution(scans, filters, bias):
    n, c, o, i, j, k = kg.axes(6)
    z, y, x = (kg.arange(extent) for extent in scans.shape[2:])
    near = scans.get(n, c, z + i - 1, y + j - 1, x + k - 1, fill=0)
    total = kg.sum(near * filters[o, c, i, j, k], over=(c, i, j, k)) + bias[o]
    return kg.where(total > 0, total, 0.01 * total).astype(kg.f16).order(n, o, z, y, x)


@CASES.peer_of(
    "a 3-D convolution of CT scans, f16",
    volume_convolution,
    lambda n=2, c=64, z=40, side=80: [f16(n, c, z, side, side), f16(c, c, 3, 3, 3, scale=0.025), f16(c)],
    needs_matrices=True,
    small={"n": 2, "c": 3, "z": 3, "side": 4},
)
def _(scans, filters, bias):
    return functional.leaky_relu(functional.conv3d(scans, filters, bias, padding=1))


@kg.kernel
def fractional_anisotropy(signals, unweighted, fit):
    """Fits a diffusion tensor to each voxel. Its diagonal comes first, and then the three entries above that."""
    voxel, direction, entry = kg.axes(3)
    decay = kg.log(unweighted[voxel] / kg.maximum(signals[voxel, direction], 1))
    xx, yy, zz, xy, xz, yz = kg.unstack(kg.sum(fit[entry, direction] * decay, over=direction), entry)
    mean, across = (xx + yy + zz) / 3, 2 * (xy**2 + xz**2 + yz**2)
    spread = (xx - mean) ** 2 + (yy - mean) ** 2 + (zz - mean) ** 2 + across
    return kg.sqrt(1.5 * spread / (xx**2 + yy**2 + zz**2 + across)).order(voxel), mean.order(voxel)


def tensor_fit(directions: int) -> np.ndarray:
    """The least-squares solution for gradients along random directions."""
    ways = np.random.default_rng(0).normal(size=(3, directions))
    x, y, z = ways / np.linalg.norm(ways, axis=0)
    return np.linalg.pinv(np.stack((x * x, y * y, z * z, 2 * x * y, 2 * x * z, 2 * y * z), 1)).astype(np.float32, "C")


@CASES.peer_of(
    "anisotropy of diffusion in a brain",
    fractional_anisotropy,
    lambda voxels=145 * 174 * 145, directions=30: [
        below(1000, voxels, directions, dtype=np.int16),
        uniform(1200, 2000, voxels),
        tensor_fit(directions),
    ],
    small={"voxels": 5, "directions": 9},
)
def _(signals, unweighted, fit):
    tensor = (unweighted[:, None] / signals.clamp(min=1)).log() @ fit.T
    diagonal, across = tensor[:, :3], 2 * tensor[:, 3:].square().sum(1)
    mean = diagonal.mean(1)
    spread = (diagonal - mean[:, None]).square().sum(1) + across
    return (1.5 * spread / (diagonal.square().sum(1) + across)).sqrt(), mean


@kg.kernel
def cox_likelihoods(risks, died):
    """Patients are sorted by their time, so each one's risk set is those from it on."""
    model, patient = kg.axes(2)
    at_risk = kg.cumsum(kg.exp(risks[model, patient]), over=patient, reverse=True)
    return kg.sum(died[patient] * (risks[model, patient] - kg.log(at_risk)), over=patient).order(model)


@CASES.peer_of(
    "Cox's partial likelihoods",
    cox_likelihoods,
    lambda models=2000, patients=20_011: [f32(models, patients), below(2, patients, dtype=np.uint8)],
    small={"models": 3, "patients": 19},
)
def _(risks, died):
    return (died * (risks - risks.exp().flip(1).cumsum(1).flip(1).log())).sum(1)


@kg.kernel
def epidemics(seeds, contagion, contacts):
    """Twelve steps of a model of susceptible and infected shares, in age groups that mix."""
    run, age, other = kg.axes(3)
    infected = seeds[run, age]
    susceptible = 1 - infected
    for _ in range(12):
        force = contagion[run] * kg.sum(contacts[age, other] * infected.at(age, other), over=other)
        caught = susceptible * (1 - kg.exp(-force))
        susceptible, infected = susceptible - caught, 0.7 * infected + caught
    return infected.order(run, age)


@CASES.peer_of(
    "epidemics among age groups",
    epidemics,
    lambda runs=400_000, ages=16: [uniform(0, 0.05, runs, ages), uniform(0.02, 0.1, runs), uniform(0, 2, ages, ages)],
    small={"runs": 5, "ages": 4},
)
def _(infected, contagion, contacts):
    susceptible = 1 - infected
    for _ in range(12):
        caught = susceptible * (1 - (-contagion[:, None] * (infected @ contacts.T)).exp())
        susceptible, infected = susceptible - caught, 0.7 * infected + caught
    return infected


@kg.kernel
def gamma_index(planned, measured):
    """How near a measured dose comes to the plan, in both place and amount."""
    z, y, x = kg.axes(3)
    i, j, k = kg.arange(3), kg.arange(5), kg.arange(5)
    gap = measured.get(z + i - 1, y + j - 2, x + k - 2, mode="clamp") - planned[z, y, x]
    distance = (4 * (i - 1) ** 2 + (j - 2) ** 2 + (k - 2) ** 2) / 9
    return kg.sqrt(kg.min((gap / 0.03) ** 2 + distance, over=(i, j, k))).order(z, y, x)


@CASES.peer_of(
    "the gamma index of a radiotherapy plan",
    gamma_index,
    lambda d=80, side=160: [uniform(0, 1, d, side, side), uniform(0, 1.01, d, side, side)],
    small={"d": 3, "side": 5},
)
def _(planned, measured):
    near = functional.pad(measured[None], (2, 2, 2, 2, 1, 1), "replicate")[0].unfold(0, 3, 1).unfold(1, 5, 1)
    squares = torch.arange(-2, 3, device=planned.device) ** 2
    distance = (4 * squares[1:4, None, None] + squares[:, None] + squares) / 9
    gap = near.unfold(2, 5, 1) - planned[..., None, None, None]
    return ((gap / 0.03) ** 2 + distance).amin((3, 4, 5)).sqrt()
