"""Rules of the source tree that import-linter cannot hold."""

import ast
import re
from collections import defaultdict
from dataclasses import fields
from pathlib import Path

from kvscope_runtime.gate.state import PodState
from kvscope_runtime.vllm_bridge.compat import hooks

ROOT = Path(__file__).parents[2]
RUNTIME = ROOT / "runtime" / "kvscope_runtime"
SOURCES = {path: path.read_text() for top in ("operator", "runtime") for path in (ROOT / top).rglob("*.py")}


def test_a_class_name_has_one_meaning():
    homes = defaultdict(list)
    for path, text in SOURCES.items():
        # A bundle holds the API's own things, in the form that a pod reads.
        if path != RUNTIME / "contract" / "bundle.py":
            for name in re.findall(r"^class ([A-Z]\w*)", text, flags=re.M):
                homes[name].append(path.name)
    assert len(homes) > 200
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


def test_each_piece_of_a_pods_state_is_written_only_by_the_module_that_it_names():
    writers = defaultdict(set)
    for path, text in SOURCES.items():
        for node in ast.walk(ast.parse(text)) if path.is_relative_to(RUNTIME) else ():
            stored = isinstance(getattr(node, "ctx", None), ast.Store)
            changed = isinstance(node, ast.Attribute) and node.attr in ("add", "discard", "enforce")
            if (stored or changed) and (found := re.search(r"pod\.(\w+)\.", ast.unparse(node))):
                writers[found[1]].add(f"{path.parent.name}.{path.stem}")
    pieces = (each for each in fields(PodState) if each.type not in (str, float, bool))
    assert writers == {each.name: {re.search("`(.*?)`", each.type.__doc__)[1]} for each in pieces}


def test_each_hook_is_applied_in_the_folder_of_its_process_and_no_other():
    for name, hook in vars(hooks).items():
        if isinstance(hook, hooks.Hook):
            applied = rf"\b(wrap|put|fits|_carry_context|keep_on_loopback)\(\s*(hooks\.)?{name}\b"
            folders = {path.parent.name for path, text in SOURCES.items() if re.search(applied, text)}
            assert folders == {hook.process}, name


def test_the_guide_names_every_hook():
    guide = (ROOT / "docs" / "guides" / "vllm-releases.md").read_text()
    assert [name for name in hooks.REGISTRY if f"`{name}`" not in guide] == []
