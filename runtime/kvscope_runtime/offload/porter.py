"""Carries one worker's rows to files and back, on threads of its own. The model's thread never waits."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from kvscope_runtime.offload import sealing
from kvscope_runtime.offload.backlog import Backlog
from kvscope_runtime.offload.names import file_of
from kvscope_runtime.offload.orders import Deliveries, ReadResult, Shipment
from kvscope_runtime.offload.rows import Bytes, Rows

READERS = 2
"""For each shipment."""
TURN = 8
"""Files, after which another scope has its turn."""
PATIENCE = 2.0
SLOWEST_RATE = 100e6
LONGEST_READ = 15.0
"""A read gets `PATIENCE` seconds and the time of its bytes at `SLOWEST_RATE`, but no more than this."""
LONGEST_WRITE = 15.0
"""No file of a shipment is begun later than this, since its room is not kept for ever."""

logger = logging.getLogger(__name__)


class _Trip:
    def __init__(self, shipment: Shipment, rows: Rows, *, deadline: float) -> None:
        self.shipment = shipment
        self.versions = [rows.versions[parcel.slot] for parcel in shipment.parcels]
        self.left: Iterator[int] = iter(range(len(shipment.parcels)))
        self.results: list[str | None] = [None] * len(shipment.parcels)
        """For each file that has been tried, why it failed, or nothing."""
        self.filled = 0
        self.deadline = deadline
        self.is_over = False


class Porter:
    def __init__(
        self,
        rows: Rows,
        *,
        worker: int,
        context: bytes,
        readers: Backlog,
        writers: Backlog,
        clock: Callable[[], float],
    ) -> None:
        """`context` says how this worker lays its bytes out. A file written in another way is foreign."""
        self._rows = rows
        self._worker = worker
        self._context = b"%d %b" % (worker, context)
        self._readers = readers
        self._writers = writers
        self._clock = clock
        self._reads: list[_Trip] = []
        self._unwritten: deque[int] = deque()
        self._has_warned = False

    def write(self, shipment: Shipment) -> None:
        trip = _Trip(shipment, self._rows, deadline=self._clock() + LONGEST_WRITE)
        self._go_on(self._writers, trip, self._write)

    def read(self, shipment: Shipment) -> None:
        self._rows.reassign(parcel.slot for parcel in shipment.parcels)
        allowed = min(PATIENCE + len(shipment.parcels) * self._rows.length / SLOWEST_RATE, LONGEST_READ)
        self._reads.append(trip := _Trip(shipment, self._rows, deadline=self._clock() + allowed))
        for _ in range(READERS):
            self._go_on(self._readers, trip, self._read)

    def deliveries(self) -> Deliveries | None:
        if not (self._reads or self._unwritten):
            return None
        reads = [delivery for trip in self._reads if (delivery := self._end(trip))]
        self._reads = [trip for trip in self._reads if not trip.is_over]
        unwritable = sum(self._unwritten.popleft() for _ in range(len(self._unwritten)))
        return Deliveries(reads, unwritable) if reads or unwritable else None

    def _end(self, trip: _Trip) -> ReadResult | None:
        results = trip.results
        while trip.filled < len(results) and results[trip.filled] == "":
            trip.filled += 1
        failure = results[trip.filled] if trip.filled < len(results) else ""
        if failure is None and self._clock() < trip.deadline:
            return None
        trip.is_over = True
        self._rows.reassign(parcel.slot for parcel in trip.shipment.parcels[trip.filled :])
        return ReadResult(trip.shipment.ticket, trip.filled, "slow" if failure is None else failure)

    def _go_on(self, backlog: Backlog, trip: _Trip, carry: Callable[[_Trip, int, Bytes], bool]) -> None:
        backlog.submit(trip.shipment.scope, partial(self._take_turn, backlog, trip, carry))

    def _take_turn(self, backlog: Backlog, trip: _Trip, carry: Callable[[_Trip, int, Bytes], bool]) -> None:
        buffer, carried = np.empty(self._rows.length + sealing.SLACK, np.int8), 0
        try:
            for index in islice(trip.left, TURN):
                if trip.is_over or not carry(trip, index, buffer):
                    return
                carried += 1
        finally:
            buffer[:] = 0  # Or freed memory would keep what an erasure has removed.
        if carried == TURN:
            self._go_on(backlog, trip, carry)

    def _write(self, trip: _Trip, index: int, buffer: Bytes) -> bool:
        slot, seal, used = trip.shipment.parcels[index]
        if self._clock() >= trip.deadline or not self._rows.copy_out(slot, trip.versions[index], buffer):
            return False
        plain = buffer.data.cast("B")[: self._rows.length]
        try:
            sealing.write(self._path(trip, index), plain, key=seal.key, context=self._context, used=used)
        except FileNotFoundError:  # Its scope has been retired.
            return False
        except OSError as error:
            self._unwritten.append(1)
            if not self._has_warned:
                self._has_warned = True
                logger.warning("The disk tier cannot write, so it keeps less: %s", error.strerror)
            return False
        return True

    def _read(self, trip: _Trip, index: int, buffer: Bytes) -> bool:
        slot, seal, _ = trip.shipment.parcels[index]
        try:
            sealing.read(self._path(trip, index), buffer.data.cast("B"), key=seal.key, context=self._context)
            result = "" if self._rows.copy_in(slot, trip.versions[index], buffer) else "slow"
        except sealing.InvalidFile:
            result = "invalid"
        except FileNotFoundError:
            result = "missing"
        except OSError:
            result = "unreadable"
        trip.results[index] = result
        return not result

    def _path(self, trip: _Trip, index: int) -> Path:
        return Path(trip.shipment.folder, file_of(trip.shipment.parcels[index].seal.name, self._worker))
