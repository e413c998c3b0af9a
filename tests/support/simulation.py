"""Runs `plan/` against an in-memory cluster, for tests that need thousands of reconciles."""

import base64
import hashlib
import itertools
import json

from kvscope.api import names
from kvscope.controllers.gather import decode_child, decode_entries, decode_resource
from kvscope.plan.core.lookups import Answer, ContentLookup, ImageLookup
from kvscope.plan.core.verdicts import waiting
from kvscope.plan.core.world import Contact, Defaults, Unreadable, World
from kvscope.plan.core.writes import Annotate, Apply, Delete, SetGroup
from kvscope.plan.namespace import plan_namespace
from kvscope.sandbox.resources import policy, resource, tenant
from kvscope_runtime.contract.artifacts import Artifact
from kvscope_runtime.contract.files import File, is_selected
from kvscope_runtime.contract.pod import PodReport
from kvscope_runtime.gate.access.policy import Policy
from tests.support.callers import salt_of
from tests.support.cluster import merged
from tests.support.operator import ENGINE_IMAGE, RUNTIME_IMAGE
from tests.support.stage import check_conventions, key_of

MODEL = {
    "model.safetensors": "weights",
    "config.json": "config",
    "tokenizer.json": "tokenizer",
    "chat_template.jinja": "template",
    "preprocessor_config.json": "processor",
    "modeling.py": "code",
    "README.md": "readme",
}
FIELDS = {
    "Model": "models",
    "Adapter": "adapters",
    "Tenant": "tenants",
    "SharingPolicy": "policies",
    "CacheNamespace": "caches",
}


