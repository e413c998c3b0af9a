"""The grammar of source URIs and endpoints. Whatever passes is safe to put into a URL or a path."""

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from kvscope_runtime.contract.files import LEAVES_FOLDER
from kvscope_runtime.fetch.errors import SourceError

DOCKER_HUB = "registry-1.docker.io"
_DOCKER_HUB_NAMES = ("docker.io", "index.docker.io", DOCKER_HUB)

_HUB_NAME = r"\w[\w.-]{0,95}"
_HUB = re.compile(rf"hf://((?:{_HUB_NAME}/)?{_HUB_NAME})(?:@(\w[^\s~^:?*\[\\]*))?", re.ASCII)
_BUCKET = re.compile(r"s3://([A-Za-z0-9][\w.-]{1,254})(?:/(.*))?", re.ASCII)
_CLAIM = re.compile(r"pvc://([a-z0-9][a-z0-9.-]{0,252})(?:/(.*))?")
# The grammar of the OCI distribution specification.
_COMPONENT = r"[a-z0-9]+(?:(?:\.|_|__|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    r"(?:(?P<registry>localhost|(?=[^/]*[.:])(?:[A-Za-z0-9.-]+|\[[0-9a-fA-F:]+\])(?::\d{1,5})?)/)?"
    rf"(?P<repository>{_COMPONENT}(?:/{_COMPONENT})*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)


@dataclass(frozen=True)
class HubRepo:
    name: str
    revision: str


@dataclass(frozen=True)
class BucketPrefix:
    bucket: str
    prefix: str
    """Empty, or ending in a slash."""


@dataclass(frozen=True)
class ClaimPath:
    claim: str
    path: str


@dataclass(frozen=True)
class OciReference:
    """An image or an artifact in a registry."""

    name: str
    """As it was written, without tag or digest."""
    registry: str
    repository: str
    tag: str | None
    digest: str | None


Location = HubRepo | BucketPrefix | ClaimPath | OciReference


def parse_uri(uri: str) -> Location:
    if uri.startswith("oci://"):
        return parse_reference(uri.removeprefix("oci://"))
    if uri.isprintable() and ".." not in uri.split("/"):
        if match := _HUB.fullmatch(uri):
            return HubRepo(match[1], match[2] or "main")
        if match := _BUCKET.fullmatch(uri):
            prefix = (match[2] or "").strip("/")
            return BucketPrefix(match[1], prefix and f"{prefix}/")
        if match := _CLAIM.fullmatch(uri):
            return ClaimPath(match[1], (match[2] or "").strip("/"))
    raise _invalid(
        "the uri is not of the form hf://org/repo[@revision], oci://registry/repository[:tag], "
        "s3://bucket/prefix or pvc://claim/path, or it has a '..' in it; correct it, and give a folder of a "
        "repository as subPath"
    )


def parse_folder(sub_path: str) -> str:
    """With one slash at its end."""
    if re.search(LEAVES_FOLDER, sub_path) or not sub_path.isprintable():
        raise _invalid("subPath must be a folder inside the source, without . or .. in it; correct it")
    return sub_path.rstrip("/") + "/"


def parse_reference(text: str) -> OciReference:
    match = _REFERENCE.fullmatch(text) if len(text) <= 512 else None
    if not match:
        raise _invalid(
            "the reference is not of the form [registry/]repository[:tag][@sha256:<64 hex digits>] "
            "with a lower-case repository; correct it"
        )
    registry, repository = registry_host(match["registry"] or DOCKER_HUB), match["repository"]
    if registry == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    return OciReference(text[: match.end("repository")], registry, repository, match["tag"], match["digest"])


def registry_host(name: str) -> str:
    return DOCKER_HUB if name.lower() in _DOCKER_HUB_NAMES else name.lower()


def parse_endpoint(url: str) -> str:
    """The URL without a trailing slash. It is not quoted in the error, since it may hold a password."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not re.fullmatch(r"https?://[\w.:\[\]-]+(/[^\s?#\\]*)?", url, re.ASCII):
        raise _invalid("an endpoint must be http(s)://host[:port][/path], with no user, password or query")
    return url.rstrip("/")


def _invalid(message: str) -> SourceError:
    return SourceError("InvalidSource", message, stalled=True)
