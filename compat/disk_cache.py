"""Bytes kept on disk under a key, safe against races, kills, corruption and a read-only home.

An entry appears by an atomic rename, and starts with a digest of its key and content. So a
reader sees a whole, correct entry or none, and no lock is needed. The cache only saves time:
when it cannot be read or written, the caller computes the value again.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
import time
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size
_ABANDONED_AFTER_SECONDS = 3600


def directory() -> Path:
    """$TRUEFOLD_CACHE_DIR, or else `truefold` in the user's cache folder."""
    if chosen := os.environ.get("TRUEFOLD_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "truefold")


def read(kind: str, key: str) -> bytes | None:
    """The entry for `key` in the folder `kind`, or None if it is missing or damaged."""
    try:
        entry = _path(kind, key).read_bytes()
    except OSError:
        return None
    digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return content if digest == _digest(key, content) else None


def write(kind: str, key: str, content: bytes) -> None:
    """Stores `content`, if the cache can be written."""
    path, drafts = _path(kind, key), directory() / "drafts"
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        drafts.mkdir(exist_ok=True)
        _sweep(drafts)
        descriptor, draft = tempfile.mkstemp(dir=drafts)
        with open(descriptor, "wb") as file:
            file.write(_digest(key, content) + content)
        # mkstemp's mode would hide the entry from others who share the folder.
        os.chmod(draft, drafts.stat().st_mode & 0o644)
        os.replace(draft, path)


def _path(kind: str, key: str) -> Path:
    return directory() / kind / hashlib.sha256(key.encode()).hexdigest()


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(hashlib.sha256(key.encode()).digest() + content).digest()


def _sweep(drafts: Path) -> None:
    """Removes what killed writers left."""
    for draft in drafts.iterdir():
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                draft.unlink()
