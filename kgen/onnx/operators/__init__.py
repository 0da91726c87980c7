"""ONNX's operators in terms of `kgen.ops`. Importing a module here adds its operators to the table."""

from kgen.onnx.operators import (  # noqa: F401
    attention,
    control,
    detection,
    fused,
    indexing,
    norms,
    optimised,
    pointwise,
    products,
    quantised,
    recurrent,
    reductions,
    shapes,
    signals,
    windows,
)
from kgen.onnx.operators.table import OPERATORS

__all__ = ["OPERATORS"]
