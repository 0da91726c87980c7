"""Counts what one workgroup of a shader does: instructions, cache lines, sectors of memory and waits."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from kgen.compiler.estimates.sampling import Lanes, Sample, steering_nodes
from kgen.interrupts import ignoring_float_errors
from kgen.ir.machine import Machine
from kgen.ir.nodes import Block, Node, walk
from kgen.ir.thread import Shader
from kgen.ir.types import Fragment, Vector, f32

_SAMPLED_ROUNDS = 4
"""So many neighbouring rounds of an innermost loop show how much each reuses what the last one loaded."""
_FREE = frozenset({"const", "uniform", "builtin", "var", "get", "set", "vector", "extract", "bitcast", "neg", "abs"})
_FULL_RATE = frozenset({"add", "sub", "mul", "fma", "unpack_half"})
_SPECIAL = frozenset({"div", "sqrt", "rsqrt", "exp", "exp2", "log", "log2", "sin", "cos", "floor", "ceil", "trunc"})
_SPECIAL |= {"round", "popcount", "clz"}
_DIVISION_STEPS, _CONSTANT_DIVISION_STEPS = 16, 3
"""The instructions that stand for an integer division."""
_STATEFUL = frozenset({"load", "get", "shuffle", "matrix_load", "matrix_multiply", "exchange", "fetch"})
_RETRIES = 2
"""The rounds of a loop that lowering gave no guess for, such as that of a compare-and-swap."""
_BANKS = 32


@dataclass(eq=False)
class Counts:
    """The work of one workgroup. Instructions, lines and waits are those of one of its subgroups."""

    instructions: float = 0
    half_rate: float = 0
    """The instructions that only half of the lanes can do: those on integers, comparisons and selects."""
    special: float = 0
    """Those that an eighth can do, such as `exp`."""
    matrix_products: float = 0
    """Multiply-adds on matrix units."""
    lines: float = 0
    """Trips to the compute unit's own cache, or to its shared memory."""
    atomic_sectors: float = 0
    misses: float = 0
    """Waits for device memory, one after another. Loads that are in flight together count once."""
    hits: float = 0
    """Likewise, waits for the compute unit's own cache, for a shuffle or at a barrier."""
    sectors: dict[tuple[str, bool], list[float]] = field(default_factory=lambda: defaultdict(list))
    """For each buffer, and whether it is stored to: the sectors that each pass over it touches."""
    held_words: int = 0
    """The most registers that a thread keeps in variables."""
    loaded_words: int = 0
    """The most that it loads from device memory with no loop between."""


@ignoring_float_errors
def count(
    shader: Shader,
    machine: Machine,
    uniforms: Mapping[str, int],
    guesses: Mapping[Node, float],
    sizes: Mapping[str, int],
) -> Counts:
    """The counts of the workgroup that `guesses` picks. `sizes` has the bytes of each buffer, by name.

    `guesses` also has the rounds of each loop that data ends: under its counter, or else under the loop.
    """
    counter = _Counter(shader, machine, Sample(shader.threads, uniforms, guesses), guesses, sizes)
    counter.run(shader.body, _Pass(times=1, sampled=1, held_words=0), None)
    return counter.counts


@dataclass(eq=False)
class _Pass:
    """The body of a loop, or of the shader. It runs so many `times`, of which `sampled` are followed."""

    times: float
    sampled: int
    held_words: int
    loaded_words: int = 0
    touched: dict[tuple[str, bool], list[Lanes]] = field(default_factory=lambda: defaultdict(list))
    """The sector of each sampled access, or -1 where it is masked."""
    depths: dict[Node, int] = field(default_factory=dict)
    """How many loads each value waits for, one after another."""


