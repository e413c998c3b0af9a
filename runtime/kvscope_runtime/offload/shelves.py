"""Keeps the disk tier within its size and its scopes' budgets, and removes what is retired or has expired.

The files are the only record, so pods that share a claim need no lock. Each engine surveys the folder now and
then. Until the next survey it adds no more than its part of the room that it found, plus what it removes
itself. The least recently used block goes first, and of one prompt the last. One thread calls all of this.
"""

import heapq
import math
import os
import secrets
import shutil
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from kvscope_runtime.offload import names, survey
from kvscope_runtime.offload.porter import LONGEST_WRITE

SURVEY_EVERY = 5.0
SURVEY_COST = 50
"""A survey waits at least so many times as long as the last one took."""
UNWRITTEN = LONGEST_WRITE + 5
"""For how many seconds a block keeps its room before its file appears."""
TOUCH_EVERY = 60.0
"""A file's time may lag behind its use by so many seconds, or a tenth of `max_idle`."""
_APART = 1e-5


@dataclass(frozen=True, slots=True)
class Lease:
    """A scope's terms, in blocks."""

    scope: str
    disk_key: str = field(repr=False)
    guaranteed: int
    limit: int
    max_idle: float | None


@dataclass(frozen=True)
class Terms:
    leases: Mapping[str, Lease] = field(default_factory=dict)
    """By the scope's tag."""
    adapter_revisions: Collection[str] = ()

    def allow(self, folder: str) -> bool:
        lease = self.leases.get(folder[: names.SCOPE_DIGITS])
        revisions = ("", *self.adapter_revisions)
        return lease is not None and any(
            names.folder_of(lease.disk_key, each) == folder for each in revisions
        )


class _Shelf:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.tag = path.name[: names.SCOPE_DIGITS]
        self.used: OrderedDict[str, float] = OrderedDict()
        """By name, oldest first."""
        self.touched: dict[str, float] = {}
        """The time that the file has, or will have."""
        self.is_allowed = False

    def forget(self, name: str) -> None:
        del self.used[name], self.touched[name]


