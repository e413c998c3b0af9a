"""Models in tar and compressed layers, from a real registry."""

import random
import tarfile
from contextlib import contextmanager

import httpx2
import pytest

from kvscope.sources import oci, unpacking
from tests.support.model_packs import KIT, PACK, digest, layer, model_kit, model_pack, push, tar
from tests.support.models import tiny_adapter, tiny_model
from tests.support.sources import fails, fetched, resolved
from tests.support.stores import OciRegistry, web_server

MODEL = tiny_model()
COMPRESSIONS = ["", "+gzip", "+zstd"]
TAR = f"{KIT}.model.v1.tar"


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with OciRegistry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@contextmanager
def relay(registry, alter=lambda body: body):
    """Counts and alters the blobs on their way. Like some proxies, it ignores ranges."""

    def answer(request):
        reply = httpx2.get(registry.url + request.path, trust_env=False)
        if "/blobs/" not in request.path:
            return reply.status_code, dict(reply.headers), reply.content
        server.blobs.append(request.path.rpartition("/")[2])
        body = alter(reply.content)
        return 200, {"content-length": str(len(reply.content))}, body

    with web_server(answer) as server:
        server.blobs = []
        yield server


def below(folder, files):
    return {f"{folder}/{path}": content for path, content in files.items()}


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize(
    "pack", [model_kit, model_pack, lambda *given: model_pack(*given, form="raw")], ids=["kit", "pack", "raw"]
)
def test_a_packed_model_has_the_digest_of_its_files(registry, tmp_path, model_digest, pack, compression):
    files = MODEL | {"README.md": b"hello", "pytorch_model.bin": b"\x80\x02", f"docs/{'long' * 50}é.md": b""}
    artifact = resolved(push(registry, "org/packed", pack(files, compression)), endpoint=registry.url)
    assert artifact.digest == model_digest
    assert fetched(tmp_path, artifact) == MODEL


def test_a_kits_folder_is_named_by_sub_path_and_the_refusal_says_which(registry, tmp_path):
    uri = push(registry, "org/folder", model_kit(below("models/small", MODEL), "+gzip"))
    with relay(registry) as server:
        with fails("IncompleteContent", "subPath, such as 'models/small'"):
            resolved(uri, endpoint=server.url)
        artifact = resolved(uri, endpoint=server.url, sub_path="models/small")
        assert len(server.blobs) == 1
        assert fetched(tmp_path, artifact) == MODEL
        assert len(server.blobs) == 2


def test_a_folder_that_oras_packs(registry, tmp_path):
    registry.push("org/oras:v1", below("lora", tiny_adapter(1)), paths=["lora"])
    uri = f"oci://{registry.host}/org/oras:v1"
    artifact = resolved(uri, endpoint=registry.url, role="adapter", sub_path="lora")
    assert fetched(tmp_path, artifact) == tiny_adapter(1)


def test_neither_a_restart_nor_a_new_tag_reads_a_known_layer_again(registry, monkeypatch):
    uri = push(registry, "org/again", model_pack(MODEL))
    with relay(registry) as server:
        first = resolved(uri, endpoint=server.url)
        push(registry, "org/again:v2", model_pack(MODEL | {"generation_config.json": b'{"top_k": 7}'}))
        assert resolved(f"{uri}:v2", endpoint=server.url, previous=first).digest != first.digest
        monkeypatch.setattr(oci, "_recent", unpacking.Recent())
        assert resolved(uri, endpoint=server.url, previous=first, recheck=True) == first
        assert len(server.blobs) == len(set(server.blobs)) == len(MODEL) + 1


def test_the_checks_read_the_layer_when_its_listing_is_too_large_to_keep(registry, monkeypatch, model_digest):
    monkeypatch.setattr(unpacking, "_RECENT_BYTES", 0)
    uri = push(registry, "org/forgotten", model_kit(MODEL, "+zstd"))
    assert resolved(uri, endpoint=registry.url).digest == model_digest


def test_datasets_and_layers_of_one_unwanted_file_are_not_read_through(registry, model_digest):
    endless = {"size": 1 << 40}
    unwanted = [
        layer(f"{KIT}.dataset.v1.tar", b"no archive"),
        layer(f"{PACK}.weight.v1.tar", tar({"model.gguf": endless}), "+gzip", path="model.gguf"),
        layer(f"{KIT}.modelpart.v1.tar", tar({"model.onnx": endless})),
    ]
    uri = push(registry, "org/extras", [*model_kit(MODEL), *unwanted])
    assert resolved(uri, endpoint=registry.url).digest == model_digest


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_a_download_that_is_cut_off_goes_on(registry, tmp_path, compression):
    files = MODEL | {"model.safetensors": random.Random(0).randbytes(3 << 20)}
    uri = push(registry, "org/cut", model_pack(files, compression))
    cuts, half = [], 2 << 20
    with relay(registry, lambda body: body[:half] if body[half:] and cuts and cuts.pop() else body) as server:
        cuts[:] = [True]
        artifact = resolved(uri, endpoint=server.url)
        cuts[:] = [True]
        assert fetched(tmp_path, artifact) == files
        assert not cuts


