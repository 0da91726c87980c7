"""Estimates of time: the least that a formula needs, and what a shader will take on a `Machine`.

A shader's estimate comes from its own code, so it sees whatever lowering did, such as shared loads, guards and work
that is done twice. `sampling` follows one workgroup through the shader, `counts` adds up what that workgroup does, and
`timing` turns the counts into seconds.
`formula` counts the work in a kernel as its user wrote it, and `pressure` says whether a shader may run out of
registers. Estimates choose among plans that are all correct, so a wrong one only loses speed.
"""
