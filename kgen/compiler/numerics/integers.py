"""NumPy's integer operations, from hardware ones that are undefined on negative operands and wide shifts."""

from kgen.compiler.numerics.terms import Term, Variable, where
from kgen.ir.types import i32, i64, integer_range, u32


def floordiv(a: Term, b: Term) -> Term:
    """Python's `a // b`, and 0 where `b` is 0."""
    divisor = b.constant
    if divisor == 0:
        return b
    if divisor is not None and divisor > 0:
        is_power_of_two = divisor.bit_count() == 1
        return a >> (divisor.bit_length() - 1) if is_power_of_two else _floor_by_positive(a, b)
    if a.dtype == u32:
        return where(b.eq(0), 0, a / b.op("max", 1))
    least = integer_range(a.dtype)[0]
    size = abs(b).op("max", 1)
    floor = _floor_by_positive(a, size)
    ceiling = where(a.eq(floor * size), floor, floor + 1)
    # A negative `b` gives `-ceil(a / abs(b))`. The least integer has no absolute value, so it is a case of its own.
    by_least = where(a > 0, -1, where(a.eq(least), 1, 0, a.dtype))
    return where(b > 0, floor, where(b.eq(0), 0, where(b.eq(least), by_least, -ceiling)))


def _floor_by_positive(a: Term, b: Term) -> Term:
    """`a // b` for a positive `b`, with no negative operand for the hardware's division.

    For a negative `a`, `a // b == ~(~a // b)`, and `~a` is not negative. An exclusive or with the sign bits does `~`
    just then.
    """
    if a.dtype == u32:
        return a / b
    sign = a >> (a.width - 1)
    return ((a ^ sign) / b) ^ sign


def mod(a: Term, b: Term) -> Term:
    """Python's `a % b`, and 0 where `b` is 0."""
    divisor: int | None = b.constant
    if divisor is not None and divisor > 0 and divisor.bit_count() == 1:
        return a & (divisor - 1)
    if a.dtype == u32:
        return a % (b if divisor else b.op("max", 1))
    remainder = a - floordiv(a, b) * b
    return remainder if divisor else where(b.eq(0), 0, remainder)


def fmod(a: Term, b: Term) -> Term:
    """C's remainder, which has the sign of `a`."""
    remainder = mod(a, b)
    if a.dtype == u32:
        return remainder
    return where(remainder.ne(0) & ((a ^ b) < 0), remainder - b, remainder)


def repeated_product(base: Term, count: int) -> Term:
    """`base ** count` for a count that is not negative, of integers or floats."""
    if count < 2:
        return base if count else base.number(1)
    half = repeated_product(base, count // 2)
    return half * half * base if count % 2 else half * half


def power(base: Term, exponent: Term) -> Term:
    """`base ** exponent`, by squaring. A negative exponent gives 0, unless the base is 1 or -1."""
    if exponent.constant is not None and exponent.constant >= 0:
        return repeated_product(base, exponent.constant)
    signed, emitter = base.dtype != u32, base.emitter
    product, square = Variable(base.number(1), "power"), Variable(base, "square")
    remaining = Variable(where(exponent < 0, exponent & 1, exponent) if signed else exponent, "exponent")
    with emitter.loop():
        bits = remaining.get()
        emitter.add("break_if", None, bits.eq(0).node)
        factor = square.get()
        product.set(product.get() * where((bits & 1).eq(0), 1, factor))
        square.set(factor * factor)
        remaining.set(bits >> 1)
    return where((exponent < 0) & abs(base).ne(1), 0, product.get()) if signed else product.get()


def sign(a: Term) -> Term:
    """-1, 0 or 1."""
    return a.op("min", 1) if a.dtype == u32 else a.clamp(-1, 1)


def shift_left(a: Term, count: Term) -> Term:
    """`a << count`, which is 0 for a count outside the width."""
    if count.constant is not None:
        return a << count.constant if 0 <= count.constant < a.width else a.number(0)
    return where(_is_within(count), a << (count.to(u32) & (a.width - 1)), 0)


def shift_right(a: Term, count: Term) -> Term:
    """`a >> count`. A count outside the width shifts every bit out."""
    last = a.width - 1
    if count.constant is not None:
        if 0 <= count.constant <= last:
            return a >> int(count.constant)
        return a.number(0) if a.dtype == u32 else a >> last
    if a.dtype == u32:
        return where(_is_within(count), a >> (count & last), 0)
    return a >> where(_is_within(count), count.to(u32), last)


def _is_within(count: Term) -> Term:
    """Whether a shift count is from 0 to below the width of its type."""
    return (count & -count.width).eq(0) if count.dtype == i64 else count.to(u32) < count.width


def popcount(a: Term) -> Term:
    """The number of one bits."""
    count = a.to(u32).op("popcount")
    if a.dtype == i64:
        count += (a >> 32).to(u32).op("popcount")
    return count.to(a.dtype)


def leading_zeros(a: Term) -> Term:
    """The number of zero bits above the highest one."""
    count = a.to(u32).op("clz")
    if a.dtype == i64:
        high = (a >> 32).to(u32)
        count = where(high.eq(0), count + 32, high.op("clz"))
    return count.to(a.dtype)


def trailing_zeros(a: Term) -> Term:
    """The number of zero bits below the lowest one."""
    return popcount(~a & (a - 1))


def high_product(a: Term, b: Term) -> Term:
    """The upper half of the bits of `a * b`, by long multiplication.

    Each operand is split into two digits of half its width. The upper digit keeps the sign.
    """
    half = a.width // 2
    mask = (1 << half) - 1
    (a_low, a_high), (b_low, b_high) = (_split(x, half) for x in (a, b))
    carry = (a_low * b_low) >> half
    middle = a_high * b_low + (carry & mask if a.dtype in (i32, i64) else carry)
    return a_high * b_high + (middle >> half) + ((a_low * b_high + (middle & mask)) >> half)


def _split(x: Term, half: int) -> tuple[Term, Term]:
    """The lower `half` bits of `x`, and the rest."""
    mask = (1 << half) - 1
    if x.constant is not None:
        return x.number(x.constant & mask), x.number(x.constant >> half)
    return x & mask, x >> half
