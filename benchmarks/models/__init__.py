"""Whole models in f16, each written twice: in PyTorch, and as a line-for-line port to `kgen.ops` with no tuning."""
