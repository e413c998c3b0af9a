"""A sizing as resources: the user's own with a few fields set, or else the least that is valid."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvscope.api import names
from kvscope.api.engine import EngineSpec, tokens_in
from kvscope.cli.errors import CliError
from kvscope.cli.files import validation
from kvscope.cli.files.writing import as_yaml
from kvscope.cli.output import count, printable, span
from kvscope.cli.simulate.compare import Comparison
from kvscope.cli.simulate.records import Recorded
from kvscope.cli.simulate.sizing import ENOUGH, PolicySizing, Sizing, size_up
from kvscope.cli.simulate.traffic import Traffic
from kvscope.plan.core.world import Manifest

_MOST_LISTED = 20
_NO_BYTES = "To get that as cache.{}, give --model or --token-bytes."


class _Resources:
    """The CacheNamespace that the traffic is of, and its policies."""

    def __init__(self, recorded: Recorded | None, paths: Sequence[Path]) -> None:
        self._recorded = recorded
        self.are_own = bool(paths)
        self._own = _read(paths, recorded.namespace if recorded else None)
        caches = [name for kind, name in self._own if kind == "CacheNamespace"]
        if paths and not recorded:
            raise CliError("--manifests needs records, since a trace names no policy; leave it out")
        name = recorded.cache if recorded else "chat"
        if paths and name not in caches:
            raise CliError(
                f"--manifests has no CacheNamespace {name}, which the records are of; add its file"
            )
        self.cache = self._own_or("CacheNamespace", name, {"modelRef": {"name": "your-model"}})
        self.engine = EngineSpec.model_validate(self.cache["spec"].get("engine", {}))

    def policy(self, name: str, sizing: PolicySizing) -> Manifest | None:
        if self.are_own:
            return self._own.get(("SharingPolicy", name))
        spec: Manifest = {"cacheNamespaceRef": {"name": self.cache["metadata"]["name"]}}
        if self._recorded:
            scopes = [self._recorded.scopes[scope] for scope in sizing.needs]
            spec |= {"tenants": sorted({t for each in scopes for t in each.tenants}), "scope": scopes[0].kind}
        else:
            spec["tenantSelector"] = {}
        return self._own_or("SharingPolicy", name, spec)

    def _own_or(self, kind: str, name: str, spec: Manifest) -> Manifest:
        metadata = {"name": name} | ({"namespace": self._recorded.namespace} if self._recorded else {})
        least = {"apiVersion": names.API_VERSION, "kind": kind, "metadata": metadata, "spec": spec}
        return self._own.get((kind, name), least)


def _read(paths: Sequence[Path], namespace: str | None) -> dict[tuple[str, str], Manifest]:
    result = validation.validate(paths)
    if result.problems:
        raise CliError(f"{result.problems[0]}; correct what kvscope validate finds in --manifests")
    return {(o.kind, o.name): o.manifest for o in result.objects if o.namespace in (None, namespace)}


def recommendation(
    comparison: Comparison,
    traffic: Traffic,
    manifests: Sequence[Path],
    *,
    token_bytes: int,
    devices: int,
    blocks: int,
) -> str:
    """Each number is 0 where it is not given."""
    resources, model = _Resources(traffic.recorded, manifests), comparison.model
    engine = resources.engine
    devices = devices or engine.tensor_parallel_size * engine.pipeline_parallel_size
    context = model.context if model else 0
    if engine.max_model_len is not None:
        context = max(tokens_in(engine.max_model_len), 0)
    sizing = size_up(comparison, traffic.recorded, context=context, blocks=blocks)
    head = [*_about_the_traffic(sizing, traffic)]
    if blocks:
        head += _set_memory(resources.cache["spec"], sizing, token_bytes, engine)
    else:
        head += _set_device(resources.cache["spec"], sizing, token_bytes, devices)
        if not context and engine.max_model_len is None:
            head.append("The engine starts only if its cache holds engine.maxModelLen.")
    if not resources.are_own:
        head.append("Copy the sizes and budgets into your own manifests. Applying these would replace those.")
    documents = [_comment(head) + as_yaml([resources.cache])]
    for name, policy in sizing.policies.items():
        if (manifest := resources.policy(name, policy)) is None:
            documents[-1] += _comment([f"SharingPolicy {name} is not in --manifests, and is left out."])
            continue
        about = [_about_a_policy(policy)]
        if "limit" in manifest["spec"].get("budget", {}):
            about.append("Its own limit stays, and was not part of the replay.")
        _set_budget(manifest["spec"], policy)
        documents.append(_comment(about) + as_yaml([manifest]))
    return "---\n".join(documents)


def _set_device(spec: Manifest, sizing: Sizing, token_bytes: int, devices: int) -> list[str]:
    parts = {"running requests": sizing.running, "public prefixes": sizing.public}
    spare = " and ".join(f"{tokens:,} for {use}" for use, tokens in parts.items() if tokens)
    needed = f"The cache needs {sizing.tokens:,} tokens" + (f", with {spare}." if spare else ".")
    if not token_bytes:
        return [needed, _NO_BYTES.format("sizePerDevice")]
    spec.setdefault("cache", {})["sizePerDevice"] = _quantity(sizing.tokens * token_bytes // devices)
    return [f"{needed} Each takes {token_bytes:,} bytes, over {count(devices, 'device')}."]


def _set_memory(spec: Manifest, sizing: Sizing, token_bytes: int, engine: EngineSpec) -> list[str]:
    if not sizing.memory:
        return ["A device of this size needs no memory tier."]
    needed = f"Beside a device of this size, the memory tier needs {sizing.memory:,} tokens."
    if not token_bytes:
        return [needed, _NO_BYTES.format("offload.memory")]
    offload = spec.setdefault("cache", {}).setdefault("offload", {})
    offload["memory"] = _quantity(sizing.memory * token_bytes * engine.data_parallel_size // engine.nodes)
    return [f"{needed} Each takes {token_bytes:,} bytes."]


def _set_budget(spec: Manifest, policy: PolicySizing) -> None:
    budget = _with_guarantee(spec.pop("budget", {}), policy.guaranteed)
    if policy.limit and "guaranteed" not in budget:
        budget.setdefault("limit", policy.limit)
    if policy.guaranteed_in_memory:
        budget["offload"] = _with_guarantee(budget.get("offload", {}), policy.guaranteed_in_memory)
    spec |= {"budget": budget} if budget else {}


def _with_guarantee(bounds: Manifest, tokens: int) -> Manifest:
    """One that is there may be a promise to someone, so it goes only for another."""
    if (limit := str(bounds.get("limit"))).isdigit():
        tokens = min(tokens, int(limit))
    return bounds | {"guaranteed": tokens} if tokens else bounds


def _about_the_traffic(sizing: Sizing, traffic: Traffic) -> Iterator[str]:
    prompts, recorded = traffic.prompts, traffic.recorded
    before = f" The pods reused {recorded.reused:.1%}, with {recorded.pool:,} tokens." if recorded else ""
    yield (
        f"Replayed with these settings, {count(len(prompts), 'prompt')} of {span(prompts[-1].at)} reuse "
        f"{sizing.reused:.1%} of their tokens. With no end of room they reuse {sizing.ceiling:.1%}.{before}"
    )


def _about_a_policy(policy: PolicySizing) -> str:
    needs = sorted(policy.needs.items(), key=lambda item: (-item[1], item[0]))
    if not needs[0][1]:
        return "Its scopes hardly reuse, and need no guarantee."
    listed = ", ".join(f"{scope} {tokens:,}" for scope, tokens in needs[:_MOST_LISTED])
    more = f", and {len(needs) - _MOST_LISTED} that need less" if len(needs) > _MOST_LISTED else ""
    return f"Tokens with which each scope alone gets {ENOUGH:.0%} of its reuse: {listed}{more}."


def _comment(texts: Sequence[str]) -> str:
    wrapper = textwrap.TextWrapper(110, "# ", "# ", break_on_hyphens=False)
    ascii_only = (printable(text).encode("ascii", "backslashreplace").decode() for text in texts)
    return "".join(f"{row}\n" for text in ascii_only for row in wrapper.wrap(text))


def _quantity(size: int) -> str:
    """Rounded up."""
    return f"{-(-size // 2**30)}Gi" if size >= 16 << 30 else f"{-(-size // 2**20)}Mi"
