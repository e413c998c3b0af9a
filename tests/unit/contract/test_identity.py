"""The test vectors of docs/reference/identity.md. A change here rolls every user's pods."""

import hashlib

from kvscope_runtime.contract.encoding import canonical
from kvscope_runtime.contract.files import File, content_digest
from kvscope_runtime.contract.identity import identity_digest


def sha256(text):
    return "sha256:" + hashlib.sha256(text.encode()).hexdigest()


def test_an_identity_is_the_hash_of_its_canonical_json():
    inputs = {"weights": "sha256:aa", "engine.env.NAME": 'é"\n', "engine.blockSize": "32"}
    encoded = (
        '{"format":1,"inputs":{"engine.blockSize":"32","engine.env.NAME":"é\\"\\n","weights":"sha256:aa"}}'
    )
    assert (
        identity_digest(inputs)
        == sha256(encoded)
        == "sha256:2504187a7240f9f67a9a23df8e7dc46ce7c4fa1874c27bd7b7e995f0c0e23d5f"
    )


def test_content_is_names_and_bytes_in_any_order_and_from_any_place():
    a, b = "a" * 64, "b" * 64
    files = [
        File(path="model.safetensors", size=1, sha256=b, ref="v7"),
        File(path="config.json", size=2, sha256=a),
    ]
    encoded = f'{{"files":[["config.json","{a}"],["model.safetensors","{b}"]],"format":1}}'
    assert content_digest(files) == content_digest(reversed(files)) == sha256(encoded)
    assert sha256(encoded) == "sha256:e12b6bc538dcec0de6882e6a5e5556a0b2b17e83cd69dc643f7cd82bec5e9c96"


def test_a_boundary_between_fields_cannot_be_moved():
    assert identity_digest({"a": "bc"}) != identity_digest({"ab": "c"})
    assert identity_digest({"a": '1","b":"2'}) != identity_digest({"a": "1", "b": "2"})


def test_text_is_escaped_as_rfc_8785_asks():
    assert canonical("\x0f\t/€\\") == '"\\u000f\\t/€\\\\"'.encode()
