"""Says of files what the API server and the operator would say of them, without either.

The shape comes from the CRDs' schemas, and the rules are the Python twins of their CEL.
"""

import base64
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from kvscope.api import names
from kvscope.api.base import STRICT
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.api.crds import Schema, schema_of
from kvscope.api.kinds import KINDS
from kvscope.api.sharing_policy import SharingPolicy
from kvscope.cli.errors import CliError
from kvscope.cli.files import documents
from kvscope.cli.files.documents import Field, FileDocument, Problem
from kvscope.cli.files.schema import Findings, pruned, suggestion
from kvscope.plan.core.verdicts import Blocked
from kvscope.plan.core.world import Manifest
from kvscope.plan.rollout import engine, ranks, tiers

DATA_KINDS = ("Secret", "ConfigMap")

_TEXT: Schema = {"type": "string"}
_TEXTS: Schema = {"type": "object", "additionalProperties": _TEXT}
_OPEN: Schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_METADATA: Schema = {
    "type": "object",
    "properties": {
        **dict.fromkeys(("name", "namespace", "generateName", "uid", "resourceVersion", "selfLink"), _TEXT),
        **dict.fromkeys(("creationTimestamp", "deletionTimestamp"), _TEXT),
        **dict.fromkeys(("labels", "annotations"), _TEXTS),
        **{name: {"type": "integer"} for name in ("generation", "deletionGracePeriodSeconds")},
        **{name: {"type": "array", "items": _OPEN} for name in ("ownerReferences", "managedFields")},
        "finalizers": {"type": "array", "items": _TEXT},
    },
}
_WORD = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"(?=[^/]{{1,253}}(/|$)){_WORD}(\.{_WORD})*"
_LABEL = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_LABEL_RULE = "at most 63 letters, digits, -, _ and ., with a letter or digit at each end"


@dataclass(frozen=True)
class Declared:
    document: FileDocument
    manifest: Manifest
    """As the API server would keep it."""

    @property
    def kind(self) -> str:
        return str(self.manifest["kind"])

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])

    @property
    def namespace(self) -> str | None:
        return self.manifest["metadata"].get("namespace") or None


@dataclass
class Validation:
    objects: list[Declared] = field(default_factory=list)
    """The valid ones of the five kinds, and Secrets and ConfigMaps."""
    problems: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    skipped: int = 0
    """Documents of other kinds."""


def validate(paths: Sequence[Path]) -> Validation:
    return validated(documents.read(paths))


def validated(read: Iterable[FileDocument | Problem]) -> Validation:
    result = Validation()
    first: dict[tuple[str | None, str, str], FileDocument] = {}
    for document in read:
        if isinstance(document, Problem):
            result.problems.append(document)
        elif not _concerns_kvscope(document.content):
            result.skipped += 1
        elif declared := _checked(document, result.problems):
            earlier = first.setdefault((declared.namespace, declared.kind, declared.name), document)
            if earlier is document:
                result.objects.append(declared)
            else:
                message = f"is also document {earlier.number} of {earlier.file}; keep one"
                result.problems.append(document.problem((), message))
    result.warnings = [*_unlabelled(result.objects), *_doubtful(result.objects)]
    return result


def require_objects(result: Validation) -> None:
    """A pipeline that points at the wrong folder, or whose template step failed, must not pass."""
    if not (result.objects or result.problems):
        raise CliError(f"the files hold no object of {names.API_VERSION}, Secret or ConfigMap; check -f")


def is_watched(manifest: Manifest) -> bool:
    return bool(manifest["metadata"].get("labels", {}).get(names.WATCH) == names.WATCH_USER)


