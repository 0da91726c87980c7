"""Changes to one sample on the host. Images have their height and width last."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from kgen.arrays.conversion import Host, as_host
from kgen.errors import CallArgumentError, ShapeError
from kgen.ops.arguments import integers, number, probability
from kgen.ops.random import next_stream

batch_generator: ContextVar[np.random.Generator | None] = ContextVar("batch_generator", default=None)
"""The random numbers of the batch being made. A loader sets it, so that its seed decides the transforms too."""

_PADDING_MODES = ("constant", "edge", "reflect", "symmetric")


def _generator() -> np.random.Generator:
    """The random numbers of the current batch, or outside a loader, new ones from the default stream."""
    return batch_generator.get() or np.random.default_rng(next_stream())


def _image(value: Any, transform: object) -> Host:
    """A sample as an image on the host, which `transform` is about to change."""
    image = as_host(value, "the image")
    if image.ndim < 2:
        raise ShapeError(f"{type(transform).__name__} takes an image of [..., height, width], not {image.shape}")
    return image


class Compose:
    """Applies functions of one sample in turn."""

    def __init__(self, transforms: Iterable[Callable[[Any], Any]]) -> None:
        self.transforms = list(transforms)

    def __call__(self, sample: Any) -> Any:
        for transform in self.transforms:
            sample = transform(sample)
        return sample


class RandomCrop:
    """Pads an image `[..., height, width]`, and then cuts out a part of `size` at a random place.

    `padding` is one number, or (left and right, top and bottom), or (left, top, right, bottom). `padding_mode` is as in
    `np.pad`, and `fill` is the value for its mode "constant".
    """

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = None,
        *,
        fill: float = 0,
        padding_mode: str = "constant",
    ) -> None:
        sizes, margins = integers(size, "size"), integers(0 if padding is None else padding, "padding")
        if len(sizes) not in (1, 2) or min(sizes) < 1:
            raise CallArgumentError(f"size must be one or two positive integers, not {size}")
        if len(margins) not in (1, 2, 4) or min(margins) < 0:
            raise CallArgumentError(f"padding must be one, two or four integers of at least 0, not {padding}")
        if padding_mode not in _PADDING_MODES:
            raise CallArgumentError(f"padding_mode must be one of {', '.join(_PADDING_MODES)}, not {padding_mode!r}")
        # Short forms are repeated, to two sizes and four margins.
        self.size, self.padding = sizes * (2 // len(sizes)), margins * (4 // len(margins))
        self._how: dict[str, Any] = {"mode": padding_mode}
        if padding_mode == "constant":
            self._how["constant_values"] = number(fill, "fill")

    def __call__(self, image: Any) -> Host:
        padded = _image(image, self)
        left, top, right, bottom = self.padding
        height, width = self.size
        if any(self.padding):
            padded = np.pad(padded, [(0, 0)] * (padded.ndim - 2) + [(top, bottom), (left, right)], **self._how)
        if padded.shape[-2] < height or padded.shape[-1] < width:
            raise ShapeError(f"a crop of {self.size} does not fit an image of {padded.shape[-2:]}, with its padding")
        y, x = _generator().integers([padded.shape[-2] - height + 1, padded.shape[-1] - width + 1])
        return padded[..., y : y + height, x : x + width]


class RandomHorizontalFlip:
    """Mirrors an image from left to right, with the probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = probability(p, "p")

    def __call__(self, image: Any) -> Host:
        plain = _image(image, self)
        return plain[..., ::-1] if _generator().random() < self.p else plain
