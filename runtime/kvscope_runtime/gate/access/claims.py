"""What a rule asks of a token's claims, and what a token holds, in one form so that sets compare them."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from kvscope_runtime.contract.bundle import TokenRule

MAX_DEPTH = 8
"""The most parts that a nested name may have."""


class Claim(NamedTuple):
    name: str
    value: str
    nested: bool = False
    split: bool = False


ANY = Claim("", "")


def wanted_by(rule: TokenRule) -> set[Claim]:
    return {
        Claim(name, value, rule.nested_claims, name in rule.space_separated_claims)
        for name, value in rule.claims.items()
    }


class WantedClaims:
    """Reads only the claims that some rule names, since it sees a token before the signature is checked."""

    def __init__(self, wanted: Iterable[Claim]) -> None:
        self._forms: dict[str, set[tuple[bool, bool]]] = {}
        self._parents: set[str] = set()
        for claim in wanted:
            self._forms.setdefault(claim.name, set()).add((claim.nested, claim.split))
            if claim.nested:
                self._parents.update(claim.name.rsplit(".", up)[0] for up in range(1, MAX_DEPTH))

    def held_by(self, claims: dict[str, Any], parent: str = "") -> set[Claim]:
        """A key may have dots of its own, as in `resource_access.app.example.roles`."""
        held: set[Claim] = set()
        for key, value in claims.items():
            name = parent + key
            for nested, split in self._forms.get(name, ()):
                if nested or not parent:
                    held.update(Claim(name, text, nested, split) for text in texts(value, split=split))
            if isinstance(value, dict) and name in self._parents:
                held |= self.held_by(value, f"{name}.")
        return held


def texts(value: object, *, split: bool = False) -> set[str]:
    """What a claim counts as. Booleans and integers match their JSON spelling."""
    values = value if isinstance(value, list) else [value]
    whole = {
        item if isinstance(item, str) else json.dumps(item) for item in values if isinstance(item, (str, int))
    }
    return whole | {word for text in whole for word in text.split(" ") if word} if split else whole
