"""Image filters."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import below, f32, uniform
from benchmarks.fields import field_table

CASES = field_table()


@kg.kernel
def sobel(image):
    h, w, _ = image.shape
    y, x = kg.arange(h), kg.arange(w)
    grey = (0.299 * image[y, x, 0].astype(kg.f32) + 0.587 * image[y, x, 1].astype(kg.f32)).order(y, x)
    (a, b, c), (d, _, e), (f, g, k) = ([grey.get(y + i, x + j, fill=0) for j in (-1, 0, 1)] for i in (-1, 0, 1))
    across, down = c + 2 * e + k - a - 2 * d - f, f + 2 * g + k - a - 2 * b - c
    return kg.sqrt(across * across + down * down).order(y, x)


@CASES.peer_of(
    "Sobel edges of RGB", sobel, lambda h=4320, w=7680: [below(256, h, w, 3, dtype=np.uint8)], small={"h": 7, "w": 9}
)
def _(image):
    grey = functional.pad(0.299 * image[..., 0].float() + 0.587 * image[..., 1].float(), (1, 1, 1, 1))
    smooth_down, smooth_across = grey[:-2] + 2 * grey[1:-1] + grey[2:], grey[:, :-2] + 2 * grey[:, 1:-1] + grey[:, 2:]
    return torch.hypot(smooth_down[:, 2:] - smooth_down[:, :-2], smooth_across[2:] - smooth_across[:-2])


@kg.kernel
def bilateral(image):
    h, w = image.shape
    y, x, r, s = kg.arange(h), kg.arange(w), kg.arange(5), kg.arange(5)
    near = image[kg.clip(y + r - 2, 0, h - 1), kg.clip(x + s - 2, 0, w - 1)]
    weight = kg.exp(-((near - image[y, x]) ** 2) - ((r - 2) ** 2 + (s - 2) ** 2) / 8)
    return (kg.sum(weight * near, over=(r, s)) / kg.sum(weight, over=(r, s))).order(y, x)


@CASES.peer_of("bilateral filter 5x5", bilateral, lambda n=4096: [f32(n, n)], small={"n": 9})
def _(image):
    padded, (h, w) = functional.pad(image[None], (2, 2, 2, 2), mode="replicate")[0], image.shape
    taps = [(padded[r : r + h, s : s + w], ((r - 2) ** 2 + (s - 2) ** 2) / 8) for r in range(5) for s in range(5)]
    weights = [torch.exp(-((near - image) ** 2) - far) for near, far in taps]
    return sum(weight * near for weight, (near, _) in zip(weights, taps, strict=True)) / sum(weights)


@kg.kernel
def upsample(x):
    n, c = kg.axes(2)
    h, w = x.shape[2:]
    y, z = kg.arange(2 * h), kg.arange(2 * w)
    fy, fz = kg.maximum((y + 0.5) / 2 - 0.5, 0), kg.maximum((z + 0.5) / 2 - 0.5, 0)
    y0, z0 = fy.astype(kg.i32), fz.astype(kg.i32)
    y1, z1, ty, tz = kg.minimum(y0 + 1, h - 1), kg.minimum(z0 + 1, w - 1), fy - y0, fz - z0
    top, bottom = (x[n, c, row, z0] * (1 - tz) + x[n, c, row, z1] * tz for row in (y0, y1))
    return (top * (1 - ty) + bottom * ty).order(n, c, y, z)


@CASES.peer_of("bilinear upsampling", upsample, lambda c=64, n=128: [f32(16, c, n, n)], small={"c": 2, "n": 5})
def _(x):
    return functional.interpolate(x, scale_factor=2, mode="bilinear")


@kg.kernel
def integral_image(x):
    n, i, j = kg.axes(3)
    return kg.cumsum(kg.cumsum(x[n, i, j], over=j), over=i).order(n, i, j)


@CASES.peer_of("summed-area tables", integral_image, lambda h=1080, w=1920: [f32(16, h, w)], small={"h": 5, "w": 7})
def _(x):
    return x.cumsum(2).cumsum(1)


def median_of_nine(rows, least, most):
    """The median of three rows of three, given the functions for the lesser and the greater of two."""

    def ordered(a, b, c):
        low, high = least(a, b), most(a, b)
        return least(low, c), most(low, least(high, c)), most(high, c)

    lows, middles, highs = zip(*[ordered(*row) for row in rows], strict=True)
    return ordered(ordered(*lows)[2], ordered(*middles)[1], ordered(*highs)[0])[1]


@kg.kernel
def despeckle(scans):
    n, y, x = kg.axes(3)
    rows = [[scans.get(n, y + i, x + j, mode="clamp") for j in (-1, 0, 1)] for i in (-1, 0, 1)]
    out = kg.empty(scans.shape, kg.u8)
    out[n, y, x] = median_of_nine(rows, kg.minimum, kg.maximum)
    return out


@CASES.peer_of(
    "a 3x3 median of scanned pages",
    despeckle,
    lambda n=10, h=3508, w=2480: [below(256, n, h, w, dtype=np.uint8)],
    small={"n": 2, "h": 4, "w": 5},
)
def _(scans):
    _, h, w = scans.shape
    padded = functional.pad(scans, (1, 1, 1, 1), mode="replicate")
    rows = [[padded[:, i : i + h, j : j + w] for j in range(3)] for i in range(3)]
    return median_of_nine(rows, torch.minimum, torch.maximum)


@kg.kernel
def non_local_means(image):
    y, x = (kg.arange(extent) for extent in image.shape)
    dy, dx, i, j = kg.arange(7), kg.arange(7), kg.arange(3), kg.arange(3)
    ours = image.get(y + i - 1, x + j - 1, mode="reflect")
    theirs = image.get(y + dy + i - 4, x + dx + j - 4, mode="reflect")
    weight = kg.exp(-kg.mean((ours - theirs) ** 2, over=(i, j)))
    total = kg.sum(weight * image.get(y + dy - 3, x + dx - 3, mode="reflect"), over=(dy, dx))
    return (total / kg.sum(weight, over=(dy, dx))).order(y, x)


@CASES.peer_of(
    "denoising by non-local means", non_local_means, lambda h=576, w=720: [f32(h, w)], small={"h": 5, "w": 6}
)
def _(image):
    padded = functional.pad(image[None], (4, 4, 4, 4), mode="reflect")[0]
    patches = padded.unfold(0, 3, 1).unfold(1, 3, 1).unfold(0, 7, 1).unfold(1, 7, 1)
    weight = (-(patches - patches[..., 3:4, 3:4]).square().mean((2, 3))).exp()
    return (weight * patches[:, :, 1, 1]).sum((2, 3)) / weight.sum((2, 3))


JUMP = 16


FAR = 2**30


@kg.kernel
def jump_flood(seeds):
    """Each pixel holds the nearest seed that it knows, as `y << 16 | x`, or -1."""
    y, x = kg.axes(2)
    best, least = seeds[y, x], FAR
    for dy in (-JUMP, 0, JUMP):
        for dx in (-JUMP, 0, JUMP):
            seed = seeds.get(y + dy, x + dx, fill=-1)
            distance = ((seed >> 16) - y) ** 2 + ((seed & 65535) - x) ** 2
            if seed >= 0 and distance < least:
                best, least = seed, distance
    return best.order(y, x)


def known_seeds(n: int) -> np.ndarray:
    y, x, known = uniform(0, n, 3, n, n).astype(np.int32)
    return np.where(known < n // 3, y << 16 | x, np.int32(-1))


@CASES.peer_of("a pass of jump flooding", jump_flood, lambda n=5000: [known_seeds(n)], small={"n": 20})
def _(seeds):
    n, padded = len(seeds), functional.pad(seeds, (JUMP,) * 4, value=-1)
    place = torch.arange(n, device=seeds.device, dtype=torch.int32)
    best, least = seeds, torch.full_like(seeds, FAR)
    for i in range(9):
        seed = padded[i // 3 * JUMP :, i % 3 * JUMP :][:n, :n]
        distance = ((seed >> 16) - place[:, None]) ** 2 + ((seed & 65535) - place) ** 2
        nearer = (seed >= 0) & (distance < least)
        best, least = torch.where(nearer, seed, best), torch.where(nearer, distance, least)
    return best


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
def merge_exposures(shots, response, log_times):
    """Debevec's radiance map. `response` is the logarithm of the light that gives each level, in each channel."""
    shot, y, x, c = kg.axes(4)
    level = shots[shot, y, x, c]
    trust = kg.minimum(level, 255 - level) + 1
    total = kg.sum(trust * (response[level, c] - log_times[shot]), over=shot)
    return kg.exp(total / kg.sum(trust, over=shot)).order(y, x, c)


