"""Turns an alias into pinned content: pin, list, check, hash what is not known yet, and check again.

The steps are the same for every source, so the same bytes get the same digest wherever they are kept.
"""

import hashlib
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from operator import attrgetter

from pydantic import ValidationError

from kvscope.sources import checks
from kvscope.sources.endpoints import check_endpoint
from kvscope.sources.hub import HubSource
from kvscope.sources.oci import OciSource
from kvscope.sources.protocol import Entry, Source, SourceError, SourceRequest, too_many_files
from kvscope.sources.pvc import PvcSource
from kvscope.sources.s3 import S3Source
from kvscope_runtime.contract.artifacts import Artifact
from kvscope_runtime.contract.encoding import digest_of
from kvscope_runtime.contract.files import MAX_FILES, File, content_digest, is_selected
from kvscope_runtime.fetch import hub
from kvscope_runtime.fetch.bucket import names_keys
from kvscope_runtime.fetch.locations import ClaimPath, HubRepo, Reference, parse_uri
from kvscope_runtime.fetch.reader import PARALLEL_FILES, read_exactly

_AMAZON_S3 = "https://s3.amazonaws.com"
_UNKNOWN = "0" * 64

_MAX_REFUSED = 64
_refused: dict[str, Artifact] = {}
"""Content that did not match its request's digest, kept so that each retry does not hash it all again."""

log = logging.getLogger(__name__)


def needs_job(request: SourceRequest) -> bool:
    """Whether only a pod beside the user's own can read the source: by its volumes, or as its identity."""
    if request.uri.startswith("s3://"):
        return not names_keys(request.access.secret)
    return request.uri.startswith("pvc://")


def resolve(request: SourceRequest, *, previous: Artifact | None) -> Artifact:
    """`previous` is the last result for the same uri, endpoint, exclusions and marker. It only saves work."""
    if needs_job(request):  # The operator's own identity and files are never lent to a user.
        raise SourceError("JobRequired", "this source can only be resolved by a Job", stalled=True)
    return resolve_here(request, previous=previous)


def resolve_here(request: SourceRequest, *, previous: Artifact | None) -> Artifact:
    """Like `resolve`, but with whatever identity and claims this process has."""
    question = digest_of(request.model_dump(mode="json"))
    try:
        endpoint = request.endpoint and check_endpoint(request.endpoint, request.allowed_endpoints)
        with closing(_open(request, endpoint)) as source:
            artifact = _snapshot(source, request, endpoint, _refused.pop(question, previous))
    except SourceError:
        raise
    except Exception as error:  # Its text could hold a credential, so only its type is shown.
        log.debug("resolving %r failed", request.uri, exc_info=True)
        raise SourceError(
            "SourceUnavailable", f"reading the source failed with {type(error).__name__}; check the endpoint"
        ) from None
    if request.digest and artifact.digest != request.digest:
        if len(_refused) >= _MAX_REFUSED:
            _refused.clear()
        _refused[question] = artifact
        raise SourceError(
            "DigestMismatch",
            f"{artifact.revision} has the digest {artifact.digest}, not {request.digest}; "
            "restore the content, or review it and change the source's digest",
        )
    return artifact


def _open(request: SourceRequest, endpoint: str | None) -> Source:
    place, access, timeout = parse_uri(request.uri), request.access, request.timeout
    if isinstance(place, ClaimPath):
        return PvcSource(place, marker=request.ready_marker)
    if isinstance(place, HubRepo):
        check_endpoint(endpoint or hub.DEFAULT_ENDPOINT, request.allowed_endpoints)
        return HubSource(place, endpoint=endpoint, access=access, timeout=timeout)
    if isinstance(place, Reference):
        check_endpoint(endpoint or f"https://{place.registry}", request.allowed_endpoints)
        return OciSource(place, endpoint=endpoint, access=access, timeout=timeout)
    check_endpoint(endpoint or _AMAZON_S3, request.allowed_endpoints)
    return S3Source(place, endpoint=endpoint, access=access, timeout=timeout)


def _snapshot(
    source: Source, request: SourceRequest, endpoint: str | None, previous: Artifact | None
) -> Artifact:
    pin = source.pin()
    if pin and previous and (previous.uri, previous.endpoint) == (pin.uri, endpoint):
        return previous.model_copy(update={"revision": pin.revision})
    entries = _list(source, request)
    known = (
        {(file.path, file.size, file.ref): file for file in previous.files if file.ref} if previous else {}
    )

    def describe(entry: Entry) -> File:
        if file := known.get((entry.path, entry.size, entry.ref)):
            return file
        if pin is None and entry.path.endswith(".safetensors"):
            checks.check_not_truncated(source, entry)
        return _file(entry, entry.sha256 or _hash(source, entry))

    if len(known) != len(entries) or any(
        (entry.path, entry.size, entry.ref) not in known for entry in entries
    ):
        checks.check_indexes(source, entries)
    with ThreadPoolExecutor(PARALLEL_FILES) as pool:
        files = tuple(pool.map(describe, entries))
    if pin is None and (previous is None or files != previous.files) and _list(source, request) != entries:
        raise SourceError(
            "UploadNotFinished", "files changed while they were hashed; wait, or use a ready marker"
        )
    return Artifact(
        uri=pin.uri if pin else request.uri,
        endpoint=endpoint,
        revision=pin.revision if pin else content_digest(files),
        files=files,
        warning=source.warning(entries),
    )


def _list(source: Source, request: SourceRequest) -> Sequence[Entry]:
    """A marker is content only if it would be so anyway, as an `adapter_config.json` that is written last."""
    marker = request.ready_marker
    selected = partial(is_selected, role=request.role, exclude=request.exclude)
    listed = sorted(source.entries(lambda path: path == marker or selected(path)), key=attrgetter("path"))
    entries = [entry for entry in listed if selected(entry.path)]
    if len(entries) > MAX_FILES:
        raise too_many_files(MAX_FILES)
    for entry in entries:
        _file(entry, _UNKNOWN)  # Refuses a bad name before anything is read under it.
    if marker:
        found = next((entry for entry in listed if entry.path == marker), None)
        checks.check_marker(found, entries, name=marker)
    checks.check_names(entries, request.role)
    return entries


def _file(entry: Entry, sha256: str) -> File:
    try:
        return File(path=entry.path, size=entry.size, sha256=sha256, ref=entry.ref)
    except ValidationError:
        raise SourceError(
            "InvalidContent",
            f"the file {entry.path[:200]!r} has a name that is too long or could leave its folder, "
            "or no valid hash; rename or exclude it",
        ) from None


def _hash(source: Source, entry: Entry) -> str:
    hasher = hashlib.sha256()
    for chunk in read_exactly(source, entry):
        hasher.update(chunk)
    return hasher.hexdigest()
