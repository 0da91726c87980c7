"""Decides what a compilation may assume about shapes, and so which calls share it.

An extent is *literal*, and baked into the shaders, until it changes between calls. From then on it is a uniform, and
the plan knows only its *class*: a range, and a number that it is a multiple of. Calls in the same classes share a plan.
The larger a call, the more its speed depends on its schedule, and so the finer its classes.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Mapping
from typing import Literal

from kgen.ir.nodes import walk
from kgen.ir.plan import MAX_ELEMENTS, Fact
from kgen.ir.target import BINDING_ALIGNMENT, Limits
from kgen.ir.tensor import Function, bound_axes, carried, extent_symbol, indices, offset_symbol, stride_symbol
from kgen.ir.types import round_up
from kgen.runtime.layout import Layout
from kgen.runtime.symbolic import surely_equal

Shapes = Literal["auto", "literal", "uniform"]

_SMALL_CALL, _LARGE_CALL = 1 << 14, 1 << 20
"""The sizes at which classes become finer, in elements of a call's largest tensor."""

_LONGEST_UNROLLED = 16
"""The longest window whose extent stays literal, so that it is unrolled. A longer one is a loop anyway."""

_EXTENT_CLASSES = (8, 64, 512, 4096, 32768, _LARGE_CALL - 1, MAX_ELEMENTS)
"""The greatest extent of each class, in large calls."""


def page_bytes(limits: Limits) -> int:
    """Gives the size of a page, which is the part of a large tensor that one binding covers."""
    return limits.max_binding_bytes // BINDING_ALIGNMENT * BINDING_ALIGNMENT


def extents_of(layouts: Mapping[str, Layout]) -> dict[str, int]:
    """Gives the value of each extent symbol of the arguments."""
    return {extent_symbol(name, d): n for name, layout in layouts.items() for d, n in enumerate(layout.shape)}


def placement_of(layouts: Mapping[str, Layout]) -> dict[str, int]:
    """Gives the strides of the arguments that are not row-major, and the offsets that are not 0, by symbol."""
    values: dict[str, int] = {}
    for name, layout in layouts.items():
        if not layout.is_dense:
            values.update((stride_symbol(name, d), stride) for d, stride in enumerate(layout.strides))
        if not surely_equal(layout.offset, 0):
            values[offset_symbol(name)] = layout.offset
    return values


def unrolled_symbols(function: Function) -> frozenset[str]:
    """Gives the symbols in the extents of windows, and of the state that loops reduce. Both are far faster unrolled."""
    nodes = list(walk(function.body))
    reduced = {axis for node in nodes if node.op == "reduce" for axis in bound_axes(node)}
    sums = (index for node in nodes if node.op == "load" for index in indices(node) if index.op != "load")
    axes = {axis for index in sums if index.axes - reduced for axis in index.axes}
    axes.update(*(param.axes for node in nodes if node.op == "range" for param in carried(node)))
    return frozenset(
        atom.text for axis in axes & reduced if axis.extent is not None for atom in axis.extent.variables()
    )


class ShapeHistory:
    """The record of which symbols of one trace have changed between calls.

    `pinned` ones are always literal. With "auto" shapes, so are short `unrolled` ones, except in small calls.
    """

    def __init__(self, shapes: Shapes, pinned: Mapping[str, int], unrolled: frozenset[str] = frozenset()) -> None:
        self._shapes, self._pinned = shapes, pinned
        self._unrolled = unrolled if shapes == "auto" else frozenset()
        self._first: dict[str, int] = {}
        self._changed: set[str] = set()

    def classify(
        self, extents: Mapping[str, int], placement: Mapping[str, int], elements: int
    ) -> tuple[Hashable, dict[str, Fact]]:
        """Gives a key that is equal for calls that may share a plan, and the facts to compile that plan with.

        `elements` is the size of the call's largest tensor.
        """
        elements = max(elements, *extents.values(), 0)
        facts = {}
        for name, value in extents.items():
            is_unrolled = name in self._unrolled and value <= _LONGEST_UNROLLED and elements > _SMALL_CALL
            is_uniform = self._varies(name, value) and not is_unrolled
            facts[name] = _extent_fact(value, elements) if is_uniform else _literal(value)
        uniform = [name for name, fact in facts.items() if fact.low < fact.high]
        longest = None
        if uniform and _SMALL_CALL < elements < _LARGE_CALL:
            longest = max(uniform, key=extents.__getitem__)
        for name, value in placement.items():
            is_unit = abs(value) <= 1 and not name.endswith(offset_symbol(""))
            is_uniform = not is_unit and self._varies(name, value)
            facts[name] = _step_fact(value, elements) if is_uniform else _literal(value)
        return key_of(facts, longest), facts

    def _varies(self, name: str, value: int) -> bool:
        """Notes a symbol's value, and says whether it is to be a uniform."""
        if self._shapes == "literal" or name in self._pinned:
            return False
        if self._shapes == "uniform":
            return True
        if self._first.setdefault(name, value) != value:
            self._changed.add(name)
        return name in self._changed


def key_of(facts: Mapping[str, Fact], longest: str | None = None) -> Hashable:
    """Gives the key of the calls that these facts admit. In calls of middle size, the longest extent is part of it."""
    return longest, *((name, fact.low, fact.high, fact.multiple) for name, fact in facts.items())


def literal_key(values: Mapping[str, int]) -> Hashable:
    """Gives the key of a plan that is compiled for exactly these values."""
    return None, *((name, value, value, 1) for name, value in values.items())


def _literal(value: int) -> Fact:
    return Fact(value, value, value)


def _multiple(value: int, choices: tuple[int, ...]) -> int:
    """Gives the first of `choices` that divides `value`, or 1."""
    return next((choice for choice in choices if value % choice == 0), 1)


def _extent_fact(value: int, elements: int) -> Fact:
    """Gives the class of a uniform extent, in a call whose largest tensor has so many elements."""
    typical = max(value, 2)
    if elements <= _SMALL_CALL:
        return Fact(typical, 0, _SMALL_CALL)
    if elements < _LARGE_CALL:
        return Fact(typical, 0, _LARGE_CALL, _multiple(value, (4,)))
    place = bisect_left(_EXTENT_CLASSES, value)
    if place == 0:
        return _literal(value) if value < 2 else Fact(value, 2, _EXTENT_CLASSES[0])
    multiple = _multiple(value, (16, 4))
    low, high = _EXTENT_CLASSES[place - 1] + 1, _EXTENT_CLASSES[place]
    return Fact(value, round_up(low, multiple), high // multiple * multiple, multiple)


def _step_fact(value: int, elements: int) -> Fact:
    """Gives the class of a uniform stride or offset, in a call whose largest tensor has so many elements."""
    if elements <= _SMALL_CALL:
        multiple = 1
    elif elements < _LARGE_CALL:
        multiple = _multiple(value, (4,))
    else:
        multiple = _multiple(value, (16, 8, 4))
    return Fact(value, 0, MAX_ELEMENTS, multiple) if value > 0 else Fact(value, -MAX_ELEMENTS, 0, multiple)
