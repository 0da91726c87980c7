"""What a kernel reports while it runs (bad indices, failed asserts and prints), and how that reaches the host.

It all travels in the flag's buffer. The first word is the flag itself, which holds the greatest code of any fault. A
host that gives a FAULT_BASE of DETAILED or more promises that the buffer has FLAG_WORDS of room, and the shader then
writes more:

    PRINT_COUNT     how many lines were printed, those that found no room included
    FIRST_FAULT     the record of the fault that came first
    FIRST_PRINT     a record for each line, in any order

A record has RECORD_WORDS words: its code, the bits of each shown value, and then the position along each axis.
"""

from __future__ import annotations

import string
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from kgen.ir.types import DType

DETAILED = 2**30
"""The least FAULT_BASE by which a host asks for records."""
MOST_WORDS = 31
"""The words that one report may show, its position included."""
MOST_PRINTS = 1024
"""The lines that one call prints. The rest are only counted."""
RECORD_WORDS = 1 + MOST_WORDS
PRINT_COUNT, FIRST_FAULT = 1, 2
FIRST_PRINT = FIRST_FAULT + RECORD_WORDS
FLAG_WORDS = FIRST_PRINT + MOST_PRINTS * RECORD_WORDS

Kind = Literal["bounds", "assert", "print"]
_FORMATS = {"f32": "f", "i32": "i", "u32": "I", "i64": "q", "bool": "?3x"}


def words_of(dtype: DType) -> int:
    """How many words a shown value of a carrier type takes."""
    return max(dtype.itemsize // 4, 1)


@dataclass(frozen=True, slots=True)
class Report:
    """How to put a record into words: `template` is formatted with values of `types`, and `axes` name the position."""

    kind: Kind
    template: str
    types: tuple[DType, ...]
    axes: tuple[str, ...]

    @property
    def is_readable(self) -> bool:
        """Whether a record can hold all of this report, and the template names no field but its values."""
        try:
            fields = {field for _, field, _, _ in string.Formatter().parse(self.template)}
        except ValueError:
            return False
        fits = sum(map(words_of, self.types)) + len(self.axes) <= MOST_WORDS
        return fits and fields <= {None, *map(str, range(len(self.types)))}

    def decode(self, record: bytes) -> tuple[Sequence[Any], Sequence[int]]:
        """The shown values and the position in a record."""
        form = "<4x" + "".join(_FORMATS[dtype.name] for dtype in self.types) + "i" * len(self.axes)
        fields = struct.unpack_from(form, record)
        return fields[: len(self.types)], fields[len(self.types) :]

    def spell(self, values: Sequence[Any], position: Sequence[int]) -> str:
        """The line of a print, or the message of an error."""
        text = self.template.format(*(_Shortest(x) if isinstance(x, float) else x for x in values))
        place = ", ".join(f"{name}={index}" for name, index in zip(self.axes, position, strict=False))
        if not place:
            return text
        return f"[{place}] {text}" if self.kind == "print" else f"{text}, at {place}"


class _Shortest(float):
    """An f32 that is shown with the fewest digits that tell it from its neighbours, unless a format says otherwise."""

    def __format__(self, form: str) -> str:
        return float.__format__(self, form) if form else str(np.float32(self))


def bounds_template(tensor: str) -> str:
    """The template for a bad index. It shows the index, the dimension and the extent."""
    name = tensor.replace("{", "{{").replace("}", "}}")
    return f"index {{0}} is outside dimension {{1}} of {name}, whose extent is {{2}}"


def show_lines(lines: Iterable[tuple[int, Sequence[int], str]], count: int) -> None:
    """Prints a call's lines, each given as its statement's number, its position and its text. `count` were asked for.

    They go by statement and then by position, so that every device gives the same order.
    """
    texts = [text for _, _, text in sorted(lines, key=lambda line: (line[0], tuple(line[1])))]
    if count > len(texts):
        texts.append(f"... and {count - len(texts):,} more. kg.debug_print shows {MOST_PRINTS:,} lines for each call.")
    if texts:
        print("\n".join(texts))
