"""Kernels from many fields, each as it was first written. Each round was written after the one before was timed."""
