"""The one error of a verification that could not be carried out."""


class VerifyError(Exception):
    """Names the cause and the remedy, and never holds a credential."""
