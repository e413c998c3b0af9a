"""Flags, as vLLM's own parser reads them."""

from unittest import mock

import pytest
from vllm.utils.argparse_utils import human_readable_int_or_auto

from kvscope.api.engine import tokens_in
from kvscope_runtime.contract import engine_options as options
from kvscope_runtime.contract import identity
from kvscope_runtime.contract.files import content_digest
from kvscope_runtime.gate.access.errors import Unfit
from kvscope_runtime.gate.sync.store import StoreView
from kvscope_runtime.vllm_bridge.api_server import named_files, settings
from tests.support.content import version_of


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ('--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_both"}', "--kv-transfer-config"),
        ("--kv-events-config.enable_kv_cache_events=true", "--kv-events-config"),
        ("--enable_log_requests", "prompts to the log"),
        ("--scheduler-c=my.Scheduler", "--scheduler-cls is set by kvscope"),
        ("-dpl=2", "--data-parallel-size-local"),
        ("--enable-prompt-embeds", "--enable-prompt-embeds"),
        ("--config=more.yaml", "unseen"),
        ("--prefix-caching-hash-algo=xxhash", "--prefix-caching-hash-algo is set by kvscope"),
        ('--speculative-config={"method":"suffix"}', "other tenants' responses"),
        ("--spec-method=suffix", "other tenants' responses"),
        ('-sc={"method":"eagle","model":"org/draft"}', "engine.speculative.modelRef"),
        ("-sc.model=org/draft", "engine.speculative.modelRef"),
        ("--spec-mod=/models/draft", "engine.speculative.modelRef"),
        ("--needs-kvscope-feature=ofNextYear", "older than the feature ofNextYear"),
        ("--trust-request-chat-template", "own template"),
        ("--no-enable-prefix-caching", "set by kvscope"),
        ("--port=9000", "--port is set by kvscope"),
        ("some/model", "--model has a field"),
        ("--max-num-seq-s=1", "Did you mean --max-num-seqs"),
        ("--no-such-flag", "unrecognized arguments: --no-such-flag"),
    ],
)
def test_a_flag_that_would_undo_isolation_is_refused_however_spelled(flag, cause):
    with pytest.raises(Unfit, match=cause):
        settings.parse([flag])


def test_flags_must_be_the_identitys():
    inputs = {identity.BLOCK_SIZE: "32", identity.MAX_LORA_RANK: "16"}
    settings.check_identity(settings.parse(["--block-size=32", "--max-lora-rank=16"]), inputs)
    with pytest.raises(Unfit, match="block_size=64"):
        settings.check_identity(settings.parse(["--block-size=64"]), inputs)
    with pytest.raises(Unfit, match="dataParallelSize=unset"):
        settings.check_identity(settings.parse(["--block-size=32", "-dp=2"]), inputs)
    with pytest.raises(Unfit, match="dtype=unset"):
        settings.check_identity(settings.parse(["--block-size=32", "--dtype=float16"]), inputs)


def test_a_flag_that_only_repeats_what_kvscope_sets_is_taken():
    args = settings.parse([f"--{repeat}" for repeat in options.REPEATS])
    assert (args.enable_prefix_caching, args.port, args.api_server_count) == (True, 8000, 1)


def test_no_spelling_of_a_switch_that_the_pod_refuses_passes_the_operator():
    refused, parser = [], settings.new_parser()
    for spelling, action in parser._option_string_actions.items():
        if action.nargs == 0 and spelling not in ("-h", "--help") and spelling.startswith("--"):
            with mock.patch.object(settings, "new_parser", return_value=parser):
                try:
                    settings.parse([spelling])
                except Unfit:
                    refused.append(spelling[2:])
    assert "enable-prompt-embeds" in refused
    assert [name for name in refused if not options.flag(name).reason] == []


def test_speculation_must_be_the_identitys_if_that_has_any():
    args = settings.parse(["--spec-method=ngram", "--spec-tokens=3", "--needs-kvscope-feature=draftModels"])
    settings.check_identity(args, {})
    settings.check_identity(args, {identity.SPECULATIVE_METHOD: "ngram", identity.SPECULATIVE_TOKENS: "3"})
    with pytest.raises(Unfit, match="spec_tokens=3"):
        settings.check_identity(args, {identity.SPECULATIVE_TOKENS: "4"})


def test_the_operator_reads_a_length_as_vllm_does():
    lengths = ["auto", "AUTO", "-1", "4096", "32k", "32K", "25.6k", "1.001k", "1m", "1M", "0.1g", "1G"]
    assert list(map(tokens_in, lengths)) == list(map(human_readable_int_or_auto, lengths))


def test_a_file_that_a_flag_names_is_the_images_or_a_pinned_one(tmp_path):
    store, version = (
        StoreView(tmp_path, tmp_path),
        version_of({"parser.py": b"", "sampling/config.json": b""}),
    )
    pinned = store.folder(content_digest(version.model))

    def located(*flags):
        args = settings.parse(flags)
        named_files.locate(args, version, store)
        return args

    args = located(
        *("--tool-parser-plugin=parser.py", "--generation-config=sampling"),
        *("--structured-outputs-config.reasoning_parser_plugin=./parser.py", "--chat-template={{ a }}"),
    )
    assert (
        args.tool_parser_plugin
        == args.structured_outputs_config.reasoning_parser_plugin
        == f"{pinned}/parser.py"
    )
    assert (args.generation_config, args.chat_template) == (f"{pinned}/sampling", "{{ a }}")
    kept = {
        "tool_parser_plugin": __file__,
        "reasoning_parser_plugin": "json.tool",
        "chat_template": "template_chatml.jinja",
    }
    assert kept.items() < vars(located(*(f"--{name}={value}" for name, value in kept.items()))).items()
    for name in ("other.py", "sampling/../../parser.py", "no_such_module"):
        with pytest.raises(Unfit, match="neither in the image nor among the Model's files"):
            located(f"--reasoning-parser-plugin={name}")
