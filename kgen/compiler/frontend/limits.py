"""How large a kernel may be. Each limit is far above real use, and exists so that a runaway is refused quickly."""

MAX_RANK = 16
MAX_AXES = 32
"""The most axes of one value, and of one call of `kg.axes`."""
MAX_LOOP_DEPTH = 8
MAX_CALL_DEPTH = 48
MAX_UNROLL = 4096
"""The most rounds of one compile-time loop, and the most items of one compile-time sequence."""
MAX_STEPS = 200_000
"""The most operations, inlined calls and unrolled rounds, all together."""
MAX_TEXT = 2**14
"""The most characters of a string, and elements of a NumPy array, that are made at compile time."""
MAX_PYTHON_LINES = 2_000_000
"""The most lines that Python itself may run for a kernel, as in a constructor or a library's function."""

SHORT_RANGE = 8
"""A range with literal bounds and at most this many rounds is always unrolled."""
