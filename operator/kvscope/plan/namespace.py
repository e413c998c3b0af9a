"""Plans one Kubernetes namespace, which is as far as references reach. Start reading here."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from kvscope.api.common import Resource, Status
from kvscope.plan.access.credentials import Directory, read_directory
from kvscope.plan.access.sharing import decide_all
from kvscope.plan.content.pins import model_status
from kvscope.plan.core.fleet import Fleet
from kvscope.plan.core.verdicts import stalled, summarise
from kvscope.plan.core.world import Unreadable, World
from kvscope.plan.serving import Serving, plan_serving
from kvscope.plan.status.access_status import access_statuses
from kvscope.plan.status.adapter_status import adapter_statuses
from kvscope.plan.status.cache_status import cache_status


@dataclass
class Plan:
    world: World
    directory: Directory
    servings: dict[str, Serving] = field(default_factory=dict)
    """By the name of the CacheNamespace."""
    errors: dict[str, Exception] = field(default_factory=dict)
    """CacheNamespaces whose planning met a bug, which must not hold up the others."""

    def statuses(self) -> Iterator[tuple[Resource, Status]]:
        """Those that change. They are worked out on demand, so that bundles need not wait for them."""
        return ((resource, new) for resource, new in self._all_statuses() if new and new != resource.status)

    def _all_statuses(self) -> Iterator[tuple[Resource, Status | None]]:
        world, servings = self.world, self.servings
        yield from ((model, model_status(model, world)) for model in world.models.values())
        yield from adapter_statuses(servings.values(), world)
        yield from ((s.cache, cache_status(s, world, self.directory)) for s in servings.values())
        yield from ((broken.resource, _unreadable_status(broken, world)) for broken in world.unreadable)
        # Nothing can be called confirmed while a CacheNamespace is unaccounted for.
        if not self.errors and not any(
            broken.resource.kind == "CacheNamespace" for broken in world.unreadable
        ):
            yield from access_statuses(servings, world, self.directory)


def plan_namespace(world: World) -> Plan:
    fleets = {name: Fleet(cache, world) for name, cache in world.caches.items()}
    stored = (fleet.newest.bundle for fleet in fleets.values() if fleet.newest)
    key_sets = {name: keys for bundle in stored for name, keys in bundle.key_sets.items()}
    plan = Plan(world, read_directory(world, last_key_sets=key_sets))
    sharings = decide_all(world)
    for name, cache in world.caches.items():
        try:
            plan.servings[name] = plan_serving(cache, world, fleets[name], plan.directory, sharings[name])
        except Exception as error:
            plan.errors[name] = error
    return plan


def _unreadable_status(broken: Unreadable, world: World) -> Status:
    message = f"this release cannot read {broken.error}; fix the field, or install the CRDs of this release"
    return Status(**summarise(broken.resource, stalled("InvalidSpec", message), now=world.now))
