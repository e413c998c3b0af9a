"""Scripts, `docker run`, Compose, config files and workloads."""

import subprocess

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from kvscope.cli.errors import CliError
from kvscope.cli.importing import inputs, resources
from kvscope.cli.importing.shell import Shell
from tests.support.cli import kvscope

SCRIPT = """#!/bin/bash
set -euo pipefail
# vllm serve org/commented
MODEL=${MODEL:-org/base}
export VLLM_BATCH_INVARIANT=1
ARGS=(--max-num-seqs 8 --hf-overrides '{"a": "b c"}')
pip install extra && exec python3 -m vllm.entrypoints.openai.api_server \\
  --model "$MODEL" "${ARGS[@]}" \\
  -tp ${TP:-2} > server.log 2>&1 &
"""
SECRET = {"secretKeyRef": {"name": "hub", "key": "token"}}


def deployment(container=(), *, spec=(), **pod):
    main = {"name": "vllm", "image": "vllm/vllm-openai:v0.36.0", "args": ["org/base"], **dict(container)}
    template = {"spec": pod | {"containers": [main, *pod.get("containers", ())]}}
    head = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "base", "namespace": "llm"}}
    return head | {"spec": {"template": template, **dict(spec)}}


@pytest.mark.parametrize(
    "saved",
    [
        SCRIPT,
        "\ufeff" + SCRIPT.replace("\n", "\r\n"),
        SCRIPT.replace("\\\n", "\\  \n"),
        SCRIPT.replace(" \\\n", "\n"),
        f"```bash\n{SCRIPT}```\n",
        f"```bash\n{SCRIPT.strip()} ```\n",
    ],
    ids=["clean", "windows", "space-after-backslash", "lost-backslash", "markdown", "fence-on-the-line"],
)
def test_a_script_is_read_however_it_was_saved(imported, saved):
    found = imported(saved, "--env", "TP=4")
    assert found["servedNames"] == ["org/base"] and found["engine.tensorParallelSize"] == 4
    assert found["engine.args"] == ["--max-num-seqs=8", '--hf-overrides={"a": "b c"}']
    assert {"name": "VLLM_BATCH_INVARIANT", "value": "1"} in found["engine.env"]
    assert "left out: pip" in found.notes


@pytest.mark.parametrize(
    "start",
    [
        "/opt/env/bin/vllm serve",
        "python -m vllm.entrypoints.cli.main serve",
        "python src/vllm/entrypoints/cli/main.py serve",
        "python -m vllm.entrypoints.api_server --model",
        "python3.12 ../vllm/entrypoints/openai/api_server.py --model",
    ],
)
def test_every_way_to_start_vllm_says_the_same(imported, start):
    assert imported(f"{start} org/base -tp 2") == imported("vllm serve org/base -tp 2")


@pytest.mark.parametrize("start", ["python tools/api_server.py --model", "not-vllm serve"])
def test_another_program_is_not_taken_for_vllm(start):
    assert "found nothing" in kvscope("import", "-f", "-", stdin=f"{start} org/base", code=1).stderr


def test_vllm_omni_is_named_under_its_own_command_too(imported):
    assert imported("vllm-omni serve org/base") == imported("vllm serve org/base --omni")


@pytest.mark.parametrize(
    "start",
    [
        "bash <<END",
        "cat <<END | sh -e",
        "sh -s -- first <<END",
        "docker run -i --entrypoint=bash some/image:v0.36.0 -s <<END",
        "docker run -i some/image:v0.36.0 sh <<END",
    ],
)
@pytest.mark.parametrize(("end", "sizes"), [("END", [2, 3]), ("'END'", [4, None])])
def test_a_shell_reads_its_script_from_a_here_document(imported, start, end, sizes):
    inner = "N=4; M=3; bash\nvllm serve org/base -tp $N" + " -pp \\$M" * (end == "END")
    found = imported(f"N=2; M=5\n{start.replace('END', end)}\n{inner}\nEND\nbash\n")
    assert [found[f"engine.{kind}ParallelSize"] for kind in ("tensor", "pipeline")] == sizes


@pytest.mark.parametrize("write", ["cat > c.yaml <<END", "cat <<END > c.yaml", "sudo tee c.yaml <<END"])
def test_a_config_file_may_be_written_by_the_script(imported, write):
    script = f"N=2; date > log\n{write}\ntensor-parallel-size: $N\nEND\nvllm serve org/base --config c.yaml"
    assert imported(script)["engine"] == {"tensorParallelSize": 2}


@pytest.mark.parametrize("option", ["--entrypoint=", "--entrypoint ''", '--name=""'])
def test_an_empty_option_of_docker_takes_no_other_word(imported, option):
    found = imported(f"docker run {option} -e VLLM_BATCH_INVARIANT=1 some/image:v0.36.0 vllm serve org/base")
    assert found["engine"] == {
        "image": "some/image:v0.36.0",
        "env": [{"name": "VLLM_BATCH_INVARIANT", "value": "1"}],
    }


