"""Random statements: new tensors, stores and loops."""

import re

from tests.programs.draft import EXACT, KIND, STORAGE, WILD, Axis, Tensor, Value, names, points, tupled
from tests.programs.expressions import Expressions, convert, narrowed, tame

_BIT_SIGNS = {"and": "&", "or": "|", "xor": "^"}
_MOST_ROUNDS = 20
_MOST_SWAPS = 5000
"""Stores that compare and swap are slow to simulate where many meet."""
_ROOM = EXACT // 16
"""What one statement may add to a float tensor in all."""


class Statements(Expressions):
    def statement(self):
        forms = [self.new_tensor] * 5 + [self.store] * 4 + [self.product_tensor] * 2 + [self.matrix_tiles, self.sweeps]
        forms += [self.interleave, self.reread]
        self.pick(*forms, self.range_statement, self.range_statement, self.tiles_statement, self.tiles_statement)()

    def new_tensor(self):
        space = self.more_axes([], self.pick(1, 1, 2, 2, 0), 3)
        for _ in range(self.pick(1, 1, 2)):
            self.keep(self.value(space, None, self.pick(1, 2, 2, 3)), space)

    def product_tensor(self):
        long = [axis for axis in self.axes if axis.size.most >= 8]
        depth = self.more_axes([], 1, 1, long)
        space = self.more_axes(depth, 2, 2, [axis for axis in long if axis not in depth])
        space += self.more_axes(space + depth, 0, 1, [axis for axis in self.axes if axis not in space + depth])
        self.product(space, "f32", self.pick(0, 0, 1))
        total = self.values[-1] if self.values and self.values[-1].axes <= set(space) else self.leaf(space, "f32")
        if self.chance(0.5):
            total = self._float_op(convert(total, "f32"), self.value(space, "f32", 1))
        if self.chance(0.15):
            total, space = self.reduce(total, space[:1]), space[1:]
        self.keep(total, space)

    def long_pass(self):
        """Reductions and scans along the longest axis, which are split."""
        long = self.axes[0]
        others = self.more_axes([long], 2 if self.regime == "deep" else 0, 2, self.axes[2:])
        for _ in range(self.pick(1, 1, 2)):
            kind, space = self.pick(*self.kinds), [*others, long]
            if self.regime == "deep":
                self.keep(self.product(others, "f32", 0, [long]), others)
            elif self.chance(0.4):
                self.keep(self.scan(space, kind, 1, long), space)
            else:
                total = self.reduce(self.value(space, kind, 1), [long, *others[: self.pick(0, 0, 1)]])
                self.keep(self.pointwise(space, total.kind, 0) if self.chance(0.3) else total, others)

    def interleave(self):
        """Stores into parts of one tensor, which may or may not overlap."""
        space = self.more_axes([], 1, 2)
        dtype, i, n = self.pick(*STORAGE[self.pick(*self.kinds)]), space[-1].name, space[-1].size.name
        name, rest = self.name("t"), [axis.name for axis in space[:-1]]
        shape = tupled([*(axis.size for axis in space[:-1]), f"2 * {n} + 2"])
        self.write(f"{name} = kg.zeros({shape}, kg.{dtype})")
        places = [
            f"2 * {i}",
            f"2 * {i} + 1",
            f"2 * {i} + 2",
            f"{i} + 0",
            f"{i} + {n}",
            f"{i} + {space[-1].size.most // 9}",
        ]
        for place in self.some(places[: 5 + (len(space[-1].size.values) == 1)], 2, 3):
            value = tame(self.value(space, KIND[dtype], 1), 50)
            self.write(
                f"{name}[{tupled([*rest, place])}] {self.pick('=', '=', '+=' if dtype != 'i64' else '=')} {value}"
            )
        self.returned.append(name)

    def reread(self):
        """A tensor that is read just where it was stored, along more axes than its value had."""
        space = self.more_axes([], 1, 3)
        value, name = self.value(self.some(space, 0, 2), None, 1), self.name("t")
        self.write(f"{name} = {value}.astype(kg.{value.kind}).order({names(space)})")
        self.returned += [name] * self.risky
        self.values += [value._replace(text=f"{name}[{names(space)}]", axes=frozenset(space))] * 4
        self.keep(self.pick(self.scan, self.reduction, self.loop_result)(space, value.kind, 0), space)

    def keep(self, value, space):
        """Puts a value into a new tensor."""
        dtype = self.pick(*STORAGE[value.kind])
        value = narrowed(value, dtype)
        axes = self.some([a for a in self.axes if a in value.axes or (a in space and self.chance(0.5))], 9, 9)
        tensor = Tensor(self.name("t"), dtype, tuple(axis.size for axis in axes), max(value.bound, 1))
        dimensions = [axis.name for axis in axes]
        if len(axes) > 1 and self.chance(0.15):
            dimensions[-2:] = [tupled(axes[-2:])]
        else:
            self.tensors.append(tensor)
        if self.chance(0.15) and tensor in self.tensors:
            self.write(f"{tensor.name} = kg.empty({tupled(tensor.shape)}, kg.{dtype})")
            self.write(f"{tensor.name}[{tupled(axes)}] = {value}")
        else:
            self.write(f"{tensor.name} = {value}.order({', '.join(dimensions)})")
        if self.risky or not self.returned or self.chance(0.8):
            self.returned.append(tensor.name)

    def target(self, space):
        """A tensor to store into, most of whose dimensions are like those of `space`."""
        known = [t for t in self.tensors if t.writable and all(any(a.size == s for a in space) for s in t.shape)]
        if known and self.chance(0.5):
            return self.pick(*known)
        shape = [axis.size for axis in self.some(space, max(len(space) - 1, 1), 3)]
        dtype = self.pick(*STORAGE[self.pick(*self.kinds)])
        bound = self.pick(100, EXACT if dtype == "f32" else 9)
        if self.chance(0.6) and (tensor := self.argument(dtype, shape, bound)).writable:
            return tensor
        tensor = Tensor(self.name("t"), dtype, tuple(shape), bound if dtype in STORAGE["f32"] else WILD)
        self.write(f"{tensor.name} = kg.zeros({tupled(shape)}, kg.{dtype})")
        self.tensors.append(tensor)
        self.returned.append(tensor.name)
        return tensor

    def store(self):
        space = self.more_axes([], 1, 3)
        for _ in range(self.pick(1, 1, 2)):
            self.store_into(self.target(space), space)

    def store_into(self, tensor, space, depth=2, needs=()):
        """A plain store has no duplicate positions, even along the axes `needs`, which it repeats along."""
        scatters, indices, unused, is_inside = self.chance(0.35), [], self.some(space, 9, 9), True
        for size in tensor.shape:
            matching = sorted((a for a in unused if a.size == size), key=lambda a: a not in needs)
            axis = matching[0] if matching else None
            if axis and not (scatters and self.chance(0.7)):
                i, n = axis.name, size.name
                text = self.pick(*[i] * 9, f"{n} - 1 - {i}", f"({i} + 1) % {n}", f"{i} + 1", f"2 * {i}")
                index, stays = Value(text, "i32", frozenset([axis])), n in text or text == i
                unused.remove(axis)
            else:
                index, stays = self.index(size, axis, space if scatters else [], is_stored=True)
            indices.append(index)
            is_inside &= stays
        used = frozenset().union(*(index.axes for index in indices))
        axes = [axis for axis in space if axis in used or axis in self.pinned or axis.role == "counter"]
        repeats = scatters or not used.issuperset(needs)
        op = self._store_op(tensor, repeats, points(axes) * self.rounds)
        if op is None or (op in ("add", "xor") and any(axis.role == "chunk" and axis not in used for axis in needs)):
            return self.write("pass")
        value = self.value(axes, tensor.kind, depth)
        if op == "set" and tensor in self.tensors and self.chance(0.4):
            old = Value(f"{tensor.name}.get({', '.join(map(str, indices))}, fill=0)", tensor.kind, used, tensor.bound)
            old = old._replace(text=f"{tensor.name}[{tupled(map(str, indices))}]") if is_inside else old
            value = self._float_op(old, value) if old.kind == "f32" else old._replace(text=f"({old} ^ {value})")
        value = tame(
            value, _ROOM // (points(axes) * self.rounds) if op == "add" else min(tensor.bound, self._most(tensor))
        )
        return self._write_store(tensor, indices, value, op, self._conditions(tensor, indices, is_inside, axes))

    @staticmethod
    def _most(tensor):
        return WILD if tensor.bound == WILD else _ROOM if tensor.dtype == "f32" else 256

    def _store_op(self, tensor, repeats, terms):
        ops = ["min", "max"] + ["set"] * (0 if repeats else 8)
        if tensor.kind != "f32":
            ops.append(self.pick(*_BIT_SIGNS))
        if tensor.kind != "f32" or (tensor.bound == EXACT and terms <= _ROOM):
            ops += ["add"] * 4
        if repeats and terms > _MOST_SWAPS and tensor.dtype not in ("i32", "u32"):
            ops = []
        if tensor.dtype == "i64":
            ops = [] if repeats else ["set"]
        return self.pick(*ops) if ops else None

    def _conditions(self, tensor, indices, is_inside, axes):
        conditions = [str(self.value(axes, "bool", 1))] if self.chance(0.2) else []
        if not is_inside and not (self.risky and self.chance(0.5)):
            for index, size in zip(indices, tensor.shape, strict=True):
                position = f"kg.cast({size.name} - 1, kg.i32)" if index.text == "-1" else f"kg.cast({index}, kg.i32)"
                conditions.append(f"({position} >= 0) & ({position} < {size.name})")
        return conditions

    def _write_store(self, tensor, indices, value, op, conditions):
        place = tupled(map(str, indices))
        if conditions or op in ("min", "max"):
            where = f", where={' & '.join(conditions)}" if conditions else ""
            self.write(f'kg.scatter({tensor.name}, {place}, {value}, op="{op}"{where})')
        else:
            sign = {"set": "", **_BIT_SIGNS}.get(op, "+" if tensor.kind == "bool" else self.pick("+", "+", "-"))
            self.write(f"{tensor.name}[{place}] {sign}= {value}")

    def loop_result(self, space, kind, depth):
        if self.rounds > 6 or any(axis.role == "chunk" for axis in space):
            return self.leaf(space, kind)
        loop = self.pick(self.range_loop, self.while_loop, self.tiles_loop)
        return convert(loop(space, depth), kind)

    def range_statement(self):
        space = self.more_axes([], 1, 2)
        self.keep(self.range_loop(space, 1, stores=self.pick(0, 1, 1, 2)), space)

    def tiles_statement(self):
        space = self.more_axes(self.axes[:1], 0, 3)
        self.keep(self.tiles_loop(space, 1, stores=self.chance(0.4)), space)

    def matrix_tiles(self):
        """A tiles loop with sides long enough for tiled products."""
        space = self.more_axes(self.axes[1:2], 2, 2, [self.axes[0], *self.axes[2:]])
        space = (
            self.more_axes([*space, self.axes[1]], 0, self.pick(0, 1), [a for a in self.axes if a not in space]) + space
        )
        self.keep(self.tiles_loop(space, 0, forms=(self._attention, self._attention, self._total)), space)

    def sweeps(self):
        """Loops, at times nested, that read and write the same few tensors."""
        space = self.more_axes([], 0, 2)
        self.range_loop(space, 0, stores=self.pick(1, 2), nests=True)

    def carry(self, space, kind):
        first = tame(self.leaf(space, kind), 50)
        first = Value("1.0", kind, bound=1) if kind == "f32" and self.chance(0.3) else first
        text = first if kind == "f32" else f"{first}.astype(kg.{kind})"
        return self.let(f"kg.cast({text}, kg.{kind})", kind, {*space, *self.pinned}, 50 if kind == "f32" else WILD)

    def _loop_bound(self, space):
        """An integer that surely has the axes that it lists. A carried value may gain some in a later round."""
        bound = self.leaf(self.some(space, 0, 2), "i32")
        if not re.search(r"\bv\d+\b", bound.text):
            return bound
        zeros = "".join(f" + 0 * {axis.name}" for axis in sorted(bound.axes) if axis.role != "counter")
        return bound._replace(text=f"({bound}.astype(kg.i32){zeros})")

    def _range_bounds(self, space):
        """The arguments of a range, its most rounds, the size that it counts through, and the axes of its bounds."""
        short = [s for s in self.sizes if s.most <= _MOST_ROUNDS and self.fits([*space, Axis("", s)])]
        if short and self.chance(0.45):
            size = self.pick(*short)
            n = size.name
            return self.pick(n, n, f"1, {n}", f"{n} - 1, -1, -1", f"0, {n}, 2"), max(size.most, 1), size, frozenset()
        if self.chance(0.35):
            count = self._loop_bound(space)
            return self.pick("{}", "1, {}", "{}, 0, -2").format(f"{count}.astype(kg.i32) % 4"), 3, None, count.axes
        return self.scalar(self.pick(0, 1, 2, 3, 3)), 3, None, frozenset()

    def range_loop(self, space, depth, stores=0, nests=False):
        bounds, rounds, size, varying = self._range_bounds(space)
        counter = Axis(self.name("r"), size, "counter")
        inner = [*space, counter] if size else list(space)
        targets = [self.target(inner) for _ in range(stores)]
        carried = [self.carry(space, self.pick(*self.kinds)) for _ in range(self.pick(1, 1, 2))]
        pinned = self.pinned | {axis for axis in varying if axis.role != "counter"}
        with self.block(f"for {counter.name} in range({bounds}):", rounds=self.rounds * rounds, pinned=pinned):
            self.values.insert(0, Value(f"kg.cast({counter.name}, kg.i32)", "i32", pinned))
            if stores and not pinned and self.chance(0.25):
                self._through_memory(carried[0], space)
            for step in self.some([*targets, *carried], 9, 9):
                if step in targets:
                    self.store_into(step, inner, depth, pinned)
                else:
                    self._advance(step, inner, depth)
                if nests and self.chance(0.3):
                    self._nested(inner, pinned)
        return carried[0]

    def _nested(self, space, pinned):
        """A further loop or store in a loop. What it makes is gone after that loop."""
        tensors, returned = list(self.tensors), list(self.returned)
        roll = self.random.random()
        if pinned or roll < 0.3:
            wider = space + self.more_axes(space, 0, 1, [axis for axis in self.axes if axis not in space])
            self.store_into(self.pick(*(t for t in self.tensors if t.writable)), wider, 1, pinned)
        elif roll < 0.7:
            self.range_loop(space, 0, stores=1)
        else:
            self.tiles_loop(space, 0, stores=True)
        self.tensors[:] = [tensor for tensor in self.tensors if tensor in tensors or tensor.name in self.parameters]
        self.returned = returned

    def _through_memory(self, carried, space):
        """A carried value as a tensor that the round makes, read at other positions."""
        axes = [axis for axis in space if axis.role == "axis"]
        tensor = Tensor(self.name("t"), carried.kind, tuple(axis.size for axis in axes), carried.bound)
        self.write(f"{tensor.name} = {carried}.order({names(axes)})")
        self.values.append(self.load_from(tensor, space))

    def _advance(self, carried, space, depth):
        other = self.value(space, carried.kind, depth)
        if carried.kind == "f32":
            following = tame(self._float_op(carried, other), carried.bound)
        else:
            following = f"({carried} ^ {other})" if carried.kind == "bool" else f"({carried} * 3 + {other})"
        self.write(f"{carried} = {following}.astype(kg.{carried.kind})")

    def while_loop(self, space, depth):
        start = self.value(space, "i32", depth)
        fuel = self.let(f"{start}.astype(kg.i32) % 11", "i32", start.axes | self.pinned)
        carried = self.carry(space, self.pick(*self.kinds))
        with self.block(f"while {fuel} > 0:", elementwise=True, rounds=self.rounds * 4):
            self._advance(carried, space, depth)
            self.write(f"{fuel} = {fuel} {self.pick('// 2', '- 3')}")
        return carried

    def _tiles_bounds(self, space, n):
        """The arguments of kg.tiles, and the axes that they vary along."""
        roll = self.random.random()
        if roll < 0.4 or not space:
            return self.pick(n, n, n, f"1, {n}", f"{n} // 3, {n} - 1"), frozenset()
        if roll < 0.75:
            axis = self.pick(*space)
            causal, window = f"kg.minimum({axis.name} + 1, {n})", f"kg.maximum({axis.name} - 5, 0)"
            return self.pick(causal, causal, f"{window}, {causal}", f"{axis.name}, {n}"), frozenset([axis])
        ends = [self._loop_bound(space) for _ in range(self.pick(1, 2))]
        return ", ".join(f"{end}.astype(kg.i32) % ({n} + 1)" for end in ends), ends[0].axes | ends[-1].axes

    def tiles_loop(self, space, depth, stores=False, forms=()):
        """Each round is one whose effect does not depend on where chunks end."""
        options = [Axis(self.name("c"), size, "chunk") for size in self.sizes]
        chunk = next(iter(self.more_axes(space, 1, 1, options)), None)
        if chunk is None:
            return self.leaf(space, "f32")
        bounds, varying = self._tiles_bounds(space, chunk.size.name)
        pinned = self.pinned | {axis for axis in varying if axis.role != "counter"}
        inner = [*space, chunk]
        target = self.target(inner) if stores else None
        form = self.pick(*forms or (self._total, self._extreme, self._attention, self._running))
        first = {"best": "-kg.inf", "count": "0.0", "total": "0.0"}
        state = {role: self.name(role) for role in first}
        self.write(f"{', '.join(state.values())} = {', '.join(f'kg.cast({x}, kg.f32)' for x in first.values())}")
        known, readable = self.tensors, [tensor for tensor in self.tensors if tensor is not target]
        with self.block(f"for {chunk.name} in kg.tiles({bounds}):", pinned=pinned, tensors=readable):
            text, bound = form(space, chunk, depth, **state)
            if target:
                self.store_into(target, inner, depth, {chunk, *pinned})
        known += [tensor for tensor in readable if tensor not in known]
        return self.let(text, "f32", {*space, *pinned}, bound)

    def _term(self, space, chunk, depth, limit):
        return tame(self.value([*space, chunk], "f32", depth), limit)

    def _total(self, space, chunk, depth, best, count, total):
        if len(space) > 1 and self.chance(0.75):
            dtype = self.pick("f32", "f16", "bf16")
            term = " * ".join(str(self.factor([*side, chunk], dtype, 0)) for side in (space[:-1], space[-1:]))
        else:
            term = self._term(space, chunk, depth, 16)
        self.write(f"{total} = {total} + kg.sum({term}, over={chunk.name})")
        return total, 16 * points([chunk])

    def _extreme(self, space, chunk, depth, best, count, total):
        term, j = self._term(space, chunk, depth, EXACT), chunk.name
        top = self.let(f"kg.max({term}, over={j})", "f32", ())
        self.values.pop()
        self.write(f"{count} = kg.where({top} > {best}, kg.argmax({term}, over={j}).astype(kg.f32), {count})")
        self.write(f"{best} = kg.maximum({best}, {top})")
        return self.pick((best, WILD), (count, points([chunk])))

    def _running(self, space, chunk, depth, best, count, total):
        term, j = self._term(space, chunk, depth, 6), chunk.name
        running = self.let(f"{total} + kg.cumsum({term}, over={j})", "f32", [*space, chunk], 6 * points([chunk]))
        self.write(f"{best} = kg.maximum({best}, kg.max({running}, over={j}))")
        self.write(f"{total} = {total} + kg.sum({term}, over={j})")
        return best, WILD

    def _attention(self, space, chunk, depth, best, count, total):
        """Attention whose weights are 1 at the best score and else 0, so that it is exact."""
        dtype, j = self.pick("f32", "f32", "f16", "bf16"), chunk.name
        outputs = [axis for axis in space if axis not in self.pinned][-1:]
        queries = [axis for axis in space if axis not in outputs]
        over = self.more_axes([*queries, chunk], 1, 1, [a for a in self._free(self.axes) if a not in space])
        if over and queries:
            sides = [*queries, *over], [*queries[1:], chunk, *over]
            text = f"kg.sum({' * '.join(str(self.factor(side, dtype, 0)) for side in sides)}, over={over[0].name})"
            text = f"kg.minimum({text}, 9.0)"
        else:
            text = self._term(queries, chunk, depth, 3)
        values = self.factor([*queries[1:], chunk, *outputs], dtype, 0)
        score, top, weight, decay = map(self.name, ("score", "top", "weight", "decay"))
        self.write(f"{score} = {text}")
        self.write(f"{top} = kg.maximum({best}, kg.max({score}, over={j}))")
        self.write(f"{weight}, {decay} = kg.where({score} == {top}, 1.0, 0.0), kg.where({best} == {top}, 1.0, 0.0)")
        self.write(f"{count} = {count} * {decay} + kg.sum({weight}, over={j})")
        self.write(f"{total} = {total} * {decay} + kg.sum({weight}.astype(kg.{dtype}) * {values}, over={j})")
        self.write(f"{best} = {top}")
        return f"{total} + {count}", 5 * points([chunk])
