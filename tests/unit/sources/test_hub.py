import hashlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvscope.sandbox.hub import Hub, HubReply
from kvscope_runtime.contract.files import MAX_FILES
from tests.support.models import tiny_adapter, tiny_model
from tests.support.sources import fails, fetched, file_requests, resolved

MODEL = tiny_model()
URI = "hf://org/model@main"


@pytest.fixture
def commit(hub):
    return hub.commit("org/model", {**MODEL, "README.md": b"hello", "onnx/config.json": b"{}"})


def test_an_alias_is_pinned_to_true_hashes_without_reading_weights(hub, commit):
    hub.page_size = 2
    artifact = resolved(URI, endpoint=hub.url + "/")
    assert (artifact.uri, artifact.revision) == (f"hf://org/model@{commit}", f"main@{commit}")
    assert {file.path: file.sha256 for file in artifact.files} == {
        path: hashlib.sha256(content).hexdigest() for path, content in MODEL.items()
    }
    assert not file_requests(hub, "model.safetensors")


def test_polling_an_unchanged_source_costs_one_request(hub, commit):
    first = resolved(URI, endpoint=hub.url)
    hub.requests.clear()
    assert resolved(URI, endpoint=hub.url, previous=first) == first
    assert len(hub.requests) == 1


def test_a_readme_commit_keeps_the_digest_and_reads_no_file(hub, commit):
    first = resolved(URI, endpoint=hub.url)
    hub.commit("org/model", {"README.md": b"edited"})
    hub.requests.clear()
    second = resolved(URI, endpoint=hub.url, previous=first)
    assert second.digest == first.digest
    assert second.revision != first.revision
    assert not [request for request in hub.requests if "/resolve/" in request.path]


@pytest.mark.parametrize("path", MODEL)
def test_every_selected_file_changes_the_digest(hub, commit, path):
    first = resolved(URI, endpoint=hub.url)
    hub.commit("org/model", {path: MODEL[path][::-1]})
    assert resolved(URI, endpoint=hub.url, previous=first).digest != first.digest


def test_a_branch_that_moves_does_not_change_what_is_fetched(hub, commit, tmp_path):
    artifact = resolved(URI, endpoint=hub.url)
    hub.commit("org/model", tiny_model(1))
    assert fetched(tmp_path, artifact) == MODEL


def test_a_branch_may_have_slashes(hub, commit):
    hub.repository("org/model").branches["refs/pr/1"] = commit
    assert resolved("hf://org/model@refs/pr/1", endpoint=hub.url).revision == f"refs/pr/1@{commit}"


def test_a_pinned_digest_refuses_other_content_also_when_nothing_moved(hub, commit):
    first = resolved(URI, endpoint=hub.url)
    assert resolved(URI, endpoint=hub.url, digest=first.digest) == first
    with fails("DigestMismatch", first.digest):
        resolved(URI, endpoint=hub.url, digest="sha256:" + "0" * 64, previous=first)


def test_exclusions_and_roles_select_files(hub, commit):
    def paths(**fields):
        return {file.path for file in resolved(URI, endpoint=hub.url, **fields).files}

    assert paths(exclude=("*.jinja",)) == MODEL.keys() - {"chat_template.jinja"}
    assert paths(role="tokenizer") == MODEL.keys() - {"model.safetensors"}


def test_a_ready_marker_is_awaited_and_is_content_only_if_it_is_selected(hub, commit):
    with fails("UploadNotFinished", "READY"):
        resolved(URI, endpoint=hub.url, ready_marker="READY")
    hub.commit("org/model", {"READY": b""})
    for marker in ("READY", "tokenizer.json"):
        assert {
            file.path for file in resolved(URI, endpoint=hub.url, ready_marker=marker).files
        } == MODEL.keys()


def index(*shards):
    return json.dumps({"weight_map": {f"layer{n}": shard for n, shard in enumerate(shards)}}).encode()


