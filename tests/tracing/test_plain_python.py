"""Python that can tell a stand-in from a number, or a value from an equal one, acts the same when it is captured."""

import collections
import datetime
import decimal
import enum
import functools
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import kgen as kg
from kgen import ops, optim
from tests.support.devices import open_device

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


class Mode(enum.IntFlag):
    FAST = 1
    SAFE = 2


def test_a_member_of_an_enum_of_integers_is_itself():
    step = kg.capture(lambda x, mode: (x * 2 if mode is Mode.FAST else x * 3, Mode.SAFE in mode))
    results = [step(array(1), mode) for mode in [Mode.FAST, Mode.SAFE] * 2]
    assert [(y.item(), is_safe) for y, is_safe in results] == [(2, False), (3, True)] * 2
    assert step.cache_info() == (2, 2)


KINDS = {int: 2.0, float: 3.0}
BYTES, HALVES = np.uint8([255]), np.float16([1 / 3])


def doubled_if_a_number(*values):
    first = values[0] * 2
    return first if type(first) in (int, float) else 0


@pytest.mark.parametrize(
    "use",
    [
        lambda n: 2 if type(n) is int else 3,
        lambda n: KINDS.get(type(n), 0),
        lambda n: type(n)(2.5),
        lambda n: doubled_if_a_number(n + 1),
        lambda n: (lambda options: type(options["n"]) is int)({"n": n}),
        lambda n: all(type(each) is int for each in (n, 1)),
        lambda n: (BYTES + n)[0],
        lambda n: (HALVES[0] * n).itemsize,
        lambda n: np.where([True], n, HALVES).itemsize,
        lambda n: np.clip(HALVES, 0, n).itemsize,
    ],
)
def test_the_type_of_a_scalar_is_that_of_the_plain_number(use):
    step, numbers = kg.capture(lambda x, n: x * float(use(n))), [1, 2, 2.5] * 2
    assert [step(array(1), n).item() for n in numbers] == [float(use(n)) for n in numbers]
    assert step.cache_info().replays >= 3


def test_a_scalar_stays_free_where_type_cannot_give_it_away():
    @kg.capture
    def step(x, n):
        if type(n) is tuple or type(x) is not kg.Array:
            raise TypeError(type(n).__name__)
        return x * n

    assert [step(array(1), n).item() for n in range(2, 6)] == [2, 3, 4, 5]
    assert step.cache_info() == (3, 1)


@kg.kernel
def first(x, count):
    assert count <= x.shape[0], "too many"
    i = kg.arange(count)
    return x[i].order(i)


@kg.kernel
def positive_times(x, by):
    assert by > 0, "not positive"
    (i,) = kg.axes(1)
    return (x[i] * by).order(i)


@pytest.mark.parametrize(
    ("attempt", "bad"),
    [
        (lambda x, n: x * (1 / n), 0),
        (lambda x, n: x * 10.0**n, 400),
        (positive_times, 0),
        (first, 5),
        (lambda x, n: first(x[:n], 1), 0),
    ],
)
@pytest.mark.parametrize("starts_badly", [False, True])
@pytest.mark.parametrize("api", ["cpu", "vulkan"])
def test_an_error_that_a_scalar_decides_is_caught_for_the_same_values(api, starts_badly, attempt, bad):
    def function(x, n):
        try:
            return attempt(x, n)
        except (ArithmeticError, kg.ShapeError):
            return -x

    step = kg.capture(function)
    with open_device(api):
        for n in [bad] * starts_badly + [2, 3, bad, 2, bad]:
            np.testing.assert_allclose(step(array(1, 2, 3, 4), n), function(array(1, 2, 3, 4), n), rtol=1e-6)
    assert step.cache_info().replays >= 3


def test_an_argument_too_many_is_refused_before_it_is_converted():
    with pytest.raises(kg.ArgumentError, match="too many positional arguments"):
        kg.capture(lambda x: first(x, 1, "text"))(array(1))


def replace_the_group(optimizer, a, b):
    optimizer.param_groups.clear()
    optimizer.add_param_group({"params": [a], "lr": 0.5})


