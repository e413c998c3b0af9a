"""What the number of tenants costs the gate: for each request, and for each new bundle.

python -m tests.benchmarks.gate_tenants
"""

import statistics
import tempfile
import time
from pathlib import Path

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

from kvscope_runtime.contract.bundle import TokenRule
from kvscope_runtime.contract.identity import identity_digest
from kvscope_runtime.gate.access.headers import RequestHeaders
from kvscope_runtime.gate.state import PodState
from kvscope_runtime.gate.sync.watcher import BundleWatcher
from tests.support import bundles

KEY = rsa.generate_private_key(65537, 2048)
KEY_SETS = {"login": {"keys": [jwt.get_algorithm_by_name("RS256").to_jwk(KEY.public_key(), as_dict=True)]}}


def population(count):
    """Each tenant has an API key and a token rule."""
    names = [f"t{number}" for number in range(count)]
    rules = {
        name: TokenRule(issuer="i", audience="a", key_set="login", claims={"org": name}) for name in names
    }
    tenants = {name: bundles.tenant(name, f"tenant/{name}", tokens=[rules[name]]) for name in names}
    return {"scopes": bundles.private(*names)["scopes"], "tenants": tenants, "key_sets": KEY_SETS}


def microseconds(policy, credentials):
    requests = [RequestHeaders([(b"x-api-key", each.encode())]) for each in credentials]
    start = time.thread_time()
    for headers in requests:
        policy.admit(policy.authenticate(headers, now=time.time()))
    return (time.thread_time() - start) / len(requests) * 1e6


def reload_milliseconds(pod, file, policy):
    file.with_suffix(".new").write_bytes(bundles.bundle(serial=pod.policy.serial + 1, **policy).pack())
    serial, start = pod.policy.serial + 1, time.perf_counter()
    file.with_suffix(".new").replace(file)
    pod.policy.confirm(serial, wait=60)
    return (time.perf_counter() - start) * 1e3


def main():
    claims = {"iss": "i", "aud": "a", "org": "t1", "exp": time.time() + 3600}
    tokens = [jwt.encode(claims | {"sub": str(number)}, KEY, "RS256") for number in range(500)]
    print("| Tenants | API key | New RS256 token | Token seen before | From the file's change to enforcing |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        pod, file = PodState(name="pod", identity=identity_digest({})), Path(folder, "bundle")
        file.write_bytes(bundles.bundle(serial=0).pack())
        BundleWatcher(file, pod).start()
        for count in 10, 100, 5000:
            policy = population(count)
            reload = statistics.median(reload_milliseconds(pod, file, policy) for _ in range(9))
            costs = [
                microseconds(pod.policy.current, each)
                for each in ([bundles.key_of("t1")] * 5000, tokens, tokens)
            ]
            print(f"| {count:,} |", *(f"{cost:.0f} µs |" for cost in costs), f"{reload:.0f} ms |")


if __name__ == "__main__":
    main()
