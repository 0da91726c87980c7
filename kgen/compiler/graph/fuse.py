"""Fuses calls with the calls that make their operands, and then with those that share an operand.

`merges.py` builds a fused call, and this file decides which pairs to fuse. A pair must be able to run at one place in
the order of calls, fit the limits below, and pay. A whole model is never one function: groups stay small, so equal
layers still share a plan and a shader.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator

from kgen.compiler.graph.accesses import bare_axis, is_map, points, products
from kgen.compiler.graph.hoist_constants import is_constant
from kgen.compiler.graph.join_parts import MOST_PARTS, joined
from kgen.compiler.graph.merges import as_epilogue, as_prologue, as_siblings, loads_of, takes_a_part
from kgen.ir.graph import Buffer, Call, Graph
from kgen.ir.nodes import Axis, Node
from kgen.ir.target import Target
from kgen.ir.tensor import Scalar, has_effect, indices

Estimator = Callable[[Call], float]
"""Gives the seconds that a call takes by its plan's estimate, or infinity if it cannot be compiled."""

_MOST_NODES = 256
"""The most nodes in a fused function. A larger one takes long to compile, and saves little more."""
_MOST_TENSORS, _MOST_SCALARS = 10, 16
"""The most parameters of a fused function, which is about what fits in push constants."""
_MOST_REPEATED_POINTS = 1 << 26
"""Recomputing a value at more points than this costs far more than a dispatch, so it is not even estimated."""
_SEARCHED_SIBLINGS = 3
"""How many earlier readers of a buffer a call is tried with. The limit keeps the pass linear."""


def fuse(graph: Graph, target: Target, estimate: Estimator) -> None:
    """Fuses the calls of a graph, each again and again until nothing more fits.

    It needs `restore_rank` and `mark_constants` to have run. It may leave producers that nothing reads, for
    `drop_dead_calls`.
    """
    fuser = _Fuser(graph, target, estimate)
    for step in fuser.with_a_producer, fuser.with_a_sibling:
        for start in range(len(graph.calls)):
            place = start if start in fuser.order.calls else None
            while place is not None:
                place = step(place)
    graph.calls = [call for _, call in sorted(fuser.order.calls.items())]


class _Order:
    """The calls by their places, and for each buffer the sorted places of the calls that read it and that write it.

    A place is a call's original number. A fused call takes the place of one of its parts, so no place ever moves.
    """

    def __init__(self, calls: list[Call]) -> None:
        self.calls: dict[int, Call] = {}
        self.readers: dict[Buffer, list[int]] = defaultdict(list)
        self.writers: dict[Buffer, list[int]] = defaultdict(list)
        for place, call in enumerate(calls):
            self.put(place, call)

    def _lists(self, call: Call) -> list[list[int]]:
        """The lists of readers and of writers that a call belongs in."""
        return [self.readers[buffer] for buffer in call.reads] + [self.writers[buffer] for buffer in call.writes]

    def put(self, place: int, call: Call) -> None:
        self.calls[place] = call
        for places in self._lists(call):
            bisect.insort(places, place)

    def remove(self, place: int) -> None:
        for places in self._lists(self.calls.pop(place)):
            del places[bisect.bisect_left(places, place)]

    def keeps_operands(self, call: Call, first: int, last: int) -> bool:
        """Whether no call between two places writes what `call` reads."""
        return not any(_has_between(self.writers[buffer], first, last) for buffer in call.reads)

    def can_cross(self, call: Call, first: int, last: int) -> bool:
        """Whether `call` may run on either side of the calls between two places."""
        users = [places for buffer in call.writes for places in (self.readers[buffer], self.writers[buffer])]
        return self.keeps_operands(call, first, last) and not any(_has_between(each, first, last) for each in users)

    def meeting_place(self, first: int, last: int) -> int | None:
        """The place, `first` or `last`, at which the calls of both could run together. None if neither can move."""
        if self.can_cross(self.calls[last], first, last):
            return first
        return last if self.can_cross(self.calls[first], first, last) else None


def _has_between(places: list[int], first: int, last: int) -> bool:
    """Whether a sorted list has a place strictly between two others."""
    return bisect.bisect_right(places, first) < bisect.bisect_left(places, last)


