"""Files are replaced in one step, and drafts do not pile up."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from kgen import files


def test_the_drafts_of_a_writer_at_work_are_left_alone(tmp_path):
    with files.replacing(tmp_path / "slow") as draft:
        draft.write_text("slow")
        files.write_file(tmp_path / "quick", "quick")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"slow": "slow", "quick": "quick"}


def test_many_writers_share_a_folder(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: files.write_file(tmp_path / str(n % 4), str(n % 4) * 1000), range(200)))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {n: n * 1000 for n in "0123"}


@pytest.mark.parametrize("is_sweeping", [False, True])
def test_a_lock_that_was_replaced_meanwhile_counts_for_nothing(is_sweeping, tmp_path, monkeypatch):
    """Between the opening of a lock and its taking, one writer may remove it and another make it again."""
    fcntl = pytest.importorskip("fcntl")
    flock, contested = fcntl.flock, []
    if is_sweeping:
        (tmp_path / ".kgen-drafts-other").mkdir()

    def late(descriptor, operation):
        if not contested:
            (lock,) = tmp_path.glob("*/.lock")
            lock.unlink()
            lock.touch()
            contested.append(lock.parent)
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", late)
    with files.drafts_in(tmp_path) as drafts:
        assert drafts != contested[0] and contested[0].exists() == is_sweeping


def test_a_failed_write_changes_nothing(tmp_path):
    files.write_file(tmp_path / "file", "old")
    with pytest.raises(KeyboardInterrupt), files.replacing(tmp_path / "file") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_written_to_and_never_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(pipe.read_text)
        files.write_file(pipe, "text")
    with pytest.raises(OSError, match="Not a regular file"), files.replacing(pipe):
        pass
    assert read.result() == "text" and pipe.is_fifo()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
def test_a_timeout_ends_the_wait_for_another_writer(tmp_path):
    def give_up(*_):
        raise TimeoutError("too long")

    before = signal.signal(signal.SIGALRM, give_up)
    try:
        with files.locked(tmp_path), pytest.raises(TimeoutError, match="too long"):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            with files.locked(tmp_path):
                pass
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
