"""Plans one Kubernetes namespace, which is as far as references reach. Start reading here.

Whatever concerns one object runs inside `Faults.contain`, so an error ends up in that object's status.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from kvscope.api.common import Resource, Status
from kvscope.plan.access.credentials import Directory, read_directory
from kvscope.plan.access.sharing import decide_all
from kvscope.plan.content.pins import model_status
from kvscope.plan.core.fleet import Fleet
from kvscope.plan.core.verdicts import summarise
from kvscope.plan.core.world import World
from kvscope.plan.serving import Serving, plan_serving
from kvscope.plan.status.access_status import access_statuses
from kvscope.plan.status.adapter_status import adapter_statuses
from kvscope.plan.status.cache_status import cache_status
from kvscope.plan.vetting import vetted


@dataclass
class Plan:
    world: World
    directory: Directory
    servings: dict[str, Serving] = field(default_factory=dict)
    """By the name of the CacheNamespace."""

    def statuses(self) -> Iterator[tuple[Resource, Status]]:
        """Those that change. They are worked out on demand, so that bundles need not wait for them."""
        faults = self.world.faults
        for resource, work_out in self._sound_statuses():
            status = None
            with faults.contain(resource, "its status"):
                status = work_out()
            if status and resource.uid not in faults and status != resource.status:
                yield resource, status
        for fault in faults.values():
            # The rest stays, since it may hold a pin.
            before = fault.resource.status
            update = summarise(fault.resource, fault.verdict, now=self.world.now)
            status = before.model_copy(
                update=update | ({"enforced": None} if "enforced" in vars(before) else {})
            )
            if status != before:
                yield fault.resource, status

    def _sound_statuses(self) -> Iterator[tuple[Resource, Callable[[], Status | None]]]:
        world, servings = self.world, self.servings
        yield from ((model, partial(model_status, model, world)) for model in world.models.values())
        yield from adapter_statuses(servings.values(), world)
        yield from ((s.cache, partial(cache_status, s, world, self.directory)) for s in servings.values())
        # Nothing can be called confirmed while a CacheNamespace is unaccounted for.
        if servings.keys() == world.caches.keys():
            yield from access_statuses(servings, world, self.directory)


def plan_namespace(given: World) -> Plan:
    world, fleets = vetted(given), {}
    for name, cache in world.caches.items():
        with world.faults.contain(cache, "what it owns"):
            fleets[name] = Fleet(cache, world)
    stored = sorted((f.newest.bundle for f in fleets.values() if f.newest), key=lambda bundle: bundle.serial)
    key_sets = {name: keys for bundle in stored for name, keys in bundle.key_sets.items()}
    plan = Plan(world, read_directory(world, last_key_sets=key_sets))
    sharings = decide_all(world)
    for name, fleet in fleets.items():
        cache = world.caches[name]
        with world.faults.contain(cache, "its access"):
            plan.servings[name] = plan_serving(cache, world, fleet, plan.directory, sharings[name])
    return plan
