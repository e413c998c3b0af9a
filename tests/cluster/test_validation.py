"""The API server refuses a bad spec and names the field; the Python twin of each rule agrees."""

import httpx2
import pytest
from pydantic import ValidationError

from kvscope.api.base import STRICT
from kvscope.api.crds import crds
from kvscope.api.kinds import KINDS
from kvscope.controllers.kube import path_of
from kvscope.sandbox.resources import resource
from tests.support.cluster import merged

GOOD = {
    "Model": {"source": {"uri": "hf://org/repo@main"}},
    "Adapter": {"modelRef": {"name": "m"}, "source": {"uri": "s3://bucket/prefix"}},
    "Tenant": {},
    "SharingPolicy": {"cacheNamespaceRef": {"name": "c"}, "tenantSelector": {}},
    "CacheNamespace": {"modelRef": {"name": "m"}},
}
OIDC = {"issuer": "https://issuer", "audience": "chat"}
GATEWAY = {"tenantHeader": "X-Tenant", "tenantSelector": {}}
KEYS = {"apiKeys": [{"secretRef": {"name": "keys"}}]}
PREFIX = {"name": "p", "system": "text"}
ENTRY = {"name": "texts", "key": "a"}
FROM_SECRET = {"secretKeyRef": ENTRY}

# Kind, the field that is set, its value, and where below it the message must point.
BAD = [
    ("Model", "source.uri", "https://huggingface.co/org/repo", ""),
    ("Model", "source.uri", "hf://org/repo@main\n", ""),
    ("Model", "source.uri", "pvc://Claim_/path", ""),
    ("Model", "source.endpoint", "https://user:password@mirror", ""),
    ("Model", "source.digest", "sha256:ABC", ""),
    ("Model", "source", {"uri": "pvc://claim/path", "secretRef": {"name": "s"}}, ""),
    ("Model", "interval", "5 minutes", ""),
    ("Model", "interval", "10ms", ""),
    ("Model", "source.subPath", "a/../b", ""),
    ("Model", "source.subPath", "/a", ""),
    ("Model", "source.subPath", "a\\b", ""),
    ("Model", "source.include", ["../*"], "[0]"),
    ("Model", "source.include", ["2_Dense/*.BIN"], "[0]"),
    ("Adapter", "servedNames", ["two\nlines"], "[0]"),
    ("Adapter", "servedNames", ["line\n"], "[0]"),
    ("Adapter", "servedNames", [""], "[0]"),
    ("CacheNamespace", "engine.maxModelLen", 0, ""),
    ("CacheNamespace", "engine.maxModelLen", 2**31, ""),
    ("CacheNamespace", "engine.maxModelLen", "32Ki", ""),
    ("CacheNamespace", "engine.speculative", {"method": "draft_model", "numTokens": 1}, ""),
    (
        "CacheNamespace",
        "engine.speculative",
        {"method": "ngram", "numTokens": 1, "modelRef": {"name": "d"}},
        "",
    ),
    ("Adapter", "tenantSelector.matchExpressions", [{"key": "k", "operator": "NotIn"}], "[0]"),
    ("Tenant", "oidc", [OIDC | {"issuer": "http://issuer"}], "[0].issuer"),
    ("Tenant", "oidc", [OIDC | {"jwks": "{}", "jwksUri": "https://keys"}], "[0]"),
    ("Tenant", "oidc", [OIDC | {"spaceSeparatedClaims": ["scope"]}], "[0]"),
    ("Tenant", "oidc", [OIDC | {"claims": {"sub": "a"}, "spaceSeparatedClaims": ["sub"]}], "[0]"),
    ("Tenant", "externalIDs", ["a,b"], "[0]"),
    ("SharingPolicy", "scope", "Everyone", ""),
    ("SharingPolicy", "budget.limit", "150%", ""),
    ("SharingPolicy", "budget.limit", "0%", ""),
    ("SharingPolicy", "budget.guaranteed", -1, ""),
    ("SharingPolicy", "budget", {"guaranteed": "50%", "limit": "25%"}, ""),
    ("SharingPolicy", "budget", {"guaranteed": 9000, "limit": "8192"}, ""),
    ("SharingPolicy", "budget", {"maxWait": "1s"}, ""),
    ("SharingPolicy", "budget.weight", 0, ""),
    ("SharingPolicy", "budget.maxConcurrent", 0, ""),
    ("SharingPolicy", "budget.maxQueued", -1, ""),
    ("SharingPolicy", "budget.offload", {"guaranteed": "50%", "limit": "25%"}, ""),
    ("SharingPolicy", "budget.offload.limit", 0, ""),
    ("SharingPolicy", "budget.offload.guaranteed", "101%", ""),
    ("SharingPolicy", "retention.maxIdle", "0s", ""),
    ("SharingPolicy", "retention.maxIdle", "1d", ""),
    ("SharingPolicy", "retention.maxTier", "disk", ""),
    *(("CacheNamespace", "cache.offload.memory", size, "") for size in (0, 64, -1, "64", "64m", "64GB", "")),
    ("CacheNamespace", "cache.offload.disk", {"claimName": "cache"}, ".size"),
    ("CacheNamespace", "cache.offload.disk.size", "1023Ki", ""),
    ("CacheNamespace", "cache.offload.disk", {"size": "1Gi", "claimName": "../a"}, ".claimName"),
    ("CacheNamespace", "engine.args", ["--kv-offloading-size=8"], "[0]"),
    ("CacheNamespace", "engine.args", ["--config=/etc/vllm.yaml"], "[0]"),
    ("CacheNamespace", "engine.args", ["--seed=1", "--kv_transfer_config.kv_role", "both"], "[1]"),
    ("CacheNamespace", "engine.args", ["--kv-events-config={}"], "[0]"),
    ("CacheNamespace", "engine.args", ["--dtype", "half"], "[0]"),
    ("CacheNamespace", "engine.args", ["--middleware=mine"], "[0]"),
    ("CacheNamespace", "engine.args", ["--enable-log-requests"], "[0]"),
    ("CacheNamespace", "engine.args", ["--data-parallel-size=2"], "[0]"),
    ("CacheNamespace", "engine.args", ["--seed=1", "-tp", "2"], "[1]"),
    ("CacheNamespace", "engine.args", ["--seed 1"], "[0]"),
    ("CacheNamespace", "engine.args", ["org/model"], ""),
    ("CacheNamespace", "engine.args", ["--enable-prompt-embeds"], "[0]"),
    ("CacheNamespace", "engine.args", ["--trust_request_chat_template"], "[0]"),
    ("CacheNamespace", "engine.args", ["--disable-prefix-caching"], "[0]"),
    ("CacheNamespace", "engine.args", ["--disable-lora"], "[0]"),
    ("CacheNamespace", "engine.args", ["--model-share-config.export=true"], "[0]"),
    ("CacheNamespace", "engine.args", ["--port=9000"], "[0]"),
    ("CacheNamespace", "engine.args", ["--api_server_count", "2"], ""),
    ("CacheNamespace", "engine.args", ["--port"], ""),
    ("CacheNamespace", "engine.image", "vllm/vllm-openai:v0.31.0", ""),
    ("CacheNamespace", "engine.image", "mirror:5000/vllm-openai-cpu:v0.9.2-x86@sha256:" + "0" * 64, ""),
    ("CacheNamespace", "engine.env", [{"name": "VLLM_BATCH_INVARIANT", "valueFrom": FROM_SECRET}], "[0]"),
    ("CacheNamespace", "engine.env", [{"name": "NCCL_DEBUG", "value": "x", "valueFrom": FROM_SECRET}], "[0]"),
    ("CacheNamespace", "engine.env", [{"name": "VLLM_USE_RUST_FRONTEND", "value": "1"}], "[0].name"),
    ("CacheNamespace", "engine.env", [{"name": "KVSCOPE_IDENTITY"}], "[0].name"),
    ("CacheNamespace", "engine.env", [{"name": "A"}, {"name": "A"}], ""),
    ("CacheNamespace", "engine", {"maxLoras": 4, "maxCpuLoras": 2}, ""),
    ("CacheNamespace", "engine.image", "vllm latest", ""),
    ("CacheNamespace", "cache.sizePerDevice", "1GB", ""),
    ("CacheNamespace", "cache.publicShare", "95%", ""),
    ("CacheNamespace", "runtime.maxPolicyAge", "5s", ""),
    ("CacheNamespace", "podTemplate.spec.containers", [{"name": "engine", "image": "x"}], "[0].name"),
    (
        "CacheNamespace",
        "podTemplate.spec.containers",
        [{"name": "spy", "volumeMounts": [{"name": "kvscope-bundle", "mountPath": "/b"}]}],
        "[0].volumeMounts[0].name",
    ),
    ("CacheNamespace", "podTemplate.spec.volumes", [{"name": "kvscope-store", "emptyDir": {}}], "[0].name"),
    ("CacheNamespace", "podTemplate.metadata.labels", {"kvscope.dev/serving": "true"}, ""),
    ("CacheNamespace", "publicPrefixes", [{"name": "p"}], "[0]"),
    ("CacheNamespace", "publicPrefixes", [PREFIX, PREFIX], ""),
    ("CacheNamespace", "publicPrefixes", [PREFIX | {"tools": [{}], "toolsConfigMapKeyRef": ENTRY}], "[0]"),
    ("CacheNamespace", "gateways", [GATEWAY], "[0]"),
    ("CacheNamespace", "gateways", [GATEWAY | KEYS | {"tenantHeader": "Authorization"}], "[0].tenantHeader"),
    ("CacheNamespace", "rollout", {"maxSurge": 0, "maxUnavailable": "0%"}, ""),
    ("CacheNamespace", "rollout.maxSurge", "two", ""),
]
ACCEPTED = [
    ("Model", "source.uri", "oci://registry:5000/org/repo@sha256:" + "0" * 64),
    ("Model", "source.uri", "pvc://claim"),
    ("Model", "interval", "1h30m"),
    ("Model", "source", {"subPath": "v1.2/..a b/", "include": ["tensors/", "*.jsonl", "eagle3"]}),
    ("Adapter", "servedNames", ["/models/Llama-3.3-70B", 'two "words" é']),
    *(("CacheNamespace", "engine.maxModelLen", length) for length in (4096, -1, "AUTO", "25.6k", "32K")),
    *(("CacheNamespace", "cache.sizePerDevice", size) for size in ("1e9", "1.5E+9", ".5Gi", "1Ei")),
    ("CacheNamespace", "engine.speculative", {"method": "eagle3", "numTokens": 3, "modelRef": {"name": "d"}}),
    ("SharingPolicy", "budget", {"guaranteed": 8192, "limit": "12.5%", "maxWait": "500ms"}),
    ("SharingPolicy", "budget", {"weight": 3, "maxConcurrent": 64, "maxQueued": 0, "maxWait": "1s"}),
    ("SharingPolicy", "budget.offload", {"guaranteed": 8192, "limit": "25%"}),
    ("SharingPolicy", "retention", {"maxIdle": "1h", "maxTier": "Memory"}),
    *(("CacheNamespace", "cache.offload.memory", size) for size in ("1Mi", 2**20, 2**40, "1e9", ".5Gi")),
    ("CacheNamespace", "cache.offload.disk", {"size": "500Gi", "claimName": "kv-cache"}),
    ("CacheNamespace", "engine.args", ["--seed", "-1", "--tokenizer-mode=auto", '--hf-overrides={"a": 1}']),
    ("CacheNamespace", "engine.env", [{"name": "OTEL_EXPORTER_OTLP_HEADERS", "valueFrom": FROM_SECRET}]),
    ("CacheNamespace", "engine.args", ["--enable_prefix_caching", "--host", "0.0.0.0", "--port=8000"]),
    ("CacheNamespace", "engine.image", "vllm/vllm-openai:v0.320.0"),
    ("CacheNamespace", "engine.image", "example/engine:v0.1.0"),
    ("CacheNamespace", "gateways", [GATEWAY | KEYS]),
    ("CacheNamespace", "rollout", {"maxSurge": "0%"}),
]


