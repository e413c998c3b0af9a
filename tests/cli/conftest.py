"""The command line against a real API server and the real operator, with pods that run no engine."""

import dataclasses

import pytest

from kvscope.sandbox.hub import Hub
from kvscope.sandbox.resources import policy, resource
from tests.cluster.conftest import plane, stand_in
from tests.support.cli import Plugin
from tests.support.models import tiny_adapter
from tests.support.operator import Operator
from tests.support.stage import Stage

__all__ = ["plane", "stand_in"]


@pytest.fixture(autouse=True)
def _only_local_sources(monkeypatch):
    monkeypatch.setenv("KVSCOPE_ALLOWED_ENDPOINTS", "127.0.0.1:*")


@pytest.fixture(scope="package")
def operator(plane, tmp_path_factory):
    with Operator(plane.kubeconfig, tmp_path_factory.mktemp("operator") / "operator.log") as operator:
        yield operator


@pytest.fixture(scope="module")
def stage(operator, plane, stand_in):
    """Two pods and an adapter. Tenants a and b are a group; c and d are each alone. `files` declare it."""
    with Hub() as hub:
        stage = Stage(plane.kubectl, hub, stand_in)
        hub.commit("org/support", tiny_adapter(1))
        stage.files = [
            *stage.manifests("a", "b", "c", "d", replicas=2),
            policy("pair", cache="chat", tenants=["a", "b"], scope="Group", priority=1),
            resource("Adapter", "support", modelRef={"name": "base"}, source=stage.source("support")),
        ]
        stage.files[0]["spec"]["interval"] = "1h"
        stage.kubectl.apply(*stage.files)
        stage.status("cachenamespace/chat", "Serving")
        stage.kubectl("wait", "--for=condition=Ready", "--timeout=120s", "tenants,kvsp,adapters", "--all")
        yield stage
        stage.close()


@pytest.fixture
def cli(stage):
    return Plugin(stage.kubectl)


@pytest.fixture
def cli_as(stage, plane, tmp_path):
    """The plugin for a user who has only these verbs on these resources."""

    def make(name, *, verbs, resources):
        kubectl = stage.kubectl
        kubectl("create", "serviceaccount", name)
        kubectl("create", "role", name, f"--verb={verbs}", f"--resource={resources}")
        kubectl("create", "rolebinding", name, f"--role={name}", f"--serviceaccount={stage.namespace}:{name}")
        config = plane.write_kubeconfig(tmp_path / name, token=kubectl("create", "token", name).strip())
        return Plugin(dataclasses.replace(kubectl, kubeconfig=config))

    return make
