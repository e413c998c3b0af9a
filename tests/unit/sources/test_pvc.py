import os

import pytest

from kvscope.api.offload import CLAIM_FOLDER
from kvscope.sources import job, pvc
from kvscope.sources.protocol import SourceRequest
from kvscope_runtime.contract.pod import ENV_CLAIMS_DIR, artifact_dir
from kvscope_runtime.fetch.claim import ClaimReader
from tests.support.models import tiny_model, write_files
from tests.support.sources import fails, fetched, resolved, stored
from tests.support.waiting import eventually

MODEL = tiny_model()
NEW_WEIGHTS = tiny_model(1)["model.safetensors"]
URI = "pvc://models/llama"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(ENV_CLAIMS_DIR, str(tmp_path / "claims"))
    return write_files(tmp_path / "claims/models/llama", {**MODEL, "checkpoint-1/config.json": b"{}"})


def test_a_job_reports_the_digest_or_the_cause_through_its_log(folder, model_digest):
    def log(uri):
        return "a warning\r\n" + job.run(job.JobInput(request=SourceRequest(uri=uri, role="model"))) + "\r\n"

    assert job.parse_result(log(URI)).digest == model_digest
    with fails("NotFound", "pvc://models/gone"):
        job.parse_result(log("pvc://models/gone"))
    with fails("ClaimNotMounted"):
        job.parse_result(log("pvc://other"))
    for broken in ("", "Traceback", log(URI)[:-30]):
        with fails("JobFailed"):
            job.parse_result(broken)


def test_a_disk_tier_on_the_same_claim_is_no_part_of_a_model(folder):
    root = write_files(folder.parent / "../alone", {**MODEL, "extra/a": b"a"})
    before = resolved("pvc://alone", include=["*"])
    write_files(root, {f"{CLAIM_FOLDER}/llm.chat/block": b"state"})
    assert "extra/a" in [file.path for file in before.files]
    assert resolved("pvc://alone", include=["*"]).digest == before.digest


def test_a_file_overwritten_in_place_is_never_served_under_the_old_identity(folder, tmp_path):
    artifact = resolved(URI)
    assert fetched(tmp_path / "running", artifact) == MODEL
    (folder / "model.safetensors").write_bytes(NEW_WEIGHTS)
    assert stored(tmp_path / "running", artifact) == MODEL
    with fails("ContentMismatch"):
        fetched(tmp_path / "new", artifact)
    assert not artifact_dir(tmp_path / "new", artifact.digest).exists()
    assert resolved(URI, previous=artifact).digest != artifact.digest


def test_unchanged_files_are_not_read_and_a_restored_mtime_hides_nothing(folder, monkeypatch):
    monkeypatch.setattr(pvc, "TIMESTAMP_GRAIN", 0.1)
    first = eventually(
        lambda: (artifact := resolved(URI)) and all(f.ref for f in artifact.files) and artifact
    )
    read, real = set(), ClaimReader.read
    monkeypatch.setattr(
        ClaimReader, "read", lambda self, file, at: read.add(file.path) or real(self, file, at)
    )
    assert resolved(URI, previous=first) == first
    assert not read

    weights = folder / "model.safetensors"
    before = weights.stat()
    weights.write_bytes(NEW_WEIGHTS)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert resolved(URI, previous=first).digest != first.digest
    assert read == {"model.safetensors"}


@pytest.mark.parametrize(
    ("content", "finding"),
    [
        (MODEL["model.safetensors"][:-1], "whose header says"),
        (MODEL["model.safetensors"][:40], "header cannot be read"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<html>not found</html>", "not in the safetensors format"),
    ],
    ids=["data", "header", "pointer", "other"],
)
def test_a_half_copied_file_is_refused(folder, content, finding):
    (folder / "model.safetensors").write_bytes(content)
    with fails("IncompleteContent", finding):
        resolved(URI)


def test_a_marker_must_be_written_last(folder, model_digest):
    marker = write_files(folder, {".upload/done": b""}) / ".upload/done"
    assert resolved(URI, ready_marker=".upload/done").digest == model_digest
    os.utime(marker, (1, 1))
    with fails("UploadNotFinished", "newer than"):
        resolved(URI, ready_marker=".upload/done")


def test_links_may_stay_in_the_claim_but_not_leave_it(folder, tmp_path, model_digest):
    config = folder / "config.json"
    config.rename(folder.parent / "blob")
    config.symlink_to("../blob")
    artifact = resolved(URI)
    assert artifact.digest == model_digest

    config.unlink()
    config.symlink_to(write_files(tmp_path / "claims/other", MODEL) / "config.json")
    (folder.parent / "elsewhere").symlink_to("../other")
    for attempt in (
        lambda: resolved(URI),
        lambda: resolved("pvc://models/elsewhere"),
        lambda: fetched(tmp_path / "store", artifact),
    ):
        with fails("InvalidContent", "leaves the claim"):
            attempt()


def test_a_pipe_or_a_loop_does_not_hang_the_job(folder, model_digest):
    os.mkfifo(folder / "pipe.json")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/loop").symlink_to(".")
    assert resolved(URI).digest == model_digest
