"""Fetches the keys with which an OpenID Connect issuer signs tokens."""

import json
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import jwt

from kvscope.sources.endpoints import check_endpoint
from kvscope.sources.protocol import SourceError
from kvscope_runtime.fetch.web import Web

MAX_KEYS = 64
_ANSWER_LIMIT = 256 << 10
# Certificate chains are left out: they are most of a key set's size, and a bundle has only 1 MiB.
_KEPT_MEMBERS = ("kty", "kid", "alg", "use", "n", "e", "crv", "x", "y")


def fetch_key_set(
    issuer: str, *, jwks_uri: str | None, ca: str | None, allowed_endpoints: Sequence[str], timeout: float
) -> dict[str, Any]:
    """A JWK Set of public signing keys, in a stable order so that an unchanged set changes no bundle."""

    def get(url: str) -> dict[str, Any]:
        if not url.startswith("https://") or not url.isprintable():
            raise SourceError("InvalidIssuer", "an issuer and its jwks_uri must be https URLs", stalled=True)
        endpoint = check_endpoint(url.partition("?")[0], allowed_endpoints)
        with closing(Web(endpoint, subject=endpoint, ca=ca, timeout=timeout)) as web:
            return _object(web.get(url, limit=_ANSWER_LIMIT).content, endpoint)

    if jwks_uri is None:
        discovery = get(issuer.rstrip("/") + "/.well-known/openid-configuration")
        jwks_uri = discovery.get("jwks_uri")
        if discovery.get("issuer") != issuer or not isinstance(jwks_uri, str):
            raise SourceError(
                "InvalidIssuer",
                f"the discovery document of {issuer} names another issuer or no jwks_uri; "
                "write the issuer exactly as its tokens do, with or without the trailing slash",
            )
    return public_key_set(get(jwks_uri))


def public_key_set(key_set: dict[str, Any]) -> dict[str, Any]:
    """Drops what cannot verify a signature, and any key whose secret has been published with it.

    None may be left: the issuer has then withdrawn its keys. Go writes an empty list as null.
    """
    listed = key_set.get("keys", False)
    if not isinstance(listed, list | None):
        raise SourceError("InvalidKeySet", 'the key set has no list of "keys"; check the jwks_uri')
    keys = [
        {name: key[name] for name in _KEPT_MEMBERS if name in key}
        for key in listed or ()
        if _is_public_signing_key(key)
    ]
    if len(keys) > MAX_KEYS:
        raise SourceError(
            "InvalidKeySet", f"the key set has {len(keys)} signing keys; it may have {MAX_KEYS} at most"
        )
    return {"keys": sorted(keys, key=lambda key: json.dumps(key, sort_keys=True))}


def _is_public_signing_key(key: object) -> bool:
    if not isinstance(key, dict) or key.get("kty") not in ("RSA", "EC", "OKP") or "d" in key:
        return False
    try:
        jwt.PyJWK(key)
        return key.get("use", "sig") == "sig" and "verify" in key.get("key_ops", ["verify"])
    except (jwt.PyJWTError, ValueError, TypeError):
        return False


def _object(body: bytes, url: str) -> dict[str, Any]:
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise SourceError("InvalidResponse", f"{url} is not a JSON object; check the issuer and jwks_uri")
    return value
