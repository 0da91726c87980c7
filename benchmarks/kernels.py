"""The timed kernels that are not among the examples."""

import kgen as kg


@kg.kernel
def add(x, y):
    (i,) = kg.axes(1)
    return (x[i] + y[i]).order(i)


@kg.kernel
def total(x):
    (i,) = kg.axes(1)
    return kg.sum(x[i], over=i)


@kg.kernel
def column_sum(x):
    r, c = kg.axes(2)
    return kg.sum(x[r, c], over=r).order(c)


@kg.kernel
def layer_norm(x):
    r, c = kg.axes(2)
    centred = x[r, c] - kg.mean(x[r, c], over=c)
    return (centred * kg.rsqrt(kg.mean(centred**2, over=c) + 1e-5)).order(r, c)


@kg.kernel
def transpose(x):
    r, c = kg.axes(2)
    return x[r, c].order(c, r)


@kg.kernel
def cumsum(x):
    (i,) = kg.axes(1)
    return kg.cumsum(x[i], over=i).order(i)


@kg.kernel
def manhattan(a, b):
    m, n, k = kg.axes(3)
    return kg.sum(kg.abs(a[m, k] - b[n, k]), over=k).order(m, n)
