"""Keys, tokens and certificates. None is ever printed: a note says how to put each in a Secret."""

import re
import shlex

from kvscope.api import names
from kvscope.cli.importing.arguments import Arguments, Flag
from kvscope.cli.importing.gaps import gap_in
from kvscope.cli.importing.objects import Objects
from kvscope.plan.core.world import Manifest

_HUB_TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_HUB_TOKEN")
_SECRET_NAME = re.compile(
    r"(?i)(^|_)(TOKEN|KEY|APIKEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?|CONNECTION_STRING)(_ID)?$"
)
_SECRET_IN_FLAG = re.compile(r'(?i)(secret|password|(access|api|account)[-_]?key(_id)?)"?\s*[:=]')
_URL_WITH_LOGIN = re.compile(r"://[^/\s]*@")


def take(objects: Objects, flags: Arguments) -> Manifest:
    """Removes every credential from the flags and variables, and gives the Tenant's spec."""
    env, note = objects.server.env, objects.server.note
    given = flags.values("hf-token")
    tokens = [*(given or [" "] if given is not None else ()), *(env.pop(name, "") for name in _HUB_TOKENS)]
    in_variable = env.pop("VLLM_API_KEY", "")
    given_keys: list[str | Manifest] = [*(flags.values("api-key") or ())]
    keys = [key for key in given_keys or [in_variable] if key]
    if token := next((_origin(objects, token) for token in tokens if token), None):
        objects.hub["secretRef"] = _hub_secret(objects, token)
    secret = f"{objects.name}-keys"
    if keys:
        entries = {f"key{n or ''}": _origin(objects, key) for n, key in enumerate(keys)}
        note("to do", "the API key", f"is not copied; {_creation(objects, secret, entries, 'API_KEY')}")
    else:
        create = f"kvscope key create {objects.name}" + (
            f" -n {objects.namespace}" if objects.namespace else ""
        )
        note("to do", "an API key", f"every caller needs one; once this is applied, run: {create}")
    known = [value for value in (*tokens, *keys, in_variable) if isinstance(value, str) and value.strip()]
    for name, value in list(env.items()):
        if _SECRET_NAME.search(name) or name == "OTEL_EXPORTER_OTLP_HEADERS" or value in known:
            is_secret = isinstance(value, str) or not name.startswith("OTEL_")
        else:
            is_secret = isinstance(value, str) and bool(_URL_WITH_LOGIN.search(value))
        if is_secret:
            del env[name]
            note("left out", name, "it may hold a credential; a source takes those from its secretRef")
    _clear_sidecars(objects, known)
    if isinstance(endpoint := env.get("HF_ENDPOINT"), str) and not gap_in(endpoint):
        objects.hub["endpoint"] = env.pop("HF_ENDPOINT")
    return {"apiKeys": [{"secretRef": {"name": secret}}]}


def _clear_sidecars(objects: Objects, known: list[str]) -> None:
    for sidecar in objects.get("podTemplate.spec.containers", ()):
        for variable in list(sidecar.get("env") or ()):
            name, value = str(variable.get("name")), str(variable.get("value") or "")
            if value and (_SECRET_NAME.search(name) or value in known or _URL_WITH_LOGIN.search(value)):
                sidecar["env"].remove(variable)
                subject = f"{name} of {sidecar.get('name')}"
                objects.server.note("left out", subject, "it may hold a credential; give it by valueFrom")


def holds_one(flag: Flag) -> bool:
    text = " ".join(flag.words())
    return bool(_URL_WITH_LOGIN.search(text) or _SECRET_IN_FLAG.search(text))


def add_tls(objects: Objects, flags: Arguments) -> None:
    certificate, key = flags.value("ssl-certfile"), flags.value("ssl-keyfile")
    if not (certificate or key):
        return
    flags.values("enable-ssl-refresh")
    volume, _ = objects.server.mounted(certificate or "") or ({}, "")
    name = (volume.get("secret") or {}).get("secretName")
    objects.set("service.tls.secretRef.name", name or f"{objects.name}-tls")
    if name:
        objects.server.note("check", f"Secret {name}", "its entries must be named tls.crt and tls.key")
    else:
        create = objects.kubectl(f"create secret tls {objects.name}-tls --cert=FILE --key=FILE")
        objects.server.note("to do", "the certificate", f"is not copied; run: {create}")


def _origin(objects: Objects, value: str | Manifest) -> Manifest:
    """The Secret's entry that a value comes from, if it comes from one."""
    if isinstance(value, str):
        value = objects.server.env.get((gap_in(value) or "$")[1:], "")
    return {"entry": value.get("secretKeyRef") if isinstance(value, dict) else None}


def _hub_secret(objects: Objects, origin: Manifest) -> Manifest:
    if (entry := origin["entry"]) and entry.get("key") in ("token", "HF_TOKEN"):
        objects.server.note("to do", "the hub's token", f"run: {_labelling(objects, entry['name'])}")
        return {"name": entry["name"]}
    name = f"{objects.name}-hub"
    creation = _creation(objects, name, {"token": origin}, "HF_TOKEN")
    objects.server.note("to do", "the hub's token", f"is not copied; {creation}")
    return {"name": name}


def _creation(objects: Objects, name: str, entries: dict[str, Manifest], variable: str) -> str:
    """Always a new Secret: every entry of a Tenant's is a key, and the old one may hold other things."""
    literals = []
    for key, origin in entries.items():
        value = f"${variable}{key.removeprefix('key') if key != 'token' else ''}"
        if entry := origin["entry"]:
            path = shlex.quote("jsonpath={.data." + str(entry.get("key")).replace(".", "\\.") + "}")
            read = objects.kubectl(f"get secret {shlex.quote(entry['name'])} -o {path}")
            value = f"$({read} | base64 -d)"
        literals.append(f'--from-literal={key}="{value}"')
    create = objects.kubectl(f"create secret generic {name} {' '.join(literals)}")
    return f"run: {create} && {_labelling(objects, name)}"


def _labelling(objects: Objects, name: str) -> str:
    return objects.kubectl(f"label secret {shlex.quote(name)} {names.WATCH}={names.WATCH_USER}")
