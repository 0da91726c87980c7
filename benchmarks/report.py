"""The benchmark's results as Markdown tables."""

from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.measure import rate

Row = dict[str, Any]


def _table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    filled = [column for column in zip(columns, ["---"] * len(columns), *rows, strict=True) if any(column[2:])]
    lines = [f"| {' | '.join(cells)} |" for cells in zip(*filled, strict=True)]
    return f"### {title}\n\n" + "\n".join(lines) if lines[2:] else ""


def peer_seconds(row: Row) -> float:
    """The time of the faster of PyTorch's two modes."""
    return min(peer["seconds"] for peer in row["peers"].values())


def _peer(row: Row) -> str:
    """The peer's speed, or else its time. A star says that `torch.compile` was the faster."""
    seconds = peer_seconds(row)
    star = "" if seconds == row["peers"]["eager"]["seconds"] else " *"
    if not row["unit"]:
        return f"{seconds * 1e6:,.0f} µs{star}"
    return f"{rate(row['amount'], row['unit'], seconds):,.{0 if row['unit'] == 'GB/s' else 1}f} {row['unit']}{star}"


def _ratio(row: Row, route: str, label: str) -> str:
    """The ratio to the peer's speed, in bold where it is short of its target."""
    if label not in row.get(route, ()):
        return ""
    ratio = round(peer_seconds(row) / row[route][label]["seconds"], 2)
    # The targets of the tuned shapes are ratios to eager PyTorch. Several would be past the memory's speed otherwise.
    rival = row["peers"]["eager"]["seconds"] if row["table"] == "tuned" else peer_seconds(row)
    is_short = round(rival / row[route][label]["seconds"], 2) < row["targets"].get(route, 0)
    text = f"**{ratio:.2f}**" if is_short else f"{ratio:.2f}"
    return f"{text}, warned" if row[route]["warned"] else text


def _tuned(row: Row, routes: list[str]) -> list[str]:
    cells = [row["name"], _peer(row)]
    for route in routes:
        cells += [_ratio(row, route, "literal"), _ratio(row, route, "op")]
    last = row.get(routes[-1], {})
    for label in "uniform", "tuned":
        cells.append(f"{last['literal']['seconds'] / last[label]['seconds']:.2f}" if label in last else "")
    return [*cells, f"{peer_seconds(row) / row['tinygrad']:.2f}" if row.get("tinygrad") else "", _memory(row, routes)]


def _plain(row: Row, routes: list[str]) -> list[str]:
    ratios = [_ratio(row, route, "op") for route in routes]
    return [row["name"], _peer(row), str(row["targets"].get(routes[-1], "")), *ratios, _memory(row, routes)]


def _memory(row: Row, routes: list[str]) -> str:
    return f"{max((row[route]['extra_bytes'] for route in routes if route in row), default=0) / 2**20:.0f}"


def tables(found: dict[str, Any], routes: list[str]) -> str:
    """All results as Markdown. A column with no entry is left out."""
    parts = [f"{found['card']}, PyTorch {found['torch']}. Ratios are to the speed of the peer."]
    done = [row for row in found["cases"] if "failure" not in row]
    for table in dict.fromkeys(row["table"] for row in done):
        rows = [row for row in done if row["table"] == table]
        if table == "tuned":
            each = [f"{route} {column}" for route in routes for column in ("formula", "op")]
            columns = ["work", "peer", *each, "uniform", "tuned", "tinygrad", "MiB"]
            parts.append(_table(table, columns, (_tuned(row, routes) for row in rows)))
        else:
            parts.append(
                _table(table, ["work", "peer", "target", *routes, "MiB"], (_plain(row, routes) for row in rows))
            )
    measured = ([name, f"{figure:.1f} {unit}", target] for name, figure, unit, target in found["overheads"])
    parts.append(_table("overheads", ["overhead", "measured", "target"], measured))
    failed = ([row["name"], row["failure"]] for row in found["cases"] if "failure" in row)
    parts.append(_table("failures", ["work", "cause"], failed))
    return "\n\n".join(filter(None, parts))
