"""Counts what one workgroup of a shader does: its instructions, its accesses to memory, and its waits.

The shader is walked once. A loop is not run: each node in it is weighed by the loop's number of rounds. For example,
`total += x[i, j]` in a loop of 1,000 rounds counts as 1,000 loads and 1,000 additions. The addresses of a few of those
rounds are worked out for every thread, which shows how many cache lines one load takes, and how much of what a round
reads was already fetched by the round before.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from kgen.compiler.estimates.sampling import Lanes, Sample, address_and_control_nodes
from kgen.interrupts import ignoring_float_errors
from kgen.ir.machine import Machine
from kgen.ir.nodes import Block, Node, walk
from kgen.ir.thread import Shader
from kgen.ir.types import Fragment, Vector, divide_up, f32

_SAMPLED_ROUNDS = 4
"""How many neighbouring rounds of an innermost loop are followed, to see how much each reuses the last one's loads."""
_FREE = frozenset({"const", "uniform", "builtin", "var", "get", "set", "vector", "extract", "bitcast", "neg", "abs"})
"""The ops that take no instruction, since they only name a register or modify an operand."""
_FULL_RATE = frozenset({"add", "sub", "mul", "fma", "unpack_half"})
"""The ops that every lane of a compute unit can do in each cycle."""
_SPECIAL = frozenset({
    "div", "sqrt", "rsqrt", "exp", "exp2", "log", "log2", "sin", "cos",
    "floor", "ceil", "trunc", "round", "popcount", "clz",
})  # fmt: skip
"""The ops that run on the special function units, of which a compute unit has few."""
_DIVISION_STEPS, _CONSTANT_DIVISION_STEPS = 16, 3
"""The instructions that an integer division takes, by a variable and by a constant. GPUs have no divider for it."""
_STATEFUL = frozenset({"load", "get", "shuffle", "matrix_load", "matrix_multiply", "exchange", "fetch"})
"""The ops that a driver cannot hoist out of a loop, even if their operands do not change."""
_DEFAULT_ROUNDS = 2
"""The rounds of a loop that lowering gave no guess for, such as that of a compare-and-swap."""
_WORD_BYTES = 4
_BANKS = 32
"""Shared memory is dealt out word by word to this many banks, each of which serves one word in a cycle."""
_BROADCAST_BYTES = 8
"""The most bytes that one lane can get from shared memory in a cycle, even if all lanes read the same item."""
_MASKED = -1
"""Stands for the address, or the sector, of a thread that takes no part in an access."""


@dataclass(eq=False)
class Counts:
    """The work of one workgroup. Instructions, lines and waits are those of one of its subgroups."""

    instructions: float = 0
    half_rate: float = 0
    """How many of the instructions run at half speed: comparisons, selects and those on integers."""
    special: float = 0
    """How many of the instructions run on the special function units, as `exp` does."""
    matrix_products: float = 0
    """The multiply-adds on matrix units, scaled to those of f16."""
    lines: float = 0
    """The trips to the compute unit's own cache, or to its shared memory."""
    atomic_sectors: float = 0
    """The sectors of device memory that are updated atomically."""
    misses: float = 0
    """The waits for device memory, one after another. Loads that are in flight together count once."""
    hits: float = 0
    """The short waits: for a load that the compute unit's own cache serves, or at a barrier."""
    sectors: dict[tuple[str, bool], list[float]] = field(default_factory=lambda: defaultdict(list))
    """How many sectors of a buffer each loop touches. A key is the buffer's name, and whether it is written."""
    held_words: int = 0
    """The most registers that a thread keeps in variables."""
    loaded_words: int = 0
    """The most registers that one loop's body, or the shader's, loads from device memory."""


@ignoring_float_errors
def count(
    shader: Shader,
    machine: Machine,
    uniforms: Mapping[str, int],
    guesses: Mapping[Node, float],
    sizes: Mapping[str, int],
) -> Counts:
    """Counts the work of one typical workgroup.

    `uniforms` has the typical value of each uniform, and `sizes` has the bytes of each buffer, both by name. `guesses`
    has typical values for nodes that cannot be worked out, such as the workgroup's number. It also has the rounds of
    each loop whose length depends on data: under its counter if it has one, and otherwise under the loop itself.
    """
    counter = _Counter(shader, machine, Sample(shader.threads, uniforms, guesses), guesses, sizes)
    counter.run(shader.body, _Body(times=1, sampled=1, held_words=0), None)
    return counter.counts


