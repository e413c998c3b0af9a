"""Every input of the identity, and every change that is none."""

import pytest

from kvscope.plan.core.world import Defaults
from kvscope.sandbox.resources import policy, resource, secret, tenant
from tests.support.simulation import MODEL, config_map

TAG = "example.com/vllm:latest"
IMAGES = [f"example.com/vllm@sha256:{digit * 64}" for digit in "123"]
ARGS = ["--max-num-seqs=8", "--hf-overrides", '{"rope_theta": 1}', "--seed=1"]
ENV = [{"name": "VLLM_BATCH_INVARIANT", "value": "0"}]


def file(path, text="changed"):
    return lambda sim: sim.sources["hf://org/base"].update({path: text})


def cache(**spec):
    return lambda sim: sim.patch("CacheNamespace", "chat", spec=spec)


def engine(**fields):
    return cache(engine=fields)


def model(**spec):
    return lambda sim: sim.patch("Model", "base", spec=spec)


def applied(*manifests):
    return lambda sim: sim.apply(*manifests)


@pytest.fixture
def served(sim):
    sim.sources |= {
        TAG: IMAGES[0],
        "example.com/vllm:same": IMAGES[0],
        "mirror.example.com/vllm:latest": f"mirror.{IMAGES[0]}",
        "hf://org/copy": dict(MODEL),
        "hf://org/words": {"tokenizer.json": "other"},
        "hf://org/lora": {"adapter_model.safetensors": "lora"},
    }
    sim.apply(config_map("templates", chat="{{ messages }}"))
    return sim.serve("a", engine={"image": TAG, "maxLoras": 1, "args": ARGS, "env": ENV})


