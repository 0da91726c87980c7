"""However a captured function reaches Python state, it gives what the plain one gives."""

import collections
import contextlib
import contextvars
import cProfile
import dataclasses
import functools
import gc
import itertools
import logging
import operator
import os
import random
import sys
import threading
import time
import types
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import kgen as kg
from kgen import nn, ops, optim

pytestmark = pytest.mark.usefixtures("on_the_oracle", "quick_collections")

RATE = 1.0


def array(*values):
    return kg.asarray(np.float32(values))


def attribute(holder, read=lambda holder: holder.rate):
    return lambda: read(holder), functools.partial(setattr, holder, "rate")


def item(holder, key="rate", read=None):
    return functools.partial(read, holder) if read else lambda: holder[key], functools.partial(
        operator.setitem, holder, key
    )


class Plain:
    rate = 1.0

    @property
    def through_property(self):
        return self.rate

    @classmethod
    def of_class(cls):
        return cls.rate

    def __call__(self):
        return self.rate

    def __getitem__(self, name):
        return getattr(self, name)


class Forwarding:
    def __init__(self):
        self.inner = Plain()

    def __getattr__(self, name):
        return getattr(self.inner, name)


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float = 1.0


def in_a_global():
    return lambda: (lambda: RATE)(), functools.partial(operator.setitem, globals(), "RATE")


def in_a_callees_closure():
    rate = 1.0

    def change(new):
        nonlocal rate
        rate = new

    return functools.partial(kg.no_grad()(lambda: rate)), change


def in_a_context_manager():
    holder = Plain()

    @contextlib.contextmanager
    def rate():
        yield holder.rate

    def read():
        with rate() as value:
            return value

    return read, functools.partial(setattr, holder, "rate")


def in_a_default():
    def read(rate=1.0):
        return rate

    return read, lambda new: setattr(read, "__defaults__", (new,))


def in_a_mutable_keyword_default():
    def read(*, options={"rate": 1.0}):  # noqa: B006
        return options["rate"]

    return read, functools.partial(operator.setitem, read.__kwdefaults__["options"], "rate")


def in_a_class():
    kind = type("Derived", (Plain,), {})
    return kind().of_class, functools.partial(setattr, kind, "rate")


def in_a_forwarded_attribute():
    holder = Forwarding()
    return lambda: holder.rate, functools.partial(setattr, holder.inner, "rate")


def in_a_dispatched_function():
    holder, read = Plain(), functools.singledispatch(lambda _: 0.0)
    read.register(int, lambda _: holder.rate)
    return lambda: read(1), functools.partial(setattr, holder, "rate")


def in_a_cached_object():
    options = functools.cache(lambda: SimpleNamespace(rate=1.0))
    options()
    return lambda: options().rate, lambda new: setattr(options(), "rate", new)


def in_a_context_variable():
    variable = contextvars.ContextVar("rate", default=1.0)
    return variable.get, variable.set


def behind_a_weak_reference():
    holder = Plain()
    reference = weakref.ref(holder)
    return lambda: reference().rate, functools.partial(setattr, holder, "rate")


def in_a_set():
    members = {1.0}
    return lambda: max(members), lambda new: (members.clear(), members.add(new))


def in_a_growing_list():
    rates = [1.0]
    return lambda: rates[-1], lambda new: new == rates[-1] or rates.append(new)


def in_a_matched_attribute():
    def read():
        match holder:
            case Slotted(rate=rate):
                return rate

    holder = Slotted()
    return read, functools.partial(setattr, holder, "rate")


def in_an_attribute_matched_by_position():
    def read():
        match holder:
            case Slotted(value):
                return value

    holder = Slotted()
    return read, functools.partial(setattr, holder, "rate")


def in_a_format_string():
    return attribute(Slotted(), lambda holder: float("{.rate:.3f}".format(holder)))  # noqa: UP032


def in_a_replaced_class():
    holder, kinds = Plain(), functools.cache(lambda rate: type("Kind", (), {"rate": rate}))
    holder.__class__ = kinds(1.0)
    return lambda: holder.rate, lambda new: setattr(holder, "__class__", kinds(new))


def in_a_replaced_namespace():
    holder = Plain()
    return lambda: holder.rate, lambda new: new == holder.rate or setattr(holder, "__dict__", {"rate": new})


def in_the_environment():
    return lambda: float(os.getenv("KGEN_TEST_RATE")), lambda new: os.environ.update(KGEN_TEST_RATE=str(new))


