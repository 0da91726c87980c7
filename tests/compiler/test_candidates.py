"""Kernels that reach each family of schedules and each choice of the planner, run every way in the simulator."""

import numpy as np
import pytest

import kgen as kg
from tests.programs.devices import open_device
from tests.support.ways import Ways, half, rng, whole

CASES = {}


def case(*arguments, reaches):
    """Some plan of the kernel must have each of the words that it `reaches` in a schedule or a choice."""

    def register(function):
        CASES[function.__name__] = function, arguments, reaches
        return function

    return register


def count_of_best(state, score, value, j):
    """A softmax whose weights are 1 for the best scores and 0 for the rest, which is exact."""
    peak, weighted = state
    top = kg.maximum(peak, kg.max(score, over=j))
    weight = kg.where(score == top, 1.0, 0.0)
    return top, kg.where(peak == top, weighted, 0.0) + kg.sum(weight.astype(kg.f16) * value, over=j)


PAGES = np.int32([[3, 0, 5, 99], [1, 99, 99, 99], [99, 99, 99, 99]])


@case(half(3, 3, 16), half(6, 16, 16), PAGES, np.int32([41, 7, 0]), reaches=["matrices", "single chunk", "is split"])
def paged_decode(q, cache, table, lengths):
    b, g, d, e = kg.axes(4)
    state = (-kg.inf, 0.0)
    for j in kg.tiles(lengths[b]):
        page = table[b, j // 16]
        score = kg.sum(q[b, g, d] * cache[page, j % 16, d], over=d)
        state = count_of_best(state, score, cache[page, j % 16, e], j)
    return state[1].order(b, g, e)


@case(half(40, 16), half(50, 16), np.int32([0] * 9 + [9] * 21 + [30] * 9 + [77]), reaches=["matrices", "FMA"])
def loaded_start(q, k, start):
    i, d, e = kg.axes(3)
    state = (-kg.inf, 0.0)
    for j in kg.tiles(start[i], i + 3):
        state = count_of_best(state, kg.sum(q[i, d] * k[j, d], over=d), k[j, e], j)
    return state[1].order(i, e)


@case(half(20, 16), half(6, 8, 16), np.int32([4, 1, 0, 99]), np.int32([4]), reaches=["matrices"])
def paged_prefill(q, cache, table, before):
    i, d, e = kg.axes(3)
    state = (-kg.inf, 0.0)
    for j in kg.tiles(before[0] + i + 1):
        score = kg.sum(q[i, d] * cache[table[j // 8], j % 8, d], over=d)
        state = count_of_best(state, score, cache[table[j // 8], j % 8, e], j)
    return state[1].order(i, e)


@case(half(70, 16), half(4, 16, 16), np.int32([0, 3, 3, 67, 70]), reaches=["m: grid"])
def groups_by_offsets(x, w, starts):
    n, k = kg.axes(2)
    e, out = kg.arange(w.shape[0]), kg.empty((x.shape[0], w.shape[1]), kg.f32)
    for m in kg.tiles(starts[e], starts[e + 1]):
        out[m, n] = kg.sum(x[m, k] * w[e, n, k], over=k)
    return out


@case(whole(400, 5), np.int32([0, 1, 1, 390, 400]), reaches=["part: grid"])
def long_segments(x, starts):
    row, (d,) = kg.arange(starts.shape[0] - 1), kg.axes(1)
    total, peak, place = 0.0, -kg.inf, 0
    for j in kg.tiles(starts[row], starts[row + 1]):
        total += kg.sum(x[j, d], over=j)
        top = kg.max(x[j, d], over=j)
        peak, place = kg.maximum(peak, top), kg.where(top > peak, kg.argmax(x[j, d], over=j), place)
    return total.order(row, d), place.order(row, d)


@case(whole(300, 12), np.sort(rng.integers(0, 290, 300)).astype(np.int32), reaches=["i: grid, tile 128 (r r r t4"])
def scatters(x, ids):
    i, d = kg.axes(2)
    sums, most = kg.zeros((300, 12), kg.f32), kg.zeros((300, 12), kg.f32)
    sums[ids[i], d] += x[i, d]
    sums[ids[i] // 2, d] -= 2 * x[i, d]
    kg.scatter(most, (ids[i] // 3, d), x[i, d], op="max", where=x[i, d] != 2)
    return sums, most


@case(whole(5, 9), whole(5, 6, most=1), reaches=["n: inner, tile 8 (t0 t1 t2)", "by the host"])
def carried_state(u, decay):
    d, n = kg.axes(2)
    y, h = kg.empty(u.shape, u.dtype), 0.0
    for t in range(u.shape[1]):
        h = decay[d, n] * h + u[d, t]
        y[d, t] = kg.sum(h * n, over=n)
    return y, h.order(d, n)


@case(whole(3, 9, 70), whole(70, 70), reaches=["runs inside one dispatch"])
def viterbi(seen, moves):
    b, i, j = kg.axes(3)
    best = seen[b, 0, j].order(b, j)
    for t in range(1, seen.shape[1]):
        best[b, j] = kg.max(best[b, i] + moves[i, j], over=i) + seen[b, t, j]
    return best


@case(whole(2, 45, dtype=np.int32), 9, reaches=["runs inside one dispatch"])
def stencil_in_time(u, steps):
    b, x = kg.axes(2)
    for _ in range(steps):
        u[b, x] = u.get(b, x - 1, fill=1) - u.get(b, x + 2, fill=0) + u[b, x]


@case(whole(2, 100, dtype=np.int32), np.int32([3, 1]), reaches=["n: inner"])
def wide_state_with_loaded_bounds(x, rounds):
    b, n = kg.axes(2)
    h = x[b, n]
    for _ in range(rounds[b]):
        h = h * 2 - kg.max(h, over=n)
    return h.order(b, n)


@case(whole(2, 9, 12), whole(2, 3, 5), reaches=["unrolled"])
def depthwise(x, w):
    c, r, s = kg.axes(3)
    y, z = kg.arange(x.shape[1]), kg.arange(x.shape[2] // 2 + 1)
    return kg.sum(x.get(c, y + r - 1, 2 * z + s - 2, fill=1) * w[c, r, s], over=(r, s)).order(c, y, z)


@case(whole(60, dtype=np.float16), whole(19), reaches=["t: inner, tile 8 (r r r)"])
def long_filter(x, taps):
    i, (t,) = kg.arange(x.shape[0] - taps.shape[0] + 1), kg.axes(1)
    return kg.sum(x[i + t] * taps[t], over=t).order(i)


@case(np.abs(whole(7, 12, 3)).astype(np.uint8), np.float32([1, 2, 1]), reaches=["`rows` is computed in the tiles"])
def separable_blur(image, taps):
    h, w, _ = image.shape
    c, t = kg.axes(2)
    y, x = kg.arange(h), kg.arange(w)
    rows = kg.sum(image[y, kg.clip(x + t - 1, 0, w - 1), c] * taps[t], over=t).order(y, x, c)
    return kg.sum(rows.get(y + t - 1, x, c, fill=2) * taps[t], over=t).astype(kg.u8).order(y, x, c)


@case(whole(19, 530), reaches=["the border apart"])
def clamped_and_wrapped(x):
    h, w = x.shape
    i, j, s = kg.arange(h), kg.arange(w), kg.arange(3)
    return kg.sum(x[(i + 1) % h, kg.clip(j + 2 * s - 3, 0, w - 1)] * s, over=s).order(i, j)


@case(whole(3, 11, dtype=np.int32, most=9999), reaches=["x: grid, unrolled; c: grid, unrolled", "(r r t0"])
def records_of_bytes(blocks):
    row, column = kg.axes(2)
    x, c = kg.arange(3), kg.arange(3)
    share = (5, 3, 1, 2)[blocks[row, column] >> 2 * x & 3]
    return (share * kg.stack((7, 9, 11), c) + blocks[row, column]).astype(kg.u8).order(row, (column, x), c)


@case(half(2, 2048), whole(5, 1024, dtype=np.int8), half(5, 64), reaches=["k: inner, tile 2048 (r r r r r t0"])
def blocks_of_weights(x, packed, scales):
    m, n, k = kg.axes(3)
    return kg.sum(
        x[m, k] * (((packed[n, k // 2] >> k % 2 * 4 & 15) - 8) * scales[n, k // 32].astype(kg.f32)), over=k
    ).order(m, n)


@case(half(40, 16), half(64, 16), reaches=["f16 matrices"])
def narrow_results(a, b):
    m, n, k = kg.axes(3)
    total = kg.sum(a[m, k] * b[n, k], over=k)
    return total.order(m, n), (total + n).astype(kg.u8).order(m, n)


SKEWED = np.int32([0, *[1] * 60, 150, 151, 151, *[153] * 30, 260, 0, 260, 0, 260, 0, 260, 0, 260, 0, 260])


@case(whole(260, 3), whole(len(SKEWED)), SKEWED, reaches=["slot: grid"])
def skewed_rows(x, scale, starts):
    """The last rows overlap, so there are more long ones than the list can hold."""
    row, (d,) = kg.arange(starts.shape[0] - 1), kg.axes(1)
    total, peak = 0.0, -9.0
    for j in kg.tiles(starts[row], starts[row + 1]):
        total += kg.sum(x[j, d] * scale[row] - kg.sum(scale[row], over=row), over=j)
        peak = kg.maximum(peak, kg.max(x[j, d] - j, over=(j, d)))
    return total.order(row, d), peak.order(row)


@case(whole(7, 12), reaches=[])
def interior_of_a_copy(u):
    i, j = kg.axes(2)
    y, x = kg.arange(u.shape[0] - 1), kg.arange(u.shape[1] - 2)
    out, zeros = u[i, j].order(i, j), kg.zeros(u.shape, kg.f16)
    out[y + 1, 1 + x] = u[y, x] - u[y + 1, x + 2] + kg.sum(u[y, x], over=y)
    zeros[y, x + 2] = u[y + 1, x] + 1
    return out, zeros


@case(half(5, 16), whole(5, 4), reaches=["takes several rounds"])
def walk_along_rows(x, p):
    i = kg.arange(x.shape[0])
    out, fields, a, b = kg.empty(x.shape, kg.f16), kg.empty(p.shape, kg.i8), p[i, 0], p[i, 1]
    for t in range(x.shape[1] - 1, -1, -1):
        a, b = b, a - x[i, t]
        out[i, t] = a
    for c in range(4):
        fields[i, c] = p[i, 3 - c] + b
    return out, fields


@case(half(17, 16, 3), half(18, 16, 3), reaches=["f16 matrices"])
def batch_last(a, b):
    i, j, k, c = kg.axes(4)
    return kg.sum(a[i, k, c] * b[j, k, c], over=k).order(i, j, c)


@case(whole(5, 30), reaches=["is computed wherever"])
def scans_of_scans(x):
    p, t = kg.axes(2)
    running = kg.cumsum(x[p, t], over=t)
    return kg.min(running - kg.cummax(running, over=t), over=t).order(p)


@case(whole(9, 10), reaches=["`squares` is computed in the tiles", "`slopes` is computed in the tiles"])
def chain_of_stencils(x):
    i, j = kg.axes(2)
    squares = (x[i, j] * x[i, j]).astype(kg.f16).order(i, j)
    slopes = (squares.get(i - 1, j, fill=0) - squares.get(i + 1, j, fill=5)).order(i, j)
    return (slopes.get(i, j - 1, fill=1) + slopes[8 - i, j]).order(i, j)


@case(whole(9, 10), reaches=[])
def temporary_of_what_is_overwritten(x):
    i, j = kg.axes(2)
    doubled = (2 * x[i, j]).order(i, j)
    x[i, j] = doubled.get(i + 1, j, fill=0) + doubled.get(i, j - 1, fill=0)


@case(whole(21, 19), whole(35, 19), reaches=["FMA"])
def pairs(a, b):
    i, j, k = kg.axes(3)
    nearest = kg.argmin(kg.sum(kg.abs(a[i, k] - b[j, k]) + 1, over=k), over=j)
    return nearest.order(i), kg.min(a[i, k] + b[j, k] + 9, over=k).order(i, j)


@case(half(17, 32), whole(32, 18, dtype=np.int8), whole(17, 18), reaches=["f16 matrices"])
def factors_outside_the_sum(a, b, scale):
    m, n, k = kg.axes(3)
    return kg.sum(scale[m, n] * a[m, k].astype(kg.f32) * b[k, n] / 4, over=k).order(m, n)


@case(whole(2, 9, 10), reaches=["FMA"])
def complex_product(z):
    m, n, k = kg.axes(3)
    return kg.sum(z[0, m, k] * z[0, n, k] - z[1, m, k] * z[1, n, k], over=k).order(m, n)


@case(whole(9, 12), whole(12, 10), reaches=["becomes a reduction", "FMA"])
def product_as_a_loop(a, b):
    m, n = kg.axes(2)
    total, peak = 1.0, -kg.inf
    for k in range(a.shape[1]):
        total += a[m, k] * b[k, n]
        peak = kg.maximum(peak, a[m, k])
    return (total + peak).order(m, n)


@case(half(5, 1031), half(1031), reaches=["starts at a whole vector"])
def odd_rows(x, w):
    r, c = kg.axes(2)
    h = x[r, c] + w[c]
    shifted = h - kg.max(h, over=c) + kg.argmin(h, over=c) % 4
    return shifted.astype(kg.f16).order(r, c), h.astype(kg.f16).order(r, c)


@case(whole(3, 70, 7), reaches=[])
def reductions_of_the_same_data(x):
    a, b, c = kg.axes(3)
    centred = x[a, b, c] - kg.min(x[a, b, c], over=b)
    return tuple(f(centred, over=b).order(a, c) for f in (kg.max, kg.argmax, kg.sum))


@case(
    whole(3, 21), whole(3, 2, 9, dtype=np.int32), reaches=["`u` stays in shared memory", "`v` stays in shared memory"]
)
def rows_rewritten_in_a_loop(u, v):
    item, x, a, b = kg.axes(4)
    total = 0.0
    for _ in range(9):
        u[item, x] = kg.maximum(u.get(item, x - 1, fill=1), u.get(item, x + 2, fill=0)) - u[item, 20 - x]
        total += kg.sum(u[item, x], over=x)
        v[item, a, b] = v[item, 1 - a, 8 - b] + u[item, 2 * b]
    return total.order(item)


@case(whole(9, 22), reaches=["n: grid, tile 32 (r r t0"])
def narrow_stores_in_a_loop(x):
    (n,) = kg.axes(1)
    out, level = kg.empty(x.shape, kg.u8), 0.0
    for t in range(x.shape[0]):
        level = kg.abs(level + x[t, n])
        out[t, n] = level
    return out


@case(whole(40, 9), whole(40, 9), reaches=[])
def equal_values_along_other_axes(x, y):
    n, i, j = kg.axes(3)
    left, right = (x[n, c] - kg.max(x[n, c], over=n) for c in (i, j))
    unlike = (y[n, j] - kg.max(y[n, j], over=n)) + (x[n, j] - kg.min(x[n, j], over=n))
    return kg.sum(left * right, over=n).order(i, j), kg.sum(left * unlike, over=n).order(i, j)


@case(whole(2, 5, 11, dtype=np.int8), reaches=["reduces its inner axes first"])
def sums_over_neighbours(x):
    b, i, j = kg.axes(3)
    step = x[b, i, j] - x.get(b, i + 1, j - 1, mode="wrap")
    return kg.sum(step * step, over=(i, j)).order(b), kg.max(step, over=(j, b, i))


@case(half(5, 9), whole(22, most=9) / 2, reaches=["c: grid, tile 4 (r r)"])
def resampled_channels(x, places):
    (c, i), tap = kg.axes(2), kg.arange(2)
    left = kg.floor(places[i])
    weight = 1 - kg.abs(places[i] - left - tap)
    return kg.sum(x.get(c, left.astype(kg.i32) + tap, fill=1) * weight, over=tap).astype(kg.f16).order(c, i)


@case(whole(3, 10), rng.integers(0, 10, (7, 3)).astype(np.int32), reaches=["stays in shared memory"])
def gathers_within_rows(x, members):
    row, i, k = kg.axes(3)
    return kg.sum(x[row, members[i, k]] * x.get(row, members[i, k] - 2, fill=3), over=k).order(row, i)


@case(half(16, 32), half(16, 32), half(16, 32), reaches=["matrices"])
def a_product_beside_other_pairs(x, w, v):
    i, j, k = kg.axes(3)
    shared, first, second = (each.astype(kg.f32) for each in (x[i, k], w[j, k], v[j, k]))
    others = kg.max(shared * second, over=k) + kg.min(shared + second, over=k)
    return (kg.sum(shared * first, over=k) + others).order(i, j)


@case(half(17, 32), half(16, 16), reaches=["o is split in two", "matrices"])
def grouped_linear(x, w):
    (m, o, c) = kg.axes(3)
    return kg.sum(x[m, o // 8 * 16 + c] * w[o, c], over=c).order(m, o)


@case(half(16, 9), half(16, 8, 6), reaches=["y is split in two", "matrices"])
def transposed_convolution(x, w):
    (c, o), y, r = kg.axes(2), kg.arange(3 * x.shape[1]), kg.arange(2)
    total = kg.sum(x.get(c, (y - 4) // 3 - r, fill=0) * w[c, o, (y - 4) % 3 + 3 * r], over=(c, r))
    return (total + y // 2 + (y + 3) // 3).order(o, y), (y % 3).order(y)


@case(half(18, 16), half(16, 17), half(17, 16), whole(17), reaches=["matrices"])
def two_layers(x, first, second, bias):
    m, k, h, n = kg.axes(4)
    total = kg.sum(x[m, k] * first[k, h], over=k) + bias[h]
    return kg.sum((kg.maximum(total, 0) - total / 2).astype(kg.f16) * second[h, n], over=h).order(m, n)


@case(whole(21, 3, 3, most=1), reaches=["i: grid, unrolled"])
def cofactors_twice(matrices):
    n, i, j = kg.axes(3)
    r = matrices[n, i, j]
    for _ in range(2):
        (a, b), (c, d) = ([r.at(i, (i + down) % 3).at(j, (j - back) % 3) for back in (2, 1)] for down in (1, 2))
        r = a * d - b * c + kg.sum(r * a, over=j).at(i, 0)
    return r.order(n, i, j)


@case(rng.integers(-9, 9, (40, 2)).astype(np.int32), whole(40, 2), reaches=["sample_i_j_part: grid"])
def windows_of_pairs(places, values):
    (sample, part), i, j = kg.axes(2), kg.arange(3), kg.arange(3)
    grid = kg.zeros((32, 32, 2), kg.f32)
    grid[(places[sample, 0] + i) % 32, (places[sample, 1] + j) % 32, part] += values[sample, part] * (i - j)
    return grid


@case(whole(5, 68), whole(5, 68), reaches=["several rounds at a time"])
def rounds_left_over(x, y):
    (row,) = kg.axes(1)
    waits, totals, wait, backwards = kg.empty(x.shape, kg.f32), kg.zeros((5, 3), kg.f32), 0.0, 0.0
    for t in range(x.shape[1]):
        wait = kg.maximum(wait + x[row, t] - y[row, t], 0)
        waits[row, t] = wait
        kg.scatter(totals, (row, t % 3), wait, op="add", where=x[row, t] > 0)
    for t in range(x.shape[1] - 1, -1, -1):
        backwards = kg.abs(backwards - y[row, t])
    return waits, totals, wait.order(row), backwards.order(row)


@case(rng.integers(0, 3, (9, 2, 4)).astype(np.uint8), reaches=["is built apart", "private memory"])
def compacted_records(cells):
    game, row = kg.axes(2)
    moved, filled = kg.zeros(cells.shape, kg.i8), 0
    for column in range(4):
        if cells[game, row, column] > 0:
            moved[game, row, filled] = cells[game, row, column].astype(kg.i8)
            filled += 1
    return moved


@case(whole(5, 30, dtype=np.int16), whole(5, 19), reaches=["clip: grid, tile 8 (r r r)"])
def polyphase_filter(sound, filters):
    (clip, tap), t = kg.axes(2), kg.arange(37)
    return kg.sum(sound.get(clip, t * 4 // 5 + tap - 9, fill=0) * filters[t * 4 % 5, tap], over=tap).order(clip, t)


@case(whole(6, 36), whole(6) + 9, reaches=["several rounds at a time"])
def leaves_an_unrolled_loop(sizes, orders):
    (book,) = kg.axes(1)
    left, taken = orders[book], kg.zeros(sizes.shape, kg.f32)
    for level in range(sizes.shape[1]):
        left -= kg.abs(sizes[book, level])
        if left <= 0:
            break
        taken[book, level] = left
    return taken, left.order(book)


@case(whole(7, 6, 5), reaches=["way: grid, unrolled"])
def votes_of_cells(cells):
    (cell, i, j), way = kg.axes(3), kg.arange(9)
    return kg.sum(kg.maximum(2 - kg.abs(cells[cell, i, j] * 3 - way), 0), over=(i, j)).order(cell, way)


@case(whole(9, 10, 3, 3, most=1), whole(9, 3), reaches=["runs inside one dispatch"])
def markov_chains(moves, start):
    chain, state, before = kg.axes(3)
    held = start[chain, state]
    for step in range(moves.shape[1]):
        held = kg.sum(held.at(state, before) * moves[chain, step, before, state], over=before)
    return held.order(chain, state)


@case(half(20, 16), half(300, 16), reaches=["matrices", "the max is split"])
def best_matches(queries, keys):
    i, j, d = kg.axes(3)
    return kg.max(kg.sum(queries[i, d] * keys[j, d], over=d), over=j).order(i)


def every_byte(*shape, dtype):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


@case(every_byte(19, 70, dtype="u1"), every_byte(17, 70, dtype="u1"), reaches=["i8 matrices", "as it is written"])
def unsigned_bytes(a, b):
    m, n, k = kg.axes(3)
    return kg.sum(a[m, k] * b[n, k], over=k).order(m, n)


@case(
    every_byte(19, 70, dtype="i1"),
    every_byte(70, 17, dtype="u1"),
    every_byte(19, dtype="i4") * 8388607,
    every_byte(17, dtype="u1"),
    reaches=["i8 matrices"],
)
def bytes_less_their_zero_points(a, b, a_zero, b_zero):
    m, n, k = kg.axes(3)
    return kg.sum((a[m, k] + a_zero[m]) * (b[k, n] - b_zero[n]), over=k).order(m, n)


@case(every_byte(40, 32, dtype="u1"), every_byte(16, 3, 32, dtype="i1"), reaches=["i8 matrices"])
def padded_convolution_of_bytes(x, w):
    t, (o, tap, c) = kg.arange(x.shape[0]), kg.axes(3)
    return kg.sum((x.get(t + tap - 1, c, fill=7) - 3) * w[o, tap, c], over=(tap, c)).order(t, o)


@case(
    every_byte(19, 70, dtype="u1"),
    every_byte(17, 70, dtype="u1"),
    np.int32([[0, 70], [5, 5], [9, 50]]),
    reaches=["rewritten as a product of i8"],
)
def bytes_in_ragged_chunks(a, b, bounds):
    (g, m, n), total = kg.axes(3), 0
    for k in kg.tiles(bounds[g, 0], bounds[g, 1]):
        total = kg.maximum(total, -1) + kg.sum(a[m, k] * b[n, k], over=k)
    return total.order(g, m, n)


@case(whole(19, 70), whole(17, 70), reaches=["i8 matrices"])
def counts_in_common(a, b):
    m, n, k = kg.axes(3)
    return kg.sum((a[m, k] > 0) & (b[n, k] < 0), over=k).order(m, n)


@case(half(19, 40), half(17, 40), whole(17, 40), reaches=["f16 matrices"])
def choices_among_halves(a, b, keep):
    m, n, k = kg.axes(3)
    return kg.sum(kg.maximum(-a[m, k], 0) * kg.where(keep[n, k] > 0, b[n, k], 1), over=k).order(m, n)


@case(half(19, 40), half(17, 40), whole(17, 40) + 4097, reaches=["by FMA"])
def choice_between_a_half_and_a_float(a, b, wide):
    m, n, k = kg.axes(3)
    with_a_constant = kg.sum(kg.maximum(a[m, k], 2049) * b[n, k], over=k)
    with_a_load = kg.sum(a[m, k] * kg.where(b[n, k] > 0, b[n, k], wide[n, k]), over=k)
    return with_a_constant.order(m, n), with_a_load.order(m, n)


@case(whole(70, 3), reaches=["reduces its inner axes first"])
def sum_over_all_pairs(points):
    i, j, c = kg.axes(3)
    return kg.sum(kg.abs(kg.sum(points[i, c] - 2 * points[j, c], over=c)), over=(i, j)).order()


@case(whole(3, 2, 17, 18), whole(3, 2, 17, 18), reaches=["reduces its inner axes first"])
def gradient_of_a_depthwise_filter(x, g):
    (n, c, i, j), u, v = kg.axes(4), kg.arange(3), kg.arange(3)
    return kg.sum(x.get(n, c, i + u - 1, j + v - 1, fill=0) * g[n, c, i, j], over=(n, i, j)).order(c, u, v)


@pytest.mark.filterwarnings("ignore::kgen.PerformanceWarning")
@pytest.mark.parametrize("name", CASES)
def test_every_way_gives_the_oracles_answer(name):
    function, arguments, reaches = CASES[name]
    ways = Ways(function, arguments, open_device("small-tensor-cores"))
    ways.run_all(schedules=5)
    plain = Ways(function, arguments, open_device("webgpu"))
    plain.run_all(schedules=2)
    assert [words for words in reaches if not any(words in text for text in ways.seen | plain.seen)] == [], ways.seen


@pytest.mark.filterwarnings("ignore::kgen.PerformanceWarning")
@pytest.mark.parametrize("name", CASES)
def test_the_first_guess_and_its_opposite_on_a_driver(name, plain_gpu):
    function, arguments, _ = CASES[name]
    ways = Ways(function, arguments, plain_gpu)
    ways.run()
    ways.run(frozenset(ways.questions))
