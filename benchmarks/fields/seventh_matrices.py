"""The seventh round's small matrices, and its products for tensor cores."""

import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f16, f32

CASES = Table(usual_target=0.8, matrix_target=0.45)


@kg.kernel
def sinkhorn(costs):
    n, i, j = kg.axes(3)
    plan = kg.exp(-costs[n, i, j])
    for _ in range(6):
        plan /= kg.sum(plan, over=j)
        plan /= kg.sum(plan, over=i)
    return plan.order(n, i, j)


@CASES.peer_of(
    "Sinkhorn's scaling of 10x10 matrices",
    sinkhorn,
    lambda n=100_000, size=10: [f32(n, size, size)],
    small={"n": 3, "size": 4},
)
def _(costs):
    plan = (-costs).exp()
    for _ in range(6):
        plan = plan / plan.sum(2, keepdim=True)
        plan = plan / plan.sum(1, keepdim=True)
    return plan


@kg.kernel
def camera_hessians(jacobians, residuals, cameras):
    sighting, row, i, j = kg.axes(4)
    weight = 1 / (1 + kg.sum(residuals[sighting, row] ** 2, over=row))
    block = kg.sum(jacobians[sighting, row, i] * jacobians[sighting, row, j], over=row)
    hessians = kg.zeros((1778, 9, 9), kg.f32)
    hessians[cameras[sighting], i, j] += weight * block
    return hessians


@CASES.peer_of(
    "cameras' blocks in a bundle adjustment",
    camera_hessians,
    lambda n=678_718: [f32(n, 2, 9), f32(n, 2), below(1778, n)],
    small={"n": 60},
)
def _(jacobians, residuals, cameras):
    weight = 1 / (1 + residuals.square().sum(1))
    blocks = (jacobians[..., None] * jacobians[:, :, None]).sum(1)
    return jacobians.new_zeros(1778, 9, 9).index_add(0, cameras, weight[:, None, None] * blocks)


@kg.kernel
def dilated_gate(sound, filters, gates):
    n, c, o, tap = kg.axes(4)
    t = kg.arange(sound.shape[2])
    past = sound.get(n, c, t - 4 * (2 - tap), fill=0)
    value, gate = (kg.sum(past * weight[o, c, tap], over=(c, tap)) for weight in (filters, gates))
    return (kg.tanh(value) * kg.sigmoid(gate)).astype(kg.f16).order(n, o, t)


@CASES.peer_of(
    "a vocoder's gated, dilated convolution, f16",
    dilated_gate,
    lambda n=8, c=256, t=22_050: [f16(n, c, t), f16(c, c, 3, scale=0.03), f16(c, c, 3, scale=0.03)],
    needs_matrices=True,
    small={"n": 2, "c": 3, "t": 11},
)
def _(sound, filters, gates):
    past = functional.pad(sound, (8, 0))
    return functional.conv1d(past, filters, dilation=4).tanh() * functional.conv1d(past, gates, dilation=4).sigmoid()


@kg.kernel
def filter_gradient(images, errors):
    n, c, o, y, x = kg.axes(5)
    r, s = kg.arange(3), kg.arange(3)
    near = images.get(n, c, y + r - 1, x + s - 1, fill=0)
    return kg.sum(errors[n, o, y, x] * near, over=(n, y, x)).astype(kg.f16).order(o, c, r, s)


@CASES.peer_of(
    "the gradient of a convolution's filters, f16",
    filter_gradient,
    lambda n=128, c=192, side=35: [f16(n, c, side, side), f16(n, c, side, side, scale=0.01)],
    needs_matrices=True,
    small={"n": 2, "c": 3, "side": 4},
)
def _(images, errors):
    return torch.nn.grad.conv2d_weight(images, (errors.shape[1], images.shape[1], 3, 3), errors, padding=1)


@kg.kernel
def block_sparse_linear(x, blocks, columns):
    token, row, kept, i, j = kg.axes(5)
    terms = x[token, columns[row, kept] * blocks.shape[3] + j] * blocks[row, kept, i, j]
    return kg.sum(terms, over=(kept, j)).astype(kg.f16).order(token, (row, i))


@CASES.peer_of(
    "a linear layer pruned by blocks, f16",
    block_sparse_linear,
    lambda tokens=3000, rows=64, kept=12, size=64: [
        f16(tokens, rows * size),
        f16(rows, kept, size, size, scale=0.04),
        below(rows, rows, kept),
    ],
    needs_matrices=True,
    small={"tokens": 3, "rows": 3, "kept": 2, "size": 4},
)
def _(x, blocks, columns):
    picked = x.view(len(x), -1, blocks.shape[3])[:, columns]
    return torch.einsum("trkj,rkij->tri", picked, blocks).flatten(1)


@kg.kernel
def biaffine_scores(dependents, heads, weight):
    n, i, j, label, d, e = kg.axes(6)
    left = kg.sum(dependents[n, i, d] * weight[label, d, e], over=d).astype(kg.f16)
    return kg.sum(left * heads[n, j, e], over=e).astype(kg.f16).order(n, i, j, label)


@CASES.peer_of(
    "a parser's biaffine scores, f16",
    biaffine_scores,
    lambda n=128, words=75, labels=47, d=257: [f16(n, words, d), f16(n, words, d), f16(labels, d, d, scale=0.004)],
    needs_matrices=True,
    small={"n": 2, "words": 3, "labels": 2, "d": 5},
)
def _(dependents, heads, weight):
    left = torch.einsum("nid,lde->nile", dependents, weight)
    return torch.einsum("nile,nje->nijl", left, heads).contiguous()
