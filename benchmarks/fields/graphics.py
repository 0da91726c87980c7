"""Rendering."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import below, f16, f32, uniform
from benchmarks.fields import field_table

CASES = field_table()


@kg.kernel
def composite_rays(density, colour):
    r, s, c = kg.axes(3)
    thick = abs(density[r, s]) * 0.05
    weight = kg.exp(thick - kg.cumsum(thick, over=s)) * (1 - kg.exp(-thick))
    return kg.sum(weight * colour[r, s, c], over=s).order(r, c)


@CASES.peer_of(
    "volume rendering along rays",
    composite_rays,
    lambda n=2**17, s=192: [f32(n, s), f32(n, s, 3)],
    small={"n": 5, "s": 9},
)
def _(density, colour):
    thick = density.abs() * 0.05
    return ((torch.exp(thick - thick.cumsum(1)) * (1 - torch.exp(-thick)))[..., None] * colour).sum(1)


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
def hash_encoding(points, tables):
    point, level, feature = kg.axes(3)
    corner = kg.arange(8)
    slot, weight = 0, 1.0
    for d, prime in enumerate((1, 19349663, 83492791)):
        place, side = points[point, d] * (16 << level), (corner >> d) & 1
        slot ^= (kg.floor(place).astype(kg.i32) + side) * prime
        weight *= kg.where(side == 1, place - kg.floor(place), 1 - (place - kg.floor(place)))
    return kg.sum(weight * tables[level, slot % tables.shape[1], feature], over=corner).order(point, (level, feature))


@CASES.peer_of(
    "a radiance field's hash grids",
    hash_encoding,
    lambda n=2**18, levels=12, slots=2**19: [f32(n, 3, scale=0.3), f32(levels, slots, 2)],
    small={"n": 5, "levels": 3, "slots": 16},
)
def _(points, tables):
    level = torch.arange(len(tables), device=points.device)[:, None]
    corner = torch.arange(8, device=points.device)
    slot, weight = 0, 1.0
    for d, prime in enumerate((1, 19349663, 83492791)):
        place, side = points[:, d, None, None] * (16 << level), (corner >> d) & 1
        slot = slot ^ (place.floor().int() + side).int() * prime
        weight = weight * torch.where(side == 1, place - place.floor(), 1 - (place - place.floor()))
    return (weight[..., None] * tables[level, slot % tables.shape[1]]).sum(2).flatten(1)


@kg.kernel
def deferred_shading(places, normals, materials, lights, colours):
    """A GGX highlight over a matt surface. The eye is at the origin, and a material is a colour and a roughness."""
    y, x, light, d = kg.axes(4)
    c = kg.arange(3)

    def dot(a, b):
        return kg.sum(a * b, over=d)

    def unit(a):
        return a * kg.rsqrt(dot(a, a))

    way = lights[light, d] - places[y, x, d]
    normal, view = unit(normals[y, x, d]), unit(-places[y, x, d])
    half, facing = unit(unit(way) + view), kg.maximum(dot(normal, unit(way)), 0)
    rough = (0.3 + 0.7 * materials[y, x, 3] / 255) ** 4
    spread = rough / (kg.pi * (dot(normal, half) ** 2 * (rough - 1) + 1) ** 2)
    fresnel = 0.04 + 0.96 * (1 - dot(view, half)) ** 5
    surface = (1 - fresnel) * materials[y, x, c] / (255 * kg.pi) + fresnel * spread / (4 * dot(view, half) ** 2)
    return kg.sum(surface * colours[light, c] * facing / dot(way, way), over=light).astype(kg.f16).order(y, x, c)


@CASES.peer_of(
    "deferred shading under many lights",
    deferred_shading,
    lambda h=1080, w=1920, lights=14: [
        uniform(4, 9, h, w, 3),
        f32(h, w, 3),
        below(256, h, w, 4, dtype=np.uint8),
        uniform(-3, 3, lights, 3),
        uniform(10, 50, lights, 3),
    ],
    small={"h": 3, "w": 4, "lights": 2},
)
def _(places, normals, materials, lights, colours):
    def dot(a, b):
        return (a * b).sum(3, keepdim=True)

    def unit(a):
        return a * dot(a, a).rsqrt()

    way, material = lights - places[:, :, None], materials[:, :, None] / 255
    normal, view = unit(normals[:, :, None]), unit(-places[:, :, None])
    half, facing = unit(unit(way) + view), dot(normal, unit(way)).clamp(min=0)
    rough = (0.3 + 0.7 * material[..., 3:]) ** 4
    spread = rough / (torch.pi * (dot(normal, half) ** 2 * (rough - 1) + 1) ** 2)
    fresnel = 0.04 + 0.96 * (1 - dot(view, half)) ** 5
    surface = (1 - fresnel) * material[..., :3] / torch.pi + fresnel * spread / (4 * dot(view, half) ** 2)
    return (surface * colours * (facing / dot(way, way))).sum(2).half()


def fade(t):
    return t * t * t * (t * (6 * t - 15) + 10)


@kg.kernel
def fractal_noise(points, shuffle, slopes):
    (p,) = kg.axes(1)
    height = 0.0
    for octave in range(5):
        x, y = points[p, 0] * 2**octave, points[p, 1] * 2**octave
        column, row = kg.floor(x).astype(kg.i32), kg.floor(y).astype(kg.i32)
        for i, j in ((0, 0), (0, 1), (1, 0), (1, 1)):
            pick = shuffle[shuffle[column + i & 255] + row + j & 255]
            dx, dy = x - (column + i), y - (row + j)
            share = fade(1 - kg.abs(dx)) * fade(1 - kg.abs(dy))
            height += share * (slopes[pick, 0] * dx + slopes[pick, 1] * dy) / 2**octave
    return height.order(p)


@CASES.peer_of(
    "five octaves of Perlin's noise",
    fractal_noise,
    lambda n=4 * 10**6: [f32(n, 2, scale=30), np.random.default_rng(0).permutation(256).astype(np.int32), f32(256, 2)],
    small={"n": 9},
)
def _(points, shuffle, slopes):
    corner, height = torch.arange(4, device=points.device, dtype=torch.int32)[:, None], 0.0
    for octave in range(5):
        x, y = (points * 2**octave).unbind(1)
        column, row = x.floor().int() + corner // 2, y.floor().int() + corner % 2
        pick, dx, dy = shuffle[shuffle[column & 255] + row & 255], x - column, y - row
        share = fade(1 - dx.abs()) * fade(1 - dy.abs())
        height = height + (share * (slopes[pick, 0] * dx + slopes[pick, 1] * dy)).sum(0) / 2**octave
    return height


SCREEN = (720, 1280)


TRIANGLE_SPAN = 8


def edge_areas(xs, ys, x, y):
    """Twice the signed area that a point makes with the side opposite each corner."""
    return [(xs[a] - x) * (ys[b] - y) - (xs[b] - x) * (ys[a] - y) for a, b in ((1, 2), (2, 0), (0, 1))]


@kg.kernel
def depth_buffer(corners):
    (triangle,) = kg.axes(1)
    xs, ys, zs = ([corners[triangle, k, d] for k in range(3)] for d in range(3))
    depths = kg.empty(SCREEN, kg.i32)
    depths[kg.arange(SCREEN[0]), kg.arange(SCREEN[1])] = 2**16
    area = sum(edge_areas(xs, ys, 0, 0))
    if area > 0:
        for y in range(min(ys), max(ys) + 1):
            for x in range(min(xs), max(xs) + 1):
                a, b, c = edge_areas(xs, ys, x, y)
                if a >= 0 and b >= 0 and c >= 0:
                    kg.scatter(depths, (y, x), (a * zs[0] + b * zs[1] + c * zs[2]) // area, op="min")
    return depths


def small_triangles(n: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    origins = rng.integers(0, (SCREEN[1] - 2 * TRIANGLE_SPAN, SCREEN[0] - 2 * TRIANGLE_SPAN, 60_000), (n, 1, 3))
    return (origins + rng.integers(0, (TRIANGLE_SPAN, TRIANGLE_SPAN, 500), (n, 3, 3))).astype(np.int32)


@CASES.peer_of("rasterising small triangles", depth_buffer, lambda n=500_000: [small_triangles(n)], small={"n": 12})
def _(corners):
    xs, ys, zs = corners.permute(2, 1, 0)[..., None, None]
    step = torch.arange(TRIANGLE_SPAN, device=corners.device, dtype=torch.int32)
    x, y = xs.amin(0) + step, ys.amin(0) + step[:, None]
    (a, b, c), area = edge_areas(xs, ys, x, y), sum(edge_areas(xs, ys, 0, 0))
    inside = (area > 0) & (a >= 0) & (b >= 0) & (c >= 0)
    depth = torch.where(inside, (a * zs[0] + b * zs[1] + c * zs[2]) // area.clamp(min=1), 2**16)
    depths = corners.new_full((SCREEN[0] * SCREEN[1],), 2**16)
    return depths.scatter_reduce(0, (y * SCREEN[1] + x).flatten().long(), depth.flatten(), "amin").view(SCREEN)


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
def temporal_antialiasing(frame, history, motion):
    """Blends in the last frame from where each pixel was, held within the range of the pixel's neighbours."""
    y, x, c = kg.axes(3)
    dy, dx, i, j = kg.arange(3), kg.arange(3), kg.arange(2), kg.arange(2)
    near = frame.get(y + dy - 1, x + dx - 1, c, mode="clamp")
    v, u = y + motion[y, x, 0].astype(kg.f32), x + motion[y, x, 1].astype(kg.f32)
    row, column = kg.floor(v).astype(kg.i32) + i, kg.floor(u).astype(kg.i32) + j
    share = (1 - kg.abs(v - row)) * (1 - kg.abs(u - column))
    old = kg.sum(share * history.get(row, column, c, mode="clamp"), over=(i, j))
    old = kg.clip(old, kg.min(near, over=(dy, dx)), kg.max(near, over=(dy, dx)))
    return (0.1 * frame[y, x, c] + 0.9 * old).astype(kg.f16).order(y, x, c)


