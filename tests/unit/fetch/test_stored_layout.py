"""A shared claim outlives releases, and two releases use it at once. Keep the values here literal."""

import hashlib
import os

import pytest

from kvscope_runtime.contract.artifacts import FetchPlan
from kvscope_runtime.fetch.fetcher import Fetcher
from kvscope_runtime.fetch.store import Store
from tests.support.models import write_files

DIGEST = "241e8f68c6442af94f9cc4adbfa72ffcda68fc7eef82ac5a8570e56f7add09af"
CONFIG = "44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a"
WEIGHTS = "9a129038d9a00aed0cf6a7ea059ca50a813449061ab87848cf1a13eafdf33b2c"
OTHER = "0123456789abcdef" * 4
PLAN = {
    "format": 1,
    "serial": 1,
    "downloads": [
        {
            "role": "model",
            "artifact": {
                "uri": "pvc://not-mounted/model",
                "revision": "old",
                "files": [
                    {"path": "config.json", "size": 2, "sha256": CONFIG},
                    {"path": "model.safetensors", "size": 7, "sha256": WEIGHTS},
                ],
            },
        }
    ],
}
FILES = {
    f"artifacts/{DIGEST}/config.json": b"{}",
    f"artifacts/{DIGEST}/model.safetensors": b"weights",
    f"artifacts/{OTHER}/config.json": b"{}",
    "holds/holder-other-0123456789ab/00112233aabbccdd": f"sha256:{OTHER}".encode(),
    "locks/holds": b"",
}
SEALS = {"config.json": 1142765556, "model.safetensors": 1323113478}


def test_a_store_of_the_first_release_is_used_without_reading_or_fetching(tmp_path, monkeypatch):
    write_files(tmp_path, FILES)
    for name, seal in SEALS.items():
        os.utime(tmp_path / "artifacts" / DIGEST / name, (seal, seal))
    monkeypatch.setattr(hashlib, "file_digest", lambda *_: pytest.fail("a file was hashed"))

    fetcher = Fetcher(Store(tmp_path, holder="chat-1"), None)
    assert fetcher.fill_once(FetchPlan.model_validate(PLAN)) is None
    assert {path: (tmp_path / path).read_bytes() for path in FILES} == FILES
    # The first release's pruning must be able to read this one's hold.
    [hold] = tmp_path.glob("holds/holder-chat-1/*")
    assert hold.read_text() == f"sha256:{DIGEST}"
