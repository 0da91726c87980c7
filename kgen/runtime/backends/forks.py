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
    """Takes the place of a lock, so that every use of the backend raises and a warm call checks nothing."""

    def __enter__(self) -> None:
        raise inherited_driver_error()

    def __exit__(self, *_: object) -> None:
        pass


def skip_inherited_exit_handlers() -> None:
    """In a child, NVIDIA's C exit handler crashes, and leaves the parent's next wait for the GPU hanging.

    A handler cannot be withdrawn, but the latest runs first, so one that ends the process hides the older ones.
    Python has shut down by then.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # Only glibc has it. It passes the exit status.
        libc.on_exit(libc._exit, None)
        libc.__cxa_atexit(libc.fflush, None, None)
