"""Reads Kubernetes objects from files, folders and stdin, as kubectl does, and remembers their lines."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import yaml
from yaml.composer import Composer

from kvscope.cli.errors import CliError
from kvscope.cli.files import json_nodes

Field = tuple[str | int, ...]

SUFFIXES = (".yaml", ".yml", ".json")
MAX_BYTES = 32 << 20
_MAX_NODES = 2_000_000
_TAG = "tag:yaml.org,2002:"
_HINTS = {
    rb"(?m)^ *\t": "indent with spaces, not tabs",
    "\N{NO-BREAK SPACE}".encode(): "replace the no-break space with a plain one",
    rb"\{\{": "render the template first",
    rb"(?m)^```": "remove the Markdown fence",
}


@dataclass(frozen=True)
class Problem:
    file: str
    line: int | None
    document: int | None
    object: str | None
    field: str | None
    message: str

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        what = self.object or (self.document and f"document {self.document}")
        return ": ".join(part for part in (place, what, self.field, self.message) if part)


@dataclass(frozen=True)
class FileDocument:
    file: str
    number: int
    node: yaml.Node
    content: Any

    @property
    def title(self) -> str | None:
        try:
            return " ".join((self.content["kind"], self.content["metadata"]["name"]))
        except (KeyError, TypeError):
            return None

    def problem(self, field: Field, message: str, *, line: int | None = None) -> Problem:
        line = line or self.find(field)[0]
        return Problem(self.file, line, self.number, self.title, dotted(field) or None, message)

    def find(self, field: Field) -> tuple[int, yaml.Node]:
        """The field's line and node, or those of its nearest parent that is there."""
        line, node = self.node.start_mark.line + 1, self.node
        for step in field:
            if id(node) not in self._indexes:
                self._indexes[id(node)] = {key: (at, child) for key, at, child in _children(node)}
            if step not in self._indexes[id(node)]:
                break
            line, node = self._indexes[id(node)][step]
        return line, node

    @cached_property
    def _indexes(self) -> dict[int, dict[str | int, tuple[int, yaml.Node]]]:
        """A search through a mapping for each of its problems would take quadratic time."""
        return {}

    def repeated_keys(self, field: Field = (), node: yaml.Node | None = None) -> Iterator[Problem]:
        """One of the two values would be dropped without a word."""
        node = node or self.node
        seen = set()
        for step, line, child in _children(node):
            if step in seen:
                yield self.problem((*field, step), "is given twice; keep one", line=line)
            seen.add(step)
            yield from self.repeated_keys((*field, step), child)


def dotted(field: Field) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in field).removeprefix(".")


def read(paths: Sequence[Path]) -> Iterator[FileDocument | Problem]:
    for name, data in contents(paths):
        yield from parse(name, data)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            yield file
    except OSError as error:
        raise CliError(f"cannot read {path}: {error.strerror}") from None


def contents(paths: Sequence[Path]) -> Iterator[tuple[str, bytes]]:
    distinct = {os.path.realpath(file): file for path in paths for file in _files(path)}
    for path in distinct.values():
        with opened(path) as file:
            yield "stdin" if str(path) == "-" else str(path), file.read(MAX_BYTES + 1)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(
        file
        for file in path.rglob("*")
        if file.suffix.lower() in SUFFIXES
        and not file.is_dir()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    )


class _Loader(Composer, yaml.CSafeLoader):
    """YAML as kubectl's parser reads it. Python composes, since deep nesting would overflow C's stack."""

    def __init__(self, data: bytes) -> None:
        yaml.CSafeLoader.__init__(self, data)
        Composer.__init__(self)

    bool_values = {**yaml.CSafeLoader.bool_values, "y": True, "n": False}

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if ":" in value or tag in (f"{_TAG}timestamp", f"{_TAG}value"):
            return f"{_TAG}str"
        if value in ("y", "Y", "n", "N"):
            return f"{_TAG}bool"
        return f"{_TAG}float" if re.fullmatch(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]{1,2}", value) else tag

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError):
            cause = f"a value does not fit its type, {node.tag.replace(_TAG, '!!')}; put text in quotes"
            raise yaml.MarkedYAMLError(problem=cause, problem_mark=node.start_mark) from None

    def flatten_mapping(self, node: Any) -> None:
        """Drops what `<<` brought and the mapping overrides, so that only a true repeat remains."""
        own = {id(key) for key, _ in node.value}
        super().flatten_mapping(node)
        last = {str(key.value): key for key, _ in node.value}
        node.value = [(k, value) for k, value in node.value if id(k) in own or last[str(k.value)] is k]

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        entries = super().construct_mapping(node, deep)
        return {key if isinstance(key, str) else str(key).lower(): value for key, value in entries.items()}


