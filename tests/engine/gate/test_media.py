"""Images, on SmolVLM-256M-Instruct. Stock vLLM answers B about A's image when both send one `uuid`."""

import base64
import io
import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from PIL import Image

from kvscope_runtime.contract.files import is_selected
from tests.support import bundles
from tests.support.engine import cached
from tests.support.tiered_pod import FROM_MEMORY, TieredPod

FLAGS = {
    "max-model-len": 512,
    "kv-cache-memory-bytes": 128 << 20,
    "limit-mm-per-prompt": json.dumps({"image": 1}),
    # One tile for an image, where the default is seventeen.
    "mm-processor-kwargs": json.dumps({"do_image_splitting": False, "size": {"longest_edge": 512}}),
    "skip-mm-profiling": True,
}


def smolvlm():
    folder = Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", ignore_patterns="onnx/*"))
    return {path.name: path.read_bytes() for path in folder.iterdir() if is_selected(path.name, role="model")}


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    tenants = bundles.merged(bundles.private("a", "b", "c"), bundles.group("acme", "web", "mobile"))
    with TieredPod(tmp_path_factory.mktemp("vision"), model=smolvlm(), flags=FLAGS, disk=0, **tenants) as pod:
        yield pod


def picture(colour):
    file = io.BytesIO()
    Image.new("RGB", (64, 64), colour).save(file, "PNG")
    return {"url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()}


def ask(pod, tenant, image, *, headers=None, **part):
    question = {"type": "text", "text": "What colour is this image? Answer in one word."}
    return pod.chat(
        tenant, [{"type": "image_url", "image_url": image, **part}, question], max_tokens=2, headers=headers
    )


def answer(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"].strip(" .")


def test_an_images_state_comes_back_from_a_tier_for_that_image_alone(vision):
    colours = ("green", "green", "yellow")
    first, again, other = (ask(vision, "c", picture(each), headers=FROM_MEMORY) for each in colours)
    assert [answer(each).lower() for each in (first, again, other)] == list(colours)
    assert vision.served(again)[0] == cached(again) > cached(other)


def test_a_uuid_means_nothing_to_another_tenant(vision):
    never_sent = ask(vision, "c", None, uuid="1")
    assert answer(ask(vision, "a", picture("red"), uuid="1")) == "Red"

    by_name_alone = ask(vision, "b", None, uuid="1")
    assert by_name_alone.status_code == never_sent.status_code == 400
    assert by_name_alone.text == never_sent.text
    own = ask(vision, "b", picture("blue"), uuid="1")
    assert (answer(own), cached(own)) == ("Blue", 0)

    repeat = ask(vision, "a", None, uuid="1")
    assert answer(repeat) == "Red"
    assert cached(repeat) >= 64


def test_only_a_group_finds_an_image_in_the_media_caches(vision):
    """A hit there would show in the time that the request takes."""
    ask(vision, "web", picture("green"))
    hits = vision.metric("vllm:mm_cache_hits_total")
    assert cached(ask(vision, "b", picture("green"))) == 0
    assert vision.metric("vllm:mm_cache_hits_total") == hits
    assert cached(ask(vision, "mobile", picture("green"))) >= 64
    assert vision.metric("vllm:mm_cache_hits_total") == hits + 1


def test_members_of_a_group_do_not_share_uuids(vision):
    assert answer(ask(vision, "web", picture("red"), uuid="1")) == "Red"
    assert ask(vision, "mobile", None, uuid="1").status_code == 400


def test_the_pod_fetches_no_url_unless_its_host_is_allowed(vision):
    response = ask(vision, "a", {"url": f"{vision.admin.base_url}/metrics"})
    assert response.status_code == 400
    assert "--allowed-media-domains" in response.text
