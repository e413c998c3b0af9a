"""Turns servers into resources, and has `validate`'s own checks pass on them."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvscope.api.cache_namespace import CacheNamespaceSpec
from kvscope.api.engine import EngineSpec
from kvscope.cli.errors import NO, CliError
from kvscope.cli.files import documents, validation
from kvscope.cli.files.writing import as_yaml
from kvscope.cli.importing import content, credentials, engine, offload
from kvscope.cli.importing.arguments import Arguments
from kvscope.cli.importing.objects import Objects, name_from, unused
from kvscope.cli.importing.server import Note, Server
from kvscope.plan.core.world import Manifest


@dataclass(frozen=True)
class Imported:
    name: str
    objects: list[Manifest]
    notes: list[Note]


def imported(
    servers: Sequence[Server], *, name: str | None, namespace: str | None, accelerator: str | None
) -> list[Imported]:
    taken: set[tuple[str, str]] = set()
    return [
        _imported(
            replace(server, env=dict(server.env), notes=list(server.notes)),
            name=name,
            namespace=namespace or server.metadata.get("namespace"),
            accelerator=accelerator,
            taken=taken,
        )
        for server in servers
    ]


def _imported(
    server: Server,
    *,
    name: str | None,
    namespace: str | None,
    accelerator: str | None,
    taken: set[tuple[str, str]],
) -> Imported:
    flags = Arguments(server)
    model = content.checked("the model", flags.value("model"))
    name = name or content.short_name(model)
    # kvscope never takes over a Deployment or a Service that is there.
    if name == server.metadata.get("name"):
        server.note("changed", "the name", f"{name} is the old workload's, which runs on beside the new one")
        name = name_from(f"kv-{name}")
    objects = Objects(
        server, unused("CacheNamespace", name, taken), namespace, taken, copy.deepcopy(server.spec)
    )
    tenant = credentials.take(objects, flags)
    flags.drop_unknown_values()
    engine.add_image(objects)
    engine.add_fields(objects, flags)
    credentials.add_tls(objects, flags)
    content.add_model(objects, flags, model)
    content.add_speculation(objects, flags, model)
    content.add_adapters(objects, flags)
    offload.add_tiers(objects, flags)
    sharing = {}
    if flags.values("no-enable-prefix-caching") is not None:
        sharing["scope"] = "None"
        server.note(
            "changed", "--no-enable-prefix-caching", "is the policy's scope: None; remove that for reuse"
        )
    engine.add_flags(objects, flags)
    engine.add_variables(objects)
    engine.add_devices(objects, flags, accelerator)

    objects.set("engine", _in_order(objects.get("engine"), EngineSpec))
    cache = objects.add("CacheNamespace", objects.name, spec=_in_order(objects.cache, CacheNamespaceSpec))
    tenants = [objects.add("Tenant", objects.name, spec=tenant)["name"]]
    objects.add(
        "SharingPolicy", objects.name, spec={"cacheNamespaceRef": cache, "tenants": tenants, **sharing}
    )
    _validate(objects)
    return Imported(objects.name, objects.manifests, server.notes)


def _in_order(spec: Manifest, model: Any) -> Manifest:
    order = [field.alias for field in model.model_fields.values()]
    names = sorted(spec, key=lambda name: order.index(name) if name in order else len(order))
    return {name: spec[name] for name in names if spec[name] != {}}


def _validate(objects: Objects) -> None:
    result = validation.validated(documents.parse("", as_yaml(objects.manifests).encode(errors="replace")))
    if result.problems:
        found = "; ".join(": ".join(filter(None, (p.object, p.field, p.message))) for p in result.problems)
        raise CliError(f"the resources would be refused; correct the input: {found}", code=NO)
    for warning in result.warnings:
        objects.server.note(
            "check", str(warning.field).removeprefix("spec.").partition("[")[0], warning.message
        )
