"""Private. `kg.capture`: a function's launches are recorded while it runs, and later calls replay them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kgen.errors import CompileArgumentError

if TYPE_CHECKING:
    from kgen.tracing.captured import Captured


def capture(function: Callable[..., Any]) -> Captured:
    """Wraps a function of arrays: its launches are recorded once for each set of shapes, and then replayed.

    Scalar arguments are refreshed, results are fresh arrays, and updates in place land. The function's Python runs
    only while it is recorded, and it may not read an array back.
    """
    from kgen.tracing.captured import Captured

    if not callable(function):
        raise CompileArgumentError(f"kg.capture takes a function, not a {type(function).__name__}")
    return Captured(function)
