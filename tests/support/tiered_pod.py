"""An `EnginePod` with tiers, as the operator would give them."""

from pathlib import Path
from unittest import mock

from kvscope.sandbox.processes import Process
from kvscope_runtime.contract import pod as layout
from tests.support import engine
from tests.support.waiting import eventually

FROM_MEMORY, FROM_DISK = ({"Cache-Control": f"kvscope-tier={tier}"} for tier in ("memory", "disk"))


def variables(memory, disk, claim):
    tiers = {layout.ENV_MEMORY_TIER: memory, layout.ENV_DISK_TIER: disk, layout.ENV_DISK_TIER_DIR: claim}
    return {name: str(value) for name, value in tiers.items()}


class TieredPod(engine.EnginePod):
    def __init__(self, folder, *, memory=16 << 20, disk=32 << 20, claim=None, under=(), env=None, **options):
        """`under` is a prefix for its command."""
        self._claim, self._under = Path(claim or Path(folder, "disk")), under
        super().__init__(folder, env=variables(memory, disk, self._claim) | (env or {}), **options)

    def start(self):
        with mock.patch.object(
            engine, "Process", lambda words, **rest: Process([*self._under, *words], **rest)
        ):
            super().start()

    @property
    def disk(self):
        return Path(f"/proc/{self.process.popen.pid}/root{self._claim}") if self._under else self._claim

    def files(self):
        return {path for path in self.disk.glob("*/*/*") if path.suffix != ".part"}

    def apply(self, **policy):
        """Also waits for the scheduler, since a tier is closed to a scope of which that has not heard."""
        report = super().apply(**policy)
        eventually(lambda: self.report().erased == self.bundle.serial)
        return report

    def same_scopes(self):
        return {"tenants": self.bundle.tenants, "scopes": self.bundle.scopes}

    def served(self, response):
        """The tokens from memory and from disk."""
        record = self.record(response)
        return record["memory_tokens"], record["disk_tokens"]