@CASES.peer_of(
    "merging bracketed exposures",
    merge_exposures,
    lambda shots=5, h=3000, w=4000: [
        below(256, shots, h, w, 3, dtype=np.uint8),
        np.log(np.arange(1, 257, dtype=np.float32) / 128)[:, None] * np.float32([2.1, 2.2, 2.3]),
        np.linspace(-2, 2, shots, dtype=np.float32),
    ],
    small={"shots": 3, "h": 4, "w": 5},
)
def _(shots, response, log_times):
    total, weight, channels = 0, 0, torch.arange(3, device=shots.device)
    for shot, log_time in zip(shots, log_times, strict=True):
        trust = torch.minimum(shot, 255 - shot) + 1.0
        total, weight = total + trust * (response[shot.int(), channels] - log_time), weight + trust
    return (total / weight).exp()


@kg.kernel
def depth_of_field(image, radii):
    """Each pixel spreads its light over a soft disc of its own radius."""
    (c,), y, x = kg.axes(1), kg.arange(image.shape[1]), kg.arange(image.shape[2])
    dy, dx = kg.arange(7), kg.arange(7)
    radius = radii.get(y + dy - 3, x + dx - 3, mode="clamp")
    weight = kg.clip(radius - kg.hypot(dy - 3, dx - 3) + 0.5, 0, 1) / radius**2
    total = kg.sum(weight * image.get(c, y + dy - 3, x + dx - 3, mode="clamp"), over=(dy, dx))
    return (total / kg.sum(weight, over=(dy, dx))).order(c, y, x)


