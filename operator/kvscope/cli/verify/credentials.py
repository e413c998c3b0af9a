"""Reads the user's keys. An argument is not quoted until it has worked, since it may be the key itself."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvscope.cli.verify.errors import VerifyError

MAX_CREDENTIALS = 8
_MAX_LENGTH = 32 << 10


@dataclass(frozen=True)
class Credential:
    name: str
    """The file or variable that it came from."""
    secret: str = field(repr=False)


@dataclass(frozen=True)
class Callers:
    separate: tuple[Credential, ...]
    """Each is in a scope of its own."""
    peers: tuple[Credential, ...] = ()
    """In the same scope as the first of `separate`."""

    def __post_init__(self) -> None:
        if not 2 <= len(self.separate) <= MAX_CREDENTIALS:
            raise VerifyError(
                f"give 2 to {MAX_CREDENTIALS} credentials of different scopes, with --key-file or --key-env"
            )
        if len({credential.secret for credential in self.separate}) < len(self.separate):
            raise VerifyError("two of the credentials are the same; give one for each scope")


def read_credentials(
    files: Sequence[Path], variables: Sequence[str], *, option: str
) -> tuple[Credential, ...]:
    found = []
    for number, path in enumerate(files, start=1):
        try:
            with path.open(encoding="utf-8-sig") as file:
                found.append(_credential(str(path), file.read(_MAX_LENGTH + 1)))
        except (OSError, UnicodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
            raise VerifyError(f"{option}-file number {number} cannot be read: {cause}") from None
    for number, variable in enumerate(variables, start=1):
        if variable not in os.environ:
            raise VerifyError(f"{option}-env number {number} is not the name of an exported variable")
        found.append(_credential(f"${variable}", os.environ[variable]))
    return tuple(found)


def _credential(name: str, text: str) -> Credential:
    secret = text.strip()
    if not (secret and secret.isascii() and secret.isprintable() and len(text) <= _MAX_LENGTH):
        raise VerifyError(f"{name} must hold one key or token, on one line")
    return Credential(name, secret)
