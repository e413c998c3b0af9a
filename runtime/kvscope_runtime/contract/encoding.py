"""The canonical encoding behind every digest, and the base of every stored document."""

import gzip
import hashlib
import json
from typing import Self

from pydantic import BaseModel, ConfigDict


def canonical(value: object) -> bytes:
    """RFC 8785 JSON for the values used here: ASCII keys, strings, small integers, lists, null.

    The engine's image has no RFC 8785 library, and on these values the standard encoder agrees with it.
    """
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()


def digest_of(value: object) -> str:
    return "sha256:" + hashlib.sha256(canonical(value)).hexdigest()


def short(digest: str) -> str:
    """Twelve hex digits: enough for a name or a message, never for a comparison."""
    return digest.removeprefix("sha256:")[:12]


class Document(BaseModel):
    """Unknown fields are ignored, so that a pod reads what a newer operator writes.

    A new field must therefore never take access away, and one of a bundle names the feature that it needs.
    Inputs stay out of validation errors because they hold secrets.
    """

    model_config = ConfigDict(frozen=True, extra="ignore", hide_input_in_errors=True)

    def pack(self) -> bytes:
        """Gzipped JSON, since a Secret holds only 1 MiB."""
        return gzip.compress(self.model_dump_json().encode(), compresslevel=4, mtime=0)

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        return cls.model_validate_json(gzip.decompress(data))
