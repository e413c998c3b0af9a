"""Says which content of a store is still needed, with no help from Kubernetes.

Each fetcher process lists its digests in `<holder>/<process>` and rewrites that file as a heartbeat. A hold
counts while it is fresh. The newest hold of each holder counts for a day more, which covers the time between
the Job that fills a store and the first pod, a version that is scaled to zero, and a quick rollback.
"""

import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from kvscope_runtime.fetch.disk import write_atomically

HEARTBEAT = 60.0
FRESH_FOR = 15 * 60.0
IDLE_FOR = 24 * 3600.0


class Holds:
    """Call its methods with the store's lock held."""

    def __init__(self, folder: Path, holder: str) -> None:
        self._folder = folder
        self._clock = folder / "clock"
        self._own = folder / f"holder-{quote(holder, safe='')}" / secrets.token_hex(8)

    def write(self, digests: Iterable[str]) -> None:
        with suppress(FileNotFoundError):
            os.utime(self._own)  # On a full disk the write fails, and what is held must not lapse.
        write_atomically(self._own, "\n".join(sorted(digests)))

    def sweep(self, *, keep_idle: bool) -> set[str]:
        """Deletes the holds that no longer count, and returns the digests of the others."""
        self._folder.mkdir(exist_ok=True)
        self._clock.touch()
        now = self._clock.stat().st_mtime  # The file server's time, which stamped the holds too.
        held: set[str] = set()
        for holder in self._folder.glob("holder-*"):
            for draft in holder.glob(".*"):  # Left by a writer that was killed.
                draft.unlink()
            ages = {hold: now - hold.stat().st_mtime for hold in holder.iterdir()}
            for hold, age in ages.items():
                if age < FRESH_FOR or (keep_idle and age < IDLE_FOR and age == min(ages.values())):
                    held.update(hold.read_text().split())
                else:
                    hold.unlink()
            with suppress(OSError):
                holder.rmdir()
        return held