class _Counter:
    """Walks a shader once, weighing each node by how often it runs."""

    def __init__(
        self, shader: Shader, machine: Machine, sample: Sample, guesses: Mapping[Node, float], sizes: Mapping[str, int]
    ) -> None:
        self.counts = Counts()
        self._machine, self._sample, self._guesses, self._sizes = machine, sample, guesses, sizes
        self._threads, self._width = shader.threads, min(machine.subgroup_width, shader.threads)
        self._needed = steering_nodes(shader.body)
        self._times: dict[Node, float] = {}
        """How often each value is computed, given that drivers hoist what a loop does not change."""

    def run(self, body: Block, current: _Pass, mask: Lanes | None) -> None:
        """Counts a loop's body, or the shader's."""
        self._block(body, current, mask)
        counts, fresh = self.counts, 0.0
        for key, accesses in current.touched.items():
            sampled = np.concatenate(accesses, axis=1)
            distinct = _distinct(sampled)
            counts.sectors[key].append(distinct * current.times / current.sampled)
            if not key[1] and distinct:
                fresh = max(fresh, min(distinct / current.sampled / max(_distinct(sampled[0]), 1), 1))
        waits = max(current.depths.values(), default=0) * current.times
        counts.misses += waits * fresh
        counts.hits += waits * (1 - fresh)
        counts.held_words = max(counts.held_words, current.held_words)
        counts.loaded_words = max(counts.loaded_words, current.loaded_words)

    def _block(self, block: Block, current: _Pass, mask: Lanes | None) -> None:
        times = current.times * self._busy_share(mask)
        for node in block.nodes:
            if node in self._needed:
                self._sample.evaluate(node)
            depth = max((current.depths.get(arg, 0) for arg in node.args), default=0)
            if node.op == "if":
                self._block(node.body, current, self._narrowed(mask, node.args[0]))
            elif node.block:
                self._loop(node, current, mask, times)
            elif "buffer" in node.attrs:
                depth += self._access(node, current, mask, times)
            elif node.op == "var":
                current.held_words += _words(node)
            if depth:
                current.depths[node] = depth
            self._instruction(node, times)

    def _narrowed(self, mask: Lanes | None, condition: Node) -> Lanes | None:
        known = self._sample.condition(condition)
        if known is None or mask is None:
            return mask if known is None else known
        both: Lanes = mask & known
        return both

    def _busy_share(self, mask: Lanes | None) -> float:
        """The share of the subgroups in which some thread runs."""
        if mask is None or mask.shape[1] == 1:
            return 1 if mask is None else float(mask.mean())
        return float(mask.reshape(-1, self._width).any(axis=1).mean())

    def _loop(self, loop: Node, outer: _Pass, mask: Lanes | None, times: float) -> None:
        sample, rounds, sampled = self._sample, self._guesses.get((*loop.body.params, loop)[0], _RETRIES), 1
        if loop.op == "for":
            start, stop = (sample.values[bound][:1] for bound in loop.args)
            if sample.data.isdisjoint(loop.args):
                rounds = max(-(-int((stop - start).max()) // loop.attrs["step"]), 0)
            if not any(node.op in ("for", "loop") for node in walk(loop.body)):
                sampled = max(min(int(rounds), _SAMPLED_ROUNDS), 1)
            first = max(int(rounds) - sampled, 0) // 2
            (counter,) = loop.body.params
            sample.values[counter] = start + np.arange(first, first + sampled)[:, None] * loop.attrs["step"]
            self._times[counter] = times * rounds
        self.run(loop.body, _Pass(times * rounds, sampled, outer.held_words), None if mask is None else mask[:1])

    def _instruction(self, node: Node, times: float) -> None:
        counts = self.counts
        if node.type is not None and node.op not in _STATEFUL:
            times = min(times, max((self._times.get(arg, 1) for arg in node.args), default=1))
        self._times[node] = times
        if node.op in _FREE or _is_absorbed(node):
            return
        counts.instructions += times
        if node.op in ("div", "rem") and node.type != f32:
            steps = _CONSTANT_DIVISION_STEPS if node.args[1].op == "const" else _DIVISION_STEPS
            counts.instructions += times * (steps - 1)
        elif node.op in _SPECIAL or (node.op == "convert" and node.args[0].type == f32):
            counts.special += times
        elif node.op == "matrix_multiply":
            left, right = node.args[0].type, node.args[1].type
            assert isinstance(left, Fragment) and isinstance(right, Fragment)
            counts.matrix_products += times * left.rows * left.columns * right.columns * left.element.itemsize / 2
        elif node.op == "shuffle":
            counts.lines += times
        elif node.op == "barrier":
            counts.hits += times
        elif node.type is not None and node.op not in _FULL_RATE and node.op not in _STATEFUL:
            counts.half_rate += times

    def _access(self, node: Node, current: _Pass, mask: Lanes | None, times: float) -> bool:
        """Counts a load or a store, and says whether its thread then waits for device memory."""
        buffer, machine, counts = node.attrs["buffer"], self._machine, self.counts
        if node.op in ("matrix_load", "matrix_store"):
            fragment = node if node.op == "matrix_load" else node.args[1]
            counts.lines += times * _words(fragment) * 4 * self._width / machine.line_bytes
            return False
        if node.op == "load" and len(node.args) > 1:
            mask = self._narrowed(mask, node.args[1])
        size = node.attrs.get("size") or buffer.width * buffer.element.itemsize
        index = self._sample.values[node.args[0]]
        if node.args[0] in self._sample.data:
            index = index % max(buffer.length or self._sizes.get(buffer.name, 0) // size, 1)
        shape = current.sampled, self._threads
        addresses = np.broadcast_to(index * size if mask is None else np.where(mask, index * size, -1), shape)
        requested = set(addresses[0, : self._width].tolist()) - {-1}
        if buffer.length is not None:
            counts.lines += times * _bank_conflicts(requested, size)
            return False
        lines = len({address // machine.line_bytes for address in requested})
        counts.lines += times * max(lines, len(requested) * size / machine.line_bytes)
        if buffer.access == "atomic" and node.op not in ("load", "store") and buffer.name in self._sizes:
            counts.atomic_sectors += times * len({address // machine.sector_bytes for address in requested})
        current.touched[buffer.name, node.op != "load"].append(addresses // machine.sector_bytes)
        current.loaded_words += _words(node)
        return node.type is not None


def _distinct(sectors: Lanes) -> int:
    return int(np.count_nonzero(np.unique(sectors) >= 0))


def _bank_conflicts(addresses: set[int], size: int) -> int:
    """The cycles that shared memory takes to serve one subgroup: the most items that start in one bank.

    Even if all lanes read one item, each gets only 8 bytes of it in a cycle.
    """
    banks = Counter(address // 4 % _BANKS for address in addresses)
    return max(*banks.values(), -(-len(addresses) * size // (4 * _BANKS)), size // 8)


def _is_absorbed(node: Node) -> bool:
    """Whether a driver folds a node into another: a sum into its product, or a constant offset into its address."""
    return node.op in ("add", "sub") and any(
        arg.op == "mul" or (arg.op == "const" and node.type != f32) for arg in node.args
    )


def _words(node: Node) -> int:
    """The registers that a value takes."""
    if isinstance(node.type, Fragment):
        return node.type.length * node.type.element.itemsize // 4
    if isinstance(node.type, Vector):
        return node.type.width
    return 0 if node.type is None else max(node.type.itemsize // 4, 1)
