"""A trace is used again only for constants that no kernel can tell apart."""

import collections
import dataclasses
import enum
import functools
import math
import types
import typing

import numpy as np
import pytest

import kgen as kg

pytestmark = pytest.mark.usefixtures("on_the_oracle")

SETTINGS = {"gain": 1.0}


def gains(read, constants):
    """What a kernel that returns `read(constant)` gives for each of some constants in turn."""

    @kg.kernel
    def kernel(x, *, constant):
        return x[0] * read(constant)

    return [float(kernel(np.ones(1, np.float32), constant=constant)) for constant in constants]


@dataclasses.dataclass(frozen=True)
class Derived:
    factor: dataclasses.InitVar[float]

    def __post_init__(self, factor):
        object.__setattr__(self, "gain", factor)
        object.__setattr__(self, "table", [np.array([factor])])


class Slotted:
    __slots__ = ("gain",)


@dataclasses.dataclass(frozen=True)
class WithSlot(Slotted):
    pass


def with_gain(thing, gain):
    object.__setattr__(thing, "gain", gain)
    return thing


class Tuple(tuple):
    pass


class Integer(int):
    pass


class Text(str):
    pass


MAKERS = {
    "an InitVar": Derived,
    "a slot": lambda gain: with_gain(WithSlot(), gain),
    "a tuple": lambda gain: with_gain(Tuple(), gain),
    "an int": lambda gain: with_gain(Integer(), gain),
    "a str": lambda gain: with_gain(Text(), gain),
    "a lambda": lambda gain: with_gain(lambda: 0, gain),
    "a partial": lambda gain: with_gain(functools.partial(abs), gain),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_an_attribute_that_is_no_field_counts(make):
    assert gains(lambda c: c.gain, map(make, [1.0, 2.0, 1.0])) == [1, 2, 1]


def test_a_mutable_attribute_counts_by_what_it_holds():
    def changed():
        constant = Derived(1.0)
        yield constant
        constant.table[0][0] = 3.0
        yield constant

    assert gains(lambda c: c.table[0][0], changed()) == [1, 3]


@dataclasses.dataclass(frozen=True)
class Computed:
    scale: typing.ClassVar[float] = 1.0

    @property
    def gain(self):
        try:
            return SETTINGS["gain"]
        except KeyError:
            return 0.0

    def __neg__(self):
        return self.gain

    def __iter__(self):
        yield self.gain

    def __index__(self):
        return int(self.gain)

    def __str__(self):
        return "-" * int(self.gain)

    def method(self):
        return 1.0


class Mode(enum.Enum):
    ONLY = 0


def defaulted(*, gain=1.0):
    return gain


def change_setting(patch):
    patch.setitem(SETTINGS, "gain", 2.0)


def add_attribute(patch):
    patch.setattr(Computed, "extra", 2.0, raising=False)


CHANGES = {
    "its items": (Computed(), lambda c: sum(c), change_setting),
    "its unpacked items": (Computed(), lambda c: max(0.0, *c), change_setting),
    "its index": (Computed(), lambda c: (0, 1, 2)[c], change_setting),
    "its text": (Computed(), lambda c: len(f"{c}"), change_setting),
    "getattr's default": (Computed(), lambda c: getattr(c, "extra", 1.0), add_attribute),
    "hasattr": (Computed, lambda c: 2 if hasattr(c, "extra") else 1, add_attribute),
    "a property": (Computed(), lambda c: c.gain, change_setting),
    "an operator": (Computed(), lambda c: -c, change_setting),
    "a class attribute": (Computed(), lambda c: c.scale, lambda patch: patch.setattr(Computed, "scale", 2.0)),
    "a method": (Computed(), lambda c: c.method(), lambda patch: patch.setattr(Computed, "method", lambda _: 2.0)),
    "an enum": (with_gain(Mode.ONLY, 1.0), lambda c: c.gain, lambda patch: patch.setattr(Mode.ONLY, "gain", 2.0)),
    "a default": (defaulted, lambda c: c(), lambda patch: patch.setitem(defaulted.__kwdefaults__, "gain", 2.0)),
}


@pytest.mark.parametrize(("constant", "read", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_behind_one_constant_is_seen(monkeypatch, constant, read, change):
    def changed():
        yield constant
        change(monkeypatch)
        yield constant

    assert gains(read, changed()) == [1, 2]


@pytest.mark.parametrize("eq", [False, True])
def test_equal_constants_differ_where_a_kernel_asks_which_one_it_is(eq):
    kind = dataclasses.make_dataclass("Token", [], frozen=True, eq=eq)
    first, second = kind(), kind()
    read = (lambda c: c is first) if eq else (lambda c: c == first)
    assert gains(read, [first, second, first]) == [1, 0, 1]


def test_the_sign_of_a_nan_and_the_order_of_a_set_count():
    assert gains(lambda c: math.copysign(1, c), [math.nan, -math.nan]) == [1, -1]
    assert gains(lambda c: tuple(c)[-1], [frozenset([0, 8]), frozenset([8, 0])]) == [8, 0]


def test_constants_that_are_alike_share_a_trace():
    @kg.kernel
    def kernel(x, *, a, b):
        return x[0] * a.gain * a.table[0][0] * b.gain * sum(b) * getattr(b, "extra", 1) * len(str(b))

    for _ in range(3):
        kernel(np.ones(1, np.float32), a=Derived(2.0), b=Computed())
    assert kernel.cache_info().misses == 1


class AlwaysEqual(int):
    def __eq__(self, other):
        return True

    def __hash__(self):
        return 0


@dataclasses.dataclass(frozen=True, init=False)
class Length(float):
    pass


@pytest.mark.parametrize("kind", [AlwaysEqual, Length])
def test_a_number_counts_by_its_value_whatever_its_class_says(kind):
    assert gains(lambda c: float(c), [kind(1), kind(2)]) == [1, 2]


@pytest.mark.parametrize("kind", [collections.deque, bytearray, lambda items: dict(enumerate(items))])
def test_any_container_behind_a_constant_counts_by_what_it_holds(kind):
    def changed():
        table = kind([1])
        constant = with_gain(WithSlot(), types.MappingProxyType(table) if isinstance(table, dict) else table)
        yield constant
        table[0] = 2
        yield constant

    assert gains(lambda c: c.gain[0], changed()) == [1, 2]


def test_the_metadata_of_a_numpy_type_counts():
    assert gains(lambda c: c.metadata["gain"], [np.dtype("f4", metadata={"gain": g}) for g in (1.0, 2.0)]) == [1, 2]
