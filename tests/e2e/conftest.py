import os

import pytest

from kvscope.sandbox.engine import engine_python
from kvscope.sandbox.sandbox import Sandbox
from tests.e2e.site import serving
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
    with serving(cluster, "serving") as site:
        yield site
