"""Records what this release stores: `python -m tests.unit.formats.record NAME`. Never rewrite an old one."""

import json
import sys
from pathlib import Path

from kvscope.sandbox.resources import policy, resource, secret
from kvscope_runtime.contract.artifacts import FetchPlan
from kvscope_runtime.contract.bundle import Bundle
from tests.support.simulation import Simulation, config_map
from tests.support.stage import key_of

FIXTURES = Path(__file__).with_name("fixtures")
TENANTS = ("a", "b", "c")


def scene():
    sim = Simulation()
    sim.sources["hf://org/lora"] = {"adapter_model.safetensors": "lora"}
    sim.sources["hf://org/words"] = {"tokenizer.json": "words"}
    sim.sources[None] = {"issuer": "https://cluster", "keys": [{"kty": "RSA", "n": "AQAB", "e": "AQAB"}]}
    gateway = {
        "apiKeys": [{"secretRef": {"name": "gateway"}}],
        "tenantHeader": "X-Tenant",
        "tenantSelector": {},
    }
    sim.apply(secret("gateway", key=key_of("gateway")), config_map("texts", chat="{{ messages }}")).serve(
        *TENANTS,
        engine={
            "dtype": "bfloat16",
            "blockSize": 32,
            "maxLoras": 2,
            "args": ["--seed", "1", "--max-num-seqs=8"],
            "env": [{"name": "VLLM_BATCH_INVARIANT", "value": "1"}],
        },
        cache={"sizePerDevice": "1Gi"},
        resources={"limits": {"nvidia.com/gpu": 1}},
        podTemplate={
            "spec": {"nodeSelector": {"gpu": "yes"}, "containers": [{"name": "logs", "image": "x"}]}
        },
        publicPrefixes=[{"name": "assistant", "system": "Be brief."}],
        gateways=[gateway],
    )
    template = {"configMapKeyRef": {"name": "texts", "key": "chat"}}
    sim.patch("Model", "base", spec={"tokenizer": {"uri": "hf://org/words"}, "chatTemplate": template})
    sim.patch("Tenant", "c", spec={"serviceAccounts": [{"name": "shop"}], "externalIDs": ["team-c"]})
    budget = {"guaranteed": "25%", "limit": 8192, "maxWait": "5s"}
    return sim.apply(
        resource("Adapter", "lora", modelRef={"name": "base"}, source={"uri": "hf://org/lora"}),
        policy("team", cache="chat", tenants=["a", "b"], scope="Group", priority=1, budget=budget),
    ).settle()


if __name__ == "__main__":
    sim = scene()
    fixture = {
        "rootKey": sim.root_key.decode(),
        "sources": list(sim.sources.items()),
        "objects": list(sim.objects.values()),
        "salts": {name: sim.salt(name) for name in TENANTS},
        "readers": {"bundle": Bundle.model_json_schema(), "fetch": FetchPlan.model_json_schema()},
    }
    FIXTURES.mkdir(exist_ok=True)
    with (FIXTURES / f"{sys.argv[1]}.json").open("x", encoding="utf-8") as file:
        file.write(json.dumps(fixture, indent=1) + "\n")
