"""Pins the engine's image: a tag becomes the digest that every node will pull."""

from collections.abc import Sequence
from contextlib import closing

from kvscope.sources.endpoints import check_endpoint
from kvscope.sources.protocol import SourceError
from kvscope_runtime.fetch.locations import parse_reference
from kvscope_runtime.fetch.logins import Login, logins_in_configs
from kvscope_runtime.fetch.registry import Registry


def resolve_image(
    reference: str,
    *,
    pull_secrets: Sequence[str],
    ca: str | None,
    allowed_endpoints: Sequence[str],
    plain_http: Sequence[str],
    timeout: float,
) -> str:
    """`name@sha256:...`. Of a multi-platform image it is the index's digest, which fits every node."""
    image = parse_reference(reference)
    if image.digest:
        return f"{image.name}@{image.digest}"
    scheme = "http" if image.registry in plain_http else "https"
    endpoint = check_endpoint(f"{scheme}://{image.registry}", allowed_endpoints)

    def pin(login: Login | None) -> str:
        with closing(Registry(image, endpoint=endpoint, login=login, ca=ca, timeout=timeout)) as registry:
            return f"{image.name}@{registry.digest(image.tag or 'latest')}"

    # Like the kubelet, try each pull secret that matches.
    logins = logins_in_configs(pull_secrets, host=image.registry, repository=image.repository)
    for login in logins[:-1]:
        try:
            return pin(login)
        except SourceError as error:
            if error.reason not in ("AccessDenied", "NotFound", "UntrustedTokenRealm"):
                raise
    return pin(logins[-1] if logins else None)
