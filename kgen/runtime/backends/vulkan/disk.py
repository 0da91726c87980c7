"""Cache files. One that is damaged, or was written for anything else, reads as missing."""

import hashlib

from kgen.files import cache_folder, write_file
from kgen.interrupts import uninterrupted
from kgen.runtime.backends.vulkan.api import log

_MAGIC = b"kgen vulkan cache 1\n"


class CacheFile:
    """One file of the cache, which `kind` and `owner` name.

    It holds the magic line, a digest of the key and the payload, and then the payload.
    """

    def __init__(self, kind: str, owner: str, key: bytes = b"") -> None:
        self.path = cache_folder() / "vulkan" / f"{hashlib.sha256(owner.encode()).hexdigest()[:16]}.{kind}"
        self._key = hashlib.sha256(f"{kind} {owner} ".encode() + key).digest()

    def _header(self, payload: bytes) -> bytes:
        digest = hashlib.sha256(self._key)
        digest.update(payload)
        return _MAGIC + digest.digest()

    def load(self) -> bytes | None:
        """Gives the payload, or None if the file is missing or of no use."""
        with uninterrupted():  # A timeout's handler raises an OSError too.
            try:
                content = self.path.read_bytes()
            except OSError:
                return None
        payload = content[len(self._header(b"")) :]
        if content.startswith(self._header(payload)):
            return payload
        log.info("ignoring %s: it is damaged or out of date", self.path)
        return None

    def store(self, payload: bytes) -> None:
        """Replaces the file. A cache that cannot be written only costs time, so that is no error."""
        with uninterrupted():
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                write_file(self.path, self._header(payload) + payload)
            except OSError as error:
                log.info("cannot write %s: %s", self.path, error)
