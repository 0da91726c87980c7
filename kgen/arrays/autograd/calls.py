"""A kernel call as a step of a history. Its gradient comes from the kernel's own rule, or else from the compiler."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from kgen.arrays.array import Array, asarray
from kgen.arrays.autograd.backward import check_writable, gathered, overwritten
from kgen.arrays.autograd.history import Edge, Origin, Piece, Step, edge_of, no_grad
from kgen.arrays.kernels import Kernel
from kgen.arrays.storage import Storage
from kgen.compiler.frontend import Trace
from kgen.compiler.gradients import differentiate
from kgen.errors import CompileError, ShapeError
from kgen.ir.nodes import walk
from kgen.ir.pointwise import storage_type
from kgen.ir.tensor import Function
from kgen.ir.types import DType
from kgen.runtime.backends.context import DeviceContext
from kgen.runtime.backends.pool import Allocation
from kgen.runtime.launch.traces import Traced
from kgen.runtime.layout import Layout, layout_of

Positions = tuple[int, ...]


def record_call(kernel: Kernel, traced: Traced, args: Sequence[Any], constants: dict[str, Any]) -> Any:
    """Calls `kernel`, and gives a history to the floats that it returns or writes."""
    edges = {n: edge for n in traced.tensors if type(args[n]) is Array and (edge := edge_of(args[n]))}
    written = [n for n in traced.written if traced.function.params[n].dtype.kind == "f"]  # type: ignore[union-attr]
    for n in written:
        if type(args[n]) is not Array:
            message = f"{traced.function.name} writes to {traced.names[n]}, a NumPy array, which cannot have a gradient"
            raise ShapeError(message, traced.function.at, "Pass a kg.Array, or call it inside `with kg.no_grad():`.")
        check_writable(args[n])
    with no_grad():
        device, args = args[next(iter(edges))].device, list(args)
        for n in traced.tensors:
            if type(args[n]) is not Array and n not in traced.written:
                is_index = traced.names[n] in traced.trace.index_only
                args[n] = asarray(args[n], traced.function.params[n].dtype if is_index else None, device)  # type: ignore[union-attr]
        step = (_RuleCall if kernel._rule else _DerivedCall)(kernel, traced, edges, args, constants)
        returned = kernel(*args, **constants)
        results = (returned,) if traced.trace.single else returned or ()
        step.finish(results, [args[n] for n in written])
    for position, result in enumerate(results):
        if result.dtype.kind == "f" and traced.function.returns[position] in traced.function.made:
            result._stored().origin = Origin(step, position)
    for position, n in enumerate(written, len(results)):
        overwritten(args[n], Edge(Origin(step, position), step.layouts[position]))
    return returned


class _Call(Step):
    def __init__(self, kernel: Kernel, traced: Traced, edges: dict[int, Edge], args: list[Any]) -> None:
        super().__init__()
        self.kernel, self.traced, self.edges = kernel, traced, edges
        self.layouts: list[Layout] = []
        """Those of the results, and then of the written floats."""
        self._saved: list[Any] | None = args
        self._versions = [(n, args[n]._stored().version) for n in traced.tensors if type(args[n]) is Array]

    def finish(self, results: Sequence[Array], written: Sequence[Array]) -> None:
        self.layouts = [result._layout for result in results]
        self.layouts += [layout_of(array.device, array.dtype, array.shape) for array in written]

    def saved(self) -> list[Any]:
        function = self.traced.function
        if self._saved is None:
            message = f"backward has already run through {function.name}, and has freed what that needs"
            raise ShapeError(message, remedy="Compute it again, or pass retain_graph=True to the earlier backward.")
        for n, version in self._versions:
            if self._saved[n]._stored().version != version:
                what = f"its argument {self.traced.names[n]}, {self._saved[n].dtype}{list(self._saved[n].shape)}"
                message = f"the gradient of {function.name} needs {what}, which has been overwritten"
                raise ShapeError(message, function.at, "Write to a copy of it, or call backward first.")
        return self._saved

    def release(self) -> None:
        self._saved = None


class _DerivedCall(_Call):
    def __init__(self, kernel: Kernel, traced: Traced, edges: dict[int, Edge], args: list[Any], _: object) -> None:
        floats = tuple(n for n, tensor in enumerate(traced.function.returns) if tensor.dtype.kind == "f")
        try:
            derived = _derived(kernel, traced, tuple(edges), floats)
            kept = [derived.stand_in(arg._layout) if n in derived.unread else arg for n, arg in enumerate(args)]
        except CompileError:
            # Only a backward pass that comes this way has cause to fail.
            kept = args
        super().__init__(kernel, traced, edges, kept)

    def pull(self, pieces: dict[int, list[Piece]]) -> list[Piece]:
        seeded = tuple(n for n in sorted(pieces) if n < len(self.traced.function.returns))
        derived = _derived(self.kernel, self.traced, tuple(self.edges), seeded)
        gradients = derived(*self.saved(), *(gathered(self.layouts[n], pieces[n])[0] for n in seeded))
        return [Piece(edge, gradient, True) for edge, gradient in zip(self.edges.values(), gradients, strict=True)]


class _RuleCall(_Call):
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

    def pull(self, pieces: dict[int, list[Piece]]) -> list[Piece]:
        assert self._rule is not None
        args, function = self.saved(), self.traced.function
        seeds = [gathered(at, pieces.get(n, ()))[0] for n, at in enumerate(self.layouts) if at.dtype.kind == "f"]
        given = self._rule(*seeds, *self._results, *args, **self._constants)
        gradients = list(given) if isinstance(given, tuple | list) else [given]
        what = f"the backward rule of {function.name}"
        if len(gradients) > len(args):
            raise ShapeError(f"{what} returned {len(gradients)} gradients for {len(args)} arguments", function.at)
        found = []
        for n, edge in self.edges.items():
            gradient, name = gradients[n] if n < len(gradients) else None, self.traced.names[n]
            if gradient is None:
                remedy = f"Return one in the place of {name}, or pass {name}.detach()."
                raise ShapeError(f"{what} returned no gradient for {name}, which requires one", function.at, remedy)
            gradient = asarray(gradient, edge.layout.dtype, edge.layout.device)
            if gradient.shape != edge.layout.shape:
                shapes = f"{gradient.shape} for {name}, whose shape is {edge.layout.shape}"
                raise ShapeError(f"{what} returned a gradient of shape {shapes}", function.at)
            found.append(Piece(edge, gradient.detach()))
        return found


def derive(traced: Traced, wanted: Sequence[int], seeded: Sequence[int]) -> Function:
    """As `differentiate`, but refuses a trace whose function alone would give a wrong gradient."""
    function, name = traced.function, traced.function.name
    for inner in traced.trace.inlined:
        if isinstance(inner, Kernel) and inner._rule:
            message = f"the gradient of {name} cannot be derived: it calls {inner!r}, whose rule cannot be inlined"
            raise CompileError(message, function.at, f"Give it a rule with @{name}.backward, or call the two apart.")
    return differentiate(function, wanted, seeded)


class _Derived(Kernel):
    """The backward kernel of one trace. It has a function of the tensor IR, and no source."""

    def __init__(self, forward: Kernel, traced: Traced, wanted: Positions, seeded: Positions) -> None:
        function = derive(traced, wanted, seeded)

        def backward(*_: Any) -> None: ...

        backward.__name__ = function.name
        super().__init__(backward, forward._shapes)
        self._traced = Traced(Trace(function, traced.trace.pinned, False, frozenset(), frozenset(), lambda: True))
        self._parameters.positional = self._traced.names
        read = {node.attrs["tensor"] for node in walk(function.body) if node.op == "load"}
        self.unread = {n for n in traced.tensors if function.params[n] not in read}
        """The arguments of which it needs only the shape."""
        self._blanks: dict[tuple[DeviceContext | None, DType], Storage] = {}

    def _trace(self, *_: Any) -> Traced:
        return self._traced

    def stand_in(self, layout: Layout) -> Array:
        """An array of this shape that holds no memory."""
        link = layout.device._context
        if (blank := self._blanks.get((link, layout.dtype))) is None:
            handle = link.flag if link else np.zeros(1, storage_type(layout.dtype))
            blank = self._blanks[link, layout.dtype] = Storage(Allocation(handle))
        return Array(blank, layout if link else layout.view(layout.shape, [0] * len(layout.shape), 0))


def _derived(kernel: Kernel, traced: Traced, wanted: Positions, seeded: Positions) -> _Derived:
    known: dict[tuple[Positions, Positions], _Derived] = traced.backward_kernels
    if (wanted, seeded) not in known:
        known[wanted, seeded] = _Derived(kernel, traced, wanted, seeded)
    return known[wanted, seeded]
