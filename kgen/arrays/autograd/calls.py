"""A kernel call as a step of a history. Its gradient comes from the kernel's own rule, or else from the compiler."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from kgen.arrays.array import Array, asarray
from kgen.arrays.autograd.backward import check_writable, overwritten, total_gradient
from kgen.arrays.autograd.history import Edge, GradientPiece, HistoryStep, Origin, edge_of, tracking
from kgen.arrays.kernels import Kernel
from kgen.arrays.storage import Storage
from kgen.compiler.frontend import Trace
from kgen.compiler.gradients import differentiate, elect_winners
from kgen.errors import CallGradientError, CompileError, CompileGradientError
from kgen.ir.nodes import walk
from kgen.ir.pointwise import storage_type
from kgen.ir.tensor import Function, Tensor
from kgen.ir.types import DType
from kgen.runtime.backends.context import DeviceContext
from kgen.runtime.backends.pool import Allocation
from kgen.runtime.launch.traces import Traced
from kgen.runtime.layout import Layout, layout_of
from kgen.runtime.scopes import call_with

Positions = tuple[int, ...]


def record_call(kernel: Kernel, traced: Traced, args: Sequence[Any], constants: dict[str, Any]) -> Any:
    """Calls `kernel`, and gives a history to the floats that it returns or writes."""
    edges = {n: edge for n in traced.tensors if type(args[n]) is Array and (edge := edge_of(args[n]))}
    written = [n for n in traced.written if _type_of(traced, n).kind == "f"]
    for n in written:
        if type(args[n]) is not Array:
            message = f"{traced.function.name} writes to {traced.names[n]}, a NumPy array, which cannot have a gradient"
            raise CallGradientError(
                message, traced.function.at, "Pass a kg.Array, or call it inside `with kg.no_grad():`."
            )
        check_writable(args[n])
    origins = {args[n]._stored(): args[n]._stored().origin for n in written}
    step, returned = call_with(tracking, False, _run_as_step, kernel, traced, edges, list(args), constants, written)
    results = _as_tuple(traced, returned)
    for position, result in enumerate(results):
        if result.dtype.kind == "f" and traced.function.returns[position] in traced.function.made:
            result._stored().origin = Origin(step, position)
    for position, n in enumerate(written, len(results)):
        storage = args[n]._stored()
        overwritten(args[n], origins[storage], Edge(Origin(step, position), step.layouts[position]))
        origins[storage] = storage.origin
    return returned


def _run_as_step(
    kernel: Kernel,
    traced: Traced,
    edges: dict[int, Edge],
    args: list[Any],
    constants: dict[str, Any],
    written: list[int],
) -> tuple[_Call, Any]:
    """Calls `kernel` with all its tensors on the device, and gives the step of that call and what it returned."""
    device = args[next(iter(edges))].device
    for n in traced.tensors:
        if type(args[n]) is not Array and n not in traced.written:
            is_index = traced.names[n] in traced.trace.index_only
            args[n] = asarray(args[n], _type_of(traced, n) if is_index else None, device)
    step: _Call
    if kernel._rule:
        step = _RuleCall(kernel, traced, edges, args, constants)
    else:
        step = _DerivedCall(kernel, traced, edges, args)
    elected = None if kernel._rule else _with_elected_winners(kernel, traced)
    returned = elected(*args) if elected else kernel(*args, **constants)
    step.finish(_as_tuple(traced, returned), [args[n] for n in written])
    return step, returned


def _as_tuple(traced: Traced, returned: Any) -> tuple[Array, ...]:
    return (returned,) if traced.trace.single else returned or ()


def _type_of(traced: Traced, position: int) -> DType:
    """The type of a tensor parameter."""
    tensor = traced.function.params[position]
    assert isinstance(tensor, Tensor)
    return tensor.dtype


class _Call(HistoryStep):
    """The step of a kernel call. It saves the arguments that its gradient needs, with their versions."""

    def __init__(self, kernel: Kernel, traced: Traced, edges: dict[int, Edge], args: list[Any]) -> None:
        super().__init__()
        self.kernel, self.traced, self.edges = kernel, traced, edges
        self.layouts: list[Layout] = []
        """The layouts of the results, and then of the written floats."""
        self._saved: list[Any] | None = args
        self._versions = [(n, args[n]._stored().version) for n in traced.tensors if type(args[n]) is Array]

    def finish(self, results: Sequence[Array], written: Sequence[Array]) -> None:
        """Notes what the call gave and wrote."""
        self.layouts = [result._layout for result in results]
        self.layouts += [layout_of(array.device, array.dtype, array.shape) for array in written]

    def saved(self) -> list[Any]:
        """Gives the saved arguments. It raises if they have been freed, or overwritten since the call."""
        function = self.traced.function
        if self._saved is None:
            message = f"backward has already run through {function.name}, and has freed what that needs"
            raise CallGradientError(
                message, remedy="Compute it again, or pass retain_graph=True to the earlier backward."
            )
        for n, version in self._versions:
            if self._saved[n]._stored().version != version:
                what = f"its argument {self.traced.names[n]}, {self._saved[n].dtype}{list(self._saved[n].shape)}"
                message = f"the gradient of {function.name} needs {what}, which has been overwritten"
                raise CallGradientError(message, function.at, "Write to a copy of it, or call backward first.")
        return self._saved

    def release(self) -> None:
        self._saved = None


class _DerivedCall(_Call):
    """A call whose gradient the compiler derives. Of an argument that this does not read, only the shape is saved."""

    def __init__(self, kernel: Kernel, traced: Traced, edges: dict[int, Edge], args: list[Any]) -> None:
        floats = tuple(n for n, tensor in enumerate(traced.function.returns) if tensor.dtype.kind == "f")
        try:
            derived = _derived(kernel, traced, tuple(edges), floats)
            kept = [derived.stand_in(arg._layout) if n in derived.unread else arg for n, arg in enumerate(args)]
        except CompileError:
            # Only a backward pass that comes this way has cause to fail.
            kept = args
        super().__init__(kernel, traced, edges, kept)

    def propagate(self, pieces: dict[int, list[GradientPiece]]) -> list[GradientPiece]:
        seeded = tuple(n for n in sorted(pieces) if n < len(self.traced.function.returns))
        derived = _derived(self.kernel, self.traced, tuple(self.edges), seeded)
        gradients = derived(*self.saved(), *(total_gradient(self.layouts[n], pieces[n])[0] for n in seeded))
        return [
            GradientPiece(edge, gradient, True) for edge, gradient in zip(self.edges.values(), gradients, strict=True)
        ]


class _RuleCall(_Call):
    """A call of a kernel that has its own rule. A written argument is saved as it was before."""

    def __init__(
        self, kernel: Kernel, traced: Traced, edges: dict[int, Edge], args: list[Any], constants: dict[str, Any]
    ) -> None:
        super().__init__(kernel, traced, edges, [a.copy() if n in traced.written else a for n, a in enumerate(args)])
        self._rule, self._constants = kernel._rule, constants
        self._results: list[Array] = []

    def finish(self, results: Sequence[Array], written: Sequence[Array]) -> None:
        super().finish(results, written)
        # The results hold this step. Were it to hold them too, only the garbage collector would free either.
        self._results = [result.copy() for result in results]

    def release(self) -> None:
        super().release()
        self._results = []

    def propagate(self, pieces: dict[int, list[GradientPiece]]) -> list[GradientPiece]:
        assert self._rule is not None
        args, function = self.saved(), self.traced.function
        seeds = [total_gradient(at, pieces.get(n, ()))[0] for n, at in enumerate(self.layouts) if at.dtype.kind == "f"]
        given = self._rule(*seeds, *self._results, *args, **self._constants)
        gradients = list(given) if isinstance(given, tuple | list) else [given]
        what = f"the backward rule of {function.name}"
        if len(gradients) > len(args):
            raise CallGradientError(
                f"{what} returned {len(gradients)} gradients for {len(args)} arguments", function.at
            )
        found = []
        for n, edge in self.edges.items():
            gradient, name = gradients[n] if n < len(gradients) else None, self.traced.names[n]
            if gradient is None:
                remedy = f"Return one in the place of {name}, or pass {name}.detach()."
                raise CallGradientError(
                    f"{what} returned no gradient for {name}, which requires one", function.at, remedy
                )
            gradient = asarray(gradient, edge.layout.dtype, edge.layout.device)
            if gradient.shape != edge.layout.shape:
                shapes = f"{gradient.shape} for {name}, whose shape is {edge.layout.shape}"
                raise CallGradientError(f"{what} returned a gradient of shape {shapes}", function.at)
            found.append(GradientPiece(edge, gradient.detach()))
        return found


def derive(traced: Traced, wanted: Sequence[int], seeded: Sequence[int], op_by_op: bool = False) -> Function:
    """Derives the backward function of a trace, for the `wanted` arguments and the `seeded` results.

    Unlike `differentiate`, this refuses one that has inlined a kernel with a rule.
    """
    function, name = traced.function, traced.function.name
    for inner in traced.trace.inlined:
        if isinstance(inner, Kernel) and inner._rule:
            message = f"the gradient of {name} cannot be derived: it calls {inner!r}, whose rule cannot be inlined"
            raise CompileGradientError(
                message, function.at, f"Give it a rule with @{name}.backward, or call the two apart."
            )
    return differentiate(function, wanted, seeded, op_by_op)


class _IrKernel(Kernel):
    """A kernel that is made from a trace of `forward`. It has one function of the tensor IR, and no source."""

    def __init__(self, forward: Kernel, trace: Trace) -> None:
        def sourceless(*_: Any) -> None: ...

        sourceless.__name__ = trace.function.name
        super().__init__(sourceless, forward._shapes)
        self._traced = Traced(trace)
        self._parameters.positional = self._traced.names

    def _trace(self, *_: Any) -> Traced:
        return self._traced


def _with_elected_winners(kernel: Kernel, traced: Traced) -> Kernel | None:
    """Gives the kernel that a tracked call runs in the place of `kernel`, or None if it needs no other.

    Where several stores may meet, the gradient depends on which one wins. That kernel makes the winner a known one.
    """
    known: dict[str, Kernel | None] = traced.backward_kernels
    if "forward" not in known:
        function, elected = elect_winners(traced.function)
        trace = dataclasses.replace(traced.trace, function=function, is_current=lambda: True)
        known["forward"] = _IrKernel(kernel, trace) if elected else None
    return known["forward"]


class _Derived(_IrKernel):
    """The backward kernel of one trace, for the `wanted` arguments and the `seeded` results."""

    def __init__(self, forward: Kernel, traced: Traced, wanted: Positions, seeded: Positions) -> None:
        function = derive(traced, wanted, seeded, forward._fuses_ops)
        super().__init__(forward, Trace(function, traced.trace.pinned, False, frozenset(), frozenset(), lambda: True))
        read = {node.attrs["tensor"] for node in walk(function.body) if node.op == "load"}
        self.unread = {n for n in traced.tensors if function.params[n] not in read}
        """The arguments of which it needs only the shape."""
        self._blanks: dict[tuple[DeviceContext | None, DType], Storage] = {}

    def stand_in(self, layout: Layout) -> Array:
        """Makes an array of this shape that holds no memory."""
        context = layout.device._context
        if (blank := self._blanks.get((context, layout.dtype))) is None:
            handle = context.flag if context else np.zeros(1, storage_type(layout.dtype))
            blank = self._blanks[context, layout.dtype] = Storage(Allocation(handle))
        return Array(blank, layout if context else layout.view(layout.shape, [0] * len(layout.shape), 0))


def _derived(kernel: Kernel, traced: Traced, wanted: Positions, seeded: Positions) -> _Derived:
    """Gives the backward kernel of a trace, which is made only once."""
    known: dict[tuple[Positions, Positions], _Derived] = traced.backward_kernels
    if (wanted, seeded) not in known:
        known[wanted, seeded] = _Derived(kernel, traced, wanted, seeded)
    return known[wanted, seeded]
