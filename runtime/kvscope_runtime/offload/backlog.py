"""Work for a disk that may hang: nobody waits to hand it in, and what is waiting is bounded."""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol, TypeVar

T = TypeVar("T")

MOST_FOR_A_SCOPE = 256

logger = logging.getLogger(__name__)


class Threads(Protocol):
    def submit_for(self, scope: str, work: Callable[[], T], /) -> Future[T]:
        """Scopes take turns."""


class Backlog:
    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._waiting: Counter[str] = Counter()
        self._lock = threading.Lock()

    def submit(self, scope: str, work: Callable[[], T]) -> Future[T] | None:
        """None if the scope has too much waiting."""

        def run() -> T:
            with self._lock:
                self._waiting[scope] -= 1
                if not self._waiting[scope]:
                    del self._waiting[scope]
            try:
                return work()
            except Exception:
                logger.exception("The disk tier met an error, and goes on")
                raise

        with self._lock:
            if self._waiting[scope] >= MOST_FOR_A_SCOPE:
                return None
            self._waiting[scope] += 1
        return self._threads.submit_for(scope, run)
