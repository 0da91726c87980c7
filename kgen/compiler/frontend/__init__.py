"""From Python source to the tensor IR: a partial evaluator over `ast` that feeds a type-checking builder.

`builder.py` and `evaluator.py` each list their parts, and `tracing.py` joins the two.
"""

from kgen.compiler.frontend.builder import Builder
from kgen.compiler.frontend.constants import constant_key
from kgen.compiler.frontend.tracing import ScalarArgument, TensorArgument, Trace, infer_arguments, trace

__all__ = ["Builder", "ScalarArgument", "TensorArgument", "Trace", "constant_key", "infer_arguments", "trace"]