class Simulation:
    """Each Deployment has one pod, which is Ready at once and always has the stored bundle."""

    def __init__(self, *, clock=1):
        self.objects = {}
        self.sources = {"hf://org/base": dict(MODEL)}
        """By URI: a repository's files, an image's digest, or (under None) the cluster's keys."""
        self.defaults = Defaults(ENGINE_IMAGE, RUNTIME_IMAGE)
        self.root_key = b"r" * 32
        self.events = []
        self.expects_errors = False
        self.loads = lambda digest: "ready"
        self.reports = {}
        """Fields of `PodReport` that pods report besides."""
        self._asked = {}
        self._ticks = itertools.count(clock)
        self._decoded = {}

    def serve(self, *tenants, **spec):
        self.apply(
            resource("Model", "base", source={"uri": "hf://org/base"}),
            resource("CacheNamespace", "chat", modelRef={"name": "base"}, **spec),
            policy("everyone", cache="chat", tenantSelector={}),
            *(item for name in tenants for item in tenant(name, key=key_of(name))),
        )
        return self.settle()

    def apply(self, *manifests):
        for manifest in json.loads(json.dumps(manifests)):
            key = (manifest["kind"], manifest["metadata"]["name"])
            old = self.objects.get(key, {"metadata": {}})
            tick = next(self._ticks)
            born = {"uid": f"uid-{tick}", "creationTimestamp": f"{tick:09}"}
            manifest["metadata"] |= {name: old["metadata"].get(name, value) for name, value in born.items()}
            changed = old.get("spec", 0) != manifest.get("spec")
            manifest["metadata"]["generation"] = old["metadata"].get("generation", 0) + changed
            manifest["metadata"]["resourceVersion"] = str(tick)
            self.objects[key] = {name: old[name] for name in ("status",) if name in old} | manifest
        return self

    def patch(self, kind, name, **change):
        return self.apply(merged(self.objects[kind, name], change))

    def annotate(self, kind, name, action, value):
        return self.patch(kind, name, metadata={"annotations": {f"{names.GROUP}/{action}": value}})

    def delete(self, kind, name):
        self.objects.pop((kind, name), None)
        return self

    def settle(self):
        for _ in range(20):
            if not self.step():
                return self
        raise AssertionError("the plan never comes to rest")

    def step(self, survives=lambda: True):
        """One reconcile, in which each write may be lost. Says whether there was anything to do."""
        world = self._world()
        plan = plan_namespace(world)
        writes = [write for s in plan.servings.values() for write in (*s.policy_writes, *s.writes)]
        statuses = list(plan.statuses())
        for fault in plan.world.faults.values():
            if fault.error and not self.expects_errors:
                raise fault.error
        for write in (write for write in writes if survives()):
            if isinstance(write, Delete):
                self.delete(write.child.kind, write.child.name)
            elif isinstance(write, SetGroup):
                self.patch("Pod", write.child.name, metadata={"labels": {names.POD_GROUP: write.group}})
            elif isinstance(write, Annotate):
                self.patch("Pod", write.child.name, metadata={"annotations": {write.key: write.value}})
            elif isinstance(write, Apply):
                self.apply(write.manifest)
                self.events += [f"{event.reason}: {event.message}" for event in write.events]
        for found, status in (entry for entry in statuses if survives()):
            self.patch(found.kind, found.name)
            self.objects[found.kind, found.name]["status"] = status.dump()
            check_conventions(self.objects[found.kind, found.name])
        new_questions, self._asked = world.asked.keys() - self._asked.keys(), world.asked
        return self._run_pods() or bool(writes or statuses or new_questions)

    def status(self, kind, name, condition="Ready"):
        status = self.objects[kind, name]["status"]
        found = next((c for c in status["conditions"] if c["type"] == condition), {})
        return status | {"reason": found.get("reason"), "message": found.get("message")}

    def template(self, cache="chat"):
        return self.objects["Deployment", cache]["spec"]["template"]

    def bundles(self, cache="chat"):
        name = self.template(cache)["spec"]["volumes"][0]["secret"]["secretName"]
        return self._decode(self.objects["Secret", name], decode_child).bundles

    def salt(self, name, cache="chat"):
        return salt_of(Policy(self.bundles(cache).bundle), key_of(name))

    def _decode(self, manifest, decode):
        version = manifest["metadata"]["resourceVersion"]
        if version not in self._decoded:
            self._decoded[version] = decode(dict(manifest))
        return self._decoded[version]

    def _world(self):
        world = World(
            "default", next(self._ticks), self.defaults, self.root_key, lambda: f"{next(self._ticks):x}"
        )
        world.answers = {key: self._answer(lookup) for key, lookup in self._asked.items()}
        for (kind, name), manifest in self.objects.items():
            labels = manifest["metadata"].get("labels", {})
            if kind in FIELDS and isinstance(found := self._decode(manifest, decode_resource), Unreadable):
                world.unreadable.append(found)
            elif kind in FIELDS:
                getattr(world, FIELDS[kind])[name] = found
            elif kind == "NetworkPolicy" and "ownerReferences" not in manifest["metadata"]:
                world.network_policies.append(decode_child(manifest))
            elif owner := (labels.get(names.CACHE_NAMESPACE) or labels.get(names.ROUTER)):
                world.children.setdefault(owner, []).append(self._decode(manifest, decode_child))
                if kind == "Pod":
                    world.contacts[manifest["metadata"]["uid"]] = self._contact(owner)
            elif kind == "NetworkPolicy":
                world.network_policies.append(self._decode(manifest, decode_child))
            else:
                (world.secrets if kind == "Secret" else world.config_maps)[name] = decode_entries(manifest)
        return world

    def _contact(self, cache):
        try:
            bundle = self.bundles(cache).bundle
        except KeyError:
            return Contact(error="no answer")
        adapters = {r.digest: {"state": self.loads(r.digest)} for a in bundle.adapters for r in a.revisions}
        return Contact(PodReport(**{"serial": bundle.serial, "adapters": adapters} | self.reports))

    def _answer(self, lookup):
        if isinstance(lookup, ContentLookup):
            name = lookup.source.uri
        else:
            name = lookup.reference if isinstance(lookup, ImageLookup) else lookup.issuer
        if (found := self.sources.get(name)) is None:
            return Answer(failure=waiting("SourceUnavailable", f"{name} is down"))
        if not isinstance(lookup, ContentLookup):
            return Answer(found)
        if folder := lookup.source.sub_path:
            found = {
                p.removeprefix(f"{folder}/"): text for p, text in found.items() if p.startswith(f"{folder}/")
            }
        files = [
            File(path=path, size=len(text), sha256=hashlib.sha256(text.encode()).hexdigest())
            for path, text in found.items()
            if is_selected(
                path, role=lookup.role, include=lookup.source.include, exclude=lookup.source.exclude
            )
        ]
        commit = base64.b32encode(hashlib.sha1(repr(found).encode()).digest()).decode()[:8]
        uri = name if lookup.source.claim else f"{name}@{commit}"
        return Answer(
            Artifact(
                uri=uri,
                sub_path=lookup.source.sub_path,
                endpoint=lookup.source.endpoint,
                revision=f"main@{commit}",
                files=files,
            )
        )

    def _run_pods(self):
        changed = False
        for (kind, name), deployment in list(self.objects.items()):
            generation = deployment["metadata"]["generation"]
            if kind == "Deployment" and deployment.get("status", {}).get("observedGeneration") != generation:
                counts = dict.fromkeys(("replicas", "updatedReplicas", "availableReplicas"), 1)
                self.patch(kind, name, status={"observedGeneration": generation, **counts})
                metadata = {"name": name, **self.template(name)["metadata"]}
                status = {"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]}
                self.delete("Pod", name).apply({"kind": "Pod", "metadata": metadata, "status": status})
                changed = True
        return changed


def config_map(name, **entries):
    return {"kind": "ConfigMap", "metadata": {"name": name}, "data": entries}
