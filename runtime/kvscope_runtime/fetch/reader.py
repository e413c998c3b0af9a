"""What all sources have in common: a file can be read from an offset."""

from collections.abc import Generator
from contextlib import closing
from typing import NamedTuple, Protocol

from kvscope_runtime.fetch.errors import Interrupted, SourceError

CHUNK_SIZE = 1 << 20
PARALLEL_FILES = 4

Chunks = Generator[bytes, None, None]


class Stored(Protocol):
    """Enough to find a file at its source."""

    @property
    def path(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def ref(self) -> str: ...


class Reader(Protocol):
    """Safe to use from several threads."""

    def read(self, file: Stored, offset: int) -> Chunks:
        """The bytes from `offset` on. They may stop before the file's end."""

    def close(self) -> None: ...


class _Place(NamedTuple):
    path: str
    size: int
    ref: str


class FolderReader:
    """Reads the files of one folder of a repository, by their names in that folder."""

    def __init__(self, repository: Reader, folder: str) -> None:
        self._repository = repository
        self.folder = folder

    def read(self, file: Stored, offset: int) -> Chunks:
        return self._repository.read(_Place(self.folder + file.path, file.size, file.ref), offset)

    def close(self) -> None:
        self._repository.close()


def read_exactly(reader: Reader, file: Stored, offset: int = 0) -> Chunks:
    """The rest of the file and no byte more. Reconnects for as long as each connection brings something."""
    while offset < file.size:
        start = offset
        try:
            with closing(reader.read(file, offset)) as chunks:
                for chunk in chunks:
                    offset += len(chunk)
                    if offset > file.size:
                        raise mismatch(file, f"is longer than {file.size} bytes")
                    yield chunk
        except Interrupted:
            if offset == start:
                raise
        if offset == start:
            raise mismatch(file, f"ends after {offset} of {file.size} bytes")


def mismatch(file: Stored, finding: str) -> SourceError:
    return SourceError(
        "ContentMismatch",
        f"{file.path} {finding}: it was damaged or replaced after it was pinned; "
        "restore it at the source, or let the new content be resolved",
    )
