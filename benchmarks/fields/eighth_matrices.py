"""The eighth round's matrices, and its products for tensor cores."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, f16, f32, uniform

CASES = Table(usual_target=0.8, matrix_target=0.45)


@kg.kernel
def match_features(ours, theirs):
    """The nearest descriptor, or -1 unless the second nearest is a quarter farther."""
    i, j, k = kg.axes(3)
    distance = kg.sum((ours[i, k] - theirs[j, k]) ** 2, over=k)
    nearest = kg.argmin(distance, over=j)
    second = kg.min(kg.where(j == nearest, 2**24, distance), over=j)
    return kg.where(25 * kg.min(distance, over=j) < 16 * second, nearest, -1).order(i)


def descriptors(n: int) -> list[np.ndarray]:
    """Two sets, of which the first holds more or less noisy copies from the second."""
    rng = np.random.default_rng(0)
    theirs = rng.integers(0, 256, (n, 128), np.uint8)
    ours = rng.permutation(theirs) + rng.normal(0, rng.uniform(0, 200, (n, 1)), (n, 128))
    return [ours.clip(0, 255).astype(np.uint8), theirs]


@CASES.peer_of("matching features by Lowe's ratio", match_features, lambda n=8000: descriptors(n), small={"n": 9})
def _(ours, theirs):
    ours, theirs = ours.float(), theirs.float()
    least, nearest = torch.addmm(theirs.square().sum(1), ours, theirs.T, alpha=-2).topk(2, largest=False)
    first, second = (least + ours.square().sum(1, keepdim=True)).int().unbind(1)
    return torch.where(25 * first < 16 * second, nearest[:, 0], -1).int()


@kg.kernel
def best_tags(emissions, transitions):
    n, tag, before = kg.axes(3)
    count, words, _ = emissions.shape
    came_from, tags = kg.zeros(emissions.shape, kg.i32), kg.empty((count, words), kg.i32)
    score = emissions[n, 0, tag]
    for word in range(1, words):
        through = score.at(tag, before) + transitions[before, tag]
        came_from[n, word, tag] = kg.argmax(through, over=before)
        score = kg.max(through, over=before) + emissions[n, word, tag]
    best = kg.argmax(score, over=tag)
    for word in reversed(range(words)):
        tags[n, word] = best
        best = came_from[n, word, best]
    return tags


@CASES.peer_of(
    "tagging queries by Viterbi's algorithm",
    best_tags,
    lambda n=300_000, words=12, tags=9: [f32(n, words, tags), f32(tags, tags)],
    small={"n": 4, "words": 10, "tags": 3},
)
def _(emissions, transitions):
    score, came_from = emissions[:, 0], []
    for emission in emissions.unbind(1)[1:]:
        most, before = (score[:, :, None] + transitions).max(1)
        score = most + emission
        came_from.append(before)
    tags = [score.argmax(1, keepdim=True)]
    for before in reversed(came_from):
        tags.append(before.gather(1, tags[-1]))
    return torch.cat(tags[::-1], 1).int()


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
def prune_branches(left, right, changes):
    """Felsenstein's likelihoods at a node from those at its children, and the logarithm of each site's scale."""
    site, rate, parent, child = kg.axes(4)
    a, b = (
        kg.sum(changes[side, rate, parent, child] * below[site, rate, child], over=child)
        for side, below in enumerate((left, right))
    )
    scale = kg.max(a * b, over=(rate, parent))
    return (a * b / scale).order(site, rate, parent), kg.log(scale).order(site)


@CASES.peer_of(
    "likelihoods at a node of a phylogeny",
    prune_branches,
    lambda sites=2_500_000: [uniform(0, 1, sites, 4, 4), uniform(0.01, 1, sites, 4, 4), uniform(0, 0.5, 2, 4, 4, 4)],
    small={"sites": 5},
)
def _(left, right, changes):
    both = (changes[0] * left[:, :, None]).sum(3) * (changes[1] * right[:, :, None]).sum(3)
    scale = both.amax((1, 2))
    return both / scale[:, None, None], scale.log()


@kg.kernel
def transposed_convolution(images, filters):
    """With 4 by 4 filters and a stride of 2, each pixel gets two taps along each side."""
    n, c, o = kg.axes(3)
    y, x, r, s = kg.arange(2 * images.shape[2]), kg.arange(2 * images.shape[3]), kg.arange(2), kg.arange(2)
    near = images.get(n, c, (y + 1) // 2 - r, (x + 1) // 2 - s, fill=0)
    total = kg.sum(near * filters[c, o, (y + 1) % 2 + 2 * r, (x + 1) % 2 + 2 * s], over=(c, r, s))
    return kg.maximum(total, 0).astype(kg.f16).order(n, o, y, x)


@CASES.peer_of(
    "a generator's transposed convolution, f16",
    transposed_convolution,
    lambda n=64, c=256, o=128, side=32: [f16(n, c, side, side), f16(c, o, 4, 4, scale=0.03)],
    needs_matrices=True,
    small={"n": 2, "c": 3, "o": 2, "side": 3},
)
def _(images, filters):
    return functional.conv_transpose2d(images, filters, stride=2, padding=1).relu()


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
def retention(queries, keys, values, rates):
    chunk, head, i, j, d, e = kg.axes(6)
    score = kg.sum(queries[chunk, head, i, d] * keys[chunk, head, j, d], over=d)
    weight = kg.where(i >= j, score * kg.exp(-rates[head] * (i - j)), 0).astype(kg.f16)
    return kg.sum(weight * values[chunk, head, j, e], over=j).astype(kg.f16).order(chunk, head, i, e)


@CASES.peer_of(
    "retention within chunks, f16",
    retention,
    lambda chunks=128, heads=12, length=256, d=64: [
        *[f16(chunks, heads, length, d, scale=0.35)] * 2,
        f16(chunks, heads, length, 2 * d),
        np.geomspace(1 / 32, 1 / 512, heads, dtype=np.float32),
    ],
    needs_matrices=True,
    small={"chunks": 2, "heads": 2, "length": 5, "d": 3},
)
def _(queries, keys, values, rates):
    i = torch.arange(queries.shape[2], device=queries.device)
    decay = (-rates[:, None, None] * (i[:, None] - i)).exp().tril().half()
    return (queries @ keys.mT * decay) @ values


@kg.kernel
def neural_texture(features, first, second, last):
    pixel, f, i, j, c = kg.axes(5)
    hidden = kg.maximum(kg.sum(features[pixel, f] * first[i, f], over=f), 0).astype(kg.f16)
    hidden = kg.maximum(kg.sum(hidden * second[j, i], over=i), 0).astype(kg.f16)
    return kg.sigmoid(kg.sum(hidden * last[c, j], over=j)).astype(kg.f16).order(pixel, c)


@CASES.peer_of(
    "a neural texture's three small layers, f16",
    neural_texture,
    lambda n=1920 * 1080, features=32, width=64: [
        f16(n, features),
        f16(width, features, scale=0.2),
        f16(width, width, scale=0.15),
        f16(9, width, scale=0.15),
    ],
    needs_matrices=True,
    small={"n": 5, "features": 3, "width": 6},
)
def _(features, first, second, last):
    return (((features @ first.T).relu() @ second.T).relu() @ last.T).sigmoid()


@kg.kernel
def newton_schulz(x):
    layer, i, j, m, k = kg.axes(5)
    gram = kg.sum(x[layer, i, k] * x[layer, j, k], over=k).astype(kg.f16).order(layer, i, j)
    mixer = -4.775 * gram[layer, i, j] + 2.0315 * kg.sum(gram[layer, i, m] * gram[layer, m, j], over=m)
    new = 3.4445 * x[layer, i, k] + kg.sum(mixer.astype(kg.f16) * x[layer, j, k], over=j)
    return new.astype(kg.f16).order(layer, i, k)


@CASES.peer_of(
    "a step of Muon's orthogonalisation, f16",
    newton_schulz,
    lambda layers=24, h=768, w=3072: [f16(layers, h, w, scale=0.01)],
    needs_matrices=True,
    small={"layers": 2, "h": 5, "w": 300},
)
def _(x):
    gram = x @ x.mT
    return torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
