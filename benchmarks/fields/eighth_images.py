"""The eighth round's kernels on photos and video."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f32, uniform

CASES = Table(usual_target=0.8, matrix_target=0.45)

TO_XYZ = ((0.4339, 0.3762, 0.1899), (0.2126, 0.7152, 0.0722), (0.0178, 0.1095, 0.8727))
"""From linear RGB to XYZ, as shares of the white point's."""


@kg.kernel
def cielab(photos):
    n, y, x, c = kg.axes(4)
    level = photos[n, y, x, c] / 255
    red, green, blue = kg.unstack(level / 12.92 if level <= 0.04045 else ((level + 0.055) / 1.055) ** 2.4, c)
    xyz = [r * red + g * green + b * blue for r, g, b in TO_XYZ]
    fx, fy, fz = [t ** (1 / 3) if t > 0.008856 else 7.787 * t + 16 / 116 for t in xyz]
    return kg.stack((116 * fy - 16, 500 * (fx - fy), 200 * (fy - fz)), c).order(n, y, x, c)


@CASES.peer_of(
    "sRGB photos to CIELAB",
    cielab,
    lambda n=3, h=2160, w=3840: [below(256, n, h, w, 3, dtype=np.uint8)],
    small={"n": 2, "h": 3, "w": 5},
)
def _(photos):
    level = photos / 255
    red, green, blue = torch.where(level <= 0.04045, level / 12.92, ((level + 0.055) / 1.055) ** 2.4).unbind(3)
    xyz = (r * red + g * green + b * blue for r, g, b in TO_XYZ)
    fx, fy, fz = (torch.where(t > 0.008856, t ** (1 / 3), 7.787 * t + 16 / 116) for t in xyz)
    return torch.stack((116 * fy - 16, 500 * (fx - fy), 200 * (fy - fz)), 3)