def references(value: Any) -> Iterator[tuple[str, str]]:
    """The kind and name of each Secret and ConfigMap that the operator reads for a spec."""
    if isinstance(value, list):
        for item in value:
            yield from references(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key in ("secretRef", "certSecretRef") and isinstance(item, dict):
                yield "Secret", item["name"]
            elif key in ("configMapKeyRef", "toolsConfigMapKeyRef") and isinstance(item, dict):
                yield "ConfigMap", item["name"]
            # What these hold is Kubernetes' or the model's business.
            elif key not in ("podTemplate", "env", "tools", "job"):
                yield from references(item)


def _concerns_kvscope(content: Any) -> bool:
    """Other projects have a Tenant or a Model too. A near miss is taken for ours, and reported."""
    if not isinstance(content, dict):
        return False
    kind, version = str(content.get("kind")), str(content.get("apiVersion") or "")
    if kind in DATA_KINDS:
        return version == "v1"
    return "kvscope" in version.lower() or (kind in KINDS and "/" not in version)


def _checked(document: FileDocument, problems: list[Problem]) -> Declared | None:
    findings: Findings = []
    # The API server ignores a status that comes with an object.
    manifest = {key: value for key, value in document.content.items() if key != "status"}
    kind = str(manifest.get("kind"))
    if manifest.get("kind") is None:
        findings.append((("kind",), "is required"))
    elif kind not in (*KINDS, *DATA_KINDS):
        findings.append((("kind",), f"not a kind of kvscope; {suggestion(kind, KINDS)}"))
    else:
        manifest = pruned(manifest, _schema(kind), findings)
        if not any(at[0] == "metadata" for at, _ in findings):
            findings += _metadata_findings(manifest.get("metadata", {}))
        findings += _resource_findings(manifest, findings) if kind in KINDS else _data_findings(manifest)
    found = [*document.repeated_keys(), *(document.problem(at, message) for at, message in findings)]
    problems += sorted(found, key=lambda problem: problem.line or 0)
    return None if found else Declared(document, manifest)


@cache
def _schema(kind: str) -> Schema:
    if kind in DATA_KINDS:
        entries = dict.fromkeys(("data", "stringData", "binaryData"), _TEXTS)
        return {**_OPEN, "properties": {"metadata": _METADATA, **entries}}
    schema = schema_of(KINDS[kind])
    return {**schema, "properties": {**schema["properties"], "metadata": _METADATA}}


def _metadata_findings(metadata: Manifest) -> Iterator[tuple[Field, str]]:
    if "name" not in metadata:
        yield ("metadata", "name"), "is required"
    elif not re.fullmatch(_SUBDOMAIN, metadata["name"]):
        yield (
            ("metadata", "name"),
            "must be at most 253 of a-z, 0-9, - and ., with a letter or digit at each end",
        )
    if not re.fullmatch(rf"((?=.{{1,63}}$){_WORD})?", metadata.get("namespace", "")):
        yield ("metadata", "namespace"), "must be at most 63 of a-z, 0-9 and -"
    for part in ("labels", "annotations"):
        for key, value in metadata.get(part, {}).items():
            if not re.fullmatch(f"({_SUBDOMAIN}/)?{_LABEL}", key if part == "labels" else key.lower()):
                yield (
                    ("metadata", part, key),
                    f"the name must be an optional domain and /, then {_LABEL_RULE}",
                )
            if part == "labels" and not re.fullmatch(f"({_LABEL})?", value):
                yield ("metadata", part, key), f"must be {_LABEL_RULE}"


def _data_findings(manifest: Manifest) -> Findings:
    part = "data" if manifest["kind"] == "Secret" else "binaryData"
    entries, findings = manifest.get(part), Findings()
    # A SOPS file is decrypted on its way to the cluster.
    for key, value in entries.items() if isinstance(entries, dict) and "sops" not in manifest else ():
        try:
            base64.b64decode(re.sub(r"[\r\n]", "", str(value)), validate=True)
        except ValueError:
            findings.append(((part, key), "must be base64; plain text goes in a Secret's stringData"))
    return findings


def _resource_findings(manifest: Manifest, known: Findings) -> Findings:
    model, findings = KINDS[manifest["kind"]], Findings()
    if manifest.get("apiVersion") != names.API_VERSION:
        findings.append((("apiVersion",), f"must be {names.API_VERSION}"))
    named = not any(at[0] == "metadata" for at, _ in known)
    if named and model.name_rule and not model.name_rule.holds(manifest["metadata"]["name"]):
        findings.append((("metadata", "name"), model.name_rule.message))
    try:
        resource = model.model_validate({**manifest, "metadata": {"name": ""}}, context=STRICT)
        if isinstance(resource, CacheNamespace):
            engine.check(resource.spec.engine)
            ranks.check(resource.spec)
            tiers.check(resource.spec, resource.spec.engine)
    except ValidationError as error:
        reported = {at for at, _ in known}
        for details in error.errors():
            at = _field_of(details, manifest)
            if not any(at[:depth] in reported for depth in range(1, len(at) + 1)) and _is_cause(details):
                findings.append((at, _message(details)))
                reported.add(at)
    except Blocked as blocked:
        where, _, message = blocked.verdict.message.partition(": ")
        findings.append((tuple(where.split(".")), message))
    return findings


def _is_cause(details: ErrorDetails) -> bool:
    """Not the half of `int | str` that was never meant, nor a list that is short for having lost an item."""
    return details["type"] not in ("int_parsing", "too_short")


def _field_of(details: ErrorDetails, manifest: Manifest) -> Field:
    """Without the names that pydantic gives to the members of a union."""
    value: Any = manifest
    at: Field = ()
    for step in details["loc"]:
        if not isinstance(value, dict | list):
            break
        at += (step,)
        value = value.get(step) if isinstance(value, dict) else value[step] if isinstance(step, int) else None
    return at


def _message(details: ErrorDetails) -> str:
    if details["type"] == "missing":
        return "is required"
    message = details["msg"].removeprefix("Value error, ")
    return re.sub(r"^(Input|String|Tuple|Dictionary) should", "must", message).replace(
        " after validation", ""
    )


def _doubtful(objects: list[Declared]) -> Iterator[Problem]:
    caches = {}
    for declared in (each for each in objects if each.kind == "CacheNamespace"):
        spec = caches[declared.namespace, declared.name] = CacheNamespace.model_validate(
            declared.manifest
        ).spec
        for at, message in engine.doubts(spec.engine):
            yield declared.document.problem(("spec", "engine", *at), message)
    for declared in (each for each in objects if each.kind == "SharingPolicy"):
        policy = SharingPolicy.model_validate(declared.manifest).spec
        target = caches.get((declared.namespace, policy.cache_namespace_ref.name))
        if target and (why := tiers.idle_budget(policy, target)):
            yield declared.document.problem(("spec", "budget", "offload"), why)


def _unlabelled(objects: list[Declared]) -> Iterator[Problem]:
    used = {
        (d.namespace, *ref): d
        for d in objects
        if d.kind in KINDS
        for ref in references(d.manifest.get("spec"))
    }
    for data in objects:
        user = used.get((data.namespace, data.kind, data.name))
        if user and not is_watched(data.manifest):
            message = f'{user.kind} {user.name} cannot read it without the label {names.WATCH}: "true"'
            yield data.document.problem(("metadata", "labels"), message)
