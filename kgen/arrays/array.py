"""Arrays that stay on a device."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from kgen.arrays import conversion
from kgen.arrays.autograd.history import is_recorded, no_grad, tracking
from kgen.arrays.conversion import Host
from kgen.arrays.deferred import DeferredWork
from kgen.arrays.methods import Methods, library
from kgen.arrays.storage import Storage
from kgen.arrays.tracer import refuse_read_back, tracer
from kgen.errors import Error, ShapeError
from kgen.ir.pointwise import storage_type
from kgen.ir.types import DType, bf16
from kgen.runtime import discovery
from kgen.runtime.backends.pool import Allocation
from kgen.runtime.device import Device
from kgen.runtime.layout import (
    Layout,
    Shape,
    ViewKind,
    check_fits,
    is_basic,
    layout_of,
    rearranged,
    resolve_shape,
    sliced,
)
from kgen.runtime.symbolic import as_extent
from kgen.source import located

if TYPE_CHECKING:
    from kgen.arrays.autograd.backward import Leaf

_SPARSEST_READ = 1 << 20
"""A view whose elements are spread over this many more bytes than they fill is gathered on the device first."""
_DLPACK_CPU = 1, 0
"""The device type and number by which DLPack names the host."""


class Array(Methods):
    """A tensor that lives on a device. `kg.asarray` makes one, and so does a kernel or an op that is called on one.

    It has NumPy's operators and indexing. Slices, `.T` and most reshapes are views, which share its memory. Work on it
    is queued, and only a read, such as `numpy`, waits for the device.
    """

    __slots__ = ("__weakref__", "_is_detached", "_layout", "_pending", "_storage")

    def __init__(self, storage: Storage, layout: Layout, is_detached: bool = False) -> None:
        self._layout, self._is_detached = layout, is_detached
        self._storage: Storage | None = storage
        """None while the array is deferred."""
        self._pending: DeferredWork | None = None

    def _stored(self) -> Storage:
        """Gives the storage of the array. If the array is deferred, this launches its work first."""
        if pending := self._pending:
            self._storage = pending.launch()
            self._pending = None
        assert self._storage is not None
        return self._storage

    @property
    def shape(self) -> Shape:
        """The extent of each dimension, as a tuple."""
        return self._layout.shape

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self._layout.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._layout.size

    @property
    def itemsize(self) -> int:
        """The bytes that one element takes."""
        return self._layout.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes that all the elements take: `size * itemsize`."""
        return self._layout.size * self._layout.dtype.itemsize

    @property
    def dtype(self) -> DType:
        """The type of the elements, such as `kg.f32`."""
        return self._layout.dtype

    @property
    def device(self) -> Device:
        """The device that holds the array."""
        return self._layout.device

    @property
    def T(self) -> Array:
        """A view with the dimensions reversed."""
        return view(self, "permute", tuple(range(self.ndim)[::-1]))

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow through this array. Setting it on a leaf freezes or thaws that."""
        if (pending := self._pending) and pending.work:
            return pending.is_tracked
        return self._stored().origin is not None and not self._is_detached

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        _autograd().set_requires_grad(self, bool(wanted))

    @property
    def _leaf(self) -> Leaf | None:
        return self._storage.leaf if self._storage else None

    @property
    def is_leaf(self) -> bool:
        """Whether backward passes end here, since it was not computed from an array that requires a gradient."""
        return not self.requires_grad or self._leaf is not None

    @property
    def grad(self) -> Array | None:
        """The gradient that `backward` calls have added up for a leaf, or else None. It may be assigned."""
        leaf = self._leaf
        return leaf.grad_of(self._layout) if leaf and not self._is_detached else None

    @grad.setter
    def grad(self, value: Any) -> None:
        _autograd().set_grad(self, value)

    def backward(self, gradient: Any = None, retain_graph: bool = False) -> None:
        """Runs the backward pass from this array, and adds to the `.grad` of the leaves that it was computed from.

        An array of several elements needs the `gradient` of a loss with respect to it. What the pass needs is freed as
        it goes, unless `retain_graph` keeps that for another. The call does not wait for the device.
        """
        try:
            _autograd().backward(self, gradient, retain_graph)
        except Error as error:
            raise located(error) from None

    def detach(self) -> Array:
        """A view through which no gradient flows."""
        return Array(self._stored(), self._layout, True)

    def reshape(self, *shape: Any) -> Array:
        """A view where the strides allow one, else a copy. One extent may be -1."""
        try:
            wanted = resolve_shape(self._layout, shape[0] if len(shape) == 1 and _is_sequence(shape[0]) else shape)
        except Error as error:
            raise located(error) from None
        return view(self, "reshape", wanted)

    def ravel(self) -> Array:
        """The elements as a vector: a view where the strides allow one."""
        return view(self, "reshape", (self.size,))

    def flatten(self) -> Array:
        """A copy of the elements, as a vector."""
        return self.copy().ravel()

    def copy(self) -> Array:
        """A row-major copy, made on the device."""
        from kgen.arrays.copies import copy_of

        return copy_of(self)

    def __getitem__(self, index: object) -> Array:
        try:
            return view(self, "index", index) if is_basic(index) else library.getitem(self, index)
        except Error as error:
            raise located(error) from None

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def numpy(self) -> Host:
        """A copy on the host. Waits for the device, and raises what its kernels found wrong."""
        return conversion.from_elements(download(self), self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Host:
        if copy is False:
            raise ShapeError("a kg.Array cannot become a NumPy array without a copy")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """A DLPack capsule of a copy on the host, for `torch.from_dlpack` and its like."""
        from kgen.arrays.interop.dlpack import capsule_of

        if copy is False:
            raise BufferError("a kg.Array cannot be exported without a copy")
        return capsule_of(download(self), self.dtype == bf16, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def item(self) -> Any:
        """The only element, as a Python number. Waits for the device."""
        if self.size != 1:
            raise ShapeError(f"an array of shape {self.shape} is not one number")
        return self.numpy().item()

    def tolist(self) -> Any:
        """The elements as nested lists. Waits for the device."""
        return self.numpy().tolist()

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError("only an integer array with no dimensions is an integer")
        return int(self)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __copy__(self) -> Array:
        return self.copy()

    def __deepcopy__(self, _: object) -> Array:
        return parameter_like(self) if self.requires_grad or is_parameter(self) else self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the elements, which are unpickled onto the default device."""
        if is_parameter(self) and not self.requires_grad:
            return asarray, (self.numpy(), self.dtype, None, True), (None, {"requires_grad": False})
        return asarray, (self.numpy(), self.dtype, None, self.requires_grad)


