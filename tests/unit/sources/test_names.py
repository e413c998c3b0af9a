"""The grammars and lists that decide where a request may go. Nothing here opens a connection."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvscope.sources.endpoints import is_allowed
from kvscope.sources.protocol import SourceError
from kvscope_runtime.contract.files import is_selected, part_of
from kvscope_runtime.fetch.locations import DOCKER_HUB, parse_endpoint, parse_reference, parse_uri
from kvscope_runtime.fetch.logins import logins_in_configs
from tests.support.sources import fails


@pytest.mark.parametrize(
    ("text", "registry", "repository", "tag"),
    [
        ("python", DOCKER_HUB, "library/python", None),
        ("python:3.11", DOCKER_HUB, "library/python", "3.11"),
        ("vllm/vllm-openai:v0.35.0", DOCKER_HUB, "vllm/vllm-openai", "v0.35.0"),
        ("docker.io/python", DOCKER_HUB, "library/python", None),
        ("localhost/engine", "localhost", "engine", None),
        ("localhost-team/engine", DOCKER_HUB, "localhost-team/engine", None),
        ("registry:5000/a/b/c:1", "registry:5000", "a/b/c", "1"),
        ("[::1]:5000/engine", "[::1]:5000", "engine", None),
    ],
)
def test_references_follow_dockers_rules(text, registry, repository, tag):
    reference = parse_reference(text)
    assert (reference.registry, reference.repository, reference.tag) == (registry, repository, tag)


@pytest.mark.parametrize(
    "uri",
    [
        *("org/model", "https://example.com/model", "hf://", "hf://a/b/c", "hf://a/b@", "hf://a/b?x=1"),
        *("hf://a/b@../x", "hf://a/b\n", "s3://bucket/a/../b", "pvc://claim/..", "pvc://../x", "pvc:///x"),
        *("oci://example.com/Upper", "oci://example.com/a@sha256:short", "oci://user:pw@example.com/a"),
    ],
)
def test_a_bad_uri_is_refused(uri):
    with fails("InvalidSource"):
        parse_uri(uri)


@pytest.mark.parametrize(
    "url",
    [
        "example.com",
        "ftp://example.com",
        "https://u:s3cret@example.com",
        "https://a:x",
        "https://a/?q",
        "https://a\\b",
    ],
)
def test_a_bad_endpoint_is_refused_without_being_quoted(url):
    with fails("InvalidSource") as caught:
        parse_endpoint(url)
    assert "s3cret" not in caught.value.message


@given(
    st.sampled_from(["hf://", "oci://", "s3://", "pvc://", "https://"]),
    st.text("ab1./:@[]%-_ \né", max_size=20),
)
def test_any_text_is_parsed_or_refused(scheme, rest):
    with suppress(SourceError):
        assert parse_endpoint(scheme + rest).startswith("https://")
    with suppress(SourceError):
        assert "/../" not in repr(parse_uri(scheme + rest))


@pytest.mark.parametrize(
    ("pattern", "url", "allowed"),
    [
        ("*", "http://store.example:9000", True),
        ("hub.example", "https://HUB.example/mirror", True),
        ("hub.example", "https://hub.example:8443", False),
        ("hub.example", "https://hub.example.other.example", False),
        ("hub.example:443", "https://hub.example", True),
        ("hub.example:443", "http://hub.example", False),
        ("*.corp.example", "https://s3.corp.example", True),
        ("*.corp.example", "https://notcorp.example", False),
        ("*.corp.example", "https://other.example/s3.corp.example", False),
        ("store:*", "http://store:9000", True),
        ("[::1]:9000", "http://[::1]:9000", True),
        ("docker.io", f"https://{DOCKER_HUB}", True),
    ],
)
def test_the_list_of_endpoints(pattern, url, allowed):
    assert is_allowed(url, [pattern]) == allowed


@pytest.mark.parametrize(
    ("key", "host", "matches"),
    [
        ("https://index.docker.io/v1/", DOCKER_HUB, True),
        ("*.example.com", "eu.example.com", True),
        ("*.example.com", "a.eu.example.com", False),
        ("example.com", "example.com:5000", False),
        ("example.com/team", "example.com", True),
        ("example.com/te", "example.com", False),
    ],
)
def test_pull_secrets_match_hosts_and_paths(key, host, matches):
    config = "\ufeff" + json.dumps({"auths": {key: {"username": "u", "password": "p"}}})
    assert len(logins_in_configs([config], host=host, repository="team/engine")) == matches


@pytest.mark.parametrize(
    ("part", "paths"),
    [
        ("weights", "model.safetensors model.safetensors.index.json 2_Dense/model.safetensors"),
        (
            "config",
            "config.json params.json generation_config.json hf_quant_config.json 1_Pooling/config.json",
        ),
        (
            "tokenizer",
            "tokenizer.json merges.txt vocab.txt tekken.json tokenizer.model.v3 source.spm bpe.codes",
        ),
        ("chatTemplate", "chat_template.jinja chat_template.json additional_chat_templates/tools.jinja"),
        ("processor", "preprocessor_config.json processor_config.json video_preprocessor_config.json"),
        ("code", "modeling_custom.py tokenization_custom.py"),
        (None, "README.md .gitattributes pytorch_model.bin original/params.json 2024_run/model.safetensors"),
    ],
)
def test_the_files_that_loaders_read_are_selected(part, paths):
    for path in paths.split():
        assert (part_of(path), is_selected(path, role="model")) == (part, part is not None), path
