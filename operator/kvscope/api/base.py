"""The base of every API type, and the scalar types that they share."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, GetJsonSchemaHandler
from pydantic.alias_generators import to_camel
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, core_schema

STRICT = {"strict": True}
"""The validation context for a spec that no API server has checked."""


class ApiModel(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, frozen=True, use_attribute_docstrings=True
    )

    def dump(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    def declared(self) -> dict[str, Any]:
        """Without defaults, so that a field added by a later release changes no digest."""
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)


@dataclass(frozen=True)
class Rule:
    """One check as CEL for the API server and as its Python twin; use it in `Annotated`.

    The twin runs only under `STRICT`: the operator must still read an object that a rule of a later
    release would refuse, or an upgrade would cut that object off from revocations.
    """

    cel: str
    holds: Callable[[Any], object]
    message: str

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        def check(value: Any, info: core_schema.ValidationInfo) -> Any:
            if info.context == STRICT and not self.holds(value):
                raise ValueError(self.message)
            return value

        return core_schema.with_info_after_validator_function(check, handler(source))

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        result = dict(handler(schema))
        rule = {"rule": self.cel, "message": self.message}
        result["x-kubernetes-validations"] = [*result.get("x-kubernetes-validations", []), rule]
        return result


NotNull = Field(json_schema_extra={"nullable": True})
"""Refuses a null, which the API server would drop unless the schema calls it nullable; see `crds.py`."""
IS_NULL = "is null, as an unset template value renders; give it a value, or leave it out"


def matching(pattern: str, message: str) -> Rule:
    """A pattern with a message for people."""
    return Rule(f"self.matches(r'^({pattern})$')", lambda value: re.fullmatch(pattern, value), message)


def count_or(pattern: str, message: str) -> Rule:
    """For a field that takes an integer from zero up, or a string."""
    text = matching(pattern, message)
    return Rule(
        f"type(self) == int ? self >= 0 : {text.cel}",
        lambda value: value >= 0 if isinstance(value, int) else text.holds(value),
        message,
    )


_UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}
_DURATION = r"([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)"


def seconds(duration: str) -> float:
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_DURATION, duration))


_QUANTITY = r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)(?:([numkMGTPE]|[KMGTPE]i)|[eE]([-+]?[0-9]{1,2}))?"
_SCALES: dict[str | None, Fraction] = {
    None: Fraction(1),
    **{unit: Fraction(1, 1000**power) for power, unit in enumerate("mun", 1)},
    **{unit: Fraction(1000**power) for power, unit in enumerate("kMGTPE", 1)},
    **{f"{unit}i": Fraction(1024**power) for power, unit in enumerate("KMGTPE", 1)},
}


def amount_of(quantity: int | str) -> Fraction:
    found = re.fullmatch(_QUANTITY, str(quantity))
    if found is None:
        raise ValueError(f"{quantity!r} is not a quantity")
    return Fraction(found[1]) * _SCALES[found[2]] * Fraction(10) ** int(found[3] or 0)


def at_least(shortest: str) -> Rule:
    return Rule(
        f"duration(self) >= duration('{shortest}')",
        lambda value: seconds(value) >= seconds(shortest),
        f"must be {shortest} or longer",
    )


Duration = Annotated[
    str,
    Field(max_length=24),
    matching(f"({_DURATION})+", "must be a duration in ms, s, m or h, such as 30s or 1h30m"),
]
Period = Annotated[Duration, at_least("1s")]
Name = Annotated[str, Field(max_length=253, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")]
Text = Annotated[str, Field(min_length=1, max_length=512)]
Digest = Annotated[
    str, Field(max_length=71), matching("sha256:[0-9a-f]{64}", "must be sha256: and 64 lower-case hex digits")
]
Quantity = Annotated[
    int | Annotated[str, Field(max_length=24)],
    count_or(_QUANTITY, "must be a quantity such as 1Gi, 500M or 1e9"),
]
ServedName = Annotated[
    str,
    Field(max_length=512),  # The most that the gate takes as a request's `model`.
    # vLLM writes the name to its log as it is, where a line break would start a line of the name's own.
    matching(r"[^\x00-\x1f\x7f]+", "must be one line of text, without control characters"),
]
Free = dict[str, Any]
"""A Kubernetes structure that is passed on as it is, for the API server to check."""
