"""A real API server with the chart installed, and pods that run no engine."""

import pytest

from kvscope.sandbox.control_plane import ControlPlane
from tests.install.release import Release
from tests.support.stage import Stage
from tests.support.stand_in import StandIn


@pytest.fixture(scope="package")
def release(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("install")) as plane:
        release = Release(plane).install()
        plane.kubectl("wait", "--for=condition=Established", "--timeout=120s", "crd", "--all")
        yield release


@pytest.fixture(scope="module")
def stand_in(release):
    with StandIn(release.plane) as stand_in:
        yield stand_in


@pytest.fixture
def stage(release, hub, stand_in):
    stage = Stage(release.plane.kubectl, hub, stand_in)
    yield stage
    stage.close()
