"""File operations that stay correct when several processes, on several nodes, share a folder."""

import fcntl
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvscope_runtime.fetch.errors import Cancelled


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}")
    try:
        draft.write_text(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, *, stop: threading.Event | None = None) -> Iterator[None]:
    """Waits for the lock, or until `stop`. The kernel or the file server frees the lock of a dead holder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    stop = stop or threading.Event()
    with path.open("ab") as file:  # NFS grants an exclusive lock only on a file that is open for writing.
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if stop.wait(0.1):
                    raise Cancelled from None
        yield
