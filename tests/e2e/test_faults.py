"""A pod's processes are killed, and it recovers by itself."""

import contextlib
import os

import openai
import psutil
import pytest

from kvscope.sandbox import observing
from kvscope_runtime.contract import pod as layout
from tests.e2e.site import ADAPTER, MODEL, START_TIMEOUT, new_prompt
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(
    "KVSCOPE_E2E_KUBECONFIG" in os.environ, reason="signals a sandbox's processes"
)


def process_of(pod, container):
    """Among the processes that these tests started."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.cwd().endswith(f"{pod['metadata']['uid']}/containers/{container}"):
                return process
    raise LookupError(container)


def engine_core(pod):
    """The process with the scheduler and the cache, which the server cannot do without."""
    return next(child for child in process_of(pod, "engine").children() if "EngineCor" in child.name())


def test_a_killed_engine_comes_back_with_the_policy_that_changed_meanwhile(site):
    stays, revoked = site.admitted(2, scope="Group")
    (pod,), version, prompt = site.pods(), site.status()["version"], new_prompt()
    name, restarts = pod["metadata"]["name"], site.restarts()
    assert [site.ask(tenant, prompt).cached for tenant in (revoked, stays)] == [0, 256]

    engine_core(pod).kill()
    eventually(lambda: not observing.is_ready(site.kubectl.get("pod", name)))
    site.kubectl.patch(f"tenant/{revoked}", {"spec": {"suspend": True}})
    site.kubectl.wait_ready(f"tenant/{revoked}")

    def refused():
        """The pod is called directly and from its first answer on, so that no moment of access is missed."""
        try:
            site.ask(revoked, prompt, url=f"http://{pod['status']['podIP']}:{layout.SERVING_PORT}")
        except (openai.AuthenticationError, openai.PermissionDeniedError):
            return site.restarts() != restarts
        except (openai.APIConnectionError, openai.InternalServerError):
            return False
        pytest.fail("a suspended tenant was answered")

    eventually(refused, timeout=START_TIMEOUT, interval=0.1)
    site.settle(version=version)

    assert site.restarts() == {name: restarts[name] + 1}
    answers = [site.ask(stays, prompt, model=ADAPTER) for _ in range(2)]
    assert [answer.cached for answer in answers] == [0, 256]
    assert answers[1].is_from(
        site.resolved_files(f"model/{MODEL}"), site.resolved_files(f"adapter/{ADAPTER}")
    )


def test_a_fetcher_killed_during_a_download_finishes_it_and_the_cache_stays_warm(site):
    (tenant,) = site.admitted(1)
    (pod,), version, prompt = site.pods(), site.status()["version"], new_prompt()
    fetcher = process_of(pod, "fetcher")
    site.ask(tenant, prompt)
    killed = []

    def kill_once(request, reply):
        if request.path.endswith("adapter_model.safetensors") and not killed:
            killed.append(fetcher.kill())
        return reply

    site.hub.intercept = kill_once
    try:
        commit = site.commit(ADAPTER)
        site.follow(f"adapter/{ADAPTER}", commit)
    finally:
        site.hub.intercept = None
    site.settle(version=version)

    assert process_of(pod, "fetcher") != fetcher
    assert site.ask(tenant, prompt, model=ADAPTER).is_from(
        site.resolved_files(f"model/{MODEL}"), site.files[commit]
    )
    assert site.ask(tenant, prompt).cached == 256
