"""Atomics, by what holds in whichever order the elements take their turns."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kgen as kg
from tests.support.frontend_support import ints

RNG = np.random.default_rng(0)
UPDATES = {
    "add": np.add, "min": np.minimum, "max": np.maximum, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "set": lambda old, new: new,
}  # fmt: skip
CASES = [(op, np.int32) for op in UPDATES] + [("max", np.uint32)] + [(op, np.float32) for op in ("add", "min", "set")]


@kg.kernel
def update(out, ids, values, *, op):
    (i,) = kg.axes(1)
    return kg.atomic(out, ids[i], values[i], op, where=ids[i] >= 0).order(i)


@pytest.mark.parametrize(("op", "dtype"), CASES)
def test_each_element_gets_what_the_one_before_left(anywhere, op, dtype):
    ids, values = RNG.integers(-1, 5, 150, np.int32), RNG.integers(-99, 99, 150).astype(dtype)
    first = np.arange(5).astype(dtype)
    out = first.copy()
    found = update(out, ids, values, op=op)
    assert not found[ids < 0].any()
    for place in range(5):
        olds = found[ids == place]
        news = UPDATES[op](olds, values[ids == place])
        # The values that were there in turn: each one that is written is found by another element, or stays.
        assert_array_equal(np.sort([*olds, out[place]]), np.sort([first[place], *news]))


def test_a_counter_hands_out_each_slot_once(anywhere):
    @kg.kernel
    def compact(x):
        (i,) = kg.axes(1)
        count, kept = kg.zeros(1, kg.i32), kg.zeros(x.shape, x.dtype)
        if x[i] % 3 == 0:
            kept[kg.atomic(count, 0, 1)] = x[i]
        return kept

    x = RNG.permutation(500).astype(np.int32) + 1
    assert_array_equal(np.sort(compact(x)[:166]), np.arange(3, 500, 3))


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_a_hash_table_takes_each_key_once(anywhere, dtype):
    @kg.kernel
    def insert(table, counts, keys):
        (i,) = kg.axes(1)
        slot = keys[i].astype(kg.i32) * 7 % table.shape[0]
        while (held := kg.atomic(table, slot, keys[i], "set", expected=-1)) != -1 and held != keys[i]:
            slot = (slot + 1) % table.shape[0]
        counts[slot] += 1

    keys, table, counts = RNG.integers(0, 90, 200).astype(dtype), np.full(97, -1, dtype), np.zeros(97, np.int32)
    insert(table, counts, keys * 97 % 89 + keys // 45 * 97)
    distinct, times = np.unique(keys * 97 % 89 + keys // 45 * 97, return_counts=True)
    order = np.argsort(table)[-len(distinct) :]
    assert_array_equal([table[order], counts[order]], [distinct, times])
    assert (table == -1).sum() == 97 - len(distinct)


@pytest.mark.parametrize("count", [1, 256])
def test_swaps_of_floats_lose_none(anywhere, count):
    @kg.kernel
    def swap(held, x):
        (i,) = kg.axes(1)
        return kg.atomic(held, 0, x[i], "set").order(i)

    held = np.float32([-1])
    found = swap(held, np.arange(count, dtype=np.float32))
    assert sorted([*found, *held]) == list(range(-1, count))


def test_an_atomic_in_a_loop_may_have_more_axes_than_the_loop(anywhere):
    @kg.kernel
    def tickets(rounds, counter, totals):
        (i,) = kg.axes(1)
        k = kg.arange(3)
        for _ in range(rounds[i]):
            totals[i] += kg.sum(kg.atomic(counter, k, 1), over=k)

    counter, totals = ints(0, 0, 0), ints(0, 0, 0, 0)
    tickets(ints(2, 0, 3, 1), counter, totals)
    assert counter.tolist() == [6, 6, 6] and totals.sum() == 3 * sum(range(6)) and totals[1] == 0


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.bool_])
def test_bit_operators_count_every_element(anywhere, dtype):
    @kg.kernel
    def mark(ors, ands, xors, ids, bits):
        (i,) = kg.axes(1)
        ors[ids[i]] |= bits[i]
        ands[ids[i]] &= ~bits[i]
        kg.scatter(xors, ids[i], bits[i], "xor")

    ids, bits = RNG.integers(0, 6, 21, np.int32), (1 << RNG.integers(0, 9, 21)).astype(np.uint8).astype(dtype)
    got = [np.zeros(7, dtype), ~np.zeros(7, dtype), np.zeros(7, dtype)]
    want = [array.copy() for array in got]
    np.bitwise_or.at(want[0], ids, bits), np.bitwise_and.at(want[1], ids, ~bits), np.bitwise_xor.at(want[2], ids, bits)
    mark(*got, ids, bits)
    assert_array_equal(got, want)


@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("on_the_oracle")
def test_other_updates_warn_only_where_positions_may_repeat():
    @kg.kernel
    def double(x, ids, *, is_gathered):
        i, j = kg.axes(1)[0], kg.arange(2)
        x[ids[i] if is_gathered else i * 2 + j] *= 2 + 0 * ids[i]

    double(ints(1, 2), ints(0), is_gathered=False)
    with pytest.warns(UserWarning, match="may repeat, and then only one counts") as caught:
        double(ints(1, 2), ints(0), is_gathered=True)
    assert caught[0].filename.endswith("test_atomics.py")


@pytest.mark.usefixtures("on_the_oracle")
def test_an_order_that_cannot_be_repeated_has_no_gradient():
    @kg.kernel
    def compact(x):
        (i,) = kg.axes(1)
        count, kept = kg.zeros(1, kg.i32), kg.zeros(x.shape)
        if x[i] > 0:
            kept[kg.atomic(count, 0, 1)] = x[i]
        return kept

    with pytest.raises(kg.GradientError, match="atomic gives"):
        compact(kg.asarray(np.float32([1, 2]), requires_grad=True)).sum().backward()
