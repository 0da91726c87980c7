"""A plan: the dispatches that compute a kernel, and all that a host needs to launch them.

Its `Expr`s and uniforms name the symbols of the arguments, integer scalars, and the counters of repeats.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from kgen.errors import Source
from kgen.ir.index import INT_MAX, Expr
from kgen.ir.reports import Report
from kgen.ir.tensor import Function, Tensor
from kgen.ir.thread import Shader

FLAG = "<flag>"
"""The name under which the device's error flag is bound. `reports.py` says what may follow it in its buffer."""

FAULT_BASE = "<faults>"
"""A u32 uniform. A shader reports `plan.faults[n]` by raising the flag to this plus `n`. It is at least 1."""

MAX_ELEMENTS = 2**31 - 2**21
"""The most elements in a buffer or along an axis: indices are i32, and the last tile may overhang."""
MOST_SHIFT = 2**31 - MAX_ELEMENTS
"""A position along an axis, plus at most this much, cannot overflow."""


@dataclass(frozen=True, slots=True)
class Fact:
    """What the compiler may assume of a symbol, and the value to be fast at. `low == high` makes it a literal."""

    typical: int
    low: int = 0
    high: int = INT_MAX
    multiple: int = 1

    def admits(self, value: int) -> bool:
        return self.low <= value <= self.high and value % self.multiple == 0


Facts = Mapping[str, Fact]
"""A fact for every extent symbol. An argument is dense and row-major unless its stride symbols have facts, and starts
its buffer unless its offset symbol has one. An integer scalar may have one, for its typical value."""


@dataclass(frozen=True, slots=True)
class Binding:
    """The part of a tensor's buffer that starts at `first_byte`, and is at most `max_binding_bytes` long."""

    tensor: str
    first_byte: int = 0
    proved: bool = False
    """The dispatch is known to reach nothing past its bindings of this tensor, which may go on further."""


@dataclass(frozen=True, slots=True)
class OffsetBinding(Binding):
    """A binding of a loaded bundle that starts further on, by as many bytes as the value named `offset` says."""

    offset: str = ""


@dataclass(frozen=True, slots=True)
class Estimate:
    """How long a dispatch should take, at the typical values of its plan's facts."""

    seconds: float = 0
    groups: int = 0
    """The workgroups that it launches there."""
    registers: int = 0
    """What one thread needs."""
    limits: Mapping[str, float] = field(default_factory=dict)
    """The seconds that each resource, such as "memory" or "arithmetic", would take if nothing else did."""

    @property
    def bound(self) -> str:
        """The resource that takes longest."""
        return max(self.limits, key=self.limits.__getitem__)

    def seconds_for(self, groups: int) -> float:
        """Scales the time to a launch of so many workgroups."""
        return self.seconds * groups / max(self.groups, 1)


@dataclass(frozen=True, slots=True)
class Remark:
    """A sentence about a plan, for the user who wrote the line `at`."""

    message: str
    at: Source | None
    remedy: str = ""


@dataclass(eq=False, slots=True)
class Dispatch:
    """One launch, skipped when its grid is empty. `bindings` go with `shader.buffers`."""

    shader: Shader
    bindings: tuple[Binding, ...]
    grid: tuple[Expr, Expr]
    schedule: str
    """How the work was laid out, for readers."""
    continues: bool = False
    """A further section of the same stage as the dispatch before it."""
    estimate: Estimate = Estimate()
    """A dispatch that was read from a bundle has at most its `seconds` and `groups`."""
    values: Mapping[str, Expr] = field(default_factory=dict)
    """The uniforms that the host works out from the arguments' extents, so that no thread has to."""


@dataclass(eq=False, slots=True)
class Repeat:
    """Runs its steps for each `counter` in `range(start, stop, step)`."""

    counter: str
    start: Expr
    stop: Expr
    step: int
    steps: list[Dispatch | Repeat]
    rounds: int = 1
    """How many it typically takes."""
    at: Source | None = None


@dataclass(frozen=True, slots=True)
class Fault:
    """What a raised flag means: a BoundsError, or a DeviceError if not `bounds`."""

    message: str
    at: Source | None
    remedy: str
    bounds: bool = True
    report: Report | None = None
    """How to read its record, which tells more than `message`. Its kind may also make it an assert or a print."""


@dataclass(eq=False, slots=True)
class Plan:
    """The host runs the asserts of `function`, allocates `tensors`, then runs `steps` in order.

    `tensors` are those that the function returns, and scratch. Each is dense, in a buffer of its own whose size is a
    multiple of 16 bytes, and at least 16; so are the buffers of arguments. A bool takes one byte.
    """

    function: Function
    tensors: list[Tensor]
    steps: list[Dispatch | Repeat]
    faults: list[Fault] = field(default_factory=list)
    ranges: list[Expr] = field(default_factory=list)
    """Sizes of index spaces, which the host refuses above MAX_ELEMENTS."""
    choices: list[Remark] = field(default_factory=list)
    """What planning chose where it had a choice, and why."""
    warnings: list[Remark] = field(default_factory=list)
    """Each is a `PerformanceWarning`."""
    least_seconds: float | None = None
    """What the formula needs at the machine's peaks. It is worked out only for a large call."""

    @property
    def seconds(self) -> float:
        """The estimate of one typical call."""
        return seconds_of(self.steps)

    @property
    def prints(self) -> bool:
        """Whether it has a `kg.debug_print`, whose lines the host waits for."""
        return any(fault.report and fault.report.kind == "print" for fault in self.faults)

    def dispatches(self) -> Iterator[Dispatch]:
        pending = self.steps[::-1]
        while pending:
            step = pending.pop()
            if isinstance(step, Repeat):
                pending += step.steps[::-1]
            else:
                yield step


def seconds_of(steps: list[Dispatch | Repeat]) -> float:
    """The sum of the steps' estimates."""
    return sum(s.rounds * seconds_of(s.steps) if isinstance(s, Repeat) else s.estimate.seconds for s in steps)
