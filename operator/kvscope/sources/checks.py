"""Refuses content that is empty, half uploaded or not what its role needs, before any pod sees it."""

import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import closing
from typing import Any

from kvscope.sources.protocol import ListedFile, SourceError, SourceRequest
from kvscope_runtime.contract.files import (
    ADAPTER_FILES,
    LEAVES_FOLDER,
    Role,
    is_excluded,
    is_included,
    is_pickle,
    is_selected,
    part_of,
)
from kvscope_runtime.fetch.reader import Reader, read_exactly

LEFT_OUT = "FileLeftOut"

_SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")
_INDEX_SUFFIX = ".safetensors.index.json"
_JSON_LIMIT = 100_000_000  # The limit of the safetensors format on its header.
_MAX_JSON_VALUES = 1_000_000  # The largest models have about 200,000 tensors.
_LFS_POINTER = b"version https://git-lfs"
# A pickle of protocol 2 to 5, and the zip in which torch saves one.
_PICKLED = re.compile(rb"\x80[\x02-\x05]|PK\x03\x04")


def check_marker(marker: ListedFile | None, entries: Sequence[ListedFile], *, name: str) -> None:
    if marker is None:
        raise SourceError("UploadNotFinished", f"the ready marker {name!r} is missing; write it last")
    # The marker of last night's upload is still there while tonight's is under way.
    for entry in entries:
        if marker.modified is not None and (entry.modified or 0) > marker.modified:
            raise SourceError(
                "UploadNotFinished",
                f"{entry.path!r} is newer than the ready marker {name!r}; write the marker again, last",
            )


def check_names(entries: Sequence[ListedFile], role: Role, *, left_out: Collection[str]) -> None:
    paths = {entry.path for entry in entries}
    if len(paths) < len(entries):
        raise SourceError("InvalidContent", "the source lists one file name twice; upload it again")
    if role == "adapter" and (missing := [path for path in ADAPTER_FILES if path not in paths]):
        raise _incomplete(f"has no {' and no '.join(missing)}", "save the adapter with PEFT, as safetensors")
    if role == "tokenizer" and not any(part_of(path) == "tokenizer" for path in paths):
        raise _incomplete("has no tokenizer files")
    if role == "model":
        _check_model_names({path for path in paths if "/" not in path}, left_out)
    for entry in entries:
        if entry.size == 0 and entry.path.endswith((".safetensors", ".json")):
            raise _incomplete(f"has an empty {entry.path}")


def _check_model_names(paths: set[str], left_out: Collection[str]) -> None:
    if not paths & {"config.json", "params.json"}:
        adapter = "adapter_config.json" in paths
        folders = [path.removesuffix("/config.json") for path in left_out if path.endswith("/config.json")]
        example = f", such as {min(folders, key=lambda name: (len(name), name))[:200]!r}" if folders else ""
        remedy = "declare it as an Adapter" if adapter else f"name its folder in subPath{example}"
        raise _incomplete("has no config.json", remedy)
    # An index may name shards in a folder.
    if not any(path.endswith((".safetensors", _INDEX_SUFFIX)) for path in paths):
        if pickles := [path for path in left_out if is_pickle(path) and "model" in path and "/" not in path]:
            raise omitted(min(pickles), "the model")
        raise _incomplete("has no .safetensors weights", "convert them, since pickles can run code")
    shards = Counter((match[1], int(match[2])) for match in map(_SHARD.fullmatch, paths) if match)
    for (stem, total), found in sorted(shards.items()):
        # Where there is an index it decides, and leftovers of an earlier upload are not loaded.
        if found < total and stem + _INDEX_SUFFIX not in paths:
            raise _incomplete(f"has {found} of the {total} shards of {stem}")


def check_included(
    entries: Sequence[ListedFile], include: Sequence[str], *, left_out: Collection[str]
) -> None:
    """A pattern that takes nothing is a mistake, and the model would run without what it stood for."""
    for pattern in include:
        if not any(is_included(entry.path, [pattern]) for entry in entries):
            if found := [path for path in left_out if is_included(path, [pattern])]:
                raise omitted(min(found), f"the pattern {pattern!r} of include", excluded=True)
            raise _incomplete(f"has no file that matches {pattern!r}", "correct include")


