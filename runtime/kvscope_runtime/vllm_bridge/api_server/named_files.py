"""Finds the files that flags name, such as a parser plugin, in the image or among the pinned files.

Both are part of the identity, and nothing else is mounted in the engine's container. vLLM itself would start
without a plugin or a generation config that it cannot find.
"""

import os
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

from kvscope_runtime.contract.bundle import Version
from kvscope_runtime.contract.engine_options import PATH_FLAGS
from kvscope_runtime.contract.files import content_digest, holds
from kvscope_runtime.gate.access.errors import Unfit
from kvscope_runtime.gate.sync.store import StoreView


def locate(args: Namespace, version: Version, store: StoreView) -> None:
    places = [(args, flag) for flag in PATH_FLAGS]
    places.append((args.structured_outputs_config, "reasoning-parser-plugin"))
    for holder, flag in places:
        attribute = flag.replace("-", "_")
        if (name := getattr(holder, attribute, None)) and not _vllm_has(flag, name):
            setattr(holder, attribute, _pinned(flag, name, version, store))


def _vllm_has(flag: str, name: str) -> bool:
    if flag == "generation-config" and name in ("auto", "vllm"):
        return True
    if flag == "chat-template" and (set(name) & set("{}\n") or _is_built_in_template(name)):
        return True
    if flag.endswith("-plugin") and not name.endswith(".py") and all(map(str.isidentifier, name.split("."))):
        return find_spec(name.partition(".")[0]) is not None or _exists(name)
    return _exists(name)


def _is_built_in_template(name: str) -> bool:
    from vllm.transformers_utils import chat_templates

    return _exists(Path(chat_templates.__file__).parent / name)


def _exists(path: str | Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110  # `Path.exists` raises on a name that is too long.


def _pinned(flag: str, name: str, version: Version, store: StoreView) -> str:
    for files in (version.tokenizer, version.model):
        if files and holds(files, name):
            return str(store.folder(content_digest(files)) / name)
    raise Unfit(
        f"--{flag} names {name!r}, which is neither in the image nor among the Model's files. "
        "Give its path in the Model's source, and add it to source.include if it is not taken by default."
    )
