"""Failed checks of data, debug prints, and the warning of a store that overflows."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from kgen.errors import BoundsError, Error, PrecisionWarning
from kgen.ir.nodes import Node, in_order
from kgen.ir.reports import MOST_PRINTS, Report, show_lines
from kgen.ir.tensor import shown_values, stored
from kgen.ir.types import f32
from kgen.runtime.oracle.reductions import reduce_all
from kgen.runtime.oracle.values import Dims, Value, apply, both, shape_of, windows
from kgen.source import is_library_file


def points_where(mask: Value | None, dims: Dims, shown: Sequence[Value]) -> Iterator[list[np.ndarray]]:
    """Yields some values at the points of `dims` where a mask holds, a window at a time, as a flat array for each."""
    for window in windows(dims, [*shown, mask] if mask else shown, {}):
        shape = shape_of(dims, window)
        chosen = np.broadcast_to(mask.along(dims, window) if mask else True, shape)
        if chosen.any():
            yield [np.broadcast_to(value.along(dims, window), shape)[chosen] for value in shown] or [chosen[chosen]]


class Reporter:
    """Carries out the `report` nodes of one run."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._numbers = {node: number for number, node in enumerate(nodes)}
        self._lines: list[tuple[int, Sequence[int], str]] = []
        self._count = 0

    def report(self, node: Node, dims: Dims, mask: Value | None, shown: list[Value], position: list[Value]) -> None:
        """Reports each point of `dims` where the mask holds. `position` has the index along each of the node's axes."""
        kind, names = node.attrs["kind"], tuple(axis.name for axis in in_order(node.axes))
        report = Report(kind, node.attrs["message"], tuple(x.dtype for x in shown_values(node)), names)
        for columns in points_where(mask, dims, [*shown, *position]):
            self._count += len(columns[0]) if kind == "print" else 0
            room = MOST_PRINTS - len(self._lines) if kind == "print" else 1
            for row in zip(*(column[:room].tolist() for column in columns), strict=True):
                place = row[len(shown) :]
                text = report.spell(row[: len(shown)], place)
                if kind != "print":
                    raise (BoundsError if kind == "bounds" else Error)(text, node.at, node.attrs.get("remedy"))
                self._lines.append((self._numbers[node], place, text))

    def flush(self) -> None:
        """Prints the lines."""
        show_lines(self._lines, self._count)


def rounded_value(store: Node) -> Node | None:
    """Gives the f32 that a user's store rounds to a narrow float, or None if it rounds none."""
    value = stored(store)[0]
    rounds = value.op == "cast" and value.dtype.kind == "f" and value.dtype != f32 and value.args[0].type == f32
    return value.args[0] if rounds and store.at and not is_library_file(store.at.file) else None


def check_rounding(store: Node, exact: Value, rounded: Value, mask: Value | None) -> None:
    """Warns if a store has turned a finite value into an infinity."""
    overflows = both(mask, apply(lambda before, after: np.isfinite(before) & np.isinf(after), bool, exact, rounded))
    if overflows and reduce_all("any", overflows):
        warn_of_overflow(store)


def warn_of_overflow(store: Node) -> None:
    tensor, at = store.attrs["tensor"], store.at
    if at and not is_library_file(at.file):
        message = f"a finite value is too large for the {tensor.dtype} of {tensor.name}, and is stored as an infinity"
        warnings.warn_explicit(message, PrecisionWarning, at.file, at.line, registry=_warned.setdefault(at.file, {}))


_warned: dict[str, dict[str | tuple[str, type[Warning], int], int]] = {}
"""For each file, the record by which Python gives a warning once for each line."""
