"""Takes one consistent picture of a source: pin, list, check, hash what is not known yet, and list again.

The steps are the same for every source, so the same bytes get the same digest wherever they are kept.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter

from pydantic import ValidationError

from kvscope.sources import checks, omissions
from kvscope.sources.protocol import ListedFile, Source, SourceError, SourceRequest, too_many_files
from kvscope_runtime.contract.artifacts import Artifact
from kvscope_runtime.contract.files import MAX_FILES, File, content_digest, is_selected, part_by_name
from kvscope_runtime.fetch.reader import PARALLEL_FILES, Stored, read_exactly

_UNKNOWN = "0" * 64


def snapshot(
    source: Source, request: SourceRequest, *, endpoint: str | None, previous: Artifact | None
) -> Artifact:
    pin = source.pin()
    unmoved = pin and previous and (previous.uri, previous.endpoint) == (pin.uri, endpoint)
    if pin and previous and unmoved and not _needs_recheck(previous, request):
        return previous.model_copy(update={"revision": pin.revision})
    entries, left_out = _list(source, request)
    known = {_key(file): file for file in previous.files if file.ref} if previous else {}
    same_names = {path for path, _, _ in known} == {entry.path for entry in entries}
    # Only JSON files name others.
    if (
        request.recheck
        or not same_names
        or any(_key(e) not in known for e in entries if e.path.endswith(".json"))
    ):
        omissions.check(source, request, entries=entries, left_out=left_out)
    if known.keys() == set(map(_key, entries)):
        files = tuple(known.values())
    else:
        checks.check_indexes(source, entries, request)
        describe = partial(_describe, source, in_place=pin is None)
        with ThreadPoolExecutor(PARALLEL_FILES) as pool:
            files = tuple(pool.map(lambda entry: known.get(_key(entry)) or describe(entry), entries))
        if pin is None and _list(source, request)[0] != entries:
            raise SourceError(
                "UploadNotFinished", "files changed while they were hashed; wait, or use a ready marker"
            )
    return Artifact(
        uri=pin.uri if pin else request.uri,
        sub_path=pin.sub_path if pin else None,
        endpoint=endpoint,
        revision=pin.revision if pin else content_digest(files),
        files=files,
        warning=source.warning(entries),
    )


def _needs_recheck(previous: Artifact, request: SourceRequest) -> bool:
    """Packed layers would be read whole, and every release that takes them has made these checks."""
    if request.recheck and previous.is_packed:
        # The Model may have had a tokenizer source then.
        return request.needs_tokenizer and not any(omissions.is_vocabulary(f.path) for f in previous.files)
    return request.recheck


def _list(source: Source, request: SourceRequest) -> tuple[list[ListedFile], set[str]]:
    """The selected files, and the names of the others.

    A marker is content only if it would be so anyway, as an `adapter_config.json` that is written last.
    """
    marker, left_out = request.ready_marker, set[str]()
    selected = partial(is_selected, role=request.role, include=request.include, exclude=request.exclude)

    def wanted(path: str) -> bool:
        if selected(path):
            return True
        left_out.add(path)
        return path == marker

    listed = sorted(source.entries(wanted), key=attrgetter("path"))
    if request.sub_path and not (listed or left_out):
        raise SourceError("NotFound", f"the source has no folder {request.sub_path!r}; correct subPath")
    entries = [entry for entry in listed if selected(entry.path)]
    if len(entries) > MAX_FILES:
        raise too_many_files(MAX_FILES)
    for entry in entries:
        _file(entry, _UNKNOWN)  # Refuses a bad name before anything is read under it.
    if marker:
        found = next((entry for entry in listed if entry.path == marker), None)
        checks.check_marker(found, entries, name=marker)
    checks.check_names(entries, request.role, left_out=left_out)
    checks.check_included(entries, request.include, left_out=left_out)
    return entries, left_out


def _key(file: Stored) -> tuple[str, int, str]:
    return file.path, file.size, file.ref


def _describe(source: Source, entry: ListedFile, *, in_place: bool) -> File:
    """Only a source that is written in place can show half a file."""
    if in_place and entry.path.endswith(".safetensors"):
        checks.check_not_truncated(source, entry)
    if part_by_name(entry.path) is None:
        checks.check_not_pickled(source, entry)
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
