"""What Python skips has no effect: each kernel is compared with plain Python, one element at a time."""

# ruff: noqa: C417, C419, RUF018

import collections
import dataclasses
import heapq
import random

import numpy as np
import pytest

import kgen as kg
from tests.support.frontend_support import X, each, ints, ops, run, same, traced

DATA = ints(-3, 0, 1, 2, 3, 5, 8, 20)
TABLE = ints(4, 0, 7)


@dataclasses.dataclass(frozen=True)
class Asks:
    """An item that calls a function whenever it is tested or compared."""

    ask: object

    def __bool__(self):
        return self.ask() > 2

    def __eq__(self, other):
        return self.ask() == other

    def __lt__(self, other):
        return self.ask() < other


def _stored(x, f):
    items = (f(c) > x for c in (1, 3, 6))
    return any(items)


def _breaks(x, f):
    found = 0
    for v in (f(c) for c in (1, 3, 6) if c != x):
        if v > x:
            break
        found += v
    else:
        found += 50
    return found


def _returns_from_a_map(x, f):
    for n, v in enumerate(map(f, (1, 3, 6)), 1):
        if v > x:
            return n
    return 0


SEARCHES = {
    "for": _breaks,
    "chain": lambda x, f: 0 < x < f(4),
    "long chain": lambda x, f: -1 < x < f(6) > x + 2 != f(3),
    "and": lambda x, f: x > 0 and f(2) > x and f(1) > 0,
    "or": lambda x, f: x or f(2),
    "if else": lambda x, f: f(1) if x > 2 else f(2) if x > 0 else 7,
    "any": lambda x, f: any(f(c) > x for c in (1, 3, 6)),
    "all": lambda x, f: all(f(c) < x for c in (1, 3, 6)),
    "any of constants": lambda x, f: x + any(f(c) > 2 for c in (1, 3, 6)),
    "any of a list": lambda x, f: any([f(c) > x for c in (1, 3, 6)]),
    "any of a tuple": lambda x, f: any(tuple(f(c) > x for c in (1, 3, 6))),
    "any with filters": lambda x, f: any(f(c) > 2 for c in (1, 3, 6) if x > c if f(2) < x),
    "all with a filter": lambda x, f: all(f(c) < 4 for c in (1, 3, 6) if c < x),
    "two clauses": lambda x, f: any(f(d) > x for c in (1, 3) for d in (f(c), c + 2)),
    "nested": lambda x, f: any(all(f(d) < x for d in (c, 1)) for c in (6, 3)),
    "generator of a generator": lambda x, f: any(v > x for v in (f(c) for c in (1, 3, 6))),
    "in": lambda x, f: x in (f(c) for c in (1, 3, 5)),
    "not in": lambda x, f: x not in (f(c) for c in (1, 3, 5)),
    "next": lambda x, f: x + next(f(c) for c in (1, 3)),
    "next with a filter": lambda x, f: next((f(c) for c in (1, 3, 6) if f(c) > x), -1),
    "next with no default": lambda x, f: next(f(c) for c in (1, 3, 60) if c > x),
    "filter of a list": lambda x, f: x + sum([f(c) for c in (1, 3, 6) if c > 1 if c < 6]),
    "own bool": lambda x, f: any([Asks(lambda: f(1) + x), Asks(lambda: f(3))]),
    "own eq": lambda x, f: x in [Asks(lambda: f(1) + x * 0), Asks(lambda: f(3))],
    "own eq in a tuple": lambda x, f: (x, Asks(lambda: f(3))) == (1, 3),
    "own eq in an inner tuple": lambda x, f: (x, 3) in [(1, Asks(lambda: f(3))), (2, Asks(lambda: f(4)))],
    "own order in a tuple": lambda x, f: (x % 2, Asks(lambda: f(1) + x), Asks(lambda: f(3))) < (1, 4, 3, 0),
}
MADE_FIRST = {
    "stored": _stored,
    "for over a map": _returns_from_a_map,
    "zip": lambda x, f: any(a + b > x for a, b in zip(range(3), (f(c) for c in (1, 3, 6)), strict=True)),
    "map": lambda x, f: any(map(lambda c: f(c) > x, (1, 3, 6))),
}


def _assigns(x, *, search):
    calls = 0

    def f(c):
        nonlocal calls
        calls = calls * 7 + c
        return c

    return search(x, f) * 1 + calls * 100


@pytest.mark.parametrize("name", SEARCHES | MADE_FIRST)
def test_a_skipped_helper_assigns_nothing(name):
    def f(x):
        return _assigns(x, search=search)

    search = (SEARCHES | MADE_FIRST)[name]
    assert run(each, DATA, f=f).tolist() == list(map(f, DATA.tolist()))


