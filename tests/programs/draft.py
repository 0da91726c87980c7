"""A program while it is being written: its sizes, axes, tensors and lines.

Every float is either a whole number with a known bound below 2^24, so that sums and products are exact in any order,
or is wild (any value, NaN too) and meets only exact ops. So results are compared with no tolerance.
"""

import contextlib
import itertools
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

EXACT = 2**23
WILD = math.inf
STORAGE = {
    "f32": ("f32", "f32", "f32", "f16", "bf16"),
    "i32": ("i32", "i32", "i32", "i32", "i8", "u8", "i16", "u16"),
    "u32": ("u32",),
    "i64": ("i64",),
    "bool": ("bool",),
}
KIND = {dtype: kind for kind, dtypes in STORAGE.items() for dtype in dtypes}
_VIEWS = ("dense",) * 9 + ("transposed", "offset", "padded", "stepped", "reversed", "broadcast")
_MOST_POINTS = 300_000


class Size(NamedTuple):
    """An extent, and its value in each call."""

    name: str
    values: tuple[int, ...]

    @property
    def most(self):
        return max(self.values)

    @property
    def may_be_zero(self):
        return 0 in self.values


class Axis(NamedTuple):
    name: str
    size: Size
    role: str = "axis"
    """Or "chunk" for the axis of a tiles loop, or "counter" for that of a range over `size`."""


class Value(NamedTuple):
    text: str
    kind: str
    axes: frozenset = frozenset()
    bound: float = WILD

    def __str__(self):
        return self.text


@dataclass(eq=False)
class Tensor:
    name: str
    dtype: str
    shape: tuple[Size, ...]
    bound: float
    """Holds all through the program. At EXACT, there is room for sums into it."""
    writable: bool = True

    @property
    def kind(self):
        return KIND[self.dtype]


def _without_unused(lines):
    """Drops the values that nothing uses, since only the oracle checks the indices of their loads."""
    kept = []
    for line in reversed(lines):
        named = re.match(r"( +)(v\d+) = ", line)
        others = [*lines[: len(lines) - len(kept) - 1], *kept]
        is_unused = named and "atomic" not in line and not any(re.search(rf"\b{named[2]}\b", each) for each in others)
        kept.append(f"{named[1]}pass" if is_unused else line)
    return kept[::-1]


def points(axes):
    return math.prod(max(axis.size.most, 1) for axis in set(axes) if axis.role != "counter")


def names(things):
    return ", ".join(thing.name for thing in things)


def tupled(things):
    things = [getattr(thing, "name", thing) for thing in things]
    return f"({', '.join(things)}{',' * (len(things) == 1)})"


