"""Refuses content that is empty, half uploaded or not what its role needs, before any pod sees it."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from kvscope.sources.protocol import ListedFile, SourceError
from kvscope_runtime.contract.files import ADAPTER_FILES, Role, part_of
from kvscope_runtime.fetch.reader import Reader, read_exactly

_SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")
_INDEX_SUFFIX = ".safetensors.index.json"
_JSON_LIMIT = 100_000_000  # The limit of the safetensors format on its header.
_MAX_JSON_VALUES = 1_000_000  # The largest models have about 200,000 tensors.
_LFS_POINTER = b"version https://git-lfs"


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


def check_names(entries: Sequence[ListedFile], role: Role) -> None:
    paths = {entry.path for entry in entries}
    if len(paths) < len(entries):
        raise SourceError("InvalidContent", "the source lists one file name twice; upload it again")
    if role == "adapter" and (missing := [path for path in ADAPTER_FILES if path not in paths]):
        raise _incomplete(f"has no {' and no '.join(missing)}", "save the adapter with PEFT, as safetensors")
    if role == "tokenizer" and not any(part_of(path) == "tokenizer" for path in paths):
        raise _incomplete("has no tokenizer files")
    if role == "model":
        _check_model_names({path for path in paths if "/" not in path})
    for entry in entries:
        if entry.size == 0 and entry.path.endswith((".safetensors", ".json")):
            raise _incomplete(f"has an empty {entry.path}")


def _check_model_names(paths: set[str]) -> None:
    if not paths & {"config.json", "params.json"}:
        adapter = "adapter_config.json" in paths
        raise _incomplete("has no config.json", "declare it as an Adapter" if adapter else "name its folder")
    if not any(path.endswith(".safetensors") for path in paths):
        raise _incomplete("has no .safetensors weights", "convert them, since pickles can run code")
    shards = Counter((match[1], int(match[2])) for match in map(_SHARD.fullmatch, paths) if match)
    for (stem, total), found in sorted(shards.items()):
        # Where there is an index it decides, and leftovers of an earlier upload are not loaded.
        if found < total and stem + _INDEX_SUFFIX not in paths:
            raise _incomplete(f"has {found} of the {total} shards of {stem}")


def check_indexes(reader: Reader, entries: Sequence[ListedFile]) -> None:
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
