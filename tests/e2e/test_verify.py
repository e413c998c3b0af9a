"""`kvscope verify` finds a CacheNamespace's pods itself: by port-forward, where the cluster has a kubelet."""

import json
import os
import subprocess
import sys

from tests.e2e.site import CACHE


def test_verify_passes_on_each_pod_of_a_cache_namespace(site):
    keys = {f"KEY_{number}": site.keys[tenant] for number, tenant in enumerate(site.admitted(2))}
    where = [CACHE, "-n", site.kubectl.namespace, "--kubeconfig", site.kubectl.kubeconfig]
    done = subprocess.run(
        [sys.executable, "-m", "kvscope", "verify", *where, "--trials=30", "--json"]
        + [f"--key-env={name}" for name in keys],
        env=os.environ | keys | {"PATH": f"{site.kubectl.program.parent}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    targets = json.loads(done.stdout)["targets"]
    assert {target["name"] for target in targets} == {f"pod/{pod['metadata']['name']}" for pod in site.pods()}
    assert targets[0]["checks"]["logprobs"]["tolerance"] == 1e-3
