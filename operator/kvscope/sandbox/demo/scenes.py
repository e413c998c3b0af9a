"""The scenes, in order. A scene's docstring is its title."""

import json
import textwrap
import time

from kvscope.sandbox import observing
from kvscope.sandbox.demo.content import ADAPTER, MODEL, WEIGHTS, random_tokens, retrained
from kvscope.sandbox.demo.stage import CACHE, SERVED_MODEL, Stage
from kvscope.sandbox.kubectl import KubectlError, Object
from kvscope.sandbox.resources import policy, resource, secret, tenant
from kvscope.sandbox.weights import random_adapter
from kvscope_runtime.contract.pod import SERVING_PORT

_MODEL = f"model/{SERVED_MODEL}"
_CACHE = f"cachenamespace/{CACHE}"
_GROUP = ["acme-web", "acme-mobile"]
_TIERED = ["carol", "dave"]
_TENANTS = ["alice", "bob", *_GROUP, "vip", *_TIERED, "stranger"]
# In float32, cached and uncached logprobs agree far more closely than this, and wrong state far less.
_TOLERANCE = 1e-3


def _commit_adapter(stage: Stage, *, seed: int) -> str:
    config = json.loads(stage.model["config.json"].read_bytes())
    return stage.hub.commit(ADAPTER, random_adapter(config, seed=seed, strength=0.1))


def _source(stage: Stage, repository: str) -> Object:
    return {"uri": f"hf://{repository}@main", "endpoint": stage.hub.url}


def _resources(stage: Stage) -> list[Object]:
    model = {"name": SERVED_MODEL}
    engine = {"dtype": "float32", "maxModelLen": 2048, "blockSize": 32, "maxLoras": 1, "maxLoraRank": 8}
    cache = {"sizePerDevice": "135Mi", "offload": {"memory": "180Mi", "disk": {"size": "512Mi"}}}
    # So that a hit in any scene but the last is one on the device.
    no_tier = {"maxTier": "Device"}
    return [
        resource("Model", SERVED_MODEL, source=_source(stage, MODEL), interval="1h"),
        resource("Adapter", "support", modelRef=model, source=_source(stage, ADAPTER), interval="1h"),
        *(made for name in _TENANTS for made in tenant(name, key=stage.keys[name])),
        policy("private", cache=CACHE, tenants=["alice", "bob", *_GROUP], retention=no_tier),
        policy("acme", cache=CACHE, tenants=_GROUP, scope="Group", priority=10, retention=no_tier),
        policy("vip", cache=CACHE, tenants=["vip"], budget={"guaranteed": 1024}, retention=no_tier),
        policy("tiered", cache=CACHE, tenants=_TIERED, budget={"limit": 512}),
        resource("CacheNamespace", CACHE, modelRef=model, engine=engine, cache=cache),
    ]


def _wait_for_pods(stage: Stage, what: str, *, version: int, count: int) -> None:
    def settled() -> bool:
        cache = stage.kubectl.get(_CACHE)
        if not observing.is_ready(cache) or cache["status"]["version"] != version:
            return False
        return [observing.is_ready(pod) for pod in observing.pods(stage.kubectl, CACHE)] == [True] * count

    stage.wait(what, settled)


def apply(stage: Stage) -> None:
    """Apply the resources, and get a pinned vLLM pod"""
    stage.say(f"{MODEL} is mirrored on a local hub, so that its branch can move.")
    stage.hub.commit(MODEL, stage.model)
    _commit_adapter(stage, seed=1)
    resources = _resources(stage)
    manifest = stage.sandbox.state / "demo.json"
    manifest.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": resources}, indent=2))
    stage.terminal.say("  $ kubectl apply -f demo.json", style="cyan")
    stage.say(f"{len(stage.kubectl('apply', '-f', str(manifest)).splitlines())} objects created")
    _wait_for_pods(stage, "Starting vLLM", version=1, count=1)
    stage.show("wait", "--for=condition=Ready", "--timeout=5m", _CACHE, "adapter/support")
    stage.kubectl.wait_ready("sharingpolicies", "--all")
    stage.show("get", "kvscope")
    stage.url = observing.service_url(stage.kubectl, CACHE)


