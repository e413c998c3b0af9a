"""Compares the vLLM that is importable with kvscope's tables, and prints what needs a decision.

make review-vllm VLLM=0.37.0
"""

import contextlib
import json
import math
import sys
from typing import get_args
from unittest import mock

import vllm
from vllm import envs
from vllm.entrypoints.launchers.app import build_app
from vllm.tasks import SupportedTask

from kvscope_runtime.contract import engine_options as options
from kvscope_runtime.contract import engine_releases
from kvscope_runtime.vllm_bridge.api_server import schemas, settings
from kvscope_runtime.vllm_bridge.compat.hooks import REGISTRY
from kvscope_runtime.vllm_bridge.compat.patches import DoesNotFit, Patches
from tests.support.rig import Rig


def widest_app():
    """Every route that this vLLM can have, for any task and with every switch on."""
    switches = ("VLLM_SERVER_DEV_MODE", "VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    flags = ["--enable-scale-out", "--enable-tokenizer-info-endpoint", "--enable-offline-docs"]
    args = settings.new_parser().parse_args([*flags, "--profiler-config", json.dumps({"profiler": "cuda"})])
    args.enable_fault_tolerance = args.tokens_only = True
    model = mock.MagicMock()
    model.get_pooling_task.return_value = "embed"
    with contextlib.ExitStack() as stack:
        for name in switches:
            stack.enter_context(mock.patch(f"vllm.envs.{name}", True))
        app = build_app(args, tuple(_literals(SupportedTask)), model)
        model.get_pooling_task.return_value = "classify"
        app.router.routes += build_app(args, ("classify",), model).routes
    return app


def _literals(annotation):
    return [
        each for arg in get_args(annotation) for each in ([arg] if isinstance(arg, str) else _literals(arg))
    ]


def new_flags():
    """Each with its default. A second spelling of a refused flag would get past the CRDs."""
    for action in settings.new_parser()._actions:
        names = [each[2:] for each in action.option_strings if each.startswith("--") and each != "--help"]
        takes_value = action.nargs != 0
        for name in names:
            is_alias = takes_value and options.flag(names[0]).reason and not options.flag(name).reason
            if not options.is_known_flag(name) or is_alias:
                yield f"--{name} (default: {action.default!r})"
                break


def misread_flags():
    """Where `[syntax]` would have `kvscope import` split a command otherwise than vLLM does."""
    for action in settings.new_parser()._actions:
        longs = [each[2:] for each in action.option_strings if each.startswith("--")]
        if not longs or longs[0] == "help" or not options.is_known_flag(longs[0]):
            continue
        most = {0: 0, "*": math.inf, "+": math.inf}.get(action.nargs, 1)
        if options.most_values(longs[0]) != most:
            yield f"[syntax]: --{longs[0]} takes {most} values at most"
        for short in (each[1:] for each in action.option_strings if not each.startswith("--")):
            if options.SHORT.get(short) != longs[0]:
                yield f"[syntax]: -{short} is --{longs[0]}"


def misfits():
    """What the self-test adds to this, that each hook fires, is shown by the tests in `inside/`."""
    yield from filter(
        None, (Patches().misfit(hook) for hook in REGISTRY.values() if hook.process != "worker")
    )
    try:
        yield from map(str, Rig().scheduler.kvscope.patches.missing())
    except DoesNotFit as error:
        yield str(error)


def open_questions():
    """By the file in `runtime/kvscope_runtime/` that takes the answers."""
    found = {
        "contract/engine_options.toml": [
            *new_flags(),
            *misread_flags(),
            *sorted(envs.environment_variables.keys() - options.VARIABLES.keys()),
        ],
        "gate/access/routes.py and fields.py": schemas.undecided(widest_app()),
        "vllm_bridge/compat/hooks.py": list(misfits()),
    }
    return {file: questions for file, questions in found.items() if questions}


def main():
    questions = open_questions()
    for file, items in questions.items():
        print(f"\nTo decide in {file}:", *items, sep="\n  ")
    count = sum(map(len, questions.values()))
    print(f"\nvLLM {vllm.__version__}: {count or 'nothing'} to decide.")
    if not count and not engine_releases.is_reviewed(vllm.__version__):
        print("Once its tests pass, raise REVIEWED in contract/engine_releases.py.")
    return 1 if count else 0


if __name__ == "__main__":
    sys.exit(main())
