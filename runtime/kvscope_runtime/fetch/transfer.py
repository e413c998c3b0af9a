"""Copies one file from its source, hashing it on the way, and goes on where an earlier copy stopped."""

import hashlib
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from kvscope_runtime.contract.files import File, seal_time
from kvscope_runtime.fetch.errors import Cancelled
from kvscope_runtime.fetch.reader import CHUNK_SIZE, Reader, mismatch, read_exactly

_HASH_QUEUE = 8
"""Batches that may wait to be hashed, so that the hashing thread never waits for the next."""


def transfer(reader: Reader, file: File, target: Path, *, stop: threading.Event, durable: bool) -> None:
    """Leaves `target` verified and sealed. What is wrong is deleted; what is only unfinished is kept."""
    target.parent.mkdir(parents=True, exist_ok=True)
    resumed = target.exists()
    digest = _complete(reader, file, target, stop)
    if digest != file.sha256 and resumed:  # The fault may lie in the earlier part.
        target.unlink()
        digest = _complete(reader, file, target, stop)
    if digest != file.sha256:
        target.unlink()
        raise mismatch(file, f"has the SHA-256 {digest}, not {file.sha256}")
    with suppress(OSError):  # Where a volume refuses this, each new pod hashes the file again.
        os.utime(target, (seal_time(file), seal_time(file)))
    if durable:
        with target.open("rb") as written:
            os.fsync(written.fileno())


def _complete(reader: Reader, file: File, target: Path, stop: threading.Event) -> str:
    if not target.exists():
        target.touch()
    with target.open("rb") as earlier:
        hasher = hashlib.file_digest(earlier, "sha256")
        offset = earlier.tell()
    if offset >= file.size:
        return hasher.hexdigest()
    # Hashing releases the GIL, so a second thread hides its cost behind the download.
    hashing: deque[Future[None]] = deque()
    with (
        target.open("r+b") as output,
        closing(read_exactly(reader, file, offset)) as chunks,
        ThreadPoolExecutor(1) as helper,
    ):
        output.seek(offset)
        for batch in _batches(chunks, stop):
            if len(hashing) == _HASH_QUEUE:
                hashing.popleft().result()
            hashing.append(helper.submit(hasher.update, batch))
            output.write(batch)
    return hasher.hexdigest()


def _batches(chunks: Iterable[bytes], stop: threading.Event) -> Iterator[bytes]:
    pending: list[bytes] = []
    size = 0
    for chunk in chunks:
        if stop.is_set():
            raise Cancelled
        pending.append(chunk)
        size += len(chunk)
        if size >= CHUNK_SIZE:
            yield b"".join(pending)
            pending, size = [], 0
    yield b"".join(pending)
