"""Small kernels that were once compiled wrongly, with NumPy's answers. The simulator also checks how they run."""

import dataclasses
from unittest import mock

import numpy as np
import pytest

import kgen as kg
from kgen.arrays.kernels import last_plan
from kgen.compiler.planning.decisions import Decisions
from kgen.ir.machine import Sizes
from kgen.runtime.device import steered
from tests.programs.devices import open_device
from tests.programs.running import SMALL_SIZES, as_if_large, every_means


@pytest.fixture(params=["tensor-cores", "vulkan1.3"])
def simulator(request):
    with open_device(request.param) as device:
        yield device


def ramp(*shape, dtype=np.float32):
    return (np.arange(np.prod(shape)) % 7).reshape(shape).astype(dtype)


def test_a_loop_down_from_a_scalar_stays_in_range(simulator):
    @kg.kernel
    def horner(x, n):
        total = 0.0
        for t in range(n - 1, -1, -1):
            total = 2 * total + x[t]
        return total

    assert horner(ramp(4), 4) == 34
    with pytest.raises(kg.BoundsError):
        horner(ramp(4), 5)


def test_an_empty_axis_of_an_earlier_loop_hides_no_bad_index(simulator):
    @kg.kernel
    def two(x, y):
        i, k = kg.arange(x.shape[0]), kg.arange(y.shape[0])
        total = 0.0
        for j in kg.tiles(i + 1):
            total += kg.sum(x[j], over=j)
        return total.order(i), y[k + 1].order(k)

    with pytest.raises(kg.BoundsError):
        two(ramp(0), ramp(3))


def test_padding_past_an_arange_is_no_index(simulator):
    @kg.kernel
    def gathered(x, ids, n):
        i = kg.arange(n)
        return kg.cumsum(x[ids[i] % 5], over=i).order(i)

    ids = ramp(9, dtype=np.uint16)
    np.testing.assert_array_equal(gathered(ramp(5), ids, 9), np.cumsum(ids % 5))


def test_padding_that_passes_through_a_reduction_decides_no_branch(simulator):
    @kg.kernel
    def turned(x):
        r, c = kg.axes(2)
        return kg.sin(kg.sum(x[r, c], over=r)).order(c)

    np.testing.assert_allclose(turned(ramp(1, 3, dtype=np.float16)), np.sin([0, 1, 2]), rtol=1e-3)


def test_a_page_past_the_end_of_a_smaller_tensor_aliases_nothing():
    @kg.kernel(shapes="uniform")
    def doubled(x):
        r, c = kg.axes(2)
        return (2 * x[r, c]).order(r, c)

    with open_device("small-pages"):
        np.testing.assert_array_equal(doubled(ramp(600, 1)), 2 * ramp(600, 1))


def test_a_loop_whose_stores_nothing_reads_still_gives_its_result(simulator):
    @kg.kernel
    def doubling(x, steps):
        (i,) = kg.axes(1)
        value = x[i]
        for _ in range(steps):
            value.order(i)
            value = 2 * value
        return value.order(i)

    np.testing.assert_array_equal(doubling(ramp(9), 3), 8 * ramp(9))


@pytest.mark.parametrize("length", [0, 300])
def test_a_result_without_the_axis_of_a_loops_stores(simulator, length):
    @kg.kernel
    def ticking(x, steps):
        (i,) = kg.axes(1)
        time = 0.0
        for _ in range(steps):
            x[i] += time
            time += 0.5
        return time

    x = ramp(length)
    assert ticking(x, 3) == 1.5
    np.testing.assert_array_equal(x, ramp(length) + 1.5)


def test_a_loop_is_not_spread_over_threads_after_it_was_proved_for_one(simulator):
    @kg.kernel
    def spreading(x, steps):
        i, unused = kg.arange(20), kg.zeros((), kg.f32)
        for t in range(steps):
            unused[()] = 1.0
            x[t + 1, i] = x[t, 19 - i] + 1

    x = np.zeros((4, 20), np.float32)
    x[0] = np.arange(20)
    spreading(x, 3)
    np.testing.assert_array_equal(x[3], np.arange(20)[::-1] + 3)


