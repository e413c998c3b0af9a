"""What each of vLLM's flags becomes."""

import json
import shlex

import pytest

from kvscope_runtime.contract import engine_options as options
from tests.support.cli import kvscope

SERVE = "vllm serve org/base"
GPUS = {"limits": {"nvidia.com/gpu": 1}}


def as_flag(name, **config):
    return f"--{name} {shlex.quote(json.dumps(config))}"


def offloading(**extra):
    return as_flag("kv-transfer-config", kv_connector="OffloadingConnector", kv_connector_extra_config=extra)


def test_a_plain_command_keeps_its_name_for_clients_and_admits_them_as_one_tenant(imported):
    found = imported(None, "-n", "llm", "--", "vllm", "serve", "Org/My_Model.7B", "--revision", "v2")
    name = "my-model-7b"
    assert found.specs("Model") == {name: {"source": {"uri": "hf://Org/My_Model.7B@v2"}}}
    cache = {"modelRef": {"name": name}, "servedNames": ["Org/My_Model.7B"], "resources": GPUS}
    assert found.specs("CacheNamespace") == {name: cache}
    assert found.specs("SharingPolicy") == {name: {"cacheNamespaceRef": {"name": name}, "tenants": [name]}}
    assert found.text.count("namespace: llm") == 4 and f"kvscope key create {name} -n llm" in found.notes


@pytest.mark.parametrize(
    ("flags", "path", "value"),
    [
        (
            "-tp 2 -pp=3 -dp 2",
            "engine",
            {"tensorParallelSize": 2, "pipelineParallelSize": 3, "dataParallelSize": 2},
        ),
        ("-tp 2 -dp 4", "resources.limits", {"nvidia.com/gpu": 8}),
        ("-tp 4 -pp 2 --nnodes 2 --node-rank 0", "resources.limits", {"nvidia.com/gpu": 4}),
        ("-dp 4 --data-parallel-size-local 2", "replicas", 2),
        ("-dp 4 --data-parallel-size-local 2 -ep", "engine.nodes", 2),
        ("-dp 16 --nnodes 2 -ep", "engine.dataParallelSize", 16),
        ("--tensor_parallel_size 2 --tensor-parallel 4", "engine", {"tensorParallelSize": 4}),
        ("-q awq --max-model-len 32K", "engine", {"quantization": "awq", "maxModelLen": "32K"}),
        ("--max-model-len -1 --quantization None", "engine", {"maxModelLen": -1}),
        ("-cc.mode=3 -O2", "engine.args", ["--compilation-config.mode=3", "--optimization-level=2"]),
        ("--hf_overrides.a_b.c true", "engine.args", ["--hf-overrides.a_b.c=true"]),
        (
            "--enforce-eager=false --trust-remote-code True",
            "engine.args",
            ["--no-enforce-eager", "--trust-remote-code"],
        ),
        ("--cuda-graph-sizes 1 2", "engine.args", ["--cudagraph-capture-sizes", "1", "2"]),
        (
            "--limit-mm-per-prompt image=3,audio=0",
            "engine.args",
            ['--limit-mm-per-prompt={"image": 3, "audio": 0}'],
        ),
        ("--served-model-name 007 no 'a: b' 1e3", "servedNames", ["007", "no", "a: b", "1e3"]),
        ("--port 80 --host 0.0.0.0", "service", {"port": 80}),
        ("--ssl-certfile c.pem --ssl-keyfile k.pem", "service.tls", {"secretRef": {"name": "base-tls"}}),
        ("--kv-cache-memory-bytes 2G", "cache", {"sizePerDevice": "2Gi"}),
        ("--kv-offloading-size 1.5", "cache.offload", {"memory": "1536Mi"}),
        (f"-dp 2 {offloading(cpu_bytes_to_use=1 << 30)}", "cache.offload", {"memory": "2Gi"}),
        (
            offloading(cpu_bytes_to_use=1 << 30, secondary_tiers=[{"type": "fs", "root_dir": "/kv"}]),
            "cache.offload",
            {"memory": "1Gi", "disk": {"size": "4Gi"}},
        ),
        (
            "-sc.method mtp -sc.num_speculative_tokens 2",
            "engine",
            {"speculative": {"method": "mtp", "numTokens": 2}},
        ),
        (
            as_flag("speculative-config", method="glm_mtp", model="org/base", num_speculative_tokens=1),
            "engine",
            {"speculative": {"method": "glm_mtp", "numTokens": 1}},
        ),
        (
            "--speculative-model '[ngram]' --num-speculative-tokens 4 --ngram-prompt-lookup-max 3",
            "engine",
            {
                "speculative": {"method": "ngram", "numTokens": 4},
                "args": ['--speculative-config={"prompt_lookup_max": 3}'],
            },
        ),
    ],
)
def test_a_flag_becomes_its_field(imported, flags, path, value):
    assert imported(f"{SERVE} {flags}")[path] == value


def test_adapters_and_a_draft_become_objects(imported):
    cached = f"$HOME/.cache/huggingface/hub/models--org--sql/snapshots/{'a' * 40}/"
    modules = f"""--lora-modules SQL={cached} '{{"name": "sql", "path": "s3://bucket/two"}}'"""
    draft = as_flag("speculative-config", model="org/base-EAGLE3", revision="r", num_speculative_tokens=3)
    found = imported(f"{SERVE} --enable-lora --max-lora-rank 64 {modules} {draft}")
    assert {name: (a["servedNames"], a["source"]["uri"]) for name, a in found.specs("Adapter").items()} == {
        "sql": (["SQL"], f"hf://org/sql@{'a' * 40}"),
        "sql-2": (["sql"], "s3://bucket/two"),
    }
    assert found.specs("Model")["base-draft"] == {"source": {"uri": "hf://org/base-EAGLE3@r"}}
    speculative = {"method": "eagle3", "modelRef": {"name": "base-draft"}, "numTokens": 3}
    assert found["engine"] == {"speculative": speculative, "maxLoras": 1, "maxLoraRank": 64}


