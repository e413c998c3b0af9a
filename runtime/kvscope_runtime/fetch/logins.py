"""Finds the user name and password for a registry, in a Docker config or a plain Secret."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from kvscope_runtime.fetch.credentials import clean, invalid_secret
from kvscope_runtime.fetch.locations import registry_host


@dataclass(frozen=True)
class Login:
    authorization: str = field(repr=False)
    token_hosts: tuple[str, ...] = ()
    """Other hosts that the Secret trusts with this password, should the registry name one for its tokens."""


def logins_in_secret(secret: Mapping[str, str], *, host: str, repository: str) -> list[Login]:
    if ".dockerconfigjson" in secret:
        return logins_in_configs([secret[".dockerconfigjson"]], host=host, repository=repository)
    if "username" in secret and "password" in secret:
        token_hosts = tuple(clean(secret.get("tokenHost", "")).split())
        return [Login(_basic(f"{clean(secret['username'])}:{clean(secret['password'])}"), token_hosts)]
    if secret:
        raise invalid_secret("give it a .dockerconfigjson entry, or username and password")
    return []


def logins_in_configs(configs: Sequence[str], *, host: str, repository: str) -> list[Login]:
    """Matches as the kubelet does: `*` stands for one label of a host, and the longest path comes first."""
    found: list[tuple[str, Login]] = []
    for config in configs:
        entries = _entries(config)
        for (pattern, path), authorization in entries.items():
            if _host_matches(host, pattern) and f"{repository}/".startswith(path and f"{path}/"):
                same_login = tuple(other for (other, _), value in entries.items() if value == authorization)
                found.append((path, Login(authorization, same_login)))
    return [login for _, login in sorted(found, key=lambda pair: -len(pair[0]))]


def _entries(config: str) -> dict[tuple[str, str], str]:
    entries = {}
    try:
        for key, entry in json.loads(clean(config))["auths"].items():
            host, _, path = re.sub(r"^https?://", "", key).partition("/")
            place = registry_host(host), re.sub(r"^v[12](/|$)", "", path).strip("/")
            if entry.get("auth"):
                entries[place] = _basic(base64.b64decode(entry["auth"]).decode().strip())
            elif entry.get("username"):
                entries[place] = _basic(f"{entry['username']}:{entry['password']}")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise invalid_secret(
            "its .dockerconfigjson is not a Docker config; make it with kubectl create secret docker-registry"
        ) from None
    return entries


def _host_matches(host: str, pattern: str) -> bool:
    (name, _, port), (glob, _, wanted_port) = host.partition(":"), pattern.partition(":")
    same_depth = name.count(".") == glob.count(".")
    return host == pattern or (port == wanted_port and same_depth and fnmatchcase(name, glob))


def _basic(user_and_password: str) -> str:
    return "Basic " + base64.b64encode(user_and_password.encode()).decode()