class Draft:
    def __init__(self, random, has_i64):
        self.random, self._numbers = random, itertools.count()
        self.kinds = ["f32"] * 7 + ["i32"] * 5 + ["u32", "bool"] + ["i64"] * has_i64
        self.lines, self.parameters, self.returned = [], {}, []
        self.axes, self.tensors, self.values = [], [], []
        self.pinned = frozenset()
        """The axes along which the loops around vary."""
        self.rounds, self.elementwise, self._indent = 1, False, 1
        self.sizes = self._sizes()
        self.risky = self.chance(0.06) and not any(size.may_be_zero for size in self.sizes)
        """Indices may leave their tensors."""
        for size in self.sizes:
            self._declare(size)

    def chance(self, probability):
        return self.random.random() >= 1 - probability

    def pick(self, *options):
        return self.random.choice(options)

    def some(self, things, least, most):
        return self.random.sample(things, min(self.random.randint(least, most), len(things)))

    def name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def _sizes(self):
        between, pick = self.random.randint, self.pick
        regimes = {
            "tiny": lambda: [between(1, 9), between(1, 9), between(0, 5)],
            "ragged": lambda: [between(8, 70), between(8, 45), between(1, 20)],
            "aligned": lambda: [pick(16, 32, 64, 128), pick(8, 16, 24, 48), pick(1, 2, 4, 8, 16)],
            "row": lambda: [pick(between(100, 1100), 256, 1024), between(1, 14), pick(0, 1, 3, 4, 9)],
            "long": lambda: [pick(between(4000, 20000), between(16385, 40000), 32768), between(1, 3), between(1, 3)],
            "deep": lambda: [pick(between(1024, 1500), 1024), between(8, 14), between(8, 14)],
            "matrices": lambda: [pick(between(17, 80), 32, 64), pick(between(8, 40), 16, 32), pick(between(8, 24), 16)],
            "packed": lambda: [between(8, 20), between(65, 75), between(8, 20)],
            "flat": lambda: [between(512, 530), between(64, 69), 8],
            "wide": lambda: [between(520, 700), between(400, 420), between(1, 2)],
        }
        self.regime = pick(
            *["tiny"] * 7, *["ragged"] * 5, *["aligned", "row", "matrices"] * 3, "long", "packed", *regimes
        )
        first = regimes[self.regime]()
        calls = [first]
        if self.chance(0.15):
            calls.append([pick(n, max(n - 1, 0), between(0, n), between(n // 2, n)) for n in first])
            self.random.shuffle(calls)
        return [Size(f"n{number}", values) for number, values in enumerate(zip(*calls, strict=True))]

    def _declare(self, size):
        source = self.pick("shape", "shape", "shape", "shape", "scalar")
        if source == "scalar":
            self.parameters[size.name] = size.name
        else:
            self.parameters[f"ruler_{size.name}"] = f'data.tensor("u8", ({size.name},))'
            self.write(f"{size.name} = ruler_{size.name}.shape[0]")
        for letter in "ij":
            axis = Axis(letter + size.name[1:], size)
            self.axes.append(axis)
            if source == "shape" and self.chance(0.7):
                self.write(f"({axis.name},) = kg.axes(1); ruler_{size.name}[{axis.name}]")
            else:
                self.write(f"{axis.name} = kg.arange({size.name})")

    def write(self, line):
        self.lines.append("    " * self._indent + line)

    def let(self, text, kind, axes, bound=WILD):
        """Names a value, so that later expressions may share it."""
        value = Value(self.name("v"), kind, frozenset(axes), bound)
        self.write(f"{value} = {text}")
        self.values.append(value)
        return value

    @contextlib.contextmanager
    def block(self, heading, **changes):
        """An indented block. The values that it names, and `changes` to attributes, end with it."""
        self.write(heading)
        changes = {"values": list(self.values), "_indent": self._indent + 1} | changes
        before = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        yield
        vars(self).update(before)

    def fits(self, axes):
        return points([*axes, *self.pinned]) * self.rounds <= _MOST_POINTS

    def more_axes(self, space, least, most, among=None):
        """Axes that can be added to `space` without making it too large. Fewer than `least`, if there are none."""
        chosen, wanted = [], self.random.randint(least, most)
        for axis in self.some(self.axes if among is None else among, 9, 9):
            if len(chosen) < wanted and self.fits([*space, *chosen, axis]):
                chosen.append(axis)
        return chosen

    def argument(self, dtype, shape, bound=None):
        bound = WILD if KIND[dtype] != "f32" else bound or self.pick(2, 4, 4, 9, 100, WILD)
        tensor, view = Tensor(self.name("x"), dtype, tuple(shape), bound), self.pick(*_VIEWS)
        most = None if bound == WILD else min(bound, 100)
        self.parameters[tensor.name] = f'data.tensor("{dtype}", {tupled(shape)}, {most}, "{view}")'
        tensor.writable = view != "broadcast"
        self.tensors.append(tensor)
        if shape and self.chance(0.06):
            alias = Tensor(self.name("x"), dtype, tensor.shape, bound, writable=False)
            self.parameters[alias.name] = tensor.name + self.pick("", "[::-1]")
            self.tensors.append(alias)
        return tensor

    def scalar(self, number):
        name = self.name("s")
        self.parameters[name] = repr(number)
        return name

    def source(self):
        shapes = self.pick("auto", "literal", "uniform", "auto")
        calls = list(zip(*(size.values for size in self.sizes), strict=True))
        made = [f"    {name} = {text}" for name, text in self.parameters.items() if name != text]
        listed = ", ".join(self.parameters)
        return "\n".join(
            [
                f'import kgen as kg\n\nCALLS = {calls}\n\n\n@kg.kernel(shapes="{shapes}")\ndef program({listed}):',
                *(_without_unused(self.lines) if self.risky else self.lines),
                f"    return {', '.join(self.returned)}".rstrip(),
                f"\n\ndef arguments(data, {names(self.sizes)}):",
                *made,
                f"    return [{listed}]\n",
            ]
        )
