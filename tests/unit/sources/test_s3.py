import base64
import hashlib
import io
import secrets
import subprocess
import sys

import pytest
from boto3.s3.transfer import TransferConfig

from kvscope.sources import resolve as resolution
from kvscope.sources import s3 as s3_source
from kvscope.sources import snapshot
from kvscope.sources.job import ENV_JOB_INPUT, JobInput, parse_result
from kvscope.sources.protocol import SourceRequest
from kvscope_runtime.contract.artifacts import Access
from kvscope_runtime.contract.pod import artifact_dir
from tests.support.models import tiny_model
from tests.support.sources import EXTRAS, NESTED, fails, fetched, resolved
from tests.support.stores import S3_KEYS, S3Server, web_server
from tests.support.waiting import eventually

MODEL = tiny_model()
NEW_WEIGHTS = {"model.safetensors": tiny_model(1)["model.safetensors"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        for bucket in ("plain", "versioned"):
            server.client.create_bucket(Bucket=bucket)
        server.client.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
        yield server


class Prefix:
    def __init__(self, server, bucket):
        self.server, self.bucket, self.name = server, bucket, f"models/{secrets.token_hex(4)}"
        self.uri = f"s3://{bucket}/{self.name}"
        self.upload(MODEL)

    def upload(self, files, **options):
        self.server.upload(self.bucket, self.name, files, **options)

    def resolve(self, **fields):
        return resolved(self.uri, **{"endpoint": self.server.url, "secret": S3_KEYS} | fields)


@pytest.fixture
def plain(server):
    return Prefix(server, "plain")


@pytest.fixture
def versioned(server):
    return Prefix(server, "versioned")


@pytest.fixture
def hashed(monkeypatch):
    """The paths that resolution reads in full."""
    paths, real = [], snapshot._hash
    monkeypatch.setattr(
        snapshot, "_hash", lambda source, entry: paths.append(entry.path) or real(source, entry)
    )
    return paths


def test_a_prefix_is_paged_and_ends_at_its_slash(server, versioned, model_digest, monkeypatch):
    monkeypatch.setattr(s3_source, "PAGE_SIZE", 2)
    server.upload("versioned", f"{versioned.name}-old", {"other.json": b"{}"})
    versioned.upload({"checkpoint-5/model.safetensors": b"x"})
    artifact = versioned.resolve()
    assert (artifact.digest, artifact.revision, artifact.warning) == (model_digest, model_digest, None)


def test_version_ids_outlive_an_overwrite(versioned, tmp_path):
    artifact = versioned.resolve()
    versioned.upload(NEW_WEIGHTS)
    assert fetched(tmp_path, artifact, secret=S3_KEYS) == MODEL


def test_without_versions_there_is_a_warning_and_an_overwrite_is_never_served(plain, tmp_path):
    artifact = plain.resolve()
    assert "versioning" in artifact.warning
    plain.upload(NEW_WEIGHTS)
    with fails("ContentMismatch", "model.safetensors"):
        fetched(tmp_path, artifact, secret=S3_KEYS)
    assert not artifact_dir(tmp_path, artifact.digest).exists()
    assert fetched(tmp_path, plain.resolve(previous=artifact), secret=S3_KEYS) == MODEL | NEW_WEIGHTS


@pytest.mark.parametrize("bucket", ["plain", "versioned"])
def test_only_changed_objects_are_read(server, bucket, hashed):
    prefix = Prefix(server, bucket)
    first = prefix.resolve()
    hashed.clear()
    assert prefix.resolve(previous=first) == first
    prefix.upload(NEW_WEIGHTS)
    assert prefix.resolve(previous=first).digest != first.digest
    assert hashed == ["model.safetensors"]


def test_content_that_is_refused_for_its_digest_is_hashed_only_once(plain, hashed):
    for _ in range(2):
        with fails("DigestMismatch"):
            plain.resolve(digest="sha256:" + "0" * 64)
    assert sorted(hashed) == sorted(MODEL)


def test_an_etag_is_no_digest(server, plain, model_digest):
    first, key = plain.resolve(), f"{plain.name}/model.safetensors"
    in_parts = TransferConfig(multipart_threshold=1)
    checksum = {"ChecksumAlgorithm": "SHA256"}
    server.client.upload_fileobj(
        io.BytesIO(MODEL["model.safetensors"]), "plain", key, checksum, Config=in_parts
    )
    second = plain.resolve(previous=first)
    assert second.files != first.files
    assert second.digest == model_digest


@pytest.mark.parametrize("kind", ["FULL_OBJECT", "COMPOSITE"])
def test_only_a_sha256_of_the_whole_object_saves_the_download(plain, hashed, model_digest, monkeypatch, kind):
    """SeaweedFS keeps no checksums, so they are added to its answers as Amazon S3 gives them."""
    real = s3_source._whole_sha256
    sums = {
        len(data): hashlib.sha256(data if kind == "FULL_OBJECT" else b"").digest() for data in MODEL.values()
    }

    def with_checksum(head):
        checksum = base64.b64encode(sums[head["ContentLength"]]).decode()
        return real(head | {"ChecksumSHA256": checksum, "ChecksumType": kind})

    monkeypatch.setattr(s3_source, "_whole_sha256", with_checksum)
    assert plain.resolve().digest == model_digest
    assert len(hashed) == (0 if kind == "FULL_OBJECT" else len(MODEL))


def test_a_fetch_resumes_by_range(versioned, tmp_path):
    artifact = versioned.resolve()
    partial = tmp_path / "partial" / artifact_dir(tmp_path, artifact.digest).name
    partial.mkdir(parents=True)
    (partial / "model.safetensors").write_bytes(MODEL["model.safetensors"][:1000])
    assert fetched(tmp_path, artifact, secret=S3_KEYS) == MODEL


def test_last_nights_marker_does_not_vouch_for_tonights_upload(plain):
    plain.upload({"READY": b""})
    first = plain.resolve(ready_marker="READY")

    def is_refused():  # S3 keeps whole seconds, so the upload is repeated until it is later than the marker.
        plain.upload(NEW_WEIGHTS)
        try:
            plain.resolve(ready_marker="READY", previous=first)
        except resolution.SourceError as error:
            return error.reason == "UploadNotFinished"

    eventually(is_refused)
    plain.upload({"READY": b""})
    assert plain.resolve(ready_marker="READY", previous=first).digest != first.digest


def test_an_upload_during_the_hashing_is_noticed(versioned, monkeypatch):
    real = snapshot._hash
    monkeypatch.setattr(snapshot, "_hash", lambda *call: versioned.upload(NEW_WEIGHTS) or real(*call))
    with fails("UploadNotFinished", "changed while"):
        versioned.resolve()


def test_a_listing_that_once_comes_short_is_not_taken_for_a_change(plain, monkeypatch):
    first, real = plain.resolve(), s3_source.S3Source._paths
    lost = iter(["tokenizer.json", None])

    def short_once(source):
        missing = next(lost)
        return [path for path in real(source) if path != missing]

    monkeypatch.setattr(s3_source.S3Source, "_paths", short_once)
    with fails("UploadNotFinished"):
        plain.resolve(previous=first)


def test_refusals(server, plain):
    with fails("AccessDenied") as caught:
        plain.resolve(secret=S3_KEYS | {"AWS_SECRET_ACCESS_KEY": "wrong-one"})
    assert "wrong-one" not in caught.value.message
    with fails("InvalidSecret", "AWS_SECRET_ACCESS_KEY"):
        plain.resolve(secret={"accessKey": "a", "secretKey": "b"})
    with fails("NotFound"):
        resolved("s3://no-such-bucket/model", endpoint=server.url, secret=S3_KEYS)
    with fails("IncompleteContent"):
        resolved("s3://plain/nothing-here", endpoint=server.url, secret=S3_KEYS)


def test_a_private_ca(server, plain, tmp_path):
    with fails("CertificateNotTrusted"):
        plain.resolve(endpoint=server.tls_url)
    ca = "\ufeff" + server.certificate.pem.replace("\n", "\r\n")
    assert fetched(tmp_path, plain.resolve(endpoint=server.tls_url, ca=ca), secret=S3_KEYS, ca=ca) == MODEL


def test_slow_down_is_a_rate_limit():
    answer = 503, {"Retry-After": "9"}, b"<Error><Code>SlowDown</Code></Error>"
    with web_server(lambda _: answer) as busy, fails("RateLimited") as caught:
        resolved("s3://bucket/model", endpoint=busy.url, secret=S3_KEYS)
    assert (caught.value.retry_after, len(busy.requests)) == (9, 1)


def test_without_keys_a_job_reads_as_its_pod_and_the_operator_refuses(server, plain, tmp_path, model_digest):
    access = Access(secret={"AWS_REGION": "eu-west-1"})
    request = SourceRequest(uri=plain.uri, role="model", endpoint=server.url, access=access)
    assert resolution.needs_job(request)
    assert not resolution.needs_job(request.model_copy(update={"access": Access(secret=S3_KEYS)}))
    with fails("JobRequired"):
        resolution.resolve(request, previous=None)

    (tmp_path / "input").write_bytes(JobInput(request=request).pack())
    env = {ENV_JOB_INPUT: tmp_path / "input", "HOME": tmp_path, "AWS_EC2_METADATA_DISABLED": "true"}
    command = [sys.executable, "-m", "kvscope.sources.job"]
    assert parse_result(subprocess.check_output(command, env=env | S3_KEYS, text=True)).digest == model_digest
    with fails("AccessDenied"):
        parse_result(subprocess.check_output(command, env=env, text=True))


def test_a_folder_of_a_prefix_with_more_than_the_usual_files(versioned, tmp_path):
    versioned.upload(NESTED)
    artifact = versioned.resolve(sub_path="models/small", include=["extra/"])
    assert fetched(tmp_path, artifact, secret=S3_KEYS) == MODEL | EXTRAS
