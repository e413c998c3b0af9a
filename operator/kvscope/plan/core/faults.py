"""Keeps an error in the object that caused it, so that the rest of a namespace is still planned."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kvscope.api.common import Resource
from kvscope.plan.core.verdicts import Verdict, stalled


@dataclass(frozen=True)
class Fault:
    resource: Resource
    verdict: Verdict
    error: Exception | None = None
    """Set when no check foresaw it."""


class Faults(dict[str, Fault]):
    """The first fault of each object, by uid. It becomes that object's status."""

    @contextmanager
    def contain(self, resource: Resource, part: str) -> Iterator[None]:
        """Abandons the block on an error. What was set before it must be safe to go on with."""
        try:
            yield
        except Exception as error:
            # Not the error's text, which may quote a Secret.
            message = (
                f"{part} could not be planned ({type(error).__name__}); undo the last edit of this object or "
                "of what it names, and report the operator's log as a bug"
            )
            self.setdefault(resource.uid, Fault(resource, stalled("InternalError", message), error))
