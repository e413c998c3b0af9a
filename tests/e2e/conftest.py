import os

import pytest

from kvscope.sandbox.engine import engine_python
from kvscope.sandbox.hub import Hub
from kvscope.sandbox.resources import resource
from kvscope.sandbox.sandbox import Sandbox
from tests.e2e.site import ADAPTER, CACHE, MODEL, START_TIMEOUT, Site
from tests.support.cluster import Cluster


def pytest_configure(config):
    # The client deprecates completions, but only they let a test choose every token of a prompt.
    config.addinivalue_line("filterwarnings", "ignore:deprecated:DeprecationWarning:openai.*")


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    if "KVSCOPE_E2E_KUBECONFIG" in os.environ:
        yield Cluster.from_environment()
        return
    engine_python()
    sandbox = Sandbox(tmp_path_factory.mktemp("sandbox"))
    sandbox.up()
    yield Cluster(sandbox.kubectl)
    sandbox.down()


@pytest.fixture(scope="package")
def site(cluster):
    """Serving with one pod. A test may roll it to a new version, and leaves it serving with one pod."""
    with Hub(cluster.host) as hub, cluster.namespace("serving") as kubectl:
        site = Site(cluster, kubectl, hub)
        site.commit(MODEL)
        site.commit(ADAPTER)
        kubectl.apply(
            site.cache_namespace(),
            resource(
                "Adapter", ADAPTER, modelRef={"name": MODEL}, source=site.source(ADAPTER), interval="1h"
            ),
            resource("Model", MODEL, source=site.source(MODEL), interval="1h"),
        )
        kubectl.wait_ready(f"cachenamespace/{CACHE}", f"adapter/{ADAPTER}", timeout=START_TIMEOUT)
        site.settle(version=1)
        yield site
