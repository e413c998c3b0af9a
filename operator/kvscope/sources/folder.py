"""`subPath` in a repository: one folder of it, shown as if it were the whole source."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from kvscope.sources.protocol import ListedFile, PinnedSource, Source
from kvscope_runtime.fetch.reader import FolderReader


class FolderSource(FolderReader, Source):
    def __init__(self, repository: Source, folder: str, *, read_by_name: bool) -> None:
        """`read_by_name` says that the fetcher, too, needs the folder to find a file."""
        super().__init__(repository, folder)
        self._source = repository
        self._read_by_name = read_by_name

    def pin(self) -> PinnedSource | None:
        pin = self._source.pin()
        return replace(pin, sub_path=self.folder.rstrip("/")) if pin and self._read_by_name else pin

    def entries(self, wanted: Callable[[str], bool]) -> Iterable[ListedFile]:
        start = len(self.folder)
        found = self._source.entries(lambda path: path.startswith(self.folder) and wanted(path[start:]))
        return [replace(entry, path=entry.path[start:]) for entry in found]
