"""Artifacts pushed by ORAS to crane's registry. That has no logins or TLS, so a front adds them."""

import base64
import json
from contextlib import contextmanager

import httpx2
import pytest

from kvscope.sources.image import resolve_image
from tests.support.models import tiny_model
from tests.support.sources import EXTRAS, NESTED, fails, fetched, resolved
from tests.support.stores import OciRegistry, web_server

MODEL = tiny_model()
LOGIN = {"username": "ci\n", "password": "s3cret\n"}
BASIC = "Basic " + base64.b64encode(b"ci:s3cret").decode()
INDEX = "application/vnd.oci.image.index.v1+json"


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with OciRegistry(tmp_path_factory.mktemp("registry")) as registry:
        registry.model = registry.push("org/model:v1", {**MODEL, "README.md": b"hello"})
        yield registry


def docker_config(*hosts, password="s3cret"):
    auth = base64.b64encode(f"ci:{password}".encode()).decode()
    return json.dumps({"auths": {host: {"auth": auth} for host in hosts}})


def issue_token(request):
    allowed = request.headers["Authorization"] == BASIC and "org%2Fmodel%3Apull" in request.path
    return (200, {}, {"token": "t0ken"}) if allowed else (401, {}, b"")


@contextmanager
def front(registry, *, certificate=None, realm=None, scheme="Bearer"):
    """Passes a request on to the registry if it brings the token or the login."""

    def answer(request):
        if request.path.startswith("/token"):
            return issue_token(request)
        if request.headers["Authorization"] != ("Bearer t0ken" if scheme == "Bearer" else BASIC):
            challenge = f'{scheme} realm="{realm or server.url}/token",service="a, b"'
            return 401, {"WWW-Authenticate": challenge}, b""
        reply = httpx2.get(
            registry.url + request.path, headers={"Accept": request.headers["Accept"] or "*/*"}
        )
        return reply.status_code, dict(reply.headers), reply.content

    with web_server(answer, certificate=certificate) as server:
        yield server


def push_index(registry, tag, *digests):
    url = f"{registry.url}/v2/org/model/manifests"
    children = []
    for digest, architecture in zip(digests, ("amd64", "arm64"), strict=True):
        child = httpx2.get(f"{url}/{digest}")
        platform = {"os": "linux", "architecture": architecture}
        kind = child.headers["content-type"]
        children.append(
            {"mediaType": kind, "digest": digest, "size": len(child.content), "platform": platform}
        )
    body = {"schemaVersion": 2, "mediaType": INDEX, "manifests": children}
    reply = httpx2.put(f"{url}/{tag}", json=body, headers={"Content-Type": INDEX})
    return reply.raise_for_status().headers["docker-content-digest"]


def image(reference, **options):
    defaults = {"pull_secrets": (), "ca": None, "allowed_endpoints": ("127.0.0.1:*",), "plain_http": ()}
    return resolve_image(reference, timeout=60, **defaults | options)


def test_a_tag_is_pinned_and_fetched_after_it_has_moved(registry, tmp_path, model_digest):
    first = registry.push("org/model:moving", MODEL)
    uri = f"oci://{registry.host}/org/model:moving"
    artifact = resolved(uri, endpoint=registry.url)
    assert (artifact.revision, artifact.digest) == (f"moving@{first}", model_digest)
    registry.push("org/model:moving", tiny_model(1))
    assert resolved(uri, endpoint=registry.url, previous=artifact).digest != artifact.digest
    assert fetched(tmp_path, artifact) == MODEL


def test_an_unknown_tag_is_not_found(registry):
    with fails("NotFound", "org/model"):
        resolved(f"oci://{registry.host}/org/model:gone", endpoint=registry.url)


def test_a_registry_without_tls_must_be_named_so(registry):
    with fails("SourceUnreachable", f"http://{registry.host}"):
        resolved(f"oci://{registry.host}/org/model:v1")


def test_an_index_is_taken_only_when_its_platforms_agree(registry, model_digest):
    same = push_index(registry, "same", registry.model, registry.push("org/model:copy", MODEL))
    artifact = resolved(f"oci://{registry.host}/org/model:same", endpoint=registry.url)
    assert (artifact.revision, artifact.digest) == (f"same@{same}", model_digest)
    push_index(registry, "mixed", registry.model, registry.push("org/model:other", tiny_model(1)))
    with fails("InvalidContent", "manifests differ"):
        resolved(f"oci://{registry.host}/org/model:mixed", endpoint=registry.url)


