"""`pvc://`: files are hashed where the claim is mounted, and hashed again only when they were touched."""

import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence

from kvscope.api.offload import CLAIM_FOLDER
from kvscope.sources.protocol import MAX_LISTED, ListedFile, Source, too_many_files
from kvscope_runtime.contract.files import is_loaded_folder, may_include
from kvscope_runtime.fetch.claim import ClaimReader
from kvscope_runtime.fetch.locations import ClaimPath

TIMESTAMP_GRAIN = 2.0
"""Within this many seconds of a write, another may leave a file's timestamps as they are."""
_MAX_DEPTH = 4


class PvcSource(ClaimReader, Source):
    def __init__(self, place: ClaimPath, *, marker: str | None, include: Sequence[str]) -> None:
        super().__init__(place)
        self._include = include
        self._marker_folder = marker.split("/")[0] if marker else None
        self._settled_before = time.time() - TIMESTAMP_GRAIN

    def pin(self) -> None:
        return None

    def entries(self, wanted: Callable[[str], bool]) -> Iterator[ListedFile]:
        for count, path in enumerate(self._walk("")):
            if count == MAX_LISTED:
                raise too_many_files(MAX_LISTED)
            if wanted(path):
                with self.opened(path) as descriptor:
                    status = os.fstat(descriptor)
                if stat.S_ISREG(status.st_mode):
                    yield ListedFile(path, status.st_size, self._ref(status), modified=status.st_mtime)

    def _ref(self, status: os.stat_result) -> str:
        """The change time is in it because `cp -p` and `rsync -a` set the modification time back."""
        if status.st_ctime > self._settled_before:
            return ""
        return f"{status.st_mtime_ns}:{status.st_ctime_ns}"

    def _walk(self, folder: str) -> Iterator[str]:
        with self.opened(folder) as descriptor, os.scandir(descriptor) as children:
            # A disk tier on the same claim would change the content with each request.
            names = {child.name: child.is_dir() for child in children if child.name != CLAIM_FOLDER}
        for name, is_folder in names.items():
            if not is_folder:
                yield folder + name
            elif folder.count("/") < _MAX_DEPTH and (folder or self._is_of_interest(name)):
                yield from self._walk(f"{folder}{name}/")

    def _is_of_interest(self, folder: str) -> bool:
        return is_loaded_folder(folder) or folder == self._marker_folder or may_include(folder, self._include)
