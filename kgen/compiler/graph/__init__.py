"""Rewrites a graph of kernel calls (`ir/graph.py`): drops, fuses and lays out calls, and shares their buffers.

`optimise` lists the passes in order. `assign_buffers.py` runs later, once the calls are compiled and their sizes are
known. Nothing here touches an array or a device. `splicing.py` is the tool with which every pass builds a new call.
"""

from kgen.compiler.faults import reporting_faults
from kgen.compiler.graph.drop_calls import drop_dead_calls, merge_equal_calls, with_buffers
from kgen.compiler.graph.fuse import Estimator, fuse
from kgen.compiler.graph.hoist_constants import hoist_constants, mark_constants
from kgen.compiler.graph.lay_out import lay_out
from kgen.compiler.graph.rename_overwrites import rename_overwrites
from kgen.compiler.graph.restore_rank import restore_rank
from kgen.ir.graph import Buffer, Graph
from kgen.ir.target import Target


@reporting_faults
def optimise(graph: Graph, target: Target, estimate: Estimator, keeps_constants: bool = True) -> Graph:
    """Gives a faster graph that has the same effect on arguments, state and results. `graph` can still be run as it is.

    Each op still rounds to its own type, so only the order of a sum can change a result. With `keeps_constants`, work
    that depends on weights alone moves to the graph's setup. Without it, that work is done in every run, and the graph
    must have no weights.
    """
    # The passes change the shapes and roles of scratch buffers, so they work on copies.
    scratch = {buffer for call in graph.calls for buffer in call.writes if buffer.role == "scratch"}
    copies = {buffer: Buffer(buffer.dtype, buffer.shape) for buffer in scratch}
    graph = Graph([with_buffers(call, copies) for call in graph.calls], graph.typical)
    rename_overwrites(graph)
    merge_equal_calls(graph)
    drop_dead_calls(graph)
    restore_rank(graph)
    if keeps_constants:
        mark_constants(graph)
    fuse(graph, target, estimate)
    drop_dead_calls(graph)
    lay_out(graph, target)
    hoist_constants(graph)
    return graph
