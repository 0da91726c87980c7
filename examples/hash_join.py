"""Joins two tables on a key, through a hash table. `python examples/hash_join.py` draws hash_join.png."""

import numpy as np

import kgen as kg


def home(key, bits):
    """The slot at which the search for a key starts: the top bits of its product with 2^32 over the golden ratio."""
    return ((key.astype(kg.u32) * 0x9E3779B9) >> (32 - bits)).astype(kg.i32)


@kg.kernel(signature="i32[N]")
def build(keys, *, bits=16):
    """A table of `2 ** bits` slots, each with 1 + the row of a key, or 0. The keys must differ, and leave room."""
    (row,) = kg.axes(1)
    table = kg.zeros(2**bits, kg.i32)
    slot = home(keys[row], bits)
    while kg.atomic(table, slot, row + 1, "set", expected=0) != 0:
        slot = (slot + 1) % 2**bits
    return table


@kg.kernel(signature="i32[T], i32[N], i32[M]")
def probe(table, keys, wanted, *, bits=16):
    """The pairs of rows at which `wanted` and `keys` agree, in any order, and how many there are."""
    (row,) = kg.axes(1)
    pairs, count = kg.empty((wanted.shape[0], 2), kg.i32), kg.zeros((), kg.i32)
    slot, match = home(wanted[row], bits), -1
    while (match := table[slot] - 1) >= 0 and keys[match] != wanted[row]:
        slot = (slot + 1) % 2**bits
    # After the loop, neighbouring rows reach the counter together, and the device serves them as one.
    if match >= 0:
        place = kg.atomic(count, (), 1)
        pairs[place, 0], pairs[place, 1] = row, match
    return pairs, count


def join(keys, wanted):
    """The pairs of `probe`, from a table that is at most half full."""
    bits = len(keys).bit_length() + 1
    pairs, count = probe(build(keys, bits=bits), keys, wanted, bits=bits)
    return pairs[: int(count)]


def join_in_numpy(keys, wanted):
    """The same pairs, in the order of `wanted`."""
    order = keys.argsort()
    matches = order[np.searchsorted(keys, wanted, sorter=order) % len(keys)]
    (rows,) = np.nonzero(keys[matches] == wanted)
    return np.stack([rows, matches[rows]], 1)


def tables(rows, lookups):
    """Distinct keys, and keys to look up, of which about a quarter are there."""
    random = np.random.default_rng(0)
    pool = random.choice(2**31, 4 * rows, replace=False).astype(np.int32)
    return pool[:rows].copy(), random.choice(pool, lookups)


if __name__ == "__main__":
    import matplotlib.pyplot as plt

    keys, wanted = tables(3000, 20000)
    pairs = join(keys, wanted)
    agrees = np.array_equal(pairs[pairs[:, 0].argsort()], join_in_numpy(keys, wanted))
    print(f"{len(pairs)} pairs, which {'agree' if agrees else 'do not agree'} with NumPy's")
    table = build(keys, bits=12)
    homes = (keys[table - 1].astype(np.uint32) * np.uint32(0x9E3779B9)) >> 20
    steps = np.where(table > 0, (np.arange(len(table)) - homes) % len(table), np.nan)
    figure, panel = plt.subplots(figsize=(7.5, 2.2), layout="constrained")
    figure.colorbar(panel.imshow(steps.reshape(32, 128), vmax=8), label="steps from home")
    panel.set(title="The slots of a table that is three quarters full", xticks=[], yticks=[])
    figure.savefig("hash_join.png", dpi=80)
