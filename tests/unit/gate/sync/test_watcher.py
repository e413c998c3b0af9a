"""The bundle's way in, and the admin port's account of it."""

import gzip
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from prometheus_client import CollectorRegistry

from kvscope_runtime.contract.bundle import PublicPrefix, Version
from kvscope_runtime.contract.identity import identity_digest
from kvscope_runtime.contract.pod import Progress
from kvscope_runtime.gate.http.admin import AdminServer
from kvscope_runtime.gate.state import PodState
from kvscope_runtime.gate.sync.watcher import BundleWatcher
from kvscope_runtime.gate.telemetry.metrics import Metrics
from tests.support import bundles

OTHER_VERSION = Version(number=2, identity={"weights": "other"}, model_revision="", model=())


@pytest.fixture
def pod():
    return PodState(name="chat-0", identity=identity_digest({}))


@pytest.fixture
def mount(pod, tmp_path):
    """Changes the volume as the kubelet does, and lets the watcher look."""
    (tmp_path / "bundle").symlink_to("..data/bundle")
    watcher = BundleWatcher(tmp_path / "bundle", pod)

    def swap(data=None, **fields):
        folder = tmp_path / f"..{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        (folder / "bundle").write_bytes(bundles.bundle(**fields).pack() if data is None else data)
        (tmp_path / "..new").symlink_to(folder)
        (tmp_path / "..new").rename(tmp_path / "..data")
        watcher.poll()

    watcher.poll()
    return swap


@pytest.fixture
def admin(pod):
    registry = CollectorRegistry()
    registry.register(Metrics(pod))
    with AdminServer("127.0.0.1", 0, pod=pod, registry=registry) as server:
        server.start()
        url, token = f"http://127.0.0.1:{server.server_address[1]}", f"Bearer {bundles.CONTROL_TOKEN}"
        with httpx2.Client(
            base_url=url, headers={"Authorization": token}, timeout=60, trust_env=False
        ) as client:
            yield client
        server.shutdown()


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"serial": 4}, "older"),
        ({"serial": 6, "version": OTHER_VERSION}, "for identity"),
        ({"serial": 6, "served_names": []}, "no name"),
        ({"data": b""}, "broken"),
        ({"data": bundles.bundle(serial=6).pack()[:-9]}, "not gzipped JSON"),
        ({"data": gzip.compress(b'{"format": 2, "control_token": "hunter2"}')}, "format"),
        ({"data": gzip.compress(b'{"key_salt": "hunter2')}, "json_invalid"),
    ],
)
def test_a_bad_bundle_leaves_the_last_good_one_in_force(pod, mount, bad, cause):
    mount(serial=5)
    mount(**bad)
    assert pod.policy.serial == 5
    assert cause in pod.policy.error
    assert "hunter2" not in pod.policy.error
    mount(serial=7)
    assert (pod.policy.serial, pod.policy.error) == (7, None)


def test_the_admin_port_answers_before_any_bundle_and_wants_the_token_after(mount, admin):
    assert "cannot be read" in admin.get("/control/status").json()["bundle_error"]
    assert "kvscope_bundle_broken 1.0" in admin.get("/metrics").text
    assert [admin.get(path).status_code for path in ("/livez", "/startupz", "/readyz")] == [200, 503, 503]
    mount(serial=1)
    assert admin.get("/control/status").json()["serial"] == 1
    assert "kvscope_bundle_broken 0.0" in admin.get("/metrics").text
    assert admin.get("/control/status", headers={"Authorization": b"Bearer \xe9"}).status_code == 401
    assert admin.get("/control/status?serial=x").status_code == 400


def test_the_status_call_waits_for_a_serial(mount, admin):
    mount(serial=1)
    assert admin.get("/control/status?serial=2&wait=0.05").json()["serial"] == 1
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(admin.get, "/control/status?serial=2&wait=50")
        assert admin.get("/livez").status_code == 200
        mount(serial=2)
        assert waiting.result().json()["serial"] == 2


def test_a_dead_engine_fails_the_liveness_probe(pod, admin):
    pod.life.started, pod.life.engine_alive = True, lambda: False
    assert [admin.get(path).status_code for path in ("/livez", "/readyz")] == [503, 503]


def test_a_changed_prefix_is_not_reported_as_warm(pod, mount):
    old = PublicPrefix(name="p", system="old")
    pod.prefixes.progress = [(old, Progress(state="ready"))]
    mount(serial=1, public_prefixes=[old])
    assert pod.report().public_prefixes["p"].state == "ready"
    mount(serial=2, public_prefixes=[PublicPrefix(name="p", system="new")])
    assert pod.report().public_prefixes["p"].state == "pending"
