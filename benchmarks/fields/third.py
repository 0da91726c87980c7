"""A third round of kernels from other fields, each as it was first written, with the same targets."""

import math

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f16, f32

CASES = Table(usual_target=0.8, matrix_target=0.45)


@kg.kernel
def haversine(cities, depots):
    i, j = kg.axes(2)
    north, east = (kg.sin((cities[i, c] - depots[j, c]) / 2) for c in range(2))
    a = north**2 + kg.cos(cities[i, 0]) * kg.cos(depots[j, 0]) * east**2
    return (12742 * kg.asin(kg.sqrt(a))).order(i, j)


@CASES.peer_of(
    "great-circle distances",
    haversine,
    lambda n=8000, m=6000: [f32(n, 2, scale=0.2), f32(m, 2, scale=0.2)],
    small={"n": 9, "m": 7},
)
def _(cities, depots):
    north, east = ((cities[:, None] - depots) / 2).sin().unbind(-1)
    return 12742 * (north**2 + cities[:, :1].cos() * depots[:, 0].cos() * east**2).sqrt().asin()


@kg.kernel
def kmer_counts(bases, *, k=8):
    i, t = kg.arange(bases.shape[0] - k + 1), kg.arange(k)
    counts = kg.zeros(4**k, kg.i32)
    counts[kg.sum(bases[i + t].astype(kg.i32) << 2 * t, over=t)] += 1
    return counts


@CASES.peer_of(
    "counts of a genome's 8-mers", kmer_counts, lambda n=2**25: [below(4, n, dtype=np.uint8)], small={"n": 40}
)
def _(bases):
    codes = (bases.unfold(0, 8, 1).int() << 2 * torch.arange(8, device=bases.device)).sum(1)
    counts = torch.zeros(4**8, dtype=torch.int32, device=bases.device)
    return counts.index_add_(0, codes, torch.ones_like(codes, dtype=torch.int32))


@kg.kernel
def best_motif_score(bases, weights):
    read, motif, t = kg.axes(3)
    start = kg.arange(bases.shape[1] - weights.shape[1] + 1)
    return kg.max(kg.sum(weights[motif, t, bases[read, start + t]], over=t), over=start).order(read, motif)


@CASES.peer_of(
    "scanning reads for motifs",
    best_motif_score,
    lambda reads=8192, length=150, motifs=64: [below(4, reads, length, dtype=np.uint8), f32(motifs, 12, 4)],
    small={"reads": 3, "length": 20, "motifs": 5},
)
def _(bases, weights):
    return functional.conv1d(functional.one_hot(bases.long(), 4).float().mT, weights.mT).amax(2)


@kg.kernel
def mixture_responsibilities(x, means, precisions, priors):
    n, k, d = kg.axes(3)
    score = priors[k] - 0.5 * kg.sum((x[n, d] - means[k, d]) ** 2 * kg.abs(precisions[k, d]), over=d)
    weight = kg.exp(score - kg.max(score, over=k))
    return (weight / kg.sum(weight, over=k)).order(n, k)


