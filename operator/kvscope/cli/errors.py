"""Exit codes, and the one error that a command shows as a line in place of a traceback."""

NO = 1
"""The command ran, and its answer is no: not valid, not Ready, not found, not in time, or changed."""
TROUBLE = 2
"""The command could not do its work: bad arguments, no cluster, no permission."""


class CliError(Exception):
    """The message names the cause and the remedy."""

    def __init__(self, message: str, *, code: int = TROUBLE) -> None:
        super().__init__(message)
        self.code = code


class NoCluster(CliError):
    """None is configured, or the one that is does not answer."""
