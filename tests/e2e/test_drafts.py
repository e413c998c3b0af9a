"""A draft's way from a folder of a repository, through the operator and the fetcher, into the engine."""

import re

import httpx2

from kvscope.sandbox.hub import Hub
from kvscope.sandbox.resources import resource
from kvscope_runtime.contract.pod import ADMIN_PORT, METRICS_PATH
from tests.e2e.site import MODEL, Site, new_prompt
from tests.support import drafts
from tests.support.models import tiny_model


def test_a_draft_in_a_folder_is_fetched_and_drafts(cluster):
    with Hub(cluster.host) as hub, cluster.namespace("drafting") as kubectl:
        site, model = Site(cluster, kubectl, hub), tiny_model()
        commit = hub.commit(
            f"example/{MODEL}", model | {f"draft/{n}": data for n, data in drafts.twin().items()}
        )
        speculative = {"method": "draft_model", "modelRef": {"name": "draft"}, "numTokens": 2}
        engine = {"speculative": speculative, "maxLoras": 0, "maxModelLen": "1k"}
        kubectl.apply(
            resource("Model", MODEL, source=site.source(MODEL)),
            resource("Model", "draft", source=site.source(MODEL) | {"subPath": "draft"}),
            site.cache_namespace(servedNames=["/models/Tiny-1.0"], engine=engine),
        )
        site.settle(version=1)
        assert site.status()["draftRevision"] == f"main@{commit}"

        (one, other), prompt = site.admitted(2), new_prompt()
        answers = [
            site.ask(each, prompt, model="/models/Tiny-1.0", max_tokens=12) for each in (one, one, other)
        ]
        assert [answer.cached for answer in answers] == [0, 256, 0]
        assert all(answer.is_from(model) for answer in answers)
        (pod,) = site.pods()
        metrics = httpx2.get(
            f"http://{pod['status']['podIP']}:{ADMIN_PORT}{METRICS_PATH}", trust_env=False
        ).text
        assert float(re.search(r"^vllm:spec_decode_num_accepted_tokens_total\S* (\S+)", metrics, re.M)[1]) > 0