CHANGES = {
    "added": lambda optimizer, a, b: optimizer.add_param_group({"params": [b]}),
    "replaced": replace_the_group,
    "rebound": lambda optimizer, a, b: setattr(optimizer, "param_groups", optim.SGD([b], lr=0.5).param_groups),
    "frozen": lambda optimizer, a, b: setattr(a, "requires_grad", False),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("steps_inside", [False, True])
def test_an_optimisers_groups_may_change(name, steps_inside):
    def train(wrap):
        a, b = (kg.asarray([1.0], requires_grad=True) for _ in range(2))
        optimizer, seen = optim.SGD([a], lr=0.25), []

        @wrap
        def step(x):
            optimizer.zero_grad()
            ((a + b) * x).sum().backward()
            if steps_inside:
                optimizer.step()

        for n in range(8):
            if n == 4:
                CHANGES[name](optimizer, a, b)
            step(array(n))
            if not steps_inside:
                optimizer.step()
            seen.append((a.item(), b.item()))
        return step, seen

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no parameter has a gradient")
        step, captured = train(kg.capture)
        assert captured == train(lambda function: function)[1] and step.cache_info().replays >= 4


def test_an_option_that_a_group_gains_is_seen():
    group = optim.SGD([kg.asarray([1.0], requires_grad=True)]).param_groups[0]
    step = kg.capture(lambda x: x * dict(group).get("boost", 1.0))
    assert [step(array(1)).item() for _ in range(2)] == [1, 1]
    group["boost"] = 3.0
    assert [step(array(1)).item() for _ in range(2)] == [3, 3]
    assert step.cache_info() == (2, 2)


def test_arguments_that_it_knows_by_their_identity():
    special, params = array(1), [array(1), array(1), array(1)]
    rates = {id(params[1]): 5.0, id(params[2]): 7.0}
    step = kg.capture(lambda x, y: x * (2 if x is special else rates.get(id(x), 3 if x is y else 4)))
    x, y = array(1), array(1)
    pairs = [(x, y), (special, y), *((param, y) for param in params), (x, x), (x, x[:])]
    assert [step(*pair).item() for pair in pairs * 2] == [4, 2, 4, 5, 7, 3, 4] * 2
    assert step.cache_info().replays >= 7


def test_what_it_hands_out_twice_is_one_object():
    state = SimpleNamespace(report=None, last=None, given=None)

    @kg.capture
    def step(batch, options):
        last, row = batch[0] * options["rate"], []
        report = {"rows": (row, row), "last": last}
        state.report, state.last, state.given = report, last, batch
        return report, options

    for n in range(4):
        batch, options = [array(n)], {"rate": n + 2}
        report, same_options = step(batch, options)
        assert report is state.report and state.given is batch and same_options is options
        assert report["rows"][0] is report["rows"][1] and report["rows"][0] == []
        assert report["last"] is state.last and state.last.item() == n * (n + 2)
        report["rows"][0].append(n)
    assert step.cache_info().replays >= 2


def test_an_argument_is_not_taken_for_a_container_that_it_reaches():
    own = [array(1)]
    other = own.copy()
    step = kg.capture(lambda given: (given[0] + 1, given, own))
    for given in own, other, own, other:
        _, same, its_own = step(given)
        assert same is given and its_own is own


@pytest.mark.parametrize("base", [dict, collections.OrderedDict])
def test_a_containers_own_setter_acts_once(base):
    class Doubling(base):
        def __setitem__(self, key, value):
            super().__setitem__(key, value * 2)

    table = Doubling(last=array(0))

    @kg.capture
    def step(x, options):
        table["last"] = x * options["rate"]

    for n in range(2, 6):
        options = Doubling(rate=n)
        rate = options["rate"]
        step(array(1), options)
        assert (table["last"].item(), options["rate"]) == (2 * rate, rate)
    assert step.cache_info().replays >= 2


@pytest.mark.parametrize(
    "store",
    [
        lambda holder, name, value: object.__setattr__(holder, "last", value),
        lambda holder, name, value: holder.__setattr__("last", value),
        lambda holder, name, value: object.__setattr__(holder, name, value),
        lambda holder, name, value: holder.__setattr__(name, "text"),
    ],
)
def test_an_attribute_that_is_set_by_its_method(store):
    holder, expected = (type("Holder", (), {})() for _ in range(2))
    step = kg.capture(lambda x, n: (store(holder, "last", n), x + 1))
    for n in range(4):
        holder.last = None
        step(array(1), n), store(expected, "last", n)
        assert holder.last == expected.last and type(holder.last) is type(expected.last)
    assert step.cache_info() == (3, 1)


def test_what_a_kernels_argument_reads_to_become_an_array():
    class Table:
        def __array__(self, dtype=None, copy=None):
            return np.float32([self.rate])

    @kg.kernel
    def add(x, y):
        (i,) = kg.axes(1)
        return (x[i] + y[i]).order(i)

    table = Table()
    step = kg.capture(lambda x: add(x, table))
    for table.rate in 2.0, 5.0:
        assert [step(array(1)).item() for _ in range(2)] == [1 + table.rate] * 2
    assert step.cache_info() == (2, 2)


@pytest.mark.parametrize(
    ("save", "load"),
    [
        (np.save, np.load),
        (np.savetxt, np.loadtxt),
        (lambda path, x: x.tofile(path), functools.partial(np.fromfile, dtype=np.float32)),
        (lambda path, x: x.tofile(path), functools.partial(np.memmap, dtype=np.float32)),
        (kg.save, kg.load),
    ],
)
def test_a_file_is_read_in_each_call_whatever_its_reader_is_called(save, load, tmp_path):
    path = str(tmp_path / "rate.npy")
    step = kg.capture(lambda x: x * float(load(path).sum()))
    with pytest.warns(RuntimeWarning, match=r"load|fromfile|memmap"):
        for n in range(4):
            save(path, np.float32([n]))
            assert step(array(1)).item() == n


def test_a_draw_that_is_repeated_from_the_streams_state():
    @kg.capture
    def step(x):
        state = ops.random.get_state()
        first = ops.dropout(x, 0.5)
        ops.random.set_state(state)
        return first, ops.dropout(x, 0.5)

    ops.random.seed(0)
    with pytest.warns(RuntimeWarning, match="get_state"):
        for _ in range(4):
            first, again = step(ops.ones(64))
            assert first.tolist() == again.tolist()
            ops.random.uniform(size=1)
