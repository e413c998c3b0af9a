"""LiteLLM's real proxy with the example's config and hook, in a Python environment of its own."""

import contextlib
import json
import os
import secrets
import shutil
import sys
from pathlib import Path

import yaml

from kvscope.sandbox.installs import cached, uv
from kvscope.sandbox.processes import Process, answers, free_port
from manifests.generate import ROOT

EXAMPLE = ROOT / "examples" / "litellm"
_PINS = Path(__file__).with_name("constraints.txt")
_FETCHED = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)
_OFFLINE = {
    **{f"LITELLM_LOCAL_{name}": "True" for name in _FETCHED},
    **dict.fromkeys(("LITELLM_TELEMETRY_DISABLED", "HF_HUB_OFFLINE", "AWS_EC2_METADATA_DISABLED"), "true"),
}


def _program():
    def build(folder):
        uv("venv", "--python", sys.executable, folder)
        uv("pip", "install", "--python", folder, "--constraints", _PINS, "litellm[proxy]")

    return cached("litellm", inputs=[_PINS.read_text(), sys.base_prefix], build=build) / "bin" / "litellm"


def example_config():
    return yaml.safe_load((EXAMPLE / "config.yaml").read_text())


@contextlib.contextmanager
def proxy(folder, config, **variables):
    """Gives its URL. `spend_records(folder)` has what it would store."""
    for file in (EXAMPLE / "kvscope_hook.py", Path(__file__).with_name("no_database.py")):
        shutil.copy(file, folder)
    config["litellm_settings"]["callbacks"].append("no_database.spend_log")
    config["general_settings"] = {
        "master_key": f"sk-{secrets.token_hex()}",
        "custom_auth": "no_database.authenticate",
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    port = free_port()
    command = [_program(), "--config", "config.yaml", "--host", "127.0.0.1", "--port", str(port)]
    variables |= {"PATH": os.defpath, "HOME": str(folder), **_OFFLINE}
    with Process(command, log=folder / "litellm.log", env=variables, cwd=folder) as process:
        process.wait_until(lambda: answers(f"http://127.0.0.1:{port}/health/liveliness"))
        yield f"http://127.0.0.1:{port}"


def spend_records(folder):
    return [json.loads(line) for line in (folder / "spend.jsonl").read_text().splitlines()]
