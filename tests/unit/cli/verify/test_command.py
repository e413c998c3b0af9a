import json
import os
import sys

import psutil
import pytest
from typer.testing import CliRunner

from kvscope.api import names
from kvscope.cli.main import build
from tests.support.stores import Certificate, web_server

KEYS = {"A": "s3cret-a", "B": "s3cret-b"}
BOTH = ("--key-env=A", "--key-env=B")

# Stands in for kubectl where there is no kubelet to forward a port; the end-to-end tests use the real one.
KUBECTL = """#!{python}
import json, sys, time
open(sys.argv[0] + ".log", "a").write(" ".join(sys.argv[1:]) + "\\n")
if "port-forward" in sys.argv:
    print({forwarding!r}, flush=True)
    time.sleep(600 if "Forwarding" in {forwarding!r} else 0)
else:
    print(json.dumps({{"items": {pods!r}}} if "pods" in sys.argv else {cache!r}))
"""


def verify(*arguments, env=KEYS):
    result = CliRunner().invoke(build(), ["verify", *map(str, arguments)], env=env, catch_exceptions=False)
    assert "s3cret" not in result.output
    return result


def leaky_engine():
    seen = set()

    def answer(request):
        if request.path == "/v1/models":
            return 200, {}, {"data": [{"id": "[bold]tiny", "max_model_len": 100}]}
        prompt = json.loads(request.body)["prompt"]
        usage = {
            "prompt_tokens": len(prompt),
            "prompt_tokens_details": {"cached_tokens": 32 * (prompt in seen)},
        }
        seen.add(prompt)
        return 200, {}, {"usage": usage, "choices": [{"logprobs": {"top_logprobs": [{prompt: 0}]}}]}

    return answer


def pod(name, *, ready="True", serving="true"):
    status = {"podIP": "192.0.2.1", "conditions": [{"type": "Ready", "status": ready}]}
    metadata = {"name": name, "labels": {names.SERVING: serving}}
    return {"metadata": metadata, "spec": {"containers": [{"name": "engine"}]}, "status": status}


def with_kubectl(folder, *, pods, forwarding=""):
    cache = {"spec": {"engine": {"dtype": "float16"}}, "status": {"endpoint": "https://localhost:8000"}}
    (folder / "kubectl").write_text(
        KUBECTL.format(python=sys.executable, pods=pods, cache=cache, forwarding=forwarding)
    )
    (folder / "kubectl").chmod(0o755)
    return KEYS | {"PATH": str(folder)}


def test_key_files_are_read_as_people_save_them_and_the_table_names_the_failure(tmp_path):
    (tmp_path / "a").write_bytes(b"\xef\xbb\xbfs3cret-a\r\n\r\n")
    with web_server(leaky_engine()) as server:
        result = verify(
            "--url", f"{server.url}/v1/", "--key-file", tmp_path / "a", "--key-env=B", "--trials=20"
        )
    assert result.exit_code == 1
    assert "model [bold]tiny" in result.stdout
    assert "reused 32 tokens" in " ".join(result.stdout.split())
    assert {request.headers["Authorization"] for request in server.requests} == {
        f"Bearer {key}" for key in KEYS.values()
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("chat", "--key-env=A"), "give 2 to 8 credentials"),
        (("chat", "--key-env=A", "--key-env=A"), "are the same"),
        (("chat", "--key-env=A", "--key-env=s3cret-b"), "--key-env number 2"),
        (("chat", "--key-env=A", "--key-file=s3cret-b"), "--key-file number 1"),
        (("chat", "--key-env=A", f"--key-file={os.devnull}"), "must hold one key"),
        (("chat", *BOTH, "--tier=disk"), "--tier is for --url"),
        (BOTH, "name a CacheNamespace"),
        (("--url=http://user:s3cret@127.0.0.1", *BOTH), "no user"),
        (("chat", *BOTH), "kubectl is not on the PATH"),
    ],
)
def test_bad_input_exits_with_2_and_the_remedy(arguments, message, tmp_path):
    result = verify(*arguments, "--json", env=KEYS | {"PATH": str(tmp_path)})
    assert result.exit_code == 2
    assert message in json.loads(result.stdout)["error"]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((401, {}, {"error": {"message": "bad key s3cret"}}), "$A with HTTP 401"),
        ((403, {}, {"error": {"message": "s3cret-a has no policy"}}), "has no policy"),
        ((200, {}, b"<html>"), "lists no models"),
    ],
)
def test_a_refusal_is_explained_without_the_key(reply, message):
    with web_server(lambda _: reply) as server:
        result = verify("--url", server.url, *BOTH)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_each_serving_pod_is_checked_over_tls_through_a_forwarded_port(tmp_path):
    certificate = Certificate(tmp_path)
    pods = [pod("one"), pod("two"), pod("starting", ready="False"), pod("fenced", serving="false")]
    with web_server(leaky_engine(), certificate=certificate) as server:
        env = with_kubectl(tmp_path, pods=pods, forwarding=f"Forwarding from {server.host} -> 8000")
        arguments = "chat", "-n", "shop", "--context=prod", *BOTH, "--trials=20", "--json"
        assert "--ca-file" in verify(*arguments, env=env).stderr
        targets = json.loads(verify(*arguments, "--ca-file", certificate.file, env=env).stdout)["targets"]
    assert [target["name"] for target in targets] == ["pod/one", "pod/two"]
    assert targets[0]["checks"]["logprobs"]["dtype"] == "float16"
    assert targets[0]["checks"]["timing"]["confidence"] == 0.9995
    calls = (tmp_path / "kubectl.log").read_text().splitlines()
    assert all(call.startswith("--namespace=shop --context=prod ") for call in calls)
    assert not [child for child in psutil.Process().children() if child.name() == "kubectl"]


def test_a_server_that_ignores_the_header_does_not_pass_for_a_tier():
    with web_server(leaky_engine()) as server:
        result = verify("--url", server.url, *BOTH, "--trials=20", "--tier=disk", "--json")
    (target,) = json.loads(result.stdout)["targets"]
    assert (target["checks"]["disk-tier"]["verdict"], "memory-tier" in target["checks"]) == (
        "inconclusive",
        False,
    )


def test_a_cluster_that_cannot_be_checked_says_why(tmp_path):
    assert "no Ready pod" in verify("chat", *BOTH, env=with_kubectl(tmp_path, pods=[])).stderr
    env = with_kubectl(tmp_path, pods=[pod("one")], forwarding="error: pods/portforward is forbidden")
    assert "forbidden; use --direct or --url" in verify("chat", *BOTH, env=env).stderr
