"""Inputs and NumPy answers for the kernels of many fields.

A case gives (arguments, constants, expected). Expected lists the results, then the leading arguments as they end up.
"""

import zlib

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view as windows

from examples import images, sequences, simulation, sparse
from tests.support import field_kernels

CASES = {}
f32, i32, u32, u8 = np.float32, np.int32, np.uint32, np.uint8


def case(function):
    modules = (field_kernels, images, sequences, simulation, sparse)
    (kernel,) = [getattr(module, function.__name__) for module in modules if hasattr(module, function.__name__)]
    CASES[function.__name__] = kernel, lambda: function(Random(np.random.PCG64(1)))


class Random(np.random.Generator):
    def floats(self, *shape, dtype=f32):
        return self.standard_normal(shape).astype(dtype)

    def below(self, stop, *shape, dtype=i32):
        return self.integers(0, stop, shape).astype(dtype)

    def starts(self, rows):
        """Short rows, empty ones and a long one."""
        return np.cumsum([0, 0, *self.below(9, rows - 3), 700, 0]).astype(i32)


def wide(*arrays):
    return [array.astype(np.float64) for array in arrays]


def softmax(x):
    return np.exp(x - np.logaddexp.reduce(x, -1, keepdims=True))


@case
def equalize(rng):
    image = rng.below(90, 37, 45, dtype=u8) + u8(120)
    return (image,), {}, [(np.bincount(image.ravel(), minlength=256).cumsum() * 255 // image.size)[image]]


@case
def summed_area(rng):
    image = rng.below(256, 70, 301, dtype=u8)
    return (image,), {}, [image.cumsum(0).cumsum(1)]


@case
def resize(rng):
    image = out = rng.below(256, 13, 31, 3, dtype=u8)
    for axis, new in enumerate((29, 17)):
        at = (np.arange(new) + 0.5) * image.shape[axis] / new - 0.5
        out = np.apply_along_axis(lambda line, at=at: np.interp(at, np.arange(len(line)), line), axis, out)
    return (image,), {"height": 29, "width": 17}, [out]


@case
def disparity(rng):
    left, right = rng.below(256, 2, 11, 23, dtype=u8)
    a, b = np.pad(left.astype(int), 1), np.pad(right.astype(int), ((1, 1), (7, 1)))
    costs = [windows(abs(a - b[:, 6 - shift :][:, :25]), (3, 3)).sum((2, 3)) for shift in range(6)]
    return (left, right), {"shifts": 6, "radius": 1}, [np.argmin(costs, 0)]


@case
def sobel(rng):
    rgb = rng.below(256, 19, 27, 3, dtype=u8)
    patches = windows(np.pad(rgb @ np.array([77, 150, 29]) >> 8, 1, "edge"), (3, 3))
    across, down = (
        (patches * taps).sum((2, 3)) for taps in (np.outer([1, 2, 1], [-1, 0, 1]), np.outer([-1, 0, 1], [1, 2, 1]))
    )
    return (rgb,), {}, [across, np.minimum(abs(across) + abs(down), 255)]


@case
def median_filter(rng):
    image = rng.below(256, 15, 21, dtype=u8)
    return (image,), {}, [np.median(windows(image, (3, 3)), (2, 3)).astype(u8)]


@case
def block_dct(rng):
    image, basis = rng.below(256, 24, 43, dtype=u8), np.cos(np.outer(np.arange(8), np.arange(8) + 0.5) * np.pi / 8)
    blocks = image[:, :40].reshape(3, 8, 5, 8) - 128.0
    return (image,), {}, [np.einsum("aybx,uy,vx->aubv", blocks, basis, basis).reshape(24, 40)]


@case
def bounding_boxes(rng):
    labels = np.where(rng.random((23, 31)) < 0.05, rng.below(5, 23, 31), -1).astype(np.int8)
    places = [np.argwhere(labels == label) for label in range(5)]
    return (labels,), {"count": 5}, [[[*place.min(0), *place.max(0)] for place in places]]


@case
def diffuse(rng):
    heat = rng.floats(21, 38)
    (u,) = wide(heat)
    for _ in range(5):
        u[1:-1, 1:-1] += 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])
    return (heat, 0.2, 5), {}, [u]