def _acts(x, stored, counted, *, search):
    (i,) = kg.axes(1)

    def f(c):
        stored[i] += c
        kg.atomic(counted, i, 1)
        kg.debug_print("called")
        return c

    return search(x[i], f).order(i)


@pytest.mark.parametrize("name", SEARCHES)
def test_a_skipped_helper_stores_nothing(name):
    calls = [[] for _ in DATA]
    want = [
        SEARCHES[name](x, lambda c, own=own: own.append(c) or c) for x, own in zip(DATA.tolist(), calls, strict=True)
    ]
    stored, counted = np.zeros_like(DATA), np.zeros_like(DATA)
    with kg.device("cpu"):
        assert kg.kernel(_acts)(DATA, stored, counted, search=SEARCHES[name]).tolist() == want
    assert (stored.tolist(), counted.tolist()) == (list(map(sum, calls)), list(map(len, calls)))


@pytest.mark.parametrize("name", MADE_FIRST)
def test_an_iterator_whose_stores_came_first_is_refused(name):
    with pytest.raises(kg.CompileError, match="this may stop early"):
        traced(_acts, DATA, DATA, DATA, search=MADE_FIRST[name])


def _stored_then_called(x, f):
    items = (f(c) > x for c in (1, 3, 6))
    f(2)
    return any(items)


def _stored_then_searched_in_an_arm(x, f):
    items = (f(c) > x for c in (1, 3, 6))
    return x > 1 and any(items)


def _zips_two_that_assign(x, f):
    return any(a + b > x for a, b in zip((f(c) for c in (1, 3)), (f(c) for c in (2, 4)), strict=True))


@pytest.mark.parametrize("search", [_stored_then_called, _stored_then_searched_in_an_arm, _zips_two_that_assign])
def test_an_iterator_whose_assignments_cannot_be_taken_back_is_refused(search):
    with pytest.raises(kg.CompileError, match="this may stop early"):
        traced(each, DATA, f=lambda x: _assigns(x, search=search))


@pytest.mark.parametrize(
    "through",
    [
        lambda v: v,
        reversed,
        enumerate,
        iter,
        lambda v: zip(range(10**6), v, strict=False),
        lambda v: enumerate(zip(range(3), v, strict=True)),
        lambda v: tuple(enumerate(v)),
    ],
)
def test_a_loop_over_a_list_sees_what_its_body_writes_there(through):
    def f(x):
        items, total = [x, 2, 3], 0
        for item in through(items):
            while isinstance(item, tuple):
                item = item[1]
            total = total * 3 + item
            if item > 1:
                items[1] += item
        return total

    same(run(each, DATA, f=f), ints(*map(f, DATA.tolist())))


@pytest.mark.parametrize("through", [dict.items, lambda table: enumerate(table.values())])
def test_a_loop_over_a_dict_sees_what_its_body_writes_there(through):
    def f(x):
        table, total = {"a": x, "b": 2, "c": 3}, 0
        for _, item in through(table):
            total = total * 3 + item
            if item > 1:
                table["c"] += item
        return total

    same(run(each, DATA, f=f), ints(*map(f, DATA.tolist())))


def test_a_loop_over_an_ordered_dict_sees_what_its_body_writes_there():
    def f(x):
        table = collections.OrderedDict(a=x, b=2)
        for item in table.values():
            table["b"] += item
        return table["b"]

    same(run(each, DATA, f=f), ints(*map(f, DATA.tolist())))


def _through_a_generator(x):
    items, total = [x, 2, 3], 0
    for item in (2 * own for own in items):
        total, items[2] = total * 3 + item, items[2] + item
    return total


def _through_map(x):
    items, total = [x, 2, 3], 0
    for item in map(lambda own: 2 * own, items):
        total, items[2] = total * 3 + item, items[2] + item
    return total


@pytest.mark.parametrize("f", [_through_a_generator, _through_map])
def test_a_loop_over_values_computed_from_a_list_sees_what_its_body_writes_there(f):
    same(run(each, DATA, f=f), ints(*map(f, DATA.tolist())))


def _reads_the_total(x):
    total = x
    for item in (total + c for c in (1, 2, 3)):
        total = total * 2 + item
    return total


def _filtered_by_what_the_loop_writes(x):
    total = x
    for item in (c for c in (1, 2, 3, 4) if total < 7):
        total += item
    return total


