import pytest

from tests.support.simulation import Simulation


@pytest.fixture
def sim():
    return Simulation()
