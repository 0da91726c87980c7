"""Finds the work that depends on weights alone, such as a batch norm's scale, so that it is done only once.

`mark_constants` runs before fusion, so that such work is not fused into calls that run every time. `hoist_constants`
runs last, and moves it to the graph's setup.
"""

from collections import Counter, defaultdict

from kgen.compiler.graph.drop_calls import checks_or_reports
from kgen.compiler.graph.join_parts import joined
from kgen.ir.graph import Buffer, Call, Graph, RunTimeScalar

_MOST_JOINED_OPERANDS = 6
"""The most operands of a joined constant. With the result and the flag, they take WebGPU's eight bindings."""


def mark_constants(graph: Graph) -> None:
    """Gives the role "constant" to each buffer that is made from weights alone.

    A graph with no arguments and no state is left to do all of its work in every run.
    """
    if not any(buffer.role in ("argument", "state") for call in graph.calls for buffer in call.reads):
        return
    updates = Counter(buffer for call in graph.calls for buffer in call.updates)
    users: dict[Buffer, list[Call]] = defaultdict(list)
    replaced: dict[Call, Call | None] = {}
    for call in graph.calls:
        for buffer in (*call.reads, *call.results):
            users[buffer].append(call)
        if _is_fixed(call) and all(buffer.role == "scratch" and not updates[buffer] for buffer in call.results):
            for buffer in call.results:
                buffer.role = "constant"
        for buffer in call.updates:
            parts = users[buffer]
            if len(parts) == updates[buffer] and (whole := _joined_constant(parts, buffer)):
                replaced |= dict.fromkeys(parts) | {call: whole}
                buffer.role = "constant"
    graph.calls = [new for call in graph.calls if (new := replaced.get(call, call))]


def _is_fixed(call: Call) -> bool:
    """Whether a call gives the same results in every run, and does nothing else."""
    varies = call.symbols or any(isinstance(arg, RunTimeScalar) for arg in call.args)
    reads_weights = all(buffer.role in ("weight", "constant") for buffer in call.reads)
    return reads_weights and not (varies or call.updates or call.runner or checks_or_reports(call))


def _joined_constant(parts: list[Call], buffer: Buffer) -> Call | None:
    """One call that fills a buffer from weights in place of `parts`, as for `concatenate([w1, w2])`, or None."""
    operands = {each for part in parts for each in part.reads} - {buffer}
    if buffer.role != "scratch" or any(each.role not in ("weight", "constant") for each in operands):
        return None
    whole = joined(parts, buffer)
    return whole if whole and _is_fixed(whole) and len(whole.views) <= _MOST_JOINED_OPERANDS else None


def is_constant(call: Call) -> bool:
    """Whether a call makes a constant."""
    return any(buffer.role == "constant" for buffer in call.results)


def hoist_constants(graph: Graph) -> None:
    """Moves the calls that make constants to the setup. A buffer that only the setup reads becomes scratch again."""
    graph.setup = [call for call in graph.calls if is_constant(call)]
    graph.calls = [call for call in graph.calls if not is_constant(call)]
    kept = {buffer for call in graph.calls for buffer in call.reads}
    for call in graph.setup:
        for buffer in call.results:
            buffer.role = "constant" if buffer in kept else "scratch"
