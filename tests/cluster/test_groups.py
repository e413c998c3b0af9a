"""Groups under Kubernetes' own controllers, with pods that run no engine."""

import json

import pytest

from kvscope.api import names
from tests.support.cli import Plugin
from tests.support.models import tiny_model
from tests.support.waiting import eventually


def versions_by_group(stage):
    groups = {}
    for pod in stage.kubectl.get("pods")["items"]:
        labels = pod["metadata"]["labels"]
        groups.setdefault(labels.get(names.POD_GROUP), []).append(labels[names.IDENTITY])
    groups.pop(None, None)  # A leader that the operator has yet to see.
    return list(groups.values())


def test_replicas_and_the_scale_subresource_count_groups_and_a_roll_mixes_no_versions(stage):
    stage.serve("a", replicas=2, engine={"nodes": 2, "pipelineParallelSize": 2})
    eventually(lambda: [*map(len, versions_by_group(stage))] == [2, 2])
    old = versions_by_group(stage)[0][0]
    text = Plugin(stage.kubectl)("status").stdout
    assert ("2/2 groups of 2 pods Ready" in text, text.count("Worker pod")) == (True, 2)

    stage.kubectl("scale", "cachenamespace/chat", "--replicas=1")
    stage.status("cachenamespace/chat", "Serving", replicas=1)
    scale = json.loads(stage.kubectl("get", "cachenamespace/chat", "--subresource=scale", "-o=json"))[
        "status"
    ]
    eventually(
        lambda: len(stage.kubectl.get("pods", "-l", scale["selector"])["items"]) == scale["replicas"] == 1
    )

    def has_rolled():
        groups = versions_by_group(stage)
        if any(len(set(versions)) > 1 for versions in groups):
            pytest.fail(f"versions mix: {groups}")
        return [*map(len, groups)] == [2] and old not in groups[0]

    stage.hub.commit("org/base", tiny_model(2))
    eventually(has_rolled)
    eventually(lambda: len(stage.kubectl.get("statefulsets,networkpolicies")["items"]) == 2)


@pytest.mark.parametrize(
    ("engine", "cause"),
    [({"nodes": 2}, "nodes must divide"), ({"nodes": 2, "dataParallelSize": 3}, "holds whole ranks")],
)
def test_the_api_server_refuses_a_shape_that_does_not_divide(empty_stage, engine, cause):
    with pytest.raises(Exception, match=cause):
        empty_stage.kubectl.apply(empty_stage.manifests(engine=engine)[1])
    empty_stage.kubectl.apply(empty_stage.manifests(engine={"nodes": 2, "dataParallelSize": 4})[1])
