"""Private. The compiler.

It takes Python source to the tensor IR, to stages and schedules, and to the thread IR.

- `frontend/` evaluates a kernel's source, and gives a function of the tensor IR.
- `gradients/` derives the backward function from that, and `graph/` fuses the calls of many such functions.
- `pipeline.py` takes one function to a plan. It runs `planning/`, and then `selection.py` for each stage, which uses
  `scheduling/`, `lowering/` and `estimates/`. Lowering uses `numerics/`.
- `advice.py` words the plan's choices and warnings.

The printers of shader text are in `kgen/codegen/`. `docs/walkthrough.md` follows one kernel through all of this.
"""
