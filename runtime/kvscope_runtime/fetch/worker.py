"""One thread for each artifact, so that a slow or broken source never holds up another."""

import itertools
import logging
import random
import threading
from pathlib import Path

from kvscope_runtime.contract.artifacts import Download, FetchFailure
from kvscope_runtime.contract.pod import failure_file
from kvscope_runtime.fetch.disk import write_atomically
from kvscope_runtime.fetch.errors import Cancelled, SourceError, unforeseen
from kvscope_runtime.fetch.store import Store

MAX_BACKOFF = 120.0
MAX_BACKOFF_AFTER_MISMATCH = 1800.0
"""Each such attempt moves gigabytes, and the remedy usually comes as a new plan, which ends the wait."""

log = logging.getLogger(__name__)


class Worker(threading.Thread):
    """Fetches one digest from any of the places that have it, until that works or it is stopped."""

    def __init__(
        self, places: tuple[Download, ...], *, store: Store, state: Path | None, attempts: int | None = None
    ) -> None:
        super().__init__(daemon=True)
        self.places = places
        self.stop = threading.Event()
        self.error: SourceError | None = None
        self._store = store
        self._failure = state and failure_file(state, places[0].artifact.digest)
        self._attempts = attempts and attempts * len(places)

    def run(self) -> None:
        for attempt, download in enumerate(itertools.cycle(self.places), start=1):
            try:
                self.error = self._try(download)
            except Cancelled:
                return
            if self.stop.is_set():
                return
            self._publish()
            if self.error is None:
                return
            log.warning("%s: %s: %s", download.artifact.uri, self.error.reason, self.error.message)
            if attempt == self._attempts or self.stop.wait(_backoff(attempt, self.error)):
                return

    def cancel(self) -> None:
        self.stop.set()
        if self._failure:
            self._failure.unlink(missing_ok=True)

    def _try(self, download: Download) -> SourceError | None:
        try:
            self._store.fill(download, stop=self.stop)
        except SourceError as error:
            return error
        except Cancelled:
            raise
        except Exception as error:
            return unforeseen(error)
        return None

    def _publish(self) -> None:
        if self._failure is None:
            return
        try:
            if self.error:
                failure = FetchFailure(reason=self.error.reason, message=self.error.message)
                write_atomically(self._failure, failure.model_dump_json())
            else:
                self._failure.unlink(missing_ok=True)
        except OSError as error:  # A full disk must not end the retries.
            log.error("cannot record the outcome in %s: %s", self._failure, error.strerror)


def _backoff(attempt: int, error: SourceError) -> float:
    most = MAX_BACKOFF_AFTER_MISMATCH if error.reason == "ContentMismatch" else MAX_BACKOFF
    delay = min(0.5 * 2.0 ** min(attempt - 1, 16), most) * random.uniform(0.8, 1.2)
    return max(delay, error.retry_after or 0.0)
