"""One file: `MAGIC`, a random nonce, the bytes under AES-256-GCM, and the tag.

Nothing is synced. A file that a crash has torn fails its tag, as an altered or a foreign one does.
"""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

MAGIC = b"kvscope\x01"
"""Its last byte is the format's version."""
_NONCE, _TAG = 12, 16
_HEAD = len(MAGIC) + _NONCE
SLACK = 16
"""A buffer to decrypt into is so much longer than what it gets."""
PAGE = 4096
# The model's thread needs the interpreter too, and gets it at each read and write.
_PIECE = 1 << 18


class InvalidFile(Exception):
    pass


def size_on_disk(length: int) -> int:
    return -(-(_HEAD + length + _TAG) // PAGE) * PAGE


def write(path: Path, plain: memoryview, *, key: bytes, context: bytes, used: float) -> None:
    """It appears at once, with `used` as its time of modification."""
    nonce, draft = secrets.token_bytes(_NONCE), path.with_name(f"{path.name}.{secrets.token_hex(4)}.part")
    cipher = Cipher(algorithms.AES256(key), modes.GCM(nonce)).encryptor()
    cipher.authenticate_additional_data(MAGIC + context)
    try:
        with draft.open("xb") as file:
            file.write(MAGIC + nonce)
            for at in range(0, len(plain), _PIECE):
                file.write(cipher.update(plain[at : at + _PIECE]))
            file.write(cipher.finalize() + cipher.tag)
        os.utime(draft, (used, used))
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        raise


def read(path: Path, into: memoryview, *, key: bytes, context: bytes) -> None:
    """Fills all of `into` but its `SLACK`. Unless this returns, what it holds must not be used."""
    length = len(into) - SLACK
    with path.open("rb") as file:
        head = file.read(_HEAD)
        if os.fstat(file.fileno()).st_size != _HEAD + length + _TAG or not head.startswith(MAGIC):
            raise InvalidFile
        try:
            cipher = Cipher(algorithms.AES256(key), modes.GCM(head[len(MAGIC) :])).decryptor()
            cipher.authenticate_additional_data(MAGIC + context)
            for at in range(0, length, _PIECE):
                cipher.update_into(file.read(min(_PIECE, length - at)), into[at:])
            cipher.finalize_with_tag(file.read(_TAG))
        except (InvalidTag, ValueError):
            raise InvalidFile from None
