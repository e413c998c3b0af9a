"""The one way in which the sandbox fails."""


class SandboxError(Exception):
    """The message is for the user: it names the cause and, where there is one, the remedy."""
