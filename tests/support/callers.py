"""What the real gate would do with a caller under a given bundle."""

import time

from kvscope_runtime.gate.access import salts
from kvscope_runtime.gate.access.errors import Refusal
from kvscope_runtime.gate.access.headers import RequestHeaders


def salt_of(policy, key, headers=()):
    """The salt that a caller's requests get, or the HTTP status with which it is refused."""
    pairs = [("authorization", f"Bearer {key}"), *headers]
    now = time.time()
    try:
        caller = policy.authenticate(RequestHeaders([(k.encode(), v.encode()) for k, v in pairs]), now=now)
        admitted = policy.admit(caller)
    except Refusal as refusal:
        return refusal.status
    return salts.stamp(
        admitted.scope_name, admitted.scope, caller, tenant_uid=admitted.tenant_uid, now=now
    ).salt