HOLDERS = {
    **{
        each.__name__: each
        for each in list(globals().values())
        if getattr(each, "__name__", "").startswith(("in_", "behind"))
    },
    "attribute that hides the class's": lambda: attribute(Plain()),
    "property": lambda: attribute(Plain(), lambda holder: holder.through_property),
    "call": lambda: attribute(Plain(), lambda holder: holder()),
    "getattr in a method": lambda: attribute(Plain(), lambda holder: holder["ra" + "te".lower()]),
    "vars": lambda: attribute(SimpleNamespace(rate=1.0), lambda holder: sum(vars(holder).values())),
    "attrgetter": lambda: attribute(Slotted(), operator.attrgetter("rate")),
    "asdict": lambda: attribute(Slotted(), lambda holder: dataclasses.astuple(holder)[0]),
    "format": lambda: attribute(Slotted(), lambda holder: float(str(holder)[13:-1])),
    "slot": lambda: attribute(Slotted()),
    "module": lambda: attribute(types.ModuleType("options")),
    "function": lambda: attribute(lambda: None),
    "thread": lambda: attribute(threading.local()),
    "dict": lambda: item({}),
    "dict.get": lambda: item({}, read=lambda holder: holder.get("rate")),
    "dict.values": lambda: item({}, read=lambda holder: sum(holder.values())),
    "OrderedDict": lambda: item(collections.OrderedDict()),
    "defaultdict": lambda: item(collections.defaultdict(float)),
    "ChainMap": lambda: item(collections.ChainMap({})),
    "UserDict": lambda: item(collections.UserDict()),
    "mapping proxy": lambda: (functools.partial(types.MappingProxyType(held := {}).get, "rate"), item(held)[1]),
    "list": lambda: item([0, 1.0], 1),
    "deque": lambda: item(collections.deque([1.0]), 0),
    "NumPy": lambda: item(np.ones(3, np.float32), 2),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_state_is_seen_and_replayed(name, monkeypatch):
    monkeypatch.setenv("KGEN_TEST_RATE", "1")
    read, write = HOLDERS[name]()
    step, x = kg.capture(lambda x: x * read()), array(1)
    for rate in 2.0, 5.0:
        write(rate)
        assert [step(x).item() for _ in range(3)] == [rate] * 3
    assert step.cache_info().replays >= 3


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: time.time, "time.time"),
        (lambda: lambda: random.random(), "random.random"),
        (lambda: lambda: np.random.rand(), "np.random.rand"),
        (lambda: lambda: np.random.default_rng().random(), "urandom"),
        (lambda: itertools.count(1.0).__next__, "count"),
        (lambda: functools.partial(next, (float(n) for n in range(9))), "generator"),
        (lambda: [float(n) for n in range(9)].pop, "changes"),
    ],
)
def test_what_cannot_be_watched_is_named_and_not_replayed(make, text):
    read = make()
    step = kg.capture(lambda x: x * (read() % 64))
    with pytest.warns(RuntimeWarning, match=text):
        assert len({step(array(1)).item() for _ in range(6)}) == 6
    assert step.cache_info().replays == 0


def test_state_that_it_does_not_read_may_change():
    options, holder, log = {"rate": 2.0, "step": 0}, SimpleNamespace(rate=3.0, step=0, runs=0), []

    @kg.capture
    def step(x):
        holder.runs += 1
        log.append("ran")
        logging.getLogger("user").info("ran")
        print(end="", file=sys.stderr)
        return x * options["rate"] * holder.rate

    for options["step"], holder.step in enumerate(range(4)):
        assert step(array(1)).item() == 6
    assert step.cache_info() == (3, 1) and (holder.runs, log) == (4, ["ran"] * 4)


def test_a_count_that_it_reads_is_kept():
    holder = SimpleNamespace(count=0)

    @kg.capture
    def step(x):
        holder.count += 1
        return x * holder.count

    with pytest.warns(RuntimeWarning, match="holder.count changes"):
        assert [step(array(1)).item() for _ in range(12)] == list(range(1, 13))


def test_what_it_stores_is_stored_by_each_replay():
    holder, table, kept = SimpleNamespace(), {"last": None}, []

    @kg.capture
    def step(x, n):
        holder.pair, holder.number, holder.given, table["last"] = (x * 2, [x + 1]), n + 1, x, x[:1] * n

    for n in range(5):
        x = array(n, n)
        step(x, n)
        assert holder.given is x and type(holder.number) is int and holder.number == n + 1
        kept.append([holder.pair[0], holder.pair[1][0], table["last"]])
    assert [[a.tolist()[0] for a in arrays] for arrays in kept] == [[2 * n, n + 1, n * n] for n in range(5)]
    assert step.cache_info().replays >= 3


