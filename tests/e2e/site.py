"""One namespace that serves the tiny model and an adapter, and the means to call and change it."""

import contextlib
import itertools
import json
import os
import secrets
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, replace

import openai
import pytest

from kvscope.sandbox import observing, resources
from kvscope.sandbox.hub import Hub
from tests.support import reference
from tests.support.cluster import merged
from tests.support.models import tiny_adapter, tiny_model
from tests.support.waiting import eventually

CACHE = "chat"
MODEL = "tiny"
ADAPTER = "support"
POOL_TOKENS = 8192
START_TIMEOUT = 600


def new_prompt(tokens=257):
    """By default eight blocks of 32, and the one token that is always computed."""
    return secrets.token_hex(tokens)[:tokens]


@dataclass(frozen=True)
class Answer:
    prompt: str
    text: str
    logprobs: list
    cached: int
    reason: str
    request_id: str

    def is_from(self, model, adapter=None):
        """Whether these files, with nothing cached, give the same logprobs."""
        expected = reference.logprobs(self.prompt, self.text, model=model, adapter=adapter)
        return self.logprobs == pytest.approx(expected, abs=1e-3)


class Site:
    """Tests share one, since engines are slow to start: each brings its own tenants and prompts."""

    def __init__(self, cluster, kubectl, hub):
        self.cluster = cluster
        self.kubectl = kubectl
        self.hub = hub
        self.keys = defaultdict(lambda: secrets.token_urlsafe(24))
        self.files = {}
        """What each commit holds."""
        self.url = None
        self._seeds = itertools.count(1)
        # A new connection for each request, so that a Service can choose anew.
        self._client = openai.OpenAI(api_key="none", max_retries=0, default_headers={"Connection": "close"})

    def source(self, name):
        return {"uri": f"hf://example/{name}@main", "endpoint": self.hub.url}

    def commit(self, name):
        """Moves the branch of `MODEL` or `ADAPTER` to new weights."""
        files = (tiny_model if name == MODEL else tiny_adapter)(next(self._seeds))
        commit = self.hub.commit(f"example/{name}", files)
        self.files[commit] = files
        return commit

    def follow(self, reference, commit):
        observing.reconcile(self.kubectl, reference)
        eventually(lambda: observing.serves(self.kubectl.get(reference), commit))

    def resolved_files(self, reference):
        return self.files[self.kubectl.get(reference)["status"]["resolved"]["revision"].split("@")[1]]

    def cache_namespace(self, **changes):
        spec = {
            "modelRef": {"name": MODEL},
            "engine": {"dtype": "float32", "maxModelLen": 4096, "blockSize": 32, "maxLoras": 2},
            "cache": {"sizePerDevice": f"{POOL_TOKENS}Ki"},
        }
        return resources.resource("CacheNamespace", CACHE, **merged(merged(spec, self.cluster.spec), changes))

    def status(self):
        return self.kubectl.get(f"cachenamespace/{CACHE}")["status"]

    def settle(self, *, version, pods=1):
        """Waits until just so many pods or groups run, all Ready and of this version."""

        def settled():
            cache = self.kubectl.get(f"cachenamespace/{CACHE}")
            assert observing.is_ready(cache), observing.condition(cache)
            assert cache["status"]["version"] == version
            nodes = cache["spec"]["engine"].get("nodes", 1)
            return [observing.is_ready(pod) for pod in self.pods()] == [True] * pods * nodes

        eventually(settled, timeout=START_TIMEOUT, interval=1)
        self.url = observing.service_url(self.kubectl, CACHE)

    def scale(self, pods):
        self.kubectl("scale", f"cachenamespace/{CACHE}", f"--replicas={pods}")
        self.settle(version=self.status()["version"], pods=pods)

    def pods(self):
        return observing.pods(self.kubectl, CACHE)

    def restarts(self):
        return observing.restarts(self.kubectl, CACHE)

    def kvscope(self, *arguments, **env):
        where = ["-n", self.kubectl.namespace, "--kubeconfig", self.kubectl.kubeconfig]
        path = f"{self.kubectl.program.parent}{os.pathsep}{os.environ['PATH']}"
        command = [sys.executable, "-m", "kvscope", *arguments, *where]
        done = subprocess.run(command, env=os.environ | env | {"PATH": path}, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def verify(self, *flags):
        """The targets in the report of `kvscope verify`, which must pass, for two new Tenants."""
        keys = {f"KEY_{number}": self.keys[tenant] for number, tenant in enumerate(self.admitted(2))}
        flags += tuple(f"--key-env={name}" for name in keys)
        return json.loads(self.kvscope("verify", CACHE, "--trials=30", "--json", *flags, **keys))["targets"]

    def tenants(self, count):
        """New Tenants that no policy selects yet."""
        names = [f"tenant-{secrets.token_hex(3)}" for _ in range(count)]
        self.kubectl.apply(*(made for name in names for made in resources.tenant(name, key=self.keys[name])))
        return names

    def admit(self, tenants, *, name=None, **spec):
        """Applies a policy for them, waits until it is enforced, and returns its name."""
        name = name or f"policy-{secrets.token_hex(3)}"
        self.kubectl.apply(resources.policy(name, cache=CACHE, tenants=tenants, **spec))
        self.kubectl.wait_ready(
            f"sharingpolicy/{name}", *(f"tenant/{tenant}" for tenant in tenants), timeout=120
        )
        return name

    def admitted(self, count, **spec):
        tenants = self.tenants(count)
        self.admit(tenants, **spec)
        return tenants

    def client(self, tenant, *, url=None):
        return self._client.with_options(base_url=f"{url or self.url}/v1", api_key=self.keys[tenant])

    def ask(self, tenant, prompt, *, model=MODEL, url=None, max_tokens=4, **options):
        raw = self.client(tenant, url=url).completions.with_raw_response.create(
            model=model, prompt=prompt, max_tokens=max_tokens, temperature=0, logprobs=0, **options
        )
        completion = raw.parse()
        return Answer(
            prompt=prompt,
            text=completion.choices[0].text,
            logprobs=completion.choices[0].logprobs.token_logprobs,
            cached=completion.usage.prompt_tokens_details.cached_tokens,
            reason=raw.headers["Cache-Status"].partition("detail=")[2],
            request_id=raw.headers["X-Request-Id"],
        )


@contextlib.contextmanager
def serving(cluster, purpose, *, beside=(), **spec):
    """A Site in a namespace of its own, once its model and adapter are served. `spec` adds to the usual."""
    spec = merged(cluster.spec, spec)
    with Hub(cluster.host) as hub, cluster.namespace(purpose) as kubectl:
        site = Site(replace(cluster, spec=spec), kubectl, hub)
        site.commit(MODEL)
        site.commit(ADAPTER)
        sources = {name: {"source": site.source(name), "interval": "1h"} for name in (MODEL, ADAPTER)}
        kubectl.apply(
            *beside,
            site.cache_namespace(),
            resources.resource("Adapter", ADAPTER, modelRef={"name": MODEL}, **sources[ADAPTER]),
            resources.resource("Model", MODEL, **sources[MODEL]),
        )
        kubectl.wait_ready(f"cachenamespace/{CACHE}", f"adapter/{ADAPTER}", timeout=START_TIMEOUT)
        site.settle(version=1, pods=spec.get("replicas", 1))
        yield site


def records(log):
    """The request records in an engine's output, by request id."""
    found = (
        json.loads(line) for line in log.splitlines() if line.startswith("{") and "kvscope.request" in line
    )
    return {record["request_id"]: record for record in found}
