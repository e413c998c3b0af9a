"""The operator's list of endpoints that users may name."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from kvscope.sources.protocol import SourceError
from kvscope_runtime.fetch.locations import DOCKER_HUB, parse_endpoint


def is_allowed(url: str, patterns: Sequence[str]) -> bool:
    """A pattern is `host[:port]`, with `*` for any text. Without a port it allows the scheme's own only."""
    parts = urlsplit(url)
    default_port = 443 if parts.scheme == "https" else 80
    host, port = parts.hostname or "", parts.port or default_port
    names = (host, "docker.io") if host == DOCKER_HUB else (host,)
    for pattern in (pattern.strip().lower() for pattern in patterns):
        glob, colon, ports = pattern.rpartition(":")
        if not colon or pattern.endswith("]"):
            glob, ports = pattern, "*" if pattern == "*" else str(default_port)
        if fnmatchcase(str(port), ports) and any(fnmatchcase(name, glob.strip("[]")) for name in names):
            return True
    return False


def check_endpoint(url: str, patterns: Sequence[str]) -> str:
    """Returns the URL without a trailing slash, if it is well formed and allowed."""
    url = parse_endpoint(url)
    if not is_allowed(url, patterns):
        raise SourceError(
            "EndpointNotAllowed",
            f"{urlsplit(url).netloc} is not among the operator's allowed endpoints "
            f"({', '.join(patterns) or 'none'}); use one of those, or ask its administrator to add this one",
            stalled=True,
        )
    return url
