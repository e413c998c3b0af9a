"""One engine serves most of these tests. Each applies a bundle of its own, and so starts cold."""

import pytest

from tests.support import bundles, kv_probe
from tests.support.engine import LORA, EnginePod
from tests.support.models import CHAT_TEMPLATE

DATED_TEMPLATE = "{{ 'Today is ' + strftime_now('%Y-%m-%d') + '.' }}" + CHAT_TEMPLATE
TOOL_CALLING = {"enable-auto-tool-choice": True, "tool-call-parser": "hermes"}


@pytest.fixture(scope="session")
def shared_pod(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pod")
    flags = LORA | TOOL_CALLING | kv_probe.FLAGS
    with EnginePod(folder, flags=flags, chat_template=DATED_TEMPLATE) as pod:
        yield pod


@pytest.fixture
def pod(shared_pod):
    shared_pod.apply(**bundles.private("a", "b"))
    yield shared_pod
    assert shared_pod.metric("kvscope_owner_mismatches_total") == 0