def test_a_scan_of_a_value_that_was_broadcast_through_a_tensor():
    @kg.kernel
    def spread(x):
        (i,), j = kg.axes(1), kg.arange(16)
        wide = x[i].order(i, j)
        return kg.cumsum(wide[i, j], over=i).order(i, j)

    with open_device("width-16"):
        np.testing.assert_array_equal(spread(ramp(16)), np.cumsum(ramp(16))[:, None].repeat(16, 1))


def test_an_empty_tiles_loop_checks_no_index(simulator):
    @kg.kernel
    def scaled_sums(x, lengths, ids):
        (row,) = kg.axes(1)
        total = 0.0
        for j in kg.tiles(lengths[row]):
            total += kg.sum(x[j], over=j) * x[ids[row]]
        return total.order(row)

    ids = np.int32([2, -1])
    np.testing.assert_array_equal(scaled_sums(ramp(5), np.int32([4, 0]), ids), [12, 0])
    with pytest.raises(kg.BoundsError):
        scaled_sums(ramp(5), np.int32([4, 1]), ids)


def test_a_range_across_all_of_i32(simulator):
    @kg.kernel
    def rounds(low, high):
        (i,) = kg.axes(1)
        up, down = 0, 0
        for _ in range(low[i], high[i], 2**29):
            up += 1
        for _ in range(high[i], low[i], -(10**9)):
            down += 1
        return up.order(i), down.order(i)

    up, down = rounds(np.int32([-(2**31), 2**31 - 8, 0, 5]), np.int32([2**31 - 1] * 3 + [-(2**31)]))
    assert (up.tolist(), down.tolist()) == ([8, 1, 4, 0], [5, 1, 3, 0])


@kg.kernel
def first_row(x):
    (c,) = kg.axes(1)
    return x.get(0, c).order(c)


def test_only_the_first_page_of_a_large_tensor_is_read():
    with open_device("small-pages"):
        np.testing.assert_array_equal(first_row(ramp(400, 9)), ramp(9))


def test_a_driver_takes_a_page_that_the_shader_never_uses(plain_gpu):
    paged, target = steered(plain_gpu), plain_gpu._target
    limits = dataclasses.replace(target.limits, max_binding_bytes=4096)
    paged._target = dataclasses.replace(target, limits=limits, features=target.features - {"addresses"})
    with paged:
        np.testing.assert_array_equal(first_row(ramp(400, 9)), ramp(9))


def test_a_pool_gives_back_nothing_undefined_where_a_loop_ended_early():
    @kg.kernel
    def last_steps(x, rounds):
        (i,) = kg.axes(1)
        trails = [kg.empty((x.shape[0], 40), kg.f32) for _ in range(5)]
        value = x[i]
        for r in range(rounds[i]):
            value += 1
            for n, trail in enumerate(trails):
                trail[i, r] = value * n
        return sum(kg.sum(trail[i, rounds[i] - 1], over=i) for trail in trails)

    rounds = ramp(9, dtype=np.int32) + 1
    with open_device("vulkan1.3"):
        assert last_steps(ramp(9), rounds).item() == 10 * (ramp(9) + rounds).sum()
        assert any(tensor.name.startswith("pool") for tensor in last_plan(last_steps).tensors)


@pytest.mark.parametrize("seed", range(6))
def test_the_search_may_find_a_plan_that_takes_no_time(seed):
    @kg.kernel
    def number_rows(out, weights):
        (i,) = kg.axes(1)
        for row in range(out.shape[0]):
            out[row, i] = row
            total = 0.0
            for c in kg.tiles(weights.shape[0]):
                total += kg.sum(weights[c, row], over=c)

    with open_device("width-4"), every_means(seed):
        number_rows(kg.asarray(ramp(0, 513)), ramp(4, 0))
        assert last_plan(number_rows).seconds < 1e-5


def test_a_reversed_scan_in_an_inner_arm_covers_its_whole_axis(simulator):
    @kg.kernel
    def tails(a, b, gates):
        k, j = kg.axes(2)
        x = b[k]
        if gates[j] > 0:  # noqa: SIM102
            if x > 1:
                x = kg.cumsum(a.get(k - 1, mode="clamp"), over=k, reverse=True)
        return x.order(j, k)

    a, b = ramp(5) + 1, ramp(9)
    sums = np.cumsum(a[np.clip(np.arange(9) - 1, 0, 4)][::-1])[::-1]
    np.testing.assert_array_equal(tails(a, b, ramp(2)), [b, np.where(b > 1, sums, b)])


