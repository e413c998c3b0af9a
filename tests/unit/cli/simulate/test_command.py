import bz2
import gzip
import json
import lzma
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from kvscope.cli.main import build

# Three conversations behind one system prompt, and a second turn of the first.
TURNS = [(9, [0, 1, 90]), (9, [0, 2, 91]), (9, [0, 3, 92]), (13, [0, 1, 4, 93])]
LINES = [
    json.dumps({"timestamp": 0, "input_length": n, "output_length": 5, "hash_ids": ids}) for n, ids in TURNS
]
TRACE = "\n".join(LINES) + "\n"


@pytest.fixture
def simulate(tmp_path):
    def run(*options, trace=TRACE, suffix=""):
        path = tmp_path / f"trace.jsonl{suffix}"
        path.write_bytes(trace if isinstance(trace, bytes) else trace.encode())
        return CliRunner().invoke(
            build(), ["simulate", str(path), "--block-size", "4", *options], env={"COLUMNS": "200"}
        )

    return run


def test_json_gives_the_shares_of_prompt_tokens_reused(simulate):
    result = json.loads(simulate("--tenants", "3", "--json").stdout)
    assert [result[name] for name in ("stock", "kvscope", "optimal")] == [8 / 40] * 3
    assert (result["unisolated"], result["isolation_cost"]) == (16 / 40, 8 / 40)
    assert result["by_tenant"]["tenant-1"] == {"prompt_tokens": 22, "stock": 8 / 22, "kvscope": 8 / 22}


def test_one_tenant_pays_nothing_for_isolation(simulate):
    result = json.loads(simulate("--tenants", "1", "--json").stdout)
    assert result["stock"] == result["unisolated"] == 16 / 40


def test_the_table_says_what_isolation_costs(simulate):
    output = simulate("--by-tenant").stdout
    assert "Isolation costs stock LRU 20.0 points" in output
    assert ["kvscope", "20.0%", "1.00x"] in [line.split() for line in output.splitlines()]
    assert "tenant-3" in output


def test_a_lines_own_tenant_is_kept_and_stays_text(simulate):
    trace = "\n".join(json.dumps(json.loads(line) | {"tenant": "[bold]x"}) for line in LINES)
    assert "[bold]x" in simulate("--by-tenant", trace=trace).stdout
    assert json.loads(simulate("--json", trace=trace).stdout)["stock"] == 16 / 40


def test_a_limit_applies_to_kvscope_alone(simulate):
    result = json.loads(simulate("--limit", "4", "--json").stdout)
    assert (result["stock"], result["kvscope"]) == (8 / 40, 4 / 40)


def test_requests_too_large_for_the_cache_are_counted(simulate):
    assert "counted as misses: 1 of" in simulate("--blocks", "3").stdout


