"""Finds the work that depends on weights alone, such as a batch norm's scale, so that it is done once."""

from kgen.compiler.graph.drop_calls import checks_or_reports
from kgen.ir.graph import Call, Graph, RunTimeScalar


def mark_constants(graph: Graph) -> None:
    """Gives the role "constant" to what such calls make. A graph that takes nothing is left to do all its work."""
    updated = {buffer for call in graph.calls for buffer in call.updates}
    if not any(buffer.role in ("argument", "state") for call in graph.calls for buffer in call.reads):
        return
    for call in graph.calls:
        is_private = all(buffer.role == "scratch" and buffer not in updated for buffer in call.results)
        is_fixed = not call.symbols and not any(isinstance(arg, RunTimeScalar) for arg in call.args)
        reads_weights = all(buffer.role in ("weight", "constant") for buffer in call.reads)
        if is_private and is_fixed and reads_weights and not (call.updates or call.runner or checks_or_reports(call)):
            for buffer in call.results:
                buffer.role = "constant"


def is_constant(call: Call) -> bool:
    return any(buffer.role == "constant" for buffer in call.results)


def hoist_constants(graph: Graph) -> None:
    """Moves the marked calls to the setup. What only the setup reads need not be kept, and becomes scratch again."""
    graph.setup = [call for call in graph.calls if is_constant(call)]
    graph.calls = [call for call in graph.calls if not is_constant(call)]
    kept = {buffer for call in graph.calls for buffer in call.reads}
    for call in graph.setup:
        for buffer in call.results:
            buffer.role = "constant" if buffer in kept else "scratch"
