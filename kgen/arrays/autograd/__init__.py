"""Gradients of arrays: kernel calls on tracked arrays leave a history, which `backward` walks.

A history belongs to a storage, not to an array. So views need no steps of their own, and a write through one is seen
by all the others.
"""
