"""Flags, as vLLM's own parser reads them."""

from unittest import mock

import pytest

from kvscope_runtime.contract import engine_options as options
from kvscope_runtime.contract import identity
from kvscope_runtime.gate.access.errors import Unfit
from kvscope_runtime.vllm_bridge.api_server import settings


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ('--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_both"}', "--kv-transfer-config"),
        ("--kv-events-config.enable_kv_cache_events=true", "--kv-events-config"),
        ("--enable_log_requests", "prompts to the log"),
        ("--scheduler-c=my.Scheduler", "--scheduler-cls is set by kvscope"),
        ("-dp=2", "--data-parallel-size"),
        ("--enable-prompt-embeds", "--enable-prompt-embeds"),
        ("--config=more.yaml", "unseen"),
        ("--prefix-caching-hash-algo=xxhash", "--prefix-caching-hash-algo is set by kvscope"),
        ('--speculative-config={"method":"suffix"}', "other tenants' responses"),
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