def _mapped_and_filtered_by_what_the_loop_writes(x):
    best, total = 2, 0
    for item in map(abs, (c for c in [3, 1] if c > best)):
        best, total = x, total + item
    return total


@pytest.mark.parametrize(
    "f", [_reads_the_total, _filtered_by_what_the_loop_writes, _mapped_and_filtered_by_what_the_loop_writes]
)
def test_the_items_of_a_generator_see_what_the_loop_over_them_writes(f):
    same(run(each, DATA, f=f), ints(*map(f, DATA.tolist())))


@pytest.mark.parametrize("pair", [enumerate, lambda items: zip((5, 6), items, strict=False)])
def test_items_that_only_some_elements_have_are_not_paired(pair):
    def f(x):
        best = 2
        pairs = pair(c for c in (3, 1) if c > best)
        best = x
        return any(c == 1 for _, c in pairs)

    with pytest.raises(kg.Error, match="counts or pairs the items of a generator whose filter"):
        run(each, DATA, f=f)


def _draws(x):
    total = x
    for number in map(random.Random(0).randrange, [100, 100]):
        total = total * 100 + number
    return total


def _pops_a_deque(x):
    queue = collections.deque((1, 2, 9, 9))
    items = (queue.popleft() > x for _ in range(2))
    return int(any(items))


def _pops_a_heap(x):
    heap = [1, 2, 3, 4]
    return sum([x * n + item for n, item in enumerate(heapq.heappop(heap) for _ in [0, 1])])


@pytest.mark.parametrize("f", [_draws, _pops_a_deque, _pops_a_heap])
def test_items_that_change_an_object_are_made_once(f):
    same(run(each, DATA, f=f), ints(*map(f, DATA.tolist())))


def test_a_recursion_through_iterators_does_not_double_at_each_level():
    def f(x, depth=16):
        if not depth:
            return x
        (below,) = [item for _, item in enumerate(f(x + c, depth - 1) for c in (1,))]
        for item in (below + c for c in [2]):
            below += item
        return below

    same(run(each, DATA, f=f), ints(*map(f, DATA.tolist())))


def test_a_comprehension_sees_what_it_writes_to_its_list():
    def f(x):
        items = [x, 2, 3]

        def pass_on(item):
            items[2] += item
            return item

        return sum([pass_on(item) for item in items]) + sum([n * pass_on(item) for n, item in enumerate(items)])

    same(run(each, DATA, f=f), ints(*map(f, DATA.tolist())))


def test_reversed_starts_where_its_list_ended_when_it_was_called():
    def f(x):
        items, total = [x, 2, 3], 0
        backwards = reversed(items)
        items.append(9)
        for item in backwards:
            total = total * 3 + item
        return total

    same(run(each, DATA, f=f), ints(*map(f, DATA.tolist())))


@pytest.mark.parametrize("kind", [list, tuple])
def test_an_iterator_that_is_zipped_with_itself_gives_each_item_once(kind):
    def f(x):
        total = sum(a * b for a, b in zip(*[iter(kind([x, 2, 3, 4, 5]))] * 2, strict=False))
        items = iter(kind([2, x, 4, 5]))
        for a, b in zip(items, items, strict=True):
            total = total * 3 + a - b
        return total

    same(run(each, DATA, f=f), ints(*map(f, DATA.tolist())))


def test_a_dict_that_grows_in_a_loop_over_it_is_refused_as_in_python():
    def f(x):
        table = {0: x}
        for key, item in table.items():
            table[key + 1] = item
        return x

    with pytest.raises(kg.CompileError, match="changed size"):
        traced(each, DATA, f=f)


def test_a_loop_over_a_list_reaches_what_its_body_appends():
    def f(x):
        queue = [(x, 2)]
        for value, depth in queue:
            if depth:
                queue.append((value * 2, depth - 1))
        return queue[-1][0]

    same(run(each, DATA, f=f), DATA * 4)


def _walrus_in_a_chain(x):
    w = 1
    return (0 < x < (w := 9)) + w * 10


def _walrus_in_any(x):
    return any((w := c) > x for c in (1, 3, 6)) + w * 10


def _first_bound_in_a_chain(x):
    if 0 < x < (w := x * x):
        return w
    return -1


def _first_bound_then_filled_in(x):
    w = None
    if not 0 < x < (w := x * x):
        w = 5
    return w


def _walrus_in_a_message(x):
    w = 1
    assert x < 99, (w := 2)
    return x + w


def _or_in_an_assert(x):
    assert (w := x or 5) != 0
    return w


def _chain_in_a_while(x):
    w = 0
    while 0 < x < (w := w + 9):
        x -= 2
    return w


