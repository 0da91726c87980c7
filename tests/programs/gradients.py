"""Random kernels that have gradients, which are held to finite differences, and on a device to the oracle's."""

import re

import numpy as np

import kgen as kg
from tests.programs.running import load, raise_refusal
from tests.support.differences import check

SMOOTH = [
    "kg.tanh({0})", "kg.sin({0})", "kg.sigmoid({0}) * {1}", "({0} * {1})", "({0} * {1})", "({0} - {1})", "kg.erf({0})",
    "({0} / (2 + kg.cos({1})))", "kg.maximum({0}, {1})", "kg.where({0} > 0, kg.sqrt({0} + 1) - 1, {1})", "abs({0})",
    "kg.atan2({0}, 3 + kg.sin({1}))", "kg.log1p({0} ** 2)", "(1.5 + kg.tanh({0})) ** kg.sin({1})", "({0} * t)",
    "(kg.sqrt({0} + 1) - 1 if {0} > 0 else {1})", "pieces({0}, {1})", "kg.asin(kg.sin({0}) / 2)", "kg.hypot({0}, 2.0)",
    "kg.stack(({0}, {1}), pair).at(pair, n % 2)", "kg.where({0} > 0, ({0}, t), ({1}, t))[0]",
    "(Complex({0}, t) * Complex(0.5, {1})).im", "kg.unstack(kg.stack(({0}, {1}), pair) * (pair + 1), pair)[1]",
    "kg.acos(kg.sin({0}) / 2)", "kg.atan({0})", "kg.sinh(kg.sin({0}))", "kg.cosh(kg.sin({0}))", "kg.asinh({0})",
    "kg.acosh(3 + kg.sin({0}))", "kg.atanh(kg.sin({0}) / 2)", "kg.log10(2 + kg.sin({0}))", "kg.erfinv(kg.sin({0}) / 2)",
    "kg.lgamma(2 + kg.sin({0}))", "kg.copysign({0}, ids[0] - 2.5)", "kg.fmod({0} + 0.3, 2.0)", "ops.gelu({0})",
    "({0} * kg.rand(7, n + 1))",
]  # fmt: skip
ALONG = [
    "kg.sum({0}, over={1})", "kg.sum({0}, over={1})", "kg.mean({0}, over={1})", "kg.max({0}, over={1})",
    "kg.min({0}, over={1})", "kg.prod(kg.sin({0}), over={1})",
    "kg.reduce(lambda p, q: p + q + p * q, kg.sin({0}) / 4, {1}, 0.0)",
]  # fmt: skip
SCANS = [
    "kg.cumsum({0}, over={1})", "kg.cumprod(kg.cos({0}), over={1})", "kg.cummax({0}, over={1})",
    "kg.scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (kg.sin({0}), {0}), over={1})[1]",
    "kg.scan(lambda p, q: p + q + p * q * z[()], kg.sin({0}) / 4, over={1})",
    "kg.cumsum({0}, over={1}, reverse=True)", "kg.cummax({0}, over={1}, reverse=True)",
    "kg.scan(Complex.__mul__, Complex(kg.cos({0}), 0.5), over={1}, reverse=True).im",
]  # fmt: skip
HEADING = """import typing
import kgen as kg
from kgen import ops
class Complex(typing.NamedTuple):
    re: object
    im: object
    def __mul__(self, other):
        return Complex(self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re)
def pieces(x, y):
    if x < -1 or y > 2:
        return x * y
    for _ in range(3):
        if x > 1:
            break
        x = kg.log(x + 2) + 0.4
    return x + y
@kg.kernel
def program(a, b, z, ids, t, n):
    pair = kg.arange(2)
"""


