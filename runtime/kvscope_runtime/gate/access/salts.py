"""Narrows a scope's secret to the salt of one request. Every input can only split a scope, never join two."""

import functools
import hmac
import json
import math
import secrets

from kvscope_runtime.contract.bundle import Scope
from kvscope_runtime.contract.engine import Stamp
from kvscope_runtime.gate.access.auth import Caller

# `Stamp.caller` must outlive every secret in the bundle, and means nothing outside this process.
_PROCESS_KEY = secrets.token_hex(32)


def derive(secret: str, *parts: object) -> str:
    """JSON keeps the parts' boundaries: no two lists of parts are the same bytes."""
    return hmac.digest(secret.encode(), json.dumps(parts).encode(), "sha256").hex()


_derive_once = functools.lru_cache(maxsize=8192)(derive)
"""For what a caller's next request will need again."""


def random_salt() -> str:
    return secrets.token_hex(32)


def generation(scope: Scope, now: float) -> str:
    """Follows from the clock alone, so scopes rotate on all pods alike, and with the operator down."""
    if not scope.rotate_every:
        return scope.epoch
    period = math.floor(now / scope.rotate_every + _stagger(scope))
    return f"{scope.epoch}/{scope.rotate_every}/{period}"


def next_rotation(scope: Scope, now: float) -> float:
    if not scope.rotate_every:
        return math.inf
    return now + scope.rotate_every * (1 - (now / scope.rotate_every + _stagger(scope)) % 1)


def stamp(
    scope_name: str,
    scope: Scope,
    caller: Caller,
    *,
    tenant_uid: str,
    now: float,
    client_salt: str = "",
    adapter: str = "",
    adapter_revision: str = "",
    no_store: bool = False,
    from_tier: str = "",
) -> Stamp:
    principal = (tenant_uid, caller.authority, caller.principal) if scope.kind == "Principal" else None
    current = generation(scope, now)
    bypass = no_store or scope.kind == "None"
    narrowing = (scope_name, current, adapter, adapter_revision, principal, client_salt)
    return Stamp(
        # Media caches are keyed by the salt too, and know nothing of `bypass`.
        salt=random_salt() if bypass else _derive_once(scope.secret, *narrowing),
        scope=scope_name,
        generation=current,
        caller=_derive_once(_PROCESS_KEY, tenant_uid, principal, client_salt)[:32],
        adapter=adapter,
        adapter_revision=adapter_revision,
        bypass=bypass,
        from_tier=from_tier,
    )


def disk_key(scope: Scope, generation: str, *, identity: str) -> str:
    return derive(scope.secret, "disk", identity, generation)


def _stagger(scope: Scope) -> float:
    """A share of the period, so that a policy's scopes do not all go cold at once."""
    return int(_derive_once(scope.secret, "stagger")[:8], 16) / 2**32
