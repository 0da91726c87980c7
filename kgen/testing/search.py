"""Looks for a call on which a kernel's answers differ, and shrinks it."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from kgen.arrays.kernels import Kernel
from kgen.errors import ArgumentError, BoundsError, Error, ShapeError
from kgen.runtime import discovery
from kgen.runtime.device import Device
from kgen.testing.cases import Case, Cases
from kgen.testing.comparison import Function, Mismatch, compare
from kgen.testing.scripts import script_of

_SHRINKING_SECONDS = 30
"""How long to look for a smaller failing call, once one has failed."""


class Report(NamedTuple):
    """The counts of a check that found no mismatch."""

    compared: int
    """The calls on which all answers agreed."""
    refused: int
    """The calls that the kernel's own asserts or bounds ruled out."""


def check(
    kernel: Kernel,
    signature: str | None = None,
    *,
    constants: Mapping[str, Any] | None = None,
    reference: Function | None = None,
    prepare: Function | None = None,
    device: Device | str | None = None,
    examples: int = 50,
    seed: int = 0,
    rtol: float | None = None,
) -> Report:
    """Tries `kernel` on random calls, and raises `Mismatch` with the smallest one whose answers disagree.

    `device` is compared with the oracle, which is the "cpu" device, on `examples` calls that `seed` decides.
    `signature` gives the types of the arguments, as for `kg.compile`, and `constants` the keyword arguments.
    `reference` takes the kernel's arguments, with floats as float64, and does in NumPy what the kernel should.
    `prepare` takes the random arguments, and gives a tuple of ones that the kernel is meant for. `rtol` replaces the
    relative tolerance for floats. If all agree, it gives a `Report`.
    """
    if not isinstance(kernel, Kernel):
        raise ArgumentError(f"check takes a kernel, not a {type(kernel).__name__}", remedy="Put @kg.kernel above it.")
    if examples < 1:
        raise ArgumentError(f"examples is {examples}, and must be at least 1")
    place = discovery.current_device() if device is None else discovery.device(device)
    options = {"constants": dict(constants or {}), "reference": reference, "device": place, "rtol": rtol}
    search = _Search(kernel, prepare, options)
    search.run(Cases(kernel, signature, constants or {}), examples, seed)
    return search.report()


class _Search:
    """One run of Hypothesis over a kernel's calls, with the outcome of each."""

    def __init__(self, kernel: Kernel, prepare: Function | None, options: dict[str, Any]) -> None:
        self._kernel, self._prepare, self._options = kernel, prepare, options
        self._outcomes: dict[Case, Exception | None] = {}
        """What each call raised. It is kept so that a failure which comes and goes, such as a race, still shrinks."""
        self._deadline: float | None = None
        self._smallest: Case | None = None

    def run(self, cases: Cases, examples: int, seed: int) -> None:
        """Tries up to `examples` calls, and shrinks the first that fails."""
        try:
            import hypothesis
            from hypothesis import strategies
        except ImportError:
            raise Error("checking a kernel needs Hypothesis", remedy="Install it: pip install hypothesis") from None

        @strategies.composite
        def drawn(draw: strategies.DrawFn) -> Case:
            return cases.draw(draw)

        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=examples,
            database=None,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(drawn())
        def attempt(case: Case) -> None:
            outcome = self._outcome(case)
            if isinstance(outcome, ShapeError | BoundsError):
                hypothesis.reject()
            if outcome:
                self._smallest = case
                raise Mismatch("")

        try:
            attempt()
        except (Mismatch, hypothesis.errors.Unsatisfiable):
            return  # `report` raises the error that explains either.

    def _call(self, case: Case) -> tuple[list[Any], dict[str, Any]]:
        """The arguments and the options of `compare` for a case."""
        arguments = list(self._prepare(*case.values())) if self._prepare else case.values()
        return arguments, self._options | {"chunk": case.chunk, "schedule": case.schedule, "shapes": case.shapes}

    def _outcome(self, case: Case) -> Exception | None:
        """What comparing a case raises, if anything. Past the deadline new cases pass, which ends the shrinking."""
        if case not in self._outcomes:
            if self._deadline and time.monotonic() > self._deadline:
                return None
            self._outcomes[case] = None
            try:
                arguments, options = self._call(case)
                compare(self._kernel, arguments, **options)
            except (ShapeError, BoundsError) as error:
                self._outcomes[case] = error.with_traceback(None)
            except Exception as error:
                self._outcomes[case] = error
                self._deadline = self._deadline or time.monotonic() + _SHRINKING_SECONDS
        return self._outcomes[case]

    def report(self) -> Report:
        """The counts of calls. It raises if one failed, or if all were refused."""
        if self._smallest and (failure := self._outcomes[self._smallest]):
            if not isinstance(failure, Mismatch):
                shown = [getattr(x, "shape", x) for x in self._smallest.arguments]
                failure.add_note(f"This was with arguments of the shapes and values {shown}.")
                raise failure
            arguments, options = self._call(self._smallest)
            raise Mismatch(failure.message, script_of(self._kernel, arguments, self._smallest.arguments, options))
        refusals = [error for error in self._outcomes.values() if isinstance(error, Error)]
        if len(refusals) == len(self._outcomes):
            message = f"all {len(refusals)} random calls were refused, the first because {refusals[0].message}"
            remedy = "Give a signature with extents that fit, or a function that prepares the arguments."
            raise ShapeError(message, refusals[0].at, remedy)
        return Report(len(self._outcomes) - len(refusals), len(refusals))
