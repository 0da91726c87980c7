"""Lowering turns one stage of the tensor IR, under one schedule, into the thread IR of a shader.

The tensor IR describes whole arrays of values, and the thread IR describes what one thread does. The link between them
is the tile. Suppose that a workgroup of 64 threads computes `y[i] = 2 * x[i]` for 256 positions of `i`. Then each
thread holds 4 positions, which are its 4 **registers** of that tile. A tensor-IR node such as `2 * x[i]` becomes a list
of 4 thread-IR values, one for each register. The **frame** says which tile each dimension has at the current place in
the shader. A position past the end of its dimension is **absent**, and a **guard** keeps it from touching memory.

Start with `dispatch.lower`, and then read `tiles` and `context`. The other modules fall into these groups:

- The outline of a shader: `grid`, `statements`, `sweeps`, `hulls` and `loops`.
- Memory: `accesses`, `indexing`, `buffers`, `writes`, `turns`, `tallies` and `reports`.
- Work that threads share: `workgroup`, `reductions` and `scans`.
- Tiled products: `products`, `operands`, `slabs` and `outer_products`. On matrix units, also `matrices`, `fragments`,
  `matrix_panels`, `opaque_fragments`, `slices` and `exchanges`.
- Values that are computed only in places: `arms`, `branches` and `samples`.
- Rewrites of the finished shader: `folding`, `ordering` and `workarounds`.

Any of them may raise `Unfit` if the schedule cannot run the stage. The caller then tries another schedule.
"""
