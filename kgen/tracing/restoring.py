"""Takes containers back to how they were before a recording that must leave no trace."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

import numpy as np


def of_keys(mapping: dict[Any, Any]) -> Callable[[], None]:
    """Gives what drops the keys that a dict gains from now on."""
    keys = set(mapping)
    native: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict

    def restore() -> None:
        for key in [key for key in mapping if key not in keys]:
            native.__delitem__(mapping, key)

    return restore


def of_length(items: list[Any]) -> Callable[[], None]:
    """Gives what takes a list back to its present length. Its items are for their places to put back."""
    length = len(items)

    def restore() -> None:
        list.__setitem__(items, slice(length, None), [None] * (length - len(items)))

    return restore


def refill(container: Any, members: list[Any]) -> None:
    """Gives a set or a deque these members, and no others."""
    container.clear()
    (container.extend if isinstance(container, deque) else container.update)(members)


def refill_numpy(array: Any, shape: tuple[int, ...], dtype: np.dtype[Any], elements: bytes) -> None:
    """Puts the bytes of its elements back into a NumPy array."""
    if isinstance(array, np.ndarray) and array.flags.writeable and (array.shape, array.dtype) == (shape, dtype):
        np.asarray(array)[...] = np.frombuffer(elements, dtype).reshape(shape)
