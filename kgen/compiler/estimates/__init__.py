"""Estimates of time: what a formula needs at least, and what a shader will take on a `Machine`.

A shader's estimate comes from its own code, so it sees whatever lowering did: shared loads, guards, work done twice.
`sampling` follows one workgroup through it, `counts` adds up what that workgroup does, and `timing` prices the counts.
"""
