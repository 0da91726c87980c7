"""The benchmark's results as Markdown tables."""

from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.measure import rate

Row = dict[str, Any]


def _table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (columns, ["---"] * len(columns), *rows)]
    return f"### {title}\n\n" + "\n".join(lines) if lines[2:] else ""


def _speed(row: Row) -> str:
    figure = rate(row["amount"], row["unit"], row["torch"])
    return f"{figure:,.{0 if row['unit'] == 'GB/s' else 1}f} {row['unit']}"


def _ratio(row: Row, route: str, label: str) -> str:
    """To PyTorch's speed, in bold where it is short of its target."""
    if label not in row.get(route, ()):
        return ""
    ratio = round(row["torch"] / row[route][label]["seconds"], 2)
    return f"**{ratio:.2f}**" if ratio < row["targets"].get(route, 0) else f"{ratio:.2f}"


def _targeted(row: Row, routes: list[str]) -> list[str]:
    cells = [row["name"], _speed(row), f"{row['torch'] / row['tinygrad']:.2f}" if row.get("tinygrad") else ""]
    for route in routes:
        cells += [str(row["targets"].get(route, "")), _ratio(row, route, "literal"), _ratio(row, route, "op")]
    last = row.get(routes[-1], {})
    for label in "uniform", "tuned":
        cells.append(f"{last['literal']['seconds'] / last[label]['seconds']:.2f}" if label in last else "")
    return [*cells, _memory(row, routes)]


def _memory(row: Row, routes: list[str]) -> str:
    return f"{max((row[route]['extra_bytes'] for route in routes if route in row), default=0) / 2**20:.0f}"


def tables(found: dict[str, Any], routes: list[str]) -> str:
    each = [f"{route} {column}" for route in routes for column in ("target", "formula", "op")]
    parts = [
        f"{found['card']}, PyTorch {found['torch']}. Ratios are to PyTorch's speed.",
        _table(
            "Rows with targets",
            ["work", "PyTorch", "tinygrad", *each, "uniform", "tuned", "MiB"],
            (_targeted(row, routes) for row in found["cases"] if row["targets"]),
        ),
        _table(
            "Nearby shapes",
            ["work", "PyTorch", *routes, "MiB"],
            (
                [row["name"], _speed(row), *(_ratio(row, route, "op") for route in routes), _memory(row, routes)]
                for row in found["cases"]
                if not row["targets"]
            ),
        ),
        _table(
            "Overheads",
            ["overhead", "measured", "target"],
            ([name, f"{figure:.1f} {unit}", target] for name, figure, unit, target in found["overheads"]),
        ),
    ]
    return "\n\n".join(filter(None, parts))
