"""Makes an API key and puts it into a Secret that its Tenant names."""

import base64
import contextlib
import re
import secrets
from dataclasses import dataclass, field

from kvscope.api import names
from kvscope.api.common import Resource
from kvscope.api.tenant import Tenant
from kvscope.cli.cluster.connection import Cluster, checked_name
from kvscope.cli.cluster.owners import owner_of
from kvscope.cli.cluster.standing import verdict_on, wait_for
from kvscope.cli.errors import NO, CliError
from kvscope.cli.files.validation import is_watched, references
from kvscope.controllers.gather import decode_resource
from kvscope.controllers.kube import ApiError
from kvscope.plan.core.verdicts import listing
from kvscope.plan.core.world import Manifest


@dataclass(frozen=True)
class NewKey:
    tenant: str
    secret: str
    entry: str
    key: str = field(default_factory=lambda: f"kvs-{secrets.token_urlsafe(32)}", repr=False)

    def __post_init__(self) -> None:
        checked_name(self.tenant, "Tenant")
        checked_name(self.secret, "Secret")
        if not re.fullmatch(r"[A-Za-z0-9][-._A-Za-z0-9]{0,252}", self.entry):
            raise CliError("--name may have letters, digits, -, _ and ., and starts with a letter or digit")

    def manifest(self, namespace: str | None) -> Manifest:
        place = {"namespace": namespace} if namespace else {}
        metadata = {"name": self.secret, **place, "labels": {names.WATCH: names.WATCH_USER}}
        return {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": metadata,
            "stringData": {self.entry: self.key},
        }

    @property
    def reference(self) -> str:
        return f"apiKeys: [{{secretRef: {{name: {self.secret}}}}}]"


@dataclass(frozen=True)
class StoredKey:
    key: NewKey
    tenant: Tenant
    """As it was before."""
    replaced: bool
    attached: bool
    """The Tenant's spec was extended to name the Secret."""


async def store(
    cluster: Cluster, name: str, *, entry: str, secret: str | None, replace: bool, force: bool
) -> StoredKey:
    declared = await cluster.manifest("Tenant", name)
    tenant = decode_resource(declared)
    if not isinstance(tenant, Tenant):
        raise CliError(f"cannot read Tenant {name}; use the operator's release")
    own = [keys.secret_ref.name for keys in tenant.spec.api_keys]
    key = NewKey(name, secret or next(iter(own), f"{name}-keys"), entry)
    existing = await cluster.kube.get("Secret", cluster.namespace, key.secret)
    attach = key.secret not in own
    await _check_secret(cluster, key, existing, attach=attach, replace=replace)
    for changed in filter(None, (existing, declared if attach else None)):
        if (owner := owner_of(changed)) and not force:
            raise CliError(
                f"{changed['kind']} {changed['metadata']['name']} is managed by {owner}, which would undo "
                "this; give --manifest for a Secret to add at its source, or --force"
            )

    written = await _write_secret(cluster, key, existing)
    if attach:
        try:
            await _attach(cluster, declared, [*own, key.secret])
        except ApiError:
            with contextlib.suppress(ApiError):
                await cluster.kube.delete(written)
            raise
    return StoredKey(key, tenant, replaced=entry in (existing or {}).get("data", {}), attached=attach)


async def _check_secret(
    cluster: Cluster, key: NewKey, existing: Manifest | None, *, attach: bool, replace: bool
) -> None:
    """Each entry of the Secret is a key of whoever names it, so it must be this Tenant's alone."""
    resources = (await cluster.world()).resources()
    others = [f"{r.kind} {r.name}" for r in resources if _uses(r, key.secret)]
    if others := [other for other in others if other != f"Tenant {key.tenant}"]:
        raise CliError(f"Secret {key.secret} is used by {listing(others)}; name a new one with --secret")
    if existing and attach:
        raise CliError(
            f"Secret {key.secret} exists, and Tenant {key.tenant} does not name it; all its entries would "
            "become keys, so name a new one with --secret"
        )
    taken = key.entry in (existing or {}).get("data", {})
    if taken and not replace:
        raise CliError(
            f"Secret {key.secret} has a key named {key.entry}; choose another --name, or --replace it"
        )
    if replace and not taken:
        raise CliError(
            f"Secret {key.secret} has no key named {key.entry} to replace; check --name and --secret"
        )


def _uses(resource: Resource, secret: str) -> bool:
    spec = getattr(resource, "spec", None)
    return spec is not None and ("Secret", secret) in references(spec.dump())


async def _write_secret(cluster: Cluster, key: NewKey, existing: Manifest | None) -> Manifest:
    if existing is None:
        return await cluster.kube.create(key.manifest(cluster.namespace))
    if not is_watched(existing) and names.WATCH in existing["metadata"].get("labels", {}):
        raise CliError(f"Secret {key.secret} is not for keys; name a new one with --secret")
    # With the version, two runs at once cannot both take one name.
    metadata = {
        "resourceVersion": existing["metadata"]["resourceVersion"],
        "labels": {names.WATCH: names.WATCH_USER},
    }
    patch = {"metadata": metadata, "data": {key.entry: base64.b64encode(key.key.encode()).decode()}}
    return await cluster.kube.patch("Secret", cluster.namespace, key.secret, patch)


async def _attach(cluster: Cluster, declared: Manifest, secret_names: list[str]) -> None:
    """The list is replaced whole, so the spec must not have changed. The status may, and often does."""
    name, spec = declared["metadata"]["name"], {"apiKeys": [{"secretRef": {"name": n}} for n in secret_names]}
    current = declared
    while True:
        patch = {"metadata": {"resourceVersion": current["metadata"]["resourceVersion"]}, "spec": spec}
        try:
            await cluster.kube.patch("Tenant", cluster.namespace, name, patch)
            return
        except ApiError as error:
            if error.status != 409:
                raise
            current = await cluster.manifest("Tenant", name)
            if any(current["metadata"][mark] != declared["metadata"][mark] for mark in ("uid", "generation")):
                raise


async def wait_until_accepted(cluster: Cluster, stored: StoredKey, *, timeout: float) -> str:
    """Gives the Tenant's own word on where it is admitted."""
    before = stored.tenant.status

    def is_accepted(now: Tenant) -> bool:
        if now.status.enforced is None:
            return False
        if stored.replaced:
            idle = verdict_on(now).reason in ("NotAdmitted", "Suspended")
            return idle or before.enforced is None or now.status.enforced.digest != before.enforced.digest
        return now.status.principals > before.principals

    verdict = verdict_on(await wait_for(cluster, stored.tenant, is_accepted, timeout=timeout))
    if verdict.reason == "TooManyCredentials":
        raise CliError(f"the key is stored, but not in force: {verdict.message}", code=NO)
    return verdict.message
