"""The callers that go into a bundle. Past the limit additions wait, so a revocation always has room."""

from dataclasses import dataclass, field

from kvscope.api.cache_namespace import CacheNamespace
from kvscope.api.tenant import Credentials
from kvscope.plan.access.credentials import Directory, KeySets, Proofs
from kvscope.plan.access.sharing import Sharing
from kvscope.plan.core.world import World, selected
from kvscope_runtime.contract.bundle import Bundle, Gateway, Tenant, TokenRule, key_digest
from kvscope_runtime.contract.encoding import digest_of, short

MAX_CREDENTIALS = 6000

# A key's digest, a token rule, or None for a Tenant that is reached only through a gateway.
_Credential = str | TokenRule | None


@dataclass
class Roster:
    tenants: dict[str, Tenant]
    gateways: tuple[Gateway, ...]
    key_sets: KeySets
    count: int
    refused: list[str] = field(default_factory=list)
    """Admitted Tenants with a credential that did not fit."""


def build_roster(
    cache: CacheNamespace,
    world: World,
    directory: Directory,
    sharing: Sharing,
    *,
    key_salt: str,
    previous: Bundle | None,
    limit: int = MAX_CREDENTIALS,
    spare_served: bool = False,
) -> Roster:
    """With `spare_served`, the limit holds back additions only."""

    def digests(proofs: Proofs) -> dict[str, str]:
        return {key_digest(key, salt=key_salt): principal for key, principal in proofs.keys.items()}

    gateway_proofs = directory.gateways[cache.name]
    gateways = tuple(
        Gateway(
            name=_gateway_name(index, spec),
            keys=digests(proofs),
            tokens=tuple(proofs.tokens),
            tenant_header=spec.tenant_header,
            principal_header=spec.principal_header,
            tenants=selected(spec.tenant_selector, world),
        )
        for index, (spec, proofs) in enumerate(zip(cache.spec.gateways, gateway_proofs, strict=True))
        # With no room at all, even their key sets must go, or nothing could be written.
        if limit or spare_served
    )
    # A pod can refuse what fits two Tenants only if it knows both, admitted or not.
    rivals = directory.rivals([*gateway_proofs, *(directory.tenants[name] for name in sharing.scope_of)])
    rivals.update(*(directory.namesakes.get(name, ()) for name in sharing.scope_of))
    tenants = {
        name: Tenant(
            uid=world.tenants[name].uid,
            scope=sharing.scope_of.get(name),
            keys=digests(directory.tenants[name]),
            tokens=tuple(directory.tenants[name].tokens),
            external_ids=world.tenants[name].spec.external_ids,
        )
        for name in sorted({*sharing.scope_of, *sharing.outsiders, *rivals})
    }
    reserved = sum(len(gateway.keys) + len(gateway.tokens) for gateway in gateways)
    refused: list[str] = []
    if reserved + _count(tenants) > limit:
        fitting = _fit(
            tenants,
            previous.tenants if previous else {},
            rivals=rivals,
            room=max(limit - reserved, 0),
            spare_served=spare_served,
        )
        refused = [name for name, tenant in tenants.items() if tenant.scope and fitting.get(name) != tenant]
        tenants = fitting
    parties: list[Tenant | Gateway] = [*tenants.values(), *gateways]
    used = sorted({rule.key_set for party in parties for rule in party.tokens})
    key_sets = {name: directory.key_sets[name] for name in used}
    return Roster(tenants, gateways, key_sets, reserved + _count(tenants), refused)


def _gateway_name(index: int, spec: Credentials) -> str:
    """Principals are told apart by this name, so it must not pass to the next gateway in the list."""
    proof = spec.model_dump(include=set(Credentials.model_fields), exclude_defaults=True)
    return f"{index}-{short(digest_of(proof))}"


def _credentials(tenant: Tenant) -> list[_Credential]:
    return [*tenant.keys, *tenant.tokens] or [None]


def _count(tenants: dict[str, Tenant]) -> int:
    return sum(len(tenant.keys) + len(tenant.tokens) or 1 for tenant in tenants.values())


def _fit(
    tenants: dict[str, Tenant],
    previous: dict[str, Tenant],
    *,
    rivals: set[str],
    room: int,
    spare_served: bool,
) -> dict[str, Tenant]:
    """Those who are served keep their place; then come new callers, and last those who would get 403."""

    def rank(entry: tuple[str, _Credential]) -> int:
        name, credential = entry
        if tenants[name].scope is None:
            return 0 if name in rivals else 2
        last = previous.get(name)
        # By principal, not by key, so that a key can be replaced at the limit.
        if last and last.scope and isinstance(credential, str):
            return int(tenants[name].keys[credential] not in last.keys.values())
        return int(not (last and last.scope and credential in _credentials(last)))

    entries = [(name, credential) for name, tenant in tenants.items() for credential in _credentials(tenant)]
    if spare_served:
        room = max(room, sum(rank(entry) == 0 for entry in entries))
    kept: dict[str, list[_Credential]] = {}
    for name, credential in sorted(entries, key=rank)[:room]:
        kept.setdefault(name, []).append(credential)
    return {
        name: tenant.model_copy(
            update={
                "keys": {digest: who for digest, who in tenant.keys.items() if digest in kept[name]},
                "tokens": tuple(rule for rule in tenant.tokens if rule in kept[name]),
            }
        )
        for name, tenant in tenants.items()
        if name in kept
    }
