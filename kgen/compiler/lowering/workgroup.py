"""How the threads of a workgroup exchange values: shuffles, shared memory and barriers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kgen.compiler.lowering.indexing import Guard, Indexer
from kgen.compiler.lowering.tiles import register_offsets, thread_offset
from kgen.compiler.scheduling.schedule import Unfit, bits_for
from kgen.ir.emit import Emitter
from kgen.ir.index import INT_MAX, Expr
from kgen.ir.nodes import Node
from kgen.ir.target import Target
from kgen.ir.thread import Buffer
from kgen.ir.types import DType, boolean, i64, u32

_EXCHANGE_WORDS = 1024
"""The shared memory that an exchange may take, which every device can spare."""
_BITS_A_ROUND = 3
"""A thread reads the values of at most eight others after each barrier."""

State = tuple[Node, ...]
"""The values that a reduction or scan carries for one position."""


class Workgroup:
    """The threads of one workgroup, and the loops that they are in.

    Every use of shared memory goes through the same steps: `begin`, write, `barrier`, read. So all uses can take the
    same bytes, one after another.
    """

    def __init__(self, emitter: Emitter, index: Indexer, target: Target, threads: int) -> None:
        self._emitter, self._index, self.threads = emitter, index, threads
        self.thread = index.name(emitter.builtin("thread"), 0, threads - 1)
        self._lane_bits = bits_for(target.limits.subgroup_width or 1) if "subgroups" in target.features else 0
        self.arenas: dict[tuple[DType, int], Buffer] = {}
        """The shared arrays that `reserve` hands out parts of, by their element type and width."""
        self.others: list[Buffer] = []
        """Shared arrays that last for the whole shader."""
        self._tops: dict[Buffer, int] = {}
        """How many items of each arena are reserved now."""
        self._loops: list[tuple[bool, int]] = []
        """For each open loop: whether it diverges, and the most times that its body runs."""
        self._has_phase = False
        self.steps = 0
        """The most rounds that a thread's loops can take in all."""
        self.guesses: dict[Node, float] = {}
        """For estimates: typical values of nodes that are data, and the rounds of loops that data ends."""

    @contextmanager
    def looping(self, rounds: int, diverges: bool) -> Iterator[None]:
        """Notes that the code emitted inside is in a loop of at most so many rounds.

        The loop `diverges` if threads may take different numbers of them.
        """
        rounds = max(rounds, 1) * (self._loops[-1][1] if self._loops else 1)
        self.steps += rounds
        self._loops.append((diverges, rounds))
        yield
        self._loops.pop()

    @contextmanager
    def count(
        self,
        rounds: Expr,
        name: str,
        diverges: bool = False,
        most: int = INT_MAX,
        rolled: bool = False,
        typical: float | None = None,
    ) -> Iterator[Expr]:
        """Emits a loop from 0, and gives its counter, which stays below `most`.

        A `rolled` loop asks the driver not to unroll it. `typical` is a guess at the rounds, for when they depend on
        data.
        """
        self._index.call(rounds, f"{name}s")
        bounds = self._index.node(0), self._index.node(rounds)
        with self.looping(rounds.high, diverges), self._emitter.count(*bounds, name=name, rolled=rolled) as counter:
            if typical is not None:
                self.guesses[counter] = typical
            yield self._index.name(counter, 0, min(rounds.high, most) - 1)

    @property
    def is_in_loop(self) -> bool:
        """Whether the code that is being emitted may run more than once."""
        return bool(self._loops)

    @property
    def is_together(self) -> bool:
        """Whether every thread takes the same rounds of the open loops."""
        return not any(diverges for diverges, _ in self._loops)

    def _check_together(self) -> None:
        """Raises Unfit if some thread might not reach this place, where it is about to be waited for."""
        if not self.is_together:
            raise Unfit("threads that loop for different lengths cannot work together")

    def barrier(self, storage: bool = False) -> None:
        """Waits for the whole workgroup, and makes shared memory visible. With `storage`, device memory too."""
        if self.threads > 1:
            self._check_together()
            self._emitter.add("barrier", storage=storage)

    def begin(self) -> None:
        """Starts a use of shared memory, by waiting until no thread still reads what an earlier use wrote."""
        if self._has_phase or self._loops:
            self.barrier()
        self._has_phase = True

    @contextmanager
    def reserve(self, element: DType, width: int, length: int) -> Iterator[tuple[Buffer, int]]:
        """Reserves `length` items of shared memory for the code emitted inside. Gives the array and the first item."""
        name = "exchange" if (element, width) == (u32, 1) else "slabs"
        arena = self.arenas.setdefault((element, width), Buffer(name, element, width, "write", 0))
        first = self._tops.get(arena, 0)
        self._tops[arena] = first + length
        arena.length = max(arena.length or 0, first + length)
        yield arena, first
        self._tops[arena] = first

    def leads(self, used: set[int]) -> Guard:
        """A guard that holds in just one of each set of threads that agree in the thread bits `used`.

        Such threads hold copies of the same values, so only one of them should store those.
        """
        mask = sum(1 << bit for bit in range(bits_for(self.threads)) if bit not in used)
        thread = self._index.node(self.thread)
        return (self._emitter.op("eq", self._emitter.op("and", thread, mask), 0),) if mask else ()

    def shuffles(self, bit: int) -> bool:
        """Whether threads that differ in this bit are in one subgroup."""
        return bit < self._lane_bits

    def rounds(self, bits: Sequence[int]) -> Iterator[tuple[int, ...]]:
        """Cuts thread bits, in order, into what one shuffle or one trip through shared memory can cross."""
        group: tuple[int, ...] = ()
        for bit in bits:
            if group and (bit < self._lane_bits or group[0] < self._lane_bits or len(group) == _BITS_A_ROUND):
                yield group
                group = ()
            group += (bit,)
        if group:
            yield group

    def gather(self, states: Sequence[State], bits: tuple[int, ...], ordered: bool) -> list[list[State]]:
        """For each state, its copies in the threads that differ from this one in `bits`, which `rounds` gave.

        This thread's own copy is among them. With `ordered`, they are sorted by those bits of the threads' numbers.
        """
        words = [word for state in states for value in state for word in self.words(value, bits[0] < self._lane_bits)]
        copies = self._shuffled(words, bits[0], ordered) if bits[0] < self._lane_bits else self._shared(words, bits)
        sources = [iter(copy) for copy in copies]
        return [[tuple(self._value(source, value.dtype) for value in state) for source in sources] for state in states]

    def _shuffled(self, words: list[Node], bit: int, ordered: bool) -> list[list[Node]]:
        self._check_together()
        emitter = self._emitter
        theirs = [emitter.add("shuffle", word.type, word, role="partner", mask=1 << bit) for word in words]
        if not ordered:
            return [words, theirs]
        is_upper = self._index.holds(self._index.less(0, self.thread // (1 << bit) % 2))
        pairs = list(zip(words, theirs, strict=True))
        return [[emitter.select(is_upper, b, a) for a, b in pairs], [emitter.select(is_upper, a, b) for a, b in pairs]]

    def _shared(self, words: list[Node], bits: tuple[int, ...]) -> list[list[Node]]:
        emitter, node = self._emitter, self._index.node
        others = tuple(None if bit in bits else bit for bit in range(bits_for(self.threads)))
        first_partner = thread_offset(self.thread, others)
        partners = sorted(register_offsets(others), key=lambda p: [p >> bit & 1 for bit in bits[::-1]])
        self._index.call(first_partner, "partners")
        copies: list[list[Node]] = [[] for _ in partners]
        batch = max(_EXCHANGE_WORDS // self.threads, 1)
        # A browser clamps every index, and each clamped one takes a register. Vectors need a quarter as many.
        width = 1 if self._lane_bits or batch % 4 or len(words) % 4 else 4
        for start in range(0, len(words), batch):
            some = words[start : start + batch]
            items = [emitter.vector(some[n : n + width]) for n in range(0, len(some), width)]
            with self.reserve(u32, width, len(items) * self.threads) as (arena, first):
                rows = range(first, first + len(items) * self.threads, self.threads)
                self.begin()
                for row, item in zip(rows, items, strict=True):
                    emitter.store(arena, node(self.thread + row), item)
                self.barrier()
                for copy, partner in zip(copies, partners, strict=True):
                    loaded = [emitter.load(arena, node(first_partner + partner + row)) for row in rows]
                    copy += [emitter.extract(item, n) for item in loaded for n in range(width)]
        return copies

    def words(self, value: Node, keeps_type: bool) -> list[Node]:
        """A value as what a shuffle can move, if it `keeps_type`, or else as the u32 words of shared memory."""
        emitter = self._emitter
        if value.type == boolean:
            return [emitter.select(value, 1, 0, u32)]
        if value.type == i64:
            return [emitter.convert(value, u32), emitter.convert(emitter.op("shr", value, 32), u32)]
        return [value if keeps_type else emitter.bitcast(value, u32)]

    def _value(self, words: Iterator[Node], dtype: DType) -> Node:
        """Puts a value together again from the next of its `words`."""
        emitter = self._emitter
        if dtype == boolean:
            return emitter.op("ne", next(words), 0)
        if dtype == i64:
            low, high = (emitter.convert(next(words), i64) for _ in range(2))
            return emitter.op("or", low, emitter.op("shl", high, 32))
        return emitter.bitcast(next(words), dtype)
