"""Writes objects as YAML that kubectl reads back as they were."""

from collections.abc import Sequence
from typing import Any

import yaml

from kvscope.cli.files import documents
from kvscope.plan.core.world import Manifest


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = "|" if "\n" in data else None if documents.is_plain_text(data) else "'"
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(manifests: Sequence[Manifest]) -> str:
    return yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, width=1 << 20)
