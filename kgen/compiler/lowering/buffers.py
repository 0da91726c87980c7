"""Moves elements between registers and storage buffers, in the widest items that their addresses allow.

Narrow elements are packed in u32 words on every device. A buffer that is larger than one binding is bound in pages.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kgen.compiler.lowering.indexing import Guard, Indexer
from kgen.compiler.numerics import Numerics
from kgen.compiler.planning.dataflow import position
from kgen.compiler.planning.stages import Stage, page_bytes, pages
from kgen.compiler.planning.state import PlanningState
from kgen.ir.emit import Emitter
from kgen.ir.index import Expr
from kgen.ir.nodes import Node
from kgen.ir.plan import FAULT_BASE, FLAG, Binding, Fault
from kgen.ir.tensor import Tensor
from kgen.ir.thread import Buffer
from kgen.ir.types import DType, boolean, carrier, f32, i32, i64, u32


class Fetched(NamedTuple):
    """An element that is still inside the item that was loaded. The item is zero where `guard` fails."""

    item: Node
    place: int | Expr
    guard: Guard


def _row_of(load: Node) -> Hashable:
    """What the loads `x[..., 0]`, `x[..., 1]` and so on of one row have in common. None for any other load."""
    at = position(load)
    is_field = len(at) > 1 and isinstance(at[-1], Expr) and at[-1].literal is not None
    return (load.attrs["tensor"], *at[:-1]) if is_field else None


class Buffers:
    """The storage buffers of one shader, and the accesses to them.

    A binding has one item type. `widths` caps those of buffers that an earlier try used in several.
    Of a buffer in `parts`, only those bytes are bound: an earlier try `reached` no others.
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
        self._planning, self._emitter, self._index, self._numerics, self._caps = (
            planning,
            emitter,
            index,
            numerics,
            widths,
        )
        self._parts = parts
        self.reached: dict[str, range] = {}
        """The bytes that accesses may touch, in each buffer of a fixed size that is larger than one binding."""
        self._written = {planning.placement[tensor].home for tensor in stage.writes}
        self._written.update(tensor.name for tensor in stage.shared if not stage.phases)
        self._summed = {n.attrs["tensor"] for n in stage.nodes if n.op == "store" and n.attrs["mode"] != "set"}
        self._swapped = {n.attrs["tensor"] for n in stage.nodes if n.op == "store" and n.attrs["mode"] != "add"}
        self._fields: dict[Hashable, set[Hashable]] = {}
        """For each row that is read by literal last indices, those indices. Such loads share their items."""
        for node in stage.nodes:
            if node.op == "load" and (row := _row_of(node)):
                self._fields.setdefault(row, set()).add(position(node)[-1])
        self._pages: dict[tuple[str, int], list[Buffer]] = {}
        self._unsized: dict[str, list[Buffer]] = {}
        """Buffers to which only single narrow elements have been stored, which fits any width."""
        self.flag = Buffer("flag", u32, access="atomic", note="raised by a fault")
        self.bindings = {self.flag: Binding(FLAG)}
        self.tallies: dict[Tensor, Buffer] = {}
        """Shared arrays that stand in for tensors."""
        self.private = {
            tensor: Buffer(tensor.name, u32, access="private", length=placement.typical_bytes // u32.itemsize)
            for tensor in sorted(stage.writes, key=lambda tensor: tensor.name)
            if (placement := planning.placement[tensor]).private
        }
        self._shared = stage.shared
        words = max((place.stop for place in stage.shared.values()), default=0)
        self.rows = Buffer("rows", u32, 1, "write", words, ", ".join(tensor.name for tensor in stage.shared))
        """The shared array that holds this workgroup's row of each tensor that phases hand on."""

    def clashes(self) -> dict[str, int]:
        """The narrowest width of each buffer that was used in several."""
        used: dict[str, list[int]] = {}
        for home, width in self._pages:
            used.setdefault(home, []).append(width)
        return {home: min(widths) for home, widths in used.items() if len(widths) > 1}

    def last_pages(self, used: set[Buffer]) -> set[Buffer]:
        """The last page of each tensor. It is bound even if unused, since it tells the host how large that may be."""
        return {buffers[-1] for buffers in self._pages.values() if not used.isdisjoint(buffers)}

    def report(self, fault: Fault, condition: Node) -> None:
        """Raises the device's flag where a condition holds, for a fault that has no record."""
        emitter, number = self._emitter, self._planning.fault(fault)
        if condition.op != "const" or condition.attrs["value"]:
            with emitter.when(condition):
                code = emitter.op("add", emitter.pure("uniform", u32, name=FAULT_BASE), number)
                emitter.add("atomic", None, self._index.node(0), code, buffer=self.flag, kind="max")

    def _word_type(self, tensor: Tensor) -> DType:
        is_raw = self.per_word(tensor) > 1 or self._planning.placement[tensor].pooled or tensor in self._shared
        is_swapped = tensor in self._summed and tensor.dtype == f32 and not self.accumulates(tensor)
        return u32 if is_raw or is_swapped else tensor.dtype

    def accumulates(self, tensor: Tensor) -> bool:
        """Whether the device has atomics for all that the stage does to a tensor, and needs no compare-and-swap."""
        if self._planning.placement[tensor].pooled:
            return False
        has_floats = "float_atomics" in self._planning.target.features
        is_float_sum = tensor.dtype == f32 and tensor not in self._swapped and tensor not in self.tallies
        return tensor.dtype in (i32, u32) or (has_floats and is_float_sum)

    def per_word(self, tensor: Tensor) -> int:
        """How many elements share one 32-bit word."""
        return 1 if self._planning.placement[tensor].pooled else max(4 // tensor.dtype.itemsize, 1)

    def _widths(self, tensor: Tensor) -> list[int]:
        is_scalar = tensor.dtype == i64 or tensor in self._summed or tensor in self.private or tensor in self._shared
        cap = 1 if is_scalar else self._caps.get(self._planning.placement[tensor].home, 4)
        return [width for width in (4, 2, 1) if width <= cap]

    def _bind(self, tensor: Tensor) -> list[Buffer]:
        """A new binding for each page of a tensor's buffer."""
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
        """For each page: its buffer, the item's index in it, and whether the item is there."""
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
        for buffer in buffers:
            first = self.bindings[buffer].first_byte // item_bytes
            if (item.high < first and buffer is not buffers[0]) or (
                item.low >= first + size and buffer is not buffers[-1]
            ):
                continue
            after = self._index.less(first - 1, item) if buffer is not buffers[0] else ()
            before = self._index.less(item, first + size) if buffer is not buffers[-1] else ()
            yield buffer, self._index.node(item - first), after + before

    def _reach(self, tensor: Tensor, start: int, stop: int) -> None:
        placement = self._planning.placement[tensor]
        if not self._planning.sectioned or placement.pooled or pages(self._planning, tensor) == 1:
            return
        if all(value.literal is not None for value in (*tensor.shape, *placement.strides, placement.offset)):
            start = min(max(start, 0), placement.typical_bytes - 1) // 256 * 256
            stop = max(min(stop, placement.typical_bytes), start + 1)
            known = self.reached.get(placement.home, range(start, stop))
            self.reached[placement.home] = range(min(start, known.start), max(stop, known.stop))

    def _items(self, addresses: Sequence[Expr], length: int) -> dict[Expr, list[int]] | None:
        """The registers in each item of `length` elements, if their places in it are known now."""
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
        """Loads the items that hold some elements. Buffers are whole items long, so any element's guard will do.

        A wide item is worth loading if half of it is used, by this load and others like it: `sharers` in all.
        """
        per_word, distinct = self.per_word(tensor), len(set(addresses))
        is_written = self._planning.placement[tensor].home in self._written
        moment = load if is_written else None
        distinct *= 1 if is_written else len(self._fields.get(_row_of(load), ())) or 1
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
        return [
            Fetched(self._load(tensor, 1, address // per_word, guard, moment), address % per_word, guard)
            for address, guard in zip(addresses, guards, strict=True)
        ]

    def _load(self, tensor: Tensor, width: int, item: Expr, guard: Guard, moment: Hashable) -> Node:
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
        self, tensor: Tensor, addresses: Sequence[Expr], values: list[Node], guards: Sequence[Guard], overhangs: bool
    ) -> bool:
        """Stores whole words, if the addresses allow. With `overhangs`, what a guard rules out is only padding."""
        emitter, per_word = self._emitter, self.per_word(tensor)
        for width in self._widths(tensor):
            length = width * per_word
            items = self._items(addresses, length) if length > 1 else {}
            groups = [(item, sorted(rs, key=lambda r: addresses[r].constant)) for item, rs in (items or {}).items()]
            if length == 1:
                groups = [(address, [register]) for register, address in enumerate(addresses)]
            if groups and all(
                [addresses[r].constant % length for r in rs] == list(range(length))
                and (overhangs or len({guards[r] for r in rs}) == 1)
                for _, rs in groups
            ):
                break
        else:
            return False
        zero, writes = emitter.const(0, carrier(tensor.dtype)), []
        self._index.share([item for item, _ in groups])
        for item, rs in groups:
            guard = guards[rs[0]]
            kept = [values[r] if guards[r] == guard else self._index.masked(values[r], guards[r], zero) for r in rs]
            whole = emitter.vector([self._word(tensor, kept[n : n + per_word]) for n in range(0, length, per_word)])
            for buffer, index, is_here in self._places(tensor, width, item):
                writes.append((guard + is_here, index, whole, buffer))
        self._write("store", writes)
        return True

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
        """The bits of a word that are not the element's, and the element's new bits in their place."""
        emitter, width = self._emitter, 8 * tensor.dtype.itemsize
        shift = emitter.convert(self._index.node(address % self.per_word(tensor) * width), u32)
        mask = emitter.op("shl", emitter.const((1 << width) - 1, u32), shift)
        return emitter.op("not", mask), emitter.op("shl", self._numerics.pack([value], tensor.dtype), shift)

    def stores_directly(self, tensor: Tensor) -> bool:
        """Whether the device can store one narrow element of it with no atomics."""
        is_offered = self._planning.target.features >= {"addresses", "narrow_stores"}
        return is_offered and self.per_word(tensor) > 1 and tensor not in self._summed

    def store_directly(self, tensor: Tensor, addresses: list[Expr], values: list[Node], guards: list[Guard]) -> None:
        home = self._planning.placement[tensor].home
        sized = next((buffers for (other, _), buffers in self._pages.items() if other == home), None)
        if sized is None and home not in self._unsized:
            self._unsized[home] = self._bind(tensor)
        (buffer,) = sized or self._unsized[home]
        self._index.share(addresses)
        writes = [
            (guard, self._index.node(address), self._numerics.pack([value], tensor.dtype), buffer)
            for address, value, guard in zip(addresses, values, guards, strict=True)
        ]
        self._write("store_part", writes, size=tensor.dtype.itemsize)

    def store_part(self, tensor: Tensor, address: Expr, value: Node, guard: Guard) -> None:
        """Stores a narrow element that no other thread stores, in a word that others may."""
        others, bits = self._field(tensor, address, value)
        for buffer, index in self.atomically(tensor, address, guard):
            self._emitter.add("atomic", None, index, others, buffer=buffer, kind="and")
            self._emitter.add("atomic", None, index, bits, buffer=buffer, kind="or")

    def accumulate(self, tensor: Tensor, address: Expr, value: Node, guard: Guard, kind: str) -> None:
        """Joins a value to an element, with one of the device's own atomics."""
        for buffer, index in self.atomically(tensor, address, guard):
            self._emitter.add("atomic", None, index, value, buffer=buffer, kind=kind)

    def update(self, tensor: Tensor, address: Expr, guard: Guard, change: Callable[[Node], Node]) -> None:
        """Replaces an element by `change` of it, trying again until no other thread came between."""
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
