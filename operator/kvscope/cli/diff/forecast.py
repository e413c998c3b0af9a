"""Iterates the pure plan as the operator would: resolve, record the roll, and see what is reported."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from kvscope.api.common import Resource
from kvscope.cli.diff.answers import NOT_KNOWN
from kvscope.cli.errors import CliError
from kvscope.plan.content import pins
from kvscope.plan.core.lookups import Answer, Lookup
from kvscope.plan.core.verdicts import timestamp
from kvscope.plan.core.world import Child, World
from kvscope.plan.namespace import Plan, plan_namespace
from kvscope.plan.rollout import workload
from kvscope.plan.serving import Serving

R = TypeVar("R", bound=Resource)
Answerer = Callable[[Lookup], Awaitable[Answer]]


@dataclass(frozen=True)
class Prediction:
    first: Plan
    """With the sources resolved and the pods as they are: it says what would roll."""
    final: Plan
    """With every roll approved and done."""

    def problems(self) -> list[str]:
        return list(_problems(self.final))


async def forecast(world: World, answer: Answerer) -> Prediction:
    first = await _settle(world, answer)
    later = replace(
        first.world,
        children={name: _history_after(serving, world) for name, serving in first.servings.items()},
        # A plan leaves an observed status alone while it waits to hear from pods.
        caches={name: _with_status(cache, observed_generation=-1) for name, cache in world.caches.items()},
    )
    return Prediction(first, await _settle(later, answer))


async def _settle(world: World, answer: Answerer) -> Plan:
    """Plans until no question is open. Each step is a new `World`, since a world keeps indexes of itself."""
    while True:
        world = _with_pins(world)
        plan = plan_namespace(world)
        for name in plan.world.caches.keys() - plan.servings.keys():
            raise CliError(
                f"CacheNamespace {name}: {plan.world.faults[plan.world.caches[name].uid].verdict.message}"
            )
        open_questions = {key: lookup for key, lookup in world.asked.items() if key not in world.answers}
        if not open_questions:
            return plan
        answers = await asyncio.gather(*map(answer, open_questions.values()))
        world = replace(world, answers={**world.answers, **dict(zip(open_questions, answers, strict=True))})


def _with_pins(world: World) -> World:
    """A plan reads content from the statuses that the operator would have written."""
    models = {
        name: model.model_copy(update={"status": pins.model_status(model, world) or model.status})
        for name, model in world.models.items()
    }
    adapters = {
        name: _with_status(adapter, resolved=pins.resolve_adapter(adapter, world).pin)
        for name, adapter in world.adapters.items()
    }
    return replace(world, models=models, adapters=adapters)


def _with_status(resource: R, **fields: object) -> R:
    return resource.model_copy(update={"status": resource.status.model_copy(update=fields)})


def _history_after(serving: Serving, world: World) -> list[Child]:
    history = serving.fleet.history
    if serving.roll is None:
        return history.revisions
    manifest = workload.controller_revision(serving.cache, serving.roll, sequence=history.sequence + 1)
    manifest["metadata"] |= {"uid": "new", "creationTimestamp": timestamp(world.now)}
    return [Child(manifest, record=serving.roll), *history.revisions]


def _problems(plan: Plan) -> Iterator[str]:
    """What needs a person: a stall, a warning or a reference to nothing. Waiting for pods is none."""
    statuses = {resource.uid: status for resource, status in plan.statuses()}
    for resource in plan.world.resources():
        for condition in statuses.get(resource.uid, resource.status).conditions:
            passing = condition.type == "Reconciling" and not condition.reason.endswith("NotFound")
            if condition.type != "Ready" and not passing and NOT_KNOWN.message not in condition.message:
                yield f"{resource.kind} {resource.name}: {condition.message}"