@pytest.mark.parametrize(
    ("role", "files", "finding"),
    [
        ("model", {"README.md": b"soon"}, "no config.json"),
        ("model", {"config.json": b"{}", "model.gguf": b"GGUF"}, "no .safetensors"),
        ("model", {**MODEL, "model.safetensors": b""}, "empty model.safetensors"),
        ("model", {"config.json": b"{}", "model-00001-of-00002.safetensors": b"x"}, "1 of the 2 shards"),
        ("model", {**MODEL, "model.safetensors.index.json": index("b.safetensors")}, "lacks 'b.safetensors'"),
        ("model", {**MODEL, "model.safetensors.index.json": index("../model.safetensors")}, "lacks '../"),
        ("model", {**MODEL, "model.safetensors.index.json": b'{"weight_'}, "not an index"),
        ("model", tiny_adapter(), "declare it as an Adapter"),
        ("tokenizer", {"config.json": b"{}"}, "no tokenizer files"),
        (
            "adapter",
            {"adapter_config.json": b"{}", "adapter_model.bin": b"x"},
            "no adapter_model.safetensors",
        ),
    ],
)
def test_partial_content_is_refused(hub, role, files, finding):
    hub.commit("org/model", files)
    with fails("IncompleteContent", finding):
        resolved(URI, endpoint=hub.url, role=role)


def test_an_index_that_would_fill_the_operators_memory_is_not_parsed(hub):
    bloated = b'{"weight_map": {}, "metadata": [' + b"[]," * 600_000 + b"[]]}"
    hub.commit("org/model", {**MODEL, "model.safetensors.index.json": bloated})
    with fails("IncompleteContent", "not an index"):
        resolved(URI, endpoint=hub.url)


@pytest.mark.parametrize("kept", [0, -1], ids=["empty", "partial"])
def test_a_listing_that_comes_short_is_not_taken_for_the_commit(hub, kept):
    def shorten(request, reply):
        return (
            HubReply(body=json.dumps(json.loads(reply.body)[:kept]).encode())
            if "/tree/" in request.path
            else reply
        )

    hub.commit("org/model", MODEL)
    hub.intercept = shorten
    with fails("InvalidResponse", "a listing that lacks"):
        resolved(URI, endpoint=hub.url)


def test_whole_shards_are_accepted(hub):
    shards = {f"model-0000{n}-of-00002.safetensors": bytes([n]) for n in (1, 2)}
    hub.commit("org/model", {"config.json": b"{}", "model.safetensors.index.json": index(*shards), **shards})
    assert len(resolved(URI, endpoint=hub.url).files) == 4


def test_too_many_files_are_refused_before_any_is_read(hub):
    hub.page_size = 1000
    hub.commit("org/model", MODEL | {f"{n}.json": b"{}" for n in range(MAX_FILES)})
    with fails("TooManyFiles"):
        resolved(URI, endpoint=hub.url)
    assert not file_requests(hub, "0.json")


@pytest.mark.parametrize(
    "name", ["1_x/../../evil.json", "a\\b.json", "new\nline.json", "1_x//y.json", "x" * 300 + ".json"]
)
def test_a_file_name_cannot_leave_the_folder(hub, name):
    hub.commit("org/model", {**MODEL, name: b"{}"})
    with fails("InvalidContent", "rename or exclude"):
        resolved(URI, endpoint=hub.url)


@pytest.mark.parametrize("secret", [{"token": "s3cret"}, {"HF_TOKEN": "\ufeffs3cret\r\n"}])
def test_a_token_opens_a_private_repository(hub, commit, tmp_path, secret):
    hub.repository("org/model").token = "s3cret"
    assert fetched(tmp_path, resolved(URI, endpoint=hub.url, secret=secret), secret=secret) == MODEL


def test_refusals_say_what_to_do_and_hold_no_token(hub, commit, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "s3cret")
    with fails("NotFound", "check its name and revision"):
        resolved("hf://org/model@gone", endpoint=hub.url)
    hub.repository("org/model").token = "s3cret"
    with fails("AccessDenied", "add a secretRef"):  # The operator's own token is not lent.
        resolved(URI, endpoint=hub.url)
    for reason, secret in [
        ("AccessDenied", {"token": "wrong-one"}),
        ("InvalidSecret", {"token": "wrong-one\nX-Other: 1"}),
        ("InvalidSecret", {"tokne": "wrong-one"}),
    ]:
        with fails(reason) as caught:
            resolved(URI, endpoint=hub.url, secret=secret)
        assert "wrong-one" not in caught.value.message
        assert "Secret" in caught.value.message


