"""Describes an unforeseen error for the log."""

import traceback


def trace_of(error: Exception) -> str:
    """Where it was raised and its type, but not its text, which may quote a Secret."""
    frames = traceback.format_tb(error.__traceback__, limit=-20)
    return "".join(["Traceback (most recent call last):\n", *frames, type(error).__name__])
