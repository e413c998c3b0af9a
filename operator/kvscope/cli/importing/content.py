"""Models, drafts, adapters and templates: from vLLM's names and paths to sources."""

import json
import os
import re
from pathlib import PurePosixPath

from kvscope.cli.errors import NO, CliError
from kvscope.cli.importing import inputs
from kvscope.cli.importing.arguments import Arguments, parsed
from kvscope.cli.importing.gaps import gap_in, unknown
from kvscope.cli.importing.objects import Objects, name_from
from kvscope.plan.core.world import Manifest
from kvscope.plan.rollout.speculation import SHORTHANDS
from kvscope_runtime.contract import speculation

_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_HUB_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})/?$")
_CLAIM = "models"
_DRAFT_TOKENS = 3


def checked(what: str, path: str | None) -> str:
    if missing := gap_in(path or ""):
        raise CliError(f"{what}: {unknown(missing)}", code=NO)
    if not path or not re.search(r"\w", path):
        remedy = "give it, as in `-- vllm serve org/model`, or as `model:` in a config file"
        raise CliError(f"nothing names {what}; {remedy}", code=NO)
    if re.search(r"\$\{|\{\{", path):
        raise CliError(f"{what} is still a template's variable; render the template first", code=NO)
    if re.search(r"(?i)\.gguf$|gguf:\w+$", path):
        raise CliError(f"{what} is GGUF, and kvscope pins only safetensors; use such a repository", code=NO)
    if "://" in path and not re.match(r"(s3|hf)://[^@]*$", path):
        raise CliError(f"{what} is at a URL that is no source; copy it to a hub, S3, OCI or a claim", code=NO)
    return path


def short_name(path: str) -> str:
    cached = _HUB_CACHE.search(path)
    return name_from(cached[2] if cached else PurePosixPath(path).name)


def source(objects: Objects, path: str, revision: str | None = None) -> Manifest:
    server = objects.server
    mounted = server.mounted(path)
    if path.startswith("s3://"):
        server.note("check", path, "add source.secretRef or source.job.serviceAccountName, and any endpoint")
        return {"uri": path.rstrip("/")}
    if cached := _HUB_CACHE.search(path):
        return {"uri": f"hf://{cached[1]}/{cached[2]}@{cached[3]}", **objects.hub}
    if mounted and (claim := mounted[0].get("persistentVolumeClaim")):
        return {"uri": f"pvc://{claim.get('claimName')}/{mounted[1]}".rstrip("/")}
    # As in vLLM, a folder of that name wins.
    is_folder = (local := server.local(path)) and os.path.isdir(local)  # noqa: PTH112
    if not is_folder and _REPOSITORY.fullmatch(repository := path.removeprefix("hf://")):
        if "/" not in repository:
            server.note("check", path, "was taken for a repository of the hub; for a folder, use pvc://")
        return {"uri": f"hf://{repository}@{revision or 'main'}", **objects.hub}
    folder = (mounted and mounted[1]) or re.sub(rf"^[~./]*({_CLAIM}/)?", "", path).rstrip("/")
    uri = f"pvc://{_CLAIM}/{folder}".rstrip("/")
    server.note("to do", path, f"pods cannot read this folder; copy it to {uri}, or change that source.uri")
    return {"uri": uri}


def add_model(objects: Objects, flags: Arguments, path: str) -> None:
    revision, tokenizer = flags.value("revision"), flags.value("tokenizer")
    tokenizer_revision = flags.value("tokenizer-revision")
    spec = {"source": source(objects, path, revision)}
    if revision and not spec["source"]["uri"].endswith(f"@{revision}"):
        objects.server.note("left out", "--revision", "only a repository of the hub has revisions")
    if tokenizer not in (None, path) or tokenizer_revision not in (None, revision):
        spec["tokenizer"] = source(objects, checked("the tokenizer", tokenizer or path), tokenizer_revision)
    if template := _chat_template(objects, flags):
        spec["chatTemplate"] = {"configMapKeyRef": template}
    objects.set("modelRef", objects.add("Model", objects.name, spec=spec))
    objects.set("servedNames", flags.values("served-model-name") or [path])


