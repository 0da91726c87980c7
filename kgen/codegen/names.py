"""Turns users' names and notes into identifiers and comments that WGSL and GLSL both accept."""

import re
import unicodedata
from collections.abc import Iterable

_LONGEST_NAME = 48

_WGSL_WORDS = """
    alias break case const const_assert continue continuing default diagnostic discard else enable false fn for if let
    loop override requires return struct switch true var while NULL Self abstract active alignas alignof as asm
    asm_fragment async attribute auto await become binding_array cast catch class co_await co_return co_yield coherent
    column_major common compile compile_fragment concept const_cast consteval constexpr constinit crate debugger
    decltype delete demote demote_to_helper do dynamic_cast enum explicit export extends extern external fallthrough
    filter final finally friend from fxgroup get goto groupshared highp impl implements import inline instanceof
    interface layout lowp macro macro_rules match mediump meta mod module move mut mutable namespace new nil noexcept
    noinline nointerpolation non_coherent noncoherent noperspective null nullptr of operator package packoffset
    partition pass patch pixelfragment precise precision premerge priv protected pub public readonly ref regardless
    register reinterpret_cast require resource restrict self set shared sizeof smooth snorm static static_assert
    static_cast std subroutine super target template this thread_local throw trait try type typedef typeid typename
    typeof union unless unorm unsafe unsized use using varying virtual volatile wgsl where with writeonly yield
    array atomic bool ptr function private workgroup uniform storage handle read write read_write
"""
_GLSL_WORDS = """
    buffer centroid flat in inout input invariant out output sample void int uint float double half fixed long short
    unsigned superp packed row_major atomic_uint devicecoherent queuefamilycoherent workgroupcoherent subgroupcoherent
    shadercallcoherent nonprivate nontemporal nonuniformEXT coopmat defined VULKAN
"""
_FUNCTIONS = """
    main abs min max select fma floor ceil trunc round roundEven sqrt inverseSqrt inversesqrt exp exp2 log log2 sin cos
    bitcast countOneBits countLeadingZeros bitCount findMSB pack2x16float unpack2x16float packFloat2x16 unpackHalf2x16
    arrayLength barrier workgroupBarrier storageBarrier groupMemoryBarrier length length64 workgroupUniformLoad
    mix not lessThan lessThanEqual greaterThan greaterThanEqual equal notEqual
    subgroupShuffleXor floatBitsToInt floatBitsToUint intBitsToFloat uintBitsToFloat
"""
_OTHER_FUNCTIONS = frozenset(
    {"pow", "sign", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"} | {"asinh", "acosh", "atanh"}
)
"""Built-in functions that kgen does not call, but has its own of. A variable may hide them, and a function may not."""
_RESERVED = frozenset((_WGSL_WORDS + _GLSL_WORDS + _FUNCTIONS).split())
_RESERVED_PATTERNS = (
    r"\d",  # What starts with a digit is no identifier.
    r"(gl|GL|spirv)(_|$)",
    r"atomic[A-Z]|coop[Mm]at",  # Families of functions: atomicAdd, coopMatLoad
    r"\w{0,5}(vec|mat)\d\w{0,2}$",  # Vectors and matrices: vec4f, f16vec2, mat3x3
    r"([fiu]\d+|\w*(int|float)\w*\d_t)$",  # Scalar types: f32, uint64_t
    r"(i|u|f16|i64|u64)?(sampler|texture|image|subpassInput|attachment)([0-9A-Z_]|$)",
    r"\w*[a-z](EXT|NV|KHR|ARM|QCOM)$",  # What extensions add
)
_RESERVED_FAMILIES = re.compile("|".join(_RESERVED_PATTERNS))
"""Matches the start of a name that a number after it would not make safe, or that is one of too many to list."""


class Identifiers:
    """A source of identifiers for one shader. Each is given once, as close to its hint as the languages allow."""

    def __init__(self, *taken: str) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def inner(self, free: Iterable[str] = ()) -> "Identifiers":
        """A source for the locals of one function, which avoids all that this one has given but the `free`."""
        return Identifiers(*self._taken.difference(free))

    def for_function(self, hint: str, result: str) -> str:
        """A new identifier for a function. One that a language has already is told apart by its result's type."""
        return self.fresh(f"{hint}_{result}" if hint in _OTHER_FUNCTIONS or hint in _RESERVED else hint)

    def fresh(self, hint: str) -> str:
        """A new identifier: the hint, with a number after it if that is taken or reserved."""
        stem = _identifier(hint)
        name = stem
        while name in self._taken or name in _RESERVED:
            count = self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name


def _identifier(hint: str) -> str:
    """A hint as ASCII letters, digits and single underscores, in none of the reserved families."""
    # Planning makes names distinct with a "#" and a number, and GLSL reserves the name of a kernel's result.
    hint = re.sub(r"^out(?=\d*(_|$))", "result", re.sub(r"(#[^#]*)*#\d+", "", hint))
    # The front end calls the values of a `return` inside a loop "the result", with a number for each of several.
    hint = re.sub(r"^the result", "return_value_", hint)
    if not hint.isascii():
        hint = unicodedata.normalize("NFKD", hint.replace("ß", "ss")).encode("ascii", "ignore").decode()
    stem = "_".join(re.findall("[A-Za-z0-9]+", hint[:_LONGEST_NAME])) or "value"
    return f"the_{stem}_v" if _RESERVED_FAMILIES.match(stem) else stem


def comment(text: str) -> str:
    """Any text as one line of comment. A line break would end it, and in GLSL a last backslash would extend it."""
    return ("// " + "".join(c if c.isprintable() else " " for c in text)).rstrip("\\ ")
