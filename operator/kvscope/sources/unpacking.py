"""Lists and hashes the files in a packed layer, in one pass, within limits, and without writing to disk."""

import hashlib
import io
import re
import tarfile
import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import IO, cast

from kvscope.sources.protocol import MAX_LISTED, ListedFile, SourceError, too_many_files
from kvscope_runtime.contract.files import LEAVES_FOLDER
from kvscope_runtime.fetch.errors import unexpected_answer
from kvscope_runtime.fetch.layers import PLAIN, Layer, Span, Unpacked
from kvscope_runtime.fetch.reader import Reader

MAX_RATIO = 100
"""A layer may unpack to this many times its size, plus `ALLOWANCE`. Weights reach 1.3, and JSON about 10."""
ALLOWANCE = 16 << 20
MAX_HEADER = 64 << 10
MAX_NAME = 1024

_HEAD = 8
_SETTINGS_KEPT = 16 << 20
_RECENT_BYTES = 64 << 20
_TRAILER = 2 * tarfile.BLOCKSIZE


@dataclass
class Listing:
    files: list[ListedFile] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    """Links, devices and sparse files."""
    heads: dict[str, bytes] = field(default_factory=dict)
    """By `ref`: what the checks will read, which in a compressed layer would take another pass."""

    @property
    def weight(self) -> int:
        names = [*self.others, *(file.path for file in self.files)]
        return sum(map(len, self.heads.values())) + sum(len(name) + 1024 for name in names)


class Recent:
    """The last listings, so that a retry, a corrected subPath or a new tag does not read gigabytes again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[object, tuple[Listing, int]] = {}

    def get(self, key: object) -> Listing | None:
        found = self._kept.get(key)
        return found[0] if found else None

    def put(self, key: object, listing: Listing) -> None:
        with self._lock:
            self._kept[key] = listing, listing.weight
            total = sum(weight for _, weight in self._kept.values())
            while total > _RECENT_BYTES:
                total -= self._kept.pop(next(iter(self._kept)))[1]


def list_tar(blobs: Reader, layer: Layer, *, name: str, wanted: Callable[[str], bool]) -> Listing | None:
    """None for a layer of one file that is not wanted, which is read no further. `name` is its annotation."""
    with closing(_Pass(blobs, layer)) as stream:
        for member in stream.members():
            path = _path(member, layer)
            if not member.isreg() or member.issparse():
                stream.listing.others += [] if member.isdir() else [path]
                continue
            end = member.offset_data + member.size
            fills = layer.compression == PLAIN and layer.size - end < _TRAILER + tarfile.BLOCKSIZE
            if not stream.listing.files and (path == name or fills) and not wanted(path):
                return None
            stream.check_within_limit(end)
            if stream.take(path, end).size < member.size:
                raise _invalid(layer, f"ends inside {path[:200]!r}")
        return stream.finish()


def list_compressed(blobs: Reader, layer: Layer, *, name: str) -> Listing:
    with closing(_Pass(blobs, layer)) as stream:
        stream.take(name, stream.limit + 1)
        return stream.finish()


class _Pass:
    """One reading of a layer. To `tarfile` it is a file that gives out headers only."""

    def __init__(self, blobs: Reader, layer: Layer) -> None:
        self.listing = Listing()
        self.limit = layer.size if layer.compression == PLAIN else layer.size * MAX_RATIO + ALLOWANCE
        self._layer = layer
        self._hasher = hashlib.sha256()
        self._stream = Unpacked(blobs, layer, self._hasher.update)
        self._header_left = MAX_HEADER
        self._settings_left = _SETTINGS_KEPT

    def members(self) -> Iterator[tarfile.TarInfo]:
        try:
            archive = tarfile.TarFile(fileobj=cast(IO[bytes], self), encoding="utf-8")
            for _ in range(MAX_LISTED + 1):
                if (member := archive.next()) is None:
                    return
                if member.size < 0 or len(archive.pax_headers) > 64:
                    raise ValueError
                archive.members.clear()  # type: ignore[attr-defined]
                yield member
                self._header_left = MAX_HEADER
        except (tarfile.TarError, ValueError, IndexError, RecursionError):
            raise _invalid(self._layer, "is not a valid tar archive") from None
        raise too_many_files(MAX_LISTED)

    def take(self, path: str, end: int) -> ListedFile:
        start, hasher, head = self.tell(), hashlib.sha256(), io.BytesIO()
        is_setting = path.endswith(".json") and not path.endswith(("tokenizer.json", "vocab.json"))
        keep = max(self._settings_left if is_setting else 0, _HEAD)
        for chunk in self._stream.until(end):
            hasher.update(chunk)
            head.write(chunk[: keep - head.tell()])
        file = ListedFile(path, self.tell() - start, Span(self._layer, start).ref, hasher.hexdigest())
        self._settings_left -= head.tell()
        self.listing.files.append(file)
        self.listing.heads[file.ref] = head.getvalue()
        return file

    def finish(self) -> Listing:
        # tarfile takes a damaged header for the archive's end, and would leave the rest out unseen.
        if any(chunk.strip(b"\0") for chunk in self._stream.until(self.limit + 1)):
            raise _invalid(self._layer, "has data after its last readable file")
        self.check_within_limit(self.tell())
        if f"sha256:{self._hasher.hexdigest()}" != self._layer.ref:
            raise unexpected_answer(self._layer.path, "bytes that do not hash to its digest")
        return self.listing

    def check_within_limit(self, position: int) -> None:
        if position > self.limit and self._layer.compression == PLAIN:
            raise _invalid(self._layer, "is shorter than its files")
        if position > self.limit:
            finding = f"unpacks to more than {MAX_RATIO} times its size"
            raise _invalid(self._layer, finding, "pack it without compression")

    def tell(self) -> int:
        return self._stream.position

    def seek(self, position: int) -> None:
        self.check_within_limit(position)
        if position < self.tell():
            raise ValueError
        for _ in self._stream.until(position):
            pass

    def read(self, size: int) -> bytes:
        self._header_left -= size
        if size < 0 or self._header_left < 0:
            raise _invalid(self._layer, f"has a header of more than {MAX_HEADER:,} bytes")
        self.check_within_limit(self.tell())
        return self._stream.read(size)

    def close(self) -> None:
        self._stream.close()


def _path(member: tarfile.TarInfo, layer: Layer) -> str:
    path = member.name.removeprefix("./")
    if len(path) > MAX_NAME or (re.search(LEAVES_FOLDER, path) and not (member.isdir() and path == ".")):
        raise _invalid(layer, f"has {path[:200]!r}, a name that is too long or could leave its folder")
    return path


def _invalid(layer: Layer, finding: str, remedy: str = "pack it again") -> SourceError:
    return SourceError("InvalidContent", f"{layer.path} {finding}; {remedy}")
