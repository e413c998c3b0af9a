"""Resolution in a Job's pod, for sources that the operator cannot or must not read itself.

The outcome is one line of the pod's log: a termination message holds only 4 KiB, and the pod has no
Kubernetes credentials. A failed resolution is an outcome too, so the Job is not restarted for it.
"""

import base64
import os
import sys
import zlib
from pathlib import Path

from kvscope.sources.protocol import SourceError, SourceRequest
from kvscope.sources.resolve import resolve_here
from kvscope_runtime.contract.artifacts import Artifact
from kvscope_runtime.contract.encoding import Document

ENV_JOB_INPUT = "KVSCOPE_JOB_INPUT"
_PREFIX = "kvscope-result: "


class JobInput(Document):
    request: SourceRequest
    previous: Artifact | None = None


class _Outcome(Document):
    artifact: Artifact | None = None
    reason: str = ""
    message: str = ""
    stalled: bool = False
    retry_after: float | None = None


def run(job: JobInput) -> str:
    """The log: a line for people, then one for `parse_result`."""
    try:
        artifact = resolve_here(job.request, previous=job.previous)
        summary, outcome = f"resolved {artifact.revision}", _Outcome(artifact=artifact)
    except SourceError as error:
        summary = f"{error.reason}: {error.message}"
        outcome = _Outcome(
            reason=error.reason, message=error.message, stalled=error.stalled, retry_after=error.retry_after
        )
    return f"{summary}\n{_PREFIX}{base64.b64encode(outcome.pack()).decode()}"


def parse_result(log: str) -> Artifact:
    results = [line.removeprefix(_PREFIX) for line in log.splitlines() if line.startswith(_PREFIX)]
    try:
        outcome = _Outcome.unpack(base64.b64decode(results[-1]))
    except (IndexError, ValueError, OSError, EOFError, zlib.error):
        raise SourceError(
            "JobFailed", "the Job that resolves this source left no result; read its pod's log and events"
        ) from None
    if outcome.artifact is None:
        raise SourceError(
            outcome.reason, outcome.message, stalled=outcome.stalled, retry_after=outcome.retry_after
        )
    return outcome.artifact


if __name__ == "__main__":
    path = os.environ.get(ENV_JOB_INPUT) or sys.exit(f"set {ENV_JOB_INPUT} to the file of a packed JobInput")
    print(run(JobInput.unpack(Path(path).read_bytes())))
