"""Questions for the world outside the cluster. A plan asks them; the controllers poll for answers."""

import hashlib
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from kvscope.api.source import Pin, SourceSpec
from kvscope.plan.core.verdicts import Verdict
from kvscope_runtime.contract.artifacts import Access, Artifact
from kvscope_runtime.contract.encoding import Document, digest_of, short
from kvscope_runtime.contract.files import File, Role


class Lookup(Document):
    interval: float
    nonce: str | None = None
    """The `kvscope.dev/reconcile` annotation: a new one makes this a new question."""

    @property
    def key(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()


class ContentLookup(Lookup):
    """Answered by an `Artifact`."""

    owner: dict[str, str]
    role: Role
    source: SourceSpec
    access: Access
    needs_tokenizer: bool = True
    previous: Pin | None = Field(None, exclude=True)


class ImageLookup(Lookup):
    """Answered by `name@sha256:…`."""

    reference: str
    pull_secrets: tuple[str, ...] = Field((), repr=False)
    ca: str | None = None


class KeysLookup(Lookup):
    """Answered by a JWK Set. Without an issuer it is the cluster's own, and names its `issuer`."""

    issuer: str | None = None
    jwks_uri: str | None = None
    ca: str | None = None

    @property
    def name(self) -> str:
        """Of its key set in a bundle."""
        return short(digest_of([self.issuer, self.jwks_uri, self.ca]))


@dataclass(frozen=True)
class Answer:
    value: Any = None
    """The last success, if there was one."""
    failure: Verdict | None = None
    """Set when the latest attempt failed."""


def files_of(pin: Pin) -> tuple[File, ...]:
    return tuple(File(path=f.path, size=f.size, sha256=f.sha256, ref=f.ref) for f in pin.files)


def artifact_of(pin: Pin) -> Artifact:
    return Artifact(
        uri=pin.location.uri,
        sub_path=pin.location.sub_path,
        endpoint=pin.location.endpoint,
        revision=pin.revision,
        files=files_of(pin),
        warning=pin.warning,
    )


def is_pin_of(pin: Pin | None, source: SourceSpec | None) -> bool:
    if pin is None or source is None:
        return pin is None and source is None
    return pin.source_digest == source_digest(source)


def source_digest(source: SourceSpec) -> str:
    """Covers what selects content; how it is reached may change under a pin."""
    fields = [source.uri, source.endpoint, source.digest, source.exclude, source.ready_marker]
    # Only if set, so that the pins of earlier releases stay the pins of their sources.
    later = [source.sub_path, source.include] if source.sub_path or source.include else []
    return digest_of([*fields, *later])
