"""Python that can tell a stand-in from a number, or a value from an equal one, acts the same when it is captured."""

import collections
import datetime
import decimal

import numpy as np
import pytest

import kgen as kg

pytestmark = pytest.mark.usefixtures("on_the_oracle")


def array(*values):
    return kg.asarray(np.float32(values))


NOON = datetime.datetime(2000, 1, 1, 12, tzinfo=datetime.UTC)
EQUALS = {
    "key": ({1: None}, {1.0: None}),
    "key of zero": ({0.0: None}, {-0.0: None}),
    "key in a tuple": ({(1, 2): None}, {(True, 2): None}),
    "member": (frozenset({1}), frozenset({1.0})),
    "range": (range(0, 3, 2), range(0, 4, 2)),
    "complex": (complex(0.0, 1), complex(-0.0, 1)),
    "decimal": (decimal.Decimal("1.0"), decimal.Decimal("1.00")),
    "time": (NOON, NOON.astimezone(datetime.timezone(datetime.timedelta(hours=1)))),
    "default": (collections.defaultdict(int), collections.defaultdict(float)),
}


@pytest.mark.parametrize("name", EQUALS)
def test_equal_arguments_that_differ(name):
    step = kg.capture(lambda x, value: (x + 1, repr(value)))
    assert [step(array(1), value)[1] for value in EQUALS[name] * 2] == list(map(repr, EQUALS[name] * 2))
    assert step.cache_info() == (2, 2)


@pytest.mark.parametrize("name", ["key", "key of zero", "key in a tuple", "range"])
def test_state_that_changes_to_an_equal_value(name):
    table = {}
    step = kg.capture(lambda x: (x + 1, repr(table)))
    for value in EQUALS[name]:
        table.clear()
        table.update(value if isinstance(value, dict) else {"value": value})
        assert [step(array(1))[1] for _ in range(2)] == [repr(table)] * 2
    assert step.cache_info() == (2, 2)
