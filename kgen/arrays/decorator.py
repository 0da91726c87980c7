"""The `kg.kernel` decorator."""

import math
import numbers
import types
from collections.abc import Callable, Mapping
from typing import Any, get_args, overload

from kgen.arrays.kernels import Kernel
from kgen.errors import CompileArgumentError
from kgen.ir.tensor import Hints
from kgen.runtime.launch.facts import Shapes
from kgen.runtime.launch.tuning import BUDGET_SECONDS

Body = Callable[..., Any]


@overload
def kernel(
    function: Body,
    /,
    *,
    shapes: Shapes = "auto",
    signature: str | None = None,
    fast_math: bool = False,
    tune: bool | float = False,
    tiles: Mapping[str, int] | None = None,
    threads: int | None = None,
) -> Kernel: ...
@overload
def kernel(
    *,
    shapes: Shapes = "auto",
    signature: str | None = None,
    fast_math: bool = False,
    tune: bool | float = False,
    tiles: Mapping[str, int] | None = None,
    threads: int | None = None,
) -> Callable[[Body], Kernel]: ...
def kernel(
    function: Body | None = None,
    /,
    *,
    shapes: Shapes = "auto",
    signature: str | None = None,
    fast_math: bool = False,
    tune: bool | float = False,
    tiles: Mapping[str, int] | None = None,
    threads: int | None = None,
) -> Kernel | Callable[[Body], Kernel]:
    """Turns a Python function in the kernel language into a `kg.Kernel`, which compiles at its first call.

    Use it as `@kg.kernel`, or with options as `@kg.kernel(shapes="literal")`.

    `shapes` says which extents are baked into the shaders: all of them ("literal"), none ("uniform"), or each one until
    it changes ("auto"). `signature`, such as "f32[M, K], f32[K, N]", gives the default argument types for compiling
    ahead of time. `fast_math` drops the guards for NaN and for very large angles.

    The other options change only speed. With `tune`, a call that has no tuned schedules on file first searches for
    them, for that many seconds, or for 20 if it is True. `tiles`, such as `{"m": 128}`, says how many positions a
    workgroup takes at a time along the axes that it names. `threads` says how many threads a workgroup has.
    """
    if shapes not in get_args(Shapes):
        raise CompileArgumentError(f"shapes cannot be {shapes!r}", remedy='It is "auto", "literal" or "uniform".')
    if signature is not None and not isinstance(signature, str):
        raise CompileArgumentError(f"a signature is a string, not {type(signature).__name__}")
    if not isinstance(tune, int | float) or not 0 <= tune < math.inf:
        raise CompileArgumentError(f"tune cannot be {tune!r}", remedy="It is True, False, or a number of seconds.")
    hints = _hints(tiles, threads)
    seconds = BUDGET_SECONDS if tune is True else float(tune)

    def decorate(body: Body) -> Kernel:
        body = getattr(body, "__kgen_function__", body)
        if not isinstance(body, types.FunctionType):
            remedy = 'Write @kg.kernel or @kg.kernel(signature="...") above a def.'
            raise CompileArgumentError(f"kg.kernel takes a Python function, not a {type(body).__name__}", remedy=remedy)
        return Kernel(body, shapes, signature, bool(fast_math), seconds, hints)

    return decorate if function is None else decorate(function)


def _hints(tiles: Mapping[str, int] | None, threads: int | None) -> Hints:
    def checked(what: str, size: Any) -> int:
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or int(size) < 1:
            raise CompileArgumentError(f"{what} cannot be {size!r}", remedy="It is a positive whole number.")
        return int(size)

    if tiles is not None and not (isinstance(tiles, Mapping) and all(isinstance(name, str) for name in tiles)):
        raise CompileArgumentError(f"tiles cannot be {tiles!r}", remedy='It maps names of axes to sizes: {"m": 128}.')
    sizes = tuple((name, checked(f"the tile of {name}", size)) for name, size in (tiles or {}).items())
    return Hints(sizes, None if threads is None else checked("threads", threads))
