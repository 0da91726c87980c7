"""State that C code, or a library that kgen does not look into, reads with no Python naming it."""

import builtins
import collections
import contextlib
import contextvars
import copy
import copyreg
import dataclasses
import enum
import functools
import inspect
import json
import operator
import pickle
import pprint
import string
import threading
import time
import types
from dataclasses import asdict as as_mapping
from operator import attrgetter as getter
from types import SimpleNamespace

import numpy as np
import pytest

import kgen as kg

pytestmark = pytest.mark.usefixtures("on_the_oracle")

NAME = "rate"
ALIAS = getattr


class Plain:
    def __init__(self, rate):
        self.rate = rate


@dataclasses.dataclass(order=True, unsafe_hash=True)
class Record:
    rate: float


def number_in(value):
    """A number that differs with the text of a value."""
    return sum(map(ord, json.dumps(value))) % 251


def compared(a, b):
    return a == b


def through_a_local(holder):
    found = [holder]
    other = found.pop()
    return other != SimpleNamespace(rate=2.0)


def compared_after(fill):
    found = []
    fill(found)
    return found == [TWO]


def matched(holder):
    patterns = SimpleNamespace(expected=SimpleNamespace(rate=2.0))
    match holder:
        case patterns.expected:
            return 1
    return 0


TWO = SimpleNamespace(rate=2.0)
OF_NAMESPACES = {
    "==": lambda holder: holder == SimpleNamespace(rate=2.0),
    "== in a callee": lambda holder: compared([holder], [TWO]),
    "== of a local": through_a_local,
    "== of a result": lambda holder: (lambda: holder)() == TWO,
    "== in tuples": lambda holder: (1, {"a": holder}) == (1, {"a": TWO}),
    "== in a namespace": lambda holder: SimpleNamespace(inner=holder) == SimpleNamespace(inner=TWO),
    "== in a dataclass": lambda holder: Record(holder) == Record(TWO),
    "operator.eq": lambda holder: operator.eq(holder, TWO),
    "__eq__": lambda holder: TWO.__eq__(holder),
    "match": matched,
    "in": lambda holder: TWO in [holder],
    "count": lambda holder: [holder].count(TWO),
    "np.array_equal": lambda holder: np.array_equal([holder], [TWO]),
    "repr": lambda holder: number_in(repr(holder)),
    "str": lambda holder: number_in(str([holder])),
    "map(str)": lambda holder: number_in(list(map(str, [holder]))),
    "f-string": lambda holder: number_in(f"{holder}"),
    "format": lambda holder: number_in("{}".format(holder)),  # noqa: UP032
    "%": lambda holder: number_in("%s" % holder),  # noqa: UP031
    "saferepr": lambda holder: number_in(pprint.saferepr(holder)),
    "__reduce__": lambda holder: number_in(holder.__reduce__()[2]),
    "copy": lambda holder: copy.copy(holder) == TWO,
}
OF_OBJECTS = {
    "vars": lambda holder: number_in(vars(holder)),
    "map(vars)": lambda holder: number_in(list(map(vars, [holder]))),
    "vars of a result": lambda holder: number_in(vars((lambda: holder)())),
    "__dict__ of an item": lambda holder: number_in([holder][len("")].__dict__),
    "__getstate__": lambda holder: number_in(holder.__getstate__()),
    "json": lambda holder: number_in(json.dumps(holder, default=vars)),
    "getattr of an item": lambda holder: (lambda items, n: getattr(items[n], NAME))([holder], 0),
    "getattr of a result": lambda holder: (lambda find: getattr(find(), NAME))(lambda: holder),
    "getattr of a choice": lambda holder: getattr(holder if NAME else None, NAME),
    "getattr by another name": lambda holder: ALIAS(holder, NAME),
    "builtins.getattr": lambda holder: builtins.getattr(holder, NAME),
    "reduce(getattr)": lambda holder: (lambda names: functools.reduce(getattr, names, holder))([NAME]),
    "attrgetter": lambda holder: operator.attrgetter(NAME)(holder),
    "attrgetter by another name": lambda holder: getter(NAME)(holder),
    "getmembers": lambda holder: dict(inspect.getmembers(holder))[NAME],
    "a format that is built": lambda holder: float(("{0." + NAME + "}").format(holder)),
    "Formatter": lambda holder: float(string.Formatter().format("{0." + NAME + "}", holder)),
    "copy": lambda holder: number_in(vars(copy.copy(holder))),
    "deepcopy": lambda holder: number_in(vars(copy.deepcopy([holder])[0])),
}
OF_DATACLASSES = {
    "==": lambda holder: holder == Record(2.0),
    "hash": lambda holder: hash((holder, 1)) % 251,
    "a key": lambda holder: {Record(2.0): 3}.get(holder, 4),
    "sorted": lambda holder: sorted([Record(3.0), holder]).index(holder),
    "repr": lambda holder: number_in(f"{[holder]}"),
    "asdict by another name": lambda holder: as_mapping(holder)[NAME],
    "replace": lambda holder: number_in(repr(dataclasses.replace(holder))),
}
OF_CONTAINERS = {
    "sorted": lambda rows: sorted(rows)[0][1][0],
    "max": lambda rows: max(rows)[1][0],
    "sum": lambda rows: sum(map(sum, map(operator.itemgetter(1), rows))),
    "in": lambda rows: (0, [2.0]) in rows,
    "repr": lambda rows: number_in(repr(rows)),
    "json": number_in,
}