class Shelves:
    def __init__(
        self, folder: Path, *, size: int, block_bytes: int, workers: int, clock: Callable[[], float]
    ) -> None:
        """`folder` is this version's. `clock` gives the time of day, as files have it."""
        self.folder = folder
        self.blocks = size // block_bytes
        self.terms = Terms()
        self.held: Counter[str] = Counter()
        """By the scope's tag."""
        self.doomed: set[Path] = set()
        """Retired folders that are not gone yet."""
        self._block_bytes = block_bytes
        self._workers = workers
        self._clock = clock
        self._mark = folder / f".{secrets.token_hex(8)}"
        self._shelves: dict[str, _Shelf] = {}
        self._allowance = 0
        self._dropped: list[float] = []
        """When each block was given room that has been removed since, and whose file may yet appear."""
        self._parts = 1
        """This engine may take one part in so many of free room."""
        self._survey_at = 0.0
        self._more_room_at = math.inf
        """From when an early survey may find room, which is better than to evict."""

    def apply(self, terms: Terms) -> None:
        """A folder that was never allowed may be of a policy that another pod got first, and so waits."""
        for path in survey.folders(self.folder):
            self._shelf(path.name)
        before, self.terms = self.terms, terms
        is_same = set(before.adapter_revisions) == set(terms.adapter_revisions)
        for name, shelf in list(self._shelves.items()):
            was_allowed = shelf.is_allowed
            shelf.is_allowed = shelf.tag in terms.leases if is_same and was_allowed else terms.allow(name)
            if was_allowed and not shelf.is_allowed:
                self.clear(name)

    def tend(self) -> None:
        """Call about once a second."""
        self.doomed = {path for path in self.doomed if not survey.remove(path)}
        if (now := self._clock()) >= self._survey_at:
            self._survey(now)
        else:
            self._say_alive()
        for shelf in self._shelves.values():
            if (lease := self.terms.leases.get(shelf.tag)) is not None:
                if lease.max_idle is not None:
                    self._expire(shelf, now - lease.max_idle)
                if self.held[shelf.tag] > lease.limit:
                    self._evict(self.held[shelf.tag] - lease.limit, only=shelf.tag)
        self._evict(-self._allowance)

    def keep(self, folder: str, wanted: Sequence[str]) -> list[tuple[int, float]]:
        """Notes a use of one prompt's blocks. Returns the index and the time of each to be written."""
        if not (self._shelves[folder].is_allowed if folder in self._shelves else self.terms.allow(folder)):
            return []
        if (now := self._clock()) >= self._more_room_at and self._allowance < len(wanted):
            self._survey(now)
        shelf = self._shelf(folder)
        lease = self.terms.leases[shelf.tag]
        lag = min(TOUCH_EVERY, (lease.max_idle or 10 * TOUCH_EVERY) / 10)
        lacking = [at for at, name in enumerate(wanted) if not self._use(shelf, name, now - at * _APART, lag)]
        self._arrange(shelf, wanted)
        if lacking:
            spared = (shelf, len(wanted) - len(lacking))
            self._evict(self.held[shelf.tag] + len(lacking) - lease.limit, only=shelf.tag, spared=spared)
            del lacking[max(lease.limit - self.held[shelf.tag], 0) :]
            self._evict(len(lacking) - self._allowance, taker=(shelf.tag, len(lacking)), spared=spared)
            del lacking[max(self._allowance, 0) :]
        if lacking:
            shelf.path.mkdir(parents=True, exist_ok=True)
            self.doomed.discard(shelf.path)
            for at in lacking:
                self._add(shelf, wanted[at], now - at * _APART)
            self._allowance -= len(lacking)
            self._arrange(shelf, wanted)
        return [(at, now - at * _APART) for at in lacking]

    def discard(self, folder: str, unwanted: Iterable[str]) -> None:
        shelf = self._shelf(folder)
        for name in unwanted:
            self._remove(shelf, name)

    def clear(self, folder: str) -> None:
        if (shelf := self._shelves.pop(folder, None)) is not None:
            self.held[shelf.tag] -= len(shelf.used)
        if not survey.remove(self.folder / folder):
            self.doomed.add(self.folder / folder)
            self._more_room_at = 0.0  # Only a survey can tell how much of it has gone.
        elif shelf is not None:
            self._allowance += len(shelf.used) // self._parts

    def _shelf(self, folder: str) -> _Shelf:
        if (shelf := self._shelves.get(folder)) is None:
            shelf = self._shelves[folder] = _Shelf(self.folder / folder)
            shelf.is_allowed = self.terms.allow(folder)
        return shelf

    def _use(self, shelf: _Shelf, name: str, now: float, lag: float) -> bool:
        """Returns whether it is there. Another pod may have written it, or removed it."""
        if name in shelf.used and now - shelf.touched[name] < lag:
            shelf.used[name] = now
            return True
        try:
            for path in self._files(shelf, name):
                os.utime(path, (now, now))
        except OSError:
            if name in shelf.used and now - shelf.touched[name] >= UNWRITTEN:
                self._remove(shelf, name)
            return name in shelf.used
        self._add(shelf, name, now)
        return True

    def _add(self, shelf: _Shelf, name: str, used: float) -> None:
        self.held[shelf.tag] += name not in shelf.used
        shelf.used[name] = shelf.touched[name] = used

    @staticmethod
    def _arrange(shelf: _Shelf, wanted: Sequence[str]) -> None:
        for name in reversed(wanted):
            if name in shelf.used:
                shelf.used.move_to_end(name)

    def _remove(self, shelf: _Shelf, name: str) -> None:
        """It gains room only if no other engine has been quicker."""
        removed = 0
        for path in self._files(shelf, name):
            with suppress(FileNotFoundError):
                path.unlink()
                removed += 1
        if name in shelf.used:
            if not removed:
                self._dropped.append(shelf.touched[name])
            shelf.forget(name)
            self.held[shelf.tag] -= 1
            self._allowance += bool(removed)

    def _files(self, shelf: _Shelf, name: str) -> Iterator[Path]:
        return (shelf.path / names.file_of(name, worker) for worker in range(self._workers))

    def _expire(self, shelf: _Shelf, before: float) -> None:
        while shelf.used and shelf.used[name := next(iter(shelf.used))] <= before:
            if (used := survey.last_change(next(self._files(shelf, name)))) > before:
                self._add(shelf, name, used)  # Another pod has used it.
                shelf.used.move_to_end(name)
            else:
                self._remove(shelf, name)

    def _evict(
        self,
        count: int,
        *,
        only: str | None = None,
        taker: tuple[str, int] = ("", 0),
        spared: tuple[_Shelf | None, int] = (None, 0),
    ) -> None:
        """Of `only` that scope, or else of those above their guarantee once the `taker` has so many more.

        The newest so many of the shelf that is `spared` stay.
        """
        if count <= 0:
            return

        def can_give(shelf: _Shelf) -> bool:
            if len(shelf.used) <= (spared[1] if shelf is spared[0] else 0):
                return False
            if only is not None:
                return shelf.tag == only
            lease = self.terms.leases.get(shelf.tag)
            held = self.held[shelf.tag] + (taker[1] if shelf.tag == taker[0] else 0)
            return lease is None or held > lease.guaranteed

        def oldest(shelf: _Shelf) -> tuple[float, str]:
            return next(iter(shelf.used.values())), shelf.path.name

        heap = [oldest(shelf) for shelf in self._shelves.values() if can_give(shelf)]
        heapq.heapify(heap)
        while heap and count > 0:
            shelf = self._shelves[heapq.heappop(heap)[1]]
            if can_give(shelf):
                allowance = self._allowance
                name = next(iter(shelf.used))
                if only is None and self._is_unwritten(shelf, name):
                    continue
                self._remove(shelf, name)
                count -= only is not None or self._allowance > allowance
                if shelf.used:
                    heapq.heappush(heap, oldest(shelf))

    def _is_unwritten(self, shelf: _Shelf, name: str) -> bool:
        """Its file would appear after its room had been given away."""
        is_new = self._clock() - shelf.touched[name] < UNWRITTEN
        return is_new and not all(path.exists() for path in self._files(shelf, name))

    def _survey(self, now: float) -> None:
        self._survey_at, self._more_room_at = now + SURVEY_EVERY, math.inf  # Also if it fails.
        self.folder.mkdir(parents=True, exist_ok=True)
        self._say_alive()
        versions, theirs = 1, 0
        for other in survey.versions(self.folder.parent):
            if other != self.folder:
                is_new = now - survey.last_change(other) < survey.STALE
                if survey.engines(other, now) or is_new or not survey.remove(other):
                    versions, theirs = versions + 1, theirs + survey.bytes_in(other)
        found = {path.name for path in survey.folders(self.folder)}
        for name in found | self._shelves.keys():
            shelf = self._shelf(name)
            self._take_stock(shelf, now)
            newest = max(next(reversed(shelf.used.values()), 0.0), survey.last_change(shelf.path))
            if name not in found or (not shelf.is_allowed and now - newest >= survey.STALE):
                survey.remove(self._shelves.pop(name).path)
            self._say_alive()
        held = Counter[str]()
        for shelf in self._shelves.values():
            held[shelf.tag] += len(shelf.used)
        self.held = held
        # During a roll the versions have equal parts.
        most = min(self.blocks // versions, self.blocks - -(-theirs // self._block_bytes))
        self._dropped = [when for when in self._dropped if now - when < UNWRITTEN]
        free = shutil.disk_usage(self.folder).free // self._block_bytes
        room = min(most - held.total() - len(self._dropped), free)
        engines = survey.engines(self.folder, now)
        # Halved, since the others have not seen what this engine will add, nor it what they will.
        self._parts = 2 * engines if engines > 1 else 1
        self._allowance = room // (self._parts if room > 0 else max(engines, 1))
        took = self._clock() - now
        self._survey_at = now + max(SURVEY_EVERY, SURVEY_COST * took)
        if room - self._allowance > self.blocks // 20:
            self._more_room_at = now + SURVEY_COST // 10 * took

    def _take_stock(self, shelf: _Shelf, now: float) -> None:
        coming = {name: when for name, when in shelf.touched.items() if now - when < UNWRITTEN}
        shelf.touched = coming | survey.blocks_in(shelf.path, now)
        used = [(max(when, shelf.used.get(name, 0.0)), name) for name, when in shelf.touched.items()]
        shelf.used = OrderedDict((name, when) for when, name in sorted(used))

    def _say_alive(self) -> None:
        with suppress(OSError):  # A full disk must still be surveyed.
            self._mark.touch()
            os.utime(self._mark, (now := self._clock(), now))
