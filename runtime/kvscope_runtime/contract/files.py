"""Which files of a source count, what part each plays, and the digest of their content.

Only selected files are hashed and fetched, so a file that is left out cannot change the computation.
"""

import hashlib
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Literal

from pydantic import Field, field_validator

from kvscope_runtime.contract.encoding import Document, digest_of

Role = Literal["model", "tokenizer", "adapter"]
Part = Literal["weights", "config", "tokenizer", "chatTemplate", "processor", "code"]

MAX_FILES = 2000
LEAVES_FOLDER = r"^/|//|(^|/)[.][.]?(/|$)|[\\\x00-\x1f\x7f]"
"""Found in a path that is not plainly relative. Python and CEL read it alike."""
PICKLES = ("bin", "pt", "pth", "ckpt", "pkl", "pickle", "joblib", "dill", "npy", "npz")
"""The suffixes under which loaders unpickle, or may."""

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_IGNORED = (
    *("readme*", "license*", "licence*", "notice*", "requirements*.txt"),
    *("trainer_state.json", "*_results.json"),
)
# The first match wins.
_PARTS: tuple[tuple[Part, tuple[str, ...]], ...] = (
    ("weights", ("*.safetensors", "*.safetensors.index.json")),
    ("code", ("*.py",)),
    ("chatTemplate", ("*.jinja", "chat_template.json")),
    ("processor", ("*processor*.json",)),
    ("tokenizer", ("*token*.json", "vocab*", "merges.txt", "tekken*.json")),
    ("tokenizer", ("*.model", "tokenizer.model.*", "*.tiktoken", "*.spm", "*.tokenizer")),
    ("tokenizer", ("bpe.codes", "dict.txt", "added_tokens.txt")),
    ("config", ("*.json",)),
)
# Loaders read these folders; others hold exports and checkpoints (onnx/, original/, checkpoint-500/).
_FOLDERS = (
    *("[0-9]_*", "additional_chat_templates"),  # sentence-transformers' modules, and named templates
    *("audio_tokenizer", "speech_tokenizer", "whisper-large-v3"),  # the encoders of vLLM's audio models
)


class File(Document):
    path: str = Field(max_length=255)
    size: int = Field(ge=0)
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    ref: str = Field(default="", max_length=1100)
    """How the source names this content (a blob id, an S3 version id). Not part of any digest."""

    @field_validator("path")
    @classmethod
    def _stays_inside(cls, path: str) -> str:
        if "\\" in path or not path.isprintable() or {"", ".", ".."} & set(path.split("/")):
            raise ValueError(f"the file name {path!r} would leave its folder; rename it at the source")
        return path


def part_of(path: str) -> Part | None:
    """None for a file that only `include` selects."""
    folder, slash, _ = path.partition("/")
    return None if _is_clutter(path) or (slash and not is_loaded_folder(folder)) else part_by_name(path)


def part_by_name(path: str) -> Part | None:
    return next((part for part, patterns in _PARTS if _matches(_name(path), patterns)), None)


def is_pickle(path: str) -> bool:
    return path.lower().endswith(tuple(f".{suffix}" for suffix in PICKLES))


def is_loaded_folder(name: str) -> bool:
    return _matches(name.lower(), _FOLDERS)


def is_excluded(path: str, exclude: Sequence[str]) -> bool:
    return _matches(path, exclude)


def is_included(path: str, include: Sequence[str]) -> bool:
    """A pattern also stands for all that is in a folder that it matches, but for READMEs and their like."""
    patterns = (pattern.rstrip("/") + below for pattern in include for below in ("", "/*"))
    return path in include or (_matches(path, patterns) and not _is_clutter(path))


def may_include(folder: str, include: Sequence[str]) -> bool:
    """Whether a pattern could match something in this folder."""
    starts = (re.split(r"[*?\[]", pattern)[0] for pattern in include)
    return any(start.startswith(f"{folder}/") or f"{folder}/".startswith(start) for start in starts)


def is_selected(path: str, *, role: Role, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> bool:
    if is_excluded(path, exclude):
        return False
    if include and is_included(path, include) and not is_pickle(path):
        return True
    if role == "adapter":
        return path in ADAPTER_FILES
    part = part_of(path)
    return part is not None and (role == "model" or part != "weights")


def content_digest(files: Iterable[File]) -> str:
    """The same for the same names and bytes, wherever they are kept."""
    return digest_of({"format": 1, "files": sorted([file.path, file.sha256] for file in files)})


def part_digests(files: Iterable[File]) -> dict[str, str]:
    parts: dict[str, list[File]] = {}
    for file in files:
        other = "tokenizer" if "token" in _name(file.path) else "config"
        parts.setdefault(part_by_name(file.path) or other, []).append(file)
    return {part: content_digest(members) for part, members in sorted(parts.items())}


def holds(files: Iterable[File], name: str) -> bool:
    """Whether a flag's value names one of these files, or a folder of them."""
    wanted = PurePosixPath(name)
    return any(PurePosixPath(file.path).is_relative_to(wanted) for file in files)


def seal_time(file: File) -> int:
    """The modification time that the fetcher gives a file once it is verified.

    It follows from the content, so a later write or an exchange of two files shows without reading them.
    It is even and in the past, which every file system can store.
    """
    return 1_000_000_000 + 2 * int(file.sha256[:7], 16)


def damaged_files(folder: Path, files: Iterable[File]) -> list[str]:
    """The paths that are missing, changed or foreign. Only a file whose seal is broken is read."""
    wanted = {file.path: file for file in files}
    present = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()}
    in_use = {PurePosixPath(path).parent for path in wanted}
    foreign = {
        path
        for path in present - wanted.keys()
        if part_of(path)
        or (part_by_name(path) and PurePosixPath(path).parent in in_use and not _is_clutter(path))
    }
    return sorted(foreign | {path for path, file in wanted.items() if not _is_intact(folder / path, file)})


def _is_intact(path: Path, file: File) -> bool:
    if not path.is_file() or (status := path.stat()).st_size != file.size:
        return False
    if status.st_mtime == seal_time(file):
        return True
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest() == file.sha256


def _name(path: str) -> str:
    return path.rpartition("/")[2].lower()


def _is_clutter(path: str) -> bool:
    return _name(path).startswith(".") or _matches(_name(path), _IGNORED)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