@case
def gravity_step(rng):
    position, velocity, mass = rng.floats(150, 3), rng.floats(150, 3), rng.random(150, f32)
    apart = position[None].astype(float) - position[:, None]
    new = velocity + 0.1 * (apart * (mass * ((apart**2).sum(2) + 0.01) ** -1.5)[..., None]).sum(1)
    return (position, velocity, mass, 0.1), {}, [position + 0.1 * new, new]


@case
def mandelbrot(rng):
    real, imaginary = np.linspace(-1.93, 0.7, 27, dtype=f32), np.linspace(-1.1, 1.2, 19, dtype=f32)
    z, steps = np.zeros((19, 27), complex), 0
    for _ in range(12):
        steps, z = steps + (abs(z) <= 2), np.where(abs(z) <= 2, z * z + real + 1j * imaginary[:, None], z)
    return (real, imaginary, 12), {}, [steps]


@case
def life(rng):
    cells = now = rng.random((17, 23)) < 0.4
    for _ in range(3):
        around = windows(np.pad(now, 1, "wrap"), (3, 3)).sum((2, 3)) - now
        now = (around == 3) | (now & (around == 2))
    return (cells, 3), {}, [now]


@case
def deposit(rng):
    position, charge = rng.floats(300, 2) * 9, rng.floats(300)
    y, x = np.maximum(1 - abs((position.T[..., None].astype(float) - np.arange(12) + 6) % 12 - 6), 0)
    return (position, charge), {"side": 12}, [np.einsum("p,py,px->yx", charge, y, x)]


@case
def pendulums(rng):
    angle = rng.uniform(-2, 2, 77).astype(f32)
    theta, speed, track = angle.astype(float), 0, []
    for _ in range(60):
        speed = speed - 0.05 * np.sin(theta)
        track.append(theta := theta + 0.05 * speed)
    return (angle, 0.05), {"frames": 5, "every": 12}, [track[11::12], np.mean(speed**2 / 2 - np.cos(theta))]


@case
def sparse_matvec(rng):
    starts = rng.starts(70)
    columns, values, x = rng.below(50, starts[-1]), rng.floats(starts[-1]), rng.floats(50)
    return (starts, columns, values, x), {}, [[part.sum() for part in np.split(values * x[columns], starts[1:-1])]]


@case
def embedding_bag(rng):
    starts, table = rng.starts(21), rng.floats(40, 10, dtype=np.float16)
    ids = rng.below(40, starts[-1])
    bags = np.split(table[ids].astype(float), starts[1:-1])
    return (starts, ids, table), {}, [[bag.sum(0) / max(len(bag), 1) for bag in bags]]


@case
def compact(rng):
    x = rng.floats(40_001)
    kept = x[x > 0.5]
    return (x, 0.5), {}, [np.pad(kept, (0, len(x) - len(kept))), len(kept)]


@case
def page_rank(rng):
    sources, targets = rng.below(60, 2, 200)
    rank, degree = np.full(60, 1 / 60), np.bincount(sources, minlength=60)
    for _ in range(4):
        inflow = np.bincount(targets, rank[sources] / degree[sources], 60)
        rank = 0.85 * inflow + (1 - 0.85 * inflow.sum()) / 60
    return (sources, targets, 4), {"nodes": 60}, [rank]


@case
def shortest_paths(rng):
    edges, lengths, distance = rng.below(90, 400, 2), rng.random(400, f32), np.array([0] + [np.inf] * 89, f32)
    expected = distance.copy()
    for _ in range(3):
        np.minimum.at(expected, edges[:, 1], expected[edges[:, 0]] + lengths)
    return (edges, lengths, distance, 3), {}, [edges.copy(), lengths.copy(), expected]


@case
def segment_softmax(rng):
    starts = rng.starts(30)
    x = rng.floats(starts[-1])
    return (starts, x), {}, [np.concatenate([softmax(part) for part in np.split(*wide(x), starts[1:-1])])]


