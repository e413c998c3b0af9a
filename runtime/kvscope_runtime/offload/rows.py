"""A worker's part of the memory tier, shared between the model's thread and those that use the disk.

No slot is ever pinned for the disk. The scheduler may give one away at any time, and a transfer that was
still to use it then finds that its version has changed.
"""

import threading
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.int8]


class Rows:
    def __init__(self, arrays: Sequence[Bytes]) -> None:
        """Each is `[slot, byte]`. A slot is its row in all of them."""
        self.length = sum(array.shape[1] for array in arrays)
        self.versions = [0] * len(arrays[0])
        self._arrays = arrays
        self._lock = threading.Lock()

    def reassign(self, slots: Iterable[int]) -> None:
        """Call before anything else overwrites them."""
        with self._lock:
            for slot in slots:
                self.versions[slot] += 1

    def wipe(self, slots: list[int]) -> None:
        self.reassign(slots)
        for array in self._arrays:
            array[slots] = 0

    def copy_out(self, slot: int, version: int, into: Bytes) -> bool:
        if self.versions[slot] == version:
            np.concatenate([array[slot] for array in self._arrays], out=into[: self.length])
        return self.versions[slot] == version

    def copy_in(self, slot: int, version: int, data: Bytes) -> bool:
        with self._lock:
            if self.versions[slot] != version:
                return False
            at = 0
            for array in self._arrays:
                array[slot] = data[at : (at := at + array.shape[1])]
            return True
