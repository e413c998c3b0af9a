"""Reads files that lie inside a registry's tar or compressed layers.

The operator has pinned each such file to a span of its unpacked layer, and to a hash. So a pod parses no
archive, and takes no name, link or length from one.
"""

import gzip
import io
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple, Self

from kvscope_runtime.contract.artifacts import PACKED_REF
from kvscope_runtime.contract.files import File
from kvscope_runtime.fetch.errors import SourceError
from kvscope_runtime.fetch.reader import CHUNK_SIZE, Chunks, Reader, Stored, read_exactly

PLAIN = "none"
COMPRESSIONS = (PLAIN, "gzip", "zstd")


class Layer(NamedTuple):
    ref: str
    """Its digest."""
    size: int
    compression: str

    @property
    def path(self) -> str:
        return f"the layer {self.ref}"


class Span(NamedTuple):
    """Where a file starts in its unpacked layer."""

    layer: Layer
    start: int

    @property
    def ref(self) -> str:
        return f"{PACKED_REF}{self.layer.ref}/{self.layer.size}/{self.layer.compression}/{self.start}"

    @classmethod
    def of(cls, file: Stored) -> Self | None:
        if not file.ref.startswith(PACKED_REF):
            return None
        digest, size, compression, start = file.ref.removeprefix(PACKED_REF).split("/")
        return cls(Layer(digest, int(size), compression), int(start))


def in_runs(files: Iterable[File]) -> list[list[File]]:
    """Small ones first. A compressed layer can only be read from its start, so its files make one run."""
    runs: dict[Layer | str, list[tuple[int, File]]] = {}
    for file in files:
        if (span := Span.of(file)) and span.layer.compression != PLAIN:
            runs.setdefault(span.layer, []).append((span.start, file))
        else:
            runs[file.path] = [(0, file)]
    ordered = ([file for _, file in sorted(run, key=lambda pair: pair[0])] for run in runs.values())
    return sorted(ordered, key=lambda run: sum(file.size for file in run))


class Unpacked:
    """A layer's bytes after decompression, read forwards. `see` is shown the bytes as they are stored."""

    def __init__(self, blobs: Reader, layer: Layer, see: Callable[[bytes], object] = len) -> None:
        self.layer = layer
        self.position = 0
        self._chunks = read_exactly(blobs, layer)
        stored = io.BufferedReader(_ChunkFile(self._chunks, see), 1 << 16)
        self._file, self._damage = _decompressed(stored, layer.compression)

    def read(self, size: int) -> bytes:
        """Fewer bytes only at the end."""
        try:
            data = self._file.read(size)
        except self._damage:
            raise SourceError(
                "InvalidContent", f"{self.layer.path} is not valid {self.layer.compression}; push it again"
            ) from None
        self.position += len(data)
        return data

    def until(self, end: int) -> Iterator[bytes]:
        while self.position < end and (data := self.read(min(end - self.position, CHUNK_SIZE))):
            yield data

    def close(self) -> None:
        self._chunks.close()


class LayerReader:
    """Reads a file whether it is a blob or a span of one."""

    def __init__(self, blobs: Reader) -> None:
        self.blobs = blobs
        self._paused: dict[int, Unpacked] = {}
        """By thread: where its last file ended, which is before the next of the same run."""

    def read(self, file: Stored, offset: int) -> Chunks:
        if (span := Span.of(file)) is None:
            return self.blobs.read(file, offset)
        read = self._slice if span.layer.compression == PLAIN else self._unpack
        return read(span.layer, span.start + offset, span.start + file.size)

    def close(self) -> None:
        while self._paused:
            self._paused.popitem()[1].close()
        self.blobs.close()

    def _slice(self, layer: Layer, start: int, end: int) -> Chunks:
        with closing(self.blobs.read(layer._replace(size=end), start)) as chunks:
            for chunk in chunks:
                yield chunk[: end - start]
                if (start := start + len(chunk)) >= end:
                    return

    def _unpack(self, layer: Layer, start: int, end: int) -> Chunks:
        stream = self._paused.pop(threading.get_ident(), None)
        if stream and (stream.layer != layer or stream.position > start):
            stream.close()
            stream = None
        stream = stream or Unpacked(self.blobs, layer)
        try:
            for _ in stream.until(start):
                yield b""  # Lets the caller stop during a long skip.
            yield from stream.until(end)
        except BaseException:
            stream.close()
            raise
        self._paused[threading.get_ident()] = stream


class _ChunkFile(io.RawIOBase):
    def __init__(self, chunks: Chunks, see: Callable[[bytes], object]) -> None:
        self._chunks = filter(None, chunks)
        self._see = see
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if not self._rest:
            self._see(chunk := next(self._chunks, b""))
            self._rest = memoryview(chunk)
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def _decompressed(
    stored: io.BufferedIOBase, compression: str
) -> tuple[io.BufferedIOBase, tuple[type[Exception], ...]]:
    """Also what it raises for damaged input."""
    if compression == "gzip":
        return gzip.GzipFile(fileobj=stored, mode="rb"), (gzip.BadGzipFile, zlib.error, EOFError)
    if compression == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        return zstd.ZstdFile(stored), (zstd.ZstdError, EOFError)
    return stored, ()