def isolation(stage: Stage) -> None:
    """A tenant reuses its own state, and nobody else's"""
    stage.measure("alice sends a prompt", "alice", hit=False, cache_salt="alice")
    stage.measure("alice sends it again", "alice", hit=True, cache_salt="alice")
    label = "bob sends it, with alice's cache_salt and name"
    stage.measure(label, "bob", hit=False, cache_salt="alice", headers={"X-Tenant": "alice"})
    stage.measure("acme-web sends it", "acme-web", hit=False)
    stage.measure("acme-mobile, of the same Group, sends it", "acme-mobile", hit=True)
    body = {"model": SERVED_MODEL, "prompt": "Hello"}
    routes = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/invocations")
    statuses = {stage.post(None, route, body).status_code for route in routes}
    stage.confirm(statuses == {401}, f"no key gets 401 on {', '.join(routes)}")
    status = stage.post("stranger", routes[0], body).status_code
    stage.confirm(status == 403, "a tenant that no policy selects gets 403")


def revocation(stage: Stage) -> None:
    """A member leaves the Group"""
    before = observing.restarts(stage.kubectl, CACHE)
    stage.show("patch", "sharingpolicy/acme", "--type=merge", "-p", '{"spec":{"tenants":["acme-web"]}}')
    stage.show("wait", "--for=condition=Ready", "--timeout=5m", "sharingpolicy/acme")
    stage.measure("acme-mobile, which left", "acme-mobile", hit=False)
    stage.measure("acme-web, which stayed", "acme-web", hit=False)
    stage.measure("acme-web again", "acme-web", hit=True)
    stage.confirm(observing.restarts(stage.kubectl, CACHE) == before, "no pod restarted")


def adapter_swap(stage: Stage) -> None:
    """The adapter's branch moves"""
    before = observing.restarts(stage.kubectl, CACHE)
    stage.measure("acme-web calls the adapter", "acme-web", hit=False, model="support")
    old = stage.measure("acme-web calls it again", "acme-web", hit=True, model="support")
    stage.wait_for_commit("adapter/support", _commit_adapter(stage, seed=2))
    new = stage.measure("the same call, after the branch has moved", "acme-web", hit=False, model="support")
    bypass = {"Cache-Control": "no-store"}
    uncached = stage.measure(
        "with Cache-Control: no-store", "acme-web", hit=False, model="support", headers=bypass
    )
    stage.measure("the base model, last called before the move", "acme-web", hit=True)
    same, different = new.distance(uncached), new.distance(old)
    stage.confirm(
        same < _TOLERANCE < different,
        f"logprobs are {same:.5f} from the new adapter's uncached ones, {different:.2f} from the old one's",
    )
    stage.confirm(observing.restarts(stage.kubectl, CACHE) == before, "no pod restarted")


def model_roll(stage: Stage) -> None:
    """The model's branch moves"""
    kubectl = stage.kubectl
    before = observing.restarts(kubectl, CACHE)
    stage.wait_for_commit(_MODEL, stage.hub.commit(MODEL, {"README.md": b"A better README.\n"}))
    _wait_for_pods(stage, "Checking the pods", version=1, count=1)
    stage.confirm(observing.restarts(kubectl, CACHE) == before, "a README-only commit rolled nothing")

    folder = stage.sandbox.state / "hub"
    folder.mkdir(exist_ok=True)
    weights = retrained(stage.model[WEIGHTS], folder / WEIGHTS)
    stage.wait_for_commit(_MODEL, stage.hub.commit(MODEL, {WEIGHTS: weights}))
    _wait_for_pods(stage, "Rolling to the new weights", version=2, count=1)
    stage.show("get", _CACHE)
    event = next((event for event in observing.events(kubectl, CACHE) if "weights" in event), None)
    stage.confirm(event, f"Event {event}")
    stage.confirm(before.keys().isdisjoint(observing.restarts(kubectl, CACHE)), "a new pod serves version 2")

    stage.say("The branch moves back before the operator's next check, and a second pod starts.")
    stage.hub.commit(MODEL, {WEIGHTS: stage.model[WEIGHTS]})
    stage.show("scale", _CACHE, "--replicas=2")
    _wait_for_pods(stage, "Starting the second pod", version=2, count=2)
    service, answers = stage.url, []
    for pod in observing.pods(kubectl, CACHE):
        stage.url = f"http://{pod['status']['podIP']}:{SERVING_PORT}"
        answers.append(stage.measure(f"alice asks {pod['metadata']['name']}", "alice", hit=False))
    stage.url = service
    distance = answers[0].distance(answers[1])
    stage.confirm(
        distance < _TOLERANCE, f"both pods have the same content: logprobs are {distance:.5f} apart"
    )
    stage.hub.commit(MODEL, {WEIGHTS: weights})
    stage.show("scale", _CACHE, "--replicas=1")
    _wait_for_pods(stage, "Stopping the second pod", version=2, count=1)