def test_changed_bytes_are_refused_by_the_operator_and_by_the_pod(registry, tmp_path):
    uri = push(registry, "org/changed", model_kit(MODEL))
    config = MODEL["config.json"]
    with relay(registry, lambda body: body.replace(config, config[::-1])) as server:
        with fails("InvalidResponse", "do not hash"):
            resolved(uri, endpoint=server.url)
        artifact = resolved(uri, endpoint=registry.url).model_copy(update={"endpoint": server.url})
        with fails("ContentMismatch", "config.json"):
            fetched(tmp_path, artifact)
    assert not list(tmp_path.glob("artifacts/*"))


def link(kind):
    return {"type": kind, "linkname": "README.md"}


FIRST = {"a.json": b"{}"}
REFUSED = {
    "could leave its folder": layer(TAR, tar(FIRST | {"b/../../c.json": b"{}"})),
    "'/c.json', a name": layer(TAR, tar({"/c.json": b"{}"})),
    "too long": layer(TAR, tar({"n" * 2000: b""})),
    "'soft.json' is a link": layer(TAR, tar({"soft.json": link(tarfile.SYMTYPE)})),
    "'hard.json' is a link": layer(TAR, tar({"hard.json": link(tarfile.LNKTYPE)})),
    "special file": layer(TAR, tar({"pipe.json": {"type": tarfile.FIFOTYPE}})),
    "100 times its size": layer(TAR, tar({"huge.json": {"size": 1 << 40}}), "+gzip"),
    "without compression": layer(TAR, tar(FIRST) + bytes(20 << 20), "+zstd"),
    "unpacks to more": layer(f"{PACK}.weight.v1.raw", bytes(20 << 20), "+zstd", path="zeros.json"),
    "header of more than": layer(TAR, tar({"a.json": {"pax_headers": {"comment": "x" * 100_000}}})),
    "shorter than its files": layer(TAR, tar({"b.json": bytes(5000)})[:2000]),
    "ends inside": layer(TAR, tar({"b.json": bytes(5000)})[:2000], "+gzip"),
    "after its last readable file": layer(TAR, tar(FIRST)[:-1024] + b"x" * 512 + tar({"b.json": b"{}"})),
    "not a valid tar": layer(TAR, b"x" * 2000),
    "not valid gzip": (f"{TAR}+gzip", tar(FIRST), None),
    "not valid zstd": (f"{TAR}+zstd", tar(FIRST), None),
    "unknown compression": (f"{TAR}+lz4", b"x", None),
    "one file name twice": layer(TAR, tar({"config.json": b"{}"})),
}


@pytest.mark.parametrize("finding", REFUSED)
def test_a_bad_layer_is_refused_with_its_cause(registry, finding):
    with fails("InvalidContent", finding):
        resolved(push(registry, "org/bad", [*model_kit(MODEL), REFUSED[finding]]), endpoint=registry.url)


def test_a_link_that_is_not_selected_does_no_harm(registry, model_digest):
    uri = push(registry, "org/link", model_kit(MODEL | {"zz.md": link(tarfile.SYMTYPE)}))
    assert resolved(uri, endpoint=registry.url).digest == model_digest


def test_an_included_pickle_is_seen_inside_a_layer(registry):
    uri = push(registry, "org/pickle", model_kit(MODEL | {"table.dat": b"\x80\x04data"}, "+gzip"))
    with fails("InvalidContent", "is a pickle"):
        resolved(uri, endpoint=registry.url, include=["table.dat"])


@pytest.mark.parametrize(
    ("module", "limit"),
    [(unpacking, "MAX_LISTED"), (oci, "MAX_LISTED"), (oci, "MAX_PACKED_LAYERS"), (oci, "MAX_PACKED_BYTES")],
)
def test_names_layers_and_bytes_are_limited(registry, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 2)
    monkeypatch.setattr(oci, "_recent", unpacking.Recent())
    layers = model_kit(MODEL) if module is unpacking else model_pack(MODEL)
    with fails("TooManyFiles"):
        resolved(push(registry, "org/many", layers), endpoint=registry.url)


def test_a_container_image_is_refused_unread(registry):
    image = layer("application/vnd.oci.image.layer.v1.tar", tar(MODEL), "+gzip")
    with relay(registry) as server, fails("InvalidContent", "container image"):
        resolved(push(registry, "org/image", [image]), endpoint=server.url)
    assert digest(image[1]) not in server.blobs
