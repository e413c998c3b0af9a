"""Rolls and swaps under steady streaming traffic."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from kvscope.api import names
from kvscope.sandbox.processes import Process
from tests.e2e.site import ADAPTER, CACHE, MODEL, Answer, new_prompt, records
from tests.support.waiting import eventually

SWAPS = 20


def stream(site, tenant, model, prompt):
    """Without retries: any failure, or a stream that is cut short, fails the test."""
    raw = site.client(tenant).completions.with_raw_response.create(
        model=model,
        prompt=prompt,
        max_tokens=24,
        temperature=0,
        logprobs=0,
        stream=True,
        stream_options={"include_usage": True},
    )
    *chunks, last = raw.parse()
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[-1].finish_reason == "length"
    assert last.usage.completion_tokens == 24
    return Answer(
        prompt=prompt,
        text="".join(choice.text for choice in choices),
        logprobs=[value for choice in choices for value in choice.logprobs.token_logprobs],
        cached=last.usage.prompt_tokens_details.cached_tokens,
        reason=raw.headers["Cache-Status"].partition("detail=")[2],
        request_id=raw.headers["X-Request-Id"],
    )


@contextlib.contextmanager
def steady_traffic(site, tenant):
    """Gives the growing list of answers. The prompt never changes, so stale state would be reused."""
    answers, done, prompt = [], threading.Event(), new_prompt(97)

    def call(model):
        while not done.wait(0.2):
            answers.append(stream(site, tenant, model, prompt))

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(call, model) for model in (MODEL, ADAPTER, ADAPTER)]

        def flowing(count=4):
            """Waits for more answers than can have been in flight."""
            wanted = len(answers) + count
            eventually(lambda: len(answers) >= wanted or any(caller.done() for caller in callers))
            for caller in callers:
                if caller.done():
                    caller.result()

        try:
            yield answers, flowing
        finally:
            done.set()
    for caller in callers:
        caller.result()


@contextlib.contextmanager
def following_logs(site, folder):
    """Follows the pods that run now, since a deleted pod's log goes with it."""
    kubectl = site.kubectl
    command = [
        kubectl.program,
        f"--kubeconfig={kubectl.kubeconfig}",
        f"--namespace={kubectl.namespace}",
        "logs",
    ]
    selection = ["--follow", "--tail=-1", "-c", "engine", "-l", f"{names.CACHE_NAMESPACE}={CACHE}"]
    with Process([*command, *selection], log=folder / "old-pods.log") as follower:
        yield follower.log


def test_a_model_roll_and_twenty_adapter_swaps_lose_no_request(site, tmp_path):
    (tenant,) = site.admitted(1)
    site.scale(2)
    version = site.status()["version"]

    with following_logs(site, tmp_path) as old_log, steady_traffic(site, tenant) as (answers, flowing):
        flowing()
        swapped = []
        for swap in range(SWAPS):
            if swap == SWAPS // 2:
                site.follow(f"model/{MODEL}", site.commit(MODEL))
            swapped.append(site.commit(ADAPTER))
            site.follow(f"adapter/{ADAPTER}", swapped[-1])
            flowing(8)
        site.settle(version=version + 1, pods=2)
        flowing(8)

    def all_records():
        new_logs = (site.kubectl("logs", pod["metadata"]["name"], "-c", "engine") for pod in site.pods())
        found = records("\n".join([old_log.read_text(), *new_logs]))
        return [found[answer.request_id] for answer in answers]

    def files(revision):
        return revision and site.files[revision.split("@")[1]]

    recorded = eventually(all_records)
    for answer, record in zip(answers, recorded, strict=True):
        assert answer.is_from(files(record["model_revision"]), files(record.get("adapter_revision"))), record
    assert {record["version"] for record in recorded} == {version, version + 1}
    assert {record.get("adapter_revision") for record in recorded} >= {f"main@{commit}" for commit in swapped}
    assert len({record["pod"] for record in recorded}) == 4
    assert sum(answer.cached > 0 for answer in answers) > len(answers) / 4
    print(f"{len(answers)} streams, none lost")
    site.scale(1)
