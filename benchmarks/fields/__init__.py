"""Kernels from many fields, each written in the plainest way, with a module for each field."""

from benchmarks.case import Table


def field_table() -> Table:
    """An empty table with the targets that all fields share. Vulkan's tensor cores reach about half of cuBLAS."""
    return Table(usual_target=0.8, matrix_target=0.45)
