import json
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest

from kvscope.cli.completion import complete_for_kubectl
from kvscope.cli.group import command_first
from tests.support.cli import kvscope


def test_help_imports_nothing_heavy():
    script = "import sys; from kvscope.cli.main import build; build(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"pydantic", "kubernetes", "aiohttp", "httpx2", "yaml", "numpy", "asyncio"} & set(
        loaded.split()
    )


def test_version():
    assert kvscope("--version").stdout == f"kvscope {version('kvscope')}\n"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("-n status status chat", "status -n status chat"),
        ("--context=prod -ojson -n=a top --once", "top --context=prod -ojson -na --once"),
        ("-n a history -n b -o=json", "history -n a -n b -ojson"),
        ("-n a --help", "--help"),
    ],
)
def test_kubectls_flags_may_come_first(typed, meant):
    assert command_first(typed.split()) == meant.split()


def test_flags_reach_a_nested_command():
    made = kvscope("-n", "shop", "key", "-o", "json", "create", "acme", "--manifest")
    secret = json.loads(made.stdout)
    assert secret["metadata"]["namespace"] == "shop"
    assert all(len(key) > 40 and key not in made.stderr for key in secret["stringData"].values())


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["st"], ["status", ":4"]),
        (["-n", "shop", "key", ""], ["create", ":4"]),
        (["diff", "--fail-on", "sh"], ["sharing", ":4"]),
        (["diff", "-f", ""], [":0"]),
        (["status", "--kubeconfig", "/absent", ""], [":4"]),
    ],
)
def test_completion_for_kubectl(words, expected, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["kubectl_complete-kvscope", *words])
    complete_for_kubectl()
    assert capsys.readouterr().out.split() == expected


def test_no_cluster_is_one_line_with_a_remedy(tmp_path):
    def error(content):
        if content is not None:
            (tmp_path / "config").write_text(content)
        (line,) = kvscope("status", "--kubeconfig", tmp_path / "config", code=2).stderr.splitlines()
        return line

    assert "there is no kubeconfig" in error(None)
    assert "names no current context" in error("")
    assert error("token: hunter2: [").endswith(
        "is not a whole kubeconfig; check it with: kubectl config view"
    )
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        server = f"https://127.0.0.1:{deaf.getsockname()[1]}"
        config = {
            "clusters": [{"name": "c", "cluster": {"server": server}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "users": [{"name": "u", "user": {"token": "t"}}],
            "current-context": "c",
        }
        assert error(json.dumps(config)).startswith(f"error: no answer from {server}")
