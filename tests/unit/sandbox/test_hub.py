"""The local hub, through the real client."""

import hashlib
from pathlib import Path

import httpx2
import pytest
from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError

FILES = {"config.json": b"{}", "model.safetensors": b"0123456789", "onnx/model.onnx": b"x"}


def test_a_moved_branch_leaves_old_commits_readable(hub, tmp_path):
    api = HfApi(endpoint=hub.url, token=False)
    first = hub.commit("org/model", FILES)
    second = hub.commit("org/model", {"config.json": b"[]", "onnx/model.onnx": None})

    def content(revision):
        folder = Path(api.snapshot_download("org/model", revision=revision, cache_dir=tmp_path))
        return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.*")}

    assert api.model_info("org/model").sha == second
    assert content(first) == FILES
    assert content("main") == {"config.json": b"[]", "model.safetensors": b"0123456789"}
    with pytest.raises(RevisionNotFoundError):
        api.model_info("org/model", revision="other")


def test_the_tree_comes_in_pages_with_gits_and_lfss_ids(hub):
    hub.page_size = 1
    hub.commit("org/model", FILES)

    tree = {
        entry.path: entry for entry in HfApi(endpoint=hub.url).list_repo_tree("org/model", recursive=True)
    }

    assert tree.keys() == {*FILES, "onnx"}
    assert len(hub.requests) == 4
    assert tree["config.json"].blob_id == "9e26dfeeb6e641a33dae4961196235bdb965b21b"  # git hash-object
    assert tree["model.safetensors"].lfs.sha256 == hashlib.sha256(b"0123456789").hexdigest()


def test_a_private_repository_needs_its_token(hub):
    commit = hub.commit("org/model", FILES)
    hub.repository("org/model").token = "right"
    api = HfApi(endpoint=hub.url)

    assert api.model_info("org/model", token="right").sha == commit
    with pytest.raises(RepositoryNotFoundError):
        api.model_info("org/model", token=False)
    with pytest.raises(HfHubHTTPError, match="Invalid credentials"):
        api.model_info("org/model", token="wrong")


def test_a_file_on_disk_is_served_by_range(hub, tmp_path):
    (tmp_path / "weights").write_bytes(b"0123456789")
    hub.commit("org/model", {"model.safetensors": tmp_path / "weights"})

    reply = httpx2.get(f"{hub.url}/org/model/resolve/main/model.safetensors", headers={"Range": "bytes=7-"})

    assert (reply.status_code, reply.content, reply.headers["Content-Range"]) == (206, b"789", "bytes 7-9/10")
