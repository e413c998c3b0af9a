"""An earlier release serves, and today's operator takes over its pod.

It needs to choose the operator, so it always runs in a sandbox of its own, whatever cluster the other tests
use. It is one story, since engines are slow to start: a further check is a function called between its steps.
"""

import contextlib
import secrets
from dataclasses import dataclass, field
from pathlib import Path

import openai
import psutil
import pytest

from kvscope.api import names
from kvscope.sandbox import observing
from kvscope.sandbox.engine import engine_python
from kvscope.sandbox.resources import policy, resource
from kvscope.sandbox.sandbox import Sandbox
from tests.e2e.site import ADAPTER, CACHE, MODEL, START_TIMEOUT, Site, new_prompt
from tests.support.cluster import Cluster
from tests.support.releases import RELEASES, TODAY, installed, python_files
from tests.support.waiting import eventually

SYSTEM = new_prompt(256)
"""The public prefix. With the template's tokens it fills eight blocks, and a question four more."""


@pytest.fixture(params=RELEASES)
def old(request):
    return installed(request.param)


@pytest.fixture
def sandbox(old, tmp_path):
    engine_python()
    sandbox = Sandbox(tmp_path)
    sandbox.up(bare=True)
    yield sandbox
    sandbox.down()


def test_todays_operator_takes_over_a_warm_pod_and_the_next_roll_brings_its_runtime(old, sandbox, hub):
    site = Site(Cluster(sandbox.kubectl), sandbox.kubectl, hub)
    assert old.runtime() != TODAY.runtime()

    with old.operating(sandbox):
        tenants = serve(site)
        check_pod_runs(old, site, sandbox)
        prompts = warm(site, tenants)
        version, workload = version_of(site), workload_of(site)

    with TODAY.operating(sandbox):
        check_everything_is_reconciled_and_ready(site)
        assert (version_of(site), workload_of(site)) == (version, workload)
        check_hits_stay_in_their_scopes(site, tenants, prompts)

        revoke(site, tenants.revoked)
        assert site.ask(tenants.owner, prompts.base).cached == 256
        check_everything_is_reconciled_and_ready(site)
        assert (version_of(site), workload_of(site)) == (version, workload)
        check_pod_runs(old, site, sandbox)

        weighted = check_a_new_field_is_not_called_enforced(site, tenants.stranger)
        roll(site)
        site.kubectl.wait_ready(weighted, timeout=120)
        assert version_of(site) == version
        check_pod_runs(TODAY, site, sandbox)
        check_everything_is_reconciled_and_ready(site)
        check_hits_stay_in_their_scopes(site, tenants, warm(site, tenants))
        check_refused(site, tenants.revoked)


@dataclass(frozen=True)
class Tenants:
    owner: str
    stranger: str
    revoked: str
    group: list


@dataclass(frozen=True)
class Prompts:
    base: str = field(default_factory=new_prompt)
    adapter: str = field(default_factory=new_prompt)
    group: str = field(default_factory=new_prompt)
    question: str = field(default_factory=lambda: new_prompt(128))


def serve(site):
    """Every release is given this, so it may hold only fields that the oldest knows."""
    site.commit(MODEL)
    site.commit(ADAPTER)
    site.kubectl.apply(
        resource("Model", MODEL, source=site.source(MODEL), interval="1h"),
        resource("Adapter", ADAPTER, modelRef={"name": MODEL}, source=site.source(ADAPTER), interval="1h"),
        site.cache_namespace(publicPrefixes=[{"name": "assistant", "system": SYSTEM}]),
    )
    site.kubectl.wait_ready(f"cachenamespace/{CACHE}", f"adapter/{ADAPTER}", timeout=START_TIMEOUT)
    site.settle(version=1)
    return Tenants(*site.admitted(3), group=site.admitted(2, scope="Group"))


def cached_in_chat(site, tenant, question):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    reply = site.client(tenant).chat.completions.create(model=MODEL, messages=messages, max_tokens=1)
    return reply.usage.prompt_tokens_details.cached_tokens


def warm(site, tenants):
    prompts = Prompts()
    assert site.ask(tenants.owner, prompts.base).cached == 0
    assert site.ask(tenants.owner, prompts.adapter, model=ADAPTER).cached == 0
    assert site.ask(tenants.group[0], prompts.group).cached == 0
    assert cached_in_chat(site, tenants.owner, prompts.question) == 256
    return prompts