def test_a_gated_repository_is_named_as_such(hub, commit):
    weights = hashlib.sha256(MODEL["model.safetensors"]).hexdigest().encode()
    hub.intercept = lambda _, reply: HubReply(200, reply.headers, reply.body.replace(weights, b"*" * 64))
    with fails("AccessDenied", "gated"):
        resolved(URI, endpoint=hub.url)


def test_a_token_follows_neither_a_redirect_nor_a_link_to_another_origin(hub, commit, tmp_path):
    def send_elsewhere(request, reply):
        if "/resolve/" in request.path:
            return HubReply(302, {"Location": other.url + request.path, "Set-Cookie": "session=s3cret"})
        if "Link" in reply.headers:
            reply.headers["Link"] = reply.headers["Link"].replace(hub.url, other.url)
        return reply

    with Hub() as other:
        other.repositories, hub.intercept, hub.page_size = hub.repositories, send_elsewhere, 2
        secret = {"token": "s3cret"}
        assert fetched(tmp_path, resolved(URI, endpoint=hub.url, secret=secret), secret=secret) == MODEL
    assert all(request.headers["authorization"] == "Bearer s3cret" for request in hub.requests)
    assert any("/tree/" in request.path for request in other.requests)
    assert "s3cret" not in str(other.requests)


def test_sources_resolved_at_once_keep_their_own_tokens(hub):
    for n in range(8):
        hub.commit(f"org/m{n}", MODEL)
        hub.repository(f"org/m{n}").token = f"t{n}"
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(
            lambda n: resolved(f"hf://org/m{n}", endpoint=hub.url, secret={"token": f"t{n}"}), range(8)
        )
        assert len({artifact.digest for artifact in results}) == 1


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "17"}, 17),
        ({"RateLimit": '"api";r=0;t=55'}, 55),
        ({"Retry-After": "Wed, 21 Oct 2099 07:28:00 GMT"}, 3600),
        ({"Retry-After": "soon"}, None),
    ],
)
def test_a_rate_limit_is_passed_on_and_not_slept_through(hub, commit, headers, seconds):
    hub.intercept = lambda request, reply: HubReply(429, headers) if "/tree/" in request.path else reply
    with fails("RateLimited") as caught:
        resolved(URI, endpoint=hub.url)
    assert caught.value.retry_after == seconds
    assert len(hub.requests) == 2


def test_a_silent_hub_times_out(hub, commit):
    release = threading.Event()
    hub.intercept = lambda _, reply: (release.wait(60), reply)[1]
    with fails("Timeout", "0.2 s"):
        resolved(URI, endpoint=hub.url, timeout=0.2)
    release.set()


def test_a_closed_port_is_unreachable():
    with socket.socket() as reserved, fails("SourceUnreachable"):
        reserved.bind(("127.0.0.1", 0))
        resolved(URI, endpoint=f"http://127.0.0.1:{reserved.getsockname()[1]}")


@pytest.mark.parametrize("body", [b"<html>sign in</html>", b"[]", b'{"id": "x", "sha": "../x"}', b"null"])
def test_a_server_that_is_no_hub_is_named_as_such(hub, body):
    hub.intercept = lambda *_: HubReply(200, body=body)
    with fails("InvalidResponse", "check the endpoint"):
        resolved(URI, endpoint=hub.url)


def test_an_endpoint_outside_the_list_is_never_contacted(hub, commit):
    with fails("EndpointNotAllowed") as caught:
        resolved(URI, endpoint=hub.url, allowed_endpoints=("hub.example.com",))
    assert caught.value.stalled
    assert not hub.requests
    assert resolved(URI, endpoint=hub.url, allowed_endpoints=("127.0.0.1:*",)).files
