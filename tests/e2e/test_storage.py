"""A model on a claim, hashed by a Job and served from a shared store."""

import pytest

from kvscope.sandbox import observing
from kvscope.sandbox.hub import Hub
from kvscope.sandbox.resources import resource
from tests.e2e.site import MODEL, Site, new_prompt
from tests.support.cluster import claim, pod

UPLOAD = """
import pathlib, sys, urllib.request
folder, url, *names = sys.argv[1:]
pathlib.Path(folder).mkdir(exist_ok=True)
for name in names:
    pathlib.Path(folder, name).write_bytes(urllib.request.urlopen(f"{url}/{name}").read())
"""


@pytest.fixture
def site(cluster):
    with Hub(cluster.host) as hub, cluster.namespace("storage") as kubectl:
        kubectl.apply(claim("models"), claim("store"))
        yield Site(cluster, kubectl, hub)


def upload_new_weights(site):
    """Overwrites the model on the claim, from a pod as a user would, and returns its files."""
    commit = site.commit(MODEL)
    name, url = f"upload-{commit[:8]}", f"{site.hub.url}/example/{MODEL}/resolve/{commit}"
    mounts = [{"name": "models", "mountPath": "/models"}]
    container = site.cluster.container(UPLOAD, "/models/tiny", url, *site.files[commit], volumeMounts=mounts)
    volumes = [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}]
    site.kubectl.apply(pod(name, container, volumes=volumes, restartPolicy="Never"))
    site.kubectl("wait", "--for=jsonpath={.status.phase}=Succeeded", f"pod/{name}", "--timeout=120s")
    return site.files[commit]


def test_files_overwritten_in_place_are_served_only_as_a_new_version(site):
    first = upload_new_weights(site)
    site.kubectl.apply(
        resource("Model", MODEL, source={"uri": "pvc://models/tiny"}, interval="1h"),
        site.cache_namespace(storage={"claimName": "store"}, rollout={"maxSurge": 0}),
    )
    site.settle(version=1)
    (tenant,) = site.admitted(1)
    prompt = new_prompt()
    assert site.ask(tenant, prompt).is_from(first)

    second = upload_new_weights(site)
    site.kubectl("delete", "pod", *site.restarts())
    site.settle(version=1)

    assert site.ask(tenant, prompt).is_from(first)

    observing.reconcile(site.kubectl, f"model/{MODEL}")
    site.settle(version=2)

    answer = site.ask(tenant, prompt)
    assert (answer.cached, answer.is_from(second)) == (0, True)
    assert site.ask(tenant, prompt).cached == 256