def test_a_pool_that_cannot_be_filled_is_refused():
    @kg.kernel
    def running(x, y):
        (i,) = kg.axes(1)
        return kg.scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (x[i], y[i]), over=i)[1].order(i)

    with open_device("small-pages"), pytest.raises(kg.DeviceError, match="24 storage bindings"):
        running(kg.asarray(ramp(14738, dtype=np.int32))[::2], kg.asarray(ramp(7369, dtype=np.uint16)))


@pytest.mark.parametrize("number", range(4))
def test_a_product_within_one_slab_whose_rows_end_at_different_places(number):
    @kg.kernel
    def ragged(q, v, marks, picks):
        b, row, e = kg.axes(3)
        total = 0.0
        for c in kg.tiles(row % 8):
            total += kg.sum((q[b, row] + c) * v[b, picks[c], e], over=c)
            marks[0] = 1.0
        return total.order(e, b, row)

    q, v, c = ramp(8, 8), ramp(8, 7, 17), np.arange(7)
    weights = (q[..., None] + c) * (c < np.arange(8)[:, None])
    with steered(open_device("webgpu"), choose=lambda candidates: number % len(candidates)):
        np.testing.assert_array_equal(ragged(q, v, ramp(1), c), (weights @ v).transpose(2, 0, 1))


def test_a_product_whose_rows_start_apart_and_gather_shares_no_slab():
    """The threads cannot loop together, since a gap between their rows might hold a bad index."""

    @kg.kernel
    def ragged(q, v, marks, picks):
        b, row, e = kg.axes(3)
        total = 0.0
        for c in kg.tiles(row % 3, row % 8):
            total += kg.sum((q[b, row] + c) * v[b, picks[c], e], over=c)
            marks[0] = 1.0
        return total.order(e, b, row)

    q, v, c, row = ramp(8, 8), ramp(8, 7, 17), np.arange(7), np.arange(8)[:, None]
    weights = (q[..., None] + c) * ((row % 3 <= c) & (c < row))
    with steered(open_device("webgpu"), choose=lambda _: 0):
        np.testing.assert_array_equal(ragged(q, v, ramp(1), c), (weights @ v).transpose(2, 0, 1))


def test_padding_that_a_loop_carries_is_no_index(simulator):
    @kg.kernel
    def alternating(x, flags, steps):
        (i,) = kg.axes(1)
        total, flag = 0.0, flags[i]
        for _ in range(steps):
            total += x[flag.astype(kg.i32) % x.shape[0]]
            flag = ~flag
        return total.order(i)

    flags = ramp(7) > 2
    np.testing.assert_array_equal(alternating(ramp(2), flags, 3), 1 + flags)


def test_a_mean_of_nothing_is_nan_in_every_column(plain_gpu):
    @kg.kernel
    def column_means(x):
        i, j = kg.axes(2)
        return kg.mean(x[i, j], over=i).order(j)

    np.testing.assert_array_equal(column_means(np.zeros((0, 3), np.float32)), [np.nan] * 3)


def weighted_mean(q, k, w):
    i, d = kg.axes(2)
    total = 0.0
    for j in kg.tiles(k.shape[0]):
        mean = kg.sum(w[j, d] * k[j, d], over=j) / kg.sum(w[j, d], over=j)
        total += kg.sum(kg.sum(q[i, d] * (w[j, d] * mean).astype(q.dtype), over=d), over=j)
    return total.order(i)


def centred(q, k, w):
    i, d = kg.axes(2)
    total = 0.0
    for j in kg.tiles(k.shape[0]):
        key = k[j, d] - kg.mean(k[j, d], over=j) + w[j, d]
        total += kg.sum(kg.sum(q[i, d] * key.astype(q.dtype), over=d), over=j)
    return total.order(i)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(("body", "expected"), [(weighted_mean, 32), (centred, 75 * 32)])
