"""Reverse-mode differentiation of the tensor IR. The backward function is compiled and run like any other.

It recomputes the forward values that it needs, so only the arguments are kept between the two passes.

- `reverse.py` walks the function backwards, and `derivatives.py` and `scans.py` give the rule for each op.
- The gradient of a load must be added into its tensor. `gathers.py` turns that round, so that each element gathers what
  falls on it, with the help of `inversion.py` and `positions.py`. Where an index is data, `scatters.py` adds with
  atomics instead.
- `digits.py` makes an index affine by splitting an axis. `chained_loads.py` gathers through one that wraps, clamps or
  rounds: `chains.py` and `scalings.py` read it as steps, and `folds.py` undoes those.
- `winners.py` makes the two passes agree where several points store to one element.
- `backward_graph.py` builds the nodes.
"""

from kgen.compiler.gradients.reverse import differentiate
from kgen.compiler.gradients.winners import elect_winners

__all__ = ["differentiate", "elect_winners"]
