"""Orders the workgroups of a large product, so that those which run at once share their operands.

Row by row, each row of tiles reads the whole of the right operand. If the cache cannot hold that, every row fetches it
from memory again. So the rows are grouped into **bands**, and the workgroups of a band go down its columns:

    row by row      0  1  2  3        in bands of two      0  2  4  6
                    4  5  6  7                             1  3  5  7
                    8  9 10 11                             8 10 12 14

The right operand is then fetched once for each band. Where the last band is short, its spare workgroups exit at once.
"""

from collections.abc import Mapping
from typing import NamedTuple

from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.scheduling.dims import Dim
from kgen.ir.index import Expr
from kgen.ir.tensor import Tensor
from kgen.ir.types import divide_up


class Band(NamedTuple):
    """The dimension whose tiles are grouped, and how many make a band. The default is the order row by row."""

    rows: Dim | None = None
    height: int = 1


def find_band(state: PlanningState, stage: Stage, counts: Mapping[Dim, Expr]) -> Band:
    """The band of a grid that has `counts` tiles along each dimension, from the outermost in."""
    wide = [dim for dim, count in counts.items() if count != 1]
    # A section is a run of workgroups that binds little memory, which relies on the order row by row.
    if len(wide) < 2 or state.sectioned or any(dim.extent is None for dim in wide[-2:]):
        return Band()
    rows, columns = wide[-2:]
    if not stage.singles.isdisjoint(rows.axes):  # Each row then has a range of its own, and reads other data.
        return Band()
    down, across = state.typical(counts[rows]), state.typical(counts[columns])
    most = state.sizes.band_height
    room = state.sizes.banded_cache_share * state.machine.cache_bytes
    if down < 2 or across <= most or _reread_bytes(state, stage, rows, columns) <= room:
        return Band()
    return Band(rows, divide_up(down, divide_up(down, most)))


def _reread_bytes(state: PlanningState, stage: Stage, rows: Dim, columns: Dim) -> int:
    """The bytes that the loops of one row of tiles read, and that those of the next row read again."""
    outer = stage.grid - set(columns.axes)
    reread: dict[Tensor, int] = {}
    for node in stage.nodes:
        is_shared = node.axes.isdisjoint(rows.axes) and not node.axes.isdisjoint(columns.axes)
        if node.op == "load" and is_shared and not node.axes <= stage.grid:
            tensor = node.attrs["tensor"]
            read = state.points(node.axes - outer) * tensor.dtype.itemsize
            reread[tensor] = min(reread.get(tensor, 0) + read, state.placement[tensor].typical_bytes)
    return sum(reread.values())
