"""Calls that do not fit an op's own signature: other libraries' names for its parameters, and `out=`.

Only a call that Python has refused comes here, so the usual ones pay nothing for it.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kgen.arrays.array import Array
from kgen.errors import CallArgumentError, ShapeError
from kgen.ir.types import DType

_OTHER_NAMES = {
    "x": ("a", "input", "arr", "array", "m", "prototype"),
    "a": ("x1", "input", "x"),
    "b": ("x2", "other", "y"),
    "w": ("weight",),
    "indices": ("input",),
    "weights": ("input",),
    "arrays": ("tensors",),
    "min": ("a_min",),
    "max": ("a_max",),
    "ddof": ("correction",),
    "q": ("query",),
    "k": ("key",),
    "v": ("value",),
    "mask": ("attn_mask",),
    "causal": ("is_causal",),
}
"""For kgen's name of a parameter, those that NumPy and PyTorch give it."""
_DEFAULTS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("dtype", "like", "n", "size_average", "reduce", "padding_idx", "max_norm"), (None,)),
    "where": (True,),
    "order": (None, "C"),
    "casting": ("same_kind",),
    "norm": (None, "backward"),
    "inplace": (False,),
    "dropout_p": (0, 0.0),
}
"""Values that ask for what an op without that parameter does anyway."""


def fits(signature: inspect.Signature, args: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """Whether Python accepts these arguments for the signature."""
    try:
        signature.bind(*args, **keywords)
    except TypeError:
        return False
    return True


def call_translated(
    op: Callable[..., Any], signature: inspect.Signature, args: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """Calls `op` with other libraries' keywords changed into its own, and stores the result if `out=` is given."""
    parameters = signature.parameters
    own = {other: name for name in parameters for other in _OTHER_NAMES.get(name, ()) if other not in parameters}
    listed = signature.replace(
        parameters=[p.replace(annotation=p.empty) for p in parameters.values()], return_annotation=signature.empty
    )
    remedy = f"Its parameters are {listed}."
    translated: dict[str, Any] = {}
    for keyword, value in keywords.items():
        name = own.get(keyword, keyword)
        if name in translated:
            raise CallArgumentError(f"{name} is given twice", remedy=remedy)
        if name in parameters:
            translated[name] = value
        elif name != "out" and not any(type(value) is type(x) and value == x for x in _DEFAULTS.get(name, ())):
            raise CallArgumentError(f"the argument {name}= is not supported", remedy=remedy)
    try:
        signature.bind(*args, **translated)
    except TypeError as error:
        raise CallArgumentError(str(error), remedy=remedy) from None
    result, out = op(*args, **translated), keywords.get("out")
    if type(out) is tuple and len(out) == 1:  # As NumPy passes it on.
        (out,) = out
    return result if out is None else _stored(result, out)


def holds_kind(target: DType | np.dtype[Any], source: DType | np.dtype[Any]) -> bool:
    """Whether `source` can be stored as `target` with no change of kind: not a float as an integer, say."""
    if "c" in (target.kind, source.kind):
        return target.kind == "c"
    # NumPy gives bf16 the kind V.
    return target.kind in ("f", "V") or source.kind == "b" or (target.kind != "b" and source.kind in ("i", "u"))


def _stored(result: Any, out: Any) -> Any:
    """Stores a result in `out`, and returns that. A deferred result is computed straight into it."""
    if not isinstance(result, Array | np.ndarray):
        raise CallArgumentError("the argument out= is supported only where the result is one array")
    if not isinstance(out, Array | type(result)):
        wanted = "a kg.Array, since the result is one" if isinstance(result, Array) else "an array"
        raise CallArgumentError(f"out must be {wanted}, not a {type(out).__name__}")
    if result.shape != out.shape:
        raise ShapeError(f"a result of shape {result.shape} does not fit out, of shape {out.shape}")
    if not holds_kind(out.dtype, result.dtype):
        raise ShapeError(f"the result is {result.dtype}, and cannot be stored in out, which is {out.dtype}")
    out[...] = result
    return out
