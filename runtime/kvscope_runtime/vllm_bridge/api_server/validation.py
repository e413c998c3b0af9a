"""Keeps the validation of a body from holding up other callers.

pydantic reports every way in which every item of a list is wrong: 300 errors and 4 ms for each `{}` in the
`input` of a response. Here it stops at a list's first wrong item, and takes a heavy body on a thread.
"""

import asyncio
from typing import Any

from fastapi.dependencies import utils
from pydantic_core import SchemaValidator

from kvscope_runtime.gate.access import routes
from kvscope_runtime.gate.access.call import CURRENT
from kvscope_runtime.gate.http import lanes
from kvscope_runtime.vllm_bridge.compat.hooks import VALIDATION
from kvscope_runtime.vllm_bridge.compat.patches import Patches

_COLLECTIONS = ("list", "set", "frozenset", "tuple", "dict")
_NOT_SCHEMAS = ("default", "metadata", "serialization")


def bound_validation(app: Any, patches: Patches) -> None:
    def validate_fairly(*args: Any, **kwargs: Any) -> Any:
        call = CURRENT.get()
        if call and call.holding and call.holding.is_heavy:
            return lanes.aside(lambda: asyncio.run(validate(*args, **kwargs)))
        return validate(*args, **kwargs)

    patches.fits(VALIDATION)
    validate = patches.wrap(VALIDATION, utils, "request_body_to_args", validate_fairly)
    for route in app.routes:
        for field in route.dependant.body_params if route.path in routes.ALLOWED else ():
            field._type_adapter.validator = _failing_fast(field._type_adapter.core_schema)


def _failing_fast(schema: Any) -> SchemaValidator:
    models: set[Any] = set()

    def copy(node: Any) -> Any:
        if type(node) in (list, tuple):
            return type(node)(map(copy, node))
        if not isinstance(node, dict):
            return node
        kind = node.get("type")
        if not isinstance(kind, str):  # Fields, or the choices of a union, by name.
            return {name: copy(value) for name, value in node.items()}
        if "cls" in node and vars(node["cls"]).get("__pydantic_complete__"):
            models.add(node["cls"])
        copied = {name: value if name in _NOT_SCHEMAS else copy(value) for name, value in node.items()}
        return copied | {"fail_fast": True} if kind in _COLLECTIONS else copied

    schema = copy(schema)
    # For a complete model, pydantic would reuse the validator that it has and ignore the schema.
    for model in models:
        model.__pydantic_complete__ = False
    try:
        return SchemaValidator(schema)
    finally:
        for model in models:
            model.__pydantic_complete__ = True