def test_caching_that_was_off_stays_off(imported):
    assert imported(f"{SERVE} --no-enable-prefix-caching").specs("SharingPolicy")["base"]["scope"] == "None"


def test_a_folder_of_this_machine_wins_over_a_repository_and_its_template_is_taken(imported, tmp_path):
    (tmp_path / "org" / "base").mkdir(parents=True)
    (tmp_path / "chat.jinja").write_text("{{ messages }}\n  é \n")
    found = imported(f"{SERVE} --chat-template chat.jinja")
    assert found.specs("Model")["base"]["source"] == {"uri": "pvc://models/org/base"}
    assert found.specs("ConfigMap") == {"base-template": {"chat_template.jinja": "{{ messages }}\n  é \n"}}
    assert "to do: org/base: pods cannot read this folder" in found.notes


def test_no_flag_or_variable_is_dropped_without_a_word(imported):
    """Those with a field have tests of their own."""
    fields = {*options.FIELDS, "config", "model", "tokenizer", "revision", "tokenizer-revision", "headless"}
    fields |= {
        "served-model-name",
        "api-key",
        "hf-token",
        "lora-modules",
        "enable-lora",
        "enable-ssl-refresh",
    }
    fields |= {
        name for name in options.FLAGS if name.startswith(("spec-", "specul", "ssl-", "kv-offl", "kv-tra"))
    }
    fields |= {"data-parallel-size-local"}
    names = [n for n in (*options.FLAGS, *options.NOT_IMPORTED) if n not in fields and n.islower()]
    names = [name for name in names if not name.startswith(("no-", "disable-"))]
    for start in range(0, len(names), 100):
        flags = [f"--{name}" + "=7" * bool(options.most_values(name)) for name in names[start : start + 100]]
        found = imported(f"{SERVE} {' '.join(flags)}")
        said = (f"left out: {flag.partition('=')[0]}: " in found.notes for flag in flags)
        assert [
            flag for flag, noted in zip(flags, said, strict=True) if noted == (flag in found["engine.args"])
        ] == []
    names = [
        n
        for n, option in options.VARIABLES.items()
        if option.reason and "TOKEN" not in n and n != "VLLM_API_KEY"
    ]
    found = imported(f"{' '.join(f'{name}=1' for name in names)} VLLM_BATCH_INVARIANT=1 {SERVE}")
    assert [name for name in names if f"left out: {name}: " not in found.notes] == []
    assert found["engine.env"] == [{"name": "VLLM_BATCH_INVARIANT", "value": "1"}]


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        (
            as_flag("kv-transfer-config", kv_connector="NixlConnector"),
            "left out: --kv-transfer-config (NixlConnector)",
        ),
        ("--distributed-executor-backend ray", "needs a Ray cluster"),
        ("-cc.level=3", "to do: -cc.level (--compilation-config.level): vLLM no longer starts with level"),
        ("-cc.pass_config.fuse_minimax_qk_norm=true", "no longer starts with fuse_minimax_qk_norm"),
        ("--omni", "belongs to vLLM-Omni"),
        ("--max-num-seqs $SEQS", "$SEQS is not known here; give --env SEQS=VALUE"),
        ("--max-model-len <your length>", "<your length> is not known here"),
        ("--max-loras 4", "without --enable-lora"),
        ("--seed=1 stray", "1 stray word(s)"),
        ("--max-num-sekqs 4", "did you mean --max-num-seqs?"),
    ],
)
def test_what_cannot_carry_over_is_named_with_the_reason(imported, flags, note):
    assert note in imported(f"{SERVE} {flags}").notes


def test_no_credential_is_printed(imported):
    found = imported(
        "HF_TOKEN=hunter2 AWS_SECRET_ACCESS_KEY=hunter2 HTTPS_PROXY=http://me:hunter2@proxy COPY=hunter2b "
        f"{SERVE} --api-key hunter2a hunter2b --otlp-traces-endpoint https://me:hunter2@otel "
        + as_flag("model-loader-extra-config", s3_secret_access_key="hunter2")
    )
    assert "hunter2" not in found.text + found.notes
    assert found.specs("Model")["base"]["source"]["secretRef"] == {"name": "base-hub"}
    assert found.specs("Tenant")["base"] == {"apiKeys": [{"secretRef": {"name": "base-keys"}}]}
    assert found.notes.count("it may hold a credential") == 5 and 'key1="$API_KEY1"' in found.notes


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("vllm serve ... --seed 1", "nothing names the model"),
        ("vllm serve $MODEL", "give --env MODEL=VALUE"),
        ("vllm serve '${MODEL}'", "render the template first"),
        ("vllm serve ./tiny.gguf", "is GGUF"),
        ("vllm serve gs://bucket/model", "no source"),
        (f"{SERVE} --dtype bf16", "spec.engine.dtype: must be"),
        (f"{SERVE} --dtype", "--dtype has no value"),
        (f"{SERVE} --speculative-config \"{{'a': 1}}\"", "not a JSON object"),
        (f"{SERVE} --config absent.yaml", "cannot find absent.yaml"),
        ("vllm bench serve --model org/base", "found nothing that starts vLLM"),
    ],
)
def test_a_refusal_prints_no_resource_and_names_the_cause(command, cause):
    result = kvscope("import", "-f", "-", stdin=command, code=1)
    assert result.stdout == "" and cause in result.stderr
