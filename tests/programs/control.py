"""Random control flow, local arrays, atomics and reports, nested in one another and in the other statements."""

import contextlib

from tests.programs.draft import KIND, STORAGE, WILD, Tensor, Value, names, points, tupled
from tests.programs.expressions import convert, tame
from tests.programs.statements import Statements

_SLOTS = 5
_MOST_TURNS = 3000
"""Atomics that give a value are slow to simulate where many meet."""


def generate(random, has_i64=True):
    """The source of a module with a kernel `program`, a function `arguments`, and the sizes of its `CALLS`."""
    draft = Control(random, has_i64)
    aimed = {
        "matrices": (draft.matrix_tiles, draft.matrix_tiles, draft.product_tensor),
        "packed": (draft.packed_product,),
        "flat": (draft.product_tensor,),
        **dict.fromkeys(("long", "wide", "deep"), (draft.long_pass,)),
    }.get(draft.regime)
    if aimed and draft.chance(0.85):
        draft.pick(*aimed)()
    for _ in range(draft.pick(0, 0, 1) if draft.returned else draft.pick(1, 1, 1, 2, 2, 3)):
        draft.statement()
    return draft.source()


def _positions(space):
    """A term that is 0, and has every axis of `space`."""
    return f"0 * ({' + '.join(axis.name for axis in space) or 0})"