def test_an_operand_that_reduces_its_chunk_counts_each_row_once(simulator, body, expected, dtype):
    k = np.zeros((75, 32), dtype)
    k[-1] = 1
    result = kg.kernel(body)(np.ones((40, 32), dtype), k, np.ones_like(k))
    np.testing.assert_allclose(result, np.full(40, expected), rtol=2**-10 if dtype == np.float16 else 1e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_product_inside_an_operand_stays_in_range(simulator, dtype):
    @kg.kernel
    def best_score(q, y, w):
        i, d, e = kg.axes(3)
        best = -kg.inf
        for j in kg.tiles(y.shape[0]):
            key = kg.sum(y[j, e] * w[e, d], over=e).astype(q.dtype)
            best = kg.maximum(best, kg.max(kg.sum(q[i, d] * key, over=d), over=j))
        return best.order(i)

    np.testing.assert_array_equal(best_score(*(np.ones(s, dtype) for s in ((40, 32), (75, 16), (16, 32)))), [512] * 40)


@pytest.mark.parametrize("shift", [0, 5])
@pytest.mark.parametrize("is_scalar", [False, True])
def test_two_divisors_may_have_a_product_past_i32(simulator, shift, is_scalar):
    @kg.kernel
    def twice(x, n):
        i, divisor = kg.arange(x.shape[0]), kg.maximum(n, 1) if is_scalar else 65537
        return ((i - shift) // divisor // divisor).order(i)

    np.testing.assert_array_equal(twice(np.zeros(2**18, "i1"), 65537), (np.arange(2**18) - shift) // 65537 // 65537)


def test_a_stencil_may_run_along_the_axis_of_a_tiles_loop(simulator):
    @kg.kernel
    def differences(x, out):
        for j in kg.tiles(1, x.shape[0] - 1):
            out[j] = x[j + 1] - x[j - 1]

    x, out = ramp(40), np.zeros(40, np.float32)
    with as_if_large(SMALL_SIZES):
        differences(x, out)
    np.testing.assert_array_equal(out, [0, *(x[2:] - x[:-2]), 0])


def test_a_sum_down_columns_is_not_repeated_for_each_row(simulator):
    @kg.kernel
    def shares(x):
        i, j = kg.axes(2)
        return kg.sum(x[i, j] / kg.sum(x[i, j], over=i), over=j).order(i)

    x = ramp(700, 16)
    np.testing.assert_allclose(shares(x), (x / x.sum(0)).sum(1), rtol=1e-5)
    assert last_plan(shares).seconds < 1e-4


@pytest.mark.parametrize(("dtype", "length"), [(np.float16, 3), (np.uint8, 5), (np.uint8, 6)])
def test_a_record_in_registers_may_end_inside_a_word(simulator, dtype, length):
    @kg.kernel
    def spread(x, n):
        (r, c), i = kg.axes(2), kg.arange(n)
        return (x[r, c] + i).astype(x.dtype).order(r, i, c)

    x = ramp(20, length, dtype=dtype)
    for position in range(3):
        with as_if_large(SMALL_SIZES), steered(simulator, choose=lambda found, n=position: n % len(found)):
            np.testing.assert_array_equal(spread(x, 7), x[:, None] + np.arange(7)[:, None])


def test_a_row_in_shared_memory_is_not_pooled_when_bindings_run_out():
    @kg.kernel
    def relax(u, a, b, c, d):
        item, x = kg.axes(2)
        for step in range(a.shape[0]):
            u[item, x] = u[item, 15 - x] + a[step, x] + b[step, x] + c[step, x] + d[step, x]

    u, table = ramp(2, 16), ramp(5, 16)
    expected = u.copy()
    for row in table:
        expected = expected[:, ::-1] + 4 * row
    with open_device("vulkan1.3"), as_if_large(SMALL_SIZES):
        relax(u, *(table.copy() for _ in range(4)))
    np.testing.assert_array_equal(u, expected)
    assert any("`u` stays in shared memory" in str(choice) for choice in last_plan(relax).choices)


def test_an_empty_axis_does_not_put_a_long_one_in_registers():
    @kg.kernel
    def running_peaks(x, n):
        i, j = kg.arange(n), kg.arange(x.shape[0])
        peaks = 0.0
        for step in range(x.shape[1]):
            peaks = kg.cummax(peaks + x[j, step] - i + kg.sum(peaks + x[j, step], over=j), over=i)
        return peaks.order(i, j)

    with open_device("tensor-cores"):
        assert running_peaks(ramp(0, 3), 10).shape == (10, 0)


def test_a_bad_index_is_found_behind_a_position_that_is_surely_in_range(simulator):
    @kg.kernel
    def same_everywhere(x, table, ids):
        (i,), j = kg.axes(1), kg.arange(4)
        return x[i].at(j, table[ids[i]] & 3).order(i)

    x, table = ramp(3), ramp(5, dtype=np.int32)
    np.testing.assert_array_equal(same_everywhere(x, table, np.int32([4, 0, 1])), x)
    with pytest.raises(kg.BoundsError, match="table"):
        same_everywhere(x, table, np.int32([4, 5, 1]))


def test_a_reduction_in_an_inlined_tensor_keeps_off_the_threads_of_its_reader(simulator):
    def changes(logits):
        clip, frame, token = kg.axes(3)
        best = kg.argmax(logits[clip, frame, token], over=token).order(clip, frame)
        return kg.cumsum(best[clip, frame] != best.get(clip, frame - 1, fill=0), over=frame).order(clip, frame)

    logits = np.random.default_rng(0).standard_normal((3, 70, 29), np.float32)
    expected = np.cumsum(np.diff(logits.argmax(2), prepend=0) != 0, 1)
    inlines = mock.patch.object(Decisions, "decide", lambda _, topic, node, guess, subject="": subject == "`best`")
    for position in range(4):
        with inlines, as_if_large(Sizes(large_call=1)), steered(simulator, choose=lambda s, n=position: n % len(s)):
            kernel = kg.kernel(changes)
            np.testing.assert_array_equal(kernel(logits), expected)
        assert len(list(last_plan(kernel).dispatches())) == 1


def test_a_bad_index_is_found_behind_a_tensor_that_nothing_reads(simulator):
    @kg.kernel
    def forgets(table, ids):
        (i,) = kg.axes(1)
        table[ids[i]].order(i)
        return ids[i].order(i)

    np.testing.assert_array_equal(forgets(ramp(5), np.int32([4, 0])), [4, 0])
    with pytest.raises(kg.BoundsError, match="table"):
        forgets(ramp(5), np.int32([4, 5]))


def test_a_result_with_no_window_does_not_join_the_parts_of_a_scan(simulator):
    def shifted_fold(x, terms):
        row, k, i = kg.axes(3)
        total = kg.sum(x[row, k], over=k)
        pairs = terms[row, i] + total, 1
        folded = kg.reduce(lambda a, b: (a[0] + b[0], a[1] * b[1]), pairs, i, (0, 1))[0]
        return folded.order(row), total.order(row)

    x, terms = ramp(36, 2, dtype=np.int32), ramp(36, 9, dtype=np.int32)
    with as_if_large(dataclasses.replace(SMALL_SIZES, row_window=(2, 8))):
        folded, total = kg.kernel(shifted_fold)(x, terms)
    np.testing.assert_array_equal(total, x.sum(1))
    np.testing.assert_array_equal(folded, terms.sum(1) + 9 * x.sum(1))


def test_an_update_in_place_reads_nothing_past_its_window(simulator):
    def raises_and_scans(x, steps):
        row, i = kg.axes(2)
        running = kg.cumsum(steps[row, i], over=i).astype(kg.u8).order(row, i)
        x[row, i + 4] += 1
        return running

    for position in range(6):
        x, steps = ramp(2, 132, dtype=np.int32), ramp(2, 128, dtype=np.uint8)
        expected = x + (np.arange(132) >= 4)
        with as_if_large(SMALL_SIZES), steered(simulator, choose=lambda found, n=position: n % len(found)):
            np.testing.assert_array_equal(kg.kernel(raises_and_scans)(x, steps), steps.cumsum(1) % 256)
        np.testing.assert_array_equal(x, expected)


def test_the_oracle_places_a_bad_index_in_short_spans_that_lie_far_apart():
    @kg.kernel
    def banded(x, picks):
        row, total = kg.arange(x.shape[0]), 0.0
        for j in kg.tiles(row, row + 1):
            total += kg.sum(x[picks[j]], over=j)
        return total.order(row)

    picks = np.zeros(256, np.int32)
    picks[200] = 999
    with kg.device("cpu"), pytest.raises(kg.BoundsError, match=r"(?s)999.*j ?= ?200"):
        banded(np.ones(256, np.float32), picks)
