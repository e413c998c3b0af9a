"""The router example's two containers as local processes, with the example's own flags and configuration."""

import contextlib
import json
import os
import re
import sys

import yaml

from kvscope.sandbox.installs import cached, uv
from kvscope.sandbox.processes import Process, answers, free_port
from manifests.generate import ROOT
from tests.support.debian import debian_program

EXAMPLE = ROOT / "examples" / "router"


def _router_program():
    requirement = re.search(r"vllm-router==\S+", (EXAMPLE / "Dockerfile").read_text())[0]

    def build(folder):
        uv("venv", "--python", sys.executable, folder)
        uv("pip", "install", "--compile-bytecode", "--python", folder / "bin" / "python", requirement)

    return cached("router", inputs=[requirement, sys.version], build=build) / "bin" / "vllm-router"


def _kubeconfig(kubectl, path):
    """For the example's account. Its client refuses a test API server's certificate, which is its own CA."""
    server = json.loads(kubectl("config", "view", "--minify", "-ojson"))["clusters"][0]["cluster"]["server"]
    config = {
        "clusters": [{"name": "test", "cluster": {"server": server, "insecure-skip-tls-verify": True}}],
        "users": [{"name": "test", "user": {"token": kubectl("create", "token", "chat-router").strip()}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    path.write_text(json.dumps(config))
    return path


@contextlib.contextmanager
def router(kubectl, folder, *, service_url):
    """Gives the URL for callers. The router finds the pods of `chat` in kubectl's namespace."""
    found = {each["kind"]: each for each in yaml.safe_load_all((EXAMPLE / "router.yaml").read_text())}
    kubectl.apply(found["ServiceAccount"], found["Role"], found["RoleBinding"])
    args = found["Deployment"]["spec"]["template"]["spec"]["containers"][0]["args"]
    args = [arg.replace("$(NAMESPACE)", kubectl.namespace) for arg in args]
    inner, outer = free_port(), f"127.0.0.1:{free_port()}"
    command = [_router_program(), *args, f"--port={inner}", f"--prometheus-port={free_port()}"]
    guard = [
        *debian_program("haproxy", "usr/sbin/haproxy"),
        "-db",
        "-n",
        "256",
        "-f",
        EXAMPLE / "haproxy.cfg",
    ]
    env = {
        "PATH": os.environ["PATH"],
        "KUBECONFIG": str(_kubeconfig(kubectl, folder / "kubeconfig")),
        "SERVICE": service_url.removeprefix("http://"),
        "LISTEN": outer,
        "ROUTER": f"127.0.0.1:{inner}",
    }
    with (
        Process(command, log=folder / "router.log", env=env) as process,
        Process(guard, log=folder / "guard.log", env=env) as guarding,
    ):
        process.wait_until(lambda: answers(f"http://127.0.0.1:{inner}/readiness"), timeout=90)
        guarding.wait_until(lambda: answers(f"http://{outer}/readiness"), timeout=90)
        yield f"http://{outer}"
