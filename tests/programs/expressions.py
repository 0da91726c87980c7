"""Random values: loads, pointwise ops, reductions, scans and products."""

import math
import statistics

import numpy as np

from tests.programs.draft import EXACT, STORAGE, WILD, Draft, Value, points, tupled

_SMOOTH = {
    "exp": np.exp, "exp2": np.exp2, "expm1": np.expm1, "log": np.log, "log2": np.log2, "log1p": np.log1p,
    "sqrt": np.sqrt, "rsqrt": lambda x: x**-0.5, "sin": np.sin, "cos": np.cos, "tan": np.tan, "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)), "erf": np.vectorize(math.erf), "erfc": np.vectorize(math.erfc),
    "log10": np.log10, "atan": np.arctan, "sinh": np.sinh, "cosh": np.cosh, "asinh": np.arcsinh, "acosh": np.arccosh,
    "lgamma": np.vectorize(math.lgamma),
}  # fmt: skip
_ERFINV = np.vectorize(lambda x: statistics.NormalDist().inv_cdf((1 + x) / 2) / math.sqrt(2))
_BELOW_ONE = {"asin": np.arcsin, "acos": np.arccos, "atanh": np.arctanh, "erfinv": _ERFINV}
_INTEGER_FORMS = (
    "({} + {})", "({} - {})", "({} * {})", "({} + {})", "({} ^ {})", "({} & {})", "({} | {})", "({} // {})",
    "({} % {})", "({} << ({} & 7))", "({} >> ({} & 63))", "kg.minimum({}, {})", "kg.maximum({}, {})",
    "(~{} + kg.abs({}))", "(-{} + kg.sign({}))", "({} ** ({} & 3))", "kg.fmod({}, {})",
)  # fmt: skip
_WORD_FORMS = ("kg.mulhi({}, {})", "({} + kg.popcount({}))", "({} + kg.clz({}))", "({} + kg.ctz({}))")
_MOST_PICKS = 100_000
"""In a loop, a position is picked by comparing it with every other."""
_COMBINERS = (
    "lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1])",
    "lambda a, b: (a[0] & b[0], kg.where((b[0] & 6) == 0, b[1], a[1] + b[1]))",
    "lambda a, b: (kg.maximum(a[0], b[0]), kg.where(b[0] > a[0], b[1], a[1]))",
)


def _tieless_scale(function):
    """A scale at which no error within the documented bounds can change f(x), rounded, for x from 1 to 7."""
    results = function(np.arange(1.0, 8.0))
    return next(scale for scale in range(10, 0, -1) if np.abs(scale * results % 1 - 0.5).min() > 0.01)


_SCALED = [f"{_tieless_scale(function)} * kg.{name}({{}})" for name, function in _SMOOTH.items()]
_SCALED += [f"{_tieless_scale(lambda x, f=f: f(x / 8))} * kg.{name}(({{}}) * 0.125)" for name, f in _BELOW_ONE.items()]


def joined(text, kind, parts, bound=WILD):
    return Value(text, kind, frozenset().union(*(part.axes for part in parts)), bound)


def tame(value, limit):
    """A float that is whole and at most `limit`, which is at least 1."""
    if value.kind != "f32" or value.bound <= limit:
        return value
    reach = int(min(limit, 6))
    return value._replace(text=f"({value}.astype(kg.i32) % {2 * reach + 1} - {reach}).astype(kg.f32)", bound=reach)


def convert(value, kind):
    if kind == value.kind:
        return value
    if kind == "bool":
        return Value(f"({value}.astype(kg.i32) % 3 == 0)", kind, value.axes)
    if kind == "f32" and value.kind != "bool":
        return tame(value._replace(kind=kind, bound=WILD), 6)
    return Value(f"{value}.astype(kg.{kind})", kind, value.axes, 1 if kind == "f32" else WILD)


