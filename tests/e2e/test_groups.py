"""Engines that span two pods. They start a dozen pods in all, so only `make test-groups` runs them."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvscope.api import names
from kvscope.sandbox import observing
from kvscope.sandbox.hub import Hub
from kvscope.sandbox.resources import resource
from tests.e2e.site import ADAPTER, CACHE, MODEL, START_TIMEOUT, Site, new_prompt
from tests.e2e.test_traffic import steady_traffic
from tests.support.cluster import merged
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif("KVSCOPE_TEST_GROUPS" not in os.environ, reason="run make test-groups")


class Groups(Site):
    def settle(self, *, version, pods):
        """`pods` counts groups, as `replicas` does."""
        super().settle(version=version, pods=2 * pods)

    def pairs(self):
        """Each leader with its worker pod."""
        pods = {(labels(pod).get(names.POD_GROUP), names.WORKER in labels(pod)): pod for pod in self.pods()}
        return [(pod, pods[group, True]) for (group, is_worker), pod in pods.items() if not is_worker]

    def kvscope(self, *arguments, **env):
        where = ["-n", self.kubectl.namespace, "--kubeconfig", self.kubectl.kubeconfig]
        path = f"{self.kubectl.program.parent}{os.pathsep}{os.environ['PATH']}"
        command = [sys.executable, "-m", "kvscope", *arguments, *where]
        done = subprocess.run(command, env=os.environ | env | {"PATH": path}, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


def labels(pod):
    return pod["metadata"]["labels"]


def name(pod):
    return pod["metadata"]["name"]


def url(pod):
    return f"http://{pod['status']['podIP']}:8000"


@pytest.fixture(scope="module")
def groups(cluster):
    given = cluster.spec.get("engine", {}).get("env", ())
    env = [each for each in given if each["name"] not in ("VLLM_HOST_IP", "GLOO_SOCKET_IFNAME")]
    engine = {"nodes": 2, "pipelineParallelSize": 2, "env": env}
    spec = merged(cluster.spec, {"engine": engine, "replicas": 2, "rollout": {"drainTimeout": "10m"}})
    with Hub(cluster.host) as hub, cluster.namespace("groups") as kubectl:
        site = Groups(dataclasses.replace(cluster, spec=spec), kubectl, hub)
        site.commit(MODEL)
        site.commit(ADAPTER)
        kubectl.apply(
            site.cache_namespace(),
            resource(
                "Adapter", ADAPTER, modelRef={"name": MODEL}, source=site.source(ADAPTER), interval="1h"
            ),
            resource("Model", MODEL, source=site.source(MODEL), interval="1h"),
        )
        site.settle(version=1, pods=2)
        kubectl.wait_ready(f"adapter/{ADAPTER}", timeout=START_TIMEOUT)
        yield site


@contextlib.contextmanager
def long_streams(groups, tenant, leaders, *, outlasting):
    """One on each leader. All must end well, and still be running `outlasting` seconds from now."""

    def finish(stream):
        *_, last = stream
        return last.choices[0].finish_reason, time.monotonic()

    options = {"model": MODEL, "max_tokens": 4000, "temperature": 0, "stream": True}
    clients = (groups.client(tenant, url=url(leader)) for leader in leaders)
    streams = [client.completions.create(prompt=new_prompt(33), **options) for client in clients]
    with ThreadPoolExecutor() as pool:
        ends, began = [pool.submit(finish, stream) for stream in streams], time.monotonic()
        yield
    for reason, ended in (end.result() for end in ends):
        assert reason == "length"
        assert ended - began > outlasting, "the stream ended too early to show anything"


def test_each_group_passes_verify(groups):
    keys = {f"KEY_{number}": groups.keys[tenant] for number, tenant in enumerate(groups.admitted(2))}
    report = groups.kvscope(
        "verify", CACHE, "--trials=30", "--json", *(f"--key-env={k}" for k in keys), **keys
    )
    targets = json.loads(report)["targets"]
    assert {target["name"] for target in targets} == {f"pod/{name(leader)}" for leader, _ in groups.pairs()}
    assert {check["verdict"] for target in targets for check in target["checks"].values()} == {"pass"}
    assert groups.restarts() == {name(pod): 0 for pod in groups.pods()}


def test_a_new_adapter_revision_reaches_both_stages_of_each_group(groups):
    (tenant,) = groups.admitted(1)
    commit, prompt = groups.commit(ADAPTER), new_prompt()
    groups.follow(f"adapter/{ADAPTER}", commit)
    for leader, _ in groups.pairs():
        answers = [groups.ask(tenant, prompt, model=ADAPTER, url=url(leader)) for _ in range(2)]
        assert [answer.cached for answer in answers] == [0, 256]
        assert all(a.is_from(groups.resolved_files(f"model/{MODEL}"), groups.files[commit]) for a in answers)


def test_killing_a_worker_pod_restarts_its_group_and_no_other(groups):
    (tenant,), prompt = groups.admitted(1), new_prompt()
    (leader, worker), (other, _) = groups.pairs()
    for pod in (leader, other):
        groups.ask(tenant, prompt, url=url(pod))
    before = groups.restarts()

    groups.url = url(other)
    with steady_traffic(groups, tenant) as (_, flowing):
        groups.kubectl("delete", "pod", name(worker), "--force", "--grace-period=0", "--wait=false")
        eventually(lambda: groups.restarts()[name(leader)] > before[name(leader)], timeout=START_TIMEOUT)
        flowing()
    groups.settle(version=1, pods=2)
    assert groups.restarts() == before | {name(leader): before[name(leader)] + 1}
    assert [groups.ask(tenant, prompt, url=url(pod)).cached for pod in (leader, other)] == [0, 256]


def test_evicting_a_worker_pod_drains_its_group_and_loses_no_stream(groups):
    (tenant,) = groups.admitted(1)
    (leader, worker), (_, other_worker) = groups.pairs()
    before = groups.restarts()

    def evict(pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name(pod)}}
        path = f"/api/v1/namespaces/{groups.kubectl.namespace}/pods/{name(pod)}/eviction"
        return groups.kubectl("create", f"--raw={path}", "-f", "-", stdin=json.dumps(eviction))

    with steady_traffic(groups, tenant) as (answers, flowing):
        with long_streams(groups, tenant, [leader], outlasting=15):
            eventually(lambda: evict(worker))
            with pytest.raises(Exception, match="disruption budget"):
                evict(other_worker)
        eventually(lambda: groups.restarts()[name(leader)] > before[name(leader)], timeout=START_TIMEOUT)
        flowing()
    groups.settle(version=1, pods=2)
    print(f"{len(answers) + 1} streams through an eviction, none lost")


def test_streams_run_through_a_scale_down_and_a_roll(groups):
    (tenant,) = groups.admitted(1)
    revisions = [groups.resolved_files(f"model/{MODEL}")]

    def only_groups_are_left(count):
        found = groups.kubectl.get("pods,statefulsets,networkpolicies", "-l", names.POD_GROUP)["items"]
        return len(found) == 4 * count

    with steady_traffic(groups, tenant) as (answers, flowing):
        with long_streams(groups, tenant, [leader for leader, _ in groups.pairs()], outlasting=8):
            groups.scale(1)
        eventually(lambda: only_groups_are_left(1), timeout=START_TIMEOUT)
        flowing()
        commit = groups.commit(MODEL)
        revisions.append(groups.files[commit])
        groups.follow(f"model/{MODEL}", commit)
        groups.settle(version=2, pods=1)
        eventually(lambda: only_groups_are_left(1), timeout=START_TIMEOUT)
        flowing(8)

    # An answer from one version's first stage and the other's second would match neither.
    adapters = (None, groups.resolved_files(f"adapter/{ADAPTER}"))
    kinds = {(answer.text, tuple(round(p, 4) for p in answer.logprobs)): answer for answer in answers}
    sources = [
        [number for number, files in enumerate(revisions) if any(answer.is_from(files, a) for a in adapters)]
        for answer in kinds.values()
    ]
    assert {tuple(found) for found in sources} == {(0,), (1,)}
    assert all(map(observing.is_ready, groups.pods()))
    print(f"{len(answers) + 2} streams through a scale-down and a roll, none lost")
