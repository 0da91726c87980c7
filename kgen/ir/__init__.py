"""Private. The intermediate representations (IRs) and the descriptions of devices.

- `tensor.py` and `pointwise.py` define the tensor IR, and `thread.py` the thread IR. Both are made of `nodes.py`,
  `types.py` and `index.py`. `text/` prints and parses them, and `verify/` checks them.
- `plan.py` is what the compiler gives for one kernel, and `graph.py` is a sequence of kernel calls.
- `target.py` says what a device allows. `machine.py` and `machines.py` say how fast it is.
- The other files hold rules that both the compiler and an interpreter or a printer must agree on.
"""
