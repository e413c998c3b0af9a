"""Bundles built by hand, as the operator would write them."""

import secrets
import time

from kvscope_runtime.contract.bundle import (
    Adapter,
    AdapterRevision,
    Bundle,
    Scope,
    Tenant,
    Version,
    key_digest,
)

KEY_SALT = "key-salt"
CONTROL_TOKEN = "control-token"
MODEL = "tiny"


def key_of(tenant, principal="main"):
    return f"key-{tenant}-{principal}"


def keys(owner, *principals):
    return {key_digest(key_of(owner, each).encode(), salt=KEY_SALT): each for each in principals or ["main"]}


def scope(kind="Tenant", **fields):
    """A new epoch on every call."""
    return Scope(
        kind=kind, policy="policy", epoch=secrets.token_hex(4), secret=secrets.token_hex(32), **fields
    )


def tenant(name, scope_name, *principals, **fields):
    return Tenant(uid=f"uid-{name}", scope=scope_name, keys=keys(name, *principals), **fields)


def private(*names, kind="Tenant", principals=(), **scope_fields):
    """`scopes` and `tenants`, for tenants that each have a scope of their own."""
    return {
        "scopes": {f"tenant/{name}": scope(kind, **scope_fields) for name in names},
        "tenants": {name: tenant(name, f"tenant/{name}", *principals) for name in names},
    }


def group(policy, *names, **scope_fields):
    return {
        "scopes": {f"group/{policy}": scope("Group", **scope_fields)},
        "tenants": {name: tenant(name, f"group/{policy}") for name in names},
    }


def merged(*parts):
    """Joins the results of `private` and `group`."""
    return {name: {k: v for part in parts for k, v in part[name].items()} for name in ("scopes", "tenants")}


def adapter(name, *digests, active=None, **fields):
    """The first revision is active, unless `active` says otherwise."""
    revisions = [AdapterRevision(digest=digest, revision=f"main@{digest[7:15]}") for digest in digests]
    return Adapter(
        name=name,
        uid=f"uid-{name}",
        served_names=[name],
        revisions=revisions,
        active=active or digests[0],
        **fields,
    )


def bundle(**fields):
    defaults = {
        "serial": 1,
        "issued_at": time.time(),
        "namespace": "default",
        "name": "chat",
        "version": Version(number=1, identity={}, model_revision="main@0", model=()),
        "served_names": [MODEL],
        "control_token": CONTROL_TOKEN,
        "key_salt": KEY_SALT,
    }
    return Bundle(**(defaults | fields))
