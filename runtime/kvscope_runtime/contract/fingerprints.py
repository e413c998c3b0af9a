"""The fingerprints in a request's record, which the gate writes and `kvscope simulate` reads.

Each covers a prompt from its start to the end of one block, under a key that follows from the request's salt.
So two are equal only where the cache itself would hit, and without the key none confirms a guess.
"""

import base64
import hashlib
from array import array
from collections.abc import Iterable, Sequence

CHARACTERS = 8
"""Of each. They stand one after another in one string."""
MOST = 4096
"""In one record."""


def fingerprints(
    tokens: Sequence[int], *, key: bytes, size: int, most: int, media: Iterable[tuple[int, str]] = ()
) -> str:
    """`media` are the place and the identifier of each image or sound, for which tokens only hold room."""
    count, width = min(len(tokens) // size, most), size * array("q").itemsize
    data = array("q", tokens[: count * size]).tobytes()
    extras: dict[int, list[tuple[int, str]]] = {}
    for item in media:
        extras.setdefault(item[0] // size, []).append(item)
    hasher, digests = hashlib.blake2b(key=key, digest_size=CHARACTERS * 6 // 8), []
    for block in range(count):
        hasher.update(data[block * width : (block + 1) * width])
        if block in extras:
            hasher.update(repr(extras[block]).encode())
        digests.append(hasher.digest())
    return base64.b64encode(b"".join(digests)).decode()
