"""What a diff finds. `-o json` prints these classes as they are."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Change:
    action: Literal["create", "update", "delete"]
    kind: str
    name: str
    fields: list[str] = field(default_factory=list)
    """Their names only, since a value may be a key."""


@dataclass(frozen=True)
class RollDiff:
    version: int | None
    """None without a cluster."""
    new_version: bool
    cause: str
    pods_restarted: int
    needs_approval: bool


@dataclass(frozen=True)
class Cold:
    tenants: list[str]
    cause: str
    adapter: str | None = None
    """Set when only the state under this Adapter is lost."""


@dataclass(frozen=True)
class NewSharing:
    kind: Literal["Tenants", "Principals", "PublicPrefix"]
    name: str
    """The scope, or the prefix."""
    parties: list[list[str]]
    """The tenants in each list share already, and would now share with those in the others.

    Under `Principals` there is one list: in each of its tenants, the keys and subjects would share.
    """


@dataclass(frozen=True)
class Unknown:
    message: str
    may_hide: tuple[str, ...] = ()
    """Effects, as `--fail-on` names them, that could be missing because of it."""


NEW_CONTENT = ("roll", "cold", "problem")


@dataclass
class CacheDiff:
    name: str
    action: Literal["create", "update", "delete"]
    replicas: tuple[int, int]
    pinned_version: tuple[int | None, int | None]
    """Before and after, as `replicas`."""
    nodes: tuple[int, int] = (1, 1)
    """The pods of each replica."""
    roll: RollDiff | None = None
    cold: list[Cold] = field(default_factory=list)
    new_sharing: list[NewSharing] = field(default_factory=list)
    admitted: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    other: list[str] = field(default_factory=list)
    """Changes that reach the running pods."""


@dataclass
class NamespaceDiff:
    name: str
    changes: list[Change]
    cache_namespaces: list[CacheDiff]
    credentials: list[str]
    problems: list[str]
    """What the operator would newly report."""
    unknown: list[Unknown]
    """What could not be worked out here, and so is missing above."""
    not_in_files: list[str]

    @property
    def effects(self) -> set[str]:
        """The words of `--fail-on`."""
        caches = self.cache_namespaces
        found = {
            "change": bool(self.changes),
            "roll": any(cache.roll or cache.action == "delete" for cache in caches),
            "cold": any(cache.cold for cache in caches),
            "sharing": any(cache.new_sharing for cache in caches),
            "problem": bool(self.problems),
            "unknown": bool(self.unknown),
        }
        return {effect for effect, holds in found.items() if holds}

    @property
    def possible_effects(self) -> set[str]:
        """A gate must not pass what it could not see."""
        hidden = {effect for unknown in self.unknown for effect in ("change", *unknown.may_hide)}
        return self.effects | hidden
