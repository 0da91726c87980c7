"""Shows what kgen logs: on a terminal as one line that is rewritten, or with KGEN_LOG as a record."""

import contextlib
import logging
import os
import shutil
import sys
from collections.abc import Iterator


class _StatusLine(logging.Handler):
    """Warnings and errors stay on the screen."""

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        is_passing = record.levelno < logging.WARNING
        self.show(text[: shutil.get_terminal_size().columns - 1] + "\r" if is_passing else text + "\n")

    def show(self, text: str) -> None:
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress() -> Iterator[None]:
    """While it is open, the INFO records of the `kgen` loggers are the progress report."""
    logger, handler, level = logging.getLogger("kgen"), logging.Handler(), logging.INFO
    if wanted := logging.getLevelNamesMapping().get(os.environ.get("KGEN_LOG", "").upper()):
        handler, level = logging.StreamHandler(), wanted
        handler.setFormatter(logging.Formatter("%(name)s: %(message)s"))
    elif sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        handler = _StatusLine()
    else:
        yield
        return
    before = logger.level
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before)
        if isinstance(handler, _StatusLine):
            handler.show("")
