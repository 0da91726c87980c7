"""The tenth round's kernels on images, volumes and sound."""

import itertools

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f32, uniform

CASES = Table(usual_target=0.8, matrix_target=0.45)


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
def chroma_key(studio, scene):
    """Puts a scene in place of a green screen, and takes the spilt green off what is left."""
    n, y, x, c = kg.axes(4)
    r, g, b = (studio[n, y, x, k].astype(kg.f32) for k in range(3))
    most = kg.maximum(r, b)
    clear = kg.clip((g - most - 10) / 60, 0, 1)
    mixed = (1 - clear) * kg.stack((r, kg.minimum(g, most), b), c) + clear * scene[y, x, c]
    return kg.round(mixed).astype(kg.u8).order(n, y, x, c)


@CASES.peer_of(
    "keying out a green screen",
    chroma_key,
    lambda n=16, h=1080, w=1920: [below(256, n, h, w, 3, dtype=np.uint8), below(256, h, w, 3, dtype=np.uint8)],
    small={"n": 2, "h": 3, "w": 5},
)
def _(studio, scene):
    r, g, b = studio.float().unbind(3)
    most = torch.maximum(r, b)
    clear = ((g - most - 10) / 60).clamp(0, 1)[..., None]
    return ((1 - clear) * torch.stack((r, torch.minimum(g, most), b), 3) + clear * scene).round().byte()


@kg.kernel
def gamma_index(planned, measured):
    """How near a measured dose comes to the plan, in both place and amount."""
    z, y, x = kg.axes(3)
    i, j, k = kg.arange(3), kg.arange(5), kg.arange(5)
    gap = measured.get(z + i - 1, y + j - 2, x + k - 2, mode="clamp") - planned[z, y, x]
    distance = (4 * (i - 1) ** 2 + (j - 2) ** 2 + (k - 2) ** 2) / 9
    return kg.sqrt(kg.min((gap / 0.03) ** 2 + distance, over=(i, j, k))).order(z, y, x)


@CASES.peer_of(
    "the gamma index of a radiotherapy plan",
    gamma_index,
    lambda d=80, side=160: [uniform(0, 1, d, side, side), uniform(0, 1.01, d, side, side)],
    small={"d": 3, "side": 5},
)
def _(planned, measured):
    near = functional.pad(measured[None], (2, 2, 2, 2, 1, 1), "replicate")[0].unfold(0, 3, 1).unfold(1, 5, 1)
    squares = torch.arange(-2, 3, device=planned.device) ** 2
    distance = (4 * squares[1:4, None, None] + squares[:, None] + squares) / 9
    gap = near.unfold(2, 5, 1) - planned[..., None, None, None]
    return ((gap / 0.03) ** 2 + distance).amin((3, 4, 5)).sqrt()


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
def pitch_differences(frames):
    """YIN's squared difference at each lag, over its mean at the lags up to there."""
    (frame,) = kg.axes(1)
    t, lag = kg.arange(frames.shape[1] // 2), kg.arange(frames.shape[1] // 2)
    difference = kg.sum((frames[frame, t] - frames[frame, t + lag + 1]) ** 2, over=t)
    return (difference * (lag + 1) / kg.cumsum(difference, over=lag)).order(frame, lag)


@CASES.peer_of(
    "tracking a voice's pitch",
    pitch_differences,
    lambda n=2400, lags=320: [f32(n, 2 * lags)],
    small={"n": 3, "lags": 7},
)
def _(frames):
    lags = frames.shape[1] // 2
    difference = (frames[:, None, :lags] - frames[:, 1:].unfold(1, lags, 1)).square().sum(2)
    return difference * torch.arange(1, lags + 1, device=frames.device) / difference.cumsum(1)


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


AROUND = tuple(step for step in itertools.product((-1, 0, 1), repeat=2) if step != (0, 0))


@kg.kernel
def wildfire(states, fuel, luck, spread):
    """A cell is unburnt, burning or spent. Each burning neighbour adds the heat that the wind brings from it."""
    n, y, x = kg.axes(3)
    state = states[n, y, x].astype(kg.i32)
    if state == 0:
        heat = sum(kg.where(states.get(n, y + i, x + j, fill=0) == 1, spread[n, i + 1, j + 1], 0) for i, j in AROUND)
        if heat * fuel[y, x] > luck[n, y, x].astype(kg.i32) * 256:
            state = 1
    else:
        state = 2
    return state.astype(kg.u8).order(n, y, x)


@CASES.peer_of(
    "a step of many wildfires",
    wildfire,
    lambda n=64, side=1000: [
        below(3, n, side, side, dtype=np.uint8),
        below(256, side, side, dtype=np.uint8),
        below(256, n, side, side, dtype=np.uint8),
        below(100, n, 3, 3),
    ],
    small={"n": 2, "side": 6},
)
def _(states, fuel, luck, spread):
    burning, side = functional.pad(states, (1, 1, 1, 1)) == 1, len(fuel)
    heat = sum(
        burning[:, 1 + i : 1 + i + side, 1 + j : 1 + j + side] * spread[:, i + 1, j + 1, None, None] for i, j in AROUND
    )
    return torch.where(states == 0, (heat * fuel > luck.int() * 256).byte(), 2)


@kg.kernel
def semblance(gathers, moveouts):
    """How alike a gather's traces are along the curve of each trial velocity."""
    gather, trace, velocity, t = kg.axes(4)
    sample = gathers.get(gather, trace, t + moveouts[velocity, trace, t], fill=0)
    energy = gathers.shape[1] * kg.sum(sample**2, over=trace) + 1e-3
    return (kg.sum(sample, over=trace) ** 2 / energy).order(gather, velocity, t)


def seismic_gathers(n: int, traces: int, velocities: int, samples: int) -> list:
    t, far = np.arange(samples), np.outer(np.linspace(0.1, 0.5, velocities), np.linspace(0, samples, traces))
    return [f32(n, traces, samples), (np.hypot(t, far[..., None]) - t).astype(np.int32)]


@CASES.peer_of(
    "semblance of seismic velocities",
    semblance,
    lambda n=32, traces=60, velocities=64, samples=1501: seismic_gathers(n, traces, velocities, samples),
    small={"n": 2, "traces": 4, "velocities": 3, "samples": 9},
)
def _(gathers, moveouts):
    _, traces, samples = gathers.shape
    times = (moveouts + torch.arange(samples, device=gathers.device)).clamp(max=samples)
    sample = functional.pad(gathers, (0, 1))[:, torch.arange(traces, device=gathers.device)[:, None], times]
    return sample.sum(2) ** 2 / (traces * sample.square().sum(2) + 1e-3)
