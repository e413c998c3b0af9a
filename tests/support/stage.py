"""One Kubernetes namespace with a hub, for tests of the operator on a real API server."""

import secrets

from kvscope.api import names
from kvscope.sandbox.resources import policy, resource, tenant
from tests.support.callers import salt_of
from tests.support.cluster import merged
from tests.support.models import tiny_adapter, tiny_model
from tests.support.waiting import eventually


def key_of(name):
    return f"{name}-key-0123456789abcdef"


def check_conventions(found):
    """Flux's rules for a status; every status that a test waits on must meet them."""
    conditions = {c["type"]: c for c in found["status"]["conditions"]}
    abnormal = [kind for kind in ("Reconciling", "Stalled") if kind in conditions]
    assert len(abnormal) == (conditions["Ready"]["status"] != "True"), conditions
    for condition in conditions.values():
        assert condition["observedGeneration"] == found["status"]["observedGeneration"]
        assert condition["reason"] and condition["message"]
        assert condition["status"] == "True" or condition["type"] == "Ready"


class Stage:
    """Model `base` (hub repository org/base), CacheNamespace `chat`, and whatever a test adds."""

    def __init__(self, kubectl, hub, stand_in):
        self.namespace = f"test-{secrets.token_hex(4)}"
        kubectl("create", "namespace", self.namespace)
        self.kubectl = kubectl.within(self.namespace)
        self.hub = hub
        self.stand_in = stand_in

    def source(self, repository):
        return {"uri": f"hf://org/{repository}@main", "endpoint": self.hub.url}

    def manifests(self, *tenants, **spec):
        self.hub.commit("org/base", tiny_model(1))
        spec = merged({"modelRef": {"name": "base"}, "engine": {"maxLoras": 2}}, spec)
        return [
            resource("Model", "base", source=self.source("base"), interval="1s"),
            resource("CacheNamespace", "chat", **spec),
            policy("everyone", cache="chat", tenantSelector={}),
            *(item for name in tenants for item in tenant(name, key=key_of(name))),
        ]

    def serve(self, *tenants, **spec):
        self.kubectl.apply(*self.manifests(*tenants, **spec))
        self.status("cachenamespace/chat", "Serving")
        self.refuses(*tenants, status=None)
        return self

    def adapter(self, name, *, seed=1, **spec):
        self.hub.commit(f"org/{name}", tiny_adapter(seed))
        spec = {"modelRef": {"name": "base"}, "source": self.source(name), "interval": "1s", **spec}
        self.kubectl.apply(resource("Adapter", name, **spec))

    def status(self, reference, reason=None, *, condition="Ready", **fields):
        """Waits for a status of the current generation with this reason and these fields."""

        def check():
            found = self.kubectl.get(reference)
            status = found["status"]
            assert status["observedGeneration"] == found["metadata"]["generation"], status
            current = {c["type"]: c for c in status["conditions"]}[condition]
            assert reason in (None, current["reason"]), current
            assert {key: status.get(key) for key in fields} == fields, current
            return found, current

        found, current = eventually(check, timeout=60, interval=0.1)
        check_conventions(found)
        return found["status"] | {"message": current["message"]}

    def annotate(self, reference, action, value):
        self.kubectl("annotate", "--overwrite", reference, f"{names.GROUP}/{action}={value}")

    def pods(self):
        return self.stand_in.pods(self.namespace)

    def salt(self, name):
        """On the first pod; or the status with which it refuses the Tenant."""
        return salt_of(self.pods()[0].policy, key_of(name))

    def refuses(self, *tenants, status, timeout=60):
        """Waits until every pod answers these Tenants so; None stands for serving them."""

        def check():
            answers = [salt_of(pod.policy, key_of(name)) for pod in self.pods() for name in tenants]
            return self.pods() and all(a == status or (isinstance(a, str) and not status) for a in answers)

        eventually(check, timeout=timeout, interval=0.05)

    def events(self, reason):
        found = self.kubectl.get("events", f"--field-selector=reason={reason}")["items"]
        return [event["message"] for event in sorted(found, key=lambda e: e["metadata"]["name"])]

    def close(self):
        self.kubectl("delete", "kvscope", "--all", "--wait=false")
