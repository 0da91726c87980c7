"""Reverse mode on the tensor IR. The backward function is one like any other, for the same planner and oracle.

It computes again what it needs of the forward values, so only arguments are kept between the two passes.
"""

from kgen.compiler.gradients.reverse import differentiate
from kgen.compiler.gradients.winners import elect_winners

__all__ = ["differentiate", "elect_winners"]
