"""How stamps, outcomes, policy and statistics cross between the API server and the engine core.

A stamp travels in the request's `trace_headers`, which vLLM copies to every child of a request and hands to
the scheduler untouched; the outcome comes back in those of the first output. A client can forge neither:
vLLM takes only `traceparent` and `tracestate` from HTTP, and a stamp counts only beside a salt that starts
with `SALT_MARK`, whose slash vLLM refuses in a client's `cache_salt`.
"""

from dataclasses import fields, replace
from functools import cache
from operator import attrgetter

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from kvscope_runtime.contract.bundle import Budget
from kvscope_runtime.contract.engine import CachePolicy, CacheStats, MissingHook, Outcome, ScopeRule, Stamp

STAMP_HEADER = "kvscope-stamp"
OUTCOME_HEADER = "kvscope-outcome"
OVERFLOW_HEADER = "kvscope-overflow"
SALT_MARK = "kvscope/"

CONTROL_METHOD = "kvscope"
"""Of the engine core. It takes one of these names and JSON, and returns JSON."""
CONFIGURE, STATS, MISSING_HOOKS, START_OVER = "configure", "stats", "missing-hooks", "start-over"
ERASE = "erase"

BLOCKS_TO_ZERO, ORDERS = "kvscope_zero", "kvscope_orders"
"""Attributes of a step's plan, which vLLM pickles whole for its workers."""
CONNECTOR_MODULE, CONNECTOR = "kvscope_runtime.vllm_bridge.compat.connector", "TierConnector"
ENV_USER_EXTENSION = "KVSCOPE_WORKER_EXTENSION"
"""Hands the workers the user's own `--worker-extension-cls`."""
ENV_LOCAL_RANKS = "KVSCOPE_LOCAL_RANKS"
"""Set if there are several data-parallel ranks, and all are in this pod."""

_POLICY = TypeAdapter(CachePolicy)
CACHE_STATS = TypeAdapter(CacheStats)
HOOKS = TypeAdapter(list[MissingHook])

_stamp_after_salt = attrgetter(*(field.name for field in fields(Stamp)[1:]))
_outcome_values = attrgetter(*(field.name for field in fields(Outcome)))


def encode_policy(policy: CachePolicy) -> bytes:
    return _POLICY.dump_json(policy, exclude_none=True)


def decode_policy(data: bytes) -> CachePolicy:
    """The model waits for this. Thousands of scopes share a few budgets, so each is validated once."""
    document, budget = from_json(data), cache(Budget.model_validate_json)
    scopes = {
        scope: ScopeRule(rule["generation"], budget(to_json(rule["budget"])), rule["disk_key"])
        for scope, rule in document["scopes"].items()
    }
    return replace(_POLICY.validate_python(document | {"scopes": {}}), scopes=scopes)


def encode_stamp(stamp: Stamp, ticket: int, width: int = 1) -> tuple[str, str]:
    """The request's `cache_salt` and the header's value. See `Visit` for the other two."""
    return SALT_MARK + stamp.salt, to_json((ticket, width, *_stamp_after_salt(stamp))).decode()


def decode_stamp(cache_salt: str | None, header: str | None) -> tuple[Stamp, int, int] | None:
    """Never raises, since it runs in the engine's main loop."""
    if not header or not cache_salt or not cache_salt.startswith(SALT_MARK):
        return None
    try:
        ticket, width, *values = from_json(header)
        return Stamp(cache_salt[len(SALT_MARK) :], *values), ticket, width
    except (ValueError, TypeError):
        return None


def encode_outcome(outcome: Outcome, ticket: int) -> str:
    return to_json((ticket, *_outcome_values(outcome))).decode()


def decode_outcome(header: str) -> tuple[Outcome, int]:
    ticket, *values = from_json(header)
    return Outcome(*values), ticket
