"""`kvscope verify` on live engines: kvscope passes, and stock vLLM fails."""

import json

import pytest
from typer.testing import CliRunner

from kvscope.cli.main import build
from tests.support import bundles
from tests.support.engine import EnginePod, StockEngine

KEYS = {name.upper(): bundles.key_of(name) for name in "abcd"}


def verify(server, *arguments):
    common = ["--url", server.url, "--dtype=float32", "--trials=40", "--json"]
    result = CliRunner().invoke(build(), ["verify", *common, *arguments], env=KEYS, catch_exceptions=False)
    assert not any(key in result.output for key in KEYS.values())
    return result.exit_code, json.loads(result.stdout)["targets"][0]["checks"]


def verdicts(checks):
    return {name: check["verdict"] for name, check in checks.items() if check["verdict"] != "pass"}


@pytest.fixture(scope="module")
def pod(tmp_path_factory):
    with EnginePod(tmp_path_factory.mktemp("pod")) as pod:
        pod.apply(**bundles.merged(bundles.private("a", "b"), bundles.group("team", "c", "d")))
        yield pod


def test_kvscope_passes_with_an_auc_consistent_with_chance(pod):
    code, checks = verify(pod, "--key-env=C", "--key-env=A", "--peer-env=D")
    assert (code, verdicts(checks)) == (0, {}), checks
    assert checks["own-scope"]["cachedTokens"] > 800
    assert checks["timing"]["interval"][0] <= 0.5 <= checks["timing"]["interval"][1]


def test_two_members_of_one_group_are_found_to_share(pod):
    code, checks = verify(pod, "--key-env=C", "--key-env=D")
    assert (code, verdicts(checks)) == (1, {"cross-scope": "fail", "timing": "fail"}), checks


def test_stock_vllm_fails_by_counts_and_by_timing(tmp_path):
    with StockEngine(tmp_path) as stock:
        code, checks = verify(stock, "--key-env=A", "--key-env=B")
    assert (code, verdicts(checks)) == (1, {"cross-scope": "fail", "timing": "fail"}), checks
    assert checks["cross-scope"]["cachedTokens"] > 800
    assert checks["timing"]["interval"][0] > 0.5
