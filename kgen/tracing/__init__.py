"""Private. `kg.capture`: a function's launches are recorded while it runs, and later calls replay them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kgen.errors import CompileArgumentError

if TYPE_CHECKING:
    from kgen.tracing.captured import Captured


def capture(function: Callable[..., Any]) -> Captured:
    """Wraps a function of arrays so that its kernel calls are recorded once, fused, and then replayed with no Python.

    There is a recording for each set of shapes, and the function is recorded again if something that it reads has
    changed. A replay takes new arrays and scalars, gives fresh arrays, and makes the same updates in place. The
    function may not read an array back to the host.
    """
    from kgen.tracing.captured import Captured

    if not callable(function):
        raise CompileArgumentError(f"kg.capture takes a function, not a {type(function).__name__}")
    return Captured(function)
