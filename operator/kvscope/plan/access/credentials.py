"""Reads how each Tenant and gateway proves itself. A credential that is in doubt is left out."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvscope.api.common import Reference, Resource
from kvscope.api.tenant import Credentials, Oidc
from kvscope.plan.core import portable
from kvscope.plan.core.lookups import KeysLookup
from kvscope.plan.core.verdicts import Blocked, Caution, Verdict, listing, stalled, waiting
from kvscope.plan.core.world import World
from kvscope_runtime.contract.bundle import TokenRule
from kvscope_runtime.contract.encoding import canonical, digest_of

FETCHING_KEYS = waiting("FetchingKeys", "fetching the issuer's keys")
_KEYS_INTERVAL = 300.0
_STRONG_KEY, _LONGEST_KEY = 16, 1024
_OIDC_BYTES = 64 * 1024
"""For one Tenant or gateway, so that neither it nor its issuer can fill the bundle."""
_PRIVATE_MEMBERS = {"d", "k"}

KeySets = dict[str, dict[str, Any]]


@dataclass
class Proofs:
    """The credentials of one Tenant or gateway."""

    keys: dict[bytes, str] = field(default_factory=dict, repr=False)
    """From key to principal."""
    offered: set[bytes] = field(default_factory=set, repr=False)
    """All its keys, refused ones too: those still put another's in doubt."""
    tokens: list[TokenRule] = field(default_factory=list)
    problems: list[Verdict] = field(default_factory=list)
    cautions: list[Caution] = field(default_factory=list)


@dataclass
class Directory:
    """The credentials of a whole Kubernetes namespace, since one that fits twice fits nowhere."""

    tenants: dict[str, Proofs] = field(default_factory=dict)
    gateways: dict[str, list[Proofs]] = field(default_factory=dict)
    """By CacheNamespace, in the spec's order."""
    key_sets: KeySets = field(default_factory=dict)
    by_subject: dict[str, dict[str | None, set[str]]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(set))
    )
    """Tenants with token rules, by issuer and by the subject that the rule asks for, if any."""
    namesakes: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """For a Tenant, those that share a name or external id with it."""

    def rivals(self, parties: Iterable[Proofs]) -> set[str]:
        """The Tenants that a token of one of these parties might fit as well."""
        found: set[str] = set()
        for issuer, subject in {(r.issuer, r.claims.get("sub")) for party in parties for r in party.tokens}:
            holders = self.by_subject.get(issuer, {})
            found.update(*(holders.get(key, ()) for key in (holders if subject is None else (subject, None))))
        return found


def read_directory(world: World, *, last_key_sets: KeySets) -> Directory:
    reader = _Reader(world, last_key_sets)
    directory = Directory(
        tenants={name: reader.read(tenant.spec, tenant) for name, tenant in world.tenants.items()},
        gateways={
            name: [reader.read(g, cache) for g in cache.spec.gateways] for name, cache in world.caches.items()
        },
        key_sets=reader.key_sets,
    )
    tenants = _holders({f"Tenant {name}": proofs for name, proofs in directory.tenants.items()})
    uses = list(tenants.items())
    # One gateway may front several CacheNamespaces, so gateways clash only within their own.
    for name, gateways in directory.gateways.items():
        own = _holders({f"gateway {index} of {name}": proofs for index, proofs in enumerate(gateways)})
        uses += [(credential, tenants.get(credential, {}) | holders) for credential, holders in own.items()]
    for credential, holders in uses:
        if len(holders) > 1:
            _refuse(credential, holders)
    for name, proofs in directory.tenants.items():
        for rule in proofs.tokens:
            directory.by_subject[rule.issuer][rule.claims.get("sub")].add(name)
    _report_shared_ids(world, directory)
    return directory