@case
def roots(rng):
    parent = np.maximum(np.arange(500) - rng.below(12, 500), 0).astype(i32)
    node, depth = np.arange(500), 0
    while (parent[node] != node).any():
        node, depth = parent[node], depth + 1
    return (parent,), {}, [node, depth]


@case
def run_lengths(rng):
    values, lengths = (np.arange(150) * 7 % 256).astype(u8), rng.below(6, 150) + 1
    x = values.repeat(lengths)
    return (x,), {}, [np.pad(part, (0, len(x) - 150)) for part in (values, lengths)]


@case
def crc32(rng):
    messages, lengths = rng.below(256, 45, 13, dtype=u8), rng.below(14, 45)
    return (messages, lengths), {}, [[zlib.crc32(row[:n]) for row, n in zip(messages, lengths, strict=True)]]


@case
def sketches(rng):
    def mix(h):
        h = (h ^ h >> 16) * u32(0x85EBCA6B)
        h = (h ^ h >> 13) * u32(0xC2B2AE35)
        return h ^ h >> 16

    keys, seeds = rng.below(2**32, 700, dtype=u32), rng.below(2**32, 3, dtype=u32)
    hashed, registers = mix(keys ^ seeds[:, None]), np.zeros(64, int)
    np.maximum.at(registers, mix(keys) & 63, [33 - int(h).bit_length() for h in mix(keys)])
    counts = [np.bincount(row.astype(np.int64) * 50 >> 32, minlength=50) for row in hashed]
    return (keys, seeds), {"width": 50}, [counts, registers, hashed.min(1)]


@case
def nearest_code(rng):
    queries, codes = rng.below(2**32, 35, 4, dtype=u32), rng.below(2**32, 301, 4, dtype=u32)
    distance = np.bitwise_count(queries[:, None] ^ codes).sum(2)
    return (queries, codes), {}, [distance.argmin(1), distance.min(1)]


@case
def interpolate(rng):
    x, knots, heights = rng.floats(333) * 30, (np.cumsum(rng.random(77) + 0.5) - 40).astype(f32), rng.floats(77)
    return (x, knots, heights), {}, [np.interp(x, knots, heights)]


@case
def radix_sort(rng):
    keys = rng.below(32, 1500, dtype=np.uint16)
    return (keys,), {"bits": 5}, [np.sort(keys)]


@case
def bitonic_sort(rng):
    x = rng.floats(3, 32)
    return (x,), {"levels": 5}, [np.sort(x)]


@case
def find(rng):
    text, pattern = rng.below(2, 3001, dtype=u8), rng.below(2, 7, dtype=u8)
    found = (windows(text, 7) == pattern).all(1)
    return (text, pattern), {}, [found, found.argmax(), True]


@case
def selective_scan(rng):
    x, delta, decay = rng.floats(2, 75, 5), rng.random((2, 75, 5), f32), -rng.random((5, 4), f32)
    into, out_of = rng.floats(2, 2, 75, 4)
    state, out = np.zeros((2, 5, 4)), np.zeros(x.shape)
    for t in range(75):
        state = np.exp(delta[:, t, :, None] * decay) * state + (delta * x)[:, t, :, None] * into[:, t, None]
        out[:, t] = (state * out_of[:, t, None]).sum(2)
    return (x, delta, decay, into, out_of), {}, [out]


@case
def recurrent_layer(rng):
    x, w, u = rng.floats(9, 4, 12, dtype=np.float16), rng.floats(20, 12, dtype=np.float16), rng.floats(20, 20) / 4
    states = [np.zeros((9, 20))]
    for t in range(4):
        states.append(np.tanh(x[:, t].astype(float) @ w.T + states[-1] @ u.T))
    return (x, w, u), {}, [np.stack(states[1:], 1)]


