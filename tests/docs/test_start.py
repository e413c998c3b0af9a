"""Every command of the getting-started pages, from a fresh copy of the repository: `make test-docs`."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from kvscope.sandbox import resources
from kvscope.sandbox.installs import cache_dir
from kvscope.sandbox.node.images import RUNTIME_IMAGE
from kvscope.sandbox.processes import free_port
from kvscope.sandbox.sandbox import Sandbox
from manifests.generate import helm
from tests.docs import stand_ins
from tests.support.models import tiny_model
from tests.support.pages import PROJECT, Page, blocks
from tests.support.waiting import eventually

slow = pytest.mark.skipif("KVSCOPE_TEST_DOCS" not in os.environ, reason="make test-docs runs it")


def test_each_page_with_commands_has_a_test():
    tests = "".join(path.read_text() for path in PROJECT.glob("tests/*/test_*.py"))
    pages = {f"start/{path.name}" for path in PROJECT.glob("docs/start/*.md")}
    assert {page for page in pages if blocks(page)} == pages & set(re.findall(r'Page\(\s*"(.+?)"', tests))


@pytest.fixture
def clone(tmp_path):
    for name in subprocess.check_output(["git", "ls-files"], cwd=PROJECT, text=True).splitlines():
        (tmp_path / "kvscope" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(PROJECT / name, tmp_path / "kvscope" / name)
    return tmp_path / "kvscope"


@pytest.fixture
def sandbox(tmp_path):
    sandbox = Sandbox(tmp_path / "sandbox")
    yield sandbox
    sandbox.down()


@pytest.fixture(scope="module")
def users_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return folder / "bin"


@pytest.fixture
def empty_cluster(sandbox, users_python):
    sandbox.up(bare=True)
    sandbox.kubectl("delete", "namespace", "kvscope-system")
    programs = [stand_ins.programs(sandbox), users_python, helm().parent]
    return {"kubectl": sandbox.kubectl, "programs": programs}


@slow
def test_quickstart(clone, empty_cluster, users_python):
    with Page("start/quickstart.md", clone, **empty_cluster) as page:
        page.run("docker build")
        assert page.shell("command -v kvscope") == f"{users_python / 'kvscope'}\n"
        page.run("create namespace")
        assert "acme-keys" in page.inline("kvscope status", then="|| true")
        page.run("key create")
        port = free_port()
        said = page.run("port-forward", instead={"chat 8000": f"chat {port}:8000", ":8000/": f":{port}/"})
        statuses = re.findall("cache-status: .*", said)
        assert len(statuses) == 3 and "\n".join(statuses) in page.text
        said = page.run("kvscope explain")
        assert "Tenant globex" in said and "acme" in said
        page.inline("delete namespace")


@slow
def test_install(clone, empty_cluster, tmp_path):
    kubectl = empty_cluster["kubectl"].within("kvscope-system")

    def installed():
        kubectl("rollout", "status", "deployment/kvscope-operator", "--timeout=5m")
        (container,) = kubectl.get("deployment/kvscope-operator")["spec"]["template"]["spec"]["containers"]
        assert container["image"] == "registry.example.com/kvscope:0.1.0"

    def root_key():
        found = kubectl("get", "secret/kvscope-root-key", "--ignore-not-found", "-ojsonpath={.data.key}")
        return found or None

    tools = {"UV_TOOL_DIR": str(tmp_path / "tools"), "UV_TOOL_BIN_DIR": str(tmp_path / "bin")}
    with Page("start/install.md", clone, **empty_cluster, **tools) as page:
        page.inline("pip install .")
        page.inline("uv tool install .")
        assert "import" in page.shell("$UV_TOOL_BIN_DIR/kubectl-kvscope --help")
        page.run("docker build")
        page.run("--create-namespace")
        page.run("helm upgrade")
        installed()
        page.inline("> root.key")
        first = root_key()
        page.inline("delete secret")
        eventually(lambda: root_key() not in (None, first))
        page.run("helm uninstall")
        kubectl("wait", "--for=delete", "pods", "--all", "--timeout=2m")
        kubectl("delete", "secret", "kvscope-root-key")
        page.inline("create secret")
        page.run("manifests/install.yaml | kubectl apply")
        installed()
        assert root_key() == first
        page.run("kubectl delete -f manifests/install.yaml")
        assert kubectl.get("deployments")["items"] == [] and kubectl.get("crds")["items"]
        page.inline("delete -f crds/")
        kubectl("create", "namespace", "llm")
        page.run("watchNamespaces")
        assert kubectl.within("llm").get("deployment/kvscope-operator")["status"]["readyReplicas"] == 1
        (tmp_path / "overlay").mkdir()
        (tmp_path / "overlay" / "kustomization.yaml").write_text(
            re.search("```yaml\n(.*?)```", page.text, re.S)[1]
        )
        assert page.shell("kubectl kustomize ../overlay").count("registry.example.com/kvscope:0.1.0") == 2


@slow
def test_sandbox(clone, sandbox, hub, tmp_path):
    # The installs are shared, and the demo's own folder is not.
    cache = tmp_path / "cache"
    (cache / "kvscope").mkdir(parents=True)
    for path in (*cache_dir().parent.iterdir(), *cache_dir().iterdir()):
        if path.name not in ("kvscope", "sandbox"):
            (cache / path.relative_to(cache_dir().parent)).symlink_to(path)
    hub.commit("example/tiny", tiny_model())
    own = [
        resources.resource("Model", "tiny", source={"uri": "hf://example/tiny@main", "endpoint": hub.url}),
        resources.resource("CacheNamespace", "chat", modelRef={"name": "tiny"}, engine={"blockSize": 32}),
        resources.policy("all", cache="chat", tenantSelector={}),
        *resources.tenant("acme", key="a-key-of-the-reader"),
    ]
    (clone / "my-resources.yaml").write_text(yaml.dump_all(own))
    with Page("start/sandbox.md", clone, XDG_CACHE_HOME=str(cache), KEY="a-key-of-the-reader") as page:
        try:
            assert "export KUBECONFIG" in page.run("make demo")
        finally:
            assert Sandbox(cache / "kvscope" / "sandbox").down()
        assert '"id": "tiny"' in page.run("sandbox up", instead={"~/sandbox": str(sandbox.folder)})
        # `make test` runs all of these, so one file of each will do.
        assert " passed" in page.run(
            "support.inside", instead={"engine_core": "engine_core/test_grammars.py"}
        )
        sandbox.up()
        cluster = {
            "~/.kube/config": str(sandbox.kubeconfig),
            "10.0.0.5": "127.0.0.1",
            "registry.example.com/kvscope:dev": RUNTIME_IMAGE,
            'engine: {image: "vllm/vllm-openai:v0.36.0"}, ': "",
            "tests/e2e": "tests/e2e/test_plugin.py",
        }
        assert " passed" in page.run("KVSCOPE_E2E_KUBECONFIG", instead=cluster)
