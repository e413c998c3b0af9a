"""Where content comes from, and what it was resolved to."""

import re
from typing import Annotated

from pydantic import Field

from kvscope.api.base import ApiModel, Digest, Free, Name, Period, Rule, Text, matching
from kvscope.api.common import ProxyVariable, Reference
from kvscope_runtime.contract.files import LEAVES_FOLDER, PICKLES, is_pickle

_Inside = Annotated[
    Text,
    Rule(
        f"!self.matches(r'{LEAVES_FOLDER}')",
        lambda path: not re.search(LEAVES_FOLDER, path),
        "must be a path inside the source, such as eagle3/ or adapters/sql, without . or .. in it",
    ),
]
_NO_PICKLE = Rule(
    f"!self.matches(r'(?i)[.]({'|'.join(PICKLES)})$')",
    lambda pattern: not is_pickle(pattern),
    "a file of this type may be a pickle, which can run code; convert it to safetensors",
)


class SourceJob(ApiModel):
    service_account_name: Name | None = None
    """The identity with which the Job reads an `s3://` source that has no `secretRef`."""
    node_selector: dict[str, str] = {}
    """As in a pod."""
    tolerations: tuple[Free, ...] = ()
    """As in a pod; needed when the claim is attached to a tainted node."""
    image_pull_secrets: tuple[Reference, ...] = ()
    """As in a pod."""
    security_context: Free | None = None
    """Replaces the pod's default, for a claim that only a certain user or group can read."""
    env: tuple[ProxyVariable, ...] = Field((), max_length=3)
    """The egress proxy through which the Job reaches the source."""
    timeout: Period = "2h"
    """How long the Job may take to hash the content."""


class Location(ApiModel):
    uri: Annotated[
        str,
        Field(max_length=1024),
        matching(
            r"hf://[^\s/@]+(/[^\s@]+)?(@\S+)?|oci://[^\s/@]+/\S+|s3://[^\s/@]+(/.*)?"
            r"|pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/.*)?",
            "must be hf://org/repo[@revision], oci://registry/repo[:tag|@digest], s3://bucket/prefix "
            "or pvc://claim/path",
        ),
    ]
    """`hf://org/repo@revision`, `oci://registry/repo:tag`, `s3://bucket/prefix` or `pvc://claim/path`."""
    sub_path: _Inside | None = None
    """The folder below `uri` that holds the files. Patterns and the ready marker start from it."""
    endpoint: (
        Annotated[
            Text,
            matching(
                r"https?://[^\s/@?#]+(/[^\s?#]*)?",
                "must be an http:// or https:// URL without credentials; put those in secretRef",
            ),
        ]
        | None
    ) = None
    """A hub mirror, an S3-compatible store, or a registry's plain-HTTP address."""
    secret_ref: Reference | None = None
    """A Secret with the credentials for this source."""
    cert_secret_ref: Reference | None = None
    """A Secret whose `ca.crt` holds the certificates to trust."""
    timeout: Period = "60s"
    """How long one request to the source may take."""

    @property
    def claim(self) -> str | None:
        return self.uri.split("/")[2] if self.uri.startswith("pvc://") else None

    @property
    def origin(self) -> tuple[str, ...]:
        """Who would be sent the credentials."""
        scheme, _, host, *_ = self.uri.split("/")
        return (scheme, self.endpoint or "", host if scheme == "oci:" else "")


class SourceSpec(Location):
    digest: Digest | None = None
    """Refuse any content but this, as `status.resolved.digest` shows it."""
    include: tuple[Annotated[_Inside, _NO_PICKLE], ...] = Field((), max_length=64)
    """Files, folders or glob patterns to take besides the usual ones. Pickles are never taken."""
    exclude: tuple[Text, ...] = Field((), max_length=64)
    """Glob patterns of files to leave out, even if `include` has them."""
    ready_marker: Text | None = None
    """A file that the uploader writes last; content is not taken without it."""
    job: SourceJob | None = None
    """The Job that hashes a `pvc://` source, or an `s3://` source that has no `secretRef`."""


Source = Annotated[
    SourceSpec,
    Rule(
        "!self.uri.startsWith('pvc://') || "
        "!(has(self.endpoint) || has(self.secretRef) || has(self.certSecretRef))",
        lambda s: not s.claim or not (s.endpoint or s.secret_ref or s.cert_secret_ref),
        "a pvc:// source takes no endpoint, secretRef or certSecretRef",
    ),
]


class PinnedFile(ApiModel):
    path: str
    """The file's name."""
    size: int
    """Its length in bytes."""
    sha256: str
    """The hash of its content."""
    ref: str = ""
    """The source's own name for this content, such as an S3 version id."""


class Pin(ApiModel):
    revision: str
    """The alias and what it stood for, such as `main@<commit>`."""
    digest: str
    """The digest of the content, the same wherever it is kept."""
    location: Location
    """Where pods fetch it."""
    files: tuple[PinnedFile, ...]
    """The files that make up the content."""
    source_digest: str
    """A digest of the `source` that this was resolved from."""
    warning: str | None = None
    """Why this pin is weaker than it could be."""
