"""Odd values in every field, and objects deleted in mid-write: a revocation lands, and the operator rests."""

import asyncio
import base64
import functools
import json
import random
import time

import httpx2
import pytest

from kvscope.api import names
from kvscope.api.kinds import KINDS
from kvscope.controllers.kube import path_of
from kvscope.sandbox.resources import resource, tenant
from kvscope_runtime.contract.bundle import Bundle
from kvscope_runtime.contract.pod import BUNDLE_KEY
from kvscope_runtime.gate.access.policy import Policy
from tests.support import oddities
from tests.support.api_proxy import ApiProxy
from tests.support.callers import salt_of
from tests.support.models import tiny_adapter
from tests.support.operator import Operator
from tests.support.stage import key_of
from tests.support.waiting import eventually

ROUNDS = len(oddities.TEXTS)


class Scene:
    """`chat` and `odd` serve. Specimens called `odd` are edited; those called `chat` read the odd data."""

    def __init__(self, stage, api, operator, proxy):
        self.stage, self.api, self.operator, self.proxy = stage, api, operator, proxy
        stage.hub.commit("org/lora", tiny_adapter(1))
        self.specimens = oddities.specimens("odd", model="base", source=stage.source)
        readers = oddities.specimens("chat", model="base", source=stage.source)
        leaving = [m for n in range(ROUNDS) for m in tenant(f"leaving-{n}", key=key_of(f"leaving-{n}"))]
        self.put(*stage.manifests("steady"), *leaving, *oddities.data(b"[]"))
        self.put(*readers.values(), *self.specimens.values())
        for name in ("chat", "odd"):
            stage.status(f"cachenamespace/{name}", "Serving")

    def path(self, manifest):
        return path_of(manifest["kind"], self.stage.namespace, manifest["metadata"]["name"])

    def put(self, *manifests):
        for manifest in manifests:
            found = self.api.get(self.path(manifest))
            if found.is_success:
                patch = [
                    {"op": "add", "path": f"/{k}", "value": v} for k, v in manifest.items() if k != "metadata"
                ]
                annotations = manifest["metadata"].get("annotations", {})
                patch.append({"op": "add", "path": "/metadata/annotations", "value": annotations})
                headers = {"Content-Type": "application/json-patch+json"}
                reply = self.api.patch(self.path(manifest), json=patch, headers=headers)
            else:
                reply = self.api.post(path_of(manifest["kind"], self.stage.namespace), json=manifest)
            assert reply.is_success, reply.text[:1000]

    def accepts(self, manifest):
        path = path_of(manifest["kind"], "default")
        return self.api.post(path, params={"dryRun": "All"}, json=manifest).is_success

    def answers(self, name):
        """Of every bundle, as a pod would read it."""
        query = {"labelSelector": f"{names.WATCH}={names.WATCH_BUNDLE}"}
        found = self.api.get(path_of("Secret", self.stage.namespace), params=query).json()["items"]
        bundles = [Bundle.unpack(base64.b64decode(secret["data"][BUNDLE_KEY])) for secret in found]
        return [salt_of(Policy(bundle), key_of(name)) for bundle in bundles]

    def check_revocation(self, name):
        assert any(isinstance(answer, str) for answer in self.answers(name))
        self.put(resource("Tenant", name, suspend=True))
        eventually(lambda: set(self.answers(name)) == {401}, timeout=30, interval=0.05)
        assert any(isinstance(answer, str) for answer in self.answers("steady"))
        self.stage.status(f"tenant/{name}", "Suspended")

    def check_rest(self):
        def rests():
            before = self.operator.writes()
            time.sleep(1.2)
            return self.operator.writes() == before

        eventually(rests, timeout=30, interval=0)


@pytest.fixture
def scene(plane, empty_stage, tmp_path):
    headers = {"Authorization": f"Bearer {plane.token}"}
    only_the_hub = empty_stage.hub.url.removeprefix("http://")
    with (
        httpx2.Client(base_url=plane.url, verify=plane.ssl_context(), headers=headers, timeout=60) as api,
        ApiProxy(plane, tmp_path) as proxy,
        Operator(proxy.kubeconfig, tmp_path / "operator.log", allowed_endpoints=only_the_hub) as operator,
    ):
        yield Scene(empty_stage, api, operator, proxy)
    assert key_of("steady") not in operator.log.read_text()


def oddly(scene, kind, turn, rng):
    """Over all turns, a field that takes any text gets each of them, and every other field one value."""
    manifest = scene.specimens[kind]
    for number, (path, schema) in enumerate(oddities.fields(kind).items()):
        values = oddities.values(schema) if number % ROUNDS == turn else []
        values = [oddities.TEXTS[turn], *rng.sample(values, len(values))]
        valid = filter(None, (oddities.with_value(manifest, path, value) for value in values))
        manifest = next(filter(scene.accepts, valid), manifest)
    if manifest["spec"].get("replicas", 0) > 1:
        manifest["spec"]["replicas"] = 2
    return manifest


def delete_in_mid_write(scene, turn):
    """More of them than there are status writers. Each goes just before its status arrives."""
    doomed = [*scene.specimens.values(), *[resource("Tenant", "")] * 10]
    doomed = [m | {"metadata": {"name": f"doomed-{turn}-{n}"}} for n, m in enumerate(doomed)]
    left = {f"{scene.path(manifest)}/status" for manifest in doomed}

    async def delete_first(request):
        if request.path in left:
            await asyncio.to_thread(scene.api.delete, request.path.removesuffix("/status"))
            left.discard(request.path)

    scene.proxy.intercept = delete_first
    scene.put(*doomed)
    eventually(lambda: not left, timeout=30, interval=0.05)


def test_a_revocation_lands_whatever_the_other_objects_hold(scene):
    rng = random.Random(0)
    for turn, text in enumerate(oddities.TEXTS):
        scene.put(*oddities.data(text.encode()), *(oddly(scene, kind, turn, rng) for kind in KINDS))
        if turn in (2, ROUNDS - 1):
            delete_in_mid_write(scene, turn)
        scene.check_revocation(f"leaving-{turn}")
        scene.check_rest()
        for kind in KINDS:
            scene.stage.status(f"{kind}/odd")


def test_text_reaches_children_and_statuses_as_it_was_written(scene):
    stage, text = scene.stage, oddities.TEXTS[0]
    notes = {"annotations": {"note": text}}
    stage.kubectl.patch(
        "cachenamespace/odd", {"spec": {"service": notes, "podTemplate": {"metadata": notes}}}
    )
    stage.kubectl.patch("tenant/steady", {"metadata": {"annotations": {names.ROTATE: text}}})
    stage.status("tenant/steady", "Enforced", lastHandledRotate=text)
    stage.status("cachenamespace/odd", "Serving")
    template = stage.kubectl.get("deployment/odd")["spec"]["template"]
    for child in (stage.kubectl.get("service/odd"), template):
        assert child["metadata"]["annotations"]["note"] == text

    # Deeper than Python reads by default, so also than `json` writes.
    deep = functools.reduce(lambda inner, _: f'{{"a":{inner}}}', range(3000), "{}")
    patch = json.dumps({"spec": {"podTemplate": {"spec": {"affinity": "?"}}}}).replace('"?"', deep)
    headers = {"Content-Type": "application/merge-patch+json"}
    scene.api.patch(
        scene.path(scene.specimens["CacheNamespace"]), content=patch, headers=headers
    ).raise_for_status()
    scene.check_revocation("leaving-0")
    scene.check_rest()