INPUTS = [
    ("weights", file("model.safetensors")),
    ("weights", file("model-00002.safetensors")),
    ("config", file("config.json")),
    ("config", file("generation_config.json")),
    ("tokenizer", file("tokenizer.json")),
    ("tokenizer", model(tokenizer={"uri": "hf://org/words"})),
    ("chatTemplate", file("chat_template.jinja")),
    ("chatTemplate", model(chatTemplate={"configMapKeyRef": {"name": "templates", "key": "chat"}})),
    ("processor", file("preprocessor_config.json")),
    ("code", file("modeling.py")),
    ("code", model(source={"exclude": ["*.py"]})),
    ("engine.image", lambda sim: sim.sources.update({TAG: IMAGES[1]})),
    ("engine.image", engine(image=IMAGES[2])),
    ("engine.dtype", engine(dtype="float16")),
    ("engine.kvCacheDtype", engine(kvCacheDtype="fp8")),
    ("engine.quantization", engine(quantization="awq")),
    ("engine.blockSize", engine(blockSize=64)),
    ("engine.tensorParallelSize", engine(tensorParallelSize=2)),
    ("engine.dataParallelSize", engine(dataParallelSize=2)),
    ("engine.maxModelLen", engine(maxModelLen=2048)),
    ("engine.maxLoraRank", engine(maxLoraRank=64)),
    ("engine.args.pipeline-parallel-size", engine(args=[*ARGS, "--pipeline-parallel-size=2"])),
    ("engine.args.hf-overrides", engine(args=[ARGS[0], '--hf-overrides={"rope_theta": 2}', ARGS[3]])),
    ("engine.args.hf-overrides", engine(args=[*ARGS, "--hf_overrides.sliding_window=8"])),
    ("engine.args.a-flag-of-next-year", engine(args=[*ARGS, "--a-flag-of-next-year"])),
    ("engine.args.seed", engine(args=ARGS[:3])),
    ("engine.env.VLLM_BATCH_INVARIANT", engine(env=[{"name": "VLLM_BATCH_INVARIANT", "value": "1"}])),
    ("engine.env.UNHEARD_OF", engine(env=[*ENV, {"name": "UNHEARD_OF"}])),
]
RESTARTS = [
    ("resources", cache(resources={"limits": {"memory": "8Gi"}})),
    ("cache.sizePerDevice", cache(cache={"sizePerDevice": "2Gi"})),
    ("cache.offload", cache(cache={"offload": {"memory": "2Gi"}})),
    ("cache.offload", cache(cache={"offload": {"disk": {"size": "2Gi", "claimName": "kv"}}})),
    ("podTemplate", cache(podTemplate={"spec": {"nodeSelector": {"gpu": "h100"}}})),
    ("runtime.image", cache(runtime={"image": "example.com/kvscope:2"})),
    ("runtime.resources", cache(runtime={"resources": {"limits": {"cpu": 1}}})),
    ("runtime.env", cache(runtime={"env": [{"name": "HTTPS_PROXY", "value": "http://proxy:3128"}]})),
    ("rollout.drainTimeout", cache(rollout={"drainTimeout": "5m"})),
    ("storage.sourceClaims", cache(storage={"sourceClaims": ["adapters"]})),
    ("engine.maxLoras", engine(maxLoras=4)),
    ("engine.image", engine(image="mirror.example.com/vllm:latest")),
    ("engine.args", engine(args=[*ARGS, "--gpu-memory-utilization=0.8"])),
    ("engine.env", engine(env=[*ENV, {"name": "OTEL_X", "valueFrom": {"secretKeyRef": {"name": "a"}}}])),
]
NOTHING = {
    "a README": file("README.md"),
    "a pickle that is never fetched": file("pytorch_model.bin"),
    "the same content elsewhere": model(source={"uri": "hf://org/copy", "endpoint": "https://mirror"}),
    "the interval": model(interval="1h"),
    "a source that is down": lambda sim: sim.sources.pop("hf://org/base"),
    "a registry that is down": lambda sim: sim.sources.pop(TAG),
    "another tag of the same image": engine(image="example.com/vllm:same"),
    "flags reordered and respelled": engine(args=["--seed", "1", f"--hf_overrides={ARGS[2]}", ARGS[0]]),
    "flags that repeat what kvscope sets": engine(args=[*ARGS, "--enable-prefix-caching", "--port", "8000"]),
    "a default written out": cache(engine={"dtype": "auto"}, rollout={"drainTimeout": "120s"}),
    "no tier, written out": cache(cache={"offload": {}}),
    "replicas": cache(replicas=3),
    "served names": cache(servedNames=["other"]),
    "eviction": cache(cache={"eviction": "LRU"}),
    "a public prefix": cache(publicPrefixes=[{"name": "p", "system": "Hello"}]),
    "the Service": cache(service={"port": 80}),
    "the pace of a roll": cache(rollout={"maxSurge": 0, "progressDeadline": "3h"}),
    "a Tenant": applied(*tenant("b", key="b" * 20)),
    "a second key": applied(secret("a-keys", backend="a-key-0123456789abcdef", new="n" * 20)),
    "a budget": applied(policy("everyone", cache="chat", tenantSelector={}, budget={"limit": "50%"})),
    "an Adapter": applied(
        resource("Adapter", "x", modelRef={"name": "base"}, source={"uri": "hf://org/lora"})
    ),
    "the operator's defaults": lambda sim: setattr(sim, "defaults", Defaults(IMAGES[2], "kvscope:2")),
}


@pytest.mark.parametrize(("cause", "change"), INPUTS, ids=[name for name, _ in INPUTS])
def test_an_identity_input_rolls_the_version_and_is_named(served, cause, change):
    before, template, salt = served.status("CacheNamespace", "chat"), served.template(), served.salt("a")
    change(served)
    after = served.settle().status("CacheNamespace", "chat")
    assert (after["version"], after["reason"]) == (2, "Serving")
    assert after["identity"] != before["identity"]
    assert after["lastRoll"]["cause"].startswith(f"{cause} changed")
    assert served.events[-1].startswith(f"NewVersion: version 2: {cause} changed")
    assert served.template() != template
    assert served.salt("a") not in (salt, 401, 403)


@pytest.mark.parametrize(("cause", "change"), RESTARTS, ids=[name for name, _ in RESTARTS])
def test_a_setting_of_the_pod_restarts_it_within_the_version(served, cause, change):
    template, salt = served.template(), served.salt("a")
    change(served)
    assert served.settle().events[-1] == f"Restarting: version 1: {cause} changed"
    assert served.template() != template
    assert served.salt("a") == salt