@pytest.fixture(scope="module")
def submit(plane):
    headers = {"Authorization": f"Bearer {plane.token}"}
    query = {"dryRun": "All", "fieldValidation": "Strict"}
    with httpx2.Client(base_url=plane.url, verify=plane.ssl_context(), headers=headers, timeout=60) as client:
        yield lambda manifest: client.post(path_of(manifest["kind"], "default"), params=query, json=manifest)


def manifest_with(kind, field, value):
    for part in reversed(field.split(".")):
        value = {part: value}
    return resource(kind, "x", **merged(GOOD[kind], value))


@pytest.mark.parametrize(("kind", "field", "value", "below"), BAD)
def test_a_bad_spec_is_refused_by_its_field(submit, kind, field, value, below):
    manifest = manifest_with(kind, field, value)
    assert f"spec.{field}{below}:" in submit(manifest).json()["message"]
    with pytest.raises(ValidationError) as refusal:
        KINDS[kind].model_validate(manifest, context=STRICT)
    assert ".".join(map(str, refusal.value.errors()[0]["loc"])).startswith(f"spec.{field}")


@pytest.mark.parametrize(("kind", "field", "value"), ACCEPTED)
def test_a_good_spec_reads_the_same_with_the_servers_defaults(submit, kind, field, value):
    manifest = manifest_with(kind, field, value)
    stored = submit(manifest).json()
    assert stored["kind"] == kind, stored["message"]
    assert (
        KINDS[kind].model_validate(stored).spec == KINDS[kind].model_validate(manifest, context=STRICT).spec
    )


def test_a_policy_must_select_and_a_cache_namespace_must_name_a_service(submit):
    unselective = resource("SharingPolicy", "x", cacheNamespaceRef={"name": "c"})
    assert "set tenants or tenantSelector" in submit(unselective).json()["message"]
    dotted = resource("CacheNamespace", "llama-3.1", **GOOD["CacheNamespace"])
    assert "metadata.name also names a Service" in submit(dotted).json()["message"]


def test_an_object_that_no_operator_has_seen_is_not_healthy(plane):
    for crd in crds():
        status = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"]
        assert status["default"] == {"observedGeneration": -1}
    plane.kubectl.apply(resource("Tenant", "unseen"))
    assert plane.kubectl.get("tenant/unseen")["status"]["observedGeneration"] == -1
    plane.kubectl("delete", "tenant/unseen")