def _chat_template(objects: Objects, flags: Arguments) -> Manifest | None:
    flag = next((flag for flag in flags.rest if flag.name == "chat-template" and flag.values), None)
    if flag is None:
        return None
    path = flag.values[0]
    volume, key = objects.server.mounted(path) or ({}, "")
    if (text := path if "{" in path else inputs.read_file(objects.server, path)) is not None:
        key = "chat_template.jinja"
        reference = objects.add("ConfigMap", f"{objects.name}-template", data={key: text})
    elif held := volume.get("configMap"):
        key = next((item["key"] for item in held.get("items") or () if item["path"] == key), key)
        reference = {"name": held["name"]}
        label = objects.kubectl(f"label configmap {held['name']} kvscope.dev/watch=true")
        objects.server.note("to do", "--chat-template", f"let the operator read it: {label}")
    else:
        return None
    flags.rest.remove(flag)
    return {**reference, "key": key}


def add_adapters(objects: Objects, flags: Arguments) -> None:
    for module in filter(None, flags.values("lora-modules") or ()):
        given = parsed(module)
        if not isinstance(given, dict):
            given = dict(zip(("name", "path"), module.split("=", 1), strict=False))
        name, path = given.pop("name", None), given.pop("path", None)
        if not (name and isinstance(name, str) and isinstance(path, str)):
            raise CliError("--lora-modules takes NAME=PATH, or JSON with a name and a path", code=NO)
        for key in given:
            objects.server.note("left out", f"{key} in --lora-modules", "an Adapter has no field for it")
        found = source(objects, checked(f"the adapter {name}", path))
        spec = {"modelRef": objects.get("modelRef"), "source": found, "servedNames": [name]}
        objects.add("Adapter", name_from(name), spec=spec)
        objects.set("engine.maxLoras", objects.get("engine.maxLoras", 1))
        if found["uri"].startswith("pvc://"):
            claims = {*objects.get("storage.sourceClaims", ()), found["uri"].split("/")[2]}
            objects.set("storage.sourceClaims", sorted(claims))


def add_speculation(objects: Objects, flags: Arguments, target: str) -> None:
    config, note = flags.mapping("speculative-config"), objects.server.note
    config |= {key: parsed(value) for name, key in SHORTHANDS.items() if (value := flags.value(name))}
    if config.get("model") in ("ngram", "[ngram]") or config.get("method") == "[ngram]":
        config |= {"method": "ngram", "model": None}
    draft = speculation.unpinned_draft({**config, "subfolder": None})
    if draft == target and "mtp" in str(config.get("method")):
        draft = config["model"] = None
    speculative = {}
    if draft:
        del config["model"]
        found = source(objects, checked("the draft", draft), config.pop("revision", None))
        speculative["modelRef"] = objects.add("Model", f"{objects.name}-draft", spec={"source": found})
        if "method" not in config:
            methods = (m for m in ("eagle3", "eagle", "dflash", "medusa", "mtp") if m in draft.lower())
            config["method"] = next(methods, "mtp" if "assistant" in draft.lower() else "draft_model")
            note(
                "check",
                "engine.speculative.method",
                "was guessed from the draft's name; vLLM reads its files",
            )
        if "num_speculative_tokens" not in config:
            config["num_speculative_tokens"] = _DRAFT_TOKENS
            note(
                "check",
                "engine.speculative.numTokens",
                "must be stated; take it from the draft's config.json",
            )
    if config.get("method") == "suffix" and config.get("suffix_decoding_max_cached_requests") != 0:
        config["suffix_decoding_max_cached_requests"] = 0
        note("changed", "suffix decoding", "keeps no responses, or it would draft from other tenants'")
    # With less than both, vLLM fills in the rest from the model, and the flag stays as it is.
    if "method" in config and "num_speculative_tokens" in config:
        method, tokens = config.pop("method"), config.pop("num_speculative_tokens")
        objects.set("engine.speculative", {"method": method, **speculative, "numTokens": tokens})
    if rest := {key: value for key, value in config.items() if value is not None}:
        objects.add_args(f"--speculative-config={json.dumps(rest)}")