class _Reader:
    def __init__(self, world: World, last_key_sets: KeySets) -> None:
        self._world = world
        self._last = last_key_sets
        self._failures: dict[str, Verdict | None] = {}
        self._sizes: dict[str, int] = {}
        self.key_sets: KeySets = {}

    def read(self, credentials: Credentials, owner: Resource) -> Proofs:
        proofs = Proofs()
        with self._world.faults.contain(owner, "its credentials"):
            self._read_keys(dict.fromkeys(keys.secret_ref for keys in credentials.api_keys), proofs)
            self._read_tokens(credentials, proofs)
        return proofs

    def _read_tokens(self, credentials: Credentials, proofs: Proofs) -> None:
        for account in credentials.service_accounts:
            if name := self._fetched(KeysLookup(interval=_KEYS_INTERVAL), proofs):
                subject = f"system:serviceaccount:{account.namespace or self._world.namespace}:{account.name}"
                issuer = self.key_sets[name]["issuer"]
                proofs.tokens.append(
                    TokenRule(issuer=issuer, audience=account.audience, key_set=name, claims={"sub": subject})
                )
        for oidc in credentials.oidc:
            try:
                name = self._inline(oidc) if oidc.jwks else self._fetched(self._lookup(oidc), proofs)
                if name:
                    self._check_room(name, oidc, proofs)
            except Blocked as blocked:
                proofs.problems.append(blocked.verdict)
                continue
            if name:
                proofs.tokens.append(
                    TokenRule(
                        issuer=oidc.issuer,
                        audience=oidc.audience,
                        key_set=name,
                        claims=oidc.claims,
                        nested_claims=oidc.nested_claims,
                        space_separated_claims=oidc.space_separated_claims,
                    )
                )

    def _check_room(self, name: str, oidc: Oidc, proofs: Proofs) -> None:
        size = sum(self._sizes[each] for each in {name, *(rule.key_set for rule in proofs.tokens)})
        if size + len(canonical([oidc.claims, *(rule.claims for rule in proofs.tokens)])) > _OIDC_BYTES:
            message = f"with {oidc.issuer}, its key sets and claims exceed 64 KiB; use fewer or smaller ones"
            raise Blocked(stalled("TooLarge", message))

    def _keep(self, name: str, key_set: dict[str, Any]) -> None:
        self._sizes[name] = len(canonical(key_set))
        self.key_sets[name] = key_set

    def _read_keys(self, refs: Iterable[Reference], proofs: Proofs) -> None:
        principals: dict[bytes, list[str]] = defaultdict(list)
        for ref in refs:
            try:
                entries = self._world.secret(ref)
            except Blocked as blocked:
                proofs.problems.append(blocked.verdict)
                continue
            for entry in sorted(entries):
                try:
                    # The Secret is part of the name: two Secrets may each hold a `key` of different people.
                    principals[self._key(ref, entry)].append(f"{ref.name}/{entry}")
                except Blocked as blocked:
                    proofs.problems.append(blocked.verdict)
        proofs.offered = set(principals)
        for key, holders in principals.items():
            if len(holders) > 1:
                message = f"{listing(holders)} hold the same key, which is refused; give each its own"
                proofs.problems.append(stalled("CredentialConflict", message))
                continue
            proofs.keys[key] = holders[0]
            if len(key) < _STRONG_KEY:
                message = f"the key {holders[0]} can be guessed; use {_STRONG_KEY} random characters or more"
                proofs.cautions.append(Caution("WeakKey", "TooShort", message))

    def _key(self, ref: Reference, entry: str) -> bytes:
        key = self._world.secret_text(ref, entry).strip()
        if not (0 < len(key) <= _LONGEST_KEY and key.isascii() and key.isprintable() and " " not in key):
            message = (
                f"the entry {entry!r} of Secret {ref.name} is no API key; each entry must hold one key "
                f"of 1 to {_LONGEST_KEY} printable ASCII characters without spaces"
            )
            raise Blocked(stalled("SecretInvalid", message))
        return key.encode()

    def _lookup(self, oidc: Oidc) -> KeysLookup:
        ca = self._world.certificates(oidc.cert_secret_ref)
        return KeysLookup(interval=_KEYS_INTERVAL, issuer=oidc.issuer, jwks_uri=oidc.jwks_uri, ca=ca)

    def _fetched(self, lookup: KeysLookup, proofs: Proofs) -> str | None:
        """While an issuer is down, its last keys stay in force. An empty set is an answer like any other."""
        name = lookup.name
        issuer = lookup.issuer or "the cluster"
        if name not in self._failures:
            answer = self._world.ask(lookup)
            self._failures[name] = answer.failure if answer else FETCHING_KEYS
            keys = (answer and answer.value) or self._last.get(name)
            if not portable.is_portable(keys):
                message = f"the key set of {issuer} must be JSON {portable.REMEDY}; tell its owner"
                self._failures[name] = stalled("InvalidKeySet", message)
            elif keys:
                self._keep(name, keys)
        failure = self._failures[name]
        if failure and name not in self.key_sets:
            proofs.problems.append(failure)
            return None
        if failure and failure is not FETCHING_KEYS:
            proofs.cautions.append(Caution("KeysStale", failure.reason, failure.message))
        if not self.key_sets[name]["keys"]:
            message = f"{issuer} publishes no signing key, so its tokens are refused until it does"
            proofs.problems.append(waiting("KeysWithdrawn", message))
        return name

    def _inline(self, oidc: Oidc) -> str:
        try:
            keys = json.loads((oidc.jwks or "").removeprefix("\ufeff"))["keys"]
            usable = keys and all("kty" in key and not _PRIVATE_MEMBERS & key.keys() for key in keys)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            usable = False
        if not (usable and portable.is_portable(keys)):
            message = (
                f'the jwks of {oidc.issuer} must be JSON like {{"keys": [...]}}, with public keys only, '
                f"and {portable.REMEDY}"
            )
            raise Blocked(stalled("InvalidSpec", message))
        # In full, since a Tenant chooses this content and must not be able to take another set's name.
        name = digest_of(keys)
        self._keep(name, {"keys": keys})
        return name


def _holders(parties: Mapping[str, Proofs]) -> dict[bytes | str, dict[str, Proofs]]:
    holders: dict[bytes | str, dict[str, Proofs]] = defaultdict(dict)
    for party, proofs in parties.items():
        for key in proofs.offered:
            holders[key][party] = proofs
        for rule in proofs.tokens:
            holders[json.dumps([rule.issuer, rule.audience, rule.claims], sort_keys=True)][party] = proofs
    return holders


def _refuse(credential: bytes | str, holders: dict[str, Proofs]) -> None:
    """Equal token rules stay in the bundle: a pod refuses a token that fits two of them."""
    what = "an API key" if isinstance(credential, bytes) else "a token rule"
    message = f"{listing(list(holders))} have {what} in common, which is refused; give each its own"
    for proofs in holders.values():
        if isinstance(credential, bytes):
            proofs.keys.pop(credential, None)
        proofs.problems.append(stalled("CredentialConflict", message))


def _report_shared_ids(world: World, directory: Directory) -> None:
    holders: dict[str, set[str]] = defaultdict(set)
    for name, tenant in world.tenants.items():
        for known_as in (name, *tenant.spec.external_ids):
            holders[known_as].add(name)
    for known_as, tenants in holders.items():
        if len(tenants) > 1:
            message = (
                f"{known_as!r} names {listing(sorted(tenants))}, so gateways cannot use it; fix externalIDs"
            )
            for name in tenants:
                directory.namesakes[name] |= tenants
                directory.tenants[name].problems.append(stalled("CredentialConflict", message))
