"""The ninth round's kernels on images, sound and radio."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f16, f32, uniform

CASES = Table(usual_target=0.8, matrix_target=0.45)


@kg.kernel
def soft_bits(received, noise, constellation):
    """How much nearer each symbol is to a point that has a 0 at each bit than to one that has a 1."""
    symbol, point, part = kg.axes(3)
    bit = kg.arange(5)
    distance = kg.sum((received[symbol, part] - constellation[point, part]) ** 2, over=part)
    to_zero, to_one = (kg.min(kg.where(point >> bit & 1 == v, distance, kg.inf), over=point) for v in range(2))
    return ((to_one - to_zero) / noise[symbol]).order(symbol, bit)


@CASES.peer_of(
    "soft bits of a satellite's 32-point symbols",
    soft_bits,
    lambda n=2 * 10**6: [f32(n, 2), uniform(0.1, 0.5, n), f32(32, 2)],
    small={"n": 7},
)
def _(received, noise, constellation):
    distance = (received[:, None] - constellation).square().sum(2)
    nearest = torch.stack([distance.view(len(noise), -1, 2, 2**bit).amin((1, 3)) for bit in range(5)], 1)
    return (nearest[..., 1] - nearest[..., 0]) / noise[:, None]


@kg.kernel
def resample(sound, filters):
    """From 44.1 kHz to 48 kHz, with a filter for each of the 160 places at which a sample may fall."""
    clip, tap = kg.axes(2)
    t = kg.arange(sound.shape[1] // 147 * 160)
    near = sound.get(clip, t * 147 // 160 + tap - filters.shape[1] // 2, fill=0)
    return kg.sum(near / 32768 * filters[t * 147 % 160, tap], over=tap).order(clip, t)


@CASES.peer_of(
    "resampling 16-bit sound",
    resample,
    lambda clips=64, frames=3000, taps=32: [
        uniform(-30_000, 30_000, clips, 147 * frames).astype(np.int16),
        f32(160, taps, scale=0.2),
    ],
    small={"clips": 2, "frames": 2, "taps": 5},
)
def _(sound, filters):
    """As torchaudio does it: a strided convolution, with a channel for each place."""
    taps, place = filters.shape[1], torch.arange(160, device=sound.device)[:, None] * 147
    columns = place // 160 + torch.arange(taps, device=sound.device)
    bank = filters.new_zeros(160, 146 + taps).scatter(1, columns, filters[place[:, 0] % 160])
    padded = functional.pad(sound / 32768, (taps // 2, (taps - 1) // 2))
    return functional.conv1d(padded[:, None], bank[:, None], stride=147).mT.flatten(1)


@kg.kernel
def greedy_transcripts(logits):
    """CTC's best path, without its repeats and its blanks, which are token 0."""
    clip, frame, token = kg.axes(3)
    best = kg.argmax(logits[clip, frame, token], over=token).order(clip, frame)
    is_kept = (best[clip, frame] != 0) & (best[clip, frame] != best.get(clip, frame - 1, fill=0))
    text = kg.zeros(best.shape, kg.i32)
    kg.scatter(text, (clip, kg.cumsum(is_kept, over=frame) - 1), best[clip, frame], where=is_kept)
    return text, kg.sum(is_kept, over=frame).order(clip)


def speech_logits(clips: int, frames: int, tokens: int) -> np.ndarray:
    """More than half of the frames are blank."""
    logits = uniform(-4, 4, clips, frames, tokens)
    logits[..., 0] += 4.5
    return logits


@CASES.peer_of(
    "greedy transcripts of speech",
    greedy_transcripts,
    lambda clips=2048, frames=1499, tokens=29: [speech_logits(clips, frames, tokens)],
    small={"clips": 3, "frames": 20, "tokens": 4},
)
def _(logits):
    best = logits.argmax(2).int()
    is_kept = (best != 0) & (best != functional.pad(best[:, :-1], (1, 0)))
    text = best.new_zeros(len(best), best.shape[1] + 1).scatter(1, is_kept.cumsum(1) * is_kept, best)
    return text[:, 1:], is_kept.sum(1, dtype=torch.int32)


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


@kg.kernel
def halftone(page, screens):
    """A plate for each ink, at twice the page's resolution, with 32 dots in a word."""
    (ink,) = kg.axes(1)
    y, word, bit = kg.arange(2 * page.shape[0]), kg.arange(page.shape[1] // 16), kg.arange(32)
    x = 32 * word + bit
    is_inked = page[y // 2, x // 2, ink] > screens.get(ink, y, x, mode="wrap")
    return kg.sum(is_inked.astype(kg.i32) << bit, over=bit).order(ink, y, word)


@CASES.peer_of(
    "halftoning a page for a press",
    halftone,
    lambda h=3508, words=155, screen=60: [
        below(256, h, 16 * words, 4, dtype=np.uint8),
        below(255, 4, screen, screen, dtype=np.uint8),
    ],
    small={"h": 3, "words": 2, "screen": 5},
)
def _(page, screens):
    y, x = (torch.arange(2 * extent, device=page.device) for extent in page.shape[:2])
    levels = page.permute(2, 0, 1)[:, y[:, None] // 2, x // 2]
    is_inked = levels > screens[:, y[:, None] % screens.shape[1], x % screens.shape[2]]
    return (is_inked.unflatten(2, (-1, 32)).int() << x[:32].int()).sum(3, dtype=torch.int32)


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
def ring_correlations(a, b):
    """How well two half spectra of each particle agree at each distance from the origin."""
    n, y, x, part = kg.axes(4)
    count, side, rings, _ = a.shape
    ring = kg.round(kg.hypot(kg.minimum(y, side - y), x)).astype(kg.i32)
    sums = kg.zeros((3, count, rings), kg.f32)
    if ring < rings:
        for k, (p, q) in enumerate(((a, b), (a, a), (b, b))):
            sums[k, n, ring] += kg.sum(p[n, y, x, part] * q[n, y, x, part], over=part)
    return (sums[0, n, x] * kg.rsqrt(sums[1, n, x] * sums[2, n, x])).order(n, x)


@CASES.peer_of(
    "Fourier ring correlations in cryo-EM",
    ring_correlations,
    lambda n=600, side=256: [f32(n, side, side // 2 + 1, 2)] * 2,
    small={"n": 2, "side": 8},
)
def _(a, b):
    count, side, rings, _ = a.shape
    y = torch.arange(float(side), device=a.device)
    ring = torch.hypot(torch.minimum(y, side - y)[:, None], y[:rings]).round().long().clamp(max=rings)
    products = torch.stack([(p * q).sum(3) for p, q in ((a, b), (a, a), (b, b))]).flatten(2)
    sums = a.new_zeros(3, count, rings + 1).index_add(2, ring.flatten(), products)[..., :rings]
    return sums[0] * (sums[1] * sums[2]).rsqrt()
