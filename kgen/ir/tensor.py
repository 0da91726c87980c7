"""The tensor IR: what a kernel means, with no word on how it runs.

A value is a node with a type and a set of axes. It is strictly typed: pointwise ops, reductions, scans and loop
variables use only f32, i32, u32, i64 and bool. The narrow types come out of `load`, `cast` and `bitcast`, and go
only into `cast`, `bitcast` and `store`. Indices and loop bounds are i32.

op        args                    attrs                meaning
const                             value                A bool, int or float that the type holds exactly.
size                              expr                 An `Expr` of argument extents and integer scalars, as i32.
scalar                            name                 A run-time scalar argument, converted by the host to this type.
index                             axis                 The position along an axis.
(pointwise)  operands                                  See `pointwise.py`.
load      *indices [[where] fill] tensor               With `fill`, gives it outside the tensor; without, raises. With
                                                       `where` too, raises outside the tensor where that holds.
                                                       Elsewhere it may give the fill, unless `where` has an
                                                       axis that the indices lack.
store     *indices value where    tensor, mode,        `mode` is one of STORE_MODES. `value` has the tensor's type. It
          [expected] *spans       fetches              runs once for each point of its node's axes. "exchange" is a
                                                       "set" whose points take turns, and "compare" one that stores
                                                       only over `expected`. If it `fetches`, it has a `result`.
report    where *shown *spans     kind, message,       Where `where` holds, fails or prints, by its `kind`: bounds,
                                  remedy               assert or print. `message` is formatted with the shown values.
                                                       It runs as a store does.
reduce    value *spans            kind, over           `kind` is one of REDUCTIONS. `over` is a tuple of axes, which
                                                       `value` need not have. argmax and argmin count row-major
                                                       through `over`; along a span, they give the axis's index.
scan      *values [span]          over, kind           Inclusive, along `over` (one axis). Its block takes the earlier
                                                       values, then the later ones, and gives their combination: it is
                                                       pointwise, has no axes, and reads nothing outside itself but
                                                       values with no axes. `kind` is sum, prod or max when the block is
                                                       just that, else None.
span      start stop              over                 Limits the axes `over`, taken as one row-major index, to
                                                       `start..stop-1`. Its axes are those of its bounds.
range     start stop *initial     step                 A loop with a literal, non-zero step. Block: counter *carried.
tiles     span *initial                                A loop over chunks of a span. Block: chunk *carried, where
                                                       `chunk` stands for the current part of the span.
while     *initial                                     Block: *carried. Its results are the condition on the carried
                                                       values, then their next values, which count where it holds.
result    loop, scan or store     position             One of the values that a loop or scan ends with. Of a store:
                                                       what each point found at its position, or 0 unless `where`.
param                                                  A block's parameter. A chunk has no type, and the attr `over`. A
                                                       bool that a range carries may be marked `running`: once it is
                                                       false, the rounds that are left change nothing for that element.
assert    condition *shown        error, message,      Top level only, and of `const`, `size`, `scalar` and pointwise
                                  remedy               nodes alone. `error` is shape or bounds; `message` is formatted
                                                       with the shown values.

There is no `if`: both arms are computed, their effects take the condition in their `where`, and the op `where` chooses.

Every reduce, scan and store that runs along the axis of a `tiles` loop takes that loop's chunk as a span, and so
gains the axes of its bounds. A carried value has the same axes as its parameter and its result; its initial and next
values may have fewer. It has the axes of its loop's bounds or condition, and of every loop around that. Bounds of a
`range` may have axes too; then each element counts for itself, the counter has those axes, and so does every store
inside. The same holds for the condition of a `while`, which an element leaves for good once that fails.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from kgen.errors import Source
from kgen.ir.index import Expr, product
from kgen.ir.nodes import Axis, Block, Node
from kgen.ir.types import DType

REDUCTIONS = ("sum", "prod", "max", "min", "any", "all", "argmax", "argmin")
STORE_MODES = ("set", "add", "min", "max", "and", "or", "xor", "exchange", "compare")
LOOPS = ("range", "tiles", "while")

_BOUND_ARGUMENTS = {"range": 2, "tiles": 1, "while": 0}
"""How many of a loop's arguments come before its initial values."""


@dataclass(eq=False, slots=True)
class Tensor:
    """An array in memory. Names are unique in a function. The shape of an argument is its `extent_symbol`s.

    One that the kernel makes is dense and row-major, and starts with any content: `kg.zeros` is a store.
    """

    name: str
    dtype: DType
    shape: tuple[Expr, ...]

    @property
    def size(self) -> Expr:
        """The number of elements."""
        return product(self.shape)

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"


@dataclass(frozen=True, slots=True)
class Scalar:
    """A run-time scalar argument. An integer one is also a variable of `Expr`s, under its name."""

    name: str
    kind: Literal["f", "i", "b"]


@dataclass(frozen=True, slots=True)
class Hints:
    """What a kernel's author would like of its schedules. They change only speed."""

    tiles: tuple[tuple[str, int], ...] = ()
    """The positions that a workgroup takes at a time, by the name of the axis."""
    threads: int | None = None

    def __bool__(self) -> bool:
        return bool(self.tiles or self.threads)


NO_HINTS = Hints()


@dataclass(eq=False, slots=True)
class Function:
    """A kernel, for one choice of types, ranks and constants."""

    name: str
    params: tuple[Tensor | Scalar, ...]
    made: list[Tensor]
    """The tensors that the kernel makes: its results, and any that it uses along the way."""
    body: Block
    returns: tuple[Tensor, ...]
    fast_math: bool = False
    doc: str = ""
    at: Source | None = None
    hints: Hints = NO_HINTS


