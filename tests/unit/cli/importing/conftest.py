import json
from dataclasses import dataclass

import pytest
import yaml

from tests.support.cli import kvscope


@dataclass
class Imported:
    text: str
    notes: str

    def specs(self, kind):
        found = (each for each in yaml.safe_load_all(self.text) if each["kind"] == kind)
        return {each["metadata"]["name"]: each.get("spec", each.get("data")) for each in found}

    def __getitem__(self, path):
        """A field of the only CacheNamespace, or None."""
        (value,) = self.specs("CacheNamespace").values()
        for step in path.split("."):
            value = (value or {}).get(step)
        return value


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Imports a script or objects from stdin, and holds the result against `validate`."""
    monkeypatch.chdir(tmp_path)

    def run(given, *flags):
        text = given if isinstance(given, str | bytes | None) else json.dumps(given)
        result = kvscope("import", *(() if given is None else ("-f", "-")), *flags, stdin=text)
        kvscope("validate", "-f", "-", stdin=result.stdout)
        return Imported(result.stdout, result.stderr)

    return run
