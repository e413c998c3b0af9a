"""Pinned content, and the half of a bundle that tells the fetcher where to get it."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from kvscope_runtime.contract.encoding import Document
from kvscope_runtime.contract.features import SUB_PATHS, Needs
from kvscope_runtime.contract.files import File, Role, content_digest

PACKED_REF = "packed:"
"""Starts the `ref` of a file inside a registry's tar or compressed layer."""


class Artifact(Document):
    """What an alias stood for at one moment."""

    uri: str
    """The location, pinned as far as its source allows: `hf://org/repo@<commit>`, `oci://…@sha256:…`."""
    sub_path: Annotated[str | None, Needs(SUB_PATHS)] = None
    """The files' folder in a hub's repository. Other sources find them by `uri` and `File.ref` alone."""
    endpoint: str | None = None
    revision: str
    """For people: `main@<commit>`."""
    files: tuple[File, ...]
    warning: str | None = None
    """Why this pin is weaker than it could be, such as a bucket without versions."""

    @property
    def digest(self) -> str:
        return content_digest(self.files)

    @property
    def is_packed(self) -> bool:
        """Only a pod with the feature `packedLayers` can fetch it."""
        return any(file.ref.startswith(PACKED_REF) for file in self.files)


class Access(Document):
    """What lets a client in at one endpoint."""

    secret: dict[str, str] = Field(default={}, repr=False)
    """The entries of the source's Secret, as text."""
    ca: str | None = None
    """PEM certificates to trust."""


def names_keys(secret: Mapping[str, str]) -> bool:
    """Of an S3 source. A misspelt key is an error, and never a silent change to the pod's own identity."""
    return bool(secret.keys() - {"AWS_REGION", "AWS_DEFAULT_REGION"})


class Download(Document):
    role: Role
    artifact: Artifact
    access: Access = Access()
    timeout: float = 60.0
    """For how many seconds a connection may be silent."""


class FetchPlan(Document):
    """Everything that a pod's store should hold, most urgent first. Only the fetcher sees it."""

    format: Literal[1] = 1
    serial: int
    downloads: tuple[Download, ...]
    keep_dropped: float = 900.0
    """For how many seconds content that left the plan stays: vLLM may re-read an adapter as it drains."""


class FetchFailure(Document):
    """Left by the fetcher for the engine to report, and removed when the download succeeds."""

    reason: str
    message: str