def guarantee(stage: Stage) -> None:
    """A guarantee holds through a flood"""
    pool = stage.kubectl.get(_CACHE)["status"]["capacity"]["tokens"]
    stage.say(f"The pool holds {pool:,} tokens. vip is guaranteed 1,024 of them, and alice none.")
    # The last token is always computed, so a hit on 1,024 takes one more.
    guaranteed, unguarded = random_tokens(1025, seed="vip"), random_tokens(257, seed="alice")
    stage.measure("vip sends a prompt", "vip", hit=False, tokens=guaranteed)
    stage.measure("alice sends another", "alice", hit=False, tokens=unguarded)
    count = pool // 512 + 1
    with stage.terminal.step(f"bob floods the pool with {count * 512:,} tokens"):
        for number in range(count):
            stage.ask("bob", tokens=random_tokens(512, seed=f"bob {number}"))
    stage.measure("alice sends hers again", "alice", hit=None, tokens=unguarded)
    kept = stage.measure("vip sends its own again", "vip", hit=True, tokens=guaranteed)
    stage.confirm(kept.cached_tokens == 1024, "vip kept all 1,024 tokens")


def mistakes(stage: Stage) -> None:
    """Mistakes are explained, and serving goes on"""
    refusal = ""
    try:
        stage.kubectl.apply(policy("bad", cache=CACHE, tenants=["alice"], budget={"guaranteed": "120%"}))
    except KubectlError as error:
        refusal = str(error)
    stage.confirm("spec.budget.guaranteed" in refusal, "kubectl apply refuses a guarantee of 120%")
    _quote(stage, refusal)

    stage.hub.repository("example/private").token = "the-right-token"
    stage.kubectl.apply(secret("hub-token", token="an-expired-token"))
    broken = {
        "an unknown repository": _source(stage, "example/misspelt") | {"secretRef": None},
        "a refused token": _source(stage, "example/private") | {"secretRef": {"name": "hub-token"}},
        "a missing Secret": _source(stage, MODEL) | {"secretRef": {"name": "forgotten"}},
    }
    for mistake, source in broken.items():
        stage.say(f"The Model is given {mistake}:")
        stage.kubectl.patch(_MODEL, {"spec": {"source": source}})
        stage.kubectl("wait", "--for=condition=Ready=False", "--timeout=5m", _MODEL)
        _quote(stage, "{reason}: {message}".format_map(observing.condition(stage.kubectl.get(_MODEL))))
    stage.measure("vip, while the Model is broken", "vip", hit=True, tokens=random_tokens(1025, seed="vip"))
    stage.kubectl.patch(_MODEL, {"spec": {"source": {"secretRef": None}}})
    stage.kubectl.wait_ready(_MODEL)


def tiers(stage: Stage) -> None:
    """A prompt returns from memory, and from disk"""
    stage.say("carol and dave may each hold 512 tokens on the device, and more in the tiers.")
    computed = stage.measure("carol sends a prompt", "carol", hit=False)
    filler = random_tokens(512, seed="carol")
    stage.measure("she sends another, which pushes it off the device", "carol", hit=False, tokens=filler)
    from_memory = stage.measure("she sends the first again", "carol", hit=True)
    told = stage.kvscope("explain", from_memory.request_id)
    stage.confirm(
        f"{from_memory.cached_tokens:,} from the memory tier" in told, "memory served the whole hit"
    )
    time.sleep(2)  # The copy to disk is made in the background.
    skip = {"Cache-Control": "kvscope-tier=disk"}
    from_disk = stage.measure("with Cache-Control: kvscope-tier=disk", "carol", hit=True, headers=skip)
    told = stage.kvscope("explain", from_disk.request_id)
    stage.confirm(f"{from_disk.cached_tokens:,} from the disk tier" in told, "the disk served the whole hit")
    stage.measure("dave sends the same prompt", "dave", hit=False)
    distance = max(computed.distance(from_memory), computed.distance(from_disk))
    stage.confirm(
        distance < _TOLERANCE, f"logprobs from both tiers are within {distance:.5f} of computed ones"
    )


def _quote(stage: Stage, text: str) -> None:
    stage.terminal.say(
        textwrap.fill(text, 100, initial_indent="    ", subsequent_indent="    "), style="yellow"
    )


SCENES = (apply, isolation, revocation, adapter_swap, model_roll, guarantee, mistakes, tiers)