@kg.kernel
def develop_raw(packed, gains):
    """Five bytes hold four pixels: the high eight bits of each, and then all their low bits."""
    n, y, x = kg.axes(3)
    high, low = (packed[n, y, x // 4 * 5 + byte].astype(kg.i32) for byte in (x % 4, 4))
    level = high << 2 | low >> 2 * (x % 4) & 3
    return (kg.maximum(level - 64, 0) / 959 * gains[y, x]).astype(kg.f16).order(n, y, x)


@CASES.peer_of(
    "unpacking a camera's 10-bit frames",
    develop_raw,
    lambda n=8, h=3024, groups=1008: [below(256, n, h, 5 * groups, dtype=np.uint8), uniform(1, 2, h, 4 * groups)],
    small={"n": 2, "h": 3, "groups": 3},
)
def _(packed, gains):
    groups = packed.unflatten(2, (-1, 5)).short()
    shifts = 2 * torch.arange(4, device=packed.device, dtype=torch.int16)
    level = (groups[..., :4] << 2 | groups[..., 4:] >> shifts & 3).flatten(2)
    return ((level - 64).clamp(min=0) / 959 * gains).half()


@kg.kernel
def thin_edges(across, down):
    """Marks the pixels whose gradient is a peak along its own direction: 255 if it is strong, and 128 if weak."""
    n, y, x = kg.axes(3)

    def strength(dy, dx):
        return kg.abs(across.get(n, y + dy, x + dx, fill=0)) + kg.abs(down.get(n, y + dy, x + dx, fill=0))

    gx, gy, here = across[n, y, x], down[n, y, x], strength(0, 0)
    mark = 0
    if here > 100:
        if 70 * kg.abs(gy) < 29 * kg.abs(gx):
            dy, dx = 0, 1
        elif 70 * kg.abs(gx) < 29 * kg.abs(gy):
            dy, dx = 1, 0
        else:
            dy, dx = 1, (1 if gx * gy > 0 else -1)
        if here > strength(-dy, -dx) and here >= strength(dy, dx):
            mark = 255 if here > 250 else 128
    return mark.astype(kg.u8).order(n, y, x)


@CASES.peer_of(
    "thinning Canny's edges",
    thin_edges,
    lambda n=24, h=1080, w=1920: list(uniform(-160, 160, 2, n, h, w).astype(np.int16)),
    small={"n": 2, "h": 6, "w": 7},
)
def _(across, down):
    (_, h, w), here = across.shape, across.abs() + down.abs()
    padded = functional.pad(here, (1, 1, 1, 1))

    def is_peak(dy, dx):
        return (here > padded[:, 1 - dy :, 1 - dx :][:, :h, :w]) & (here >= padded[:, 1 + dy :, 1 + dx :][:, :h, :w])

    gx, gy = across.int(), down.int()
    peak = torch.where(gx * gy > 0, is_peak(1, 1), is_peak(1, -1))
    peak = torch.where(70 * gx.abs() < 29 * gy.abs(), is_peak(1, 0), peak)
    peak = torch.where(70 * gy.abs() < 29 * gx.abs(), is_peak(0, 1), peak)
    return (peak & (here > 100)) * (128 + 127 * (here > 250).byte())


def similarity(a, b, aa, bb, ab):
    """SSIM, from the local means of two images and of their products."""
    return (2 * a * b + 1e-4) * (2 * (ab - a * b) + 9e-4) / ((a * a + b * b + 1e-4) * (aa - a * a + bb - b * b + 9e-4))


@kg.kernel
def mean_similarity(originals, copies, taps):
    n, i, j = kg.axes(3)
    y, x = (kg.arange(extent - taps.shape[0] + 1) for extent in originals.shape[1:])
    a, b = originals[n, y + i, x + j], copies[n, y + i, x + j]
    means = [kg.sum(taps[i] * taps[j] * v, over=(i, j)) for v in (a, b, a * a, b * b, a * b)]
    return kg.mean(similarity(*means), over=(y, x)).order(n)


def noisy_copies(n: int, h: int, w: int) -> list[np.ndarray]:
    originals, taps = uniform(0, 1, n, h, w), np.exp(-(np.arange(-5, 6, dtype=np.float32) ** 2) / 4.5)
    return [originals, 0.8 * originals + 0.2 * originals[:, ::-1], taps / taps.sum()]


@CASES.peer_of(
    "structural similarity of frames",
    mean_similarity,
    lambda n=3, h=1080, w=1920: noisy_copies(n, h, w),
    small={"n": 2, "h": 12, "w": 14},
)
def _(a, b, taps):
    planes, window = torch.stack((a, b, a * a, b * b, a * b), 1), taps.repeat(5, 1, 1, 1)
    means = functional.conv2d(functional.conv2d(planes, window, groups=5), window.mT, groups=5)
    return similarity(*means.unbind(1)).mean((1, 2))


@kg.kernel
def contrast_curves(images):
    """The curves of CLAHE, for 8 by 8 regions of each image."""
    n, y, x = kg.axes(3)
    region, level = kg.arange(64), kg.arange(256)
    counts = kg.zeros((images.shape[0], 64, 256), kg.i32)
    counts[n, 8 * y // images.shape[1] * 8 + 8 * x // images.shape[2], images[n, y, x]] += 1
    area = kg.sum(counts[n, region, level], over=level)
    kept = kg.minimum(counts[n, region, level], area // 128 + 1)
    spare = (area - kg.sum(kept, over=level)) / 256
    return kg.round(kg.cumsum(kept + spare, over=level) * 255 / area).astype(kg.u8).order(n, region, level)


@CASES.peer_of(
    "curves that equalise local contrast",
    contrast_curves,
    lambda n=4, h=2500, w=2048: [below(110, n, h, w, dtype=np.uint8)],
    small={"n": 2, "h": 17, "w": 20},
)
def _(images):
    row, column = (8 * torch.arange(extent, device=images.device) // extent for extent in images.shape[1:])
    bins = ((8 * row[:, None] + column) * 256 + images).flatten(1)
    counts = bins.new_zeros(len(bins), 64 * 256, dtype=torch.int32)
    counts = counts.scatter_add(1, bins, counts.new_ones(()).expand_as(bins)).view(-1, 64, 256)
    area = counts.sum(2, keepdim=True)
    kept = torch.minimum(counts, area // 128 + 1)
    spare = (area - kept.sum(2, keepdim=True)) / 256
    return ((kept + spare).cumsum(2) * 255 / area).round().byte()


@kg.kernel
def undistort(frames, lenses):
    camera, c = kg.axes(2)
    _, h, w, _ = frames.shape
    y, x = kg.arange(h), kg.arange(w)
    v, u = y - (h - 1) / 2, x - (w - 1) / 2
    radius = (u * u + v * v) * (4 / (w * w))
    stretch = 1 + radius * (lenses[camera, 0] + radius * lenses[camera, 1])
    v, u = v * stretch + (h - 1) / 2, u * stretch + (w - 1) / 2
    top, left = kg.floor(v).astype(kg.i32), kg.floor(u).astype(kg.i32)
    colour = 0.0
    for row in (top, top + 1):
        for column in (left, left + 1):
            near = frames.get(camera, row, column, c, fill=0)
            colour += (1 - kg.abs(v - row)) * (1 - kg.abs(u - column)) * near
    return kg.round(colour).astype(kg.u8).order(camera, y, x, c)


@CASES.peer_of(
    "undoing the distortion of a car's cameras",
    undistort,
    lambda n=8, h=1208, w=1920: [below(256, n, h, w, 3, dtype=np.uint8), f32(n, 2, scale=0.08)],
    small={"n": 2, "h": 5, "w": 7},
)
def _(frames, lenses):
    _, h, w, _ = frames.shape
    v, u = (torch.arange(extent, device=frames.device) - (extent - 1) / 2 for extent in (h, w))
    radius = (u * u + (v * v)[:, None]) * (4 / (w * w))
    stretch = 1 + radius * (lenses[:, :1, None] + radius * lenses[:, 1:, None])
    grid = torch.stack((u * stretch * (2 / w), v[:, None] * stretch * (2 / h)), 3)
    planes = functional.grid_sample(frames.permute(0, 3, 1, 2).float(), grid, align_corners=False)
    return planes.round().byte().permute(0, 2, 3, 1).contiguous()