def is_plain_text(text: str) -> bool:
    """Whether kubectl reads this as a string when it has no quotes."""
    is_number = re.fullmatch(r"[-+]?(0[ox][0-9a-f_]+|[0-9_.]+(e[-+]?[0-9]+)?)", text, re.IGNORECASE)
    return not is_number and text not in ("y", "Y", "n", "N")


def _nodes(loader: _Loader, file: str, data: bytes) -> Iterator[yaml.Node]:
    """As in kubectl, what starts with a brace is JSON if it can be."""
    if re.match(rb"[\s\0\xef\xbb\xbf\xfe\xff]*\{", data):
        try:
            yield from json_nodes.compose(data.decode(json.detect_encoding(data)))
            return
        except json.JSONDecodeError as error:
            if file.lower().endswith(".json") and re.search(rb"(?i)\\ud[89ab]", data):
                # YAML's parser would stop at the emoji, and not at the mistake.
                mark: Any = yaml.Mark(file, 0, error.lineno - 1, 0, None, 0)
                raise yaml.MarkedYAMLError(problem=error.msg, problem_mark=mark) from None
        except ValueError:
            pass
    while loader.check_node() and (node := loader.get_node()):
        yield node


def parse(file: str, data: bytes) -> Iterator[FileDocument | Problem]:
    if len(data) > MAX_BYTES:
        yield Problem(file, None, None, None, None, f"is larger than {MAX_BYTES >> 20} MiB; split it")
        return
    loader, line = _Loader(data), None
    try:
        for number, node in enumerate(_nodes(loader, file, data), 1):
            _weigh(node, {})
            yield from _objects(FileDocument(file, number, node, loader.construct_document(node)))
        return
    except yaml.MarkedYAMLError as error:
        # Not the error's own text, which quotes the line, and the line may hold a key.
        cause, line = error.problem, error.problem_mark.line + 1 if error.problem_mark else None
        cause = f"{cause}{_hint(data, line or 1)}"
    except yaml.reader.ReaderError as error:
        cause, line = f"{error.reason}; save it as UTF-8", data[: error.position].count(b"\n") + 1
    except (RecursionError, OverflowError):
        cause = "its nesting or its aliases have no reasonable end"
    yield Problem(file, line, None, None, None, f"not YAML or JSON: {cause}")


def _hint(data: bytes, line: int) -> str:
    """For causes that an editor does not show. The parser may stumble a line late."""
    nearby = b"\n".join(data.splitlines()[max(line - 2, 0) : line])
    return next((f"; {hint}" for pattern, hint in _HINTS.items() if re.search(pattern, nearby)), "")


def _weigh(node: yaml.Node, known: dict[int, int]) -> int:
    """Aliases can make a few lines stand for billions of values."""
    if id(node) not in known:
        known[id(node)] = 1 + sum(_weigh(child, known) for _, _, child in _children(node))
    if known[id(node)] > _MAX_NODES:
        raise OverflowError
    return known[id(node)]


def _objects(document: FileDocument) -> Iterator[FileDocument]:
    content = document.content
    is_list = isinstance(content, dict) and str(content.get("kind")).endswith("List")
    if is_list and isinstance(content.get("items"), list):
        for index, item in enumerate(content["items"]):
            node = document.find(("items", index))[1]
            yield from _objects(FileDocument(document.file, document.number, node, item))
    elif content is not None:
        yield document


def _children(node: yaml.Node) -> list[tuple[str | int, int, yaml.Node]]:
    """Each with its key or index, and its line."""
    if isinstance(node, yaml.MappingNode):
        return [(str(key.value), key.start_mark.line + 1, value) for key, value in node.value]
    if isinstance(node, yaml.SequenceNode):
        return [(index, item.start_mark.line + 1, item) for index, item in enumerate(node.value)]
    return []