@pytest.mark.filterwarnings("ignore:.*no replay")
def test_arrays_that_it_swaps_keeps_or_appends():
    state, log = SimpleNamespace(a=array(1), b=array(1), last=array(0)), []

    @kg.capture
    def swap():
        state.b[...] = state.a + 1
        state.a, state.b = state.b, state.a

    @kg.capture
    def change(x):
        difference, state.last = x - state.last, x
        return difference

    append = kg.capture(lambda x, n: log.append((x * 2, n)))
    for n in range(1, 13):
        swap(), append(array(n), n)
        assert (state.a.item(), change(array(n * n)).item()) == (n + 1, 2 * n - 1)
    assert [(x.item(), n, type(n)) for x, n in log] == [(2 * n, n, int) for n in range(1, 13)]


@pytest.mark.filterwarnings("ignore:.*no replay")
def test_containers_among_the_arguments_are_the_callers_own():
    @kg.capture
    def advance(state, log):
        state["h"], state["t"] = state["h"] + state["dt"], state["t"] + 1
        log.append(state["t"])

    state, log = {"h": array(1), "dt": 1.0, "t": 0}, []
    for _ in range(5):
        advance(state, log)
    assert (state["h"].item(), log) == (6, [1, 2, 3, 4, 5])
    assert [type(state["dt"]), type(state["t"]), type(log[-1])] == [float, int, int]


def test_a_container_that_is_handed_back_has_the_scalars_of_each_call():
    step = kg.capture(lambda x, options: (x * options["rate"], options))
    assert [step(array(1), {"rate": n})[1] for n in range(3)] == [{"rate": n} for n in range(3)]


def test_numpy_arguments_that_overlap_are_refused_only_if_written():
    def double(x, y):
        x *= 2
        return x + y

    base = np.ones(8, np.float32)
    assert kg.capture(lambda x, y: x + y)(base[:4], base[2:6]).tolist() == [2] * 4
    with pytest.raises(kg.ShapeError, match="overlaps another"):
        kg.capture(double)(base[:4], base[2:6])
    assert base.tolist() == [1] * 8


def test_a_modules_children_and_methods_may_be_replaced():
    class Scaled(nn.Module):
        scale, act = 2.0, staticmethod(ops.relu)

        def forward(self, x):
            return self.act(x) * self.scale

    inner = Scaled()
    model = nn.Sequential(inner)
    step = kg.capture(model)
    for change in (
        lambda: None,
        lambda: setattr(inner, "scale", 5.0),
        lambda: setattr(inner, "act", ops.negative),
        lambda: model.append(nn.Tanh()),
        lambda: setattr(inner, "forward", lambda x: x),
    ):
        change()
        assert [step(array(0.25)).item() for _ in range(2)] == [model(array(0.25)).item()] * 2
    assert step.cache_info() == (5, 5)


def test_an_optimisers_options_are_read_and_set():
    def train(wrap):
        w = kg.asarray(np.ones(2, np.float32), requires_grad=True)
        optimizer, seen = optim.SGD([w], lr=0.1, momentum=0.5), []
        group = optimizer.param_groups[0]

        @wrap
        def step(x, rate):
            group["lr"] = rate
            optimizer.zero_grad()
            (w * x).sum().backward()
            optimizer.step()

        scaled = wrap(lambda x: x * group["lr"])
        for n in range(8):
            group["momentum"] = 0.5 if n < 5 else 0.25
            step(array(1, n), 0.125 * n)
            seen += group["lr"], scaled(array(1)).item() if n < 3 else 0, w.grad
        return step, [x.tolist() if isinstance(x, kg.Array) else x for x in (*seen, w)]

    step, captured = train(kg.capture)
    assert captured == train(lambda function: function)[1] and step.cache_info().replays >= 4


def test_gradients_that_are_made_outside_or_added_up_are_replayed():
    def train(wrap):
        w = kg.asarray(np.ones(2, np.float32), requires_grad=True)
        optimizer = optim.SGD([w], lr=0.125)
        add, update = wrap(lambda x: (w * w * x).sum().backward()), wrap(optimizer.step)
        for n in range(4):
            optimizer.zero_grad()
            add(array(1, n)), add(array(n, 2))
            update()
        return add, update, w.tolist()

    add, update, captured = train(kg.capture)
    assert captured == train(lambda function: function)[2]
    assert (add.cache_info(), update.cache_info()) == ((6, 2), (3, 1))


def test_what_ran_before_an_error_has_happened():
    state = SimpleNamespace(total=array(0), last=None)

    @kg.capture
    def step(x):
        state.total += x
        state.last = x * 2
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        step(array(3))
    assert (state.total.item(), state.last.item()) == (3, 6)


def test_a_recording_that_is_interrupted_leaves_nothing_half_made():
    state = SimpleNamespace(table=None, stops=True)

    @kg.capture
    def step(x):
        if state.table is None:
            state.table = x * 2
        if state.stops:
            raise KeyboardInterrupt
        return state.table + x

    with pytest.raises(KeyboardInterrupt):
        step(array(3))
    state.stops = False
    assert step(array(1)).item() == 3


