"""The operator on a real API server, with pods that run no engine."""

import pytest

from kvscope.api.crds import crds
from kvscope.sandbox.control_plane import ControlPlane
from tests.support.operator import NAMESPACE, Operator
from tests.support.stage import Stage
from tests.support.stand_in import StandIn


@pytest.fixture(scope="package")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        plane.kubectl.install_crds(crds())
        plane.kubectl("create", "namespace", NAMESPACE)
        yield plane


@pytest.fixture(scope="package")
def stand_in(plane):
    with StandIn(plane) as stand_in:
        yield stand_in


@pytest.fixture(scope="module")
def operator(plane, tmp_path_factory):
    with Operator(plane.kubeconfig, tmp_path_factory.mktemp("operator") / "operator.log") as operator:
        yield operator
    assert "Traceback" not in operator.log.read_text()


@pytest.fixture
def empty_stage(plane, hub, stand_in):
    """For tests that run an operator of their own."""
    stage = Stage(plane.kubectl, hub, stand_in)
    yield stage
    stage.close()


@pytest.fixture
def stage(operator, empty_stage):
    return empty_stage
