"""Keeps the engine's adapters equal to the bundle's, each loaded under the digest of its content.

A request is bound to a revision when it is admitted. So moving an alias is only a change in what the next
request is bound to, and the old revision is unloaded once no open call is bound to it.
"""

import asyncio
import hashlib
import itertools
import logging
import math
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kvscope_runtime.contract.bundle import Adapter, AdapterRevision
from kvscope_runtime.contract.encoding import short
from kvscope_runtime.contract.engine import Stamp
from kvscope_runtime.contract.files import File, content_digest
from kvscope_runtime.contract.pod import Progress
from kvscope_runtime.gate.access.errors import Refusal
from kvscope_runtime.gate.state import PodState
from kvscope_runtime.gate.sync.engine import Engine, EngineError, Unusable
from kvscope_runtime.gate.sync.store import StoreView

RETRY_AFTER = 60.0
_LONGEST_MESSAGE = 1600
_FILES = ("adapter_config.json", "adapter_model.safetensors")
_READY = Progress(state="ready")
_PENDING = Progress(state="pending", message="Waiting for the download.")

logger = logging.getLogger(__name__)


class Adapters:
    def __init__(self, pod: PodState, engine: Engine, *, store: StoreView, scratch: Path) -> None:
        self._pod = pod
        self._engine = engine
        self._store = store
        self._scratch = scratch
        self._numbers = itertools.count(1)
        self._kept: list[str] = []
        self._loaded: dict[str, ExitStack] = {}
        self._failed: dict[str, tuple[Progress, float]] = {}
        self.serving: dict[str, AdapterRevision] = {}
        """By the Adapter's uid."""

    @property
    def loaded(self) -> frozenset[str]:
        return frozenset(self._loaded)

    @property
    def known(self) -> frozenset[str]:
        """Also those still to be loaded, since a revision serves from the moment that it is."""
        return self.loaded.union(self._wanted())

    @property
    def leaving(self) -> frozenset[str]:
        """The loaded revisions that only open calls still use."""
        serving = map(self._best, self._pod.enforced.bundle.adapters)
        return self.loaded - {*self._wanted(), *(revision.digest for revision in serving if revision)}

    def revision(self, adapter: Adapter) -> AdapterRevision:
        if revision := self._best(adapter):
            return revision
        raise Refusal(
            503, "adapter_not_loaded", f"Adapter {adapter.name} is not loaded here; see its status."
        )

    @contextmanager
    def keeping(self, stamp: Stamp) -> Iterator[None]:
        """Keeps the revision loaded for a request of the runtime's own."""
        self._kept.append(stamp.adapter_revision)
        try:
            yield
        finally:
            self._kept.remove(stamp.adapter_revision)

    def is_settled(self) -> bool:
        """Whether every active revision is either loaded or known to be broken."""
        active = {adapter.active for adapter in self._pod.enforced.bundle.adapters}
        return all(
            now.state != "pending" for digest, now in self._pod.adapters.progress.items() if digest in active
        )

    async def reconcile(self) -> None:
        tickets = self._pod.adapters.tickets
        self._pod.adapters.tickets = {
            digest: tickets.get(digest) or next(self._numbers) for digest in (*self._wanted(), *self._loaded)
        }
        for digest in self._wanted():
            if digest not in self._loaded and self._is_due(digest) and self._is_stored(digest):
                await self._load(digest)
                self._publish()
        self._publish()
        for digest in self.loaded - set(self._wanted()):
            if not self._is_needed(digest):
                # Forgotten first, so that no request is bound to it while the engine lets it go.
                with self._loaded.pop(digest):
                    self._publish()
                    await self._engine.unload_adapter(digest)
                logger.info("Unloaded adapter revision %s", short(digest))

    def _wanted(self) -> list[str]:
        return [each.digest for adapter in self._pod.enforced.bundle.adapters for each in adapter.revisions]

    def _best(self, adapter: Adapter) -> AdapterRevision | None:
        """The active revision, or while that is not loaded here, the one that was."""
        for revision in adapter.revisions:
            if revision.digest == adapter.active and revision.digest in self._loaded:
                return revision
        return self.serving.get(adapter.uid) if adapter.active else None

    def _is_needed(self, digest: str) -> bool:
        return (
            digest in self._wanted()
            or any(revision.digest == digest for revision in self.serving.values())
            or digest in self._kept
            or any(call.stamp and call.stamp.adapter_revision == digest for call in self._pod.traffic.calls)
        )

    def _is_stored(self, digest: str) -> bool:
        return self._store.folder(digest).is_dir() and self._on_workers(digest) is None

    def _is_due(self, digest: str) -> bool:
        return digest not in self._failed or time.monotonic() >= self._failed[digest][1]

    def _publish(self) -> None:
        adapters = self._pod.enforced.bundle.adapters
        self.serving = {adapter.uid: best for adapter in adapters if (best := self._best(adapter))}
        named = {
            adapter.name: self.serving[adapter.uid] for adapter in adapters if adapter.uid in self.serving
        }
        before = self._pod.adapters.serving
        self._pod.adapters.swaps += sum(
            before.get(name, now).digest != now.digest for name, now in named.items()
        )
        self._pod.adapters.serving = named
        self._pod.adapters.progress = {
            digest: self._progress(digest) for digest in (*self._wanted(), *self._loaded)
        }
        self._failed = {
            digest: why for digest, why in self._failed.items() if digest in self._pod.adapters.progress
        }

    def _progress(self, digest: str) -> Progress:
        if digest in self._loaded:
            return _READY
        if digest in self._failed:
            return self._failed[digest][0]
        own = download_progress(self._store, digest)
        return own if own.state == "failed" else self._on_workers(digest) or own

    def _on_workers(self, digest: str) -> Progress | None:
        """None once every worker pod holds it. vLLM's workers each read it from their own pod's disk."""
        ticket = self._pod.adapters.tickets.get(digest, 0)
        answers = ((name, held.get(ticket, _PENDING)) for name, held in self._pod.group.workers.items())
        behind = [
            Progress(state=each.state, message=f"In worker pod {name}: {each.message}")
            for name, each in answers
            if each.state != "ready"
        ]
        return min(behind, key=lambda each: each.state != "failed", default=None)

    async def _load(self, digest: str) -> None:
        try:
            with await asyncio.to_thread(hold, self._store, digest, self._scratch) as held:
                await self._engine.load_adapter(digest, _folder(self._scratch, digest))
                self._loaded[digest] = held.pop_all()
        except (EngineError, OSError) as error:
            failure = Progress(state="failed", message=str(error)[:_LONGEST_MESSAGE])
            # Each try holds up the engine's other requests.
            wait = math.inf if isinstance(error, Unusable) else RETRY_AFTER
            self._failed[digest] = (failure, time.monotonic() + wait)
            logger.error("Adapter revision %s was not loaded: %s", short(digest), failure.message)
        else:
            self._failed.pop(digest, None)
            logger.info("Loaded adapter revision %s", short(digest))


def download_progress(store: StoreView, digest: str) -> Progress:
    failure = store.failure(digest)
    return Progress(state="failed", message=failure) if failure else _PENDING


def hold(store: StoreView, digest: str, scratch: Path) -> ExitStack:
    """Makes a folder in `scratch` show the verified files until the result is closed, without copying them.

    vLLM reads an adapter again after it has dropped it from memory, and dies if the files are gone. The
    fetcher deletes a revision as soon as it leaves the plan, while requests may still be running on it.
    """
    folder = _folder(scratch, digest).expanduser()
    folder.mkdir(parents=True)
    with ExitStack() as held:
        held.callback(shutil.rmtree, folder, ignore_errors=True)
        files = []
        for name in _FILES:
            file = held.enter_context((store.folder(digest) / name).open("rb"))
            (folder / name).symlink_to(f"/proc/{os.getpid()}/fd/{file.fileno()}")
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            files.append(File(path=name, sha256=sha256, size=file.tell()))
        if content_digest(files) != digest:
            raise EngineError(
                "The stored files differ from the pinned ones. Delete the pod to fetch them again."
            )
        return held.pop_all()


def _folder(scratch: Path, digest: str) -> Path:
    return scratch / digest.removeprefix("sha256:")
