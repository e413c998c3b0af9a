"""The three ways to install."""

import json
import os
import shutil
import tomllib

import pytest
import yaml

from kvscope.controllers.settings import Settings
from kvscope.sandbox.kubectl import KubectlError
from kvscope.sandbox.resources import resource
from manifests.generate import CHART, ROOT, generated_files, render
from tests.support.waiting import eventually

IMAGE = "registry.example.com/kvscope"


def container(objects):
    (deployment,) = (found for found in objects if found["kind"] == "Deployment")
    (operator,) = deployment["spec"]["template"]["spec"]["containers"]
    return operator | {"env": {v["name"]: v["value"] for v in operator["env"] if "value" in v}}


def test_generated_files_are_current():
    stale = [path.name for path, text in generated_files() if path.read_text() != text]
    assert not stale, "run `make generate`"


def test_the_chart_has_the_projects_version():
    version = tomllib.loads((ROOT.parent / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version


def test_the_operators_pod_meets_pod_security_restricted(release):
    assert eventually(lambda: release.kubectl.get("pods")["items"])


def test_the_plain_file_and_the_kustomize_base_are_what_helm_installed(release):
    plain = list(yaml.load_all((ROOT / "install.yaml").read_text(), yaml.CSafeLoader))
    base = list(yaml.load_all(release.kubectl("kustomize", str(ROOT)), yaml.CSafeLoader))
    assert len(base) == len(plain) and all(found in plain for found in base)
    assert (
        release.kubectl("diff", "--server-side", "--force-conflicts", "-f", str(ROOT / "install.yaml")) == ""
    )


def test_crds_are_stored_as_they_are_written(release):
    """Argo CD shows a field that the API server drops, such as `priority: 0`, as drift for ever."""
    stored = {
        crd["metadata"]["name"]: crd["spec"]["versions"] for crd in release.kubectl.get("crds")["items"]
    }
    for crd in yaml.load_all((CHART / "files" / "crds.yaml").read_text(), yaml.CSafeLoader):
        if crd["kind"] == "CustomResourceDefinition":
            assert stored[crd["metadata"]["name"]] == crd["spec"]["versions"]
        else:
            assert release.kubectl.get(crd["kind"], crd["metadata"]["name"])["spec"] == crd["spec"]


def test_an_overlay_sets_both_images_and_the_namespace(release, tmp_path):
    overlay = {
        "resources": [os.path.relpath(ROOT, tmp_path)],
        "namespace": "platform",
        "images": [{"name": "kvscope", "newName": IMAGE, "newTag": "7"}],
    }
    (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
    text = release.kubectl("kustomize", str(tmp_path))
    operator = container(yaml.load_all(text, yaml.CSafeLoader))
    assert operator["image"] == operator["env"]["KVSCOPE_RUNTIME_IMAGE"] == f"{IMAGE}:7"
    assert "kvscope-system" not in text


def test_every_value_reaches_the_operator_or_makes_a_valid_object(release, monkeypatch):
    digest = "sha256:" + "a" * 64
    settings = {
        "engineImage": "mirror.example.com/vllm:1",
        "allowedEndpoints": ["huggingface.co", "*.example.com:8443"],
        "plainHttpRegistries": ["registry.local:5000"],
        "resyncSeconds": 30,
        "logFormat": "text",
        "logLevel": "debug",
    }
    objects = render(
        {
            "image": {"repository": IMAGE, "digest": digest},
            "imagePullSecrets": [{"name": "pull"}],
            "watchNamespaces": ["default", "kvscope-system"],
            "crds": {"install": False},
            "settings": settings,
            "replicas": 2,
            "podLabels": {"team": "platform"},
            "podAnnotations": {"note": "a: b"},
            "nodeSelector": {"pool": "system"},
            "tolerations": [{"operator": "Exists"}],
            "priorityClassName": "system-cluster-critical",
            "extraEnv": [{"name": "NO_PROXY", "value": ".svc"}],
            "extraVolumes": [{"name": "ca", "configMap": {"name": "ca"}}],
            "extraVolumeMounts": [{"name": "ca", "mountPath": "/ca"}],
            "networkPolicy": {"enabled": True, "metricsFrom": [{"podSelector": {}}], "extraEgress": [{}]},
            "monitoring": {"dashboard": True},
        }
    )
    document = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    release.kubectl.within("")("apply", "--dry-run=server", "--validate=strict", "-f-", stdin=document)
    assert {"NetworkPolicy", "PodDisruptionBudget", "ConfigMap"} <= {found["kind"] for found in objects}

    for name, value in container(objects)["env"].items():
        monkeypatch.setenv(name, value)
    assert Settings().model_dump(mode="json", exclude_defaults=True) == {
        "watch_namespaces": ["default", "kvscope-system"],
        "runtime_image": f"{IMAGE}:0.1.0@{digest}",
        "engine_image": "mirror.example.com/vllm:1",
        "allowed_endpoints": ["huggingface.co", "*.example.com:8443"],
        "plain_http_registries": ["registry.local:5000"],
        "http_address": ":8080",
        "resync_seconds": 30,
        "log_format": "text",
        "log_level": "debug",
    }


def test_empty_lists_close_the_network_policy():
    objects = render({"crds": {"install": False}, "networkPolicy": {"enabled": True, "egressPorts": []}})
    (policy,) = (found["spec"] for found in objects if found["kind"] == "NetworkPolicy")
    assert "ingress" not in policy
    assert {port["port"] for rule in policy["egress"] for port in rule["ports"]} == {53, 8001}
    assert all(rule["ports"] for rule in policy["egress"])


@pytest.mark.parametrize(
    ("values", "named"),
    [({"watchNamespace": ["a"]}, "watchNamespace"), ({"watchNamespaces": ["a,b"]}, "watchNamespaces")],
)
def test_a_mistaken_value_is_refused_and_does_not_install_cluster_wide(values, named):
    with pytest.raises(ValueError, match=named):
        render(values)


def test_crds_upgrade_and_outlive_the_release(release, tmp_path):
    kubectl = release.plane.kubectl
    kubectl.apply(resource("Tenant", "survivor", serviceAccounts=[{"name": "default"}]))
    newer = shutil.copytree(CHART, tmp_path / "chart")
    crds = newer / "files" / "crds.yaml"
    crds.write_text(crds.read_text().replace("    - kvscope\n", "    - kvscope\n    - upgraded\n"))
    release.install(newer)
    assert "upgraded" in kubectl.get("crd/tenants.kvscope.dev")["spec"]["names"]["categories"]

    release.helm("uninstall", "kvscope")
    with pytest.raises(KubectlError, match="NotFound"):
        release.kubectl.get("deployment/kvscope-operator")
    release.install()
    assert "deletionTimestamp" not in kubectl.get("tenant/survivor")["metadata"]
    kubectl("delete", "tenant/survivor")


def test_the_documented_removal_of_the_plain_file_spares_the_crds_and_the_root_keys_namespace(release):
    selector = "-l=app.kubernetes.io/name=kvscope"
    deleted = release.kubectl(
        "delete", "-f", str(ROOT / "install.yaml"), selector, "--dry-run=server", "-oname"
    )
    kinds = {line.partition("/")[0].partition(".")[0] for line in deleted.split()}
    assert kinds == {
        "serviceaccount",
        "role",
        "rolebinding",
        "clusterrole",
        "clusterrolebinding",
        "deployment",
    }
