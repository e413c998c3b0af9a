from pathlib import Path
from unittest import mock

import pytest

from kvscope_runtime.gate.access.errors import Unfit
from kvscope_runtime.gate.lifecycle.startup import wait_for_content
from kvscope_runtime.gate.sync.store import StoreView
from tests.support.content import listing, version_of

NOWHERE = StoreView(Path("/nonexistent"), Path("/nonexistent"))


def test_files_that_are_not_the_identitys_are_refused():
    version = version_of({"model.safetensors": b"1"})
    other_files = version.model_copy(update={"model": version_of({"model.safetensors": b"2"}).model})
    with pytest.raises(Unfit, match="differ from its identity in: weights"):
        wait_for_content(mock.Mock(), NOWHERE, other_files)


@pytest.mark.parametrize("draft", [None, listing({"model.safetensors": b"2"})])
def test_a_draft_that_is_not_the_identitys_is_refused(draft):
    version = version_of({"model.safetensors": b"1"}, settings={"draft": "sha256:0"})
    with pytest.raises(Unfit, match="differ from its identity in: draft"):
        wait_for_content(mock.Mock(), NOWHERE, version.model_copy(update={"draft": draft}))
