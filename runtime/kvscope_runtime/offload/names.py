"""Folders, file names and file keys, all from a scope's disk key. Without it they say and open nothing."""

import hmac
import json
from typing import NamedTuple

SCOPE_DIGITS = 24
FOLDER_DIGITS = 32
NAME_DIGITS = 32


class Seal(NamedTuple):
    name: str
    key: bytes

    def __repr__(self) -> str:
        return f"Seal({self.name!r})"


def scope_tag(disk_key: str) -> str:
    return _derive(disk_key, "scope").hex()[:SCOPE_DIGITS]


def folder_of(disk_key: str, adapter_revision: str) -> str:
    """Starts with the scope's tag."""
    return (scope_tag(disk_key) + _derive(disk_key, "revision", adapter_revision).hex())[:FOLDER_DIGITS]


def file_of(name: str, worker: int) -> str:
    return f"{name}.{worker}"


class Sealer:
    """Names and keys cover the whole owner, so a file opens for no other, whatever the engine's hashes do."""

    def __init__(self, disk_key: str, *, salt: str, adapter_revision: str, shape: str) -> None:
        self.folder = folder_of(disk_key, adapter_revision)
        self._key = _derive(disk_key, "blocks", salt, adapter_revision, shape)

    def seal(self, block_hash: bytes, group: int) -> Seal:
        digest = hmac.digest(self._key, block_hash + group.to_bytes(4, "big"), "sha512")
        return Seal(digest[32:].hex()[:NAME_DIGITS], digest[:32])


def _derive(disk_key: str, *parts: str) -> bytes:
    return hmac.digest(disk_key.encode(), json.dumps(parts).encode(), "sha256")
