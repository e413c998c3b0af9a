"""What every source is asked, and how it fails."""

from kvscope_runtime.contract.artifacts import Access
from kvscope_runtime.contract.encoding import Document
from kvscope_runtime.contract.files import Role


class SourceRequest(Document):
    uri: str
    role: Role
    endpoint: str | None = None
    digest: str | None = None
    """Refuse any other content."""
    exclude: tuple[str, ...] = ()
    ready_marker: str | None = None
    timeout: float = 60.0
    access: Access = Access()
    allowed_endpoints: tuple[str, ...] = ("*",)
    """The operator's list of `host[:port]` patterns that users may name."""


class SourceError(Exception):
    """A failed resolution. The message names the cause and the remedy, and never holds a credential."""

    def __init__(
        self, reason: str, message: str, *, stalled: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.stalled = stalled
        """Waiting will not help: a person has to change something."""
        self.retry_after = retry_after
