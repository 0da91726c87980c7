"""Two passes that drop calls: those that nothing needs, and those that repeat an earlier one."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Mapping

from kgen.compiler.graph.splicing import copy_of
from kgen.ir.graph import Buffer, Call, Graph, View
from kgen.ir.tensor import has_effect


def drop_dead_calls(graph: Graph) -> None:
    """Drops the results that no later call reads, and then the calls that have no effect left."""
    read: set[Buffer] = set()
    kept = []
    for call in reversed(graph.calls):
        unread = [buffer for buffer in call.writes if buffer.role in ("scratch", "constant") and buffer not in read]
        if len(unread) == len(call.writes) and not checks_or_reports(call):
            continue
        dead = [buffer for buffer in unread if buffer in call.results]
        kept.append(copy_of(call, dropped=dead) if dead and not call.runner else call)
        read.update(kept[-1].reads)
    graph.calls = kept[::-1]


def checks_or_reports(call: Call) -> bool:
    """Whether a call has an assert or a print, which must run even if nothing reads its results."""
    return any(has_effect(node) and node.op != "store" for node in call.nodes)


def merge_equal_calls(graph: Graph) -> None:
    """Drops each call that repeats an earlier one on unchanged buffers. Its readers get that one's results."""
    updated = {buffer for call in graph.calls for buffer in call.updates}
    versions = Counter[Buffer]()
    known: dict[Hashable, Call] = {}
    renamed: dict[Buffer, Buffer] = {}
    kept = []
    for recorded in graph.calls:
        call = with_buffers(recorded, renamed)
        if not call.runner and len(set(call.views.values())) < len(call.views):
            call = copy_of(call)  # Equal views share a parameter.
        versions.update(call.updates)
        is_private = all(buffer.role == "scratch" and buffer not in updated for buffer in call.results)
        if is_private and not (call.updates or call.runner or checks_or_reports(call)):
            # As text, since 0.0 and -0.0 are equal numbers.
            args = (repr(arg) if isinstance(arg, float) else arg for arg in call.args)
            earlier = known.setdefault((call.function, *args, *(versions[buffer] for buffer in call.reads)), call)
            if earlier is not call:
                renamed.update(zip(call.results, earlier.results, strict=True))
                continue
        kept.append(call)
    graph.calls = kept


def with_buffers(call: Call, new: Mapping[Buffer, Buffer]) -> Call:
    """The call with each buffer that is a key of `new` replaced by another, which must hold the same bytes."""
    if new.keys().isdisjoint((*call.reads, *call.results)):
        return call
    args = tuple(
        dataclasses.replace(arg, buffer=new.get(arg.buffer, arg.buffer)) if isinstance(arg, View) else arg
        for arg in call.args
    )
    return dataclasses.replace(call, args=args, results=tuple(new.get(buffer, buffer) for buffer in call.results))
