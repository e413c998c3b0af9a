import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from jwt.algorithms import ECAlgorithm

from kvscope.sources.keys import MAX_KEYS, fetch_key_set, public_key_set
from tests.support.sources import fails
from tests.support.stores import web_server

DISCOVERY = "/.well-known/openid-configuration"
_KEY = ec.generate_private_key(ec.SECP256R1())
PRIVATE = ECAlgorithm.to_jwk(_KEY, as_dict=True)
PUBLIC = ECAlgorithm.to_jwk(_KEY.public_key(), as_dict=True) | {"kid": "1"}


@pytest.fixture
def issuer(certificate):
    with web_server(lambda request: server.pages[request.path], certificate=certificate) as server:
        server.pages = {
            DISCOVERY: (200, {}, {"issuer": server.url, "jwks_uri": f"{server.url}/keys?app=1"}),
            "/keys?app=1": (200, {}, {"keys": [PUBLIC]}),
        }
        defaults = {
            "jwks_uri": None,
            "ca": certificate.pem,
            "allowed_endpoints": [server.host],
            "timeout": 60,
        }
        server.fetch = lambda url=server.url, **options: fetch_key_set(url, **defaults | options)
        yield server


def test_keys_are_discovered_or_named(issuer):
    assert issuer.fetch() == {"keys": [PUBLIC]}
    del issuer.pages[DISCOVERY]
    assert issuer.fetch("any-name", jwks_uri=f"{issuer.url}/keys?app=1") == {"keys": [PUBLIC]}


def test_the_issuer_must_be_trusted_and_be_the_one_named(issuer):
    with fails("CertificateNotTrusted"):
        issuer.fetch(ca=None)
    with fails("InvalidIssuer", "trailing slash"):
        issuer.fetch(issuer.url + "/")


def test_keys_come_only_over_tls_and_from_allowed_endpoints(issuer):
    with web_server(lambda _: (200, {}, {"keys": [PUBLIC]})) as plain:
        for reason, jwks_uri in [
            ("InvalidIssuer", plain.url),
            ("EndpointNotAllowed", f"https://{plain.host}"),
        ]:
            issuer.pages[DISCOVERY] = 200, {}, {"issuer": issuer.url, "jwks_uri": jwks_uri}
            with fails(reason):
                issuer.fetch()
        issuer.pages[DISCOVERY] = 302, {"Location": plain.url}, b""
        with fails("InsecureRedirect"):
            issuer.fetch()
    assert not plain.requests


@pytest.mark.parametrize("body", [b" " * 300_000, b"[]", b"[" * 100_000, b"<html>"], ids=len)
def test_an_answer_is_bounded_and_must_be_an_object(issuer, body):
    issuer.pages[DISCOVERY] = 200, {}, body
    with fails("InvalidResponse"):
        issuer.fetch()


def test_only_public_signing_keys_are_kept_in_a_stable_order():
    second = PUBLIC | {"kid": "2"}
    unfit = [PRIVATE, {"kty": "oct", "k": "c2VjcmV0"}, PUBLIC | {"use": "enc"}, {"kty": "RSA"}, "text"]
    assert public_key_set({"keys": [second | {"x5c": ["long"]}, *unfit, PUBLIC]}) == {
        "keys": [PUBLIC, second]
    }
    for answer in ({"keys": [PUBLIC] * (MAX_KEYS + 1)}, {"keys": "text"}, {"error": "try later"}):
        with fails("InvalidKeySet"):
            public_key_set(answer)


@pytest.mark.parametrize("keys", [[], None, [PRIVATE]])
def test_an_issuer_that_lists_no_usable_key_has_withdrawn_them(issuer, keys):
    issuer.pages["/keys?app=1"] = 200, {}, {"keys": keys}
    assert issuer.fetch() == {"keys": []}
