"""The objects that one server becomes, while they are being put together."""

import re
from dataclasses import dataclass, field
from typing import Any

from kvscope.api import names
from kvscope.cli.importing.server import Server
from kvscope.plan.core.world import Manifest

_MAX_NAME = 50


def name_from(text: str) -> str:
    """Fit for every kind, also as the name of a Service."""
    name = re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")
    return (name if name[:1].isalpha() else f"model-{name}")[:_MAX_NAME].rstrip("-")


@dataclass
class Objects:
    server: Server
    name: str
    namespace: str | None
    taken: set[tuple[str, str]]
    """The kinds and names of the whole import."""
    cache: Manifest = field(default_factory=dict)
    """The CacheNamespace's spec."""
    hub: Manifest = field(default_factory=dict)
    """What every `hf://` source gets."""
    manifests: list[Manifest] = field(default_factory=list)

    def add(self, kind: str, name: str, **content: Any) -> Manifest:
        """Gives a reference, since the name may have had to change."""
        name = unused(kind, name, self.taken)
        self.taken.add((kind, name))
        metadata: Manifest = {"name": name, **({"namespace": self.namespace} if self.namespace else {})}
        if kind == "ConfigMap":
            metadata["labels"] = {names.WATCH: names.WATCH_USER}
        version = "v1" if kind == "ConfigMap" else names.API_VERSION
        self.manifests.append({"apiVersion": version, "kind": kind, "metadata": metadata, **content})
        return {"name": name}

    def set(self, path: str, value: Any) -> None:
        *parents, last = path.split(".")
        inner = self.cache
        for step in parents:
            inner = inner.setdefault(step, {})
        inner[last] = value

    def get(self, path: str, default: Any = None) -> Any:
        value: Any = self.cache
        for step in path.split("."):
            if step not in value:
                return default
            value = value[step]
        return value

    def add_args(self, *words: str) -> None:
        self.set("engine.args", [*self.get("engine.args", ()), *words])

    def kubectl(self, words: str) -> str:
        return f"kubectl {words}" + (f" -n {self.namespace}" if self.namespace else "")


def unused(kind: str, name: str, taken: set[tuple[str, str]]) -> str:
    number, free = 1, name
    while (kind, free) in taken:
        number += 1
        free = f"{name[: _MAX_NAME - 1 - len(str(number))].rstrip('-')}-{number}"
    return free
