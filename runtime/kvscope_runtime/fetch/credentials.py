"""Reads a source's Secret as people really write it, and never quotes it."""

import ssl
from collections.abc import Mapping
from functools import lru_cache

from kvscope_runtime.fetch.errors import SourceError


def clean(text: str) -> str:
    """Without the byte-order mark and the newline that an editor leaves in a file."""
    return text.removeprefix("\ufeff").strip()


def token_in(secret: Mapping[str, str], *keys: str) -> str | None:
    """The first of `keys` that is set. Its value must be fit for a header."""
    for key in keys:
        if value := clean(secret.get(key, "")):
            if not (value.isascii() and value.isprintable()) or " " in value:
                raise invalid_secret(f"its entry {key} must be one word of ASCII text")
            return value
    return None


def invalid_secret(remedy: str) -> SourceError:
    return SourceError("InvalidSecret", f"the source's Secret cannot be used: {remedy}", stalled=True)


@lru_cache(maxsize=32)
def tls_context(ca: str | None) -> ssl.SSLContext:
    """Trusts `ca` beside the system's authorities, since a private mirror may redirect to a public CDN."""
    context = ssl.create_default_context()
    if ca is not None:
        try:
            # Bundles often carry comments that are not ASCII, which OpenSSL skips but Python refuses.
            context.load_verify_locations(cadata=ca.encode("ascii", "ignore").decode())
        except (ssl.SSLError, ValueError):
            raise SourceError(
                "InvalidSecret", "the CA bundle holds no PEM certificate; correct its ca.crt", stalled=True
            ) from None
    return context