def check(read, write, rates=(2.0, 5.0, 2.0)):
    """The captured function follows each change, and is replayed between them."""
    step, x, seen = kg.capture(lambda x: x * float(read())), kg.asarray(np.float32([1])), set()
    for rate in rates:
        write(rate)
        seen.add(float(read()))
        assert [step(x).item() for _ in range(3)] == [float(read())] * 3
    assert len(seen) > 1 and step.cache_info().replays >= len(rates)


@pytest.mark.parametrize(
    ("kind", "read"),
    [
        pytest.param(kind, read, id=f"{kind.__name__}: {name}")
        for kind, table in [(SimpleNamespace, OF_NAMESPACES), (Plain, OF_OBJECTS), (Record, OF_DATACLASSES)]
        for name, read in table.items()
    ],
)
def test_attributes_that_no_python_names(kind, read):
    holder = kind(rate=1.0)
    check(lambda: read(holder), functools.partial(setattr, holder, "rate"))


@pytest.mark.parametrize("name", OF_CONTAINERS)
def test_items_of_nested_containers(name):
    read, rows = OF_CONTAINERS[name], [(0, [1.0]), (0, [3.0])]
    check(lambda: read(rows), functools.partial(operator.setitem, rows[0][1], 0))


def in_a_nested_namespace():
    owner = Plain({"all": [SimpleNamespace(inner=SimpleNamespace(rate=1.0))]})
    expected = {"all": [SimpleNamespace(inner=TWO)]}
    return lambda: owner.rate == expected, functools.partial(setattr, owner.rate["all"][0].inner, "rate")


def in_a_list_that_a_callee_fills():
    holder = SimpleNamespace(rate=1.0)
    fill = lambda found: found.append(holder)  # noqa: E731
    return lambda: compared_after(fill), functools.partial(setattr, holder, "rate")


def in_a_partial_comparison():
    holder = SimpleNamespace(rate=1.0)
    return functools.partial(operator.eq, holder, TWO), functools.partial(setattr, holder, "rate")


def in_a_partial_getattr():
    holder = Plain(1.0)
    return functools.partial(getattr, holder, NAME), functools.partial(setattr, holder, "rate")


def in_a_partial_method():
    options = [1.0]
    holder = type("Holder", (), {"__call__": functools.partialmethod(lambda _, options: options[0], options)})()
    return holder, functools.partial(operator.setitem, options, 0)


def in_a_null_context():
    options = [1.0]
    context = contextlib.nullcontext(options)
    return lambda: context.__enter__()[0], functools.partial(operator.setitem, options, 0)


def in_a_registry():
    read = functools.singledispatch(lambda _: 0.0)
    return lambda: read(1), lambda new: read.register(int, lambda _: new)


def in_an_event():
    event = threading.Event()
    return event.is_set, lambda new: event.set() if new == 2 else event.clear()


def in_a_metaclass():
    meta = type("Meta", (type,), {"rate": 1.0})
    kind = meta("Kind", (), {})
    return lambda: kind.rate, functools.partial(setattr, meta, "rate")


def in_an_enum():
    kind = enum.Enum("Kind", {"FAST": [1.0]})
    return lambda: kind.FAST.value[0], functools.partial(operator.setitem, kind.FAST.value, 0)


def in_a_subclass_of_str():
    holder = type("Label", (str,), {})("a")
    return lambda: holder.rate, functools.partial(setattr, holder, "rate")


def in_a_polynomial():
    line = np.poly1d([1.0, 1.0])
    return lambda: line(1.0), functools.partial(operator.setitem, line.coeffs, 0)


def in_a_row_of_a_structured_array():
    row = np.zeros(2, [("rate", "f4")])[0]
    return lambda: row["rate"], functools.partial(operator.setitem, row, "rate")


def in_a_mask():
    values = np.ma.array([1.0, 999.0], mask=[False, False], fill_value=999.0)
    return lambda: values.count(), lambda new: operator.setitem(values.mask, 1, new == 2)


def in_a_signature():
    def scaled(rate=1.0):
        pass

    return lambda: inspect.signature(scaled).parameters["rate"].default, lambda new: setattr(
        scaled, "__defaults__", (new,)
    )


