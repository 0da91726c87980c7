"""Programs aimed at one rule of the planner or the lowering each, against the oracle, in the simulator."""

import itertools
import textwrap

import pytest

from tests.programs.devices import open_device
from tests.programs.running import disagreement

MODULE = """
import kgen as kg

CALLS = {calls}

@kg.kernel(shapes="{shapes}")
def program(x, p, a, b, n, m):
    i, j = kg.axes(2); a[i, j]
    k = kg.arange(x.shape[0])
{body}

def arguments(data, n, m):
    tensors = ("f32", (n,), 4), ("i32", (n,)), ("f32", (n, m), 4), ("f32", (n, m), 4)
    return [*(data.tensor(*tensor) for tensor in tensors), n, m]
"""

SMALL = [("tensor-cores", [(37, 9)], "literal"), ("vulkan1.3", [(70, 20), (5, 1), (0, 3)], "uniform")]
LONG = [("width-64", [(20001, 2)], "literal")]
AFFINE = "lambda s, t: (s[0] * t[0], s[1] * t[0] + t[1])"

CASES = {
    "a sum with a tail": (SMALL, "return kg.sum(a[i, j] + 1, over=i).order(j)"),
    "a product with a tail": (
        [("tensor-cores", [(20, 45)], "literal"), ("webgpu", [(20, 45)], "uniform")],
        "return kg.sum((a[i, j] + 1) * (b[k, j] + 2), over=j).order(i, k)",
    ),
    "a causal product": (
        [("tensor-cores", [(40, 16)], "literal"), ("width-16", [(40, 16)], "uniform")],
        """
        total = 0.0
        for c in kg.tiles(i + 1):
            total += kg.sum(kg.sum(a[i, j] * b[c, j], over=j) % 5, over=c)
        return total.order(i)
        """,
    ),
    "a max of infinities": (SMALL, "return kg.max(kg.where(a[i, j] > 9, 0.0, -kg.inf), over=i).order(j)"),
    "ties": (SMALL, "return kg.argmax(a[i, j] > 0, over=(j, i)), kg.argmin(a[i, j], over=i).order(j)"),
    "a scan that does not commute": (SMALL + LONG, f"return kg.scan({AFFINE}, (p[i] | 1, p[i]), over=i)[1].order(i)"),
    "a split sum and argmax": (LONG, "return kg.sum(x[i], over=i), kg.argmax(p[i] * i, over=i)"),
    "an atomic that takes a split scan": (LONG, "return kg.atomic(p, i, kg.cumsum(x[i] > 0, over=i)).order(i)"),
    "a split sum in a repeat, and after it": (
        LONG,
        """
        for _ in range(m):
            x[i] = (x[n - 1 - i] + kg.sum(x[i], over=i)) % 3
        return kg.sum(x[i], over=i)
        """,
    ),
    "two reductions in turn": (
        [("webgpu", [(700, 2)], "literal")],
        "return (a[i, j] - kg.max(a[i, j], over=i) - kg.sum(b[i, j], over=i)).order(j, i)",
    ),
    "a reduction stored over its input": (
        [("width-4", [(9, 300)], "literal"), ("width-128", [(9, 300)], "literal")],
        "x[i] = x[i] + kg.sum(a[i, j], over=j)",
    ),
    "a reversal in place": (SMALL, "x[i] = x[n - 1 - i]"),
    "a swap": (SMALL, "x[i], p[i] = p[i] % 5, x[n - 1 - i].astype(kg.i32)"),
    "a load before a store, used after it": (
        SMALL,
        """
        old = x[n - 1 - i]
        x[i] = 1.0
        return (old + a[i, j]).order(i, j)
        """,
    ),
    "a load of what a conditional store may have left": (
        SMALL,
        """
        kg.scatter(x, i, 9.0, where=p[i] > 0)
        return x[i].order(i)
        """,
    ),
    "duplicate positions": (SMALL, "x[p[i] % 3 % n] += a[i, 0]"),
    "rounds that read their neighbours": (
        SMALL,
        """
        for r in range(1, m):
            a[i, r] = a.get(i - 1, r - 1) + 1
        """,
    ),
    "rounds that swap two tensors": (
        SMALL,
        """
        for r in range(m):
            old = a[i, j]
            a[i, j] = b[i, j] + 1
            b[i, j] = old
        """,
    ),
    "rounds that reduce what they carry": (
        SMALL,
        """
        v = x[i]
        for r in range(m):
            v = v - kg.max(v, over=i) + kg.cumsum(v, over=i) % 3
        return v.order(i)
        """,
    ),
    "a snapshot across a loop": (
        SMALL,
        """
        old = x[i]
        for r in range(m):
            x[i] += 1
        return old.order(i), kg.sum(old, over=i)
        """,
    ),
    "tiles in tiles": (
        SMALL,
        """
        v = 0.0
        for c in kg.tiles(n):
            w = 0.0
            for d in kg.tiles(c + 1):
                w += kg.sum(kg.sum(a[c, j] * b[d, j], over=j), over=d)
            v += kg.sum(w * a[c, j], over=c)
        return v.order(j)
        """,
    ),
    "tiles at negative positions and at the end of i32": (
        SMALL,
        """
        v = 0
        for c in kg.tiles(-7 - i, i - 3):
            v += kg.sum(c * p.get(c + 5) + c // 3, over=c)
        for c in kg.tiles(2147483600 + i % 3, 2147483647):
            v += kg.sum(c % 5, over=c)
        return v.order(i)
        """,
    ),
    "a running sum by chunks": (
        SMALL,
        """
        v = 0.0
        for c in kg.tiles(n):
            b[c, j] = v + kg.cumsum(a[c, j], over=c)
            v += kg.sum(a[c, j], over=c)
        """,
    ),
    "an index one past the end": (SMALL, "return x[kg.minimum(p[i] & 127, n)].order(i), x[k + 1].order(k)"),
    "an index one past the end of a literal": (SMALL[:1], "return x[k + 1].order(k)"),
    "a folded grid": ([("few-groups", [(11, 1024), (11264, 1)], "literal")], "p[i] += 1; a[i, j] += 1"),
    "pages": ([("small-pages", [(1500, 2)], "literal")], "return (a[i, j] + x[n - 1 - i]).order(i, j)"),
    "a length that stops being a multiple of 4": (
        [("webgpu", [(4, 8192), (4, 8190)], "uniform")],
        "return (a[i, j] + x[i]).order(i, j)",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_aimed_program(name):
    settings, body = CASES[name]
    for device, calls, shapes in settings:
        source = MODULE.format(calls=calls, shapes=shapes, body=textwrap.indent(textwrap.dedent(body), "    "))
        # The first seed keeps the compiler's own schedules, and the second does not.
        for seed, large in itertools.product((0, 1), (False, True)):
            assert disagreement(source, open_device(device), seed, large) is None, (device, seed, large)
