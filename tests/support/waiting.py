"""Polling, for tests of things that happen in other processes."""

import time


def eventually(check, *, timeout=120, interval=0.2):
    """Returns the first truthy result of `check`, which may also assert or look up what is not there."""
    deadline = time.monotonic() + timeout
    while True:
        last_try = time.monotonic() > deadline
        try:
            result = check()
            assert result, f"still {result!r} after {timeout} s"
            return result
        except (AssertionError, LookupError):
            if last_try:
                raise
        time.sleep(interval)
