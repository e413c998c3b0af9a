"""The YAML that users copy: every block in the docs, and every example."""

import json
import re

import jsonschema
import pytest
import referencing
import yaml

from kvscope.api import names
from kvscope.api.kinds import KINDS
from kvscope.controllers.settings import Settings
from manifests.generate import CHART, ROOT, render

PROJECT = ROOT.parent
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/**/*.md"))]
EXAMPLES = sorted((ROOT / "examples").glob("*.yaml"))
_BLOCK = re.compile(r"^( *)```ya?ml\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
_SCHEMAS = referencing.Registry().with_resources(
    (path.name, referencing.Resource.from_contents(json.loads(path.read_text())))
    for path in ROOT.glob("schemas/*.json")
)
EDITOR = jsonschema.Draft7Validator(_SCHEMAS.contents("any.json"), registry=_SCHEMAS)


def documents(path):
    text = path.read_text()
    blocks = [match[2] for match in _BLOCK.finditer(text)] if path.suffix == ".md" else [text]
    return [found for block in blocks for found in yaml.safe_load_all(block) if isinstance(found, dict)]


def with_yaml(paths):
    return [pytest.param(path, id=path.name) for path in paths if documents(path)]


def dry_run(kubectl, objects):
    """Each in the test's namespace, whichever it names."""
    items = [found | {"metadata": found["metadata"] | {"namespace": kubectl.namespace}} for found in objects]
    document = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    kubectl("apply", "--server-side", "--dry-run=server", "--validate=strict", "-f-", stdin=document)


@pytest.fixture(scope="module")
def served(release):
    return set(release.kubectl("api-versions").split())


@pytest.mark.parametrize("path", with_yaml([*PAGES, *EXAMPLES]))
def test_the_api_server_the_operator_and_an_editor_accept_it(path, release, served):
    """Kinds whose CRDs belong to other projects are only parsed."""
    whole = [found for found in documents(path) if "apiVersion" in found and "metadata" in found]
    for found in whole:
        if found["apiVersion"].startswith(names.GROUP):
            assert found["apiVersion"] == names.API_VERSION
            KINDS[found["kind"]].model_validate(found)
        EDITOR.validate(found)
    if known := [found for found in whole if found["apiVersion"] in served]:
        dry_run(release.plane.kubectl, known)


@pytest.mark.parametrize("path", with_yaml(PAGES))
def test_an_excerpt_of_a_spec_names_real_fields(path):
    for found in documents(path):
        if "spec" in found and "metadata" not in found:
            heads = ({"apiVersion": names.API_VERSION, "kind": kind} for kind in KINDS)
            faults = [
                [e.message for e in EDITOR.iter_errors(head | found) if e.validator != "required"]
                for head in heads
            ]
            assert [] in faults, (found, min(faults, key=len))


@pytest.mark.parametrize(
    "spec",
    [{"modelRef": {"name": "m"}, "replica": 2}, {"modelRef": {"name": "m"}, "replicas": "two"}, {}],
)
def test_an_editor_marks_a_mistake(spec):
    assert not EDITOR.is_valid({"apiVersion": names.API_VERSION, "kind": "CacheNamespace", "spec": spec})


def test_the_gitops_examples_give_the_chart_values_that_it_takes():
    argo, _ = documents(ROOT / "examples" / "argocd.yaml")
    _, flux, _ = documents(ROOT / "examples" / "flux.yaml")
    source = argo["spec"]["source"]
    assert PROJECT / source["path"] == PROJECT / flux["spec"]["chart"]["spec"]["chart"] == CHART
    assert source["helm"]["valuesObject"] == flux["spec"]["values"]
    assert "registry.example.com/kvscope:" in json.dumps(render(flux["spec"]["values"]))


def test_the_install_page_has_every_setting_and_value():
    page = (PROJECT / "docs" / "start" / "install.md").read_text()
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    wanted = [*(f"KVSCOPE_{name.upper()}" for name in Settings.model_fields), *values]
    assert [name for name in wanted if f"`{name}" not in page] == []
