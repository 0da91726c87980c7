"""Computer vision."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import below, f16, f32, uniform
from benchmarks.fields import field_table

CASES = field_table()


@kg.kernel
def cost_volume(a, b):
    n, c = kg.axes(2)
    y, x, r, s = kg.arange(a.shape[2]), kg.arange(a.shape[3]), kg.arange(5), kg.arange(5)
    return kg.mean(a[n, c, y, x] * b.get(n, c, y + r - 2, x + s - 2, fill=0), over=c).order(n, (r, s), y, x)


@CASES.peer_of(
    "optical flow's cost volume", cost_volume, lambda c=64, n=160: [f32(16, c, n, n)] * 2, small={"c": 3, "n": 6}
)
def _(a, b):
    padded, (h, w) = functional.pad(b, (2, 2, 2, 2)), a.shape[2:]
    return torch.stack([(a * padded[..., r : r + h, s : s + w]).mean(1) for r in range(5) for s in range(5)], 1)


@kg.kernel
def overlaps(a, b):
    i, j = kg.arange(a.shape[0]), kg.arange(b.shape[0])
    wide, high = (
        kg.maximum(kg.minimum(a[i, c] + abs(a[i, c + 2]), b[j, c] + abs(b[j, c + 2])) - kg.maximum(a[i, c], b[j, c]), 0)
        for c in (0, 1)
    )
    return (wide * high / (abs(a[i, 2] * a[i, 3]) + abs(b[j, 2] * b[j, 3]) - wide * high + 0.1)).order(i, j)


@CASES.peer_of("IoU of all pairs of boxes", overlaps, lambda n=10000: [f32(n, 4)] * 2, small={"n": 20})
def _(a, b):
    a, b = a[:, None], b[None]
    ends = torch.minimum(a[..., :2] + a[..., 2:].abs(), b[..., :2] + b[..., 2:].abs())
    shared = (ends - torch.maximum(a[..., :2], b[..., :2])).clamp(min=0).prod(-1)
    return shared / (a[..., 2:].prod(-1).abs() + b[..., 2:].prod(-1).abs() - shared + 0.1)


@kg.kernel
def joint_histogram(a, b):
    (i,) = kg.axes(1)
    counts = kg.zeros((256, 256), kg.i32)
    counts[a[i], b[i]] += 1
    return counts


@CASES.peer_of(
    "joint histogram of two images",
    joint_histogram,
    lambda n=2**25: [below(256, n, dtype=np.uint8), below(255, n, dtype=np.uint8)],
    small={"n": 50},
)
def _(a, b):
    ones = torch.ones(len(a), dtype=torch.int32, device=a.device)
    return ones.new_zeros(65536).index_add_(0, a.int() * 256 + b, ones).view(256, 256)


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
def hough_votes(edges, normals):
    edge, angle = kg.axes(2)
    distance = (edges[edge, 0] * normals[angle, 0] + edges[edge, 1] * normals[angle, 1]) >> 10
    votes = kg.zeros((normals.shape[0], 2 * 1449), kg.i32)
    votes[angle, distance + 1449] += 1
    return votes


def normals_in_fixed_point(angles: int) -> np.ndarray:
    angle = np.linspace(0, np.pi, angles, endpoint=False)
    return np.round(1024 * np.stack([np.cos(angle), np.sin(angle)], 1)).astype(np.int32)


@CASES.peer_of(
    "Hough votes for lines",
    hough_votes,
    lambda n=200_000, angles=180: [below(1024, n, 2), normals_in_fixed_point(angles)],
    small={"n": 30, "angles": 5},
)
def _(edges, normals):
    distance = (normals[:, :1] * edges[:, 0] + normals[:, 1:] * edges[:, 1]) >> 10
    return edges.new_zeros(len(normals), 2 * 1449).scatter_add(1, distance.long() + 1449, torch.ones_like(distance))


@kg.kernel
def deformable_attention(values, places, weights):
    n, query, head, point, c = kg.axes(5)
    y = (places[n, query, head, point, 1] + 1) / 2 * (values.shape[1] - 1)
    x = (places[n, query, head, point, 0] + 1) / 2 * (values.shape[2] - 1)
    sample = 0.0
    for row in (kg.floor(y), kg.floor(y) + 1):
        for column in (kg.floor(x), kg.floor(x) + 1):
            near = values.get(n, row.astype(kg.i32), column.astype(kg.i32), head, c, fill=0)
            sample += (1 - kg.abs(y - row)) * (1 - kg.abs(x - column)) * near
    return kg.sum(weights[n, query, head, point] * sample, over=point).order(n, query, (head, c))


@CASES.peer_of(
    "a detector's deformable attention",
    deformable_attention,
    lambda h=100, w=167, queries=22_223, c=32: [
        f32(2, h, w, 8, c),
        f32(2, queries, 8, 4, 2, scale=0.5),
        f32(2, queries, 8, 4),
    ],
    small={"h": 3, "w": 4, "queries": 3, "c": 2},
)
def _(values, places, weights):
    planes, grid = values.permute(0, 3, 4, 1, 2).flatten(0, 1), places.transpose(1, 2).flatten(0, 1)
    samples = functional.grid_sample(planes, grid, align_corners=True)
    out = (samples * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(3)
    return out.view(len(values), -1, places.shape[1]).mT.contiguous()


@kg.kernel
def joint_positions(heat):
    n, y, x, joint = kg.axes(4)
    weight = kg.exp(heat[n, y, x, joint] - kg.max(heat[n, y, x, joint], over=(y, x)))
    total = kg.sum(weight, over=(y, x))
    return tuple((kg.sum(weight * place, over=(y, x)) / total).order(n, joint) for place in (y, x))


@CASES.peer_of(
    "joints' positions from heat maps, channels last",
    joint_positions,
    lambda n=384, h=96, w=72, joints=17: [f32(n, h, w, joints, scale=3)],
    small={"n": 2, "h": 4, "w": 3, "joints": 3},
)
def _(heat):
    weight = heat.flatten(1, 2).softmax(1).view_as(heat)
    y, x = (torch.arange(extent, device=heat.device)[:, None] for extent in heat.shape[1:3])
    return (weight.sum(2) * y).sum(1), (weight.sum(1) * x).sum(1)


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


CENSUS_WINDOW = tuple((dy, dx) for dy in range(-2, 3) for dx in range(-2, 3) if dy or dx)


@kg.kernel
def census(frames):
    """A bit for each neighbour that is darker than the pixel."""
    n, y, x = kg.axes(3)
    bits = 0
    for dy, dx in CENSUS_WINDOW:
        bits = bits << 1 | (frames.get(n, y + dy, x + dx, fill=0) < frames[n, y, x]).astype(kg.i32)
    return bits.order(n, y, x)


@CASES.peer_of(
    "the census transform of stereo frames",
    census,
    lambda n=64, h=375, w=1242: [below(256, n, h, w, dtype=np.uint8)],
    small={"n": 2, "h": 5, "w": 7},
)
def _(frames):
    (_, h, w), padded, bits = frames.shape, functional.pad(frames, (2,) * 4), 0
    for dy, dx in CENSUS_WINDOW:
        bits = 2 * bits + (padded[:, 2 + dy : 2 + dy + h, 2 + dx : 2 + dx + w] < frames).int()
    return bits


EVENT_GRID = (5, 480, 640)


@kg.kernel
def event_voxels(rows, columns, times, signs):
    """Shares each event between the two slices of time around it. A time is in [0, 1)."""
    clip, event = kg.axes(2)
    voxels = kg.zeros((times.shape[0], *EVENT_GRID), kg.f32)
    time = times[clip, event] * (EVENT_GRID[0] - 1)
    before, y, x = time.astype(kg.i32), rows[clip, event], columns[clip, event]
    voxels[clip, before, y, x] += signs[clip, event] * (before + 1 - time)
    voxels[clip, before + 1, y, x] += signs[clip, event] * (time - before)
    return voxels


@CASES.peer_of(
    "an event camera's voxel grids",
    event_voxels,
    lambda clips=16, events=700_000: [
        below(EVENT_GRID[1], clips, events, dtype=np.int16),
        below(EVENT_GRID[2], clips, events, dtype=np.int16),
        np.sort(uniform(0, 0.999, clips, events)),
        np.sign(uniform(-1, 1, clips, events)).astype(np.int8),
    ],
    small={"clips": 1, "events": 30},
)
def _(rows, columns, times, signs):
    slices, h, w = EVENT_GRID
    time = times * (slices - 1)
    before = time.long()
    voxel, voxels = (before * h + rows) * w + columns, times.new_zeros(len(times), slices * h * w)
    voxels.scatter_add_(1, voxel, signs * (before + 1 - time)).scatter_add_(1, voxel + h * w, signs * (time - before))
    return voxels.view(-1, *EVENT_GRID)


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
def harris(frames):
    n, y, x = kg.axes(3)
    dy, dx = kg.arange(5), kg.arange(5)
    across = (frames.get(n, y, x + 1, fill=0) - frames.get(n, y, x - 1, fill=0)).order(n, y, x)
    down = (frames.get(n, y + 1, x, fill=0) - frames.get(n, y - 1, x, fill=0)).order(n, y, x)
    a, b = (each.get(n, y + dy - 2, x + dx - 2, fill=0) for each in (across, down))
    aa, ab, bb = (kg.mean(v, over=(dy, dx)) for v in (a * a, a * b, b * b))
    return (aa * bb - ab**2 - 0.04 * (aa + bb) ** 2).order(n, y, x)


@CASES.peer_of(
    "Harris's corners", harris, lambda n=8, h=1080, w=1920: [uniform(0, 1, n, h, w)], small={"n": 2, "h": 6, "w": 7}
)
def _(frames):
    padded = functional.pad(frames, (1, 1, 1, 1))
    a, b = padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2], padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]
    aa, ab, bb = (functional.avg_pool2d(v, 5, 1, 2) for v in (a * a, a * b, b * b))
    return aa * bb - ab**2 - 0.04 * (aa + bb) ** 2


@kg.kernel
def oriented_gradients(images):
    """Nine orientations in each cell of 8x8 pixels. A pixel votes for the two nearest."""
    (n,) = kg.axes(1)
    row, column = kg.arange(images.shape[1] // 8), kg.arange(images.shape[2] // 8)
    i, j, way = kg.arange(8), kg.arange(8), kg.arange(9)
    y, x = 8 * row + i, 8 * column + j
    across = images.get(n, y, x + 1, mode="clamp").astype(kg.f32) - images.get(n, y, x - 1, mode="clamp")
    down = images.get(n, y + 1, x, mode="clamp").astype(kg.f32) - images.get(n, y - 1, x, mode="clamp")
    off = kg.abs((kg.atan2(down, across) * (9 / kg.pi) - way + 4.5) % 9 - 4.5)
    return kg.sum(kg.hypot(across, down) * kg.maximum(1 - off, 0), over=(i, j)).order(n, row, column, way)


@CASES.peer_of(
    "histograms of oriented gradients",
    oriented_gradients,
    lambda n=48, rows=60, columns=80: [below(256, n, 8 * rows, 8 * columns, dtype=np.uint8)],
    small={"n": 1, "rows": 2, "columns": 2},
)
def _(images):
    padded, (n, h, w) = functional.pad(images.float(), (1, 1, 1, 1), "replicate"), images.shape
    across, down = padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2], padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]
    turn = torch.atan2(down, across)[..., None] * (9 / torch.pi)
    off = ((turn - torch.arange(9, device=images.device) + 4.5) % 9 - 4.5).abs()
    return (torch.hypot(across, down)[..., None] * (1 - off).relu()).view(n, h // 8, 8, w // 8, 8, 9).sum((2, 4))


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
def roi_align(features, boxes):
    """Pools each box into 7 x 7 bins, each the mean of four bilinear samples. A box is a corner and a size."""
    box, c = kg.axes(2)
    row, column, sy, sx = kg.arange(7), kg.arange(7), kg.arange(2), kg.arange(2)
    x = boxes[box, 0] + boxes[box, 2] * (column + (sx + 0.5) / 2) / 7 - 0.5
    y = boxes[box, 1] + boxes[box, 3] * (row + (sy + 0.5) / 2) / 7 - 0.5
    left, top = kg.floor(x).astype(kg.i32), kg.floor(y).astype(kg.i32)
    sample = 0.0
    for dy, tall in enumerate((1 - (y - top), y - top)):
        for dx, wide in enumerate((1 - (x - left), x - left)):
            sample += tall * wide * features.get(c, top + dy, left + dx, fill=0)
    return kg.mean(sample, over=(sy, sx)).astype(kg.f16).order(box, c, row, column)


@CASES.peer_of(
    "aligning a detector's regions, f16",
    roi_align,
    lambda boxes=1000, c=256, h=200, w=304: [
        f16(c, h, w),
        uniform(0.02, 1, boxes, 4) * np.float32([0.85 * w, 0.85 * h, 0.15 * w, 0.2 * h]),
    ],
    small={"boxes": 2, "c": 2, "h": 9, "w": 11},
)
def _(features, boxes):
    c, h, w = features.shape
    steps = (torch.arange(14, device=boxes.device) + 0.5) / 14
    x, y = (boxes[:, :1] + boxes[:, 2:3] * steps) / w, (boxes[:, 1:2] + boxes[:, 3:] * steps) / h
    grid = 2 * torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), 3) - 1
    samples = functional.grid_sample(features[None].float(), grid.view(1, -1, 14, 2), align_corners=False)
    return functional.avg_pool2d(samples, 2).view(c, -1, 7, 7).transpose(0, 1).half().contiguous()