def _is_sequence(shape: Any) -> bool:
    return isinstance(shape, tuple | list) or (not isinstance(shape, int) and np.ndim(shape) > 0)


def is_parameter(value: Any) -> bool:
    """Whether it is an Array that was made with `requires_grad`, frozen since or not. A view of one is not."""
    if not isinstance(value, Array) or value._is_detached or value._pending:
        return False
    leaf = value._stored().leaf
    return leaf is not None and leaf.is_whole and leaf.layout is value._layout


def parameter_like(old: Array, dtype: DType | None = None, device: Device | None = None) -> Array:
    """Copies a parameter. The copy keeps its own gradient, and is frozen if `old` is."""
    new = _new_leaf(old, dtype or old.dtype, device or old.device)
    new.requires_grad = old.requires_grad
    return new


def _frozen(elements: Host, dtype: DType) -> Array:
    """Makes a frozen parameter. Pickles of version 0.1 call it."""
    array = asarray(elements, dtype, requires_grad=True)
    array.requires_grad = False
    return array


@functools.cache
def _autograd() -> ModuleType:
    """The module of the backward pass. It is imported late, since it needs this one."""
    from kgen.arrays.autograd import backward

    return backward


def deferred_array(pending: DeferredWork, layout: Layout) -> Array:
    """Makes an array whose elements `pending` will compute."""
    array = Array.__new__(Array)
    array._storage, array._layout, array._pending, array._is_detached = None, layout, pending, False
    return array


def view(array: Array, kind: ViewKind, how: Any) -> Array:
    """Gives a view of `array`. `how` is a basic index, a tuple that orders the dimensions, or a shape.

    A reshape that the strides do not allow is a view of a copy.
    """
    layout = sliced(array._layout, how) if kind == "index" else rearranged(array._layout, kind, how)
    if layout is None:
        return view(array.copy(), kind, how)
    storage = array._stored()
    return Array(storage, layout, array._is_detached or (storage.origin is not None and not tracking.get()))


