"""What applying a file makes of a live object.

A field that the file leaves out goes if an earlier apply set it, and stays if something else did, such as an
autoscaler or `kvscope rotate`.
"""

import json
from collections.abc import Iterator
from typing import Any

from kvscope.api.names import LAST_APPLIED
from kvscope.plan.core.world import Manifest

_NAMED_BY_FILES = ("spec", "data", "stringData", "binaryData", "metadata", "labels", "annotations")


def applied(declared: Manifest, live: Manifest) -> Manifest:
    metadata = {key: value for key, value in declared["metadata"].items() if key in ("labels", "annotations")}
    return _merged(live, {**declared, "metadata": metadata}, _declared_before(live))


def _merged(live: Manifest, new: Manifest, old: Manifest) -> Manifest:
    result = dict(live)
    for key in old.keys() - new.keys():
        # Several writers share these maps, and each takes back only its own entries.
        if key in ("labels", "annotations") and old[key]:
            result[key] = _merged(live.get(key, {}), {}, old[key])
        else:
            result.pop(key, None)
    for key, value in new.items():
        both = isinstance(value, dict) and isinstance(live.get(key), dict)
        result[key] = _merged(live[key], value, old.get(key) or {}) if both else value
    return result


def _declared_before(live: Manifest) -> Manifest:
    """A tree of the fields that the last apply set; the values do not matter."""
    metadata = live["metadata"]
    entries = [entry for entry in metadata.get("managedFields", ()) if not entry.get("subresource")]
    # Helm 3 and `kubectl create` leave no record but that of the first writer.
    owners = [entry for entry in entries if entry["operation"] == "Apply"]
    tree: Manifest = {}
    if not owners and LAST_APPLIED in metadata.get("annotations", {}):
        tree = json.loads(metadata["annotations"][LAST_APPLIED])
    else:
        owners = owners or [
            e for e in entries if e["manager"] in ("helm", "kubectl-create", "kubectl-replace")
        ]
        for entry in owners:
            _add_fields(tree, entry.get("fieldsV1", {}))
    tree = {key: value for key, value in tree.items() if key in _NAMED_BY_FILES}
    own = {key: value for key, value in (tree.get("metadata") or {}).items() if key in _NAMED_BY_FILES}
    return {**tree, "metadata": {key: value for key, value in own.items() if value}}


def _add_fields(tree: Manifest, fields: Manifest) -> None:
    for key, inner in fields.items():
        if key.startswith("f:"):
            _add_fields(tree.setdefault(key[2:], {}), inner)


def differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old.keys() | new.keys()):
            yield from differences(old.get(key), new.get(key), f"{path}.{key}" if path else key)
    elif old != new:
        yield path
