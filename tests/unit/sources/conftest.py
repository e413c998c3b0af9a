import hashlib

import pytest

from kvscope_runtime.contract.files import File, content_digest
from tests.support.models import tiny_model
from tests.support.stores import Certificate


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return Certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="session")
def model_digest():
    """What every source must make of `tiny_model()`."""
    return content_digest(
        File(path=path, size=len(content), sha256=hashlib.sha256(content).hexdigest())
        for path, content in tiny_model().items()
    )
