"""How many workgroups one multiprocessor of an NVIDIA GPU holds at a time, and what stops it from holding more."""

from __future__ import annotations

import re
from typing import NamedTuple

from kgen.ir.types import divide_up, round_up

_WARP = 32
"""The threads in a warp, which is NVIDIA's subgroup."""
_REGISTER_FILE, _REGISTER_UNIT = 65536, 256
"""The registers of a multiprocessor, and how many are handed out at a time."""


class Architecture(NamedTuple):
    """What one multiprocessor of a generation of NVIDIA GPUs can hold."""

    max_warps: int
    max_groups: int
    shared_bytes: int


ARCHITECTURES = {
    "sm_70": Architecture(64, 32, 96 << 10),
    "sm_75": Architecture(32, 16, 64 << 10),
    "sm_80": Architecture(64, 32, 164 << 10),
    "sm_86": Architecture(48, 16, 100 << 10),
    "sm_89": Architecture(48, 24, 100 << 10),
    "sm_90": Architecture(64, 32, 228 << 10),
}
_CARDS = {
    "sm_90": r"G?H(20|100|200|800)",
    "sm_89": r"GeForce RTX 40[5-9]0|L(4|20|40S?)|Ada",
    "sm_80": r"A(30|100|800)",
    "sm_86": r"GeForce RTX 30[5-9]0|A(2|10G?|16|40)|RTX A\d+",
    "sm_75": r"GeForce RTX 20[678]0|GTX 16[3-6]0|T4|TITAN RTX|Quadro RTX \d+",
    "sm_70": r"V100S?|GV100|TITAN V",
}
"""Neither API reports the architecture, so it is told from the card's name."""


class Occupancy(NamedTuple):
    """The workgroups that a multiprocessor holds, the share of its warps that they fill, and what limits them."""

    groups: int
    share: float
    limiters: tuple[str, ...]


def architecture_of(card: str) -> str | None:
    """Gives the architecture of a card by its name, such as "sm_90", or None if it is unknown."""
    if not re.search(r"NVIDIA|Tesla|GeForce|Quadro|TITAN", card):
        return None
    return next((name for name, pattern in _CARDS.items() if re.search(rf"\b({pattern})\b", card)), None)


def occupancy(architecture: str, threads: int, registers: int, shared_bytes: int) -> Occupancy:
    """The occupancy of a shader. `registers` are those of a thread, and `shared_bytes` those of a workgroup."""
    limits, warps = ARCHITECTURES[architecture], divide_up(threads, _WARP)
    terms = {"warps": limits.max_warps // warps}
    if registers:
        terms["registers"] = _REGISTER_FILE // round_up(registers * threads, _REGISTER_UNIT)
    if shared_bytes:
        terms["shared memory"] = limits.shared_bytes // shared_bytes
    terms["workgroups"] = limits.max_groups
    groups = min(terms.values())
    return Occupancy(groups, groups * warps / limits.max_warps, tuple(name for name in terms if terms[name] == groups))
