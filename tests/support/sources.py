"""Short ways to resolve and fetch in tests."""

import sys
import threading
from contextlib import contextmanager

import pytest

from kvscope.sandbox.processes import Process
from kvscope.sources.protocol import SourceError, SourceRequest
from kvscope.sources.resolve import resolve_here
from kvscope_runtime.contract import pod
from kvscope_runtime.contract.artifacts import Access, Download, FetchFailure, FetchPlan
from kvscope_runtime.fetch.store import Store
from tests.support.models import tiny_model

EXTRAS = {"extra/words.jsonl": b"[]"}
NESTED = {
    **tiny_model(1),
    **{f"models/small/{name}": data for name, data in (tiny_model() | EXTRAS).items()},
    "models/smaller/config.json": b"{}",
}
"""`tiny_model()` in the folder `models/small`, below another model."""


def resolved(uri, *, previous=None, role="model", secret=None, ca=None, **fields):
    request = SourceRequest(uri=uri, role=role, access=Access(secret=secret or {}, ca=ca), **fields)
    return resolve_here(request, previous=previous)


@contextmanager
def fails(reason, match=None):
    with pytest.raises(SourceError, match=match) as caught:
        yield caught
    assert caught.value.reason == reason, caught.value.message


def on_hub(hub, name, files, *, role="model"):
    """Commits the files, and returns their download."""
    hub.commit(name, files)
    return Download(role=role, artifact=resolved(f"hf://{name}", endpoint=hub.url, role=role))


def file_requests(hub, name):
    return [request for request in hub.requests if request.path.endswith(f"/{name}")]


def fetched(root, artifact, *, secret=None, ca=None):
    """Fills a store in this process, and returns what it then has."""
    download = Download(role="model", artifact=artifact, access=Access(secret=secret or {}, ca=ca))
    Store(root, holder=None).fill(download, stop=threading.Event())
    return stored(root, artifact)


def stored(root, artifact):
    folder = pod.artifact_dir(root, artifact.digest)
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class FetcherPod:
    """The volumes and variables of a fetcher container."""

    def __init__(self, folder, *, store=None, holder=None):
        self.folder = folder
        self.store = store or folder / "store"
        self.state = folder / "state"
        self.plan_file = folder / "bundle" / pod.FETCH_KEY
        self.plan_file.parent.mkdir(parents=True)
        self.env = {
            "HOME": str(folder),
            "AWS_EC2_METADATA_DISABLED": "true",
            pod.ENV_BUNDLE_DIR: str(self.plan_file.parent),
            pod.ENV_STORE_DIR: str(self.store),
            pod.ENV_STATE_DIR: str(self.state),
            **({pod.ENV_STORE_HOLDER: holder} if holder else {}),
        }

    def plan(self, *downloads, **fields):
        draft = self.plan_file.with_name("draft")
        draft.write_bytes(FetchPlan(serial=1, downloads=downloads, **fields).pack())
        draft.replace(self.plan_file)

    def start(self, *flags, under=()):
        command = [*under, sys.executable, "-m", pod.FETCHER_MODULE, *flags]
        return Process(command, log=self.folder / "fetcher.log", env=self.env)

    def has(self, download):
        return pod.artifact_dir(self.store, download.artifact.digest).exists()

    def failure(self, download):
        try:
            text = pod.failure_file(self.state, download.artifact.digest).read_text()
        except FileNotFoundError:
            return None
        return FetchFailure.model_validate_json(text)
