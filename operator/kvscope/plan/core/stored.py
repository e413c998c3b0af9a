"""What the operator stores between reconciles. Every later release must open these formats."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from kvscope.api.base import ApiModel
from kvscope.api.engine import EngineSpec
from kvscope.api.model import ResolvedModel
from kvscope.api.source import Pin
from kvscope_runtime.contract.artifacts import FetchPlan
from kvscope_runtime.contract.bundle import Bundle
from kvscope_runtime.contract.encoding import Document, digest_of
from kvscope_runtime.contract.identity import identity_digest
from kvscope_runtime.contract.pod import BUNDLE_KEY, FETCH_KEY

LEDGER_KEY = "ledger.json.gz"


class Version(ApiModel):
    number: int
    identity: dict[str, str]
    model_name: str
    model: ResolvedModel
    draft: Pin | None = None
    """The files of the Model that drafts."""
    source_claims: tuple[str, ...] = ()
    """The claims that this version's pods mount to read from."""

    @property
    def digest(self) -> str:
        return identity_digest(self.identity)


class RollRecord(ApiModel):
    """A ControllerRevision's data: one change that restarted pods. Several may share a version."""

    format: Literal[1] = 1
    version: Version
    engine: EngineSpec
    engine_image: str
    runtime_image: str
    runtime_image_is_default: bool
    store_claim: str | None = None
    shape: dict[str, str]
    """A digest of each setting that restarts pods but is not part of the identity."""
    template: dict[str, Any] = {}
    """Kept as rendered, so that a release that renders it otherwise restarts no pod."""
    cause: str = ""

    @property
    def digest(self) -> str:
        return digest_of([self.version.digest, self.shape])


class AdapterPin(Document):
    pin: Pin
    model_name: str
    base_digest: str | None


class AdapterState(Document):
    active: AdapterPin | None = None
    staged: AdapterPin | None = None
    """Being loaded; it becomes `active` once every Ready pod has it."""


class Ledger(Document):
    """The operator's own part of a bundle's Secret, so that one write changes policy and its memory."""

    format: Literal[1] = 1
    version: Version
    adapters: dict[str, AdapterState] = {}
    """By the Adapter's uid."""


@dataclass(frozen=True)
class BundleSet:
    """The content of one version's Secret."""

    bundle: Bundle
    fetch: FetchPlan
    ledger: Ledger

    def pack(self) -> dict[str, bytes]:
        return {BUNDLE_KEY: self.bundle.pack(), FETCH_KEY: self.fetch.pack(), LEDGER_KEY: self.ledger.pack()}

    @classmethod
    def unpack(cls, entries: Mapping[str, bytes]) -> "BundleSet":
        return cls(
            Bundle.unpack(entries[BUNDLE_KEY]),
            FetchPlan.unpack(entries[FETCH_KEY]),
            Ledger.unpack(entries[LEDGER_KEY]),
        )


def size_of(entries: Mapping[str, bytes]) -> int:
    return sum(map(len, entries.values()))
