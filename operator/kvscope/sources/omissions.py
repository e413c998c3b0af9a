"""Refuses a model that needs a file which is not selected.

vLLM and transformers pass over many a missing file with a line in the log, or none, and then compute
something else: embeddings without their last layer, or tokens from an empty vocabulary. What the user has
excluded is left out on purpose, unless `modules.json` lists it.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from posixpath import basename, dirname, join, normpath
from typing import Any

from kvscope.sources.checks import omitted, read_json
from kvscope.sources.protocol import ListedFile, SourceError, SourceRequest
from kvscope_runtime.contract.files import (
    LEAVES_FOLDER,
    is_excluded,
    is_loaded_folder,
    is_pickle,
    is_selected,
    part_by_name,
)
from kvscope_runtime.fetch.reader import Reader

_MODULES = "modules.json"
_WEIGHTS, _PICKLED_WEIGHTS = "model.safetensors", "pytorch_model.bin"
_MODULE_FILES = {"Pooling": ("config.json",), "Dense": ("config.json", _WEIGHTS)}
_TOKENIZER_CONFIG = "tokenizer_config.json"
_PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_NO_VOCABULARY = (_TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json", "added_tokens.txt")
_LIKE_A_VOCABULARY = re.compile(r"[^/]*(token|vocab|merges|bpe|spiece)[^/]*(?<!\.md)(?<!\.png)", re.I)
_READ_IF_PRESENT = ("mask_embedding.pt",)  # By DFlash drafts.


@dataclass(frozen=True)
class _Files:
    reader: Reader
    request: SourceRequest
    selected: dict[str, ListedFile]
    left_out: Collection[str]

    def json(self, path: str) -> Any:
        return read_json(self.reader, self.selected[path]) if path in self.selected else None

    def settings(self, path: str) -> dict[str, Any]:
        found = self.json(path)
        return found if isinstance(found, dict) else {}

    def is_excluded(self, path: str) -> bool:
        return is_excluded(path, self.request.exclude)

    def is_passed_over(self, path: str) -> bool:
        """By the default selection. A claim's other folders are not even listed."""
        if path in self.selected or self.is_excluded(path) or re.search(LEAVES_FOLDER, path):
            return False
        unlisted = "/" in path and self.request.uri.startswith("pvc://")
        return path in self.left_out or (
            unlisted and not is_selected(path, role="model", include=self.request.include)
        )


def check(
    reader: Reader, request: SourceRequest, *, entries: Sequence[ListedFile], left_out: Collection[str]
) -> None:
    if request.role == "adapter":
        return
    files = _Files(reader, request, {entry.path: entry for entry in entries}, left_out)
    if request.role == "model":
        _check_modules(files)
    for path, user in _needed(files):
        if files.is_passed_over(path):
            raise omitted(path, user)


def _check_modules(files: _Files) -> None:
    """The layers of a sentence-transformers model."""
    modules = files.json(_MODULES)
    modules = modules.get("modules") if isinstance(modules, dict) else modules
    for module in modules if isinstance(modules, list) else ():
        if not isinstance(module, dict) or not isinstance(folder := module.get("path"), str):
            continue
        required = _MODULE_FILES.get(str(module.get("type")).rpartition(".")[2], ())
        for name in ("config.json", _WEIGHTS):
            path, pickle = (normpath(join(folder, each)) for each in (name, _PICKLED_WEIGHTS))
            if path in files.selected or not dirname(path):
                continue
            if path in files.left_out or (name in required and files.is_passed_over(path)):
                raise omitted(path, _MODULES, excluded=files.is_excluded(path))
            if name == _WEIGHTS and pickle in files.left_out:
                raise omitted(pickle, _MODULES)
            if name in required:
                raise SourceError(
                    "IncompleteContent",
                    f"the source lacks {path[:200]!r}, which {_MODULES} needs; upload it",
                    stalled=True,
                )


def _needed(files: _Files) -> Iterator[tuple[str, str]]:
    """Files that are read if they are there, each with what reads it."""
    if files.request.role == "model":
        yield from ((path, "the model") for path in _pickled_parts(files))
    for name in ("config.json", *_PROCESSOR_CONFIGS):
        settings = files.settings(name)
        yield from ((path, name) for path in _code(settings))
        if name in _PROCESSOR_CONFIGS:
            yield from ((path, name) for path in _named_files(settings))
    if files.request.needs_tokenizer:
        settings = files.settings(_TOKENIZER_CONFIG)
        yield from ((path, _TOKENIZER_CONFIG) for path in _code(settings))
        if not any(map(is_vocabulary, files.selected)):
            likely = (path for path in sorted(files.left_out) if _LIKE_A_VOCABULARY.fullmatch(path))
            found = [*_named_files(settings), *likely]
            if not any(path in files.selected for path in found):
                yield from ((path, "the tokenizer") for path in sorted(found, key=is_pickle))


def is_vocabulary(path: str) -> bool:
    if "/" in path or path in _NO_VOCABULARY:
        return False
    part = part_by_name(path)
    return part == "tokenizer" or (part is None and bool(_LIKE_A_VOCABULARY.fullmatch(path)))


def _pickled_parts(files: _Files) -> Iterator[str]:
    """Such as an audio model's encoder, whose folder has its weights in no other form."""
    yield from _READ_IF_PRESENT
    converted = {dirname(path) for path in files.selected if part_by_name(path) == "weights"}
    for path in sorted(files.left_out):
        folder = dirname(path)
        is_part = is_loaded_folder(folder) and not folder[0].isdigit()  # Numbered ones are modules.
        if basename(path) == _PICKLED_WEIGHTS and is_part and folder not in converted:
            yield path


def _code(settings: dict[str, Any]) -> Iterator[str]:
    """`auto_map` has `module.Class`, or `repository--module.Class` for code that is not in this source."""
    classes = settings.get("auto_map")
    for entry in classes.values() if isinstance(classes, dict) else [classes]:
        for name in _texts(entry):
            if "--" not in name:
                yield name.rpartition(".")[0].replace(".", "/") + ".py"


def _named_files(settings: dict[str, Any]) -> Iterator[str]:
    """A saved setting such as `vocab_file` keeps the path that the file had on its author's machine."""
    for key, value in settings.items():
        if key.endswith(("_file", "_files")):
            yield from map(basename, _texts(value))


def _texts(value: object) -> list[str]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]
