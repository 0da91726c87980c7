"""Keeps a forked child away from the driver that its parent started."""

import ctypes
from contextlib import AbstractContextManager

from kgen.errors import DeviceError


def inherited_driver_error() -> DeviceError:
    return DeviceError(
        "a GPU driver that was started before a fork cannot be used in the child process",
        remedy='Start processes with multiprocessing\'s "spawn" method, or use kg.device("cpu") in them.',
    )


class RefusingLock(AbstractContextManager[None]):
    """A lock that raises. It replaces a device's lock in a child, so that a warm call has nothing to check."""

    def __enter__(self) -> None:
        raise inherited_driver_error()

    def __exit__(self, *_: object) -> None:
        pass


def skip_inherited_exit_handlers() -> None:
    """Keeps a child from running the C exit handlers of its parent.

    NVIDIA's crashes there, and leaves the parent's next wait for the GPU hanging. A handler cannot be withdrawn, but
    the latest runs first, so one that ends the process hides the older ones. Python has shut down by then.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # Only glibc has it. It passes the exit status.
        libc.on_exit(libc._exit, None)
        libc.__cxa_atexit(libc.fflush, None, None)
