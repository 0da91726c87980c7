"""Makes a signal arrive at each point of a piece of code in turn, with a handler that raises.

The signal is only marked as arrived. The interpreter then runs the handler wherever it next would for a real one.
"""

import _thread
import contextlib
import dis
import signal
import sys
from pathlib import Path

import kgen

_PACKAGE = str(Path(kgen.__file__).parent)
_SIGNAL = signal.SIGTERM
_BEFORE_A_CHECK = {code for name, code in dis.opmap.items() if name.startswith("CALL") or "BACKWARD" in name}
_ENTRY = -1


class Timeout(TimeoutError):
    """What the handler raises. It is an Exception and an OSError, which makes it the easiest kind to swallow."""


class _Arrival:
    # Python looks for signals after a call but not after a subscript, so this way the tracer returns first.
    __getitem__ = staticmethod(_thread.interrupt_main)


def _raise(*_):
    raise Timeout


@contextlib.contextmanager
def raising_handler():
    before = signal.signal(_SIGNAL, _raise)
    try:
        yield
        assert signal.getsignal(_SIGNAL) is _raise and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(_SIGNAL, before)


def points_of(work, folder=""):
    """Each function entry, call and loop of kgen's, under `folder`, that `work` passes."""
    points = {}

    def trace(frame, event, _):
        code = frame.f_code
        if not code.co_filename.startswith(str(Path(_PACKAGE, folder))):
            return None
        frame.f_trace_opcodes = True
        if event == "call":
            points[code, _ENTRY] = None
        elif event == "opcode" and code.co_code[frame.f_lasti] in _BEFORE_A_CHECK:
            points[code, frame.f_lasti] = None
        return trace

    _traced(work, trace)
    return list(points)


def interrupt_at(point, work):
    """Runs `work` with a signal at `point`. Gives whether it got there; if so, the Timeout must have come out."""
    (code, offset), arrived = point, []

    def trace(frame, event, _):
        if frame.f_code is not code or arrived:
            return None
        frame.f_trace_opcodes = True
        if (event == "call" and offset == _ENTRY) or (event == "opcode" and frame.f_lasti == offset):
            arrived.append(True)
            frame.f_trace = None
            sys.settrace(None)
            return _Arrival()[_SIGNAL]
        return trace

    try:
        _traced(work, trace)
    except Timeout:
        return True
    assert not arrived, f"the exception was swallowed at {describe(point)}"
    return False


def describe(point):
    code, offset = point
    line = next((line for start, stop, line in code.co_lines() if start <= offset < stop), code.co_firstlineno)
    return f"{code.co_filename}:{line} in {code.co_name}"


def _traced(work, trace):
    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
