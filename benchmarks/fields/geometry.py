"""Meshes, point clouds and robots."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import below, f16, f32, uniform
from benchmarks.fields import field_table

CASES = field_table()


@kg.kernel
def chamfer(a, b):
    n, i, j, c = kg.axes(4)
    squared = kg.sum((a[n, i, c] - b[n, j, c]) ** 2, over=c)
    return (kg.mean(kg.min(squared, over=j), over=i) + kg.mean(kg.min(squared, over=i), over=j)).order(n)


@CASES.peer_of("Chamfer distance", chamfer, lambda n=4096: [f32(32, n, 3), f32(32, n + 1, 3)], small={"n": 20})
def _(a, b):
    squared = ((a[:, :, None] - b[:, None]) ** 2).sum(-1)
    return squared.amin(2).mean(1) + squared.amin(1).mean(1)


@kg.kernel
def skin(points, bones, joints, weights):
    v, b, r, c = kg.axes(4)
    return kg.sum(weights[v, b] * bones[joints[v, b], r, c] * points[v, c], over=(b, c)).order(v, r)


@CASES.peer_of(
    "skinning a mesh", skin, lambda n=2**22: [f32(n, 4), f32(64, 3, 4), below(64, n, 4), f32(n, 4)], small={"n": 20}
)
def _(points, bones, joints, weights):
    return (weights[..., None, None] * bones[joints] * points[:, None, None]).sum((1, 3))


@kg.kernel
def rotate(q, v):
    i, out = kg.arange(v.shape[0]), kg.empty(v.shape, v.dtype)
    (w, *u), p = (q[i, c] for c in range(4)), [v[i, c] for c in range(3)]
    t = [2 * (u[c - 2] * p[c - 1] - u[c - 1] * p[c - 2]) for c in range(3)]
    for c in range(3):
        out[i, c] = p[c] + w * t[c] + u[c - 2] * t[c - 1] - u[c - 1] * t[c - 2]
    return out


@CASES.peer_of("vectors turned by quaternions", rotate, lambda n=2**23: [f32(n, 4), f32(n, 3)], small={"n": 9})
def _(q, v):
    t = 2 * torch.linalg.cross(q[:, 1:], v)
    return v + q[:, :1] * t + torch.linalg.cross(q[:, 1:], t)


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
def height_map(cloud):
    (point,) = kg.axes(1)
    row, column = (kg.floor(cloud[point, d] * 8).astype(kg.i32) + 400 for d in range(2))
    heights = kg.zeros((800, 800), kg.f32)
    inside = (row >= 0) & (row < 800) & (column >= 0) & (column < 800)
    kg.scatter(heights, (row, column), cloud[point, 2], op="max", where=inside)
    return heights


@CASES.peer_of("a lidar's points seen from above", height_map, lambda n=10**7: [f32(n, 4, scale=20)], small={"n": 50})
def _(cloud):
    row, column = ((cloud[:, :2] * 8).floor().long() + 400).unbind(1)
    inside = (row >= 0) & (row < 800) & (column >= 0) & (column < 800)
    cell, height = row % 800 * 800 + column % 800, torch.where(inside, cloud[:, 2], 0)
    return cloud.new_zeros(800 * 800).scatter_reduce(0, cell, height, "amax").view(800, 800)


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
def triangle_counts(density, triangles):
    z, y, x = (kg.arange(extent - 1) for extent in density.shape)
    corner = kg.arange(8)
    inside = density[z + (corner >> 2), y + (corner >> 1 & 1), x + (corner & 1)] > 0
    return triangles[kg.sum(kg.where(inside, 1 << corner, 0), over=corner)].order(z, y, x)


@CASES.peer_of(
    "triangles in each of the marching cubes",
    triangle_counts,
    lambda z=245, n=512: [f32(z, n, n), below(6, 256)],
    small={"z": 3, "n": 4},
)
def _(density, triangles):
    inside, (d, h, w) = (density > 0).int(), (extent - 1 for extent in density.shape)
    return triangles[sum(inside[c >> 2 :, c >> 1 & 1 :, c & 1 :][:d, :h, :w] << c for c in range(8))]


@kg.kernel
def inside_polygon(points, outline):
    point, edge = kg.axes(2)
    ax, ay = (outline[edge, d] - points[point, d] for d in range(2))
    bx, by = (outline.get(edge + 1, d, mode="wrap") - points[point, d] for d in range(2))
    crosses = ((ay > 0) != (by > 0)) & ((ax * by > bx * ay) == (by > ay))
    return (kg.sum(crosses, over=edge) % 2).order(point)


@CASES.peer_of(
    "points inside a polygon",
    inside_polygon,
    lambda n=160_000, edges=613: [below(30_000, n, 2), below(30_000, edges, 2)],
    small={"n": 20, "edges": 7},
)
def _(points, outline):
    ax, ay = (outline[:, d] - points[:, d, None] for d in range(2))
    bx, by = (outline[:, d].roll(-1) - points[:, d, None] for d in range(2))
    return (((ay > 0) != (by > 0)) & ((ax * by > bx * ay) == (by > ay))).sum(1, dtype=torch.int32) % 2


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
def depth_buffers(pixels, depths, *, h=1080, w=1920):
    """The nearest of the points that fall on each pixel. Those off the screen are dropped."""
    (point,) = kg.axes(1)
    nearest = kg.empty((h, w))
    nearest[kg.arange(h), kg.arange(w)] = 100.0
    x, y = pixels[point, 0].astype(kg.i32), pixels[point, 1].astype(kg.i32)
    if 0 <= x < w and 0 <= y < h:
        kg.scatter(nearest, (y, x), depths[point], op="min")
    return nearest


def scanned_points(n: int) -> list[np.ndarray]:
    return [np.random.default_rng(0).integers(-100, (2020, 1180), (n, 2), np.int16), uniform(1, 90, n)]


@CASES.peer_of("a depth buffer of a point cloud", depth_buffers, lambda n=2 * 10**7: scanned_points(n), small={"n": 30})
def _(pixels, depths):
    x, y = pixels.long().unbind(1)
    seen = (x >= 0) & (x < 1920) & (y >= 0) & (y < 1080)
    places, depths = (y * 1920 + x) % (1080 * 1920), torch.where(seen, depths, 100)
    return depths.new_full((1080 * 1920,), 100).scatter_reduce_(0, places, depths, "amin").view(1080, 1920)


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


BIT_SPREADS = (16, 0x030000FF), (8, 0x0300F00F), (4, 0x030C30C3), (2, 0x09249249)


@kg.kernel
def morton_codes(points):
    """Interleaves ten bits of each coordinate of the points in a unit cube."""
    p, d = kg.axes(2)
    bits = kg.clip(points[p, d] * 1024, 0, 1023).astype(kg.i32)
    for shift, mask in BIT_SPREADS:
        bits = (bits | bits << shift) & mask
    return kg.sum(bits << d, over=d).order(p)


@CASES.peer_of("Morton codes of points", morton_codes, lambda n=3 * 10**7: [uniform(0, 1, n, 3)], small={"n": 19})
def _(points):
    bits = (points * 1024).clamp(0, 1023).int()
    for shift, mask in BIT_SPREADS:
        bits = (bits | bits << shift) & mask
    return bits[:, 0] | bits[:, 1] << 1 | bits[:, 2] << 2


@kg.kernel
def transport_step(a, b, mass):
    i, j, c = kg.axes(3)
    score = mass[j] - kg.sum((a[i, c] - b[j, c]) ** 2, over=c)
    top = kg.max(score, over=j)
    return (top + kg.log(kg.sum(kg.exp(score - top), over=j))).order(i)


@CASES.peer_of(
    "a step of optimal transport between clouds",
    transport_step,
    lambda n=12001, m=9000: [f32(n, 3), f32(m, 3), f32(m)],
    small={"n": 5, "m": 9},
)
def _(a, b, mass):
    return (mass - ((a[:, None] - b) ** 2).sum(2)).logsumexp(1)
