"""Draws kernels against a device's peaks, as an SVG picture with logarithmic axes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 720, 460
_LEFT, _RIGHT, _TOP, _BOTTOM = 96, 696, 48, 404
"""The edges of the plot, in pixels."""
_LINE_HEIGHT, _LABEL_WIDTH = 14, 100
"""The room that a kernel's name is taken to need."""
_MARGIN = 1.5
"""An axis goes on past its extreme values by at least this factor."""
_PREFIXES = ("", "k", "M", "G", "T", "P")


class Point(NamedTuple):
    """One kernel's place in the picture."""

    name: str
    intensity: float
    """FLOPs a byte."""
    rate: float
    """FLOPs a second."""


def scaled(value: float, unit: str) -> str:
    """A quantity with three digits and a decimal prefix, such as 4.33 TB/s."""
    value = float(f"{value:.3g}")
    power = min(max(int(math.log10(value)) // 3, 0), len(_PREFIXES) - 1) if value > 0 else 0
    return f"{value / 1000**power:.3g} {_PREFIXES[power]}{unit}"


class _Scale:
    """A logarithmic axis, which maps the whole decades around `values` to the pixels from `start` to `end`."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        first, last = math.floor(math.log10(min(values) / _MARGIN)), math.ceil(math.log10(max(values) * _MARGIN))
        self.decades = range(first, last + 1)
        self.low, self.high = 10.0**first, 10.0**last
        self._start, self._end = start, end

    def __call__(self, value: float) -> float:
        share = math.log10(value / self.low) / (len(self.decades) - 1)
        return round(self._start + share * (self._end - self._start), 1)


def draw(title: str, bandwidth: float, peaks: Mapping[str, float], points: Sequence[Point]) -> str:
    """The picture, as SVG text. `peaks` are FLOPs a second, by name. A kernel with no FLOPs is left out."""
    points = [point for point in points if point.intensity > 0 and point.rate > 0]
    # A ridge is the intensity at which memory and arithmetic take equally long. Both sides of each are shown.
    ridges = [peak / bandwidth for peak in peaks.values()]
    x = _Scale([min(ridges) / 10, max(ridges) * 4, *(point.intensity for point in points)], _LEFT, _RIGHT)
    y = _Scale([x.low * bandwidth, *peaks.values(), *(point.rate for point in points)], _BOTTOM, _TOP)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" height="{_HEIGHT}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        _text(_LEFT, _TOP - 20, title, 'font-size="15"'),
        *_grid(x, y),
    ]
    for name, peak in peaks.items():
        corners = (x.low, x.low * bandwidth), (peak / bandwidth, peak), (x.high, peak)
        path = " ".join(f"{x(intensity)},{y(rate)}" for intensity, rate in corners)
        lines.append(f'<polyline points="{path}" fill="none" stroke="#1f5fa8" stroke-width="2"/>')
        lines.append(_text(_RIGHT - 4, y(peak) - 6, f"{name}: {scaled(peak, 'FLOP/s')}", 'text-anchor="end"'))
    start = _LEFT + 12, y(x.low * bandwidth) - 12
    slope = math.degrees(math.atan2(y(10) - y(1), x(10) - x(1)))
    turn = f'transform="rotate({slope:.1f} {start[0]} {start[1]:.1f})"'
    lines += [_text(*start, f"memory: {scaled(bandwidth, 'B/s')}", turn), *_marks(points, x, y), "</svg>"]
    return "\n".join(lines) + "\n"


def _grid(x: _Scale, y: _Scale) -> Iterator[str]:
    """The lines and labels of both axes."""
    for value in (10.0**decade for decade in x.decades):
        yield f'<path d="M{x(value)} {_TOP}V{_BOTTOM}" stroke="#ddd"/>'
        yield _text(x(value), _BOTTOM + 18, f"{value:g}", 'text-anchor="middle"')
    for value in (10.0**decade for decade in y.decades):
        yield f'<path d="M{_LEFT} {y(value)}H{_RIGHT}" stroke="#ddd"/>'
        yield _text(_LEFT - 6, y(value) + 4, scaled(value, "FLOP/s"), 'text-anchor="end"')
    yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 42, "FLOPs a byte", 'text-anchor="middle"')


def _marks(points: Sequence[Point], x: _Scale, y: _Scale) -> Iterator[str]:
    """A dot and a name for each kernel. A name moves down until it is clear of those above it."""
    labels: list[tuple[float, float]] = []
    for point in sorted(points, key=lambda point: -point.rate):
        across, down = x(point.intensity), y(point.rate)
        yield f'<circle cx="{across}" cy="{down}" r="4" fill="#c8401e"/>'
        for other, height in labels:
            if abs(other - across) < _LABEL_WIDTH and abs(height - down) < _LINE_HEIGHT:
                down = height + _LINE_HEIGHT
        labels.append((across, down))
        gap, anchor = (-8, 'text-anchor="end"') if across > _RIGHT - _LABEL_WIDTH else (8, "")
        yield _text(across + gap, down + 12, point.name, anchor)


def _text(x: float, y: float, text: str, attributes: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(text)}</text>'
