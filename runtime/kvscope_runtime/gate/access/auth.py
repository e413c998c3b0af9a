"""From a request's headers to the tenant and principal behind it. Doubt never widens access."""

from collections.abc import Iterable
from typing import NamedTuple

from kvscope_runtime.contract.bundle import Bundle, Gateway, Tenant, key_digest
from kvscope_runtime.gate.access.errors import Refusal
from kvscope_runtime.gate.access.headers import RequestHeaders
from kvscope_runtime.gate.access.tokens import MAX_NAME, TokenIndex, is_name


class Caller(NamedTuple):
    tenant: str
    principal: str | None
    """None when a gateway names no principal."""
    authority: str
    """Who vouches for the principal's name, so that a key and a token subject spelled alike stay apart."""
    gateway: str | None = None


class _Holder(NamedTuple):
    name: str
    is_gateway: bool


class Authenticator:
    def __init__(self, bundle: Bundle) -> None:
        self._key_salt = bundle.key_salt
        self._gateways = {gateway.name: gateway for gateway in bundle.gateways}
        holders: list[tuple[_Holder, Tenant | Gateway]] = [
            *((_Holder(name, False), tenant) for name, tenant in bundle.tenants.items()),
            *((_Holder(name, True), gateway) for name, gateway in self._gateways.items()),
        ]
        self._keys: dict[str, list[tuple[_Holder, str]]] = {}
        for holder, declared in holders:
            for digest, principal in declared.keys.items():
                self._keys.setdefault(digest, []).append((holder, principal))
        self._key_callers: dict[bytes, Caller] = {}
        """The tenants' keys that have been used, so at most one entry for each in the bundle."""
        rules = [(rule, holder) for holder, declared in holders for rule in declared.tokens]
        self._tokens = TokenIndex(rules, bundle.key_sets)
        self.key_misses = self._tokens.misses
        self._named = {
            gateway.name: _names(bundle, bundle.tenants if gateway.tenants is None else gateway.tenants)
            for gateway in bundle.gateways
        }

    def authenticate(self, headers: RequestHeaders, *, now: float) -> Caller:
        """An SDK may insist on a key of its own beside the real one, so what fits nobody is passed over."""
        callers = {self._caller(credential, headers, now) for credential in headers.credentials()}
        if len(callers) > 1:
            callers.discard(None)
        if len(callers) > 1:
            message = "The request has the credentials of two callers. Send one."
            raise Refusal(401, "credential_ambiguous", message)
        if (caller := callers.pop()) is None:
            raise Refusal(401, "credential_invalid", "The API key or token is not accepted here.")
        return caller

    def _caller(self, credential: bytes, headers: RequestHeaders, now: float) -> Caller | None:
        if caller := self._key_callers.get(credential):
            return caller
        keys = self._keys.get(key_digest(credential, salt=self._key_salt), ())
        fits = [(holder, principal, "key") for holder, principal in keys]
        if token := self._tokens.verify(credential, now=now):
            fits += [(holder, token.subject, f"token {token.issuer}") for holder in token.holders]
        if not fits:
            return None
        if len(fits) > 1:
            message = "The credential fits more than one Tenant or gateway. Give each its own."
            raise Refusal(401, "credential_ambiguous", message)
        holder, principal, authority = fits[0]
        if holder.is_gateway:
            return self._through(self._gateways[holder.name], headers)
        caller = Caller(holder.name, principal, authority)
        if keys:
            self._key_callers[credential] = caller
        return caller

    def _through(self, gateway: Gateway, headers: RequestHeaders) -> Caller:
        named = _single(headers, gateway.tenant_header)
        if named is None:
            message = f"A gateway must name the tenant in the {gateway.tenant_header} header."
            raise Refusal(403, "gateway_header", message)
        tenants = self._named[gateway.name].get(named, ())
        if len(tenants) != 1:
            message = f"{gateway.tenant_header} must name exactly one Tenant that this gateway may speak for."
            raise Refusal(403, "gateway_header", message)
        principal = _single(headers, gateway.principal_header) if gateway.principal_header else None
        return Caller(next(iter(tenants)), principal, f"gateway {gateway.name}", gateway.name)


def _names(bundle: Bundle, tenants: Iterable[str]) -> dict[str, set[str]]:
    """The tenants that each name or external id stands for."""
    names: dict[str, set[str]] = {}
    for name in bundle.tenants.keys() & tenants:
        for alias in (name, *bundle.tenants[name].external_ids):
            names.setdefault(alias, set()).add(name)
    return names


def _single(headers: RequestHeaders, name: str) -> str | None:
    values = headers.all(name.lower().encode())
    if values in ([], [b""]):
        return None
    # Bytes that are not UTF-8 come out unprintable, and so are refused rather than made alike.
    value = values[0].decode(errors="surrogateescape")
    if len(values) > 1 or not is_name(value):
        raise Refusal(403, "gateway_header", f"Send {name} once, as at most {MAX_NAME} characters of UTF-8.")
    return value