@pytest.mark.parametrize("scheme", ["Bearer", "Basic"])
@pytest.mark.parametrize("kind", ["login", "docker config"])
def test_a_private_registry_with_its_own_ca(registry, certificate, tmp_path, scheme, kind):
    with front(registry, certificate=certificate, scheme=scheme) as server:
        secret = LOGIN if kind == "login" else {".dockerconfigjson": docker_config(server.host)}
        uri, access = f"oci://{server.host}/org/model:v1", {"secret": secret, "ca": certificate.pem}
        assert fetched(tmp_path, resolved(uri, **access), **access) == MODEL
        with fails("AccessDenied"):
            resolved(uri, ca=certificate.pem)
        with fails("CertificateNotTrusted", "certSecretRef"):
            resolved(uri, secret=secret)
        with fails("InvalidSecret", "PEM"):
            resolved(uri, secret=secret, ca="not a certificate")


def test_a_password_goes_to_another_token_host_only_when_the_secret_names_it(registry):
    with web_server(issue_token) as issuer, front(registry, realm=issuer.url) as server:
        uri = f"oci://{server.host}/org/model:v1"
        with fails("UntrustedTokenRealm", issuer.host):
            resolved(uri, endpoint=server.url, secret=LOGIN)
        assert not issuer.requests
        config = {".dockerconfigjson": docker_config(server.host, issuer.host)}
        for secret in (LOGIN | {"tokenHost": issuer.host}, config):
            assert resolved(uri, endpoint=server.url, secret=secret).revision == f"v1@{registry.model}"


def test_a_mirror_does_not_get_the_login_of_the_registry_behind_it(registry):
    with front(registry) as mirror, fails("AccessDenied"):
        secret = {".dockerconfigjson": docker_config(registry.host)}
        resolved(f"oci://{registry.host}/org/model:v1", endpoint=mirror.url, secret=secret)
    assert not any(request.headers["Authorization"] for request in mirror.requests)


def test_a_manifest_must_hash_to_its_digest():
    with web_server(lambda _: (200, {}, {"layers": []})) as server, fails("InvalidResponse", "does not hash"):
        resolved(f"oci://{server.host}/org/model@sha256:{'0' * 64}", endpoint=server.url)


def test_an_image_tag_becomes_the_digest_of_its_index(registry):
    digest = push_index(registry, "multi", registry.model, registry.model)
    name = f"{registry.host}/org/model"
    assert image(f"{name}:multi", plain_http=[registry.host]) == f"{name}@{digest}"
    with fails("EndpointNotAllowed"):
        image(f"{name}:multi", allowed_endpoints=())


def test_each_matching_pull_secret_is_tried(registry, certificate):
    with front(registry, certificate=certificate) as server:
        name = f"{server.host}/org/model"
        expired, good = (
            docker_config(server.host, password="old"),
            docker_config(f"https://{server.host}/v1/"),
        )
        assert (
            image(f"{name}:v1", pull_secrets=[expired, good], ca=certificate.pem)
            == f"{name}@{registry.model}"
        )
        with fails("AccessDenied"):
            image(f"{name}:v1", pull_secrets=[expired], ca=certificate.pem)


def test_an_image_digest_contacts_nobody():
    with web_server(lambda _: (500, {}, b"")) as server:
        name, digest = f"{server.host}/engine", f"sha256:{'a' * 64}"
        assert image(f"{name}:v1@{digest}", plain_http=[server.host]) == f"{name}@{digest}"
    assert not server.requests


def test_a_registry_that_names_no_digest_has_its_manifest_hashed(registry):
    manifest = httpx2.get(f"{registry.url}/v2/org/model/manifests/v1").content
    with web_server(lambda _: (200, {}, manifest)) as server:
        assert image(f"{server.host}/engine", plain_http=[server.host]).endswith(f"@{registry.model}")


def test_a_folder_of_an_artifact_with_more_than_the_usual_files(registry, tmp_path):
    registry.push("org/nested:v1", NESTED)
    uri = f"oci://{registry.host}/org/nested:v1"
    artifact = resolved(uri, endpoint=registry.url, sub_path="models/small", include=["extra/"])
    assert fetched(tmp_path, artifact) == MODEL | EXTRAS
