"""Fails if a dependency is installed above its floor, since the tests would then not run that floor."""

import sys
from importlib.metadata import requires, version

from packaging.requirements import Requirement
from packaging.version import Version

untested = [
    f"{wanted} resolves to {version(wanted.name)}; raise its floor in pyproject.toml"
    for wanted in map(Requirement, requires("kvscope") or ())
    if not wanted.marker or wanted.marker.evaluate()
    for clause in wanted.specifier
    if clause.operator == ">=" and Version(clause.version) != Version(version(wanted.name))
]
sys.exit("\n".join(untested) or None)