@case
def window_attention(rng):
    (q, k, v), lengths = rng.floats(3, 2, 50, 8), np.array([50, 21], i32)
    i, j = np.ogrid[:50, :50]
    weight = np.exp(5 * np.tanh(q.astype(float) @ k.mT / 5)) * ((j <= i) & (j > i - 9) & (j < lengths[:, None, None]))
    return (q, k, v, lengths), {"window": 9}, [weight @ v / np.maximum(weight.sum(2, keepdims=True), 1e-30)]


@case
def paged_decode(rng):
    q, (keys, values), lengths = rng.floats(3, 4, 8), rng.floats(2, 15, 16, 8), np.array([70, 1, 33], i32)
    pages = np.where(np.arange(5) * 16 < lengths[:, None], rng.permutation(15).reshape(3, 5), -1).astype(i32)
    caches = [[cache[pages[b]].reshape(-1, 8)[: lengths[b]] for cache in wide(keys, values)] for b in range(3)]
    return (q, keys, values, pages, lengths), {}, [[softmax(q[b] @ k.T) @ v for b, (k, v) in enumerate(caches)]]


@case
def advantages(rng):
    rewards, done, out = rng.floats(3, 700), rng.random((3, 700)) < 0.02, np.zeros((3, 701))
    for t in reversed(range(700)):
        out[:, t] = rewards[:, t] + 0.9 * ~done[:, t] * out[:, t + 1]
    return (rewards, done, 0.9), {}, [out[:, :-1]]


@case
def four_bit_linear(rng):
    x, packed = rng.floats(18, 48, dtype=ml_dtypes.bfloat16), rng.below(256, 21, 24, dtype=u8)
    scales = rng.floats(21, 3)
    weights = (np.stack([packed & 15, packed >> 4], 2).reshape(21, 48) - f32(8)) * scales.repeat(16, 1)
    return (x, packed, scales), {}, [x.astype(float) @ weights.astype(x.dtype).astype(float).T]


@case
def cholesky(rng):
    root = rng.floats(3, 9, 20)
    a = root @ root.mT
    return (a,), {}, [np.linalg.slogdet(*wide(a))[1], np.linalg.cholesky(*wide(a))]


@case
def solve(rng):
    system = rng.floats(10, 11) + 6 * rng.permutation(np.eye(10, 11, dtype=f32))
    return (system,), {}, [np.linalg.solve(*wide(system[:, :-1], system[:, -1]))]


@case
def conjugate_gradients(rng):
    noise, b = rng.floats(40, 40), rng.floats(40)
    a = noise + noise.T + 60 * np.eye(40, dtype=f32)
    return (a, b, 8), {}, [np.linalg.solve(*wide(a, b))]


@case
def tridiagonal(rng):
    below, diagonal, above, x = rng.floats(4, 12, 37) + f32([0, 9, 0, 0])[:, None, None]
    matrices = sum(band.T[..., None] * np.eye(12, k=k) for k, band in ((-1, below), (0, diagonal), (1, above)))
    solution = np.linalg.solve(matrices, x.T[..., None])[..., 0].T
    return (below, diagonal, above, x), {}, [below.copy(), diagonal.copy(), above.copy(), solution]


@case
def fourier(rng):
    x = rng.floats(3, 64, 2)
    spectrum = np.fft.fft(x @ [1, 1j])
    return (x,), {"levels": 6}, [np.stack([spectrum.real, spectrum.imag], 2)]


@case
def correlation(rng):
    x = rng.floats(300, 19) + 5
    return (x,), {}, [np.corrcoef(x.T)]


@case
def edit_distance(rng):
    def distance(a, b):
        row = list(range(len(b) + 1))
        for i, letter in enumerate(a):
            last, row = row, [i + 1]
            for j, other in enumerate(b):
                row.append(min(last[j] + (letter != other), last[j + 1] + 1, row[j] + 1))
        return row[-1]

    a, b = rng.below(4, 5, 9, dtype=u8), rng.below(4, 5, 14, dtype=u8)
    return (a, b), {}, [list(map(distance, a, b))]