def check_hits_stay_in_their_scopes(site, tenants, prompts):
    """Once for each `warm`, since a miss fills the cache too."""
    model, adapter = site.resolved_files(f"model/{MODEL}"), site.resolved_files(f"adapter/{ADAPTER}")
    for tenant, prompt, name, files in [
        (tenants.owner, prompts.base, MODEL, [model]),
        (tenants.owner, prompts.adapter, ADAPTER, [model, adapter]),
        (tenants.group[1], prompts.group, MODEL, [model]),
    ]:
        hit, miss = (site.ask(caller, prompt, model=name) for caller in (tenant, tenants.stranger))
        assert (hit.cached, miss.cached) == (256, 0)
        assert hit.is_from(*files)
    # The stranger has never sent the prefix, and gets it without the owner's question.
    assert cached_in_chat(site, tenants.stranger, prompts.question) == 256
    assert cached_in_chat(site, tenants.owner, prompts.question) == 384


def check_everything_is_reconciled_and_ready(site):
    """A Ready may be left from an earlier operator, so each status must also echo a new request."""
    request = secrets.token_hex(4)
    site.kubectl("annotate", "--overwrite", "--all", "kvscope", f"{names.RECONCILE}={request}")

    def kinds():
        objects = site.kubectl.get("kvscope")["items"]
        for found in objects:
            assert found["status"]["lastHandledReconcile"] == request, found
            assert observing.is_ready(found), found
        return {found["kind"] for found in objects}

    assert eventually(kinds, interval=1) == {"Model", "Adapter", "Tenant", "SharingPolicy", "CacheNamespace"}


def version_of(site):
    status = site.status()
    return status["version"], status["identity"]


def workload_of(site):
    """Equal only while nothing has restarted, and no roll has been recorded or begun."""
    revisions = site.kubectl.get("controllerrevisions")["items"]
    assert revisions
    return {
        "pods": [pod["metadata"]["uid"] for pod in site.pods()],
        "restarts": site.restarts(),
        "revisions": {revision["metadata"]["uid"]: revision["data"] for revision in revisions},
        "template": site.kubectl.get("deployment", CACHE)["spec"]["template"],
    }


def revoke(site, tenant):
    assert site.ask(tenant, new_prompt()).text
    site.kubectl.patch(f"tenant/{tenant}", {"spec": {"suspend": True}})
    site.kubectl.wait_ready(f"tenant/{tenant}", timeout=120)
    check_refused(site, tenant)


def check_refused(site, tenant):
    with pytest.raises((openai.AuthenticationError, openai.PermissionDeniedError)):
        site.ask(tenant, new_prompt())


def check_a_new_field_is_not_called_enforced(site, tenant):
    site.kubectl.apply(policy("weighted", cache=CACHE, tenants=[tenant], priority=9, budget={"weight": 3}))

    def reason():
        return observing.condition(site.kubectl.get("sharingpolicy", "weighted")).get("reason")

    eventually(lambda: reason() == "RuntimeTooOld", interval=0.5)
    return "sharingpolicy/weighted"


def roll(site):
    """By a change that is no part of the identity, and names no image."""
    old_pods, version = site.restarts(), site.status()["version"]
    template = {"metadata": {"annotations": {"example.com/rolled": "true"}}}
    site.kubectl.patch(f"cachenamespace/{CACHE}", {"spec": {"podTemplate": template}})
    eventually(lambda: old_pods.keys().isdisjoint(site.restarts()), timeout=START_TIMEOUT, interval=1)
    site.settle(version=version)


def check_pod_runs(release, site, sandbox):
    """By what its processes have loaded, and not only by the image's name."""
    (pod,) = site.pods()
    images = {c["name"]: c["image"] for c in pod["spec"]["initContainers"] + pod["spec"]["containers"]}
    assert (images["runtime"], images["fetcher"]) == (release.image, release.image)
    assert sum(site.restarts().values()) == 0

    copy = Path(process_of(sandbox, pod, "engine").environ()["PYTHONPATH"])
    assert python_files(copy) == release.runtime()
    # The init container copies no bytecode, so this is the engine's.
    assert list(copy.glob("kvscope_runtime/__pycache__/*.pyc"))

    libraries = [Path(mapped.path) for mapped in process_of(sandbox, pod, "fetcher").memory_maps()]
    assert any(library.is_relative_to(release.prefix.resolve()) for library in libraries)


def process_of(sandbox, pod, container):
    for process in sandbox.processes():
        with contextlib.suppress(psutil.Error):
            if process.cwd().endswith(f"{pod['metadata']['uid']}/containers/{container}"):
                return process
    raise LookupError(container)
