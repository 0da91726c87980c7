"""Moves elements between registers and storage buffers, in the widest items that their addresses allow.

An address counts elements from the start of a buffer, and an item is what one access moves. If a thread's registers
have the addresses `4 * t`, `4 * t + 1`, `4 * t + 2` and `4 * t + 3`, then they are item `t` of an array of `vec4`, and
take one load. If nothing is known about the alignment, each takes a load of its own.
Narrow elements are packed in u32 words on every device. A buffer that is larger than one binding is bound in pages.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kgen.compiler.lowering.indexing import Guard, Indexer
from kgen.compiler.numerics import Numerics
from kgen.compiler.planning.dataflow import cone, is_indirect
from kgen.compiler.planning.stages import Stage, page_bytes, pages
from kgen.compiler.planning.state import PlanningState
from kgen.ir.emit import Emitter
from kgen.ir.index import Expr
from kgen.ir.nodes import Node
from kgen.ir.plan import FAULT_BASE, FLAG, Binding, Fault
from kgen.ir.target import BINDING_ALIGNMENT
from kgen.ir.tensor import Tensor, indices
from kgen.ir.thread import Buffer
from kgen.ir.types import DType, boolean, carrier, f32, i32, i64, u32

_WIDTHS = (4, 2, 1)
"""The numbers of words that an item can have, widest first."""


class Fetched(NamedTuple):
    """An element that is still inside the item that was loaded.

    `place` is its number among the item's elements. The item is zero where `guard` fails.
    """

    item: Node
    place: int | Expr
    guard: Guard


def _is_lone(load: Node, addresses: Sequence[Expr]) -> bool:
    """Whether a load's elements are unlikely to share a word: they are gathered, or a loop takes one a round."""
    return is_indirect(load) or (len(addresses) == 1 and any(node.op == "param" for node in cone(indices(load))))


class ItemWrite(NamedTuple):
    """The store of one item, where its guard holds."""

    guard: Guard
    place: Node
    item: Node
    buffer: Buffer


