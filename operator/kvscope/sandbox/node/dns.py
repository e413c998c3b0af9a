"""Answers for `SERVICE.NAMESPACE.svc.*`, over UDP. Containers find it in `KVSCOPE_NAMESERVER`."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

Addresses = Callable[[str, str], Sequence[str]]
"""Those of a Service, by its name and namespace."""

_HEADER = struct.Struct("!6H")
_AUTHORITATIVE_ANSWER, _NO_SUCH_NAME, _TYPE_A = 0x8580, 3, 1


def reply_to(query: bytes, addresses: Addresses) -> bytes:
    """RFC 1035, section 4.1, for one question."""
    labels, at = [], _HEADER.size
    while size := query[at]:
        labels.append(query[at + 1 : at + 1 + size].decode().lower())
        at += 1 + size
    found = addresses(labels[0], labels[1]) if labels[2:3] == ["svc"] else ()
    answers = found if int.from_bytes(query[at + 1 : at + 3]) == _TYPE_A else ()
    flags = _AUTHORITATIVE_ANSWER | (0 if found else _NO_SUCH_NAME)
    header = _HEADER.pack(int.from_bytes(query[:2]), flags, 1, len(answers), 0, 0)
    record = struct.pack("!3HIH", 0xC000 | _HEADER.size, _TYPE_A, 1, 5, 4)
    return header + query[_HEADER.size : at + 5] + b"".join(record + socket.inet_aton(a) for a in answers)


@contextlib.asynccontextmanager
async def serve_names(addresses: Addresses) -> AsyncIterator[str]:
    """Gives the server's `host:port`."""

    class Protocol(asyncio.DatagramProtocol):
        def datagram_received(self, data: bytes, sender: Any) -> None:
            with contextlib.suppress(IndexError, ValueError):
                transport.sendto(reply_to(data, addresses), sender)

    loop = asyncio.get_running_loop()
    transport, _ = await loop.create_datagram_endpoint(Protocol, local_addr=("127.0.0.1", 0))
    with contextlib.closing(transport):
        yield "{}:{}".format(*transport.get_extra_info("sockname"))
