"""The tenth round's matrices, and its products for tensor cores."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f16, f32, uniform

CASES = Table(usual_target=0.8, matrix_target=0.45)


@kg.kernel
def local_covariances(points, neighbours):
    point, k, i = kg.axes(3)
    j = kg.arange(points.shape[1])
    place = points[neighbours[point, k], i]
    centred = place - kg.mean(place, over=k)
    return kg.mean(centred * centred.at(i, j), over=k).order(point, i, j)


def neighbourhoods(n: int, k: int) -> list:
    """A point's neighbours are among the next thousand."""
    return [f32(n, 3), (np.arange(n, dtype=np.int32)[:, None] + uniform(0, 1000, n, k).astype(np.int32)) % n]


@CASES.peer_of(
    "covariances of a scan's neighbourhoods",
    local_covariances,
    lambda n=1_500_000, k=20: neighbourhoods(n, k),
    small={"n": 7, "k": 5},
)
def _(points, neighbours):
    near = points[neighbours]
    centred = near - near.mean(1, keepdim=True)
    return (centred[..., None] * centred[:, :, None]).mean(1)


@kg.kernel
def homography_scores(homographies, sources, targets):
    """The squared error of each guess over all matches, where an outlier costs a fixed amount."""
    guess, match = kg.axes(2)
    x, y = sources[match, 0], sources[match, 1]
    u, v, w = (
        homographies[guess, r, 0] * x + homographies[guess, r, 1] * y + homographies[guess, r, 2] for r in range(3)
    )
    error = (u / w - targets[match, 0]) ** 2 + (v / w - targets[match, 1]) ** 2
    return kg.sum(kg.minimum(error, 0.25), over=match).order(guess)


@CASES.peer_of(
    "scoring a panorama's homographies",
    homography_scores,
    lambda guesses=16_000, matches=5000: [
        np.eye(3, dtype=np.float32) + uniform(-0.2, 0.2, guesses, 3, 3),
        uniform(-1, 1, matches, 2),
        uniform(-1, 1, matches, 2) + uniform(-0.3, 0.3, matches, 2),
    ],
    small={"guesses": 4, "matches": 9},
)
def _(homographies, sources, targets):
    x, y = sources.unbind(1)
    u, v, w = (row[:, :1] * x + row[:, 1:2] * y + row[:, 2:] for row in homographies.unbind(1))
    return ((u / w - targets[:, 0]) ** 2 + (v / w - targets[:, 1]) ** 2).clamp(max=0.25).sum(1)


@kg.kernel
def migrated_exposures(migrations, exposures):
    """Each scenario has a matrix of moves between ratings for each quarter. The last rating is default."""
    scenario, rating, before = kg.axes(3)
    held = exposures[scenario, rating]
    for quarter in range(migrations.shape[1]):
        held = kg.sum(held.at(rating, before) * migrations[scenario, quarter, before, rating], over=before)
    return held.order(scenario, rating)


def rating_moves(n: int, quarters: int, ratings: int) -> list[np.ndarray]:
    moves = np.eye(ratings, dtype=np.float32) + uniform(0, 0.03, n, quarters, ratings, ratings)
    moves[:, :, -1, :-1] = 0
    return [moves / moves.sum(3, keepdims=True), uniform(0, 1, n, ratings)]


@CASES.peer_of(
    "migrations of credit ratings",
    migrated_exposures,
    lambda n=120_000, quarters=12, ratings=8: rating_moves(n, quarters, ratings),
    small={"n": 3, "quarters": 5, "ratings": 4},
)
def _(migrations, held):
    for moves in migrations.unbind(1):
        held = (held[:, :, None] * moves).sum(1)
    return held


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
def cross_layer(first, x, down, up, bias):
    """A recommender's features are crossed with a low-rank map of the layer before."""
    n, i, rank, o = kg.axes(4)
    low = kg.sum(x[n, i] * down[rank, i], over=i).astype(kg.f16)
    return (first[n, o] * (kg.sum(low * up[o, rank], over=rank) + bias[o]) + x[n, o]).astype(kg.f16).order(n, o)


@CASES.peer_of(
    "a recommender's cross layer, f16",
    cross_layer,
    lambda n=16_384, c=3456, rank=512: [*[f16(n, c)] * 2, f16(rank, c, scale=0.02), f16(c, rank, scale=0.04), f16(c)],
    needs_matrices=True,
    small={"n": 3, "c": 7, "rank": 4},
)
def _(first, x, down, up, bias):
    return first * functional.linear(functional.linear(x, down), up, bias) + x


@kg.kernel
def vlad(features, weights, centres):
    """Each feature is shared among the clusters, and each cluster sums its residuals."""
    n, place, c, cluster = kg.axes(4)
    score = kg.sum(features[n, place, c] * weights[cluster, c], over=c)
    e = kg.exp(score - kg.max(score, over=cluster))
    share = (e / kg.sum(e, over=cluster)).astype(kg.f16)
    total = kg.sum(share * features[n, place, c], over=place) - kg.sum(share, over=place) * centres[cluster, c]
    return total.astype(kg.f16).order(n, cluster, c)


@CASES.peer_of(
    "NetVLAD's descriptors of places, f16",
    vlad,
    lambda n=256, places=1200, c=512, clusters=64: [
        f16(n, places, c),
        f16(clusters, c, scale=0.03),
        f16(clusters, c, scale=0.3),
    ],
    needs_matrices=True,
    small={"n": 2, "places": 5, "c": 6, "clusters": 3},
)
def _(features, weights, centres):
    share = (features @ weights.T).softmax(2)
    return share.mT @ features - share.sum(1)[..., None] * centres


@kg.kernel
def skeleton_convolution(x, weights, adjacency):
    """Each of a few graphs over the joints carries its own map of the channels."""
    n, t, joint, other, graph, c, o = kg.axes(7)
    mapped = kg.sum(x[n, t, other, c] * weights[graph, o, c], over=c).astype(kg.f16)
    total = kg.sum(adjacency[graph, joint, other] * mapped, over=(graph, other))
    return kg.maximum(total, 0).astype(kg.f16).order(n, t, joint, o)


@CASES.peer_of(
    "a graph convolution over skeletons, f16",
    skeleton_convolution,
    lambda n=128, t=75, joints=25, c=256: [
        f16(n, t, joints, c),
        f16(3, c, c, scale=0.06),
        f16(3, joints, joints, scale=0.1),
    ],
    needs_matrices=True,
    small={"n": 2, "t": 2, "joints": 3, "c": 5},
)
def _(x, weights, adjacency):
    return torch.einsum("gjk,ntkgo->ntjo", adjacency, torch.einsum("ntkc,goc->ntkgo", x, weights)).relu().contiguous()


@kg.kernel
def relation_scores(entities, relations, heads, kinds):
    """Scores every entity as the tail of each query to a knowledge graph, as DistMult does."""
    query, entity, c = kg.axes(3)
    asked = (entities[heads[query], c] * relations[kinds[query], c]).astype(kg.f16)
    return kg.sigmoid(kg.sum(asked * entities[entity, c], over=c)).astype(kg.f16).order(query, entity)


@CASES.peer_of(
    "links in a knowledge graph, f16",
    relation_scores,
    lambda queries=1024, entities=123_182, c=400: [
        f16(entities, c, scale=0.2),
        f16(37, c),
        below(entities, queries),
        below(37, queries),
    ],
    needs_matrices=True,
    small={"queries": 3, "entities": 7, "c": 5},
)
def _(entities, relations, heads, kinds):
    return (entities[heads] * relations[kinds] @ entities.T).sigmoid()