def test_nothing_in_a_script_is_run(imported, tmp_path):
    found = imported("touch a; vllm serve org/base --seed $(touch b) -tp `touch c`")
    assert list(tmp_path.iterdir()) == [] and found["engine"] is None


@pytest.mark.parametrize(
    ("kind", "dtype", "variables"),
    [("a", "half", ["A"]), ("b", "float32", ["B"]), ("c", "bfloat16", []), (None, "half", ["A"])],
)
def test_the_branches_of_an_if_are_never_mixed(imported, kind, dtype, variables):
    script = """
        if [ "$KIND" = a ]; then TYPE=half; export A=1
        elif [[ $KIND == b ]]; then
          if [ -z "" ]; then TYPE=float32; else TYPE=wrong; fi; export B=1
        else TYPE=bfloat16; fi
        vllm serve org/base --dtype $TYPE"""
    found = imported(f"KIND={kind}\n" * bool(kind) + script)
    assert (found["engine.dtype"], [each["name"] for each in found["engine.env"] or ()]) == (dtype, variables)
    assert ("first branch" in found.notes) == (kind is None)


def test_two_servers_get_two_sets_and_a_headless_node_gets_none(imported):
    found = imported("vllm serve a/base &\nvllm serve b/base --port 81 &\nvllm serve a/base --headless")
    assert {n: c["servedNames"] for n, c in found.specs("CacheNamespace").items()} == {
        "base": ["a/base"],
        "base-2": ["b/base"],
    }
    assert "--headless" in found.notes


WORD = st.lists(
    st.sampled_from(
        ["a", "-b=", "'c \"$V'", '"d $V \\" \\x"', "$V", "${V}", "${U:-e f}", '"${U:-g h}"', "\\ ", "''", "é"]
    ),
    min_size=1,
    max_size=3,
).map("".join)


@settings(max_examples=60)
@given(st.lists(WORD, max_size=4))
def test_words_are_split_as_bash_splits_them(words):
    script = f"V=' 1  2'; U=; printf '%s\\0' {' '.join(words)} end"
    printed = subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout
    ((_, _, *read),) = Shell().commands(script)
    assert [*filter(None, read)] == [*filter(None, printed.decode().split("\0"))]


PIECES = """
    vllm serve org/base docker run -e -v -p sh -c if then else fi [ ] = ! ; && | ( ) ' " ` $ ${ } $(
    <<EOF EOF < > \\ A=1 A=( export -tp -dp --nnodes 0 -1 2 1e999 --port --lora-modules a=b {} [] null
    --speculative-config -sc.model -sc.method.x --kv-transfer-config.kv_connector --kv-offloading-size
    --config --chat-template --api-key --enable-lora
"""


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*PIECES.split(), "\n"]), max_size=8), st.booleans())
def test_any_text_is_imported_or_refused_with_a_message(pieces, after_a_command):
    try:
        servers = inputs.servers([" ".join(["vllm serve org/base"] * after_a_command + pieces)], (), {})
        assert resources.imported(servers, name=None, namespace=None, accelerator=None)[0].objects
    except CliError as error:
        assert str(error) and "\0" not in str(error)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("vllm serve 'org/base", "the ' on line 1 of the command is never closed"),
        ("A=1 " * 5000, "may have 4,096 words"),
        ("A=aaaaaaaa\n" + 'A="$A$A$A$A"\n' * 20, "expand to over 1 MiB"),
        ("#" * (2 << 20), "larger than 1 MiB"),
        ("vllm serve org/base".encode("utf-16"), "not UTF-8"),
        ("kind: Deployment\nspec: {template: {spec: {containers: 5}}}", "it is malformed"),
    ],
    ids=lambda text: text[:20],
)
def test_broken_or_endless_input_is_refused(text, cause):
    assert cause in kvscope("import", "-f", "-", stdin=text, code=2).stderr


def test_docker_run_and_compose_say_the_same(imported):
    image = "vllm/vllm-openai-rocm:v0.36.0"
    run = imported(
        "sudo docker run -itd --name x --device=/dev/kfd -p 127.0.0.1:80:9000 -p 81:9001 "
        f"-e VLLM_ROCM_USE_AITER=1 -v /data:/data {image} org/base "
        "--port 9000 -tp 2 --hf-overrides '{\"a\": 1}'"
    )
    service = {
        "image": image,
        "command": "${MODEL:-org/base} --port 9000\n-tp ${TP} --hf-overrides '{\"a\": 1}'",
        "environment": {"VLLM_ROCM_USE_AITER": 1},
        "ports": [{"published": 80, "target": 9000}, "81:9001"],
        "healthcheck": {"test": "true"},
    }
    compose = imported(yaml.dump({"services": {"ui": {"image": "nginx"}, "llm": service}}), "--env", "TP=2")
    assert run.text == compose.text
    assert (run["service"], run["engine.image"]) == ({"port": 80}, image)
    assert run["resources.limits"] == {"amd.com/gpu": 2}
    assert "docker's --device, -v /data" in run.notes and "left out: healthcheck" in compose.notes


