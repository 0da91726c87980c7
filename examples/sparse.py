"""Kernels on compressed sparse rows: row r holds the entries from starts[r] up to starts[r + 1]."""

import kgen as kg


@kg.kernel(signature="i32[R], i32[E], f32[E], f32[C]")
def sparse_matvec(starts, columns, values, x):
    """A sparse matrix times the vector `x`. Each row loops over its own entries."""
    row = kg.arange(starts.shape[0] - 1)
    total = 0.0
    for entry in kg.tiles(starts[row], starts[row + 1]):
        total += kg.sum(values[entry] * x[columns[entry]], over=entry)
    return total.order(row)


@kg.kernel(signature="i32[R], i32[E], f16[V, D]")
def embedding_bag(starts, ids, table):
    """The mean of each bag's rows of `table`; zeros for an empty bag."""
    bag, (d,) = kg.arange(starts.shape[0] - 1), kg.axes(1)
    total = 0.0
    for entry in kg.tiles(starts[bag], starts[bag + 1]):
        total += kg.sum(table[ids[entry], d], over=entry)
    return (total / kg.maximum(starts[bag + 1] - starts[bag], 1)).order(bag, d)


@kg.kernel(signature="f32[N], f32")
def compact(x, threshold):
    """The values above a threshold, in order and padded with zeros, and their number."""
    (i,) = kg.axes(1)
    keep = x[i] > threshold
    kept = kg.zeros(x.shape, x.dtype)
    kg.scatter(kept, (kg.cumsum(keep, over=i) - 1,), x[i], where=keep)
    return kept, kg.sum(keep, over=i)
