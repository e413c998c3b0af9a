"""A worker pod's own verified copies of the adapter revisions that its leader is to load."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from kvscope_runtime.contract.pod import Progress
from kvscope_runtime.gate.sync import adapters
from kvscope_runtime.gate.sync.engine import EngineError
from kvscope_runtime.gate.sync.store import StoreView

ADAPTERS_FOLDER = Path("~/kvscope-adapters")
"""vLLM sends every worker the same path, and each expands it for itself."""


class Holdings:
    def __init__(self, store: StoreView, folder: Path) -> None:
        self.progress: dict[int, Progress] = {}
        """By ticket."""
        self._store = store
        self._folder = folder
        self._held: dict[str, ExitStack] = {}
        self._failed: dict[str, tuple[Progress, float]] = {}

    def reconcile(self, tickets: Mapping[str, int]) -> None:
        for digest in self._held.keys() - tickets.keys():
            self._held.pop(digest).close()
        now = time.monotonic()
        self._failed = {d: why for d, why in self._failed.items() if d in tickets and now < why[1]}
        self.progress = {ticket: self._hold(digest) for digest, ticket in tickets.items()}

    def _hold(self, digest: str) -> Progress:
        if digest in self._failed:
            return self._failed[digest][0]
        if digest not in self._held:
            try:
                if not self._store.folder(digest).is_dir():
                    return adapters.download_progress(self._store, digest)
                self._held[digest] = adapters.hold(self._store, digest, self._folder)
            except (EngineError, OSError) as error:
                failure = Progress(state="failed", message=str(error))
                self._failed[digest] = (failure, time.monotonic() + adapters.RETRY_AFTER)
                return failure
        return Progress(state="ready")
