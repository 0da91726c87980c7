"""The ninth round's matrices, and its products for tensor cores."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f16, f32, uniform

CASES = Table(usual_target=0.8, matrix_target=0.45)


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
def box_gaps(pairs, centres, frames, halves):
    """The widest gap between two boxes along the normal of any face. A frame's rows are its box's axes."""
    pair, i, j, d = kg.axes(4)
    a, b = pairs[pair, 0], pairs[pair, 1]
    apart = centres[b, d] - centres[a, d]
    turn = kg.abs(kg.sum(frames[a, i, d] * frames[b, j, d], over=d))
    along_a = kg.abs(kg.sum(apart * frames[a, i, d], over=d)) - halves[a, i] - kg.sum(turn * halves[b, j], over=j)
    along_b = kg.abs(kg.sum(apart * frames[b, j, d], over=d)) - halves[b, j] - kg.sum(turn * halves[a, i], over=i)
    return kg.maximum(kg.max(along_a, over=i), kg.max(along_b, over=j)).order(pair)


def boxes(n: int, contacts: int) -> list:
    """Each box is paired with some of those whose numbers follow its own."""
    rng = np.random.default_rng(0)
    first = np.arange(n).repeat(contacts)
    pairs = np.stack((first, (first + rng.integers(1, 2000, len(first))) % n), 1).astype(np.int32)
    frames = np.linalg.qr(rng.normal(size=(min(n, 10_007), 3, 3)))[0].astype(np.float32)
    return [pairs, f32(n, 3), np.resize(frames, (n, 3, 3)), uniform(0.2, 1, n, 3)]


@CASES.peer_of(
    "gaps between oriented boxes",
    box_gaps,
    lambda n=600_000, contacts=7: boxes(n, contacts),
    small={"n": 7, "contacts": 2},
)
def _(pairs, centres, frames, halves):
    a, b = pairs.unbind(1)
    apart, ours, theirs = (centres[b] - centres[a])[:, None], frames[a], frames[b]
    turn = (ours[:, :, None] * theirs[:, None]).sum(3).abs()
    along_a = (apart * ours).sum(2).abs() - halves[a] - (turn * halves[b][:, None]).sum(2)
    along_b = (apart * theirs).sum(2).abs() - halves[b] - (turn * halves[a][:, :, None]).sum(1)
    return torch.maximum(along_a.amax(1), along_b.amax(1))


@kg.kernel
def mix_modes(x_re, x_im, w_re, w_im):
    """A complex matrix mixes the channels of each Fourier mode."""
    mode, n, i, o = kg.axes(4)
    a, b, c, d = x_re[mode, n, i], x_im[mode, n, i], w_re[mode, i, o], w_im[mode, i, o]
    return tuple(kg.sum(v, over=i).astype(kg.f16).order(mode, n, o) for v in (a * c - b * d, a * d + b * c))


@CASES.peer_of(
    "a Fourier neural operator's modes, f16",
    mix_modes,
    lambda modes=544, n=256, c=256: [*[f16(modes, n, c)] * 2, *[f16(modes, c, c, scale=0.05)] * 2],
    needs_matrices=True,
    small={"modes": 2, "n": 3, "c": 5},
)
def _(x_re, x_im, w_re, w_im):
    return torch.baddbmm(x_re @ w_re, x_im, w_im, alpha=-1), torch.baddbmm(x_re @ w_im, x_im, w_re)


@kg.kernel
def monarch(x, first, second):
    """Two block-diagonal matrices, with a transposition between them."""
    n, block, i, j, o = kg.axes(5)
    middle = kg.sum(x[n, block, i] * first[block, j, i], over=i).astype(kg.f16)
    return kg.sum(middle * second[j, o, block], over=block).astype(kg.f16).order(n, o, j)


@CASES.peer_of(
    "a Monarch matrix's two factors, f16",
    monarch,
    lambda n=8192, side=64: [f16(n, side, side), *[f16(side, side, side, scale=0.12)] * 2],
    needs_matrices=True,
    small={"n": 3, "side": 5},
)
def _(x, first, second):
    return torch.einsum("nbj,job->noj", torch.einsum("nbi,bji->nbj", x, first), second).contiguous()


@kg.kernel
def grouped_convolution(images, filters, bias):
    n, c, r, s = kg.axes(4)
    groups = images.shape[1] // filters.shape[1]
    width = filters.shape[0] // groups
    group, o, y, x = kg.arange(groups), kg.arange(width), kg.arange(images.shape[2]), kg.arange(images.shape[3])
    near = images.get(n, group * filters.shape[1] + c, y + r - 1, x + s - 1, fill=0)
    total = kg.sum(near * filters[group * width + o, c, r, s], over=(c, r, s)) + bias[group * width + o]
    return kg.maximum(total, 0).astype(kg.f16).order(n, (group, o), y, x)


@CASES.peer_of(
    "a RegNet's grouped convolution, f16",
    grouped_convolution,
    lambda n=128, groups=8, width=56, side=28: [
        f16(n, groups * width, side, side),
        f16(groups * width, width, 3, 3, scale=0.05),
        f16(groups * width),
    ],
    needs_matrices=True,
    small={"n": 2, "groups": 2, "width": 3, "side": 4},
)
def _(images, filters, bias):
    return functional.conv2d(images, filters, bias, padding=1, groups=images.shape[1] // filters.shape[1]).relu()


@kg.kernel
def semantic_maps(queries, features, classes):
    """Each query predicts a mask, and gives it to the classes in its own proportions."""
    n, query, c, y, x, label = kg.axes(6)
    mask = kg.sigmoid(kg.sum(queries[n, query, c] * features[n, c, y, x], over=c)).astype(kg.f16)
    return kg.sum(classes[n, query, label] * mask, over=query).astype(kg.f16).order(n, label, y, x)


@CASES.peer_of(
    "a MaskFormer's maps of classes, f16",
    semantic_maps,
    lambda n=16, queries=100, c=256, side=160, labels=150: [
        f16(n, queries, c, scale=0.1),
        f16(n, c, side, side),
        uniform(0, 0.02, n, queries, labels).astype(np.float16),
    ],
    needs_matrices=True,
    small={"n": 2, "queries": 3, "c": 5, "side": 3, "labels": 4},
)
def _(queries, features, classes):
    return torch.einsum("nql,nqyx->nlyx", classes, torch.einsum("nqc,ncyx->nqyx", queries, features).sigmoid())


@kg.kernel
def linkage_scores(genotypes):
    """Each variant's squared correlations with those of its block, summed. The genotypes are standardised."""
    block, variant, other, person = kg.axes(4)
    r = kg.mean(genotypes[block, variant, person] * genotypes[block, other, person], over=person)
    return kg.sum(r**2 - (1 - r**2) / (genotypes.shape[2] - 2), over=other).astype(kg.f16).order(block, variant)


@CASES.peer_of(
    "scores of linkage disequilibrium, f16",
    linkage_scores,
    lambda blocks=20, variants=2000, people=2504: [f16(blocks, variants, people)],
    needs_matrices=True,
    small={"blocks": 2, "variants": 4, "people": 9},
)
def _(genotypes):
    people = genotypes.shape[2]
    squares = ((genotypes @ genotypes.mT).float() / people).square()
    return (squares - (1 - squares) / (people - 2)).sum(2).half()