class Writer:
    """Writes a kernel of smooth ops, whose loads and stores take every form of index."""

    def __init__(self, draw):
        self.draw, self.lines = draw, []
        self.shapes = {name: [draw.choice([1, 2, 3, 5, 8, 9]) for _ in range(draw.randint(1, 3))] for name in "ab"}
        self.ranks = {name: len(shape) for name, shape in self.shapes.items()}
        self.extents = [f"{name}.shape[{d}]" for name, shape in self.shapes.items() for d in range(len(shape))]
        for axis in "ijkl":
            extent = draw.choice([*self.extents, "2", "3", f"{draw.choice(self.extents)} // 2"])
            self.lines.append(f"{axis} = kg.arange({extent})")

    def index(self, axes):
        i, j, k = (self.draw.choice(axes or ["0"]) for _ in range(3))
        c, e = self.draw.choice([2, 3, -2]), self.draw.choice(self.extents)
        forms = [
            f"{i} + {j} - 1", f"{c} * {i} + {j} - 1", f"{c} * {i} + 2 * {j}", f"{i} - {j}", f"{c} * {i} + 3", "1",
            f"{e} - 1 - {i}", f"{i} * {e} + {j}", f"({i} + {j}) // 2", f"{i} % 3", f"ids.get({i} + {j})", f"{i} * n",
            f"{i} * 6 + {j} * 3 + {k}", f"kg.where({i} > {j}, {i}, -1)", f"{i} * {j}", f"{i} + n",
        ]  # fmt: skip
        return self.draw.choice(forms) if self.draw.random() < 0.6 else i

    def value(self, axes, depth):
        """It has no axes but `axes`."""
        draw, kind = self.draw, self.draw.random()
        spare = [axis for axis in "ijkl" if axis not in axes]
        if not depth or kind < 0.1:
            name = draw.choice(list(self.ranks))
            at = ", ".join(self.index(axes) for _ in range(self.ranks[name]))
            if name in self.shapes and draw.random() < 0.2:
                return f'{name}.get({at}, mode="{draw.choice(["clamp", "wrap", "reflect"])}")'
            return f"{name}.get({at}, fill={draw.choice(['0', '0', '0', '0.5', 'z[()]'])})"
        if kind < 0.45:
            over = draw.sample(spare if spare and draw.random() < 0.8 else "ijkl", 1) + spare[: draw.randint(0, 1)]
            inner = self.value(sorted({*axes, *over}), depth - 1)
            if draw.random() < 0.5:
                inner += " * " + self.value(sorted({*axes[:1], *over}), 0)
            template = draw.choice(ALONG)
            return f"kg.clip({template.format(inner, '(' + ', '.join(dict.fromkeys(over)) + ',)')}, -9.0, 9.0)"
        if kind < 0.55 and axes:
            return draw.choice(SCANS).format(self.value(axes, depth - 1), draw.choice(axes))
        return draw.choice(SMOOTH).format(
            self.value(axes, depth - 1), self.value(axes[draw.randint(0, 1) :], depth - 1)
        )

    def statement(self, name):
        draw = self.draw
        axes, made = draw.sample("ijkl", draw.randint(1, 3)), [other for other in self.ranks if other not in "ab"]
        if made and draw.random() < 0.5:
            name = draw.choice(made)
            at = [self.index(axes) for _ in range(self.ranks[name])]
            used = sorted(set(re.findall(r"\b[ijkl]\b", " ".join(at))))
            mode = draw.choice(["set", "add", "add", "max", "min"])
            if mode == "set":
                # Which of several points wins is not defined, so each position gets one.
                used = draw.sample("ijkl", len(at))
                at = [draw.choice([f"{axis}", f"2 * {axis} + 1", f"3 - {axis}"]) for axis in used]
            inside = " & ".join(f"(({x}) >= 0) & (({x}) < {name}.shape[{d}])" for d, x in enumerate(at))
            value = self.value(used, 2)
            self.lines.append(f'kg.scatter({name}, ({", ".join(at)},), {value}, op="{mode}", where={inside})')
            return
        groups = [f"({axes[0]}, {axes[1]})", *axes[2:]] if len(axes) > 1 and draw.random() < 0.3 else axes
        self.lines.append(f"x = {self.value(axes, draw.randint(1, 3))}")
        if draw.random() < 0.3:
            self.arms(axes, "")
        self.lines.append(f"{name} = x.order({', '.join(groups)})")
        self.ranks[name] = len(groups)

    def arms(self, axes, indent):
        """Branches that change `x`, or add to a tensor that was made. Only their own side of 0 gives `x` a root."""
        draw, made = self.draw, [name for name in self.ranks if name not in self.shapes]
        other = f"{self.value(axes[: draw.randint(0, 2)], 0)} > 0.25 {draw.choice(['and', 'or'])} x < -0.75"
        headings = ["if x > 0.125:", *draw.choice([[], ["else:"], [f"elif {other}:"], [f"elif {other}:", "else:"]])]
        for heading in headings:
            changed = "kg.sqrt(x)" if heading is headings[0] else "x"
            self.lines += [
                indent + heading,
                f"{indent}    x = {draw.choice(SMOOTH).format(changed, self.value(axes, 1))}",
            ]
            if made and draw.random() < 0.3:
                name = draw.choice(made)
                at = ", ".join([f"({' + '.join(axes)}) % {name}.shape[{d}]" for d in range(self.ranks[name])])
                sizes = " & ".join(f"({name}.shape[{d}] > 0)" for d in range(self.ranks[name]))
                self.lines.append(f'{indent}    kg.scatter({name}, ({at},), x, op="add", where={sizes})')
            if not indent and draw.random() < 0.3:
                self.arms(axes, "    ")

    def source(self):
        for name in "uvw"[: self.draw.randint(1, 3)]:
            self.statement(name)
        self.lines.append(f"return {', '.join(list(self.ranks)[2:][-2:])}")
        return HEADING + "".join(f"    {line}\n" for line in self.lines) + f"SHAPES = {list(self.shapes.values())}\n"


def generate(draw):
    """The source of a module with a kernel `program`, and the `SHAPES` of its first two arguments."""
    return Writer(draw).source()


def is_checked(source, device, seed):
    """Raises AssertionError for a wrong gradient. False if nothing was smooth and moved, so that none could be."""
    module, data = load(source), np.random.default_rng(seed)
    floats = [np.asarray(data.standard_normal(shape), np.float32) for shape in (*module["SHAPES"], ())]
    args = [*floats, data.integers(-1, 6, 7).astype(np.int32), 0.7, int(data.integers(-1, 3))]
    return check(module["program"], args, data, device)


def disagreement(source, device, seed):
    """None if the gradients on the oracle and on a device are right."""
    try:
        is_checked(source, device, seed)
    except AssertionError as error:
        return f"a gradient is wrong: {' '.join(str(error).split())[:200]}"
    except kg.Error as error:
        raise_refusal(device, error)
        raise
    return None