class Control(Statements):
    def statement(self):
        if self.chance(0.55):
            return super().statement()
        forms = [self.branches] * 3 + [self.self_paced] * 3 + [self.ragged_rows, self.loop_after_pass, self.turns]
        return self.pick(*forms)()

    def condition(self, space):
        """A condition that has just the axes of `space`."""
        return f"({self.value(space, 'bool', 1)} & ({_positions(space)} == 0))"

    @contextlib.contextmanager
    def scope(self, heading, varying, **changes):
        """A block that elements enter on their own along some axes. The tensors that it makes end with it."""
        tensors, returned = list(self.tensors), list(self.returned)
        with self.block(heading, pinned=self.pinned | set(varying), **changes):
            yield
        self.tensors[:] = [tensor for tensor in self.tensors if tensor in tensors or tensor.name in self.parameters]
        self.returned = returned

    def prepare(self, space):
        """What a nest of blocks works on: variables to assign, and actions whose tensors are made before it."""
        carried = [self.carry(space, self.pick(*self.kinds)) for _ in range(self.pick(1, 1, 2))]
        actions = [lambda each=each: self._advance(each, space, self.pick(0, 1, 1, 2)) for each in carried]
        for make in self.some([self.storing, self.storing, self.local_array, self.atomics, self.reporting], 0, 2):
            actions.append(make(space, carried[0]))
        return carried, actions

    def storing(self, space, _):
        target = self.target(space)
        return lambda: self.store_into(target, space, 1, self.pinned)

    def local_array(self, space, carried):
        """A tensor with a few slots for each element, which it reads and writes at positions from data."""
        name, kind, own = self.name("local"), carried.kind, names(space)
        dtype = self.pick(*STORAGE[kind]) if kind != "f32" else kind
        self.write(f"{name} = kg.zeros({tupled([*(axis.size for axis in space), str(_SLOTS)])}, kg.{dtype})")
        self.returned += [name] * self.risky

        def slot():
            return f"{name}[{own}{', ' * bool(space)}{self.leaf(space, 'i32')}.astype(kg.i32) % {_SLOTS}]"

        def act():
            self.write(f"{slot()} = {tame(self.value(space, kind, 1), carried.bound)}")
            self.values.append(Value(f"{slot()}.astype(kg.{kind})", kind, frozenset(space), carried.bound))
            self.values += self.values[-1:] * 2
            self._advance(carried, space, 0)

        return act

    def atomics(self, space, _):
        """Atomics, and a sum of what they give that is the same in whichever order the elements take their turns."""
        table, total = self.name("t"), self.name("t")
        op = self.pick("add", "add", "and", "or", "xor", "min", "max", "set", "compare")
        dtype = self.pick("i32", "i32", "u32", "u32" if op in ("and", "or", "xor") else "f32")
        self.write(f"{table}, {total} = kg.zeros(7, kg.{dtype}), kg.zeros(7, kg.i32)")
        each = self.name("k")
        self.write(f"{each} = kg.arange(7)")
        if op in ("and", "min"):
            self.write(f"{table}[{each}] = 13")
        self.epilogue.append(f"{total}[{each}] += {table}[{each}].astype(kg.i32)")
        self.returned.append(total)

        def act():
            if points(space) * self.rounds > _MOST_TURNS:
                return self.write("pass")
            index = self.let(f"({self.leaf(space, 'i32')}.astype(kg.i32) + {_positions(space)}) % 7", "i32", space)
            where = self.let(self.pick("True", self.condition(space)), "bool", space)
            del self.values[-2:]
            # All elements give the same, or else what they find and what stays add up to what they gave.
            given = f"({self.leaf(space, 'i32')}.astype(kg.i32) & 63)" if op == "set" else "3"
            options = '"set", expected=0' if op == "compare" else f'"{op}"'
            found = f"kg.atomic({table}, {index}, {given}, {options}, where={where}).astype(kg.i32)"
            return self.write(f"{total}[{index}] += {found}")

        return act

    def reporting(self, space, _):
        def act():
            shown = f"{self.leaf(space, 'i32')}.astype(kg.i32)"
            if self.chance(0.5):
                self.write(f'kg.debug_print("seen", {shown}, where={shown} % 16 == 1)')
            else:
                self.write(f'assert {shown} % 64 < {63 if self.risky else 64}, "too large"')

        return act

    def body(self, space, actions, depth, exits=()):
        """A few actions, with further blocks among them. `exits` are the statements that may leave a loop from here."""
        for _ in range(self.pick(1, 2, 2, 3)):
            roll = self.random.random()
            if depth and roll < 0.3:
                self.arms(space, actions, depth - 1, exits)
            elif depth and roll < 0.4 and self.rounds <= 6:
                self.paced_loop(space, actions, depth - 1)
            elif exits and roll < 0.6:
                with self.scope(f"if {self.condition(self.some(sorted(self.pinned), 0, 3))}:", ()):
                    self.write(self.pick(*exits))
            else:
                self.pick(*actions)()

    def arms(self, space, actions, depth, exits=()):
        # An exit keeps elements out of the rest of its loop, so its condition has only the axes that the loop has.
        varying = self.some(sorted(self.pinned) if exits else space, 0, 2)
        words = ["if", *self.pick([], ["else"], ["else"], ["elif"], ["elif", "else"])]
        headings = ["else:" if word == "else" else f"{word} {self.condition(varying)}:" for word in words]
        for heading in headings:
            with self.scope(heading, varying):
                self.body(space, actions, depth, exits)

    def paced_loop(self, space, actions, depth):
        varying = self.some(space, 0, 2)
        every = [*varying, *sorted(self.pinned)]
        count = f"({self.leaf(varying, 'i32')}.astype(kg.i32) + {_positions(every)}) % 4"
        counter, exits = self.name("r"), self.pick((), ("break",), ("break", "continue"), ("continue",))
        if self.chance(0.5):
            heading = f"for {counter} in range({self.pick(count, self.scalar(3), '3', '9, 0, -3')}):"
        else:
            self.write(f"{counter} = {count}")
            heading = f"while {counter} > 0:"
        with self.scope(heading, varying, rounds=self.rounds * 3):
            if heading.startswith("while"):
                self.write(f"{counter} -= 1")
            elif count not in heading:
                self.write(f"if {count} == 0: {self.pick('break', 'continue')}")
            self.values.insert(0, Value(f"kg.cast({counter}, kg.i32)", "i32", self.pinned))
            self.body(space, actions, depth, exits)

    def _nest(self, form):
        space, self.epilogue = self.more_axes([], 1, 2), []
        carried, actions = self.prepare(space)
        form(space, actions)
        for line in self.epilogue:
            self.write(line)
        self.keep(self.pick(*carried), space)

    def branches(self):
        self._nest(lambda space, actions: self.arms(space, actions, self.pick(0, 1, 1, 2)))

    def self_paced(self):
        self._nest(lambda space, actions: self.paced_loop(space, actions, self.pick(0, 1, 1, 2)))

    def turns(self):
        self._nest(lambda space, actions: self.atomics(space, None)())

    def ragged_rows(self):
        """Rows of different lengths in one flat tensor, each of which works through its own entries."""
        (row,), name, j = self.more_axes([], 1, 1) or self.axes[-1:], self.name("t"), self.name("e")
        dtype = self.pick("i32", "i32", "u32", "u8", "i16")
        length = self.let(f"({self.leaf([row], 'i32')}.astype(kg.i32) + {_positions([row])}) % 4", "i32", [row])
        stop = self.let(f"kg.cumsum({length}, over={row.name})", "i32", [row])
        self.write(f"{name} = kg.zeros(3 * {row.size.name}, kg.{dtype})")
        with self.scope(f"for {j} in range({stop} - {length}, {stop}):", [row], rounds=self.rounds * 3):
            self.write(f"{name}[{j}] {self.pick('=', '+=', '^=')} {self.value([row], KIND[dtype], 1)}")
            if self.chance(0.7):
                self.write(f"{name}[{j}] = {name}[{j}] * 3 + ({name}[{j} - 1] if {j} > {stop} - {length} else 1)")
        self.returned.append(name)

    def loop_after_pass(self):
        """A loop that starts from a scan, a reduction or a product, each of which may be split or repacked."""
        space = self.more_axes([], 1, 2)
        made = self.pick(self.scan, self.scan, self.reduction, self.product)(space, "i32", 0)
        if self.chance(0.5):
            axes = [axis for axis in space if axis in made.axes]
            tensor = Tensor(self.name("t"), "i32", tuple(axis.size for axis in axes), WILD)
            self.write(f"{tensor.name} = {made}.astype(kg.i32).order({names(axes)})")
            self.returned += [tensor.name] * self.risky
            made = made._replace(text=f"{tensor.name}[{tupled(axes)}]")
        self.values += [convert(made, "i32")] * 4
        self.keep(self.pick(self.range_loop, self.tiles_loop)(space, 0, stores=self.pick(0, 1)), space)

    def packed_product(self):
        """A product of narrow rows that start on no whole vector, and so are repacked: alone, or with a loop."""
        row, depth, column = self.axes[::2]
        dtype, space = self.pick("f16", "f16", "bf16"), [row, column]
        left, right = (self.argument(dtype, [axis.size, depth.size], 4).name for axis in space)
        term = f"{left}[{row.name}, {depth.name}] * {right}[{column.name}, {depth.name}]"
        total = self.let(f"kg.sum({term}, over={depth.name})", "f32", space, 16 * depth.size.most)
        if self.chance(0.4):
            with self.block(f"for _ in range({self.scalar(2)}):"):
                self.write(f"{total} = {total} % 5 + kg.sum({term}, over={depth.name}) % 7")
        self.keep(total, space)
        if self.chance(0.5):
            self.values += [total] * 4
            self.keep(self.pick(self.range_loop, self.tiles_loop)(space, 0, stores=self.pick(0, 1)), space)
