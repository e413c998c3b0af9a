"""Which files of a source count, what part each plays, and the digest of their content.

Only selected files are hashed and fetched, so a file that is left out cannot change the computation.
"""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Literal

from pydantic import Field, field_validator

from kvscope_runtime.contract.encoding import Document, digest_of

Role = Literal["model", "tokenizer", "adapter"]
Part = Literal["weights", "config", "tokenizer", "chatTemplate", "processor", "code"]

MAX_FILES = 2000

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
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
    ("tokenizer", ("*.model", "tokenizer.model.*", "*.tiktoken")),
    ("config", ("*.json",)),
)
# Loaders read these folders; others hold exports and checkpoints (onnx/, original/, checkpoint-500/).
_FOLDERS = ("[0-9]*_*", "additional_chat_templates")


class File(Document):
    path: str
    size: int = Field(ge=0)
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    ref: str = ""
    """How the source names this content (a blob id, an S3 version id). Not part of any digest."""

    @field_validator("path")
    @classmethod
    def _stays_inside(cls, path: str) -> str:
        if "\\" in path or not path.isprintable() or {"", ".", ".."} & set(path.split("/")):
            raise ValueError(f"the file name {path!r} would leave its folder; rename it at the source")
        return path


def part_of(path: str) -> Part | None:
    file = PurePosixPath(path.lower())
    if file.name.startswith(".") or _matches(file.name, _IGNORED):
        return None
    if len(file.parts) > 1 and not _matches(file.parts[0], _FOLDERS):
        return None
    return next((part for part, patterns in _PARTS if _matches(file.name, patterns)), None)


def is_selected(path: str, *, role: Role, exclude: Sequence[str] = ()) -> bool:
    if _matches(path, exclude):
        return False
    if role == "adapter":
        return path in _ADAPTER_FILES
    part = part_of(path)
    return part is not None and (role == "model" or part != "weights")


def content_digest(files: Iterable[File]) -> str:
    """The same for the same names and bytes, wherever they are kept."""
    return digest_of({"format": 1, "files": sorted([file.path, file.sha256] for file in files)})


def part_digests(files: Iterable[File]) -> dict[str, str]:
    parts: dict[str, list[File]] = {}
    for file in files:
        parts.setdefault(part_of(file.path) or "config", []).append(file)
    return {part: content_digest(members) for part, members in sorted(parts.items())}


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