class _Fuser:
    """Fuses calls.

    Each step tries the call at one place, and gives the place of the fused call, or None if nothing fits.
    """

    def __init__(self, graph: Graph, target: Target, estimate: Estimator) -> None:
        self._graph, self._estimate, self.order = graph, estimate, _Order(graph.calls)
        # One binding may be needed for the error flag.
        bindings = _MOST_TENSORS if "addresses" in target.features else target.limits.max_bindings - 1
        self._most_tensors = min(bindings, _MOST_TENSORS)

    def with_a_producer(self, last: int) -> int | None:
        """Fuses the call at `last` with one that makes an operand of it."""
        for first in self._producers(last):
            # A reduction stays as it is, and takes the consumer in. Pointwise work moves to where it is used.
            steps = [self._epilogue, self._prologue]
            if is_map(self.order.calls[first]):
                steps.reverse()
            for step in steps:
                if (place := step(first, last)) is not None:
                    return place
        return self._with_other_parts(last)

    def _with_other_parts(self, last: int) -> int | None:
        """Joins the calls that each fill a part of one buffer, if the call at `last` is the last of them.

        By then the other parts have been fused with their own producers.
        """
        order = self.order
        if len(updates := order.calls[last].updates) != 1 or updates[0].role not in ("scratch", "result"):
            return None
        places = order.writers[updates[0]].copy()
        if len(places) > MOST_PARTS or places[-1] != last or order.readers[updates[0]][: len(places)] != places:
            return None
        parts = [order.calls[place] for place in places]
        operands = [(place, buffer) for place in places for buffer in order.calls[place].reads if buffer not in updates]
        if any(_has_between(order.writers[buffer], place, last) for place, buffer in operands):
            return None
        whole = joined(parts, updates[0])
        if whole is None or not self._fits(whole) or not self._pays(whole, *parts):
            return None
        for place in places:
            order.remove(place)
        order.put(last, whole)
        return last

    def _producers(self, last: int) -> list[int]:
        """The places of the calls that make an operand which nothing overwrites, the latest first."""
        consumer, found = self.order.calls[last], set()
        for buffer in consumer.reads:
            writers = self.order.writers[buffer]
            if len(writers) == 1 and buffer in self.order.calls[writers[0]].results:
                found.add(writers[0])
        return sorted((first for first in found if self._may_merge(first, last)), reverse=True)

    def _may_merge(self, first: int, last: int) -> bool:
        """Whether the calls at two places could be one function, given their options, sizes, effects and writes."""
        a, b = self.order.calls[first], self.order.calls[last]
        # Hints name the axes of their own function, so that one may only take others in.
        if a.runner or b.runner or b.function.hints or a.function.fast_math != b.function.fast_math:
            return False
        if len(a.nodes) + len(b.nodes) > _MOST_NODES:
            return False
        if any(has_effect(node) and node.op not in ("store", "assert") for node in (*a.nodes, *b.nodes)):
            return False
        return {*a.reads, *a.results}.intersection(b.reads).isdisjoint((*a.updates, *b.updates))

    def _fits(self, call: Call) -> bool:
        """Whether a fused call is within the limits."""
        scalars = sum(isinstance(param, Scalar) for param in call.function.params)
        tensors = len(call.views) + len(call.results)
        return tensors <= self._most_tensors and scalars <= _MOST_SCALARS and len(call.nodes) <= _MOST_NODES

    def _private_results(self, first: int, last: int) -> list[Buffer]:
        """The results of the call at `first` that nothing uses but the call at `last`."""
        made = [buffer for buffer in self.order.calls[first].results if buffer.role in ("scratch", "constant")]
        return [buffer for buffer in made if self.order.readers[buffer] in ([], [last])]

    def _pays(self, fused: Call, *parts: Call) -> bool:
        """Whether a fused call is estimated to be faster than the calls that it replaces."""
        return self._estimate(fused) < sum(map(self._estimate, parts))

    def _replace(self, first: int, last: int, place: int, fused: Call) -> int:
        """Puts a fused call at `place` instead of the calls at `first` and `last`, and gives that place."""
        self.order.remove(first)
        self.order.remove(last)
        self.order.put(place, fused)
        return place

    def _epilogue(self, first: int, last: int) -> int | None:
        """Fuses the call at `last` into the one at `first`, as its epilogue.

        That always saves a dispatch and a read. So only an epilogue that transposes, or that takes a part, needs an
        estimate.
        """
        producer, consumer = self.order.calls[first], self.order.calls[last]
        place = self.order.meeting_place(first, last)
        if place is None or is_constant(producer) != is_constant(consumer):
            return None
        fused = as_epilogue(producer, consumer, self._private_results(first, last))
        if fused is None or not self._fits(fused):
            return None
        may_cost_more = takes_a_part(consumer, producer) or _transposes(consumer, producer)
        if may_cost_more and not self._pays(fused, producer, consumer):
            return None
        return self._replace(first, last, place, fused)

    def _prologue(self, first: int, last: int) -> int | None:
        """Fuses the call at `first` into the one at `last`, as its prologue.

        The producer stays if others read its results. It is then copied into the consumer only if it is cheap, which
        means that it reads at most half of the bytes that it makes.
        """
        graph, producer, consumer = self._graph, self.order.calls[first], self.order.calls[last]
        is_private = len(self._private_results(first, last)) == len(producer.results)
        is_cheap = is_map(producer) and 2 * _bytes_read(graph, producer) <= _bytes_made(graph, producer)
        is_movable = is_private and is_constant(producer) == is_constant(consumer)
        if producer.function.hints or not (is_movable or is_cheap):
            return None
        if not self.order.keeps_operands(producer, first, last):
            return None
        made = max(graph.size(buffer.shape) for buffer in producer.results)
        computed = sum(points(graph, _space_of(load, consumer)) for load in loads_of(consumer, producer))
        if computed > made and (computed > _MOST_REPEATED_POINTS or products(graph, consumer)):
            return None
        # Two products of one operand can run in one loop, as the halves of a gated layer do.
        is_beside = products(graph, consumer) and not set(producer.views.values()).isdisjoint(consumer.views.values())
        if products(graph, producer) and (computed > made or not (is_map(consumer) or is_beside)):
            return None
        fused = as_prologue(producer, consumer)
        if fused is None or not self._fits(fused):
            return None
        saved = [producer] if is_movable or (is_private and not is_constant(producer)) else []
        is_free = is_map(producer) and computed <= made
        if not is_free and not self._pays(fused, consumer, *saved):
            return None
        self.order.remove(last)
        self.order.put(last, fused)
        if is_private:
            self.order.remove(first)
        return last

    def with_a_sibling(self, last: int) -> int | None:
        """Fuses the call at `last` with an earlier one that reads the same data, so that they make one pass over it."""
        second = self.order.calls[last]
        for first in self._siblings(last):
            sibling, place = self.order.calls[first], self.order.meeting_place(first, last)
            if place is None or not self._may_merge(first, last) or is_constant(sibling) != is_constant(second):
                continue
            if not set(sibling.results).isdisjoint(second.reads):
                continue
            if products(self._graph, sibling) or products(self._graph, second):
                continue
            fused = as_siblings(sibling, second)
            if fused and self._fits(fused) and self._pays(fused, sibling, second):
                return self._replace(first, last, place, fused)
        return None

    def _siblings(self, last: int) -> Iterator[int]:
        """The places of the latest earlier calls that read this one's largest operand."""
        reads = self.order.calls[last].reads
        if reads:
            readers = self.order.readers[max(reads, key=lambda buffer: self._graph.size([buffer.bytes]))]
            end = bisect.bisect_left(readers, last)
            yield from reversed(readers[max(end - _SEARCHED_SIBLINGS, 0) : end])


