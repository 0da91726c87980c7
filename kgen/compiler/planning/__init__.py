"""Planning: cuts a function of the tensor IR into stages, each of which will be one dispatch.

Lowering computes every value afresh wherever it is used. So planning is what decides which values go through memory,
which loops the host repeats, and which stores share a dispatch.

A pass is a function that rewrites a `PlanningState` in place, and `pipeline.py` lists the passes in order. Most have a
file of their own name. The other files hold what the passes share:

- `state.py` and `stages.py` define what planning works on, and what it gives.
- `dataflow.py`, `writer.py` and `copying.py` query, build and copy nodes.
- `disjoint.py`, `intervals.py`, `float_ranges.py` and `ownership.py` prove facts on which the right answer depends.
- `products.py`, `strides.py`, `midpoints.py` and `decisions.py` guide choices on which only speed depends.

`docs/glossary.md` defines the terms.
"""
