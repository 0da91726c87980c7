"""Sound, radio and sensors."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import below, f16, f32, uniform
from benchmarks.fields import field_table

CASES = field_table()


@kg.kernel
def fir(x, taps):
    c, k = kg.axes(2)
    t = kg.arange(x.shape[1] - taps.shape[0] + 1)
    return kg.sum(x[c, t + k] * taps[k], over=k).order(c, t)


@CASES.peer_of("FIR filter of 127 taps", fir, lambda n=2**19, k=127: [f32(64, n), f32(k)], small={"n": 40, "k": 9})
def _(x, taps):
    return functional.conv1d(x[:, None], taps[None, None])[:, 0]


@kg.kernel
def beamform(signal, steering):
    beam, t, sensor = kg.axes(3)
    (a, b), (c, d) = ((z[outer, sensor, part] for part in (0, 1)) for z, outer in ((signal, t), (steering, beam)))
    real, imaginary = kg.sum(a * c - b * d, over=sensor), kg.sum(a * d + b * c, over=sensor)
    return (real * real + imaginary * imaginary).order(beam, t)


@CASES.peer_of(
    "beamforming, complex", beamform, lambda n=16384, k=256: [f32(n, k, 2), f32(n // 16, k, 2)], small={"n": 32, "k": 5}
)
def _(signal, steering):
    (a, b), (c, d) = signal.unbind(-1), steering.unbind(-1)
    return (c @ a.T - d @ b.T) ** 2 + (d @ a.T + c @ b.T) ** 2


@kg.kernel
def predict_covariances(p, f):
    b, i, j, k, m = kg.axes(5)
    return kg.sum(kg.sum(f[b, i, k] * p[b, k, m], over=k) * f[b, j, m], over=m).order(b, i, j)


@CASES.peer_of(
    "Kalman filters' 6x6 covariances", predict_covariances, lambda n=10**6: [f32(n, 6, 6)] * 2, small={"n": 5}
)
def _(p, f):
    return f @ p @ f.mT


@kg.kernel
def log_mel(spectrum, filters):
    clip, frame, frequency, band = kg.axes(4)
    power = spectrum[clip, frame, frequency, 0] ** 2 + spectrum[clip, frame, frequency, 1] ** 2
    return kg.log(kg.sum(power * kg.abs(filters[band, frequency]), over=frequency) + 1e-6).order(clip, band, frame)


@CASES.peer_of(
    "log-mel spectrograms",
    log_mel,
    lambda clips=32, frames=3000, bins=201: [f32(clips, frames, bins, 2), f32(80, bins)],
    small={"clips": 2, "frames": 5, "bins": 9},
)
def _(spectrum, filters):
    return (filters.abs() @ (spectrum**2).sum(3).mT + 1e-6).log()


@kg.kernel
def haar_step(signal):
    row, i, half = kg.arange(signal.shape[0]), kg.arange(signal.shape[1] // 2), kg.arange(2)
    even, odd = signal[row, 2 * i], signal[row, 2 * i + 1]
    return (kg.where(half == 0, even + odd, even - odd) / 2).astype(signal.dtype).order(row, (half, i))


@CASES.peer_of(
    "a step of a wavelet transform, f16",
    haar_step,
    lambda rows=1000, n=44_100: [f16(rows, 2 * n)],
    small={"rows": 2, "n": 5},
)
def _(signal):
    even, odd = signal[:, ::2], signal[:, 1::2]
    return torch.cat([even + odd, even - odd], 1) / 2


@kg.kernel
def cfar(power):
    sweep, cell = kg.axes(2)
    t = kg.arange(12)
    around = power.get(sweep, cell - 3 - t, fill=0) ** 2 + power.get(sweep, cell + 3 + t, fill=0) ** 2
    return (power[sweep, cell] ** 2 - kg.mean(around, over=t)).order(sweep, cell)


@CASES.peer_of(
    "a radar's detector", cfar, lambda sweeps=8192, cells=4000: [f32(sweeps, cells)], small={"sweeps": 2, "cells": 33}
)
def _(power):
    means = (functional.pad(power, (14, 14)) ** 2).unfold(1, 12, 1).mean(2)
    return power**2 - means[:, : power.shape[1]] - means[:, 17:]


@kg.kernel
def overlap_add(frames, window):
    clip, frame, t = kg.axes(3)
    sound = kg.zeros((frames.shape[0], (frames.shape[1] - 1) * 160 + frames.shape[2]), kg.f32)
    sound[clip, frame * 160 + t] += frames[clip, frame, t] * window[t]
    return sound


@CASES.peer_of(
    "overlapping frames added into sound",
    overlap_add,
    lambda clips=48, frames=3001: [f32(clips, frames, 400), f32(400)],
    small={"clips": 2, "frames": 4},
)
def _(frames, window):
    length = (frames.shape[1] - 1) * 160 + 400
    return functional.fold((frames * window).mT, (1, length), (1, 400), stride=(1, 160)).flatten(1)


@kg.kernel
def fill_forward(readings, quality):
    t, sensor = kg.axes(2)
    latest = kg.cummax(kg.where(quality[t, sensor] > 0, t, 0), over=t)
    return readings[latest, sensor].order(t, sensor)


@CASES.peer_of(
    "filling the gaps in sensors' readings",
    fill_forward,
    lambda t=1440, sensors=20_011: [f32(t, sensors), below(3, t, sensors, dtype=np.uint8)],
    small={"t": 11, "sensors": 3},
)
def _(readings, quality):
    t = torch.arange(len(readings), device=readings.device)[:, None]
    return readings.gather(0, torch.where(quality > 0, t, 0).cummax(0).values)


@kg.kernel
def decode_adpcm(packets, starts, steps):
    (packet,) = kg.axes(1)
    sound = kg.empty((packets.shape[0], 2 * packets.shape[1]), kg.f32)
    level, index = 0, starts[packet]
    for t in range(2 * packets.shape[1]):
        code = packets[packet, t // 2].astype(kg.i32) >> 4 * (t % 2) & 15
        change = (2 * (code & 7) + 1) * steps[index] >> 3
        level = kg.clip(level + (-change if code >= 8 else change), -32768, 32767)
        index = kg.clip(index + (2 * (code & 3) + 2 if code & 4 != 0 else -1), 0, 88)
        sound[packet, t] = level / 32768
    return sound


@CASES.peer_of(
    "decoding packets of ADPCM sound",
    decode_adpcm,
    lambda n=2 * 10**6: [below(256, n, 8, dtype=np.uint8), below(89, n), np.geomspace(7, 32767, 89).astype(np.int32)],
    small={"n": 5},
)
def _(packets, starts, steps):
    level, index, sound = 0, starts, []
    for t in range(2 * packets.shape[1]):
        code = packets[:, t // 2].int() >> 4 * (t % 2) & 15
        change = (2 * (code & 7) + 1) * steps[index] >> 3
        level = (level + torch.where(code >= 8, -change, change)).clamp(-32768, 32767)
        index = (index + torch.where(code & 4 != 0, 2 * (code & 3) + 2, -1)).clamp(0, 88)
        sound.append(level / 32768)
    return torch.stack(sound, 1)


WINDOW = 50


@kg.kernel
def matrix_profile(series):
    i, j, t = kg.arange(series.shape[0] - WINDOW + 1), kg.arange(series.shape[0] - WINDOW + 1), kg.arange(WINDOW)

    def standard(start):
        centred = series[start + t] - kg.mean(series[start + t], over=t)
        return centred * kg.rsqrt(kg.sum(centred**2, over=t))

    likeness = kg.where(kg.abs(i - j) > WINDOW // 4, kg.sum(standard(i) * standard(j), over=t), -1)
    return kg.sqrt(2 * WINDOW * (1 - kg.max(likeness, over=j))).order(i)


@CASES.peer_of("the matrix profile of a series", matrix_profile, lambda n=12_000: [f32(n)], small={"n": 80})
def _(series):
    windows = series.unfold(0, WINDOW, 1)
    standard = functional.normalize(windows - windows.mean(1, keepdim=True))
    i = torch.arange(len(windows), device=series.device, dtype=torch.int32)
    likeness = torch.where((i[:, None] - i).abs() > WINDOW // 4, standard @ standard.T, -1)
    return (2 * WINDOW * (1 - likeness.amax(1))).sqrt()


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
def regulate_lengths(phonemes, durations, positions):
    """Repeats each phoneme's features for as many frames as it lasts, and adds the frames' positions."""
    n, phoneme, frame, c = kg.axes(4)
    spoken = kg.sum(kg.cumsum(durations[n, phoneme], over=phoneme) <= frame, over=phoneme)
    return (phonemes.get(n, spoken, c, fill=0) + positions[frame, c]).order(n, frame, c)


@CASES.peer_of(
    "stretching phonemes into frames of speech",
    regulate_lengths,
    lambda n=256, phonemes=150, frames=870, c=384: [f32(n, phonemes, c), below(12, n, phonemes), f32(frames, c)],
    small={"n": 2, "phonemes": 3, "frames": 19, "c": 4},
)
def _(phonemes, durations, positions):
    frames = torch.arange(len(positions), device=positions.device).repeat(len(phonemes), 1)
    spoken = torch.searchsorted(durations.cumsum(1), frames, right=True)
    return functional.pad(phonemes, (0, 0, 0, 1)).take_along_dim(spoken[..., None], 1) + positions


@kg.kernel
def skewness(x):
    n, c, t = kg.axes(3)
    d = x[n, t, c] - kg.mean(x[n, t, c], over=t)
    return (kg.mean(d**3, over=t) / kg.mean(d**2, over=t) ** 1.5).order(n, c)


@CASES.peer_of(
    "skewness of a sensor's three channels",
    skewness,
    lambda n=5000, t=3000: [uniform(0, 1, n, t, 3) ** 2],
    small={"n": 3, "t": 9},
)
def _(x):
    d = x - x.mean(1, keepdim=True)
    return (d**3).mean(1) / (d**2).mean(1) ** 1.5