def dense_strides(shape: Sequence[Expr]) -> tuple[Expr, ...]:
    """The strides of a row-major tensor, in elements."""
    strides, stride = [], Expr(1)
    for extent in reversed(shape):
        strides.append(stride)
        stride *= extent
    return tuple(reversed(strides))


def extent_symbol(tensor: str, dimension: int) -> str:
    """The name of the variable that holds an argument's extent along a dimension."""
    return f"{tensor}.shape{dimension}"


def is_extent_symbol(name: str) -> bool:
    """Whether a variable's name is one that `extent_symbol` gives."""
    return name.rstrip("0123456789").endswith(".shape")


def has_only_extents(value: Expr) -> bool:
    """Whether the arguments' extents alone decide an expression, with no scalar argument or other variable."""
    return all(is_extent_symbol(atom.text) for atom in value.variables())


def stride_symbol(tensor: str, dimension: int) -> str:
    """The name of the variable that holds an argument's stride. It counts elements, and may be zero or negative."""
    return f"{tensor}.stride{dimension}"


def offset_symbol(tensor: str) -> str:
    """The name of the variable that holds how many elements into its buffer an argument's first element lies."""
    return f"{tensor}.offset"


def claim_name(wanted: str, taken: set[str]) -> str:
    """A name like `wanted` that is not yet among those `taken`. It is added to them."""
    name, count = wanted, 1
    while name in taken:
        count += 1
        name = f"{wanted}_{count}"
    taken.add(name)
    return name


def has_effect(node: Node) -> bool:
    """Whether a node must run even if nothing uses it."""
    return node.op in ("store", "report", "assert")


def reads_memory(node: Node) -> bool:
    """Whether a node gives a value from its tensor. A load does, and so does an atomic whose result is used."""
    return node.op == "load" or bool(node.attrs.get("fetches"))


def written_tensors(nodes: Iterable[Node]) -> set[Tensor]:
    """The tensors that nodes write: by stores, or as the homes that planning gives the results of loops and atomics."""
    written = set()
    for node in nodes:
        if node.op == "store":
            written.add(node.attrs["tensor"])
        written.update(node.attrs.get("homes", {}).values())
    return written


def indices(access: Node) -> tuple[Node, ...]:
    """The indices of a load or store."""
    return access.args[: len(access.attrs["tensor"].shape)]


def fill_of(load: Node) -> Node | None:
    """What a load gives outside its tensor, or None if that is a bounds error."""
    return load.args[-1] if len(load.args) > len(load.attrs["tensor"].shape) else None


def checked_where(load: Node) -> Node | None:
    """The condition on which a load with a fill raises outside its tensor all the same. None if it has none."""
    return load.args[-2] if len(load.args) == len(load.attrs["tensor"].shape) + 2 else None


def expected_value(store: Node) -> Node | None:
    """What a store of the mode "compare" stores over. None for the other modes."""
    return store.args[len(store.attrs["tensor"].shape) + 2] if store.attrs["mode"] == "compare" else None


def shown_values(report: Node) -> tuple[Node, ...]:
    """The values that a report's message shows."""
    return tuple(arg for arg in report.args[1:] if arg.type is not None)


def running_flag(loop: Node) -> Node | None:
    """The carried value by which the elements of a range say that they have left it, if there is one."""
    return next((param for param in carried(loop) if param.attrs.get("running")), None)


def stored(store: Node) -> tuple[Node, Node]:
    """The value of a store, and its `where`."""
    rank = len(store.attrs["tensor"].shape)
    return store.args[rank], store.args[rank + 1]


def spans(node: Node) -> tuple[Node, ...]:
    """The spans and chunks among the arguments of a reduce, scan or store."""
    return tuple(arg for arg in node.args if arg.type is None and "over" in arg.attrs)


def bound_axes(node: Node) -> tuple[Axis, ...]:
    """The axes that a reduce, scan or tiles loop runs along."""
    if node.op == "tiles":
        node = node.args[0]
    elif node.op not in ("reduce", "scan"):
        return ()
    over: tuple[Axis, ...] = node.attrs["over"]
    return over


def initial_values(loop: Node) -> tuple[Node, ...]:
    """The values that a loop's carried variables have before its first round."""
    return loop.args[_BOUND_ARGUMENTS[loop.op] :]


def carried(loop: Node) -> tuple[Node, ...]:
    """The parameters of a loop's block that stand for its carried variables: all but the counter or chunk."""
    return loop.body.params if loop.op == "while" else loop.body.params[1:]


def next_values(loop: Node) -> tuple[Node, ...]:
    """The values that a round hands to the next: all of the block's results but the condition of a `while`."""
    return loop.body.results[1:] if loop.op == "while" else loop.body.results


def axes_of(node: Node) -> frozenset[Axis]:
    """The axes that a node has, given its arguments. Parameters and the results of loops state their own."""
    if node.op == "result" and node.args[0].op in ("scan", "store"):
        return node.args[0].axes
    if node.op in ("param", "result"):
        return node.axes
    if node.op == "index":
        return frozenset([node.attrs["axis"]])
    parts = (*node.args, *carried(node)) if node.op in LOOPS else node.args
    axes = frozenset[Axis]().union(*(part.axes for part in parts))
    if node.op in ("reduce", "sample"):
        return axes - set(node.attrs["over"])
    if node.op == "scan":
        return axes | set(node.attrs["over"])
    # An effect repeats along any further axes that it was given.
    return axes | node.axes if node.op in ("store", "report") else axes
