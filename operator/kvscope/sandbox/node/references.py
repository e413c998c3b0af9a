"""Reads what a pod refers to: Secrets, ConfigMaps and its own fields."""

import base64
import re

from kvscope.sandbox.kubectl import Object
from kvscope.sandbox.node.api import Api


class CannotStart(Exception):
    """Something that a container needs is not there. The message goes into its status."""


async def read_entries(api: Api, pod: Object, *, secret: bool, reference: Object) -> dict[str, bytes]:
    kind = "secret" if secret else "configmap"
    name = reference.get("name") or reference["secretName"]
    found = await api.call("GET", f"namespaces/{pod['metadata']['namespace']}/{kind}s/{name}")
    if found is None:
        if reference.get("optional"):
            return {}
        raise CannotStart(f'{kind} "{name}" not found')
    encoded = found.get("data" if secret else "binaryData", {})
    entries = {key: base64.b64decode(value) for key, value in encoded.items()}
    if not secret:
        entries |= {key: value.encode() for key, value in found.get("data", {}).items()}
    wanted = (
        [reference["key"]] if "key" in reference else [item["key"] for item in reference.get("items", [])]
    )
    if (missing := set(wanted) - entries.keys()) and not reference.get("optional"):
        raise CannotStart(f'{kind} "{name}" has no key {min(missing)}')
    return entries


def read_field(pod: Object, path: str) -> str:
    """For `metadata.name` or `metadata.labels['app']`."""
    if entry := re.fullmatch(r"metadata\.(labels|annotations)\['(.+)'\]", path):
        return str(pod["metadata"].get(entry[1], {}).get(entry[2], ""))
    part, field = path.split(".")
    return str(pod[part].get(field, ""))


async def read_variables(api: Api, pod: Object, container: Object) -> dict[str, str]:
    variables: dict[str, str] = {}
    for source in container.get("envFrom", []):
        reference = source.get("secretRef") or source["configMapRef"]
        entries = await read_entries(api, pod, secret="secretRef" in source, reference=reference)
        variables |= {source.get("prefix", "") + key: value.decode() for key, value in entries.items()}
    for variable in container.get("env", []):
        name, source = variable["name"], variable.get("valueFrom", {})
        if not source:
            variables[name] = expand(variable.get("value", ""), variables)
        elif "fieldRef" in source:
            variables[name] = read_field(pod, source["fieldRef"]["fieldPath"])
        elif reference := source.get("secretKeyRef") or source.get("configMapKeyRef"):
            entries = await read_entries(api, pod, secret="secretKeyRef" in source, reference=reference)
            if reference["key"] in entries:
                variables[name] = entries[reference["key"]].decode()
        else:
            raise CannotStart(f"the sandbox cannot fill {name} from a {next(iter(source))}")
    return variables


def expand(text: str, variables: dict[str, str]) -> str:
    """Kubernetes' `$(NAME)`, which `$$` escapes."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else variables.get(m[1], m[0]), text)
