"""Predicts the size of a built-in call's result, as for `np.zeros(10**12)`, since such a call cannot be stopped."""

from __future__ import annotations

import math
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kgen.compiler.frontend.folding import LONGEST_INTEGER
from kgen.compiler.frontend.limits import MAX_TEXT

_SIZE_ARGUMENTS = {
    **dict.fromkeys(["zeros", "ones", "empty", "full", "ndarray", "indices", "fromfunction"], (0, "shape")),
    **dict.fromkeys(["bytes", "bytearray", "ljust", "rjust", "center", "zfill", "expandtabs"], (0, "width")),
    **dict.fromkeys(["to_bytes", "hanning", "hamming", "blackman", "bartlett", "kaiser"], (0, "length")),
    **dict.fromkeys(["linspace", "logspace", "geomspace"], (2, "num")),
    **dict.fromkeys(["resize", "broadcast_to"], (1, "shape")),
    **dict.fromkeys(["zeros_like", "ones_like", "empty_like", "full_like"], (4, "shape")),
    **dict.fromkeys(["fft", "ifft", "rfft", "irfft", "hfft", "ihfft", "diff"], (1, "n")),
    **dict.fromkeys(["fftfreq", "rfftfreq", "diag_indices"], (0, "n")),
    **dict.fromkeys(["histogram", "histogram_bin_edges"], (1, "bins")),
    **dict.fromkeys(["combinations", "combinations_with_replacement", "permutations"], (1, "r")),
    "repeat": (1, "repeats"), "tile": (1, "reps"), "pad": (1, "pad_width"), "round": (1, "ndigits"),
}  # fmt: skip
"""For the functions whose work grows with an argument's value: its position and its keyword."""
_SIZE_KEYWORDS = ("size", "repeat", "minlength")
"""In NumPy and in Python's own library, these keywords say how much to make."""
_SQUARES = frozenset({"eye", "identity", "tri", "triu_indices", "tril_indices"})
_SQUARES_OF_VECTORS = frozenset({"diag", "diagflat", "vander"})
_SEQUENCES = (str, bytes, bytearray, tuple, list, deque)
_OUTER_PRODUCTS = frozenset({"outer", "kron", "meshgrid"})
_WIDE_FIELD = re.compile(r"(^|[%:]).{0,3}\d{6}")
"""A format that asks for a width or a precision of six digits or more."""
_LONG_EXPONENT = re.compile(r"[eE][-+]?0*[1-9]\d{4}")
"""An exponent of five digits or more, in the text of an exact number."""


def is_too_large(function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """Whether a call would surely give more than the limits allow, from arguments that are within them."""
    name = str(getattr(function, "__name__", "")).strip("_")
    owner = getattr(function, "__self__", None)
    package = str(getattr(function, "__module__", None) or type(owner).__module__).partition(".")[0]
    if isinstance(owner, np.ndarray):
        args = [owner, *args]
    if package in ("numpy", "itertools") and any(_count(keywords.get(key)) > MAX_TEXT for key in _SIZE_KEYWORDS):
        return True
    if name in _SIZE_ARGUMENTS and package != "kgen":
        position, keyword = _SIZE_ARGUMENTS[name]
        return _count(args[position] if position < len(args) else keywords.get(keyword)) > MAX_TEXT
    if isinstance(owner, int | str | bytes | tuple | list):
        args = [owner, *args]
    if function is pow:
        args = [*args, *(keywords[key] for key in ("base", "exp", "mod") if key in keywords)]
    arrays = [arg for arg in args if isinstance(arg, np.ndarray)]
    match name, args:
        case "Fraction" | "Decimal", [str() as text]:
            return bool(_LONG_EXPONENT.search(text))
        case "pow" | "power" | "matrix_power" | "lshift", [np.ndarray() as base, int() as count]:
            # An array of Python's integers has no width to wrap around in.
            return base.dtype.kind == "O" and abs(count) > LONGEST_INTEGER
        case "bincount", [values, *_]:
            return bool(np.max(values, initial=0) > MAX_TEXT)
        case "factorial" | "perm", [int() as n, *rest]:
            return min(n, *rest) > LONGEST_INTEGER if rest and rest != [None] else n > LONGEST_INTEGER
        case "comb", [int() as n, int() as k]:
            return min(k, n - k) > LONGEST_INTEGER
        case "pow" | "ipow" | "lshift" | "ilshift", [base, int() as count] if hasattr(base, "denominator"):
            grows = base != 0 if "shift" in name else abs(base) not in (0, 1)
            return bool(grows) and not isinstance(base, np.generic) and abs(count) > LONGEST_INTEGER
        case "mul" | "imul" | "rmul", [items, int() as count] | [int() as count, items] if isinstance(
            items, _SEQUENCES
        ):
            return len(items) * count > MAX_TEXT
        case "format", [str() as text, *numbers] if re.search(r":[^{}]*\{", text):
            return _has_large_integer(numbers)
        case "mod", [str() as text, tuple() as numbers] if re.search(r"%[-+ #0.\d]*\*", text):
            return _has_large_integer(numbers)
        case "format", [_, str() as text] | [str() as text, *_] if _WIDE_FIELD.search(text):
            return True
        case "mod", [str() as text, _]:
            return bool(_WIDE_FIELD.search(" " + text))
        case "arange", [*bounds] if bounds and all(isinstance(x, int | float) for x in bounds[:3]):
            start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
            return bool(abs(stop - start) > MAX_TEXT * abs(step))
        case _, [size, *_] if name in _SQUARES:
            return _count(size) ** 2 > MAX_TEXT
        case _, [np.ndarray() as vector, *_] if name in _SQUARES_OF_VECTORS and vector.ndim == 1:
            return vector.size**2 > MAX_TEXT
    if name in _OUTER_PRODUCTS:
        return math.prod(map(np.size, arrays)) > MAX_TEXT
    return len(arrays) > 1 and _broadcast_size(arrays) > MAX_TEXT


def _count(size: object) -> int:
    """The number of items that an integer or a shape asks for."""
    if isinstance(size, tuple | list):
        return math.prod(max(_count(part), 1) for part in size)
    return abs(int(size)) if isinstance(size, int | np.integer) else 0


def _has_large_integer(arguments: Sequence[Any]) -> bool:
    """Whether any argument of a format that takes its widths from them would be too large as one."""
    return any(isinstance(x, int) and abs(x) > MAX_TEXT for x in arguments)


def _broadcast_size(arrays: Sequence[Any]) -> int:
    """The size that arrays broadcast to. Those that do not fit each other count as small."""
    try:
        return math.prod(np.broadcast_shapes(*(array.shape for array in arrays)))
    except ValueError:
        return 0
