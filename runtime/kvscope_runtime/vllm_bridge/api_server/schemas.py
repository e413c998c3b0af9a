"""The gate's allow-lists, held against the routes of vLLM's app and the fields that they declare."""

import inspect
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel

from kvscope_runtime.gate.access import fields, routes


def drop_refused_routes(app: Any) -> None:
    """A second lock on them. It also shortens the list that vLLM walks twice for each request."""
    app.router.routes[:] = [route for route in app.routes if route.path in routes.ALLOWED]


def declared_fields(app: Any) -> dict[str, set[str]]:
    """By path, for the allowed routes that this app has and that take a body."""
    return {
        route.path: {
            name
            for parameter in inspect.signature(route.endpoint, eval_str=True).parameters.values()
            for model in _models(parameter.annotation)
            for name in model.model_fields
        }
        for route in app.routes
        if route.path in routes.ALLOWED and "POST" in route.methods
    }


def undecided_fields(app: Any) -> dict[str, frozenset[str]]:
    return {
        path: fields.undecided(declared, allowed=routes.ALLOWED[path].fields)
        for path, declared in declared_fields(app).items()
    }


def undecided(app: Any) -> list[str]:
    """The routes and fields of this app that the gate refuses because nobody has decided on them."""
    paths = {route.path for route in app.routes} - routes.ALLOWED.keys()
    found = sorted(path for path in paths if not routes.reason_refused(path))
    for path, names in undecided_fields(app).items():
        found += [f"`{name}` of {path}" for name in sorted(names)]
    return found


def _models(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models(argument)