@case
def viterbi(rng):
    first, transition, emission = rng.floats(5), rng.floats(5, 5), rng.floats(3, 6, 5)
    paths = np.indices((5,) * 6).reshape(6, -1).T
    scores = first[paths[:, 0]] + transition[paths[:, :-1], paths[:, 1:]].sum(1) + emission[:, range(6), paths].sum(2)
    return (first, transition, emission), {}, [paths[scores.argmax(1)]]


@case
def knapsack(rng):
    weights, values = rng.below(90, 8, dtype=u8), rng.below(1000, 8)
    subsets = np.indices((2,) * 8).reshape(8, -1).T
    return (
        (weights, values),
        {"capacity": 300},
        [[(subsets @ values)[subsets @ weights <= n].max() for n in range(301)]],
    )


@case
def all_distances(rng):
    d = np.where(rng.random((30, 30)) < 0.1, rng.random((30, 30)), np.inf).astype(f32)
    np.fill_diagonal(d, 0)
    (best,) = wide(d)
    for k in range(30):
        best = np.minimum(best, best[:, k, None] + best[k])
    return (d, 5), {}, [best]


@case
def time_warp(rng):
    a, b, table = rng.floats(9), rng.floats(6), np.full((10, 7), np.inf)
    table[0, 0] = 0
    for i, j in np.ndindex(9, 6):
        table[i + 1, j + 1] = abs(a[i] - b[j]) + min(table[i, j], table[i + 1, j], table[i, j + 1])
    return (a, b), {}, [table[-1, -1]]


@case
def best_stretch(rng):
    x = (rng.below(201, 3000) - 100).astype(np.int8)
    best, ending, wealth = -128, 0, np.cumprod(1 + x / 4096)
    for value in x.tolist():
        ending = max(ending, 0) + value
        best = max(best, ending)
    return (x,), {}, [best, (wealth / np.maximum.accumulate(wealth)).min()]


@case
def inside_polygon(rng):
    outline = rng.uniform(0.5, 2, 13) * np.exp(2j * np.pi * np.arange(13) / 13)
    points, corners = rng.floats(203, 2), np.stack([outline.real, outline.imag], 1).astype(f32)
    rays = outline - (points @ [1, 1j])[:, None]
    winding = np.angle(np.roll(rays, -1, 1) / rays).sum(1)
    return (points, corners), {}, [winding > np.pi, (outline.conj() * np.roll(outline, -1)).imag.sum() / 2]


@case
def k_means(rng):
    points, centres = rng.floats(200, 3), rng.floats(6, 3) * f32([1, 1, 1, 1, 1, 99])[:, None]
    (now,) = wide(centres)
    for _ in range(2):
        nearest = ((points[:, None] - now) ** 2).sum(2).argmin(1)
        for c in set(nearest):
            now[c] = points[nearest == c].mean(0)
    return (points, centres, 2), {}, [points.copy(), now]


@case
def farthest_points(rng):
    points, chosen = rng.floats(2, 300, 3), np.zeros((2, 6), int)
    apart = ((points[:, None] - points[:, :, None]) ** 2).sum(3)
    for b, n in np.ndindex(2, 5):
        chosen[b, n + 1] = apart[b, chosen[b, : n + 1]].min(0).argmax()
    return (points,), {"count": 6}, [chosen]


@case
def splat(rng):
    points, depth = rng.floats(400, 3) * 6 + 4, np.full((14, 14), np.inf)
    seen = points[((points[:, :2] >= 0) & (points[:, :2] < 14)).all(1)]
    np.minimum.at(depth, tuple(seen[:, :2].astype(int).T), seen[:, 2])
    y, x = np.ogrid[:14, :14]
    return (points,), {"side": 14}, [depth, np.isfinite(depth) * np.arctan2(y - 7, x - 6.5)]


@case
def suppress(rng):
    corner = rng.random((21, 2), f32) * 3
    boxes, keep = np.hstack([corner, corner + 1]), []
    for at in corner:
        keep.append(not (np.maximum(1 - abs(corner[: len(keep)][keep] - at), 0).prod(1) > 0.3).any() if keep else True)
    return (boxes, 0.3), {}, [keep]
