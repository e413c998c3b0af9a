"""Fixtures that several kinds of test share."""

import os

import pytest
from hypothesis import settings

from kvscope.sandbox.control_plane import ControlPlane
from kvscope.sandbox.hub import Hub

# These import vLLM; engine/test_inside.py runs them where it is installed.
collect_ignore = ["engine/inside"]

# Otherwise an AWS client without keys asks the cloud's metadata address for some.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# With an older boto3, the upload that follows an empty one stalls for a minute.
os.environ["BOTO_EXPERIMENTAL__NO_EMPTY_CONTINUE"] = "true"

settings.register_profile("kvscope", derandomize=True, deadline=None, database=None)
settings.load_profile("kvscope")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """`make test` runs two lanes. All that starts vLLM is in one, since an engine's start fills a core.

    The tests inside each vLLM go to whichever lane is free first.
    """
    for item in items:
        kind = item.path.relative_to(config.rootpath / "tests").parts[0]
        group = "engine" if kind in ("e2e", "engine") else "control"
        if item.path.name == "test_inside.py":
            group = f"inside-{item.callspec.params['vllm']}"
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    """A real API server and controllers, with no node and no CRDs."""
    with ControlPlane(tmp_path_factory.mktemp("control-plane")) as plane:
        yield plane


@pytest.fixture
def hub():
    with Hub() as hub:
        yield hub