def allocate(device: Device, dtype: DType, shape: Shape) -> Array:
    """Makes a row-major array with any content."""
    check_fits(device, dtype, shape, "the result")
    layout = layout_of(device, dtype, tuple(map(as_extent, shape)))
    if active := tracer.get():
        return active.allocate(layout)
    if context := device._context:
        with context.lock:
            storage = Storage(context.pool.take(context.pool.shelf(layout.size * dtype.itemsize)))
        return Array(storage, layout)
    return adopt(np.empty(shape, storage_type(dtype)), layout)


def asarray(x: Any, dtype: Any = None, device: Device | str | None = None, requires_grad: bool = False) -> Array:
    """Copies `x` to a device, and gives a `kg.Array`.

    `x` may be a NumPy array, nested lists, a number or another library's tensor on the CPU. `dtype` converts it, and
    with no `device` it goes to the default one. A `kg.Array` is converted or moved, or returned as it is if it already
    fits. With `requires_grad`, the result is always a new array, and `backward` adds to its `.grad`.
    """
    wanted = None if dtype is None else conversion.as_dtype(dtype)
    place = None if device is None else discovery.device(device)
    if isinstance(x, Array):
        return (_new_leaf if requires_grad else _converted)(x, wanted or x.dtype, place or x.device)
    what = "the argument of kg.asarray"
    host = conversion.as_host(x, what)
    kept = wanted or conversion.argument_type(host.dtype, what)
    elements = conversion.to_elements(host, kept, what)
    if wanted is None and not isinstance(x, list | tuple | range | int | float):
        conversion.warn_if_narrowed(host, kept, what)
    array = upload(elements, layout_of(place or discovery.current_device(), kept, host.shape), what)
    if requires_grad:
        _autograd().make_leaf(array)
    return array


def _new_leaf(source: Array, dtype: DType, device: Device) -> Array:
    """Makes a copy of `source` that keeps its own gradient."""
    with no_grad():
        array = _converted(source, dtype, device)
        array = array.copy() if array._stored() is source._stored() else array
    _autograd().make_leaf(array)
    return array


def _converted(array: Array, dtype: DType, device: Device) -> Array:
    """Gives `array` in this type and on this device. It is copied only if it must be."""
    from kgen.arrays.copies import copy_of

    layout = array._layout
    if device._context is not array.device._context:
        moved = asarray(array.numpy(), dtype, device)
        if is_recorded([array]):
            _autograd().transferred(array, moved)
        return moved
    if device is not array.device:
        check_fits(device, array.dtype, array.shape, "the array")
        layout = layout_of(device, layout.dtype, layout.shape, layout.strides, layout.offset)
        array = Array(array._stored(), layout, array._is_detached)
    return array if dtype == array.dtype else copy_of(array, dtype)


def upload(elements: Host, layout: Layout, what: str) -> Array:
    """Makes a row-major array that holds a copy of `elements`. `what` names it in errors."""
    check_fits(layout.device, layout.dtype, layout.shape, what)
    if active := tracer.get():
        return active.upload(elements, layout)
    if context := layout.device._context:
        data = np.ascontiguousarray(elements).reshape(-1).view(np.uint8)
        storage = Storage(context.upload(data))
        return Array(storage, layout)
    return adopt(elements.copy(order="C"), layout)


def adopt(elements: Host, layout: Layout) -> Array:
    """Wraps row-major elements, which nothing else may hold, as an array of the CPU device."""
    storage = Storage(Allocation(elements.reshape(-1)))
    return Array(storage, layout)


def host_view(array: Array) -> Host:
    """Gives a NumPy view of the elements of an array of the CPU device."""
    return array._layout.over(array._stored().allocation.handle)


def download(array: Array) -> Host:
    """Gives a row-major NumPy copy of the stored elements. It waits for the device."""
    layout, context = array._layout, array.device._context
    refuse_read_back()
    if context is None:
        return host_view(array).copy(order="C")
    first, end = layout.reach
    itemsize = layout.dtype.itemsize
    if (end - first - 2 * layout.size) * itemsize > _SPARSEST_READ:
        return download(array.detach().copy())
    elements = np.empty(layout.shape if layout.is_dense else end - first, storage_type(layout.dtype))
    context.read(array._stored().allocation, first * itemsize, elements.reshape(-1).view(np.uint8))
    return elements if layout.is_dense else layout.over(elements, first).copy(order="C")
