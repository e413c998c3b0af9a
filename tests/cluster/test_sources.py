"""Registries and object stores through the operator, up to what the fetcher is told."""

from kvscope.controllers.gather import decode_child
from kvscope.sandbox.resources import resource, secret
from tests.support.models import tiny_adapter, tiny_model
from tests.support.operator import Operator
from tests.support.stores import S3_KEYS, OciRegistry, S3Server

CHAT = "cachenamespace/chat"


def test_a_model_and_an_image_from_a_registry_and_an_adapter_from_s3(plane, empty_stage, tmp_path_factory):
    stage, folder = empty_stage, tmp_path_factory.mktemp
    with (
        OciRegistry(folder("registry")) as registry,
        S3Server(folder("s3")) as s3,
        Operator(plane.kubeconfig, folder("operator") / "log", plain_http_registries=registry.host),
    ):
        registry.push("org/model:v1", tiny_model(1))
        registry.push("org/engine:latest", {"layer": b"one"})
        s3.client.create_bucket(Bucket="loras")
        s3.upload("loras", "support", tiny_adapter(1))
        before = stage.serve(engine={"image": f"{registry.host}/org/engine:latest"}).status(CHAT)
        assert before["engineImage"].startswith(f"{registry.host}/org/engine@sha256:")

        source = {"uri": f"oci://{registry.host}/org/model:v1", "endpoint": f"http://{registry.host}"}
        stage.kubectl.patch("model/base", {"spec": {"source": source}})
        revision = stage.status("model/base", "Resolved")["resolved"]["revision"]
        stage.status(CHAT, "Serving", identity=before["identity"], modelRevision=revision)

        source = {"uri": "s3://loras/support", "endpoint": s3.url, "secretRef": {"name": "s3"}}
        stage.kubectl.apply(
            secret("s3", **S3_KEYS), resource("Adapter", "support", modelRef={"name": "base"}, source=source)
        )
        stage.status("adapter/support", "Serving")
        stage.status("adapter/support", "NotVersioned", condition="WeakPin")
        (stored,) = stage.kubectl.get("secrets", "-l=kvscope.dev/watch=bundle")["items"]
        model, adapter = decode_child(stored).bundles.fetch.downloads
        assert model.artifact.uri.startswith(f"oci://{registry.host}/org/model@sha256:")
        assert (model.access.secret, adapter.access.secret) == ({}, S3_KEYS)

        registry.push("org/engine:latest", {"layer": b"two"})
        stage.annotate(CHAT, "reconcile", "now")
        assert stage.status(CHAT, "Serving", version=2)["lastRoll"]["cause"] == "engine.image changed"

        stage.kubectl.patch("adapter/support", {"spec": {"source": {"endpoint": "http://localhost:1"}}})
        assert "localhost:1" in stage.status("adapter/support", "EndpointNotAllowed")["message"]
