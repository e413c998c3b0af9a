"""The content-addressed store, which is a pod's own folder or a claim that many pods share.

    artifacts/<digest>/   verified content; appears and disappears by a rename, so it is never partial
    partial/<digest>/     a download in progress, written by whoever holds its lock
    files/<sha256>        hard links, through which artifacts share the files that they have in common
    holds/                who still needs what
    locks/  trash/

One lock orders holding against pruning: content is held before it is looked for, so it cannot be pruned
between being found and being used.
"""

import errno
import os
import secrets
import shutil
import threading
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from kvscope_runtime.contract.artifacts import Download
from kvscope_runtime.contract.files import File, damaged_files
from kvscope_runtime.contract.pod import artifact_dir
from kvscope_runtime.fetch.clients import open_reader
from kvscope_runtime.fetch.disk import locked
from kvscope_runtime.fetch.errors import Cancelled, SourceError
from kvscope_runtime.fetch.holds import Holds
from kvscope_runtime.fetch.layers import in_runs
from kvscope_runtime.fetch.reader import PARALLEL_FILES
from kvscope_runtime.fetch.transfer import transfer


class Store:
    def __init__(self, root: Path, *, holder: str | None) -> None:
        self.root = root
        self._shared = holder is not None
        self._holds = Holds(root / "holds", holder or "pod")
        self._held: Collection[str] = ()

    def has(self, digest: str) -> bool:
        return artifact_dir(self.root, digest).is_dir()

    def hold(self, digests: Collection[str]) -> None:
        """Replaces what this process holds."""
        self._held = digests
        (self.root / "trash").mkdir(parents=True, exist_ok=True)  # Now, so that a full disk can be pruned.
        with locked(self.root / "locks" / "holds"):
            self._holds.write(digests)

    def prune(self, *, keep_idle: bool = True) -> None:
        with locked(self.root / "locks" / "holds"):
            digests = {*self._held, *self._holds.sweep(keep_idle=keep_idle)}
            held = {artifact_dir(self.root, digest).name for digest in digests}
            for folder in [*self.root.glob("artifacts/*"), *self.root.glob("partial/*")]:
                if folder.name not in held:
                    self._discard(folder)
                    (self.root / "locks" / folder.name).unlink(missing_ok=True)
        for folder in self.root.glob("trash/*"):
            shutil.rmtree(folder, ignore_errors=True)
        for link in self.root.glob("files/*"):
            with suppress(FileNotFoundError):
                if link.stat().st_nlink == 1:
                    link.unlink()

    def fill(self, download: Download, *, stop: threading.Event) -> None:
        """Returns once the artifact is in the store, whoever put it there."""
        try:
            self._fill(download, stop)
        except OSError as error:
            raise store_error(error) from None

    def _fill(self, download: Download, stop: threading.Event) -> None:
        files = download.artifact.files
        final = artifact_dir(self.root, download.artifact.digest)
        if not damaged_files(final, files):
            return
        with locked(self.root / "locks" / final.name, stop=stop):
            partial = self.root / "partial" / final.name
            if final.is_dir():
                if not (damaged := damaged_files(final, files)):
                    return
                self._take_back(final, partial, damaged)
            partial.mkdir(parents=True, exist_ok=True)
            for file in files:
                self._reuse(file, partial / file.path)
            self._make_room(sum(file.size - _size(partial / file.path) for file in files))
            self._download(download, partial, stop)
            _remove_strangers(partial, files)
            if any(_size(partial / file.path) != file.size for file in files):
                raise SourceError(
                    "StoreUnusable", "files vanished during the download; see what else deletes in the store"
                )
            final.parent.mkdir(exist_ok=True)
            partial.rename(final)

    def _download(self, download: Download, partial: Path, stop: threading.Event) -> None:
        failed = threading.Event()

        def fetch(run: list[File]) -> None:
            for file in run:
                if failed.is_set():
                    return
                try:
                    transfer(reader, file, partial / file.path, stop=stop, durable=self._shared)
                except BaseException:
                    failed.set()
                    raise
                self._offer(file, partial / file.path)

        # Small files first: they show a refusal or a changed source before gigabytes are moved.
        with closing(open_reader(download)) as reader, ThreadPoolExecutor(PARALLEL_FILES) as pool:
            list(pool.map(fetch, in_runs(download.artifact.files)))
        if stop.is_set():
            raise Cancelled

    def _take_back(self, final: Path, partial: Path, damaged: Iterable[str]) -> None:
        """Withdraws an artifact that was changed in the store, and keeps its good files for the repair."""
        self._discard(partial)
        partial.parent.mkdir(exist_ok=True)
        final.rename(partial)
        for path in damaged:
            if (partial / path).is_dir():
                self._discard(partial / path)
            (partial / path).unlink(missing_ok=True)

    def _reuse(self, file: File, target: Path) -> None:
        """A linked file is hashed like any other, and is never written to."""
        link = self.root / "files" / file.sha256
        with suppress(OSError):  # Nothing to reuse, or a volume without hard links.
            if target.exists() and target.stat().st_nlink > 1 and _size(target) != file.size:
                target.unlink()
            if _size(link) == file.size:
                target.parent.mkdir(parents=True, exist_ok=True)
                os.link(link, target)

    def _offer(self, file: File, verified: Path) -> None:
        link = self.root / "files" / file.sha256
        with suppress(OSError):
            link.parent.mkdir(exist_ok=True)
            link.unlink(missing_ok=True)
            os.link(verified, link)

    def _make_room(self, needed: int) -> None:
        if shutil.disk_usage(self.root).free < needed:
            self.prune(keep_idle=False)
        if (free := shutil.disk_usage(self.root).free) < needed:
            raise SourceError(
                "StoreFull",
                f"the store needs {needed:,} bytes and has {free:,} free; give it a larger volume",
            )

    def _discard(self, folder: Path) -> None:
        (self.root / "trash").mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            folder.rename(self.root / "trash" / secrets.token_hex(8))


def store_error(error: OSError) -> SourceError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return SourceError("StoreFull", "the store has no space left; give it a larger volume")
    return SourceError(
        "StoreUnusable",
        f"the store cannot be written ({error.strerror}); "
        f"its volume must be writable by user {os.getuid()} and support file locks",
    )


def _remove_strangers(folder: Path, files: Iterable[File]) -> None:
    """vLLM loads every weights file that it finds, listed or not."""
    wanted = {folder / file.path for file in files}
    for path in list(folder.rglob("*")):
        if path not in wanted and not path.is_dir():
            path.unlink()


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
