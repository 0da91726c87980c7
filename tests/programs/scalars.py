"""Random functions of integers, full of control flow, that Python itself can run for one element at a time.

The other programs compare a device with the oracle, and both start from what the front end built. These compare that
with Python.
"""

import itertools

import numpy as np

import kgen as kg
from tests.programs.running import load, raise_refusal

_VARIABLES = ("a", "b", "c")
_SLOTS = 6
_HEAD = """\
import dataclasses
import typing

import kgen as kg


class Pair(typing.NamedTuple):
    left: object
    right: object

    def __add__(self, other):
        return Pair((self.left + other.right) % 97, (self.right + other.left) % 89)


@dataclasses.dataclass(frozen=True)
class Box:
    item: object

    @property
    def half(self):
        return self.item // 2 if self.item % 2 == 0 else self.item


@kg.kernel
def program(x, y, table, counts, marks, n):
    (p,) = kg.axes(1)
    local = kg.zeros((x.shape[0], {slots}), kg.i32)
    result = element(x[p], y[p], table, counts, marks, local, p, n)
    return kg.cast(result, kg.i32).order(p)


def element(a, b, table, counts, marks, local, p, n):
    c, pair, box, items = 1, Pair(a, 2), Box(b), [3, a]
"""


class _Writer:
    """Writes the body of `element`. Every number in it stays from 0 to a few thousand."""

    def __init__(self, random):
        self.random, self.lines, self._numbers = random, [], itertools.count()

    def pick(self, *options):
        return self.random.choice(options)

    def number(self, names, depth=2):
        if depth == 0:
            reads = ["pair.left", "pair.right", "box.half", "items[0]", "items[1]", "n"]
            return self.pick(*names, *names, *reads, str(self.random.randrange(9)))
        x, y = self.number(names, depth - 1), self.number(names, self.pick(0, depth - 1))
        return self.pick(
            lambda: f"({x} + {y}) % 101",
            lambda: f"({x} * {y} + 1) % 53",
            lambda: f"({x} if {self.condition(names, depth - 1)} else {y})",
            lambda: f"(table[{x}] if {x} < 7 else {y})",
            lambda: f"({x} % 3 {self.pick('and', 'or')} {y})",
            lambda: f"local[p, {x} % {_SLOTS}]",
            lambda: x,
        )()

    def condition(self, names, depth=1):
        x, y = self.number(names, depth), self.number(names, 0)
        plain = self.pick(f"{x} < {y}", f"({x}) % {self.pick(2, 3, 5)} == 0", f"{x} != {y}", f"not ({x}) % 4")
        guarded = self.pick(f"({y} < 7 and table[{y}] > 3)", f"({y} >= 7 or table[{y}] > 3)")
        return self.pick(plain, plain, plain, guarded, f"({plain} {self.pick('and', 'or')} {guarded})")

    def block(self, indent, names, depth, in_loop):
        for _ in range(self.pick(1, 2, 2, 3)):
            forms = [self.assignment] * 3 + [self.store]
            if depth:
                forms += [self.branch] * 3 + [self.loop] * 2
            self.pick(*forms)(indent, names, depth - 1, in_loop)

    def write(self, indent, line):
        self.lines.append("    " * indent + line)

    def assignment(self, indent, names, *_):
        value = self.number(names)
        whole = (f"pair += Pair({value}, b)", f"box = Box({value})", f"items[{self.pick(0, 1)}] = {value}")
        self.write(indent, self.pick(*(f"{name} = {value}" for name in _VARIABLES * 2), *whole))

    def store(self, indent, names, *_):
        x, y = self.number(names, 1), self.number(names, 1)
        # With `0 * p`, each element has a position of its own to update, even if all of them are the same one.
        forms = [f"local[p, {x} % {_SLOTS}] = {y}"] * 2 + [f"marks[p] = (marks[p] * 3 + {x}) % 1009"]
        forms += [f"counts[{x} % 3 + 0 * p] += {y}", f"counts[3 + {x} % 2 + 0 * p] ^= {y}"]
        self.write(indent, self.pick(*forms))

    def branch(self, indent, names, depth, in_loop):
        for word in ["if", *self.pick([], [], ["else"], ["elif"], ["elif", "else"])]:
            self.write(indent, "else:" if word == "else" else f"{word} {self.condition(names)}:")
            exits = [f"return {self.number(names, 1)}", *["break", "break", "continue"] * in_loop]
            ending = self.pick(*exits) if self.random.random() < (0.5 if in_loop else 0.12) else None
            if ending is None or self.random.random() < 0.5:
                self.block(indent + 1, names, depth, in_loop)
            if ending:
                self.write(indent + 1, ending)

    def loop(self, indent, names, depth, in_loop):
        counter, limit = f"t{next(self._numbers)}", f"({self.number(names, 1)}) % 5"
        if self.random.random() < 0.55:
            bounds = self.pick("3", "10", "n", limit, f"{limit}, -1, -2")
            self.write(indent, f"for {counter} in {self.pick(*[f'range({bounds})'] * 5, '(2, a)')}:")
        else:
            self.write(indent, f"{counter} = 0")
            test = self.pick(f"{counter} < {limit}", f"{counter} < 4", f"{counter} < 5 and {self.condition(names, 0)}")
            is_endless = self.random.random() < 0.25
            self.write(indent, f"while {'True' if is_endless else test}:")
            self.write(indent + 1, f"{counter} += 1")
            if is_endless:
                self.write(indent + 1, f"if {counter} > {limit}:")
                self.write(indent + 2, self.pick("break", "break", f"return {counter}"))
        self.block(indent + 1, (*names, counter), depth, True)
        if self.random.random() < 0.2:
            self.write(indent, "else:")
            self.block(indent + 1, names, 0, in_loop)


def generate(random):
    """The source of a module with a kernel `program`, which calls `element` for each element."""
    writer = _Writer(random)
    writer.block(1, _VARIABLES, random.choice([2, 2, 3]), False)
    writer.write(
        1, f"return (a + 3 * b + 5 * c + 7 * pair.right + box.item + items[0] + local[p, a % {_SLOTS}]) % 10007"
    )
    return _HEAD.replace("{slots}", str(_SLOTS)) + "\n".join(writer.lines) + "\n"


def disagreement(source, device, seed):
    """None if the kernel on a device gives just what Python does."""
    module, draw = load(source), np.random.default_rng(seed)
    count, n = draw.choice([1, 5, 37, 150]), int(draw.integers(4))
    x, y, table = (draw.integers(0, most, size, np.int32) for most, size in [(20, count), (12, count), (9, 7)])
    counts, marks, local = np.zeros(5, np.int32), np.zeros(count, np.int32), np.zeros((count, _SLOTS), np.int32)
    results = [module["element"](x[p], y[p], table, counts, marks, local, p, n) for p in range(count)]
    want = {"the result": results, "counts": counts, "marks": marks}
    got = {"counts": np.zeros_like(counts), "marks": np.zeros_like(marks)}
    try:
        with device:
            got["the result"] = module["program"](x, y, table, got["counts"], got["marks"], n)
    except kg.Error as error:
        raise_refusal(device, error)
        raise
    return next((f"{name} is {got[name]}, not {want[name]}" for name in want if np.any(got[name] != want[name])), None)