def test_a_config_file_is_read_alone_or_under_a_command(imported, tmp_path):
    config = "model: org/base\ntensor_parallel_size: 2\nenforce-eager: true\n"
    config += "served-model-name: [a, b]\nhf-overrides: {a: 1}\n"
    (tmp_path / "config.yaml").write_text(config)
    alone = imported(config)
    assert alone["engine"] == {
        "tensorParallelSize": 2,
        "args": ["--enforce-eager", '--hf-overrides={"a": 1}'],
    }
    assert alone["servedNames"] == ["a", "b"]
    named = imported(None, "--", "vllm", "serve", "org/other", "-tp", "4", "--config", "config.yaml")
    beside = imported(None, "-f", "config.yaml", "--", "vllm", "serve", "org/other", "-tp", "4")
    assert named.text == beside.text and "hf://org/other@main" in named.text
    assert named["engine"] == alone["engine"] | {"tensorParallelSize": 4}


def test_a_deployment_gives_its_pod_and_names_the_rest(imported):
    container = {
        "command": ["/bin/sh", "-c"],
        "args": ["vllm serve $(MODEL) --api-key $KEY --config /etc/vllm/c.yaml"],
        "env": [
            {"name": "MODEL", "value": "org/base"},
            {"name": "HF_TOKEN", "valueFrom": SECRET},
            {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "old", "key": "api.key"}}},
        ],
        "resources": {"limits": {"nvidia.com/gpu": "2", "cpu": 0.5}},
        "volumeMounts": [{"name": "config", "mountPath": "/etc/vllm"}],
        "readinessProbe": {"tcpSocket": {"port": 8000}},
    }
    sidecar = {"name": "proxy", "image": "proxy", "env": [{"name": "UPSTREAM_TOKEN", "value": "hunter2"}]}
    pod = {"nodeSelector": {"gpu": "big"}, "hostIPC": True, "containers": [sidecar]}
    pod["volumes"] = [{"name": "config", "configMap": {"name": "vllm"}}]
    items = [
        deployment(container, spec={"replicas": 3, "strategy": {"type": "Recreate"}}, **pod),
        {"kind": "ConfigMap", "metadata": {"name": "vllm"}, "data": {"c.yaml": "max-model-len: 4096"}},
        {"kind": "HorizontalPodAutoscaler", "metadata": {"name": "base"}},
    ]
    found = imported({"kind": "List", "items": items})
    assert list(found.specs("CacheNamespace")) == ["kv-base"] and "namespace: llm" in found.text
    assert (found["replicas"], found["rollout"], found["engine.maxModelLen"]) == (3, {"maxSurge": 0}, 4096)
    assert found["resources"] == {"limits": {"nvidia.com/gpu": "2", "cpu": "0.5"}}
    assert found["podTemplate.spec"] == {
        "nodeSelector": {"gpu": "big"},
        "containers": [sidecar | {"env": []}],
    }
    assert found.specs("Model")["kv-base"]["source"]["secretRef"] == {"name": "hub"}
    for subject in ("hostIPC", "readinessProbe", "UPSTREAM_TOKEN of proxy", "HorizontalPodAutoscaler base"):
        assert f"left out: {subject}: " in found.notes
    assert "get secret old -o 'jsonpath={.data.api\\.key}' -n llm" in found.notes


def test_weights_on_a_claim_stay_there_and_an_old_image_is_left_behind(imported):
    mount = {"name": "weights", "mountPath": "/models", "subPath": "prod"}
    container = {
        "image": "vllm/vllm-openai:v0.9.1",
        "args": ["--model=/models/base"],
        "volumeMounts": [mount],
    }
    found = imported(
        deployment(container, volumes=[{"name": "weights", "persistentVolumeClaim": {"claimName": "w"}}])
    )
    assert found.specs("Model")["kv-base"] == {"source": {"uri": "pvc://w/prod/base"}}
    assert (found["servedNames"], found["engine"]) == (["/models/base"], None)
    assert "left out: the image" in found.notes


def test_a_leader_worker_set_becomes_a_group(imported):
    container = {
        "command": ["sh", "-c", "start-ray $(LWS_GROUP_SIZE); vllm serve org/base -tp 8 -pp 2"],
        "args": [],
    }
    group = {"size": 2, "leaderTemplate": deployment(container)["spec"]["template"], "workerTemplate": {}}
    found = imported(
        {"kind": "LeaderWorkerSet", "metadata": {"name": "big"}, "spec": {"leaderWorkerTemplate": group}}
    )
    assert (found["engine.nodes"], found["engine.pipelineParallelSize"]) == (2, 2)
    assert "left out: start-ray" in found.notes
