"""Selectors of Tenants.

A null in one, as an unset Helm value renders, must not read as a missing condition, which selects more. It
reaches the API server in one of three ways: as it is (`NotNull`), only in kubectl's annotation
(`admission.py`), or not at all, since it deletes a key in a merge patch (`keeps_labels`).
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from kvscope.api.base import ApiModel, NotNull, Rule, Text


class Requirement(ApiModel):
    key: Text
    """The label's name."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """How the label relates to `values`."""
    values: Annotated[tuple[str, ...], NotNull] = ()
    """Required for In and NotIn; refused otherwise."""

    def matches(self, labels: Mapping[str, str]) -> bool:
        if self.operator in ("Exists", "DoesNotExist"):
            return (self.key in labels) == (self.operator == "Exists")
        return (labels.get(self.key) in self.values) == (self.operator == "In")


_VALUES_FIT = Rule(
    "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
    lambda r: (r.operator in ("In", "NotIn")) == bool(r.values),
    "In and NotIn need values; Exists and DoesNotExist take none",
)


class Selector(ApiModel):
    # Merged by field, a server-side apply that takes the last condition away would leave a null.
    model_config = ConfigDict(json_schema_extra={"x-kubernetes-map-type": "atomic"})

    match_labels: Annotated[dict[str, Annotated[str, NotNull]], NotNull] = Field({}, max_length=1024)
    """Labels that a Tenant must carry."""
    match_expressions: Annotated[tuple[Annotated[Requirement, _VALUES_FIT], ...], NotNull] = Field(
        (), max_length=32
    )
    """Requirements that a Tenant's labels must all meet."""

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            requirement.matches(labels) for requirement in self.match_expressions
        )


LABELS_EMPTIED = (
    "this update leaves tenantSelector.matchLabels empty, as a null value does; give the label its value, "
    "or leave matchLabels out (tenantSelector: {} selects every Tenant)"
)


def has_empty_labels(spec: Mapping[str, Any]) -> bool:
    """The twin of `keeps_labels`, which refuses an update that makes this true."""
    holders = spec.get("gateways", [spec])
    return any(holder.get("tenantSelector", {}).get("matchLabels") == {} for holder in holders)


def keeps_labels(*, in_list: bool = False) -> Rule:
    """For what holds a `tenantSelector`, or a list of such: no update may leave `matchLabels` empty."""

    def is_hollow(value: str) -> str:
        holder = "each" if in_list else value
        labels = f"{holder}.tenantSelector.matchLabels"
        test = f"has({holder}.tenantSelector) && has({labels}) && size({labels}) == 0"
        return f"{value}.exists(each, {test})" if in_list else f"({test})"

    # A file alone is no update.
    return Rule(f"!{is_hollow('self')} || {is_hollow('oldSelf')}", lambda _: True, LABELS_EMPTIED)