def narrowed(value, dtype):
    """Rounding keeps a whole number whole, unless it overflows."""
    bound = WILD if dtype == "f16" and value.bound > 60000 else value.bound * (1.01 if value.bound > 256 else 1)
    return value._replace(text=f"{value}.astype(kg.{dtype})", bound=bound)


class Expressions(Draft):
    def value(self, space, kind=None, depth=2):
        """A value whose axes are among `space`."""
        kind = kind or self.pick(*self.kinds)
        if depth <= 0:
            return self.leaf(space, kind)
        forms = [self.leaf] * 3 + [self.pointwise] * 6 + [self.selection, self.selection, self.cast, self.vector]
        if not self.elementwise:
            forms += [self.reduction] * 3 + [self.product, self.scan, self.loop_result, self.elsewhere]
        return self.pick(*forms)(space, kind, depth - 1)

    def loop_result(self, space, kind, depth):
        raise NotImplementedError

    def leaf(self, space, kind, _depth=0):
        known = [value for value in self.values if value.axes <= {*space, *self.pinned}]
        if known and self.chance(0.35):
            return convert(self.pick(*known[-4:]), kind)
        if space and self.chance(0.1):
            axis = self.pick(*space)
            return convert(Value(f"kg.cast({axis.name}, kg.i32)", "i32", frozenset([axis])), kind)
        if self.chance(0.07):
            number = {"f32": -2.0, "bool": True}.get(kind, self.pick(0, 1, 3, 17))
            text = self.pick(self.scalar, repr)(number)
            return Value(f"kg.cast({text}, kg.{kind})", kind, bound=2 if kind == "f32" else WILD)
        return self.load(space, kind)

    def load(self, space, kind):
        sizes = {axis.size for axis in space}
        known = [t for t in self.tensors if set(t.shape) <= sizes or self.chance(0.25)]
        if known and self.chance(0.6):
            return convert(self.load_from(self.pick(*known[-3:], *known), space), kind)
        axes = self.some(space, len(space) - self.chance(0.3), len(space)) if space else []
        shape = [axis.size for axis in axes] or self.some(self.sizes, 0, 1)
        return self.load_from(self.argument(self.pick(*STORAGE[kind]), shape), space, axes)

    def load_from(self, tensor, space, preferred=()):
        indices, is_inside, unused = [], True, list(space)
        for dimension, size in enumerate(tensor.shape):
            matching = [axis for axis in unused if axis.size == size] or [a for a in space if a.size == size]
            axis = preferred[dimension] if preferred else self.pick(*matching) if matching else None
            unused = [other for other in unused if other != axis]
            if axis and self.chance(0.8):
                indices.append(Value(axis.name, "i32", frozenset([axis])))
            else:
                index, stays = self.index(size, axis, space)
                indices.append(index)
                is_inside &= stays
        listed = ", ".join(map(str, indices))
        if is_inside or (self.risky and self.chance(0.3)):
            return joined(f"{tensor.name}[{listed or '()'}]", tensor.kind, indices, tensor.bound)
        if self.chance(0.3) and not any(size.may_be_zero for size in tensor.shape):
            mode = self.pick("clamp", "wrap", "reflect")
            return joined(f'{tensor.name}.get({listed}, mode="{mode}")', tensor.kind, indices, tensor.bound)
        fill = self.pick(0, 0, 1) if tensor.kind != "bool" else self.pick(False, True)
        return joined(f"{tensor.name}.get({listed}, fill={fill})", tensor.kind, indices, tensor.bound)

    def index(self, size, axis, space, is_stored=False):
        """An index other than a bare axis, and whether it stays inside `size`."""
        n, roll = size.name, self.random.random()
        if axis and roll < 0.6:
            i, other = axis.name, self.pick(*space)
            inside = (f"{n} - 1 - {i}", f"{i} // 2", f"({i} + 3) % {n}", f"kg.maximum({i} - 1, 0)", f"{i} & ~3")
            outside = (f"{i} - 1", f"{i} + 1", f"2 * {i} - 3", f"{i} + 4")
            if self.chance(0.2):
                return Value(f"{i} + {other.name} - 2", "i32", frozenset([axis, other])), False
            text = self.pick(*inside, *outside)
            return Value(text, "i32", frozenset([axis])), text in inside
        if roll > 0.85 or not space:
            return Value(self.pick("0", "-1", f"{n} // 2"), "i32"), not size.may_be_zero
        wide = convert(self.leaf(self.some(space, 1, 2), "i32"), "i32")
        if is_stored and wide.axes:
            # A value may have fewer axes than are noted for it, but an index must have all of the stored value's.
            wide = wide._replace(text=f"({wide} + {' + '.join(sorted(axis.name for axis in wide.axes))})")
        if self.chance(0.3):
            return wide._replace(text=f"{wide}.astype(kg.i32) % ({n} + 2) - 1"), False
        return wide._replace(text=f"{wide}.astype(kg.i32) % {n}"), not size.may_be_zero

    def cast(self, space, kind, depth):
        if kind == "u32" and self.chance(0.5):
            source = self.value(space, "i32", depth)
            return Value(f"kg.bitcast({source}.astype(kg.i32), kg.u32)", kind, source.axes)
        return narrowed(convert(self.value(space, None, depth), kind), self.pick(*STORAGE[kind]))

    def selection(self, space, kind, depth):
        parts = self.value(space, "bool", depth), self.value(space, kind, depth), self.leaf(space, kind)
        forms = ["kg.where({0}, {1}, {2})", "({1} if {0} else {2})", "kg.where({0}, ({2}, {1}), ({1}, {2}))[1]"]
        forms += ["({0} and {1} or {2})"] * (kind == "bool")
        return joined(self.pick(*forms).format(*parts), kind, parts, max(parts[1].bound, parts[2].bound))

    def vector(self, space, kind, depth):
        """Items stacked along a new axis and read back, or a random number."""
        index = convert(self.leaf(space, "i32"), "i32")
        if self.chance(0.2):
            text = f"kg.floor(kg.rand({self.pick('7', self.scalar(7))}, {index}) * 8)"
            return convert(Value(text, "f32", index.axes, 8), kind)
        items = [self.value(space, kind, depth), *(self.leaf(space, kind) for _ in range(self.pick(0, 1, 2)))]
        axis = self.name("u")
        self.write(f"{axis} = kg.arange({len(items)})")
        stacked = f"kg.stack({tupled(f'{item}.astype(kg.{kind})' for item in items)}, {axis})"
        bound = max(item.bound for item in items)
        if self.chance(0.4):
            return joined(f"kg.unstack({stacked}, {axis})[0]", kind, items[:1], bound)
        return joined(f"{stacked}.at({axis}, {index}.astype(kg.i32) % {len(items)})", kind, [*items, index], bound)

    def elsewhere(self, space, kind, depth):
        """A value at other positions of one of its axes, or a reduction by a function."""
        axes = [axis for axis in self.more_axes(space, 1, 1, self._free(self.axes)) if not axis.size.may_be_zero]
        if not axes or points([*space, *axes]) * axes[0].size.most > _MOST_PICKS:
            return self.leaf(space, kind)
        (axis,), inner = axes, list(dict.fromkeys([*space, *axes]))
        if self.chance(0.3):
            a, b = (f"{self.value(inner, 'i32', d)}.astype(kg.i32)" for d in (depth, 0))
            text = f"kg.reduce({_COMBINERS[0]}, ({a} | 1, {b}), {axis.name}, (1, 0))[1]"
            return convert(self.let(text, "i32", set(space) - {axis}), kind)
        value, index = self.value(inner, kind, depth), convert(self.leaf(space, "i32"), "i32")
        text = f"{value}.at({axis.name}, {index}.astype(kg.i32) % {axis.size.name})"
        return self.let(text, kind, value.axes - {axis} | index.axes, value.bound)

    def pointwise(self, space, kind, depth):
        if kind == "bool":
            return self._condition(space, depth)
        a, b = self.value(space, kind, depth), self.value(space, kind, depth - self.chance(0.5))
        if kind == "f32":
            return self._float_op(a, b)
        if kind != "i64" and self.chance(0.1):
            text = self.pick(*_WORD_FORMS).format(*(f"{x}.astype(kg.{kind})" for x in (a, b)))
            return joined(f"{text}.astype(kg.{kind})", kind, (a, b))
        return joined(self.pick(*_INTEGER_FORMS).format(a, b), kind, (a, b))

    def _condition(self, space, depth):
        kind = self.pick(*self.kinds)
        a, b = self.value(space, kind, depth), self.leaf(space, kind)
        if kind == "f32" and (a.bound == WILD or self.chance(0.1)):
            return joined(f"kg.{self.pick('isnan', 'isinf', 'isfinite')}({a})", "bool", [a])
        operators = ("&", "|", "^", "& ~", "==") if kind == "bool" else ("<", "<=", ">", ">=", "==", "!=")
        return joined(f"({a} {self.pick(*operators)} {tame(b, EXACT)})", "bool", (a, b))

    def _float_op(self, a, b):
        form = self.pick("+", "+", "-", "*", "*", "*", "extreme", "whole", "smooth", "quotient")
        if form in "+-":
            a, b = tame(a, EXACT // 2), tame(b, EXACT // 2)
            return joined(f"({a} {form} {b})", "f32", (a, b), a.bound + b.bound)
        if form == "*":
            a, b = tame(a, 2048), tame(b, 2048)
            return joined(f"({a} * {b})", "f32", (a, b), a.bound * b.bound)
        if form == "extreme" and a.bound == WILD and self.chance(0.6):
            return joined(f"(kg.nan if {b} < -3 else {a})", "f32", (a, b))
        if form == "extreme":
            text = self.pick("kg.minimum({}, {})", "kg.maximum({}, {})", "kg.clip({}, -1, {})").format(a, b)
            return joined(text, "f32", (a, b), max(a.bound, b.bound))
        a, b = tame(a, 6), tame(b, 6)
        if form == "whole":
            op = self.pick("floor", "ceil", "round", "trunc", "sign", "abs")
            return a._replace(text=f"(kg.{op}({a} * 0.5) * 2)", bound=8)
        if form == "smooth":
            return a._replace(text=f"kg.round({self.pick(*_SCALED).format(f'kg.abs({a}) + 1')})", bound=11000)
        quotients = ("({} // (kg.abs({}) + 1))", "({} % (kg.abs({}) + 1))", "kg.round({} * 420 / (kg.abs({}) + 1))")
        others = ("({} ** 2 + {})", "(kg.round(kg.atan2({}, 1.0)) + {})", "kg.round(kg.hypot({}, {}))")
        others += ("kg.fmod({}, kg.abs({}) + 1)", "kg.copysign({}, {} + 0.5)")
        return joined(self.pick(*quotients, *others).format(a, b), "f32", (a, b), 2520)

    def _free(self, axes):
        return [axis for axis in axes if axis.role == "axis" and axis not in self.pinned]

    def reduction(self, space, kind, depth):
        kept = self.some(space, max(len(space) - 1, 0), len(space))
        over = self.more_axes(kept, 1, self.pick(1, 1, 2), self._free(self.axes))
        if not over:
            return self.leaf(space, kind)
        inner = self.value(list(dict.fromkeys(kept + over)), kind if self.chance(0.8) else None, depth)
        return convert(self.reduce(inner, over), kind)

    def reduce(self, value, over):
        op = self.pick("sum", "sum", "sum", "max", "min", "argmax", "argmin", "prod", "mean", "any", "all")
        kind, bound, count, factor = value.kind, value.bound, points(over), ""
        may_be_empty = any(axis.size.may_be_zero for axis in over)
        if op == "mean" and not may_be_empty and count < 2**17:
            value = tame(convert(value, "f32"), 2**18 // count)
            kind, bound, factor = "f32", value.bound * count, "".join(f" * {axis.size.name}" for axis in over)
        elif op in ("sum", "mean"):
            op, value = "sum", tame(value, EXACT // count)
            kind, bound = "i32" if kind == "bool" else kind, value.bound * count
        elif op == "prod":
            value, kind, bound = self._unit(value), "i32" if kind == "bool" else kind, 1
        elif op in ("max", "min"):
            bound = WILD if may_be_empty else bound
        else:
            kind = "i32" if op.startswith("arg") else "bool"
            value = tame(value, EXACT) if kind == "bool" else value
        text = f"kg.{op}({value}, over={tupled(over)})"
        return self.let(f"kg.round({text}{factor})" if factor else text, kind, value.axes - set(over), bound)

    @staticmethod
    def _unit(value):
        """A factor that neither overflows a float product, nor soon makes an integer one zero."""
        if value.kind == "f32":
            return value._replace(text=f"kg.where({tame(value, EXACT)} > 0, -1.0, 1.0)", bound=1)
        return value if value.kind == "bool" else value._replace(text=f"({value} | 1)")

    def factor(self, space, dtype, depth):
        kind = "f32" if dtype in STORAGE["f32"] else "u32" if dtype == "u32" else "i32"
        if self.chance(0.55 if depth else 0.8):
            axes = self.some(space, 9, 9)
            return self.load_from(self.argument(dtype, [axis.size for axis in axes], 4), space, axes)
        value = tame(self.value(space, kind, depth), 4)
        return narrowed(value, dtype) if dtype != kind else value

    def product(self, space, kind, depth, over=None):
        free = [axis for axis in self._free(self.axes) if axis not in space]
        over = over or self.more_axes(space, 1, self.pick(1, 1, 1, 2), free)
        if len(space) < 2 or not over or points(over) > 50_000:
            return self.reduction(space, kind, depth)
        row, column, *rest = self.some(space, 9, 9)
        sides = [row, *over], [column, *over]
        for axis in rest:
            for side in self.some(sides, 1, 2):
                side.append(axis)
        dtype = self.pick("f32", "f32", "f32", "f16", "f16", "bf16", "i8", "i32", "u32")
        factors = [self.factor(side, dtype, depth) for side in sides]
        if self.chance(0.2):
            factors.insert(self.pick(0, 1, 2), tame(self.factor(self.some(sides[0], 1, 1), dtype, 0), 4))
        term = joined(" * ".join(map(str, factors)), factors[0].kind, factors)
        text, bound = f"kg.sum({term}, over={tupled(over)})", 4 ** len(factors) * points(over)
        return convert(self.let(text, term.kind, term.axes - set(over), bound), kind)

    def scan(self, space, kind, depth, axis=None):
        if not self._free(space):
            return self.leaf(space, kind)
        axis, op = axis or self.pick(*self._free(space)), self.pick("cumsum", "cumsum", "cummax", "cumprod", "scan")
        along = f"over={axis.name}"
        if points(space) * axis.size.most <= _MOST_PICKS or not (self.pinned or any(a.role != "axis" for a in space)):
            along += self.pick("", "", ", reverse=True")
        if op == "scan":
            a, b = self.value(space, "i32", depth), self.leaf(space, "i32")
            combine = self.pick(*_COMBINERS)
            flags = f"kg.where(({a} & 7) == 0, 1, 7)" if "& 6" in combine else f"{a}.astype(kg.i32) | 1"
            text = f"kg.scan({combine}, ({flags}, {b}.astype(kg.i32)), {along})[1]"
            return convert(self.let(text, "i32", a.axes | b.axes | {axis}), kind)
        value = self.value(space, "i32" if kind == "bool" else kind, depth)
        value = {"cumsum": tame(value, EXACT // points([axis])), "cumprod": self._unit(value)}.get(op, value)
        bound = value.bound * (points([axis]) if op == "cumsum" else 1)
        return convert(self.let(f"kg.{op}({value}, {along})", value.kind, value.axes | {axis}, bound), kind)