@CASES.peer_of(
    "temporal antialiasing, f16",
    temporal_antialiasing,
    lambda h=2160, w=3840: [f16(h, w, 3), f16(h, w, 3), f16(h, w, 2, scale=2)],
    small={"h": 5, "w": 6},
)
def _(frame, history, motion):
    (h, w, _), planes = frame.shape, frame.permute(2, 0, 1)[None]
    v = torch.arange(h, device=frame.device)[:, None] + motion[..., 0].float()
    u = torch.arange(w, device=frame.device) + motion[..., 1].float()
    grid = torch.stack((2 * u / (w - 1) - 1, 2 * v / (h - 1) - 1), 2)[None]
    old = functional.grid_sample(history.permute(2, 0, 1)[None].float(), grid, "bilinear", "border", True)
    old = old.clamp(-functional.max_pool2d(-planes, 3, 1, 1), functional.max_pool2d(planes, 3, 1, 1))
    return (0.1 * planes + 0.9 * old).half()[0].permute(1, 2, 0)


@kg.kernel
def blend_splats(lists, centres, conics, opacities, colours):
    """Each tile of 16 by 16 pixels lists its Gaussians from front to back. A pixel stops once it is opaque."""
    down, across, c = kg.axes(3)
    y, x = kg.arange(16), kg.arange(16)
    colour, clear = 0.0, 1.0
    for k in range(lists.shape[2]):
        splat = lists[down, across, k]
        dy, dx = 16 * down + y - centres[splat, 0], 16 * across + x - centres[splat, 1]
        power = conics[splat, 0] * dy**2 + 2 * conics[splat, 1] * dy * dx + conics[splat, 2] * dx**2
        alpha = kg.minimum(opacities[splat] * kg.exp(-power / 2), 0.99)
        colour += clear * alpha * colours[splat, c]
        clear *= 1 - alpha
        if clear < 1e-4:
            break
    return colour.astype(kg.f16).order((down, y), (across, x), c)


