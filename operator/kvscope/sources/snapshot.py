"""Takes one consistent picture of a source: pin, list, check, hash what is not known yet, and list again.

The steps are the same for every source, so the same bytes get the same digest wherever they are kept.
"""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter

from pydantic import ValidationError

from kvscope.sources import checks
from kvscope.sources.protocol import ListedFile, Source, SourceError, SourceRequest, too_many_files
from kvscope_runtime.contract.artifacts import Artifact
from kvscope_runtime.contract.files import MAX_FILES, File, content_digest, is_selected
from kvscope_runtime.fetch.reader import PARALLEL_FILES, Stored, read_exactly

_UNKNOWN = "0" * 64


def snapshot(
    source: Source, request: SourceRequest, *, endpoint: str | None, previous: Artifact | None
) -> Artifact:
    pin = source.pin()
    if pin and previous and (previous.uri, previous.endpoint) == (pin.uri, endpoint):
        return previous.model_copy(update={"revision": pin.revision})
    entries = _list(source, request)
    known = {_key(file): file for file in previous.files if file.ref} if previous else {}
    if known.keys() == set(map(_key, entries)):
        files = tuple(known.values())
    else:
        checks.check_indexes(source, entries)
        describe = partial(_describe, source, in_place=pin is None)
        with ThreadPoolExecutor(PARALLEL_FILES) as pool:
            files = tuple(pool.map(lambda entry: known.get(_key(entry)) or describe(entry), entries))
        if pin is None and _list(source, request) != entries:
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


def _list(source: Source, request: SourceRequest) -> Sequence[ListedFile]:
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


def _key(file: Stored) -> tuple[str, int, str]:
    return file.path, file.size, file.ref


def _describe(source: Source, entry: ListedFile, *, in_place: bool) -> File:
    """Only a source that is written in place can show half a file."""
    if in_place and entry.path.endswith(".safetensors"):
        checks.check_not_truncated(source, entry)
    return _file(entry, entry.sha256 or _hash(source, entry))


def _file(entry: ListedFile, sha256: str) -> File:
    try:
        return File(path=entry.path, size=entry.size, sha256=sha256, ref=entry.ref)
    except ValidationError:
        raise SourceError(
            "InvalidContent",
            f"the file {entry.path[:200]!r} has a name that is too long or could leave its folder, "
            "or no valid hash; rename or exclude it",
        ) from None


def _hash(source: Source, entry: ListedFile) -> str:
    hasher = hashlib.sha256()
    for chunk in read_exactly(source, entry):
        hasher.update(chunk)
    return hasher.hexdigest()
