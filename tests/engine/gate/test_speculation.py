"""Speculative decoding, live, from the flags and the identity that the operator makes of a spec.

Each method starts an engine, so only a draft model runs by default. `make test-speculation` runs them all.
"""

import os

import pytest

from kvscope.api.engine import EngineSpec
from kvscope.plan.rollout.engine import command_line, identity_inputs
from kvscope_runtime.contract import features, identity
from kvscope_runtime.contract.bundle import PublicPrefix
from kvscope_runtime.contract.pod import NEEDS_FLAG
from tests.support import bundles, drafts
from tests.support.content import listing, version_of
from tests.support.engine import BLOCK, cached, text
from tests.support.models import CHAT_TEMPLATE, tiny_model
from tests.support.tiered_pod import FROM_DISK, TieredPod
from tests.support.waiting import eventually

NAME = '/models/Llama 3.3 "70B" \\ $(HOME) {0} %s é'
PARSER = b"""
from vllm.reasoning import ReasoningParserManager
from vllm.reasoning.identity_reasoning_parser import IdentityReasoningParser


@ReasoningParserManager.register_module("pinned")
class Pinned(IdentityReasoningParser):
    def extract_reasoning(self, model_output, request):
        return "from the pinned parser", model_output
"""
NAMED_FILES = {"plugins/parser.py": PARSER, "templates/long.jinja": ("x" * 500 + CHAT_TEMPLATE).encode()}
ARGS = [
    *("--reasoning-parser-plugin=plugins/parser.py", "--reasoning-parser=pinned"),
    "--chat-template=templates/long.jinja",
]
# The target, the draft, and more flags.
METHODS = {
    "draft_model": (tiny_model, drafts.twin, ["--speculative-config.draft_tensor_parallel_size=1"]),
    "ngram": (tiny_model, None, ['--speculative-config={"prompt_lookup_min": 1, "prompt_lookup_max": 3}']),
    "eagle": (tiny_model, drafts.eagle, []),
    "eagle3": (tiny_model, drafts.eagle3, []),
    "mtp": (drafts.model_with_mtp, None, []),
}
CHOSEN = list(METHODS) if os.environ.get("KVSCOPE_TEST_SPECULATION") else ["draft_model"]


class DraftingPod(TieredPod):
    def __init__(self, folder, method):
        target, draft, args = METHODS[method]
        self.method, model, draft = method, target() | NAMED_FILES, draft and draft()
        speculative = {"method": method, "numTokens": 2} | ({"modelRef": {"name": "d"}} if draft else {})
        engine = EngineSpec(
            dtype="float32", blockSize=BLOCK, maxModelLen="auto", speculative=speculative, args=ARGS + args
        )
        flags = dict(flag[2:].split("=", 1) for flag in command_line(engine))
        self.is_tight = method == "ngram"
        """Its pool is too small for the model's 4,096 tokens."""
        flags |= {
            "kv-cache-memory-bytes": (3 if self.is_tight else 16) << 20,
            NEEDS_FLAG[2:]: features.NAMED_FILES,
        }
        super().__init__(folder, model=model, flags=flags)
        inputs = identity_inputs(engine, image="engine@sha256:0")
        inputs |= {identity.DRAFT: self.add_content(draft)} if draft else {}
        self._version = version_of(model, settings=inputs).model_copy(
            update={"draft": draft and tuple(listing(draft))}
        )
        self.write_bundle(served_names=[NAME, bundles.MODEL], **bundles.private("a", "b"))


@pytest.fixture(scope="module", params=CHOSEN)
def pod(request, tmp_path_factory):
    with DraftingPod(tmp_path_factory.mktemp("drafting"), request.param) as pod:
        yield pod
        assert pod.metric("kvscope_owner_mismatches_total") == 0


def completion(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["text"]


def test_tokens_are_drafted_and_the_answer_is_the_targets_own(pod):
    # With every printable character, so that an n-gram always has something to continue.
    prompt = "".join(map(chr, range(32, 127))) + text(20)
    answer = completion(pod.complete("a", prompt, max_tokens=16))
    one_by_one = [completion(pod.complete("b", prompt + answer[:done])) for done in range(16)]
    assert answer == "".join(one_by_one)
    drafted = pod.metric("vllm:spec_decode_num_draft_tokens_total")
    assert drafted > 0
    if pod.method == "draft_model":
        assert pod.metric("vllm:spec_decode_num_accepted_tokens_total") > drafted / 2


def test_a_repeat_hits_with_the_same_answer_and_another_tenant_misses(pod):
    prompt = text(8 * BLOCK + 5)
    first, again, other = (pod.complete(tenant, prompt, max_tokens=8) for tenant in "aab")
    assert (cached(first), cached(other)) == (0, 0)
    assert cached(again) >= 7 * BLOCK
    assert completion(first) == completion(again) == completion(other)


def test_a_hit_from_disk_has_the_same_answer_and_the_same_drafts(pod):
    def ask(**options):
        before = pod.metric("vllm:spec_decode_num_accepted_tokens_total")
        response = pod.complete("a", prompt, max_tokens=16, **options)
        accepted = pod.metric("vllm:spec_decode_num_accepted_tokens_total") - before
        return pod.served(response)[1], completion(response), accepted

    prompt, files = text(8 * BLOCK + 5), pod.files()
    _, *computed = ask()
    eventually(lambda: len(pod.files() - files) >= 8)
    from_disk, *hit = ask(headers=FROM_DISK)
    assert (from_disk >= 7 * BLOCK, hit) == (True, computed)


def test_every_feature_is_on_and_a_public_prefix_hits_with_the_same_answer(pod):
    system, policy = text(2 * BLOCK), {"served_names": [NAME, bundles.MODEL], **bundles.private("a", "b")}
    report = pod.apply(**policy, public_prefixes=[PublicPrefix(name="p", system=system)], public_share=0.5)
    assert not report.disabled
    if pod.is_tight:
        assert "engine.maxModelLen" in report.public_prefixes["p"].message
        return
    hit = pod.chat("b", "hello", system=system, max_tokens=8)
    truth = pod.chat("b", "hello", system=system, max_tokens=8, headers={"Cache-Control": "no-store"})
    assert (pod.record(hit)["public_tokens"] >= 500, cached(truth)) == (True, 0)
    assert hit.json()["choices"][0]["message"] == truth.json()["choices"][0]["message"]


def test_the_plugin_and_the_template_come_from_the_pinned_files(pod):
    answer = pod.chat("a", "hello").json()
    assert answer["choices"][0]["message"]["reasoning"] == "from the pinned parser"
    assert answer["usage"]["prompt_tokens"] > 500


def test_auto_is_the_length_that_fits(pod):
    length = pod.http.get("/v1/models", headers=pod.headers("a")).json()["data"][0]["max_model_len"]
    assert 1000 < length < 4096 if pod.is_tight else length == 4096
    assert pod.complete("a", text(length - 8)).status_code == 200
    assert pod.complete("a", text(length + 1)).status_code == 400


def test_a_served_name_stays_text(pod):
    response = pod.complete("a", "hello", model=NAME)
    assert response.json()["model"] == pod.record(response)["model"] == NAME
    assert pod.http.get("/v1/models", headers=pod.headers("a")).json()["data"][0]["id"] == NAME
    assert pod.metric("vllm:prompt_tokens_total", model_name=NAME) > 0