def test_a_profiler_goes_on_after_a_recording():
    def marker():
        pass

    with cProfile.Profile() as profiler:
        kg.capture(lambda x: x + 1)(array(1))
        marker()
    assert marker.__code__ in [entry.code for entry in profiler.getstats()]


def test_what_the_garbage_collector_runs_is_no_part_of_the_function():
    step, callback = kg.capture(lambda x: x + len([[] for _ in range(20_000)])), lambda *_: time.perf_counter()
    gc.callbacks.append(callback)
    try:
        assert [step(array(n)).item() for n in (1, 2)] == [20_001, 20_002]
    finally:
        gc.callbacks.remove(callback)
    assert step.cache_info() == (1, 1)
    assert gc.isenabled()


def test_an_array_that_is_read_and_replaced_is_replayed():
    state = SimpleNamespace(h=array(1), a=array(0), b=array(0))

    @kg.capture
    def step(x):
        old, state.h = state.h, state.h * 2 + x
        state.b[...] = state.a + 1
        state.a, state.b = state.b, state.a
        return old

    olds = [step(array(n)) for n in range(5)]
    assert [old.item() for old in olds] == [1, 2, 5, 12, 27]
    assert (state.a.item(), state.b.item()) == (5, 4)
    assert step.cache_info() == (4, 1)


@pytest.mark.filterwarnings("ignore:.*no replay")
@pytest.mark.parametrize("holder", [tuple, list])
def test_a_replaced_array_is_not_taken_for_another_way_to_it(holder):
    first, mark = array(1), array(100)
    state, others = SimpleNamespace(h=first), holder([first])

    @kg.capture
    def step():
        state.h = state.h + others[0] + (1000 if state.h is mark else 0)
        return state.h

    assert [step().item() for _ in range(4)] == [2, 3, 4, 5]
    state.h = mark
    assert step().item() == 1101


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x], lambda x: (x, "label")], ids=["array", "list", "tuple"])
def test_an_argument_is_stored_though_the_recording_found_it_there(wrap):
    batches = [wrap(array(n)) for n in range(5)]
    state = SimpleNamespace(last=batches[0])

    @kg.capture
    def step(batch):
        state.last = batch
        return batch[0] * 2

    for n, batch in enumerate(batches):
        step(batch)
        assert state.last[0].item() == n
    assert step.cache_info() == (3, 2)


def test_a_replaced_array_is_stored_though_the_recording_found_it_there():
    start = array(0)
    state = SimpleNamespace(previous=start, h=start)

    @kg.capture
    def step(x):
        state.previous = state.h
        state.h = state.h + x

    for n in range(5):
        step(array(1))
        assert (state.previous.item(), state.h.item()) == (n, n + 1)
    assert step.cache_info() == (3, 2)


@pytest.mark.filterwarnings("ignore:.*no replay")
def test_scalars_that_it_puts_in_a_deque_are_plain_numbers():
    recent = collections.deque(maxlen=2)
    step = kg.capture(lambda n: recent.append(n + 1))
    for n in range(3):
        step(n)
        assert type(recent[-1]) is int


def test_a_count_that_only_the_caller_reads_advances():
    cache, tallies = SimpleNamespace(rows=ops.zeros(8), position=0), {"tokens": 0}

    @kg.capture
    def step(x, position):
        cache.rows[position] = x[0]
        cache.position += 1
        for _ in range(3):
            tallies["tokens"] += 2

    for n in range(1, 7):
        step(array(n), cache.position)
    assert (cache.rows.tolist(), tallies) == ([1, 2, 3, 4, 5, 6, 0, 0], {"tokens": 36})
    assert step.cache_info().replays >= 4
    cache.position, tallies["tokens"] = 0, 0.1
    step(array(9), cache.position)
    assert (cache.position, tallies["tokens"]) == (1, 0.1 + 2 + 2 + 2)


@pytest.mark.filterwarnings("ignore:.*no replay")
def test_a_count_that_it_resets_or_that_rounds():
    state = SimpleNamespace(layers=5, time=0.0)

    @kg.capture
    def count():
        state.layers = 0
        for _ in range(3):
            state.layers += 1

    @kg.capture
    def advance():
        state.time += 0.1

    for layers, time_now in zip([9, 9, 3, 3, 0], itertools.accumulate([0.1] * 5), strict=True):
        state.layers = layers
        count(), advance()
        assert (state.layers, state.time) == (3, time_now)


def test_constants_that_it_appends_are_appended_by_each_replay():
    sizes = []
    step = kg.capture(lambda x: sizes.append({"rows": x.shape[0]}))
    for _ in range(3):
        step(array(1, 2))
    assert sizes == [{"rows": 2}] * 3 and sizes[1] is not sizes[2] and step.cache_info() == (2, 1)
