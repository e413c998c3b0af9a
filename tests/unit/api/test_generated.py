from pathlib import Path

import pytest

from kvscope.api.crds import schema_of
from kvscope.api.generate import generated_files
from kvscope.api.kinds import KINDS

ROOT = Path(__file__).parents[3]


def test_generated_files_are_current():
    files = generated_files()
    stale = [name for name, text in files.items() if (ROOT / name).read_text(encoding="utf-8") != text]
    assert not stale, "run: make generate"
    assert {f"crds/{path.name}" for path in (ROOT / "crds").iterdir()} <= files.keys()


def undocumented(path, schema):
    for name, field in schema.get("items", schema).get("properties", {}).items():
        yield from [] if field.get("description") else [f"{path}.{name}"]
        yield from undocumented(f"{path}.{name}", field)


@pytest.mark.parametrize("kind", KINDS)
def test_every_field_is_documented_for_kubectl_explain(kind):
    assert list(undocumented("", schema_of(KINDS[kind]))) == [".apiVersion", ".kind", ".metadata"]
