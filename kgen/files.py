"""Private. Writes files so that a reader sees the old content or the new, even if the writer is killed.

A file is written into a folder of drafts beside its place, and renamed once it is whole. The writer holds a lock in
that folder, which the system lets go when the process ends. So the next writer can tell the drafts of one that was
killed from those of one that is still at work, and clears them.
"""

import contextlib
import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

PathLike = str | os.PathLike[str]

_DRAFTS_PREFIX = ".kgen-drafts-"
_LOCK_NAME = ".lock"


def cache_folder() -> Path:
    """Gives the folder in which kgen keeps what it has found out: tuned schedules, probes and pipelines."""
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("KGEN_CACHE_DIR") or Path(shared, "kgen"))


def write_file(path: PathLike, content: str | bytes) -> None:
    """Creates or replaces a file in one step. A pipe or a device, such as /dev/stdout, is simply written to."""
    data = content.encode() if isinstance(content, str) else content
    if os.path.exists(path) and not os.path.isfile(path):
        Path(path).write_bytes(data)
        return
    with replacing(path) as draft:
        draft.write_bytes(data)


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Gives a path to write to, whose file takes the place of `path` if the `with` block ends without an error.

    A symbolic link stays, and the file that it leads to is replaced.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(errno.EISDIR if target.is_dir() else errno.EINVAL, "Not a regular file", os.fspath(path))
    with drafts_in(target.parent) as drafts:
        yield drafts / "draft"
        publish(drafts / "draft", target)


@contextlib.contextmanager
def drafts_in(folder: Path) -> Iterator[Path]:
    """Gives an empty folder inside `folder`, and removes it afterwards. Abandoned ones are removed first."""
    if not folder.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", os.fspath(folder))
    for earlier in folder.glob(f"{_DRAFTS_PREFIX}*"):
        _remove_if_abandoned(earlier)
    while True:
        drafts = folder / f"{_DRAFTS_PREFIX}{os.urandom(6).hex()}"
        with contextlib.ExitStack() as stack:
            stack.callback(_remove, drafts)
            drafts.mkdir()
            # Until the lock is held, another writer may take the new folder for abandoned. Then start again.
            try:
                lock = stack.enter_context(open(drafts / _LOCK_NAME, "ab"))
            except FileNotFoundError:
                continue
            _wait_for_lock(lock.fileno())
            if _is_lock_of(drafts, lock.fileno()):
                yield drafts
                break
    _flush_folder(folder)


def publish(draft: Path, target: Path) -> None:
    """Puts a file from a folder of drafts on the disk, and renames it to `target`, whose permissions it takes."""
    with open(draft, "rb+") as file:
        os.fsync(file.fileno())
    # A library may have made the draft private. The lock has the permissions that a new file gets.
    model = target if target.exists() else draft.with_name(_LOCK_NAME)
    draft.chmod(stat.S_IMODE(model.stat().st_mode))
    os.replace(draft, target)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes other writers of a folder wait their turn, where the system can lock a folder."""
    with contextlib.ExitStack() as stack:
        with _where_possible():
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            _wait_for_lock(descriptor)
        yield


@contextlib.contextmanager
def _where_possible() -> Iterator[None]:
    """Ignores the system's errors. A `TimeoutError` from a signal's handler has no `errno`, and passes."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise


def _remove(drafts: Path) -> None:
    with _where_possible():
        shutil.rmtree(drafts)


def _wait_for_lock(descriptor: int) -> None:
    """Locks an open file until it is closed. Some file systems have no locks, and on Windows being open is the lock."""
    if sys.platform != "win32":
        with _where_possible():
            fcntl.flock(descriptor, fcntl.LOCK_EX)


def _is_lock_of(drafts: Path, descriptor: int) -> bool:
    """Whether an open file is still a folder's lock. Other writers may have removed it, and made another."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(drafts / _LOCK_NAME))
    except FileNotFoundError:
        return False


def _remove_if_abandoned(drafts: Path) -> None:
    """Removes a folder of drafts if its lock is free. It stays if that cannot be told."""
    if drafts.is_symlink():
        return
    with _where_possible(), contextlib.ExitStack() as stack:
        if sys.platform == "win32":
            (drafts / _LOCK_NAME).unlink(missing_ok=True)
        else:
            lock = stack.enter_context(open(drafts / _LOCK_NAME, "ab"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not _is_lock_of(drafts, lock.fileno()):
                return
        shutil.rmtree(drafts)


def _flush_folder(folder: Path) -> None:
    """Puts a folder's new names on the disk, where the system can open a folder."""
    with _where_possible():
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
