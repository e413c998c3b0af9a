"""A bundle, indexed so that a request costs the same with five tenants as with five thousand."""

from typing import NamedTuple

from kvscope_runtime.contract.bundle import Adapter, Bundle, Scope
from kvscope_runtime.gate.access.auth import Authenticator, Caller
from kvscope_runtime.gate.access.errors import Refusal
from kvscope_runtime.gate.access.headers import RequestHeaders


class Grant(NamedTuple):
    policy: "Policy"
    caller: Caller
    tenant_uid: str
    scope_name: str
    scope: Scope


class Policy:
    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self._authenticator = Authenticator(bundle)
        self._adapters: dict[str, list[tuple[Adapter, frozenset[str] | None]]] = {}
        for adapter in bundle.adapters:
            tenants = None if adapter.tenants is None else frozenset(adapter.tenants)
            for name in set(adapter.served_names) - set(bundle.served_names) if adapter.active else ():
                self._adapters.setdefault(name, []).append((adapter, tenants))

    def authenticate(self, headers: RequestHeaders, *, now: float) -> Caller:
        return self._authenticator.authenticate(headers, now=now)

    def key_misses(self) -> dict[str, float]:
        return self._authenticator.key_misses.copy()

    def admit(self, caller: Caller) -> Grant:
        tenant = self.bundle.tenants[caller.tenant]
        if tenant.scope is None or (scope := self.bundle.scopes.get(tenant.scope)) is None:
            message = (
                f"Tenant {caller.tenant} is suspended, or no SharingPolicy of {self.bundle.name} selects it."
            )
            raise Refusal(403, "tenant_not_admitted", message)
        if scope.kind == "Principal" and caller.principal is None:
            message = f"Each principal of {caller.tenant} has its own cache, so the gateway must name one."
            raise Refusal(403, "gateway_header", message)
        return Grant(self, caller, tenant.uid, tenant.scope, scope)

    def readmit(self, caller: Caller, headers: RequestHeaders, *, at: float) -> None:
        """Refuses a request that an earlier policy admitted at that time, unless this one would have too."""
        now = self.authenticate(headers, now=at)
        if now.tenant != caller.tenant:
            raise Refusal(401, "credential_invalid", "The credential has passed to another Tenant.")
        self.admit(now)

    def adapter(self, model: str, *, tenant: str) -> Adapter | None:
        """None for the base model. An adapter that the tenant may not call is one that does not exist."""
        if not model or model in self.bundle.served_names:
            return None
        if adapter := self._callable(model, tenant):
            return adapter
        message = f"The model `{model}` does not exist. GET /v1/models lists those that you may call."
        raise Refusal(404, "model_not_found", message, param="model")

    def adapter_names(self, tenant: str) -> list[str]:
        return sorted(name for name in self._adapters if self._callable(name, tenant))

    def _callable(self, name: str, tenant: str) -> Adapter | None:
        fits = [
            each for each, tenants in self._adapters.get(name, ()) if tenants is None or tenant in tenants
        ]
        return fits[0] if len(fits) == 1 else None