def _bytes_read(graph: Graph, call: Call) -> int:
    loads = (node for node in call.nodes if node.op == "load")
    return sum(points(graph, load.axes) * load.dtype.itemsize for load in loads)


def _bytes_made(graph: Graph, call: Call) -> int:
    return sum(graph.size([buffer.bytes]) for buffer in call.results)


def _space_of(load: Node, call: Call) -> frozenset[Axis]:
    """The axes at each point of which a load is evaluated: those of all of its users, up to the next reductions."""
    users, space = {load}, load.axes
    for node in call.nodes:
        if not users.isdisjoint(node.args):
            space |= node.axes
            if node.op != "reduce":
                users.add(node)
    return space


def _transposes(consumer: Call, producer: Call) -> bool:
    """Whether elements that are neighbours in the producer's result are not neighbours in what the consumer stores."""
    fastest = [_fastest_axis(consumer, node) for node in consumer.nodes if node.op == "store"]
    return any(_fastest_axis(consumer, load) not in fastest for load in loads_of(consumer, producer))


def _fastest_axis(call: Call, access: Node) -> Axis | None:
    """The axis along which an access is contiguous in memory, if there is one."""
    tensor = access.attrs["tensor"]
    view = call.views.get(tensor) or Buffer(tensor.dtype, tensor.shape).whole
    triples = zip(indices(access), view.shape, view.strides, strict=True)
    return next((bare_axis(index) for index, extent, stride in triples if stride == 1 and extent != 1), None)