def in_a_slice():
    part = slice([1.0], None)
    return lambda: part.start[0], functools.partial(operator.setitem, part.start, 0)


def in_which_attributes_there_are():
    holder = Plain(1.0)
    return lambda: hasattr(holder, "at2"), lambda new: (vars(holder).clear(), setattr(holder, f"at{new:.0f}", 0))


def in_what_a_module_gains():
    owner = Plain(types.ModuleType("options"))
    names = vars(owner.rate)
    return lambda: hasattr(owner.rate, "fast"), lambda new: names.update(fast=1) if new == 5 else names.pop("fast", 0)


def in_a_name_that_hides_a_builtin():
    read = types.FunctionType((lambda: abs(-2)).__code__, {})
    return read, lambda new: new == 2 or read.__globals__.update(abs=lambda _: new)


def in_the_argument_of_a_decorator():
    holder, current = Plain(1.0), [None]

    @contextlib.contextmanager
    def using(options):
        current[0] = options.rate
        yield
        current[0] = None

    return using(holder)(lambda: current[0]), functools.partial(setattr, holder, "rate")


def in_a_context_that_decorates():
    class Using(contextlib.ContextDecorator):
        def __enter__(self):
            current.value = self.rate

        def __exit__(self, *_):
            current.value = None

    context, current = Using(), SimpleNamespace(value=None)
    return context(lambda: current.value), functools.partial(setattr, context, "rate")


def in_the_default_of_a_context_variable():
    holder = Plain(1.0)
    variable = contextvars.ContextVar("options", default=holder)
    return lambda: variable.get().rate, functools.partial(setattr, holder, "rate")


def in_a_default_factory():
    table = collections.defaultdict(float)
    return lambda: table.default_factory(), lambda new: setattr(table, "default_factory", lambda: new)


@pytest.mark.parametrize("make", [value for name, value in list(globals().items()) if name.startswith("in_")])
def test_state_inside_the_objects_of_libraries(make):
    check(*make())


def test_the_classes_and_attributes_of_constant_arguments():
    @dataclasses.dataclass(frozen=True)
    class Options:
        rate = 1.0

    pair = type("Pair", (collections.namedtuple("Pair", "a"),), {"rate": 1.0, "__slots__": ()})
    mode = enum.Enum("Mode", "FAST").FAST
    for argument, holder in (Options(), Options), (pair("a"), pair), (mode, mode):
        step = kg.capture(lambda x, options: x * options.rate)
        for holder.rate in 2.0, 5.0:
            assert [step(kg.asarray(np.float32([1])), argument).item() for _ in range(2)] == [holder.rate] * 2
        assert step.cache_info().replays == 2


def test_a_copy_is_replayed_whatever_other_libraries_can_copy(monkeypatch):
    """SymPy, which PyTorch imports, registers a class from which all of its state can be reached."""
    monkeypatch.setitem(copyreg.dispatch_table, type("Foreign", (), {"numbers": iter([])}), repr)
    holder = Plain(rate=1.0)
    check(lambda: copy.copy(holder).rate, functools.partial(setattr, holder, "rate"))


@pytest.mark.parametrize("copied", [copy.copy, dataclasses.replace])
def test_a_copy_that_is_returned(copied):
    holder = Record([1.0])
    step = kg.capture(lambda x: (x + 1, copied(holder)))
    for holder.rate in [2.0], [5.0]:
        assert [step(kg.asarray(np.float32([1])))[1] for _ in range(2)] == [holder] * 2


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: functools.partial(time.perf_counter_ns), "perf_counter_ns"),
        (lambda: lambda: next(iter(time.perf_counter_ns, 0)), "perf_counter_ns"),
        (lambda: functools.partial(next, np.arange(9.0).flat), "flatiter"),
        (lambda: lambda: len(pickle.dumps(TWO)), "dumps"),
    ],
)
def test_what_c_code_calls_or_advances_is_named_and_not_replayed(make, text):
    read = make()
    step = kg.capture(lambda x: x * (read() % 64))
    with pytest.warns(RuntimeWarning, match=text):
        for _ in range(4):
            step(kg.asarray(np.float32([1])))
    assert step.cache_info().replays == 0


def test_a_namespace_that_is_only_passed_on_may_change_where_it_is_not_read():
    state = SimpleNamespace(rate=2.0, mode="train", step=0, batches=iter(range(9)))
    layers = SimpleNamespace(layer0=3.0)

    def scaled(state, x, number):
        if state.mode == "train" and x.shape[0] == x.size:
            return x * state.rate * getattr(layers, f"layer{number}")
        raise ValueError(f"no layer {number} after {time.time()}")

    step = kg.capture(lambda state, x: scaled(state, x, 0) if state.mode != "skip" else x)
    for state.step in range(4):
        assert step(state, kg.asarray(np.float32([1]))).item() == 6
    assert step.cache_info() == (3, 1)
