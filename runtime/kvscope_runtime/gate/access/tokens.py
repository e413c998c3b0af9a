"""Finds who holds a JSON Web Token.

A token's unverified claims only select the rules that could accept it, through an index, so the cost does not
grow with the number of tenants. Each of these then counts only if its own key set verifies the signature.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import jwt

from kvscope_runtime.contract.bundle import TokenRule
from kvscope_runtime.gate.access.claims import ANY, Claim, WantedClaims, texts, wanted_by
from kvscope_runtime.gate.access.errors import Refusal

Holder = TypeVar("Holder")

# Never `none` or HMAC: a key set is public, so anyone could sign with a symmetric key in it.
ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")
MAX_NAME = 512
CLOCK_SKEW = 30
"""Seconds by which `nbf` and `iat` may lie ahead. Expiry has no allowance."""
_REMEMBERED = 4096


@dataclass(frozen=True, slots=True)
class Verified(Generic[Holder]):
    holders: frozenset[Holder]
    issuer: str
    subject: str
    expires: float


def is_name(text: str) -> bool:
    """Whether it may stand for a principal in records and spans."""
    return 0 < len(text) <= MAX_NAME and text.isprintable()


class TokenIndex(Generic[Holder]):
    def __init__(
        self, rules: Sequence[tuple[TokenRule, Holder]], key_sets: dict[str, dict[str, Any]]
    ) -> None:
        self._key_sets = key_sets
        self.misses: dict[str, float] = {}
        """`PodReport.key_misses`. Anyone can cause a miss, so nothing of the token is kept."""
        self._verified: dict[bytes, Verified[Holder]] = {}
        self._rules: dict[tuple[str, str], dict[Claim, list[tuple[set[Claim], TokenRule, Holder]]]] = {}
        entries = [(wanted_by(rule), rule, holder) for rule, holder in rules]
        uses = Counter(claim for wanted, _, _ in entries for claim in wanted)
        self._reader = WantedClaims(uses)
        for wanted, rule, holder in entries:
            rarest = min(wanted, key=uses.__getitem__, default=ANY)
            self._rules.setdefault((rule.issuer, rule.audience), {}).setdefault(rarest, []).append(
                (wanted, rule, holder)
            )

    def verify(self, token: bytes, *, now: float) -> Verified[Holder] | None:
        """None unless some rule accepts the token."""
        if not self._rules or token.count(b".") != 2:
            return None
        verified = self._verified.get(token) or self._verify(token, now)
        if verified is None:
            return None
        if not now < verified.expires:
            raise Refusal(401, "token_expired", "The token has expired. Get a new one.")
        if token not in self._verified:
            if len(self._verified) >= _REMEMBERED:
                del self._verified[next(iter(self._verified))]
            self._verified[token] = verified
        return verified

    def _verify(self, token: bytes, now: float) -> Verified[Holder] | None:
        try:
            unverified = jwt.decode_complete(token, options={"verify_signature": False})
        except (jwt.PyJWTError, RecursionError):
            return None
        claims = unverified["payload"]
        issuer, subject, expires = claims.get("iss"), claims.get("sub"), claims.get("exp")
        if not (isinstance(issuer, str) and isinstance(subject, str) and isinstance(expires, (int, float))):
            return None
        if not is_name(subject):
            return None
        holders = set()
        signed: dict[str, bool] = {}
        for rule, holder in self._matching(issuer, claims):
            if rule.key_set not in signed:
                signed[rule.key_set] = self._is_signed(token, unverified["header"], rule, now)
            if signed[rule.key_set]:
                holders.add(holder)
        return Verified(frozenset(holders), issuer, subject, expires) if holders else None

    def _matching(self, issuer: str, claims: dict[str, Any]) -> Iterator[tuple[TokenRule, Holder]]:
        held = self._reader.held_by(claims)
        for audience in texts(claims.get("aud")):
            if by_claim := self._rules.get((issuer, audience)):
                entries = (entry for claim in (ANY, *held) for entry in by_claim.get(claim, ()))
                yield from ((rule, holder) for wanted, rule, holder in entries if wanted <= held)

    def _is_signed(self, token: bytes, header: dict[str, Any], rule: TokenRule, now: float) -> bool:
        algorithm = header.get("alg")
        if algorithm not in ALGORITHMS:
            return False
        keys = self._keys(rule.key_set, header)
        for key in keys:
            # A key that is malformed, or of another type than the algorithm's, is passed over.
            with contextlib.suppress(jwt.PyJWTError, ValueError, TypeError, KeyError, OverflowError):
                jwt.decode(
                    token,
                    jwt.PyJWK(key, algorithm).key,
                    algorithms=[algorithm],
                    issuer=rule.issuer,
                    audience=rule.audience,
                    leeway=CLOCK_SKEW,
                    # `verify` compares the expiry, on every use of a remembered token too.
                    options={"require": ["exp", "sub"], "verify_exp": False},
                )
                return True
        if not any("kid" in header and "kid" in key for key in keys):
            self.misses[rule.key_set] = now
        return False

    def _keys(self, key_set: str, header: dict[str, Any]) -> list[dict[str, Any]]:
        keys = self._key_sets.get(key_set, {}).get("keys")
        return [
            key
            for key in (keys if isinstance(keys, list) else ())
            if isinstance(key, dict)
            and key.get("use", "sig") == "sig"
            and key.get("alg", header["alg"]) == header["alg"]
            and ("kid" not in header or key.get("kid", header["kid"]) == header["kid"])
        ]
