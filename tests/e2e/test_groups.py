"""Engines that span two pods. They start a dozen pods in all, so only `make test-groups` runs them."""

import contextlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvscope.api import names
from kvscope.sandbox import observing
from tests.e2e.site import ADAPTER, MODEL, START_TIMEOUT, new_prompt, serving
from tests.e2e.test_traffic import steady_traffic
from tests.support.monitoring import DASHBOARD, interpolate, prometheus
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif("KVSCOPE_TEST_GROUPS" not in os.environ, reason="run make test-groups")


def pairs(site):
    """Each leader with its worker pod."""
    pods = {(labels(pod).get(names.POD_GROUP), names.WORKER in labels(pod)): pod for pod in site.pods()}
    return [(pod, pods[group, True]) for (group, is_worker), pod in pods.items() if not is_worker]


def labels(pod):
    return pod["metadata"]["labels"]


def name(pod):
    return pod["metadata"]["name"]


def url(pod):
    return f"http://{pod['status']['podIP']}:8000"


@pytest.fixture(scope="module")
def groups(cluster):
    engine = {"nodes": 2, "pipelineParallelSize": 2}
    with serving(cluster, "groups", engine=engine, replicas=2, rollout={"drainTimeout": "10m"}) as site:
        yield site


@contextlib.contextmanager
def long_streams(groups, tenant, leaders, *, outlasting):
    """One on each leader. All must end well, and still be running `outlasting` seconds from now."""

    def finish(stream):
        *_, last = stream
        return last.choices[0].finish_reason, time.monotonic()

    # On a slow machine, the whole context would take many minutes.
    began = time.monotonic()
    groups.ask(tenant, "x", url=url(leaders[0]), max_tokens=100)
    tokens = min(int(5 * outlasting * 100 / (time.monotonic() - began)), 4000)
    options = {"model": MODEL, "max_tokens": tokens, "temperature": 0, "stream": True}
    clients = (groups.client(tenant, url=url(leader)) for leader in leaders)
    streams = [client.completions.create(prompt=new_prompt(33), **options) for client in clients]
    with ThreadPoolExecutor() as pool:
        ends, began = [pool.submit(finish, stream) for stream in streams], time.monotonic()
        yield
    for reason, ended in (end.result() for end in ends):
        assert reason == "length"
        assert ended - began > outlasting, "the stream ended too early to show anything"


def test_each_group_passes_verify(groups):
    targets = groups.verify()
    assert {target["name"] for target in targets} == {f"pod/{name(leader)}" for leader, _ in pairs(groups)}
    assert {check["verdict"] for target in targets for check in target["checks"].values()} == {"pass"}
    assert groups.restarts() == {name(pod): 0 for pod in groups.pods()}


def test_the_commands_and_the_dashboard_know_groups(groups, tmp_path):
    (tenant,) = groups.admitted(1)
    miss = groups.ask(tenant, new_prompt())
    status = groups.kvscope("status")
    assert "2/2 groups of 2 pods Ready" in status
    assert all(f"Worker pod {name(worker)}  Ready" in status for _, worker in pairs(groups))
    assert "  2 groups of " in groups.kvscope("top", "--once", "--direct")
    assert "Each of the 2 " in " ".join(groups.kvscope("explain", miss.request_id).split())

    (panel,) = (each for each in DASHBOARD["panels"] if each["title"] == "Groups")
    text = interpolate(panel["targets"][0]["expr"], namespace=groups.kubectl.namespace)
    ready = {name(leader): "1" for leader, _ in pairs(groups)}
    with prometheus(tmp_path, groups.kubectl.kubeconfig) as query:
        eventually(lambda: {each["metric"]["leader"]: each["value"][1] for each in query(text)} == ready)


def test_a_new_adapter_revision_reaches_both_stages_of_each_group(groups):
    (tenant,) = groups.admitted(1)
    commit, prompt = groups.commit(ADAPTER), new_prompt()
    groups.follow(f"adapter/{ADAPTER}", commit)
    for leader, _ in pairs(groups):
        answers = [groups.ask(tenant, prompt, model=ADAPTER, url=url(leader)) for _ in range(2)]
        assert [answer.cached for answer in answers] == [0, 256]
        assert all(a.is_from(groups.resolved_files(f"model/{MODEL}"), groups.files[commit]) for a in answers)


def test_killing_a_worker_pod_restarts_its_group_and_no_other(groups):
    (tenant,), prompt = groups.admitted(1), new_prompt()
    (leader, worker), (other, _) = pairs(groups)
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
    (leader, worker), (_, other_worker) = pairs(groups)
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
        with long_streams(groups, tenant, [leader for leader, _ in pairs(groups)], outlasting=8):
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
