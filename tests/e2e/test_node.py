"""The sandbox's node does what a kubelet does. Pointed at a real cluster, these check the expectations."""

import json

import httpx2
import pytest

from kvscope.sandbox import observing, resources
from tests.support.cluster import claim, pod
from tests.support.waiting import eventually

# Answers with its name, and is healthy until a path ending in /fail has been asked for.
SERVER = """
import http.server, os, signal, sys
failing = set()
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(500 if self.path in failing else 200)
        failing.add(self.path.removesuffix("/fail") if self.path.endswith("/fail") else None)
        self.end_headers()
        self.wfile.write(os.environ["NAME"].encode())
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
http.server.HTTPServer((os.environ.get("KVSCOPE_LISTEN_ADDRESS", ""), 8000), Handler).serve_forever()
"""
OWN_NAME = {"name": "NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}


@pytest.fixture(scope="module")
def kubectl(cluster):
    with cluster.namespace("node") as kubectl:
        yield kubectl


def server(cluster, **fields):
    def probe(path, failures):
        timing = {"periodSeconds": 1, "timeoutSeconds": 10, "failureThreshold": failures}
        return {"httpGet": {"path": path, "port": "http"}, **timing}

    return cluster.container(
        SERVER,
        env=[OWN_NAME],
        ports=[{"name": "http", "containerPort": 8000}],
        startupProbe=probe("/", 120),
        readinessProbe=probe("/ready", 1),
        livenessProbe=probe("/live", 1),
        **fields,
    )


def status(kubectl, name):
    return kubectl.get("pod", name)["status"]


def test_containers_see_their_variables_and_volumes(cluster, kubectl):
    shared = [{"name": "shared", "mountPath": "/data/shared"}]
    writer = cluster.container(
        "import sys; open(sys.argv[1], 'w').write('from init')",
        "/data/shared/note",
        name="init",
        volumeMounts=shared,
    )
    reader = cluster.container(
        "import json, os, sys; e = os.environ;"
        "print(json.dumps([open(e['DATA'] + '/shared/note').read(), e['KEY'], e['BOTH'], sys.argv[1]]))",
        "$(NAME) $$(NAME) $(UNSET) http://host/data",
        volumeMounts=shared,
        env=[
            OWN_NAME,
            {"name": "DATA", "value": "/data"},
            {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "late", "key": "key"}}},
            {"name": "BOTH", "value": "$(NAME)/$(KEY)"},
        ],
    )
    volumes = [{"name": "shared", "emptyDir": {}}]
    kubectl.apply(pod("reader", reader, initContainers=[writer], volumes=volumes, restartPolicy="Never"))
    eventually(
        lambda: (
            '"late" not found'
            in status(kubectl, "reader")["containerStatuses"][0]["state"]["waiting"]["message"]
        )
    )

    kubectl.apply(resources.secret("late", key="value"))

    eventually(lambda: status(kubectl, "reader")["phase"] == "Succeeded")
    printed = json.loads(kubectl("logs", "reader"))
    assert printed == ["from init", "value", "reader/value", "reader $(NAME) $(UNSET) http://host/data"]


def test_an_annotation_refreshes_the_listed_items_of_a_secret(cluster, kubectl):
    script = """
import os, sys, time
while True:
    print([name for name in os.listdir(sys.argv[1]) if name[0] != "."], open(sys.argv[1] + "/file").read())
    time.sleep(0.2)
"""
    volume = {
        "name": "secret",
        "secret": {"secretName": "changing", "items": [{"key": "shown", "path": "file"}]},
    }
    watcher = cluster.container(script, "/secret", volumeMounts=[{"name": "secret", "mountPath": "/secret"}])
    kubectl.apply(
        resources.secret("changing", shown="old", hidden="x"), pod("watcher", watcher, volumes=[volume])
    )
    kubectl.wait_ready("pod/watcher")
    eventually(lambda: kubectl("logs", "watcher", "--tail=1") == "['file'] old\n")

    kubectl.apply(resources.secret("changing", shown="new", hidden="x"))
    kubectl("annotate", "pod/watcher", "changed=1")

    eventually(lambda: kubectl("logs", "watcher", "--tail=1") == "['file'] new\n", timeout=45)


def test_a_service_spreads_over_ready_pods_and_a_failed_liveness_probe_restarts(cluster, kubectl):
    service = {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": "web"},
        "spec": {"selector": {"app": "web"}, "ports": [{"port": 8080, "targetPort": "http"}]},
    }
    kubectl.apply(service, *(pod(name, server(cluster), labels={"app": "web"}) for name in ("one", "two")))
    kubectl.wait_ready("pod/one", "pod/two")
    url, direct = observing.service_url(kubectl, "web"), f"http://{status(kubectl, 'two')['podIP']}:8000"

    def answering():
        try:
            return {httpx2.get(url, verify=False).text for _ in range(12)}
        except httpx2.TransportError:
            return None

    eventually(lambda: answering() == {"one", "two"})
    httpx2.get(f"{direct}/ready/fail")
    eventually(lambda: not observing.is_ready(kubectl.get("pod/two")) and answering() == {"one"})
    httpx2.get(f"{direct}/live/fail")
    eventually(lambda: answering() == {"one", "two"})
    assert status(kubectl, "two")["containerStatuses"][0]["restartCount"] == 1


def test_a_deleted_pod_serves_through_its_pre_stop_sleep_and_then_goes(cluster, kubectl):
    container = server(cluster, lifecycle={"preStop": {"sleep": {"seconds": 5}}})
    kubectl.apply(pod("draining", container, terminationGracePeriodSeconds=600))
    kubectl.wait_ready("pod/draining")
    url = f"http://{status(kubectl, 'draining')['podIP']}:8000"

    kubectl("delete", "pod/draining", "--wait=false")

    assert httpx2.get(url).text == "draining"
    kubectl("wait", "--for=delete", "pod/draining", "--timeout=120s")
    with pytest.raises(httpx2.TransportError):
        httpx2.get(url, timeout=1)


def test_a_crashing_container_backs_off_and_shows_why(cluster, kubectl):
    crashing = cluster.container(
        "raise SystemExit('no luck')", terminationMessagePolicy="FallbackToLogsOnError"
    )
    kubectl.apply(pod("crashing", crashing))

    ending = eventually(
        lambda: status(kubectl, "crashing")["containerStatuses"][0]["lastState"]["terminated"]
    )

    assert (ending["exitCode"], ending["message"].strip()) == (1, "no luck")
    assert not observing.is_ready(kubectl.get("pod/crashing"))


def test_a_claim_outlives_the_jobs_that_write_to_it(cluster, kubectl):
    script = "import sys; f = open(sys.argv[1], 'a+'); f.write('x'); f.seek(0); print(f.read())"
    container = cluster.container(
        script, "/claim/file", volumeMounts=[{"name": "claim", "mountPath": "/claim"}]
    )
    volumes = [{"name": "claim", "persistentVolumeClaim": {"claimName": "kept"}}]
    template = {"spec": pod("", container, volumes=volumes, restartPolicy="Never")["spec"]}
    kubectl.apply(claim("kept"))

    for name in ("first", "second"):
        kubectl.apply(
            {
                "apiVersion": "batch/v1",
                "kind": "Job",
                "metadata": {"name": name},
                "spec": {"template": template},
            }
        )
        kubectl("wait", "--for=condition=Complete", f"job/{name}", "--timeout=120s")

    assert kubectl("logs", "job/second") == "xx\n"
    kubectl("wait", "--for=jsonpath={.status.phase}=Bound", "pvc/kept", "--timeout=60s")