class Buffers:
    """The storage buffers of one shader, and the accesses to them.

    A binding has one item type, but which one is not known until all of its accesses have been emitted. So a shader may
    be emitted more than once, and two arguments carry what the earlier try found. `widths` caps the width of each
    buffer that was used in several. `parts` has the bytes to bind of each buffer of which no others were `reached`.
    """

    def __init__(
        self,
        planning: PlanningState,
        stage: Stage,
        emitter: Emitter,
        index: Indexer,
        numerics: Numerics,
        widths: Mapping[str, int],
        parts: Mapping[str, range],
    ) -> None:
        self._planning, self._emitter, self._index, self._numerics = planning, emitter, index, numerics
        self._caps, self._parts = widths, parts
        self.reached: dict[str, range] = {}
        """The bytes that accesses may touch, in each buffer of a fixed size that is larger than one binding."""
        self.is_incomplete = False
        """Whether one access may fall in more pages than the device has bindings.

        Such a shader cannot be used, and there may be thousands of pages, so the access is written for only the first.
        """
        self._written = {planning.placement[tensor].home for tensor in stage.writes}
        self._written.update(tensor.name for tensor in stage.shared if not stage.phases)
        stores = [node for node in stage.nodes if node.op == "store"]
        self._updated = {store.attrs["tensor"] for store in stores if store.attrs["mode"] != "set"}
        """The tensors that some store updates atomically."""
        self._not_only_added = {store.attrs["tensor"] for store in stores if store.attrs["mode"] != "add"}
        """The tensors to which some store does anything but add, which is all that float atomics can do."""
        self._pages: dict[tuple[str, int], list[Buffer]] = {}
        """The bindings of each buffer's pages, by the buffer's name and the width of its items."""
        self._unsized: dict[str, list[Buffer]] = {}
        """Buffers of which only single narrow elements have been loaded or stored, which fits any width."""
        self.flag = Buffer("flag", u32, access="atomic", note="raised by a fault")
        self.bindings = {self.flag: Binding(FLAG)}
        self.tallies: dict[Tensor, Buffer] = {}
        """Shared arrays that stand in for tensors."""
        self.private = {
            tensor: Buffer(tensor.name, u32, access="private", length=placement.typical_bytes // u32.itemsize)
            for tensor in sorted(stage.writes, key=lambda tensor: tensor.name)
            if (placement := planning.placement[tensor]).private
        }
        """The thread-private array of each local array."""
        self._shared = stage.shared
        words = max((place.stop for place in stage.shared.values()), default=0)
        self.rows = Buffer("rows", u32, 1, "write", words, ", ".join(tensor.name for tensor in stage.shared))
        """The shared array that holds this workgroup's row of each tensor that phases hand on."""

    def clashes(self) -> dict[str, int]:
        """For each buffer that was used with items of several widths, the narrowest of them."""
        used: dict[str, list[int]] = {}
        for home, width in self._pages:
            used.setdefault(home, []).append(width)
        return {home: min(widths) for home, widths in used.items() if len(widths) > 1}

    def last_pages(self, used: set[Buffer]) -> set[Buffer]:
        """The last page of each buffer of which some page is `used`.

        It is bound even if it is unused itself, since it tells the host how large the buffer may be.
        """
        return {buffers[-1] for buffers in self._pages.values() if not used.isdisjoint(buffers)}

    def report(self, fault: Fault, condition: Node) -> None:
        """Raises the device's flag where a condition holds, for a fault that has no record."""
        emitter, number = self._emitter, self._planning.fault(fault)
        if condition.op != "const" or condition.attrs["value"]:
            with emitter.when(condition):
                code = emitter.op("add", emitter.pure("uniform", u32, name=FAULT_BASE), number)
                emitter.add("atomic", None, self._index.node(0), code, buffer=self.flag, kind="max")

    def _word_type(self, tensor: Tensor) -> DType:
        """The type that a tensor's buffer is declared with. It is u32 wherever the shader handles the bits itself."""
        is_raw = self.per_word(tensor) > 1 or self._planning.placement[tensor].pooled or tensor in self._shared
        needs_swap = tensor in self._updated and tensor.dtype == f32 and not self.accumulates(tensor)
        return u32 if is_raw or needs_swap else tensor.dtype

    def accumulates(self, tensor: Tensor) -> bool:
        """Whether the device has atomics for all that the stage does to a tensor, and needs no compare-and-swap."""
        if self._planning.placement[tensor].pooled:
            return False
        has_floats = "float_atomics" in self._planning.target.features
        is_float_sum = tensor.dtype == f32 and tensor not in self._not_only_added and tensor not in self.tallies
        return tensor.dtype in (i32, u32) or (has_floats and is_float_sum)

    def per_word(self, tensor: Tensor) -> int:
        """How many elements share one 32-bit word."""
        return 1 if self._planning.placement[tensor].pooled else max(4 // tensor.dtype.itemsize, 1)

    def _widths(self, tensor: Tensor) -> list[int]:
        """The widths of item that a tensor may be accessed in, widest first."""
        is_scalar = tensor.dtype == i64 or tensor in self._updated or tensor in self.private or tensor in self._shared
        cap = 1 if is_scalar else self._caps.get(self._planning.placement[tensor].home, _WIDTHS[0])
        return [width for width in _WIDTHS if width <= cap]

    def _bind(self, tensor: Tensor) -> list[Buffer]:
        """Makes a binding for each page of a tensor's buffer."""
        home, buffers = self._planning.placement[tensor].home, []
        note = f"{tensor.dtype}[{', '.join(map(str, tensor.shape))}]" if home == tensor.name else "several inputs"
        page = page_bytes(self._planning)
        for start in self._parts.get(home, range(pages(self._planning, tensor) * page))[::page]:
            buffer = Buffer(home, self._word_type(tensor), 1, "write" if home in self._written else "read")
            buffer.note = f"{note}, from byte {start}" if start else note
            self.bindings[buffer] = Binding(home, start, proved=home in self._parts)
            buffers.append(buffer)
        return buffers

    def _places(self, tensor: Tensor, width: int, item: Expr) -> Iterator[tuple[Buffer, Node, Guard]]:
        """Yields each page that may hold an item: its buffer, the item's index there, and the guard that it does."""
        home = self._planning.placement[tensor].home
        stand_in = self.rows if tensor in self._shared else self.tallies.get(tensor) or self.private.get(tensor)
        if stand_in:
            yield stand_in, self._index.node(item), ()
            return
        if (home, width) not in self._pages:
            self._pages[home, width] = self._unsized.pop(home) if home in self._unsized else self._bind(tensor)
            for buffer in self._pages[home, width]:
                buffer.width = width
        buffers = self._pages[home, width]
        item_bytes = width * buffers[0].element.itemsize
        self._reach(tensor, item.low * item_bytes, (item.high + 1) * item_bytes)
        size = page_bytes(self._planning) // item_bytes
        start = self.bindings[buffers[0]].first_byte // item_bytes
        lowest, highest = (min(max((end - start) // size, 0), len(buffers) - 1) for end in (item.low, item.high))
        if highest - lowest >= self._planning.target.limits.max_bindings:
            self.is_incomplete, highest = True, lowest
        for buffer in buffers[lowest : highest + 1]:
            first = self.bindings[buffer].first_byte // item_bytes
            after = self._index.less(first - 1, item) if buffer is not buffers[0] else ()
            before = self._index.less(item, first + size) if buffer is not buffers[-1] else ()
            for test in after:
                test.role = test.role or "is_past_page"
            yield buffer, self._index.node(item - first), after + before

    def _reach(self, tensor: Tensor, start: int, stop: int) -> None:
        """Adds the bytes from `start` to `stop` to `reached`, if the tensor is one that may be bound in part."""
        placement = self._planning.placement[tensor]
        if not self._planning.sectioned or placement.pooled or pages(self._planning, tensor) == 1:
            return
        if all(value.literal is not None for value in (*tensor.shape, *placement.strides, placement.offset)):
            start = min(max(start, 0), placement.typical_bytes - 1) // BINDING_ALIGNMENT * BINDING_ALIGNMENT
            stop = max(min(stop, placement.typical_bytes), start + 1)
            known = self.reached.get(placement.home, range(start, stop))
            self.reached[placement.home] = range(min(start, known.start), max(stop, known.stop))

    def _items(self, addresses: Sequence[Expr], length: int) -> dict[Expr, list[int]] | None:
        """Groups registers by the item of `length` elements that they fall in. A key is an item's index.

        Returns None if the places of the elements in their items are known only at run time.
        """
        if any(address.step % length for address in addresses):
            return None
        items: dict[Expr, list[int]] = {}
        for register, address in enumerate(addresses):
            terms = tuple((monomial, c // length) for monomial, c in address.terms)
            items.setdefault(Expr(address.constant // length, terms), []).append(register)
        return items

    def fetch(
        self, tensor: Tensor, addresses: Sequence[Expr], guards: Sequence[Guard], load: Node, sharers: int
    ) -> list[Fetched]:
        """Loads the items that hold some elements, and leaves the elements inside them.

        A buffer is a whole number of items long, so an item may be loaded if the guard of any element in it holds. An
        item of four words is worth loading if half of it is used, by this load and by others like it, of which there
        are `sharers` in all. Of a tensor that the stage writes, an item is loaded only if all of it is used.
        """
        per_word, distinct = self.per_word(tensor), len(set(addresses))
        is_written = self._planning.placement[tensor].home in self._written
        # Two loads may share an item only if no store can come between them.
        moment = load if is_written else None
        for width in self._widths(tensor):
            length = width * per_word
            items = self._items(addresses, length)
            used = distinct if is_written else distinct * sharers * (1 if width == 2 else 2)
            if items and (width == 1 or used >= len(items) * length):
                found = {}
                self._index.share(items)
                for item, registers in items.items():
                    guard = self._index.either(guards[r] for r in registers)
                    loaded = self._load(tensor, width, item, guard, moment)
                    found.update({r: Fetched(loaded, addresses[r].constant % length, guard) for r in registers})
                return [found[register] for register in range(len(addresses))]
        self._index.share(addresses)
        if not is_written and tensor not in self._shared and self.reaches_parts(tensor) and _is_lone(load, addresses):
            return [self._load_directly(tensor, *each) for each in zip(addresses, guards, strict=True)]
        return [
            Fetched(self._load(tensor, 1, address // per_word, guard, moment), address % per_word, guard)
            for address, guard in zip(addresses, guards, strict=True)
        ]

    def _load(self, tensor: Tensor, width: int, item: Expr, guard: Guard, moment: Hashable) -> Node:
        """Loads one item from whichever page holds it, unless it was already loaded at the same `moment`."""
        emitter, key = self._emitter, ("item", tensor, width, item, guard, moment)
        found: Node | None = emitter.recall(key)
        if found is None:
            for buffer, index, is_here in self._places(tensor, width, item):
                loaded = emitter.load(buffer, index, self._index.condition(guard + is_here))
                if found:
                    pairs = [(emitter.extract(loaded, n), emitter.extract(found, n)) for n in range(width)]
                    loaded = emitter.vector([emitter.select(self._index.holds(is_here), *pair) for pair in pairs])
                found = loaded
            emitter.remember(key, found)
        assert found is not None
        return found

    def _load_directly(self, tensor: Tensor, address: Expr, guard: Guard) -> Fetched:
        """Loads one narrow element alone, which saves finding its word and shifting it down."""
        emitter, key = self._emitter, ("part", tensor, address, guard)
        if emitter.recall(key) is None:
            args = filter(None, [self._index.node(address), self._index.condition(guard)])
            buffer = self._buffer_of_parts(tensor)
            emitter.remember(key, emitter.add("load", u32, *args, buffer=buffer, size=tensor.dtype.itemsize))
        return Fetched(emitter.recall(key), 0, guard)

    def _buffer_of_parts(self, tensor: Tensor) -> Buffer:
        """The buffer through which to reach a tensor's narrow elements. Any width of items will do."""
        home = self._planning.placement[tensor].home
        sized = next((buffers for (other, _), buffers in self._pages.items() if other == home), None)
        if sized is None and home not in self._unsized:
            self._unsized[home] = self._bind(tensor)
        (buffer,) = sized or self._unsized[home]
        return buffer

    def element(self, tensor: Tensor, fetched: Fetched) -> Node:
        """Takes an element out of its item."""
        (item, place, guard), per_word, emitter = fetched, self.per_word(tensor), self._emitter
        if isinstance(place, Expr):
            value = self._numerics.unpack(item, self._index.node(place), tensor.dtype)
        elif per_word > 1:
            value = self._numerics.unpack(emitter.extract(item, place // per_word), place % per_word, tensor.dtype)
        elif tensor.dtype == boolean:
            value = emitter.op("ne", emitter.extract(item, place), 0)
        else:
            value = emitter.bitcast(emitter.extract(item, place), carrier(tensor.dtype))
        emitter.remember(("zero unless", value), guard)
        return value

    def store(
        self,
        tensor: Tensor,
        addresses: Sequence[Expr],
        values: list[Node],
        guards: Sequence[Guard],
        overhangs: bool,
        trade: Callable[[list[ItemWrite]], list[ItemWrite]] | None = None,
    ) -> bool:
        """Stores values as whole items. Returns False, and emits nothing, if they do not fill even whole words.

        With `overhangs`, the elements that a guard rules out are only padding, so they may be overwritten with zeros.
        `trade` may swap the stores for those of other threads.
        """
        emitter, per_word = self._emitter, self.per_word(tensor)
        for width in self._widths(tensor):
            if items := self._whole_items(addresses, guards, width * per_word, overhangs):
                break
        else:
            return False
        zero, writes = emitter.const(0, carrier(tensor.dtype)), []
        self._index.share([item for item, _ in items])
        for item, own in items:
            guard = guards[own[0]]
            kept = [values[r] if guards[r] == guard else self._index.masked(values[r], guards[r], zero) for r in own]
            words = [self._word(tensor, kept[n : n + per_word]) for n in range(0, len(kept), per_word)]
            whole = emitter.vector(words)
            for buffer, index, is_here in self._places(tensor, width, item):
                writes.append(ItemWrite(guard + is_here, index, whole, buffer))
        self._write("store", trade(writes) if trade and writes else writes)
        return True

    def _whole_items(
        self, addresses: Sequence[Expr], guards: Sequence[Guard], length: int, overhangs: bool
    ) -> list[tuple[Expr, list[int]]]:
        """Each item of `length` elements with its registers in order, or nothing if some item is not stored whole."""
        if length == 1:
            return [(address, [register]) for register, address in enumerate(addresses)]
        items = []
        for item, own in (self._items(addresses, length) or {}).items():
            own.sort(key=lambda register: addresses[register].constant)
            is_full = [addresses[register].constant % length for register in own] == list(range(length))
            has_one_guard = len({guards[register] for register in own}) == 1
            if not is_full or not (overhangs or has_one_guard):
                return []
            items.append((item, own))
        return items

    def _write(self, op: str, writes: Iterable[tuple[Guard, Node, Node, Buffer]], **attrs: Any) -> None:
        """Emits stores whose order is free, with one branch for all that have the same guard."""
        branches: dict[Guard, list[tuple[Node, Node, Buffer]]] = {}
        for guard, index, value, buffer in writes:
            branches.setdefault(guard, []).append((index, value, buffer))
        for guard, stores in branches.items():
            with self._emitter.when(self._index.condition(guard)):
                for index, value, buffer in stores:
                    self._emitter.add(op, None, index, value, buffer=buffer, **attrs)

    def _word(self, tensor: Tensor, values: list[Node]) -> Node:
        """The word that holds some neighbouring elements in memory."""
        if self.per_word(tensor) > 1:
            return self._numerics.pack(values, tensor.dtype)
        if tensor.dtype == boolean:
            return self._emitter.select(values[0], 1, 0, u32)
        return self._emitter.bitcast(values[0], self._word_type(tensor))

    def atomically(self, tensor: Tensor, address: Expr, guard: Guard) -> Iterator[tuple[Buffer, Node]]:
        """Gives the atomic buffer and the index of an element's word, in a branch for each page that may hold it."""
        for buffer, index, is_here in self._places(tensor, 1, address // self.per_word(tensor)):
            buffer.access = "atomic"
            with self._emitter.when(self._index.condition(guard + is_here)):
                yield buffer, index

    def _field(self, tensor: Tensor, address: Expr, value: Node) -> tuple[Node, Node]:
        """For a narrow element: a mask of the other bits of its word, and its new bits in their place."""
        emitter, width = self._emitter, 8 * tensor.dtype.itemsize
        shift = emitter.convert(self._index.node(address % self.per_word(tensor) * width), u32)
        mask = emitter.op("shl", emitter.const((1 << width) - 1, u32), shift)
        return emitter.op("not", mask), emitter.op("shl", self._numerics.pack([value], tensor.dtype), shift)

    def reaches_parts(self, tensor: Tensor) -> bool:
        """Whether the device can load or store one narrow element of a tensor alone, with no atomics."""
        is_offered = self._planning.target.features >= {"addresses", "narrow_stores"}
        return is_offered and self.per_word(tensor) > 1 and tensor not in self._updated

    def store_directly(self, tensor: Tensor, addresses: list[Expr], values: list[Node], guards: list[Guard]) -> None:
        """Stores narrow elements one by one, where `reaches_parts` says that the device can."""
        buffer = self._buffer_of_parts(tensor)
        self._index.share(addresses)
        writes = [
            (guard, self._index.node(address), self._numerics.pack([value], tensor.dtype), buffer)
            for address, value, guard in zip(addresses, values, guards, strict=True)
        ]
        self._write("store_part", writes, size=tensor.dtype.itemsize)

    def store_part(self, tensor: Tensor, address: Expr, value: Node, guard: Guard) -> None:
        """Stores a narrow element that no other thread stores, in a word whose other elements they may.

        One atomic clears its bits, and another sets the new ones.
        """
        others, bits = self._field(tensor, address, value)
        for buffer, index in self.atomically(tensor, address, guard):
            self._emitter.add("atomic", None, index, others, buffer=buffer, kind="and")
            self._emitter.add("atomic", None, index, bits, buffer=buffer, kind="or")

    def accumulate(self, tensor: Tensor, address: Expr, value: Node, guard: Guard, kind: str) -> None:
        """Combines a value into an element, with one of the device's own atomics."""
        for buffer, index in self.atomically(tensor, address, guard):
            self._emitter.add("atomic", None, index, value, buffer=buffer, kind=kind)

    def update(self, tensor: Tensor, address: Expr, guard: Guard, change: Callable[[Node], Node]) -> None:
        """Replaces an element by `change` of it, by compare-and-swap. It tries until no other thread came between."""
        emitter, per_word = self._emitter, self.per_word(tensor)
        if own := self.private.get(tensor):
            with emitter.when(self._index.condition(guard)):
                index = self._index.node(address)
                value = change(self.element(tensor, Fetched(emitter.load(own, index), 0, ())))
                emitter.store(own, index, self._word(tensor, [value]))
            return
        for buffer, index in self.atomically(tensor, address, guard):
            with emitter.loop():
                old = emitter.load(buffer, index)
                value = change(self.element(tensor, Fetched(old, address % per_word if per_word > 1 else 0, ())))
                if per_word > 1:
                    others, bits = self._field(tensor, address, value)
                    new = emitter.op("or", emitter.op("and", old, others), bits)
                else:
                    new = self._word(tensor, [value])
                emitter.add("break_if", None, emitter.add("exchange", boolean, index, old, new, buffer=buffer))
