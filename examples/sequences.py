"""Recurrences and dynamic programming."""

import kgen as kg


def compose(first, second):
    """Two maps h -> a * h + b, one after the other."""
    return first[0] * second[0], first[1] * second[0] + second[1]


@kg.kernel(signature="f32[B, T, D], f32[B, T, D], f32[D, 16], f32[B, T, 16], f32[B, T, 16]")
def selective_scan(x, delta, decay, into, out_of):
    """A state-space layer: a linear recurrence over time for each channel and state, as a parallel scan."""
    b, t, d, s = kg.axes(4)
    step = kg.exp(delta[b, t, d] * decay[d, s]), delta[b, t, d] * into[b, t, s] * x[b, t, d]
    _, state = kg.scan(compose, step, over=t)
    return kg.sum(state * out_of[b, t, s], over=s).order(b, t, d)


@kg.kernel(signature="u8[B, N], u8[B, M]")
def edit_distance(a, b):
    """Levenshtein distance of each pair of rows. Insertions run along a row of the table, so they are a scan."""
    (pair,), j = kg.axes(1), kg.arange(b.shape[1] + 1)
    row = kg.empty((a.shape[0], b.shape[1] + 1), kg.i32)
    row[pair, j] = j
    for i in range(a.shape[1]):
        replace = row.get(pair, j - 1, fill=i + 1) + (a[pair, i] != b.get(pair, j - 1, fill=0))
        row[pair, j] = j - kg.cummax(j - kg.minimum(row[pair, j] + 1, replace), over=j)
    return row[pair, -1].order(pair)


@kg.kernel(signature="f32[S], f32[S, S], f32[B, T, S]")
def viterbi(first, transition, emission):
    """The likeliest path of states through a hidden Markov model, from log probabilities."""
    b, old, new = kg.axes(3)
    length = emission.shape[1]
    score = (first[new] + emission[b, 0, new]).order(b, new)
    back = kg.zeros(emission.shape, kg.i16)
    for t in range(1, length):
        through = score[b, old] + transition[old, new]
        back[b, t, new] = kg.argmax(through, over=old)
        score[b, new] = kg.max(through, over=old) + emission[b, t, new]
    path = kg.empty((emission.shape[0], length), kg.i32)
    state = kg.argmax(score[b, new], over=new)
    for t in range(length - 1, -1, -1):
        path[b, t] = state
        state = back[b, t, state]
    return path
