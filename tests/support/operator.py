"""The real operator as a process."""

import os
import sys

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from kvscope.sandbox.processes import Process, answers, free_port

NAMESPACE = "kvscope-system"
ENGINE_IMAGE = "example.com/vllm@sha256:" + "e" * 64
RUNTIME_IMAGE = "example.com/kvscope:1"


class Operator:
    def __init__(self, kubeconfig, log, **settings):
        self.log = log
        self.kubeconfig = kubeconfig
        self.settings = {
            "operator_namespace": NAMESPACE,
            "engine_image": ENGINE_IMAGE,
            "runtime_image": RUNTIME_IMAGE,
            "leader_election": "false",
            # A test that names any other host by mistake fails and contacts nobody.
            "allowed_endpoints": "127.0.0.1:*",
            **settings,
        }

    def start(self, **settings):
        address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}"
        given = {**self.settings, "http_address": address, **settings}
        env = {f"KVSCOPE_{name.upper()}": str(value) for name, value in given.items()}
        env = os.environ | env | {"KUBECONFIG": str(self.kubeconfig)}
        self.process = Process([sys.executable, "-m", "kvscope", "operator"], log=self.log, env=env)
        self.process.wait_until(lambda: answers(f"{self.url}/livez"))
        return self

    def stop(self, *, grace=0):
        self.process.stop(grace=grace)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(httpx2.get(f"{self.url}/metrics", timeout=60).text)
        samples = (s for family in families for s in family.samples if s.name == name)
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def writes(self):
        name = "kvscope_operator_writes_total"
        return self.metric(name) - self.metric(name, kind="Lease")

    __enter__ = start

    def __exit__(self, *_):
        self.stop()
