"""Tells what the user gave apart: a command, scripts, workloads, or vLLM's config files."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from kvscope.cli.errors import NO, CliError
from kvscope.cli.files import documents
from kvscope.cli.importing import commands, compose, workloads
from kvscope.cli.importing.server import Server
from kvscope.cli.importing.shell import MAX_TEXT, Shell
from kvscope.plan.core.verdicts import listing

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
    if len(given.configs) == 1:
        for server in filter(_names_no_config, found):
            server.args = ["--config", *given.configs, *server.args]
    found += _in_objects(given.objects, values)
    if not (found or words or given.scripts or given.objects):
        found = [Server(["--config", name], env=dict(values)) for name in given.configs]
    if not found:
        raise CliError(
            "found nothing that starts vLLM; give `-- vllm serve MODEL FLAGS...`, or -f with a script, "
            "a Deployment or a vLLM config file",
            code=NO,
        )
    leaders = [server for server in found if "--headless" not in server.args] or found
    if len(leaders) < len(found):
        leaders[0].note("left out", "each command with --headless", "the operator starts the other nodes")
    for server in leaders:
        server.files = given.configs | server.files
        if given.configs and _names_no_config(server):
            server.note("left out", ", ".join(given.configs), "no --config names it")
    return leaders


def _names_no_config(server: Server) -> bool:
    return not any(re.match("--config($|[= ])", word) for word in server.args)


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
            if isinstance(document.content, dict) and document.content.keys() & {"kind", "services"}:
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


def _in_objects(objects: list[documents.FileDocument], values: dict[str, str]) -> list[Server]:
    config_maps = {
        document.content["metadata"]["name"]: document.content["data"]
        for document in objects
        if (document.title or "").startswith("ConfigMap ") and isinstance(document.content.get("data"), dict)
    }
    found: list[Server] = []
    others = []
    for document in objects:
        content, before = document.content, len(found)
        try:
            if "kind" in content:
                found += workloads.in_workload(content, config_maps, values)
            else:
                found += compose.in_services(content["services"], values)
        except (AttributeError, KeyError, TypeError):
            tool = "kubectl apply --dry-run=server" if "kind" in content else "docker compose config"
            raise CliError(str(document.problem((), f"it is malformed; `{tool}` says where"))) from None
        if len(found) == before and document.title and content["kind"] not in ("ConfigMap", "Secret"):
            others.append(document.title)
    if found and others:
        found[0].note("left out", listing(others), "only what starts vLLM is imported; the rest stays yours")
    return found