@dataclass(eq=False)
class _Body:
    """What is gathered about the body of one loop, or of the shader, while it is walked."""

    times: float
    """How often the body runs."""
    sampled: int
    """How many of those runs are followed."""
    held_words: int
    """The registers of its variables, and of those around it."""
    loaded_words: int = 0
    """The registers that it loads from device memory."""
    touched: dict[tuple[str, bool], list[Lanes]] = field(default_factory=lambda: defaultdict(list))
    """The sector that each thread touches in each sampled access, keyed as `Counts.sectors` is."""
    depths: dict[Node, int] = field(default_factory=dict)
    """How many loads each value waits for, one after another."""


class _Counter:
    """Walks a shader once, weighing each node by how often it runs.

    Its methods pass a `mask` around, which says which threads are running. None stands for all of them.
    """

    def __init__(
        self, shader: Shader, machine: Machine, sample: Sample, guesses: Mapping[Node, float], sizes: Mapping[str, int]
    ) -> None:
        self.counts = Counts()
        self._machine, self._sample, self._guesses, self._sizes = machine, sample, guesses, sizes
        self._threads, self._width = shader.threads, min(machine.subgroup_width, shader.threads)
        self._needed = address_and_control_nodes(shader.body)
        self._times: dict[Node, float] = {}
        """How often each value is computed, given that drivers hoist what a loop does not change."""

    def run(self, body: Block, current: _Body, mask: Lanes | None) -> None:
        """Counts a loop's body, or the shader's."""
        self._block(body, current, mask)
        counts, miss_rate = self.counts, 0.0
        for (name, is_written), accesses in current.touched.items():
            sectors = np.concatenate(accesses, axis=1)
            distinct = _distinct(sectors)
            counts.sectors[name, is_written].append(distinct * current.times / current.sampled)
            if distinct and not is_written:
                # If four rounds touch no more sectors than the first alone, only one round in four misses the cache.
                new_in_a_round, in_first_round = distinct / current.sampled, max(_distinct(sectors[0]), 1)
                miss_rate = max(miss_rate, min(new_in_a_round / in_first_round, 1))
        waits = max(current.depths.values(), default=0) * current.times
        counts.misses += waits * miss_rate
        counts.hits += waits * (1 - miss_rate)
        counts.held_words = max(counts.held_words, current.held_words)
        counts.loaded_words = max(counts.loaded_words, current.loaded_words)

    def _block(self, block: Block, current: _Body, mask: Lanes | None) -> None:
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
                waits = self._access(node, current, mask, times)
                if waits:
                    depth += 1
            elif node.op == "var":
                current.held_words += _words(node)
            if depth:
                current.depths[node] = depth
            self._instruction(node, times)

    def _narrowed(self, mask: Lanes | None, condition: Node) -> Lanes | None:
        """The threads of `mask` in which a condition holds. A condition on data is taken to hold in all."""
        known = self._sample.condition(condition)
        if known is None:
            return mask
        return known if mask is None else mask & known

    def _busy_share(self, mask: Lanes | None) -> float:
        """The share of the subgroups in which some thread runs."""
        if mask is None:
            return 1
        is_same_in_all_threads = mask.shape[1] == 1
        is_busy = mask if is_same_in_all_threads else mask.reshape(-1, self._width).any(axis=1)
        return float(is_busy.mean())

    def _loop(self, loop: Node, outer: _Body, mask: Lanes | None, times: float) -> None:
        """Counts a loop that is entered so many `times`. Its counter takes the values of its middle rounds."""
        sample, sampled = self._sample, 1
        rounds = self._guesses.get(loop.body.params[0] if loop.body.params else loop, _DEFAULT_ROUNDS)
        if loop.op == "for":
            start, stop = (sample.values[bound][:1] for bound in loop.args)
            if sample.from_data.isdisjoint(loop.args):
                rounds = max(divide_up(int((stop - start).max()), loop.attrs["step"]), 0)
            if not any(node.op in ("for", "loop") for node in walk(loop.body)):
                sampled = max(min(int(rounds), _SAMPLED_ROUNDS), 1)
            first = max(int(rounds) - sampled, 0) // 2
            (counter,) = loop.body.params
            sample.values[counter] = start + np.arange(first, first + sampled)[:, None] * loop.attrs["step"]
            self._times[counter] = times * rounds
        self.run(loop.body, _Body(times * rounds, sampled, outer.held_words), None if mask is None else mask[:1])

    def _instruction(self, node: Node, times: float) -> None:
        """Counts the instructions of a node whose block runs so many `times`."""
        counts = self.counts
        if node.type is not None and node.op not in _STATEFUL:
            # A driver hoists it out of every loop that its operands do not depend on.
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

    def _access(self, node: Node, current: _Body, mask: Lanes | None, times: float) -> bool:
        """Counts a load or a store, and says whether its thread then waits for device memory."""
        buffer, machine, counts = node.attrs["buffer"], self._machine, self.counts
        if node.op in ("matrix_load", "matrix_store"):
            fragment = node if node.op == "matrix_load" else node.args[1]
            counts.lines += times * _words(fragment) * _WORD_BYTES * self._width / machine.line_bytes
            return False
        if node.op == "load" and len(node.args) > 1:
            mask = self._narrowed(mask, node.args[1])
        size = node.attrs.get("size") or buffer.width * buffer.element.itemsize
        index = self._sample.values[node.args[0]]
        if node.args[0] in self._sample.from_data:
            # Its value is made up, so it must be brought within the buffer.
            index = index % max(buffer.length or self._sizes.get(buffer.name, 0) // size, 1)
        shape = current.sampled, self._threads
        addresses = np.broadcast_to(index * size if mask is None else np.where(mask, index * size, _MASKED), shape)
        # The first subgroup, in the first sampled round, stands for all.
        requested = set(addresses[0, : self._width].tolist()) - {_MASKED}
        is_shared_memory = buffer.length is not None
        if is_shared_memory:
            counts.lines += times * _shared_memory_cycles(requested, size)
            return False
        lines = len({address // machine.line_bytes for address in requested})
        counts.lines += times * max(lines, len(requested) * size / machine.line_bytes)
        if buffer.access == "atomic" and node.op not in ("load", "store") and buffer.name in self._sizes:
            counts.atomic_sectors += times * len({address // machine.sector_bytes for address in requested})
        current.touched[buffer.name, node.op != "load"].append(addresses // machine.sector_bytes)
        current.loaded_words += _words(node)
        return node.type is not None


def _distinct(sectors: Lanes) -> int:
    """How many different sectors there are, leaving out those of masked threads."""
    return int(np.count_nonzero(np.unique(sectors) >= 0))


def _shared_memory_cycles(addresses: set[int], size: int) -> int:
    """The cycles that shared memory takes to serve one subgroup with the items of `size` bytes at `addresses`.

    Items that start in the same bank are served one after another, which is called a bank conflict.
    """
    items_in_bank = Counter(address // _WORD_BYTES % _BANKS for address in addresses)
    by_bandwidth = divide_up(len(addresses) * size, _WORD_BYTES * _BANKS)
    return max(*items_in_bank.values(), by_bandwidth, size // _BROADCAST_BYTES)


def _is_absorbed(node: Node) -> bool:
    """Whether a driver folds a node into another: a sum into its product, or a constant offset into its address."""
    return node.op in ("add", "sub") and any(
        arg.op == "mul" or (arg.op == "const" and node.type != f32) for arg in node.args
    )


def _words(node: Node) -> int:
    """The registers that a value takes."""
    if isinstance(node.type, Fragment):
        return node.type.length * node.type.element.itemsize // _WORD_BYTES
    if isinstance(node.type, Vector):
        return node.type.width
    return 0 if node.type is None else max(node.type.itemsize // _WORD_BYTES, 1)