@pytest.mark.parametrize(
    "saved",
    [
        TRACE.replace("\n", "\r\n"),
        TRACE.replace("\n", "\r"),
        "\ufeff" + TRACE,
        "\n" + TRACE.replace("\n", "\n \n"),
        TRACE.rstrip(),
        TRACE.replace(": 9,", ": 9.0,").replace(": 13,", ': "13",').replace("[0, 2", '["0", 2.0'),
    ],
)
def test_a_trace_as_people_save_it_gives_the_same_result(simulate, saved):
    assert simulate("--json", trace=saved).stdout == simulate("--json").stdout != ""


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"input_length": 9, "hash_ids": [0,', "not a JSON object"),
        ("[1, 2]", "not a JSON object"),
        ("[" * 100_000, "not a JSON object"),
        ('{"input_length": 9}', "hash_ids: field required"),
        ('{"input_length": -1, "hash_ids": []}', "input_length: input should be greater"),
        ('{"input_length": 4, "hash_ids": [null]}', "hash_ids: input should be"),
        ('{"input_length": 1, "hash_ids": [], "timestamp": "noon"}', "timestamp: should be milliseconds"),
        ('{"input_length": 1, "hash_ids": [], "timestamp": NaN}', "timestamp: should be milliseconds"),
        ('{"input_length": 1, "hash_ids": [], "timestamp": 1e300}', "timestamp: should be milliseconds"),
        ('{"input_length": 900, "hash_ids": [1, 2]}', "--block-size"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_named_by_number(simulate, line, message):
    result = simulate(trace=f"{LINES[0]}\n\n{line}\n")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "line 3: " in result.stderr
    assert message in result.stderr


@pytest.mark.parametrize(
    ("trace", "message"),
    [
        (b"\n", "no requests"),
        (gzip.compress(TRACE.encode()), "not UTF-8"),
        (TRACE.encode("utf-16"), "not UTF-8"),
    ],
    ids=["empty", "gzip", "utf-16"],
)
def test_a_file_that_is_no_trace_is_refused_with_the_cause(simulate, trace, message):
    result = simulate(trace=trace)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    "option",
    [("--limit", "150%"), ("--limit", "0"), ("--guaranteed", "lots"), ("--plot", "x.doc"), ("--blocks", "0")],
)
def test_a_bad_option_is_named(simulate, option):
    result = simulate(*option)
    assert result.exit_code == 2
    assert option[0] in result.stderr


@pytest.mark.parametrize(("suffix", "codec"), [(".xz", lzma), (".GZ", gzip), (".bz2", bz2)])
def test_a_compressed_trace_gives_the_same_result_and_a_damaged_one_is_refused(simulate, suffix, codec):
    packed = codec.compress(("\ufeff" + TRACE.replace("\n", "\r\n")).encode())
    assert simulate("--json", trace=packed, suffix=suffix).stdout == simulate("--json").stdout != ""
    for damaged in (packed[:-9], packed[:20] + bytes(20) + packed[40:], TRACE.encode()):
        result = simulate(trace=damaged, suffix=suffix)
        assert (result.exit_code, result.stdout) == (2, "")
        assert "Cannot decompress" in result.stderr


@pytest.mark.parametrize("filler", [b"7", b" "])
def test_a_line_of_a_hundred_gigabytes_is_refused_without_reading_it(simulate, filler):
    trace = bz2.compress(TRACE.encode()) + bz2.compress(filler * (1 << 20)) * 100_000
    assert "line 5: longer than 16,777,216 characters" in simulate(trace=trace, suffix=".bz2").stderr


def test_the_plot_is_drawn_around_the_chosen_size(simulate, tmp_path):
    result = simulate("--blocks", "8", "--json", "--plot", str(tmp_path / "reuse.png"))
    assert [point["blocks"] for point in json.loads(result.stdout)["curve"]] == [1, 2, 4, 8, 16, 32, 64]
    assert (tmp_path / "reuse.png").read_bytes().startswith(b"\x89PNG")


def test_a_memory_tier_keeps_what_the_device_loses_and_has_a_curve_of_its_own(simulate, tmp_path):
    options = ("--blocks", "4", "--tenants", "3", "--json")
    assert json.loads(simulate(*options).stdout)["kvscope"] == 0
    result = json.loads(simulate(*options, "--offload-blocks", "8", "--plot", str(tmp_path / "a.svg")).stdout)
    assert [result[name] for name in ("stock", "kvscope", "optimal")] == [8 / 40] * 3
    curve = {point["offload_blocks"]: point["kvscope"] * 40 for point in result["offload_curve"]}
    assert curve == {1: 0, 2: 0, 4: 0, 8: 8, 16: 8, 32: 8, 64: 8}
    assert "Memory tier" in (tmp_path / "a.svg").read_text()


def test_it_needs_no_vllm():
    code = "import sys, kvscope.cli.simulate.report; assert not {'vllm', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_models_layers_come_from_its_config(simulate, tmp_path):
    config = {"text_config": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}}
    (tmp_path / "config.json").write_text("\ufeff" + json.dumps(config) + "\r\n")
    lines = [{"input_length": 17, "hash_ids": [0, 1, number, number]} for number in (5, 6, 7)]
    trace = "\n".join(map(json.dumps, lines))
    result = json.loads(simulate("--model", str(tmp_path), "--tenants", "1", "--json", trace=trace).stdout)
    assert result["model"]["kinds"] == ["window", "full"]
    assert [result[name] * 51 for name in ("stock", "kvscope", "optimal")] == pytest.approx([8, 16, 16])
    assert "only under full attention" in simulate("--model", str(tmp_path), "--offload-blocks", "8").stderr


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "Give a model's folder"),
        ("{", "Invalid JSON"),
        ("{}", "neither layer_types nor num_hidden_layers"),
        ('{"layer_types": ["novel"]}', "layers of the type 'novel'"),
        ('{"layer_types": ["sliding_attention"]}', "size of its layers' window"),
        ('{"num_hidden_layers": 2, "sliding_window": -1}', "sliding_window"),
    ],
)
def test_a_config_that_cannot_be_read_is_refused_with_the_cause(simulate, tmp_path, config, message):
    if config:
        (tmp_path / "config.json").write_text(config)
    result = simulate("--model", str(tmp_path))
    assert result.exit_code != 0
    assert message in f"{result.output}{result.exception}"
