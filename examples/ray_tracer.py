"""Traces rays through a tree of bounding boxes, to spheres. `python examples/ray_tracer.py` draws ray_tracer.png."""

from typing import Any, NamedTuple

import numpy as np

import kgen as kg

DISTANCE = 3.5
"""From the eye, on the z axis, to the origin. The picture spans a unit square at one unit from the eye."""


class Vec(NamedTuple):
    """A vector of three values. `*` multiplies part by part, and `@` is the dot product."""

    x: Any
    y: Any
    z: Any

    def __sub__(self, other):
        return Vec(self.x - other.x, self.y - other.y, self.z - other.z)

    def __mul__(self, other):
        return Vec(self.x * other.x, self.y * other.y, self.z * other.z)

    def __rmul__(self, scale):
        return Vec(scale * self.x, scale * self.y, scale * self.z)

    def __matmul__(self, other):
        return sum(self * other)


def vec(table, row, first=0):
    """Loads three neighbouring columns of a table's row."""
    return Vec(*(table[row, first + n] for n in range(3)))


def entry_into_box(boxes, node, eye, inverse):
    """How far the ray goes before it is in a node's box, or infinity if it never is."""
    near, far = (vec(boxes, node) - eye) * inverse, (vec(boxes, node, 3) - eye) * inverse
    enters, leaves = max(0.0, *map(min, near, far)), min(map(max, near, far))
    return enters if enters <= leaves else kg.inf


def entry_into_sphere(spheres, number, eye, ray):
    """How far the ray goes before it meets a sphere, or infinity if it misses."""
    offset = vec(spheres, number) - eye
    along = offset @ ray
    aside = offset - along * ray
    room = spheres[number, 3] ** 2 - aside @ aside
    if room < 0:
        return kg.inf
    return along - kg.sqrt(room)


@kg.kernel(signature="f32[N, 6], f32[S, 4], i32", fast_math=True)
def trace(boxes, spheres, size):
    """The nearest sphere behind each pixel, or -1, and how squarely the ray meets it."""
    row, column = kg.arange(size), kg.arange(size)
    eye, ray = Vec(0.0, 0.0, -DISTANCE), Vec((column + 0.5) / size - 0.5, 0.5 - (row + 0.5) / size, 1.0)
    ray = kg.rsqrt(ray @ ray) * ray
    inverse, first_leaf = Vec(*(1 / part for part in ray)), spheres.shape[0] - 1
    stack = kg.empty((size, size, 32), kg.i32)  # Each pixel uses only its own part, so this is private memory.
    stack[row, column, 0], top, nearest, hit = 0, 1, kg.inf, -1
    while top > 0:
        top -= 1
        node = stack[row, column, top]
        if entry_into_box(boxes, node, eye, inverse) >= nearest:
            continue
        if node < first_leaf:
            stack[row, column, top], stack[row, column, top + 1] = 2 * node + 2, 2 * node + 1
            top += 2
        elif (distance := entry_into_sphere(spheres, node - first_leaf, eye, ray)) < nearest:
            nearest, hit = distance, node - first_leaf
    light = ((vec(spheres, hit) - eye) @ ray - nearest) / spheres[hit, 3] if hit >= 0 else 0.0
    return hit.order(row, column), light.order(row, column)


def scene(levels):
    """`2 ** levels` spheres along a knot, and the boxes of a tree in which node `n` has `2n + 1` and `2n + 2`."""
    count, random = 2**levels, np.random.default_rng(0)
    t = random.uniform(0, 2 * np.pi, count)
    knot = np.stack([np.sin(t) + 2 * np.sin(2 * t), np.cos(t) - 2 * np.cos(2 * t), -np.sin(3 * t)], 1) * 0.42
    spheres = np.c_[knot + random.normal(0, 0.07, (count, 3)), random.uniform(0.3, 1, count) / count**0.4]
    for level in range(levels):
        groups = spheres.reshape(2**level, -1, 4)
        widest = np.ptp(groups[..., :3], axis=1).argmax(1)
        order = np.take_along_axis(groups, widest[:, None, None], 2).argsort(1)
        spheres = np.take_along_axis(groups, order, 1).reshape(count, 4)
    lows, highs = spheres[:, :3] - spheres[:, 3:], spheres[:, :3] + spheres[:, 3:]
    rows = [np.c_[lows.reshape(2**n, -1, 3).min(1), highs.reshape(2**n, -1, 3).max(1)] for n in range(levels + 1)]
    return np.concatenate(rows).astype(np.float32), spheres.astype(np.float32)


def trace_in_numpy(spheres, size):
    """The nearest sphere behind each pixel, from trying every one."""
    y, x = (np.mgrid[:size, :size] + 0.5) / size
    rays = np.stack([x - 0.5, 0.5 - y, np.ones_like(x)], -1)
    offsets = spheres[:, :3] - [0, 0, -DISTANCE]
    along = rays / np.linalg.norm(rays, axis=-1, keepdims=True) @ offsets.T
    room = spheres[:, 3] ** 2 - (offsets**2).sum(1) + along**2
    distances = np.where(room >= 0, along - np.sqrt(abs(room)), np.inf)
    return np.where(np.isfinite(distances.min(-1)), distances.argmin(-1), -1)


if __name__ == "__main__":
    import matplotlib.pyplot as plt

    boxes, spheres = scene(10)
    agrees = trace(boxes, spheres, 64)[0] == trace_in_numpy(spheres, 64)
    print(f"{agrees.mean():.2%} of the pixels of a small picture agree with NumPy")
    hit, light = trace(boxes, spheres, 400)
    plt.imsave("ray_tracer.png", plt.cm.turbo(hit / len(spheres))[..., :3] * light.clip(0, 1)[..., None])