def check_not_pickled(reader: Reader, entry: ListedFile) -> None:
    """For a file of a type that only `include` selects, whose name says nothing of what it holds."""
    if _PICKLED.match(_head(reader, entry, 4)):
        raise SourceError(
            "InvalidContent",
            f"{entry.path!r} is a pickle or an archive, which can run code; convert or exclude it",
            stalled=True,
        )


def check_indexes(reader: Reader, entries: Sequence[ListedFile], request: SourceRequest) -> None:
    """Also keeps an index from leading vLLM to a file that is not part of the digest."""
    paths = {entry.path for entry in entries}
    for index in entries:
        if not index.path.endswith(_INDEX_SUFFIX):
            continue
        folder = index.path[: index.path.rfind("/") + 1]
        try:
            weight_map = _parse(_head(reader, index, _JSON_LIMIT))["weight_map"]
            missing = sorted({folder + shard for shard in weight_map.values()} - paths)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise _incomplete(f"has a {index.path} that is not an index of weights") from None
        for path in missing:
            is_usual = is_selected(path, role=request.role, include=request.include)
            if not (is_usual or re.search(LEAVES_FOLDER, path)):
                raise omitted(path, index.path)
            if is_excluded(path, request.exclude):
                message = f"{index.path} needs {path[:200]!r}, which is excluded; exclude both or neither"
                raise SourceError(LEFT_OUT, message, stalled=True)
        if missing:
            raise _incomplete(
                f"lacks {missing[0][:200]!r}, which {index.path} names", "exclude the index with its shards"
            )


def check_not_truncated(reader: Reader, weights: ListedFile) -> None:
    """A safetensors file says how long it is, so a copy that stopped midway shows in its first bytes."""
    start = _head(reader, weights, len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise _incomplete(f"has a Git LFS pointer in place of {weights.path}", "run git lfs pull")
    length = 8 + int.from_bytes(start[:8], "little")
    if length > _JSON_LIMIT:
        raise _incomplete(f"has a {weights.path} that is not in the safetensors format")
    try:
        header = _parse(_head(reader, weights, length)[8:])
        ends = [tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"]
        length += max(ends, default=0)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise _incomplete(f"has a {weights.path} whose header cannot be read") from None
    if weights.size != length:
        raise _incomplete(f"has {weights.size:,} bytes of {weights.path}, whose header says {length:,}")


def read_json(reader: Reader, entry: ListedFile) -> Any:
    """None if it is not JSON."""
    try:
        return _parse(_head(reader, entry, _JSON_LIMIT))
    except (ValueError, RecursionError):
        return None


def omitted(path: str, user: str, *, excluded: bool = False) -> SourceError:
    """`user` needs a file that is not selected."""
    if is_pickle(path):
        why = "is a pickle, which can run code and is never taken; convert it to safetensors"
    elif excluded:
        why = "is excluded; take it out of exclude"
    else:
        folder, slash, _ = path.rpartition("/")
        why = f"is not taken by default; add {(folder + slash or path)[:200]!r} to include"
    return SourceError(LEFT_OUT, f"{user} needs {path[:200]!r}, which {why}", stalled=True)


def _parse(data: bytes) -> Any:
    """Counts first: parsed, a long list of empty lists would take gigabytes of the operator's memory."""
    if sum(map(data.count, (b",", b"[", b"{"))) > _MAX_JSON_VALUES:
        raise ValueError("too many values")
    return json.loads(data)


def _head(reader: Reader, entry: ListedFile, size: int) -> bytes:
    data = bytearray()
    with closing(read_exactly(reader, entry)) as chunks:
        for chunk in chunks:
            data += chunk
            if len(data) >= size:
                break
    return bytes(data[:size])


def _incomplete(finding: str, other_remedy: str | None = None) -> SourceError:
    remedy = "finish the upload and check uri and exclude" + (f", or {other_remedy}" if other_remedy else "")
    return SourceError("IncompleteContent", f"the source {finding}; {remedy}")