@CASES.peer_of(
    "a lens's depth of field",
    depth_of_field,
    lambda h=1080, w=1920: [uniform(0, 1, 3, h, w), uniform(0.5, 3.5, h, w)],
    small={"h": 5, "w": 8},
)
def _(image, radii):
    def windows(plane):
        return functional.pad(plane[None], (3, 3, 3, 3), mode="replicate")[0].unfold(0, 7, 1).unfold(1, 7, 1)

    steps, radius = torch.arange(-3.0, 4.0, device=image.device), windows(radii)
    weight = (radius - torch.hypot(steps[:, None], steps) + 0.5).clamp(0, 1) / radius**2
    return torch.stack([(weight * windows(plane)).sum((2, 3)) for plane in image]) / weight.sum((2, 3))


def cubic_taps(out, tap, extent):
    """The pixels that an output reads when a side shrinks to two fifths, and their weights."""
    centre = (out + 0.5) * 2.5
    source = kg.floor(centre - 4.5).astype(kg.i32) + tap
    t = kg.abs(source + 0.5 - centre) / 2.5
    weight = kg.where(t < 1, (1.5 * t - 2.5) * t * t + 1, ((2.5 - 0.5 * t) * t - 4) * t + 2)
    weight = kg.where((t < 2) & (source >= 0) & (source < extent), weight, 0)
    return source, weight / kg.sum(weight, over=tap)


@kg.kernel
def shrink_photos(photos):
    n, c = kg.axes(2)
    h, w = photos.shape[2], photos.shape[3]
    y, x, dy, dx = kg.arange(h * 2 // 5), kg.arange(w * 2 // 5), kg.arange(10), kg.arange(10)
    (row, tall), (column, wide) = cubic_taps(y, dy, h), cubic_taps(x, dx, w)
    level = kg.sum(tall * kg.sum(wide * photos.get(n, c, row, column, fill=0), over=dx), over=dy)
    return kg.clip(kg.round(level), 0, 255).astype(kg.u8).order(n, c, y, x)


@CASES.peer_of(
    "shrinking photos by an antialiased cubic",
    shrink_photos,
    lambda n=8, h=1080, w=1920: [below(256, n, 3, h, w, dtype=np.uint8)],
    small={"n": 1, "h": 10, "w": 15},
)
def _(photos):
    size = [side * 2 // 5 for side in photos.shape[2:]]
    return functional.interpolate(photos.float(), size, mode="bicubic", antialias=True).round().clamp(0, 255).byte()
