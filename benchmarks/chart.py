"""Draws the table of tuned shapes as an SVG bar chart.

python -m benchmarks.chart benchmark.json > docs/performance.svg
"""

import json
import sys
from html import escape
from pathlib import Path
from typing import Any

from benchmarks.report import peer_seconds

_COLOURS = {"vulkan": "#b5362a", "wgpu": "#2f6fb0", "tinygrad": "#999999"}
_LEFT, _TOP, _UNIT, _ROW, _BAR = 310, 50, 220, 32, 8


def _ratios(row: dict[str, Any]) -> dict[str, float]:
    times = {route: row[route]["op"]["seconds"] for route in ("vulkan", "wgpu") if route in row}
    return {
        name: peer_seconds(row) / time for name, time in (times | {"tinygrad": row.get("tinygrad")}).items() if time
    }


def chart(found: dict[str, Any]) -> str:
    rows = [row for row in found["cases"] if row["table"] == "tuned"]
    width, height = _LEFT + 2.2 * _UNIT, _TOP + _ROW * len(rows) + 20
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:.0f} {height}" font-family="sans-serif" '
        'font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="20" font-size="14">Ratio to PyTorch at its faster, {escape(found["card"])}</text>',
    ]
    drawn = {name: colour for name, colour in _COLOURS.items() if any(name in _ratios(row) for row in rows)}
    for n, (name, colour) in enumerate(drawn.items()):
        label = name if name == "tinygrad" else f"kgen, {name}"
        parts.append(f'<text x="{_LEFT + 110 * n}" y="40" fill="{colour}">&#9632; {label}</text>')
    for ratio in range(3):
        x, colour = _LEFT + ratio * _UNIT, "black" if ratio == 1 else "#dddddd"
        parts.append(f'<path d="M{x} {_TOP}V{height - 20}" stroke="{colour}"/>')
        parts.append(f'<text x="{x}" y="{height - 6}" text-anchor="middle">{ratio}</text>')
    for n, row in enumerate(rows):
        top = _TOP + n * _ROW
        parts.append(f'<text x="{_LEFT - 8}" y="{top + 17}" text-anchor="end">{escape(row["name"])}</text>')
        for name, ratio in _ratios(row).items():
            y = top + _BAR * list(_COLOURS).index(name)
            parts.append(
                f'<rect x="{_LEFT}" y="{y}" width="{ratio * _UNIT:.1f}" height="{_BAR}" fill="{_COLOURS[name]}"/>'
            )
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    print(chart(json.loads(Path(sys.argv[1]).read_text())))
