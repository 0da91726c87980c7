"""The front end, which takes a kernel's Python source to the tensor IR.

It has two halves. The **evaluator** (`evaluator.py`) walks the syntax tree. It works out what is known at compile time,
such as constants, shapes, lists and calls, much as Python would. For each operation on a run-time value it calls the
**builder** (`builder.py`), which checks types and axes and emits a node. Each of the two only holds parts that have one
job, and lists them. `tracing.py` is the entry point that joins them.

The evaluator often cannot know how to build something until it has tried. So all that it does can be taken back:
`journal.py` undoes assignments, and `BodyGraph.roll_back` undoes nodes. That is how variables are joined after an `if`
(`flow.py`), and how a loop finds what it carries (`run_time_loops.py`). It is also how a loop turns out to need
unrolling (`loops.py`).
"""

from kgen.compiler.frontend.builder import Builder
from kgen.compiler.frontend.constants import constant_key
from kgen.compiler.frontend.default_signature import infer_arguments
from kgen.compiler.frontend.tracing import ScalarArgument, TensorArgument, Trace, trace

__all__ = ["Builder", "ScalarArgument", "TensorArgument", "Trace", "constant_key", "infer_arguments", "trace"]