@pytest.mark.parametrize("change", NOTHING.values(), ids=NOTHING)
def test_any_other_change_restarts_nothing_and_keeps_the_cache(served, change):
    template, salt = served.template(), served.salt("a")
    change(served)
    assert served.settle().status("CacheNamespace", "chat")["version"] == 1
    assert (served.template(), served.salt("a")) == (template, salt)


def test_new_defaults_wait_for_the_next_roll(sim):
    template = sim.serve().template()
    sim.defaults = Defaults(IMAGES[1], "example.com/kvscope:2")
    assert sim.settle().template() == template
    file("model.safetensors")(sim)
    containers = sim.settle().template()["spec"]["containers"]
    assert [container["image"] for container in containers] == [IMAGES[1], "example.com/kvscope:2"]
    assert "engine.image, weights, runtime.image changed" in sim.events[-1]


@pytest.mark.parametrize("text", ["a\nb", "a\nb\n", "\ufeffa\r\nb\r\n"])
def test_a_chat_template_is_the_same_however_it_was_saved(served, text):
    served.apply(config_map("templates", chat=text))
    model(chatTemplate={"configMapKeyRef": {"name": "templates", "key": "chat"}})(served)
    assert served.settle().bundles().bundle.version.chat_template == "a\nb\n"


@pytest.mark.parametrize(
    "flag",
    [
        "--kv-transfer-conf={}",
        "--kv_events_config.topic=x",
        "--confi",
        "--api",
        "--disable-prefix",
        "--port=1",
    ],
)
def test_a_refused_flag_is_refused_in_any_spelling_and_the_old_version_serves_on(served, flag):
    template = served.template()
    engine(args=[flag], dtype="float16")(served)
    status = served.settle().status("CacheNamespace", "chat", "Stalled")
    assert status["reason"] == "InvalidSpec" and status["message"].startswith("spec.engine.args: remove --")
    assert served.template() == template


def test_an_edit_of_model_and_engine_is_one_roll_even_if_the_new_source_is_slow(served):
    model(source={"uri": "hf://org/next"})(served)
    engine(dtype="float16")(served)
    status = served.settle().status("CacheNamespace", "chat")
    assert (status["version"], status["reason"]) == (1, "ModelNotReady")
    served.sources["hf://org/next"] = MODEL | {"model.safetensors": "next"}
    assert served.settle().events[-1].startswith("NewVersion: version 2: engine.dtype, weights changed")


@pytest.mark.parametrize(
    ("tokens", "spellings"),
    [(32768, [32768, "32768", "32K", "32.768k"]), (10**6, ["1m", "1000k"]), (-1, ["auto", "Auto", -1, "-1"])],
)
def test_a_length_is_the_same_however_it_is_written(served, tokens, spellings):
    for spelling in spellings:
        engine(maxModelLen=spelling)(served)
        assert served.settle().status("CacheNamespace", "chat")["version"] == 2
    assert served.bundles().bundle.version.identity["engine.maxModelLen"] == str(tokens)
    assert f"--max-model-len={tokens}" in served.template()["spec"]["containers"][0]["args"]


def test_a_size_is_the_same_however_it_is_written(served):
    for size in ("1e9", "1G", 10**9, "+.001T", "1000.M", "10000000000E-1"):
        cache(cache={"sizePerDevice": size})(served)
        assert (
            f"--kv-cache-memory-bytes={10**9}" in served.settle().template()["spec"]["containers"][0]["args"]
        )
    assert sum(event.startswith("Restarting") for event in served.events) == 1


def test_a_chat_template_is_given_once(served):
    model(chatTemplate={"configMapKeyRef": {"name": "templates", "key": "chat"}})(served)
    engine(args=["--chat-template", "chat_template.jinja"])(served)
    assert (
        "remove --chat-template, or" in served.settle().status("CacheNamespace", "chat", "Stalled")["message"]
    )


def test_included_files_count_for_their_part(served):
    served.sources["hf://org/base"] |= {"tensors/a.safetensors": "a", "tokenizer.jsonl": "words"}
    assert served.settle().status("CacheNamespace", "chat")["version"] == 1
    model(source={"include": ["tensors", "*.jsonl"]})(served)
    assert served.settle().events[-1].startswith("NewVersion: version 2: tokenizer, weights changed")
