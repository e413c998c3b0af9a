"""Tells what the user gave apart: a command, scripts, workloads, or vLLM's config files."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from kvscope.cli.errors import NO, CliError
from kvscope.cli.files import documents
from kvscope.cli.importing import commands, workloads
from kvscope.cli.importing.server import Server
from kvscope.cli.importing.shell import MAX_TEXT, Shell

_STARTS_AS_YAML = re.compile(r"(?:\s|#.*\n)*+(?:---|\{\s*\"|[\w\"'.-]+:\s)")


@dataclass
class _Given:
    scripts: list[str] = field(default_factory=list)
    objects: list[documents.FileDocument] = field(default_factory=list)
    configs: dict[str, str] = field(default_factory=dict)


def servers(words: Sequence[str], paths: Sequence[Path], values: dict[str, str]) -> list[Server]:
    given = _sorted(paths)
    around = Server([], env=dict(values))
    found: list[Server] = []
    if len(words) == 1:
        given.scripts.append(words[0])
    elif words:
        found += commands.in_words(words, around, values)
    for script in given.scripts:
        found += commands.in_script(script, around, Shell(dict(values), set(values)))
    found += _in_objects(given.objects, values)
    if not (found or words or given.scripts):
        found = [Server(["--config", name], env=dict(values)) for name in given.configs]
    if not found:
        raise CliError(
            "found nothing that starts vLLM; give `-- vllm serve MODEL FLAGS...`, or -f with a script, "
            "a Deployment or a vLLM config file",
            code=NO,
        )
    for server in found:
        server.files = given.configs | server.files
    return found


def read_file(server: Server, path: str) -> str | None:
    """From the input, also under the same name in another folder; or else from this machine."""
    name = PurePosixPath(path).name
    for known in (path, *(other for other in server.files if PurePosixPath(other).name == name)):
        if known in server.files:
            return server.files[known]
    local = server.local(path)
    try:
        if local is None or not (local := local.expanduser()).is_file():
            return None
    except (OSError, RuntimeError):
        return None
    with documents.opened(local) as file:
        return _text(path, file.read(MAX_TEXT + 1))


def mapping_in(name: str, text: str) -> dict[str, Any]:
    found = list(_parsed(name, text.encode()))
    if len(found) > 1 or (found and not isinstance(found[0].content, dict)):
        raise CliError(f"{name} is not a vLLM config file, which is one mapping of flags to values")
    return dict(found[0].content) if found else {}


def _sorted(paths: Sequence[Path]) -> _Given:
    given = _Given()
    for name, data in documents.contents(paths):
        if not name.lower().endswith(documents.SUFFIXES) and not _STARTS_AS_YAML.match(
            _text(name, data[:4096])
        ):
            given.scripts.append(_text(name, data))
            continue
        for document in _parsed(name, data):
            if isinstance(document.content, dict) and "kind" in document.content:
                given.objects.append(document)
            else:
                given.configs[name] = _text(name, data)
    return given


def _parsed(name: str, data: bytes) -> Iterator[documents.FileDocument]:
    for document in documents.parse(name, data):
        if isinstance(document, documents.Problem):
            raise CliError(str(document))
        yield document


def _text(name: str, data: bytes) -> str:
    if len(data) > MAX_TEXT:
        raise CliError(f"{name} is larger than {MAX_TEXT >> 20} MiB; give only the part that starts vLLM")
    text = data.decode("utf-8-sig", errors="replace")
    if "\0" in text:
        raise CliError(f"{name} is not UTF-8 text; save it as that")
    return text


def _in_objects(objects: list[documents.FileDocument], values: dict[str, str]) -> Iterator[Server]:
    config_maps = {
        document.content["metadata"]["name"]: document.content["data"]
        for document in objects
        if (document.title or "").startswith("ConfigMap ") and isinstance(document.content.get("data"), dict)
    }
    for document in objects:
        try:
            yield from workloads.in_workload(document.content, config_maps, values)
        except (AttributeError, KeyError, TypeError):
            remedy = "`kubectl apply --dry-run=server` says where"
            raise CliError(
                str(document.problem((), f"its pod is not as Kubernetes takes it; {remedy}"))
            ) from None