def splats(h: int, w: int, depth: int) -> list[np.ndarray]:
    """Each tile lists splats whose centres are in it or in a tile beside it."""
    rng, each = np.random.default_rng(0), max(depth // 4, 1)
    homes = np.indices((h, w)).transpose(1, 2, 0)[:, :, None]
    centres = (16 * (homes + rng.random((h, w, each, 2)))).reshape(-1, 2).astype(np.float32)
    rows, columns = (homes + rng.integers(-1, 2, (h, w, depth, 2))).clip(0, (h - 1, w - 1)).transpose(3, 0, 1, 2)
    lists = ((rows * w + columns) * each + rng.integers(0, each, (h, w, depth))).astype(np.int32)
    conics = rng.uniform((0.002, -0.0015, 0.002), (0.012, 0.0015, 0.012), (len(centres), 3)).astype(np.float32)
    return [lists, centres, conics, uniform(0.2, 1, len(centres)), uniform(0, 1, len(centres), 3)]


@CASES.peer_of(
    "blending Gaussian splats",
    blend_splats,
    lambda h=45, w=80, depth=64: splats(h, w, depth),
    small={"h": 2, "w": 3, "depth": 40},
)
def _(lists, centres, conics, opacities, colours):
    h, w, _ = lists.shape
    y = torch.arange(16 * h, device=lists.device).view(h, 1, 1, 16, 1)
    x = torch.arange(16 * w, device=lists.device).view(1, w, 1, 1, 16)
    splat = lists[..., None, None]
    dy, dx = y - centres[splat, 0], x - centres[splat, 1]
    power = conics[splat, 0] * dy**2 + 2 * conics[splat, 1] * dy * dx + conics[splat, 2] * dx**2
    alpha = (opacities[splat] * (-power / 2).exp()).clamp(max=0.99)
    share = alpha / (1 - alpha) * (1 - alpha).cumprod(2)
    return torch.einsum("hwkyx,hwkc->hywxc", share, colours[lists]).reshape(16 * h, 16 * w, 3).half()


@kg.kernel
def lit_shares(places, shadows):
    """Each fragment has a place in the light's map and a depth. It tests the 4x4 texels about that place."""
    y, x = kg.axes(2)
    u, v = (kg.floor(places[y, x, k]).astype(kg.i32) for k in range(2))
    i, j = kg.arange(4), kg.arange(4)
    lit = shadows.get(v + i - 1, u + j - 1, mode="clamp") >= places[y, x, 2]
    return (kg.sum(lit, over=(i, j)) / 16).order(y, x)


def fragments(h: int, w: int) -> list[np.ndarray]:
    y, x = np.mgrid[:h, :w].astype(np.float32)
    places = np.stack((0.9 * x + 0.2 * y, 0.9 * y + 0.1 * x, uniform(0.2, 0.8, h, w)), 2)
    return [places, uniform(0, 1, w, w)]


@CASES.peer_of("filtering a shadow map", lit_shares, lambda h=2160, w=3840: fragments(h, w), small={"h": 5, "w": 7})
def _(places, shadows):
    steps = torch.arange(-1, 3, device=places.device, dtype=torch.int32)
    u, v = ((places[..., k, None].floor().int() + steps).clamp(0, len(shadows) - 1) for k in range(2))
    lit = shadows.flatten()[v[..., None] * len(shadows) + u[..., None, :]] >= places[..., 2, None, None]
    return lit.sum((2, 3), dtype=torch.int32) / 16


@kg.kernel
def ambient_occlusion(depths, taps):
    """Nearer neighbours shade a pixel, unless they are far in front. The taps repeat every four pixels."""
    y, x, k = kg.axes(3)
    other = depths.get(y + taps[y % 4, x % 4, k, 0], x + taps[y % 4, x % 4, k, 1], mode="clamp")
    ahead = depths[y, x] - other
    return (1 - kg.mean(kg.clip(8 * ahead - 0.1, 0, 1) / (1 + ahead**2), over=k)).order(y, x)


@CASES.peer_of(
    "ambient occlusion in screen space",
    ambient_occlusion,
    lambda h=1440, w=2560, taps=16: [uniform(4, 6, h, w), uniform(-20, 20, 4, 4, taps, 2).astype(np.int32)],
    small={"h": 6, "w": 9, "taps": 3},
)
def _(depths, taps):
    h, w = depths.shape
    y, x = torch.arange(h, device=taps.device)[:, None], torch.arange(w, device=taps.device)
    rows = (y[..., None] + taps[y % 4, x % 4, :, 0]).clamp_(0, h - 1)
    columns = (x[..., None] + taps[y % 4, x % 4, :, 1]).clamp_(0, w - 1)
    ahead = depths[..., None] - depths[rows, columns]
    del rows, columns
    return 1 - ((8 * ahead - 0.1).clamp(0, 1) / (1 + ahead**2)).mean(2)


@kg.kernel
def trace_blobs(rays, centres, radii):
    """Eight steps along each ray from the origin, each as long as the distance to a smooth union of spheres."""
    y, x, blob, d = kg.axes(4)
    depth = 0.0
    for _ in range(8):
        gap = kg.sqrt(kg.sum((depth * rays[y, x, d] - centres[blob, d]) ** 2, over=d)) - radii[blob]
        depth = kg.minimum(depth - kg.log(kg.sum(kg.exp(-6 * gap), over=blob)) / 6, 6)
    return depth.order(y, x)


def blob_scene(h: int, w: int, blobs: int) -> list[np.ndarray]:
    rays = np.stack(np.broadcast_arrays(np.linspace(-0.6, 0.6, w), np.linspace(-0.35, 0.35, h)[:, None], 1), 2)
    rays = (rays / np.linalg.norm(rays, axis=2, keepdims=True)).astype(np.float32)
    return [rays, uniform(-1, 1, blobs, 3) + np.float32([0, 0, 3]), uniform(0.2, 0.5, blobs)]


@CASES.peer_of(
    "sphere tracing of blobs",
    trace_blobs,
    lambda h=1080, w=1920, blobs=12: blob_scene(h, w, blobs),
    small={"h": 4, "w": 5, "blobs": 3},
)
def _(rays, centres, radii):
    depth = torch.zeros_like(rays[..., :1])
    for _ in range(8):
        gap = ((depth * rays)[:, :, None] - centres).square().sum(3).sqrt() - radii
        depth = (depth - (-6 * gap).exp().sum(2, keepdim=True).log() / 6).clamp(max=6)
    return depth[..., 0]
