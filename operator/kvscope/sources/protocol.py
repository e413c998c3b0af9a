"""What every source is asked, and what it answers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from kvscope_runtime.contract.artifacts import Access
from kvscope_runtime.contract.encoding import Document
from kvscope_runtime.contract.files import Role
from kvscope_runtime.fetch.errors import SourceError as SourceError
from kvscope_runtime.fetch.reader import Reader

MAX_LISTED = 50_000
"""How many names a listing may have, selected or not."""


class SourceRequest(Document):
    uri: str
    role: Role
    endpoint: str | None = None
    digest: str | None = None
    """Refuse any other content."""
    sub_path: str | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    ready_marker: str | None = None
    needs_tokenizer: bool = True
    """False for a model whose tokenizer comes from another source."""
    recheck: bool = False
    """Check that nothing is left out even if nothing has changed: an earlier release may not have."""
    timeout: float = 60.0
    """For each request, and for each silence while a file is read. Hashing as a whole may take longer."""
    access: Access = Access()
    allowed_endpoints: tuple[str, ...] = ("*",)
    """The operator's list of `host[:port]` patterns that users may name."""


@dataclass(frozen=True)
class PinnedSource:
    """The name under which a source keeps one state of the content for good."""

    uri: str
    revision: str
    sub_path: str | None = None


@dataclass(frozen=True)
class ListedFile:
    """A file as its source lists it."""

    path: str
    size: int
    ref: str
    """Changes whenever the content may have. Empty if the source cannot tell."""
    sha256: str | None = None
    """Where the source knows it."""
    modified: float | None = None


class Source(Reader, Protocol):
    def pin(self) -> PinnedSource | None:
        """Resolves the alias; later calls see that state. None for a source that is changed in place."""

    def entries(self, wanted: Callable[[str], bool]) -> Iterable[ListedFile]: ...

    def warning(self, entries: Iterable[ListedFile]) -> str | None:
        """Why pinning these is weaker than it could be."""
        return None


def too_many_files(limit: int) -> SourceError:
    return SourceError(
        "TooManyFiles", f"the source has more than {limit} files; name a narrower folder, or set exclude"
    )
