"""Reads the public prefixes. One that cannot be read is left out, so its tokens stay private."""

import json
from typing import Any

from kvscope.api import cache_namespace as api
from kvscope.api.common import KeyReference
from kvscope.plan.core import portable
from kvscope.plan.core.verdicts import Blocked, Caution, stalled
from kvscope.plan.core.world import World
from kvscope_runtime.contract.bundle import PrefixVariant, PublicPrefix

MAX_BYTES = 256 * 1024


def read_prefixes(cache: api.CacheNamespace, world: World) -> tuple[list[PublicPrefix], list[Caution]]:
    prefixes, cautions, room = [], [], MAX_BYTES
    for spec in cache.spec.public_prefixes:
        try:
            system = world.config_text(spec.config_map_key_ref) if spec.config_map_key_ref else spec.system
            tools = _tools(ref, world) if (ref := spec.tools_config_map_key_ref) else spec.tools
            variants = tuple(_variant(each, world) for each in spec.variants)
            prefix = PublicPrefix(name=spec.name, system=system or "", tools=tools, variants=variants)
            if not portable.is_portable(prefix.tools):
                reason = "ConfigMapInvalid" if spec.tools_config_map_key_ref else "InvalidSpec"
                raise Blocked(stalled(reason, f"its tools must be JSON {portable.REMEDY}"))
            size = len(prefix.model_dump_json().encode())
            if size > room:
                raise Blocked(stalled("TooLarge", "public prefixes may hold 256 KiB in all; shorten them"))
        except Blocked as blocked:
            message = f"the public prefix {spec.name} is not shared: {blocked.verdict.message}"
            cautions.append(Caution("PublicPrefixUnavailable", blocked.verdict.reason, message))
        else:
            prefixes.append(prefix)
            room -= size
    return prefixes, cautions


def _variant(spec: api.PrefixVariant, world: World) -> PrefixVariant:
    tools = _tools(ref, world) if (ref := spec.tools_config_map_key_ref) else None
    if not portable.is_portable(tools):
        raise Blocked(stalled("ConfigMapInvalid", f"a variant's tools must be JSON {portable.REMEDY}"))
    if not portable.is_portable(spec.chat_template_kwargs):
        raise Blocked(stalled("InvalidSpec", f"chatTemplateKwargs must be JSON {portable.REMEDY}"))
    return PrefixVariant(
        tools=tools,
        strict=spec.strict,
        sorted_keys=spec.sorted_keys,
        reasoning_effort=spec.reasoning_effort,
        chat_template_kwargs=spec.chat_template_kwargs or {},
    )


def _tools(ref: KeyReference, world: World) -> tuple[dict[str, Any], ...]:
    try:
        return PublicPrefix(name="", system="", tools=json.loads(world.config_text(ref))).tools
    except (ValueError, RecursionError):
        message = f"the entry {ref.key!r} of ConfigMap {ref.name} must be a JSON list of tools"
        raise Blocked(stalled("ConfigMapInvalid", message)) from None
