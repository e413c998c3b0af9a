"""Real tiers for a `Rig`: kvscope's own copies, files and encryption, over blocks of 16 bytes.

Nothing runs by itself. A store stays in flight until it is waited for, and the disk's work waits for `work`.
"""

import contextlib
import functools
import itertools
import os
import random
import time
from collections.abc import MutableMapping
from concurrent.futures import Future
from unittest import mock

import torch
from vllm.v1.outputs import KVConnectorOutput

from kvscope_runtime.contract import pod
from kvscope_runtime.offload.backlog import Backlog
from kvscope_runtime.offload.porter import Porter
from kvscope_runtime.offload.sealing import PAGE
from kvscope_runtime.vllm_bridge.compat import connector, tier_settings
from kvscope_runtime.vllm_bridge.compat.movers import PlainMover
from kvscope_runtime.vllm_bridge.engine_core import disk_reads, tiers
from kvscope_runtime.vllm_bridge.worker.copies import Copies

WORKERS = 2
"""Each holds one word of a block."""


class LateMover(PlainMover):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._numbers, self._due, self._done = itertools.count(1), {}, []

    def store(self, blocks, slots):
        self._due[number := next(self._numbers)] = functools.partial(super().store, blocks, slots)
        return number

    def wait(self, copies):
        for number in [each for each in self._due if each <= max(copies, default=0)]:
            self._due.pop(number)()
            self._done.append(number)

    def settle(self):
        self.wait(list(self._due))

    def finished(self):
        done, self._done = self._done, []
        return done


class Threads:
    """As `Lanes`, with each scope's work in order."""

    def __init__(self, **_):
        self.lanes = {}

    def submit_for(self, scope, work):
        self.lanes.setdefault(scope, []).append((future := Future(), work))
        return future

    def run_one(self, choose):
        lane = self.lanes[scope := choose(list(self.lanes))]
        future, work = lane.pop(0)
        if not lane:
            del self.lanes[scope]
        future.set_result(work())


class Column(MutableMapping):
    """By block, an object that the block's bytes name, and so that travels with them."""

    def __init__(self, words, values):
        self._words, self._values = words, values

    def __getitem__(self, block):
        if not self._words[block]:
            raise KeyError(block)
        return self._values[self._words[block] - 1]

    def __setitem__(self, block, value):
        self._values.append(value)
        self._words[block] = len(self._values)

    def __delitem__(self, block):
        self._words[block] = 0

    def __iter__(self):
        return iter(self._words.nonzero()[0].tolist())

    def __len__(self):
        return len(self._words.nonzero()[0])


class Tiering:
    def __init__(self, *, memory, disk=0, folder=None, version="1", values=None, seed=0):
        """Sizes are in the pool's blocks. Two that share a `folder` must share `values` too."""
        self.memory, self.disk, self.folder, self.version = memory, disk, folder, version
        self.values = [] if values is None else values
        self.pace = None
        """How many pieces of the disk's work are done in each step; None is all."""
        self.holds_writes = False
        self._random = random.Random(seed)
        self._writers = []
        self._threads = []
        self._epoch = time.time()

    @contextlib.contextmanager
    def building(self, rig, config, *, blocks):
        """Around the making of the scheduler."""
        self.devices = [torch.zeros((blocks, 8), dtype=torch.int8) for _ in range(WORKERS)]
        self.movers = [LateMover([device], slots=self.memory) for device in self.devices]
        self.copies = [
            Copies(mover, functools.partial(self._porter, worker=worker, clock=lambda: rig.now))
            for worker, mover in enumerate(self.movers)
        ]
        variables = {pod.ENV_MEMORY_TIER: "1", pod.ENV_DISK_TIER: str(self.disk * WORKERS * PAGE)}
        variables |= {
            pod.ENV_DISK_TIER_DIR: str(self.folder),
            pod.ENV_IDENTITY: "sha256:" + self.version * 64,
        }
        stock_init = connector.TierConnector.__init__

        def init(each, vllm_config, role, kv_cache_config):
            with mock.patch.object(connector, "get_offloading_group_ids", lambda _: ()):
                stock_init(each, vllm_config, role, kv_cache_config)
            each.slots, each.row_bytes, each.workers, each.copies_all = self.memory, 8, WORKERS, True

        files = functools.partial(tiers.DiskFiles, clock=lambda: self._epoch + rig.now)
        config.kv_transfer_config = tier_settings.transfer_config(1)
        disk_reads.GLANCE = 0
        with (
            mock.patch.dict(os.environ, variables),
            mock.patch.object(connector.TierConnector, "__init__", init),
            mock.patch.multiple(tiers, Lanes=self._new_threads, DiskFiles=files),
        ):
            yield

    def on_device(self, worker):
        return Column(self.devices[worker].numpy().view("int64")[:, 0], self.values)

    def in_memory(self, worker):
        return Column(self.movers[worker].host[0].numpy().view("int64")[:, 0], self.values)

    def files(self):
        return sorted(self.folder.glob("*/*/*")) if self.disk else []

    def work(self, most=None, *, scope=None):
        """Of all scopes, or of only that one."""
        for _ in itertools.count() if most is None else range(most):
            free = [each for each in self._threads if not (self.holds_writes and each in self._writers)]
            if not (busy := [each for each in free if (scope in each.lanes if scope else each.lanes)]):
                return
            self._random.choice(busy).run_one(lambda lanes: scope or self._random.choice(lanes))

    def settle(self):
        for mover in self.movers:
            mover.settle()

    def carry_out(self, orders, zeroed):
        for copies, device in zip(self.copies, self.devices, strict=True):
            copies.before_zeroing(orders, zeroed)
            device.numpy()[list(zeroed)] = 0
            if orders:
                copies.after_zeroing(orders)

    def answer(self):
        self.work(self.pace)
        answers = [found for copies in self.copies if (found := copies.porter.deliveries())]
        joined = functools.reduce(lambda one, other: one.aggregate(other), answers) if answers else None
        return KVConnectorOutput(kv_connector_worker_meta=joined)

    def _new_threads(self, **_):
        self._threads.append(Threads())
        return self._threads[-1]

    def _porter(self, rows, *, worker, clock):
        readers, writers = Backlog(self._new_threads()), Backlog(self._new_threads())
        self._writers.append(self._threads[-1])
        return Porter(rows, worker=worker, context=b"", readers=readers, writers=writers, clock=clock)
