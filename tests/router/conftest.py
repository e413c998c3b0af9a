import httpx2
import pytest

from tests.support.router import Network


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as network:
        yield network


@pytest.fixture(scope="package")
def http():
    with httpx2.Client(timeout=60, trust_env=False, limits=httpx2.Limits(max_connections=None)) as client:
        yield client
