"""An issuer's keys change between two of the operator's polls, which are five minutes apart."""

import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ec
from jwt.algorithms import ECAlgorithm

from kvscope.sandbox.resources import resource, secret
from tests.support.callers import salt_of
from tests.support.stores import Certificate, web_server
from tests.support.waiting import eventually

KEYS = {kid: ec.generate_private_key(ec.SECP256R1()) for kid in ("old", "new")}


def key_set(*kids):
    return {"keys": [ECAlgorithm.to_jwk(KEYS[kid].public_key(), as_dict=True) | {"kid": kid} for kid in kids]}


def test_a_token_with_an_unknown_key_brings_the_new_keys_or_shows_that_all_are_withdrawn(stage, tmp_path):
    published = {"/rotates": key_set("old"), "/withdraws": key_set("old")}
    certificate = Certificate(tmp_path)

    def answer(name, kid):
        claims = {"iss": issuer.url, "aud": name, "sub": "ann", "exp": int(time.time()) + 600}
        return salt_of(stage.pods()[0].policy, jwt.encode(claims, KEYS[kid], "ES256", {"kid": kid}))

    with web_server(lambda request: (200, {}, published[request.path]), certificate=certificate) as issuer:
        stage.serve().kubectl.apply(secret("ca", **{"ca.crt": certificate.pem}))
        for name in ("rotates", "withdraws"):
            where = {"issuer": issuer.url, "jwksUri": f"{issuer.url}/{name}", "certSecretRef": {"name": "ca"}}
            stage.kubectl.apply(resource("Tenant", name, oidc=[where | {"audience": name}]))
            stage.status(f"tenant/{name}", "Enforced", principals=1)
            assert isinstance(answer(name, "old"), str)

        published.update({"/rotates": key_set("new"), "/withdraws": key_set()})
        assert answer("rotates", "new") == answer("withdraws", "new") == 401
        eventually(lambda: isinstance(answer("rotates", "new"), str), timeout=60)
        assert answer("rotates", "old") == 401
        assert "publishes no signing key" in stage.status("tenant/withdraws", "KeysWithdrawn")["message"]
        eventually(lambda: answer("withdraws", "old") == 401, timeout=60)
