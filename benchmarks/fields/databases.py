"""Databases and search."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import below, f32, offsets, uniform
from benchmarks.fields import field_table

CASES = field_table()


@kg.kernel
def nearest_codes(queries, codes):
    i, j, w = kg.axes(3)
    return kg.min(kg.sum(kg.popcount(queries[i, w] ^ codes[j, w]), over=w), over=j).order(i)


@CASES.peer_of(
    "least Hamming distance",
    nearest_codes,
    lambda n=4096, w=8: [below(2**31, n, w), below(2**31 - 1, 16 * n, w)],
    small={"n": 5},
)
def _(queries, codes):
    x = queries[:, None] ^ codes
    x = x - (x >> 1 & 0x55555555)
    x = (x & 0x33333333) + (x >> 2 & 0x33333333)
    return (((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).sum(-1).amin(1).int()


@kg.kernel
def quantised_distances(tables, codes):
    q, n, m = kg.axes(3)
    return kg.sum(tables[q, m, codes[n, m]], over=m).order(q, n)


@CASES.peer_of(
    "distances by product quantisation",
    quantised_distances,
    lambda n=10**6: [f32(32, 16, 256), below(256, n, 16, dtype=np.uint8)],
    small={"n": 9},
)
def _(tables, codes):
    return tables[:, torch.arange(16, device=codes.device), codes.long()].sum(-1)


@kg.kernel
def late_interaction(query, documents):
    n, i, j, d = kg.axes(4)
    return kg.sum(kg.max(kg.sum(query[i, d] * documents[n, j, d], over=d).astype(kg.f32), over=j), over=i).order(n)


@CASES.peer_of(
    "late-interaction scores of documents",
    late_interaction,
    lambda n=4096, j=180: [f32(32, 128), f32(n, j, 128)],
    small={"n": 3, "j": 5},
)
def _(query, documents):
    return (documents @ query.T).amax(1).sum(1)


@kg.kernel
def revenue_by_group(price, discount, shipped, group):
    (i,) = kg.axes(1)
    revenue = kg.zeros(25, kg.f32)
    if 365 <= shipped[i] < 1500 and discount[i] > 0:
        revenue[group[i]] += kg.abs(price[i]) * (1 - discount[i])
    return revenue


@CASES.peer_of(
    "a filtered sum by groups, as in SQL",
    revenue_by_group,
    lambda n=2 * 10**7: [f32(n), f32(n, scale=0.1), below(2500, n, dtype=np.int16), below(25, n, dtype=np.uint8)],
    small={"n": 50},
)
def _(price, discount, shipped, group):
    is_wanted = (shipped >= 365) & (shipped < 1500) & (discount > 0)
    value = torch.where(is_wanted, price.abs() * (1 - discount), 0)
    return (value[:, None] * (group[:, None] == torch.arange(25, device=group.device))).sum(0)


@kg.kernel
def min_hash(tokens, multipliers, increments):
    document, t, h = kg.axes(3)
    return kg.min((tokens[document, t] * multipliers[h] + increments[h]) % 1_000_003, over=t).order(document, h)


@CASES.peer_of(
    "MinHash signatures",
    min_hash,
    lambda n=20_000, length=300, hashes=128: [below(50_000, n, length), below(40_000, hashes), below(10**6, hashes)],
    small={"n": 3, "length": 9, "hashes": 5},
)
def _(tokens, multipliers, increments):
    return ((tokens[..., None] * multipliers + increments) % 1_000_003).amin(1)


@kg.kernel
def bloom_lookups(keys, words):
    key, probe = kg.arange(keys.shape[0]), kg.arange(7)
    first, step = keys[key] * 1540483477, (keys[key] ^ keys[key] >> 15) * 668265263 | 1
    bit = (first + probe * step) % (32 * words.shape[0])
    return kg.all(words[bit >> 5] >> (bit & 31) & 1 == 1, over=probe).astype(kg.i32).order(key)


@CASES.peer_of(
    "looking keys up in a Bloom filter",
    bloom_lookups,
    lambda n=10**7, words=2_995_331: [below(2**31, n), below(2**32, words)],
    small={"n": 600, "words": 11},
)
def _(keys, words):
    first, step = keys * 1540483477, (keys ^ keys >> 15) * 668265263 | 1
    probe = torch.arange(7, device=keys.device, dtype=torch.int32)
    bit = (first[:, None] + probe * step[:, None]) % (32 * len(words))
    return (words[bit >> 5] >> (bit & 31) & 1 == 1).all(1).int()


@kg.kernel
def running_balances(accounts, amounts):
    """SUM(amount) OVER (PARTITION BY account), of rows that are sorted by account."""
    (row,) = kg.axes(1)
    is_first = accounts[row] != accounts.get(row - 1, fill=-1)
    _, balance = kg.scan(
        lambda a, b: (a[0] | b[0], kg.where(b[0], b[1], a[1] + b[1])), (is_first, amounts[row]), over=row
    )
    return balance.order(row)


@CASES.peer_of(
    "running balances of accounts",
    running_balances,
    lambda n=20_000_003: [np.cumsum(uniform(0, 1, n) < 0.04, dtype=np.int32), below(100, n)],
    small={"n": 120},
)
def _(accounts, amounts):
    total = amounts.cumsum(0, dtype=torch.int32)
    return total - (total - amounts)[torch.searchsorted(accounts, accounts, out_int32=True)]


MOST_PROBES = 10


def home_of(key, slots):
    return (key * 1540483477 >> 7) % slots


@kg.kernel
def probe_join(keys, table, payloads):
    (row,) = kg.axes(1)
    slot, found = home_of(keys[row], table.shape[0]), -1
    for _ in range(MOST_PROBES):
        if table[slot] == keys[row]:
            found = payloads[slot]
            break
        if table[slot] < 0:
            break
        slot = (slot + 1) % table.shape[0]
    return found.order(row)


def hash_join(rows: int, slots: int) -> list:
    """Keys of which half are in a table that is half full, the table, and what its slots stand for."""
    rng = np.random.default_rng(0)
    keys, table = rng.integers(0, 2**31, slots, np.int32), np.full(slots, -1, np.int32)
    waiting = keys[::2]
    for probe in range(MOST_PROBES):
        slot = (home_of(waiting, slots) + probe) % slots
        is_free = table[slot] < 0
        table[slot[is_free]] = waiting[is_free]
        waiting = waiting[table[slot] != waiting]
    return [rng.choice(keys, rows), table, below(2**30, slots)]


@CASES.peer_of(
    "probing a hash join's table",
    probe_join,
    lambda rows=15 * 10**6, slots=3_000_017: hash_join(rows, slots),
    small={"rows": 50, "slots": 31},
)
def _(keys, table, payloads):
    home, found = home_of(keys, len(table)), -1
    for probe in range(MOST_PROBES):
        slot = (home + probe) % len(table)
        found = torch.where(table[slot] == keys, slot, found)
    return torch.where(found < 0, -1, payloads[found])


@kg.kernel
def unpack_deltas(words, starts, widths, least, firsts):
    """A block of 128 numbers holds their differences, less the least of those, in as few bits as they need."""
    (block,) = kg.axes(1)
    i = kg.arange(128)
    bit = i * widths[block]
    word, shift = starts[block] + bit // 32, bit % 32
    low, high = (kg.bitcast(words.get(word + k, fill=0), kg.u32) for k in range(2))
    packed = (low >> shift | high << 32 - shift).astype(kg.i32) & (1 << widths[block].astype(kg.i32)) - 1
    return (firsts[block] + kg.cumsum(packed + least[block], over=i)).order((block, i))


def packed_blocks(blocks: int) -> list:
    rng = np.random.default_rng(0)
    widths = rng.integers(1, 18, blocks, np.uint8)
    starts = offsets(4 * widths)
    words = rng.integers(-(2**31), 2**31, starts[-1], np.int32)
    return [words, starts[:-1], widths, below(50, blocks), below(10**6, blocks)]


@CASES.peer_of(
    "unpacking a Parquet column's deltas",
    unpack_deltas,
    lambda blocks=200_000: packed_blocks(blocks),
    small={"blocks": 3},
)
def _(words, starts, widths, least, firsts):
    width, padded = widths[:, None].int(), functional.pad(words, (0, 1))
    bit = torch.arange(128, device=words.device, dtype=torch.int32) * width
    word = starts[:, None] + bit // 32
    both = padded[word].long() & 0xFFFFFFFF | padded[word + 1].long() << 32
    packed = (both >> bit % 32).int() & (1 << width) - 1
    return (firsts[:, None] + (packed + least[:, None]).cumsum(1, dtype=torch.int32)).flatten()


@kg.kernel
def civil_dates(days):
    """The year, month and day of each count of days since 1970. An era is 400 years, which start in March."""
    (i,) = kg.axes(1)
    era, of_era = (days[i] + 719468) // 146097, (days[i] + 719468) % 146097
    year = (of_era - of_era // 1460 + of_era // 36524 - of_era // 146096) // 365
    of_year = of_era - (365 * year + year // 4 - year // 100)
    month = (5 * of_year + 2) // 153
    day = of_year - (153 * month + 2) // 5 + 1
    if month < 10:
        month += 3
    else:
        year, month = year + 1, month - 9
    return (year + 400 * era).order(i), month.order(i), day.order(i)


@CASES.peer_of(
    "calendar dates of a column of days", civil_dates, lambda n=4 * 10**7: [below(40_000, n)], small={"n": 37}
)
def _(days):
    era, of_era = (days + 719468) // 146097, (days + 719468) % 146097
    year = (of_era - of_era // 1460 + of_era // 36524 - of_era // 146096) // 365
    of_year = of_era - (365 * year + year // 4 - year // 100)
    month = (5 * of_year + 2) // 153
    day = of_year - (153 * month + 2) // 5 + 1
    return year + 400 * era + (month >= 10), torch.where(month < 10, month + 3, month - 9), day


@kg.kernel
def visit_ages(times):
    """How long each click comes after the first of its visit. A gap of half an hour starts a new visit."""
    user, click = kg.axes(2)
    time = times[user, click]
    starts = time - times.get(user, click - 1, fill=-10_000) > 1800
    ages = time - kg.cummax(kg.where(starts, time, 0), over=click)
    return ages.order(user, click), kg.sum(starts, over=click).order(user)


@CASES.peer_of(
    "visits in streams of clicks",
    visit_ages,
    lambda users=100_000, clicks=300: [uniform(0, 2200, users, clicks).astype(np.int32).cumsum(1, dtype=np.int32)],
    small={"users": 3, "clicks": 17},
)
def _(times):
    starts = times - functional.pad(times[:, :-1], (1, 0), value=-10_000) > 1800
    return times - torch.where(starts, times, 0).cummax(1).values, starts.sum(1, dtype=torch.int32)


@kg.kernel
def hyperloglog(users, pages):
    """For each of 64 pages, 1,024 registers that keep the longest run of zeros in its visitors' hashes."""
    (i,) = kg.axes(1)
    mixed = users[i].astype(kg.u32)
    mixed = (mixed ^ mixed >> 16) * 0x85EBCA6B
    mixed = (mixed ^ mixed >> 13) * 0xC2B2AE35
    mixed ^= mixed >> 16
    registers = kg.zeros((64, 1024), kg.i32)
    rank = kg.minimum(kg.clz(mixed << 10), 22) + 1
    kg.scatter(registers, (pages[i], mixed >> 22), rank.astype(kg.i32), op="max")
    return registers


@CASES.peer_of(
    "HyperLogLog sketches of visitors",
    hyperloglog,
    lambda n=2 * 10**7: [np.random.default_rng(1).integers(0, 2**31, n, np.int32), below(64, n)],
    small={"n": 37},
)
def _(users, pages):
    mixed = users.long()
    mixed = (mixed ^ mixed >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    mixed = (mixed ^ mixed >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    mixed = mixed ^ mixed >> 16
    rank = 23 - torch.frexp((mixed & 0x3FFFFF).float()).exponent
    return users.new_zeros(64 * 1024).scatter_reduce_(0, pages * 1024 + (mixed >> 22), rank, "amax").view(64, 1024)


@kg.kernel
def totals_by_zone(zone, value, weight):
    i, c = kg.axes(2)
    total = kg.zeros((900, value.shape[1]), kg.f32)
    total[zone[i], c] += value[i, c] * weight[i]
    return total


@CASES.peer_of(
    "weighted totals by zone", totals_by_zone, lambda n=5_000_000: [below(900, n), f32(n, 6), f32(n)], small={"n": 30}
)
def _(zone, value, weight):
    return value.new_zeros(900, value.shape[1]).index_add(0, zone.long(), value * weight[:, None])