@CASES.peer_of(
    "a Gaussian mixture's E step",
    mixture_responsibilities,
    lambda n=500_000, k=48, d=20: [f32(n, d), f32(k, d), f32(k, d), f32(k)],
    small={"n": 9, "k": 5, "d": 3},
)
def _(x, means, precisions, priors):
    return (priors - 0.5 * ((x[:, None] - means) ** 2 * precisions.abs()).sum(2)).softmax(1)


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
def demosaic(raw):
    y, x, c = kg.arange(raw.shape[0] // 2), kg.arange(raw.shape[1] // 2), kg.arange(3)
    green = (raw[2 * y, 2 * x + 1] + raw[2 * y + 1, 2 * x]) / 2
    colour = kg.stack((raw[2 * y, 2 * x] * 1.9, green, raw[2 * y + 1, 2 * x + 1] * 1.6), c)
    return ((colour / 8192) ** (1 / 2.2)).astype(kg.f16).order(y, x, c)


@CASES.peer_of(
    "a Bayer mosaic to RGB",
    demosaic,
    lambda h=8000, w=12000: [below(4096, h, w, dtype=np.int16)],
    small={"h": 6, "w": 8},
)
def _(raw):
    green = (raw[::2, 1::2] + raw[1::2, ::2]) / 2
    return ((torch.stack([raw[::2, ::2] * 1.9, green, raw[1::2, 1::2] * 1.6], -1) / 8192) ** (1 / 2.2)).half()


@kg.kernel
def decode_video(luma, chroma):
    frame, y, x = kg.axes(3)
    c = kg.arange(3)
    light, u, v = luma[frame, y, x], chroma[frame, y // 2, x // 2, 0] - 128, chroma[frame, y // 2, x // 2, 1] - 128
    colour = kg.stack((light + 1.5 * v, light - 0.25 * u - 0.75 * v, light + 1.75 * u), c)
    return kg.clip(colour, 0, 255).astype(kg.u8).order(frame, y, x, c)


@CASES.peer_of(
    "NV12 video to RGB",
    decode_video,
    lambda n=32, h=540, w=960: [below(256, n, 2 * h, 2 * w, dtype=np.uint8), below(256, n, h, w, 2, dtype=np.uint8)],
    small={"n": 2, "h": 3, "w": 5},
)
def _(luma, chroma):
    u, v = (chroma.repeat_interleave(2, 1).repeat_interleave(2, 2).float() - 128).unbind(-1)
    return torch.stack([luma + 1.5 * v, luma - 0.25 * u - 0.75 * v, luma + 1.75 * u], -1).clamp(0, 255).to(torch.uint8)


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
def hillshade(height):
    y, x = kg.axes(2)
    east = height.get(y, x + 1, mode="clamp") - height.get(y, x - 1, mode="clamp")
    south = height.get(y + 1, x, mode="clamp") - height.get(y - 1, x, mode="clamp")
    slope, aspect = kg.atan(kg.hypot(east, south) / 2), kg.atan2(south, -east)
    return (0.7 * kg.cos(slope) + 0.7 * kg.sin(slope) * kg.cos(2.4 - aspect)).order(y, x)


@CASES.peer_of("hill shading of a terrain", hillshade, lambda n=7200: [f32(n, n)], small={"n": 7})
def _(height):
    p = functional.pad(height[None], (1, 1, 1, 1), "replicate")[0]
    east, south = p[1:-1, 2:] - p[1:-1, :-2], p[2:, 1:-1] - p[:-2, 1:-1]
    slope, aspect = (east.hypot(south) / 2).atan(), south.atan2(-east)
    return 0.7 * slope.cos() + 0.7 * slope.sin() * (2.4 - aspect).cos()


@kg.kernel
def climate_anomalies(field):
    years, month = kg.arange(field.shape[0] // 12), kg.arange(12)
    y, x = kg.axes(2)
    value = field[12 * years + month, y, x]
    return (value - kg.mean(value, over=years)).order((years, month), y, x)


@CASES.peer_of(
    "monthly anomalies of a climate field",
    climate_anomalies,
    lambda years=40, h=241, w=480: [f32(12 * years, h, w)],
    small={"years": 3, "h": 3, "w": 5},
)
def _(field):
    by_month = field.view(-1, 12, *field.shape[1:])
    return (by_month - by_month.mean(0)).view(field.shape)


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
def trace_of_chain(a, b):
    site, i, j, k = kg.axes(4)
    return kg.sum(a[site, i, j] * b[site, j, k] * a[site, k, i], over=(i, j, k)).order(site)


@CASES.peer_of("traces of 3x3 links on a lattice", trace_of_chain, lambda n=2**22: [f32(n, 3, 3)] * 2, small={"n": 9})
def _(a, b):
    return (a[..., None] * b[:, None] * a.mT[:, :, None]).sum((1, 2, 3))


@kg.kernel
def factorisation_machine(ids, factors, weights):
    n, field, d = kg.axes(3)
    v = factors[ids[n, field], d]
    pairs = kg.sum(kg.sum(v, over=field) ** 2 - kg.sum(v * v, over=field), over=d) / 2
    return kg.sigmoid(pairs + kg.sum(weights[ids[n, field]], over=field)).order(n)


@CASES.peer_of(
    "a factorisation machine's scores",
    factorisation_machine,
    lambda n=200_000, rows=10**6: [below(rows, n, 39), f32(rows, 16, scale=0.1), f32(rows, scale=0.1)],
    small={"n": 5, "rows": 20},
)
def _(ids, factors, weights):
    v = factors[ids]
    return ((v.sum(1) ** 2 - (v * v).sum(1)).sum(1) / 2 + weights[ids].sum(1)).sigmoid()


@kg.kernel
def forest(x, features, thresholds, leaves, *, depth=6):
    n, tree = kg.arange(x.shape[0]), kg.arange(features.shape[0])
    node = 0
    for _ in range(depth):
        node = 2 * node + 1 + (x[n, features[tree, node]] > thresholds[tree, node])
    return kg.sum(leaves[tree, node - (2**depth - 1)], over=tree).order(n)


@CASES.peer_of(
    "a forest of decision trees",
    forest,
    lambda n=100_000, trees=200: [f32(n, 50), below(50, trees, 63), f32(trees, 63), f32(trees, 64)],
    small={"n": 5, "trees": 3},
)
def _(x, features, thresholds, leaves):
    tree = torch.arange(len(features), device=x.device)
    node = torch.zeros(len(x), len(features), dtype=torch.long, device=x.device)
    for _ in range(6):
        node = 2 * node + 1 + (x.gather(1, features[tree, node].long()) > thresholds[tree, node])
    return leaves[tree, node - 63].sum(1)


@kg.kernel
def revenue_by_group(price, discount, shipped, group):
    (i,) = kg.axes(1)
    revenue = kg.zeros(25, kg.f32)
    if 365 <= shipped[i] < 1500 and discount[i] > 0:
        revenue[group[i]] += kg.abs(price[i]) * (1 - discount[i])
    return revenue


@CASES.peer_of(
    "a filtered sum by groups, as in SQL",
    revenue_by_group,
    lambda n=2 * 10**7: [f32(n), f32(n, scale=0.1), below(2500, n, dtype=np.int16), below(25, n, dtype=np.uint8)],
    small={"n": 50},
)
def _(price, discount, shipped, group):
    is_wanted = (shipped >= 365) & (shipped < 1500) & (discount > 0)
    value = torch.where(is_wanted, price.abs() * (1 - discount), 0)
    return (value[:, None] * (group[:, None] == torch.arange(25, device=group.device))).sum(0)


@kg.kernel
def min_hash(tokens, multipliers, increments):
    document, t, h = kg.axes(3)
    return kg.min((tokens[document, t] * multipliers[h] + increments[h]) % 1_000_003, over=t).order(document, h)


@CASES.peer_of(
    "MinHash signatures",
    min_hash,
    lambda n=20_000, length=300, hashes=128: [below(50_000, n, length), below(40_000, hashes), below(10**6, hashes)],
    small={"n": 3, "length": 9, "hashes": 5},
)
def _(tokens, multipliers, increments):
    return ((tokens[..., None] * multipliers + increments) % 1_000_003).amin(1)


@kg.kernel
def binomial_tree(spot, strike, *, steps=64):
    option, node = kg.arange(spot.shape[0]), kg.arange(steps + 1)
    value = kg.maximum(kg.exp(spot[option] + 0.03 * (2 * node - steps)) - kg.exp(strike[option]), 0).order(option, node)
    for _ in range(steps):
        value[option, node] = 0.499 * (value[option, node] + value.get(option, node + 1, fill=0))
    return value[option, 0].order(option)


@CASES.peer_of("options on a binomial tree", binomial_tree, lambda n=100_000: [f32(n, scale=0.2)] * 2, small={"n": 3})
def _(spot, strike):
    value = (
        (spot[:, None] + 0.03 * (2 * torch.arange(65, device=spot.device) - 64)).exp() - strike[:, None].exp()
    ).relu()
    for _ in range(64):
        value = 0.499 * (value[:, :-1] + value[:, 1:])
    return value[:, 0]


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
def log_mel(spectrum, filters):
    clip, frame, frequency, band = kg.axes(4)
    power = spectrum[clip, frame, frequency, 0] ** 2 + spectrum[clip, frame, frequency, 1] ** 2
    return kg.log(kg.sum(power * kg.abs(filters[band, frequency]), over=frequency) + 1e-6).order(clip, band, frame)


@CASES.peer_of(
    "log-mel spectrograms",
    log_mel,
    lambda clips=32, frames=3000, bins=201: [f32(clips, frames, bins, 2), f32(80, bins)],
    small={"clips": 2, "frames": 5, "bins": 9},
)
def _(spectrum, filters):
    return (filters.abs() @ (spectrum**2).sum(3).mT + 1e-6).log()


@kg.kernel
def periodogram(times, brightness, frequencies):
    star, t, f = kg.axes(3)
    phase = frequencies[f] * times[star, t]
    re, im = (kg.sum(brightness[star, t] * wave(phase), over=t) for wave in (kg.cos, kg.sin))
    return (re * re + im * im).order(star, f)


@CASES.peer_of(
    "periodograms of stars",
    periodogram,
    lambda stars=512, times=300, n=2000: [f32(stars, times, scale=5), f32(stars, times), f32(n, scale=2)],
    small={"stars": 2, "times": 9, "n": 5},
)
def _(times, brightness, frequencies):
    phase = frequencies[:, None] * times[:, None]
    return (brightness[:, None] * phase.cos()).sum(2) ** 2 + (brightness[:, None] * phase.sin()).sum(2) ** 2


@kg.kernel
def bellman_backup(values, successors, chances, rewards):
    state, action, outcome = kg.axes(3)
    expected = kg.sum(chances[state, action, outcome] * values[successors[state, action, outcome]], over=outcome)
    worth = rewards[state, action] + 0.95 * expected
    return kg.max(worth, over=action).order(state)


@CASES.peer_of(
    "a Bellman backup",
    bellman_backup,
    lambda n=500_000, actions=6: [f32(n), below(n, n, actions, 5), f32(n, actions, 5), f32(n, actions)],
    small={"n": 9, "actions": 3},
)
def _(values, successors, chances, rewards):
    return (rewards + 0.95 * (chances * values[successors]).sum(2)).amax(1)


@kg.kernel
def shade_splats(harmonics, directions):
    (i, c), k = kg.axes(2), kg.arange(9)
    x, y, z = (directions[i, n] for n in range(3))
    basis = kg.stack((0.28, y, z, x, x * y, y * z, 3 * z * z - 1, x * z, x * x - y * y), k)
    return kg.maximum(kg.sum(harmonics[i, k, c] * basis, over=k) + 0.5, 0).order(i, c)


@CASES.peer_of(
    "colours from spherical harmonics", shade_splats, lambda n=3 * 10**6: [f32(n, 9, 3), f32(n, 3)], small={"n": 7}
)
def _(harmonics, directions):
    x, y, z = directions.unbind(1)
    basis = torch.stack([torch.full_like(x, 0.28), y, z, x, x * y, y * z, 3 * z * z - 1, x * z, x * x - y * y], 1)
    return ((harmonics * basis[..., None]).sum(1) + 0.5).relu()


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
def contrastive_loss(images, texts):
    i, j, d = kg.axes(3)
    logits = 10 * kg.sum(images[i, d] * texts[j, d], over=d)
    peak = kg.max(logits, over=j)
    matched = 10 * kg.sum(images[i, d] * texts[i, d], over=d)
    return (peak + kg.log(kg.sum(kg.exp(logits - peak), over=j)) - matched).order(i)


@CASES.peer_of(
    "a contrastive loss, f16",
    contrastive_loss,
    lambda n=8192, d=512: [f16(n, d, scale=0.05)] * 2,
    needs_matrices=True,
    small={"n": 9, "d": 8},
)
def _(images, texts):
    logits = 10 * (images @ texts.T).float()
    return logits.logsumexp(1) - logits.diagonal()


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
def embed_patches(video, weight, bias):
    n, c, f, dt, dy, dx = kg.axes(6)
    t, y, x = (kg.arange(video.shape[d] // weight.shape[d]) for d in (2, 3, 4))
    pixels = video[n, c, 2 * t + dt, 16 * y + dy, 16 * x + dx]
    return (
        (kg.sum(pixels * weight[f, c, dt, dy, dx], over=(c, dt, dy, dx)) + bias[f])
        .astype(kg.f16)
        .order(n, (t, y, x), f)
    )


@CASES.peer_of(
    "embedding the patches of videos, f16",
    embed_patches,
    lambda n=8, side=14, f=768: [f16(n, 3, 16, 16 * side, 16 * side), f16(f, 3, 2, 16, 16, scale=0.03), f16(f)],
    needs_matrices=True,
    small={"n": 1, "side": 1, "f": 3},
)
def _(video, weight, bias):
    n, c, t, h, w = video.shape
    patches = video.view(n, c, t // 2, 2, h // 16, 16, w // 16, 16).permute(0, 2, 4, 6, 1, 3, 5, 7)
    return functional.linear(patches.flatten(4).flatten(1, 3), weight.flatten(1), bias)
