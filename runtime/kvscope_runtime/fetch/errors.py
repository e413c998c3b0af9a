"""How reading from a source fails, in the operator and in the fetcher alike."""

import logging
import traceback

log = logging.getLogger(__name__)


class SourceError(Exception):
    """The message names the cause and the remedy. It never holds a credential or a server's own words."""

    def __init__(
        self, reason: str, message: str, *, stalled: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.stalled = stalled
        """Waiting will not help: a person has to change something."""
        self.retry_after = retry_after


class Interrupted(SourceError):
    """A connection failed or went quiet, so a transfer may go on from where it stopped."""


class Cancelled(Exception):
    """The content is no longer wanted."""


def status_error(status: int, *, subject: str, anonymous: bool, retry_after: float | None) -> SourceError:
    """A repository may be created, and access granted, with no change in the cluster: these are retried."""
    if status in (401, 403) and anonymous:
        return SourceError(
            "AccessDenied",
            f"access to {subject} was refused (HTTP {status}): it is missing or private; "
            "check that it exists, or add a secretRef (for an image, a pull secret)",
        )
    if status in (401, 403):
        return SourceError(
            "AccessDenied",
            f"access to {subject} was refused (HTTP {status}); "
            "check that the credentials in its Secret, or the pod's identity, are valid and may read it",
        )
    if status == 404:
        return SourceError(
            "NotFound",
            f"{subject} was not found; check its name and revision, and give credentials if it is private",
        )
    if status == 429:
        return SourceError(
            "RateLimited",
            f"the server of {subject} is limiting requests (HTTP 429); poll less often or give credentials",
            retry_after=retry_after,
        )
    return SourceError(
        "SourceUnavailable",
        f"the server of {subject} answered HTTP {status}; check the endpoint and the server's health",
        retry_after=retry_after,
    )


def unreachable(host: str, cause: object) -> SourceError:
    if "CERTIFICATE_VERIFY_FAILED" in str(cause):
        return SourceError(
            "CertificateNotTrusted",
            f"the certificate of {host} is not trusted, has expired or is for another name; "
            "put its CA in the Secret that certSecretRef names",
        )
    if "WRONG_VERSION_NUMBER" in str(cause) or "RECORD_LAYER_FAILURE" in str(cause):
        return SourceError("SourceUnreachable", f"{host} does not speak TLS; name it as http://{host}")
    return Interrupted(
        "SourceUnreachable",
        f"the connection to {host} failed ({type(cause).__name__}); check the endpoint, DNS and egress rules",
    )


def timed_out(host: str, seconds: float) -> SourceError:
    return Interrupted(
        "Timeout", f"{host} did not answer in {seconds:g} s; check the server, or raise the source's timeout"
    )


def unexpected_answer(subject: str, what: str) -> SourceError:
    return SourceError("InvalidResponse", f"the server of {subject} sent {what}; check the endpoint")


def unforeseen(error: Exception) -> SourceError:
    """Its text could hold a credential or a signed URL, so only its type and place are shown."""
    kind = type(error).__name__
    log.error("%s at\n%s", kind, "".join(traceback.format_tb(error.__traceback__)))
    return SourceError("SourceUnavailable", f"reading the source failed with {kind}; check the endpoint")
