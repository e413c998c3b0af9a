"""Keeps a store equal to a fetch plan."""

import logging
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from kvscope_runtime.contract.artifacts import Download, FetchPlan
from kvscope_runtime.fetch.errors import SourceError
from kvscope_runtime.fetch.holds import HEARTBEAT
from kvscope_runtime.fetch.store import Store, store_error
from kvscope_runtime.fetch.worker import Worker

POLL_INTERVAL = 0.05
_ONCE_ATTEMPTS = 3

log = logging.getLogger(__name__)


class Fetcher:
    def __init__(self, store: Store, state: Path | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._store = store
        self._state = state
        self._clock = clock
        self._workers: dict[str, Worker] = {}
        self._dropped: dict[str, float] = {}
        """Until when each digest that left the plan is kept, for the requests that still run on it."""
        self._next_heartbeat = 0.0
        self._pruner: threading.Thread | None = None
        self._prune_due = False

    def apply(self, plan: FetchPlan) -> None:
        wanted = _by_digest(plan)
        for digest, worker in list(self._workers.items()):
            # New credentials or a new location end the backoff. Finished content is not fetched again.
            if worker.places != wanted.get(digest):
                self._workers.pop(digest).cancel()
                self._dropped[digest] = self._clock() + plan.keep_dropped
        self._dropped = {digest: until for digest, until in self._dropped.items() if digest not in wanted}
        new = {digest: self._worker(wanted[digest]) for digest in wanted if digest not in self._workers}
        self._workers |= new
        self._hold()
        for worker in new.values():
            worker.start()

    def tick(self) -> None:
        now = self._clock()
        expired = [digest for digest, until in self._dropped.items() if until <= now]
        for digest in expired:
            del self._dropped[digest]
        if expired or now >= self._next_heartbeat:
            self._next_heartbeat = now + HEARTBEAT
            self._hold()
            self._look_again()
            self._prune_due = True
        # Deleting 140 GB takes a while, in which a new plan must still be noticed.
        if self._prune_due and not (self._pruner and self._pruner.is_alive()):
            self._prune_due = False
            self._pruner = threading.Thread(target=self._prune, daemon=True)
            self._pruner.start()

    def follow(self, plan_file: Path) -> None:
        """Never returns. A plan that cannot be read leaves the last one in force."""
        seen, started = None, False
        while True:
            if (stamp := _stamp(plan_file)) != seen:
                seen = stamp
                try:
                    plan = read_plan(plan_file)
                except SourceError as error:
                    log.error("%s", error.message)
                else:
                    log.info("following plan %d, of %d downloads", plan.serial, len(plan.downloads))
                    self.apply(plan)
                    started = True
            if started:
                self.tick()
            time.sleep(POLL_INTERVAL)

    def fill_once(self, plan: FetchPlan) -> SourceError | None:
        """Returns what kept the model or the tokenizer out of the store. An adapter may fail."""
        for digest, places in _by_digest(plan).items():
            self._workers[digest] = self._worker(places, _ONCE_ATTEMPTS if _is_essential(places) else 1)
        self._hold()
        self._prune()
        for worker in self._workers.values():
            worker.start()
        for worker in sorted(self._workers.values(), key=lambda worker: not _is_essential(worker.places)):
            while worker.is_alive():
                worker.join(HEARTBEAT)
                self._hold()
            if worker.error and _is_essential(worker.places):
                return worker.error
        self._prune()
        return None

    def _worker(self, places: tuple[Download, ...], attempts: int | None = None) -> Worker:
        return Worker(places, store=self._store, state=self._state, attempts=attempts)

    def _look_again(self) -> None:
        """Brings back what was deleted from the store by hand."""
        for digest, worker in self._workers.items():
            if not worker.is_alive() and not self._store.has(digest):
                self._workers[digest] = self._worker(worker.places)
                self._workers[digest].start()

    def _hold(self) -> None:
        try:
            self._store.hold({*self._workers, *self._dropped})
        except OSError as error:  # The workers meet the same fault, and report it to the engine.
            log.error("%s", store_error(error).message)

    def _prune(self) -> None:
        try:
            self._store.prune()
        except OSError as error:
            log.error("pruning failed: %s", store_error(error).message)


def read_plan(path: Path) -> FetchPlan:
    try:
        return FetchPlan.unpack(path.read_bytes())
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise SourceError(
            "InvalidPlan", f"the fetch plan cannot be read ({type(error).__name__}); check the operator's log"
        ) from None


def _by_digest(plan: FetchPlan) -> dict[str, tuple[Download, ...]]:
    places: dict[str, tuple[Download, ...]] = {}
    for download in plan.downloads:
        digest = download.artifact.digest
        places[digest] = (*places.get(digest, ()), download)
    return places


def _is_essential(places: tuple[Download, ...]) -> bool:
    return any(download.role != "adapter" for download in places)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size
