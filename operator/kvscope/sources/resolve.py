"""Turns an alias into pinned content: checks where the request may go, opens its source, takes a snapshot."""

from contextlib import closing

from kvscope.sources.endpoints import check_endpoint
from kvscope.sources.folder import FolderSource
from kvscope.sources.hub import HubSource
from kvscope.sources.oci import OciSource
from kvscope.sources.protocol import Source, SourceError, SourceRequest
from kvscope.sources.pvc import PvcSource
from kvscope.sources.snapshot import snapshot
from kvscope_runtime.contract.artifacts import Artifact, names_keys
from kvscope_runtime.contract.encoding import digest_of
from kvscope_runtime.fetch import hub
from kvscope_runtime.fetch.errors import unforeseen
from kvscope_runtime.fetch.locations import ClaimPath, HubRepo, OciReference, parse_folder, parse_uri

_AMAZON_S3 = "https://s3.amazonaws.com"

_MAX_REFUSED = 64
_refused: dict[str, Artifact] = {}
"""Content that did not match its request's digest, kept so that each retry does not hash it all again."""


def needs_job(request: SourceRequest) -> bool:
    """Whether only a pod beside the user's own can read the source: by its volumes, or as its identity."""
    if request.uri.startswith("s3://"):
        return not names_keys(request.access.secret)
    return request.uri.startswith("pvc://")


def resolve(request: SourceRequest, *, previous: Artifact | None) -> Artifact:
    """`previous` is the last result for the same place, patterns and marker. It only saves work."""
    if needs_job(request):  # The operator's own identity and files are never lent to a user.
        raise SourceError("JobRequired", "this source can only be resolved by a Job", stalled=True)
    return resolve_here(request, previous=previous)


def resolve_here(request: SourceRequest, *, previous: Artifact | None) -> Artifact:
    """Like `resolve`, but with whatever identity and claims this process has."""
    question = digest_of(request.model_dump(mode="json"))
    try:
        request = _narrowed(request)
        endpoint = request.endpoint and check_endpoint(request.endpoint, request.allowed_endpoints)
        with closing(_open(request, endpoint)) as source:
            artifact = snapshot(source, request, endpoint=endpoint, previous=_refused.pop(question, previous))
    except SourceError:
        raise
    except Exception as error:
        raise unforeseen(error) from None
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


def _narrowed(request: SourceRequest) -> SourceRequest:
    """A bucket's or claim's uri can name the folder itself, so that nothing else is listed."""
    if not request.sub_path or not request.uri.startswith(("s3://", "pvc://")):
        return request
    uri = f"{request.uri.rstrip('/')}/{parse_folder(request.sub_path).rstrip('/')}"
    return request.model_copy(update={"uri": uri, "sub_path": None})


def _open(request: SourceRequest, endpoint: str | None) -> Source:
    folder = request.sub_path and parse_folder(request.sub_path)
    source = _open_whole(request, endpoint)
    return FolderSource(source, folder, read_by_name=isinstance(source, HubSource)) if folder else source


def _open_whole(request: SourceRequest, endpoint: str | None) -> Source:
    place, access, timeout = parse_uri(request.uri), request.access, request.timeout
    if isinstance(place, ClaimPath):
        return PvcSource(place, marker=request.ready_marker, include=request.include)
    if isinstance(place, HubRepo):
        check_endpoint(endpoint or hub.DEFAULT_ENDPOINT, request.allowed_endpoints)
        return HubSource(place, endpoint=endpoint, access=access, timeout=timeout)
    if isinstance(place, OciReference):
        check_endpoint(endpoint or f"https://{place.registry}", request.allowed_endpoints)
        return OciSource(place, endpoint=endpoint, access=access, timeout=timeout)
    check_endpoint(endpoint or _AMAZON_S3, request.allowed_endpoints)
    from kvscope.sources.s3 import S3Source  # boto3 takes 10 MB, which only its users should pay.

    return S3Source(place, endpoint=endpoint, access=access, timeout=timeout)
