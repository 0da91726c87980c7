"""The kernels whose plans and shaders are kept as golden files. Each takes another way through the compiler."""

import kgen as kg


def saxpy(alpha, x, y):
    (i,) = kg.axes(1)
    return (alpha * x[i] + y[i]).order(i)


def transpose(x):
    r, c = kg.axes(2)
    return x[r, c].order(c, r)


def softmax(x):
    r, c = kg.axes(2)
    e = kg.exp(x[r, c] - kg.max(x[r, c], over=c))
    return (e / kg.sum(e, over=c)).order(r, c)


def long_sum(x):
    (i,) = kg.axes(1)
    return kg.sum(x[i], over=i)


def running_total(x):
    r, c = kg.axes(2)
    return kg.cumsum(x[r, c], over=c).order(r, c)


def matmul(a, b):
    m, n, k = kg.axes(3)
    return kg.sum(a[m, k] * b[k, n], over=k).order(m, n)


def quantised_matvec(x, quants, scales):
    n, k = kg.axes(2)
    return kg.sum(x[k] * quants[n, k] * scales[n, k // 32], over=k).order(n)


def conv1d(x, w):
    f, c, r = kg.axes(3)
    t = kg.arange(x.shape[1])
    return kg.sum(x.get(c, t + r - 1, fill=0) * w[f, c, r], over=(c, r)).order(f, t)


def embedding(table, ids):
    i, d = kg.axes(2)
    return table[ids[i], d].order(i, d)


def histogram(x):
    (i,) = kg.axes(1)
    counts = kg.zeros((16,), kg.i32)
    counts[x[i] % 16] += 1
    return counts


def diffuse(x, steps):
    (i,) = kg.axes(1)
    for _ in range(steps):
        x[i] = 0.5 * (x.get(i - 1, fill=0) + x.get(i + 1, fill=0))


def causal_mean(q, k):
    i, d = kg.axes(2)
    total = 0.0
    for j in kg.tiles(kg.minimum(i + 1, k.shape[0])):
        total = total + kg.sum(kg.exp(kg.sum(q[i, d] * k[j, d], over=d)), over=j)
    return (total / (i + 1)).order(i)
