"""A vendor's compiler, in a process of its own that believes it has that vendor's card.

Mesa's drivers open a card that a preloaded library pretends to be. Nothing runs on it, but its compiler is real.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from kgen.ir.target import Target
from kgen.ir.thread import Printed

_LIBRARIES = "usr/lib/x86_64-linux-gnu"


class Driver(NamedTuple):
    """One of Mesa's drivers, the library that pretends to be its card, and the variable that tells it which card."""

    name: str
    shim: str
    variable: str


_RADV = Driver("radeon", "libamdgpu_noop_drm_shim.so", "AMDGPU_GPU_ID")
_ANV = Driver("intel", "libi915_shim.so", "I915_DEVICE_ID")
_TURNIP = Driver("freedreno", "libfreedreno_noop_drm_shim.so", "FD_GPU_ID")
_HONEYKRISP = Driver("asahi", "libasahi_noop_drm_shim.so", "AGX_GPU_ID")


class Card(NamedTuple):
    """A GPU to pretend to be. `least_waves` is how many a product must keep resident, where the driver tells."""

    driver: Driver
    model: str
    least_waves: int = 0


CARDS = {
    "vega": Card(_RADV, "vega10", 2),
    "rdna2": Card(_RADV, "navi21", 4),
    "rdna3": Card(_RADV, "navi31", 4),
    "rdna4": Card(_RADV, "gfx1201", 4),
    "xe": Card(_ANV, "9a49"),
    "arc": Card(_ANV, "56a0"),
    "xe2": Card(_ANV, "e20b"),
    "a630": Card(_TURNIP, "630", 4),
    "a740": Card(_TURNIP, "740", 4),
    "m1": Card(_HONEYKRISP, ""),
}


class Report(NamedTuple):
    """What a compiler made of one shader. With a `failure`, the figures mean nothing."""

    seconds: float = 0
    registers: int | None = None
    spills: int = 0
    waves: int | None = None
    failure: str = ""


def mesa_folder() -> Path | None:
    """Gives the folder into which the `install` script unpacked Mesa, if KGEN_MESA names one."""
    folder = Path(os.environ.get("KGEN_MESA", ""))
    return folder if (folder / _LIBRARIES / _ANV.shim).exists() else None


class Compiler:
    """The compiler of one card. With `robust`, it adds the checks of every access that a browser asks for."""

    def __init__(self, card: Card, robust: bool) -> None:
        self._card, self._robust = card, robust
        self._complaints = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.target: Target = self._start()
        """What kgen would compile for on that card, if its probes passed."""

    def _start(self) -> Any:
        folder, driver = mesa_folder(), self._card.driver
        assert folder is not None
        libraries = folder / _LIBRARIES
        # The drivers need a newer C library than the system may have, so Python runs under their own loader.
        loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, "--preload", libraries / driver.shim]
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"} | {
            driver.variable: self._card.model,
            "VK_DRIVER_FILES": str(next(folder.glob(f"usr/share/vulkan/icd.d/{driver.name}_icd*.json"))),
            "VK_LOADER_LAYERS_DISABLE": "~all~",
            "NODEVICE_SELECT": "1",
            "MESA_SHADER_CACHE_DISABLE": "true",
        }
        environment["VK_ICD_FILENAMES"] = environment["VK_DRIVER_FILES"]
        self._process = subprocess.Popen(
            [*loader, sys.executable, "-m", "benchmarks.vendors.worker"],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._complaints,
        )
        try:
            return self._ask(self._robust)
        except EOFError:
            self._process.communicate()
            self._complaints.seek(0)
            raise RuntimeError(f"{driver.name} does not start:\n{self._complaints.read()}") from None

    def _ask(self, question: object) -> Any:
        assert self._process.stdin and self._process.stdout
        pickle.dump(question, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def compile(self, shader: Printed) -> Report:
        """Compiles a shader. A compiler that crashes or runs out of time is started again."""
        try:
            report: Report = self._ask(shader)
        except EOFError:
            self._process.communicate()
            status = self._process.returncode
            self._start()
            return Report(failure="timed out" if status == -signal.SIGPROF else f"crashed with status {status}")
        return report

    def close(self) -> None:
        self._process.communicate()
        self._complaints.close()