@pytest.mark.parametrize(
    "f",
    [_walrus_in_a_chain, _walrus_in_any, _first_bound_in_a_chain, _first_bound_then_filled_in, _walrus_in_a_message,
     _or_in_an_assert, _chain_in_a_while],
)  # fmt: skip
def test_a_skipped_walrus_binds_nothing(f):
    same(run(each, DATA, f=f), ints(*map(f, DATA.tolist())))


def test_a_variable_whose_only_assignment_was_skipped_cannot_be_read():
    def f(x):
        return (0 < x < (w := 9)) + w

    same(run(each, ints(1, 20), f=f), ints(10, 9))
    with pytest.raises(kg.Error, match="w is read where its assignment was skipped"):
        run(each, DATA, f=f)
    assert not ops(each, DATA, f=_first_bound_in_a_chain)["report"]


def _loads_in_a_message(x, table):
    assert x < 99, f"{table[x]}"
    return x


def _loads_in_a_stored_generator(x, table):
    items = (x < 0 or x > 2 if c else table[x] > 0 for c in (1, 0))
    return any(items)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, table: 0 <= x < 3 > table[x],
        lambda x, table: any(x < 0 or x > 2 if c else table[x] > 0 for c in (1, 0)),
        lambda x, table: all(table[x + c] > 0 for c in (0, 1) if 0 <= x + c < 3),
        lambda x, table: next((table[x - c] for c in (0, 3) if 0 <= x - c < 3), -1),
        _loads_in_a_message,
        _loads_in_a_stored_generator,
    ],
)
def test_a_skipped_index_is_not_checked(f):
    def kernel(x, table):
        (i,) = kg.axes(1)
        return f(x[i], table).order(i)

    assert run(kernel, DATA, TABLE).tolist() == [f(x, TABLE.tolist()) for x in DATA.tolist()]


def test_the_message_of_an_assert_that_holds_stores_nothing():
    def kernel(x, out):
        (i,) = kg.axes(1)
        assert x[i] < 99, kg.atomic(out, 0, 1)

    run(kernel, DATA, out := ints(0))
    same(out, ints(0))


def _appends(x, *, search):
    seen = []
    return search(x, lambda c: seen.append(c) or c) * 1 + len(seen) * 100


@pytest.mark.parametrize("name", ["chain", "and", "any", "all", "in", "next with a filter"])
def test_a_skipped_append_works_on_shapes_and_is_refused_on_data(name):
    search = SEARCHES[name]
    for size in 0, 1, 4, 11:
        assert run(lambda x: _appends(x.shape[0], search=search), X[:size]) == _appends(size, search=search)
    with pytest.raises(kg.CompileError, match="for only some elements"):
        traced(lambda x: _appends(x[0], search=search), DATA)


def test_a_search_goes_on_past_an_item_that_a_users_bool_drops_on_shapes():
    def f(size):
        last = 0
        return any((last := c) > 0 for c in (-50, 7) if Asks(lambda c=c: size + c)) + last * 10

    assert run(lambda x: f(x.shape[0]), X) == f(len(X)) == 71


def test_parts_with_no_effects_pin_nothing_and_build_no_branch():
    def kernel(x):
        n = x.shape[0]
        assert 0 < n < n * 2 and all(n > c for c in (1, 2)), f"{n}"
        return 0 < x[0] < n + 1, any(n > c for c in (1, 2))

    def names_a_part(x):
        assert x.shape[0] > 0 and (half := x.shape[0] // 2) > 1
        return half

    assert traced(names_a_part, X).pinned == {} and run(names_a_part, X) == 5
    assert traced(kernel, X).pinned == {} and not ops(kernel, X)["branch"]


def test_a_part_with_no_effects_may_reduce_a_loop_or_make_a_tensor():
    def halved(v):
        while v > 4:
            v //= 2
        return v

    def three():
        total = kg.zeros(1, kg.i32)
        total[0] += 3
        return total[0]

    def kernel(x):
        (i,) = kg.axes(1)
        return (0 < x[i] < kg.max(halved(x[i]), over=i)).order(i), (0 < x[i] < three()).order(i)

    assert [y.tolist() for y in run(kernel, DATA)] == [[0 < x < n for x in DATA] for n in (4, 3)]


def test_next_says_why_it_fails():
    with pytest.raises(kg.Error, match="next finds no item"):
        run(each, DATA, f=lambda x: next(c for c in (1, 2) if c > x))
    with pytest.raises(kg.CompileError, match="next takes only a generator expression"):
        run(each, DATA, f=lambda x: next(iter([x])))
