import base64
import hmac
import json
import time
from unittest import mock

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from hypothesis import given
from hypothesis import strategies as st

from kvscope_runtime.contract.bundle import Gateway, TokenRule
from kvscope_runtime.gate.access.errors import Refusal
from kvscope_runtime.gate.access.headers import RequestHeaders
from kvscope_runtime.gate.access.policy import Policy
from tests.support import bundles
from tests.support.callers import salt_of

ISSUER = "https://login.example.com"
KEYS = {
    "RS256": rsa.generate_private_key(65537, 2048),
    "ES256": ec.generate_private_key(ec.SECP256R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate(),
}
STRANGER = ec.generate_private_key(ec.SECP256R1())


def jwk(key, algorithm):
    return jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True) | {"kid": algorithm}


SHARED_SECRET = b"s" * 32
KEY_SETS = {
    "login": {
        "keys": [
            {"kty": "broken"},
            {"kty": "oct", "k": base64.urlsafe_b64encode(SHARED_SECRET).decode()},
            *(jwk(key, algorithm) for algorithm, key in KEYS.items()),
        ]
    },
    "stranger": {"keys": [jwk(STRANGER, "ES256")]},
}


def rule(key_set="login", **claims):
    return TokenRule(issuer=ISSUER, audience="chat", key_set=key_set, claims=claims)


def policy(*, gateways=(), kind="Tenant", **rules):
    tenants = {name: bundles.tenant(name, "s", tokens=[each]) for name, each in rules.items()}
    return Policy(
        bundles.bundle(
            tenants=tenants, scopes={"s": bundles.scope(kind)}, key_sets=KEY_SETS, gateways=gateways
        )
    )


def claims(**changed):
    every = {
        "iss": ISSUER,
        "aud": "chat",
        "sub": "ann",
        "org": "acme",
        "exp": int(time.time()) + 600,
    } | changed
    return {name: value for name, value in every.items() if value is not None}


def token(algorithm="ES256", *, key=None, **changed):
    payload = json.dumps(claims(**changed)).encode()
    return jwt.api_jws.encode(payload, key or KEYS[algorithm], algorithm, headers={"kid": algorithm})


def caller(policy, credential, *more, now=None):
    pairs = [("authorization", f"Bearer {credential}"), *more]
    raw = [(name.encode(), value.encode(errors="surrogateescape")) for name, value in pairs]
    return policy.authenticate(RequestHeaders(raw), now=now or time.time())


def refusal(*args, **kwargs):
    with pytest.raises(Refusal) as raised:
        caller(*args, **kwargs)
    return raised.value.status, raised.value.code


def segment(value):
    raw = value if isinstance(value, bytes) else json.dumps(value).encode()
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


ACME = policy(acme=rule(org="acme"), other=rule(org="other"))


@pytest.mark.parametrize(
    "header", [(b"x-api-key", b"%s"), (b"authorization", b"Bearer %s"), (b"authorization", b"bearer   %s")]
)
def test_a_key_is_taken_under_either_name(header):
    headers = RequestHeaders([(header[0], header[1] % bundles.key_of("acme").encode())])
    assert ACME.authenticate(headers, now=0)[:2] == ("acme", "main")


def test_two_credentials_must_be_the_same():
    key = bundles.key_of("acme")
    assert caller(ACME, key, ("x-api-key", key)).tenant == "acme"
    assert refusal(ACME, key, ("x-api-key", bundles.key_of("other"))) == (401, "credential_ambiguous")


def test_a_key_of_two_tenants_is_refused():
    twice = Policy(bundles.bundle(tenants={name: bundles.tenant("acme", None) for name in "ab"}))
    assert refusal(twice, bundles.key_of("acme")) == (401, "credential_ambiguous")


@pytest.mark.parametrize("algorithm", KEYS)
def test_a_token_names_its_tenant_and_subject(algorithm):
    assert caller(ACME, token(algorithm))[:2] == ("acme", "ann")


def test_a_claim_may_be_a_list_or_a_boolean():
    strict = policy(acme=rule(org="acme", verified="true"))
    assert caller(strict, token(aud=["web", "chat"], org=["x", "acme"], verified=True)).tenant == "acme"
    assert refusal(strict, token(verified=False)) == (401, "credential_invalid")


NESTED, SPLIT = {"nested_claims": True}, {"space_separated_claims": ("scope",)}


@pytest.mark.parametrize(
    ("name", "forms", "held", "accepted"),
    [
        ("realm_access.roles", NESTED, {"realm_access": {"roles": ["x", "chat"]}}, True),
        ("realm_access.roles", NESTED, {"realm_access.roles": "chat"}, True),
        ("access.app.example.roles", NESTED, {"access": {"app.example": {"roles": "chat"}}}, True),
        ("realm_access.roles", NESTED, {"realm_access": {"roles": ["x"]}, "roles": "chat"}, False),
        ("realm_access.roles", NESTED, {"realm_access": [{"roles": "chat"}]}, False),
        ("realm_access.roles", NESTED, {"realm_access": {"roles": {"chat": True}}}, False),
        ("realm_access.roles", {}, {"realm_access": {"roles": ["chat"]}}, False),
        ("scope", SPLIT, {"scope": "openid  chat email"}, True),
        ("scope", SPLIT, {"scope": ["chat"]}, True),
        ("scope", SPLIT, {"scope": "chatter no,chat"}, False),
        ("scope", NESTED, {"scope": "openid chat"}, False),
    ],
)
def test_claims_are_read_nested_or_as_words_only_on_request(name, forms, held, accepted):
    asked = rule(org="acme", **{name: "chat"})
    # Another Tenant's request for both forms must not widen this one's rule.
    other = rule(org="other", **{name: "chat"}).model_copy(update=NESTED | SPLIT)
    both = policy(acme=asked.model_copy(update=forms), other=other)
    if accepted:
        assert caller(both, token(**held)).tenant == "acme"
    else:
        assert refusal(both, token(**held)) == (401, "credential_invalid")
        assert refusal(policy(acme=asked), token(**held))[0] == 401  # As a pod that ignores the fields.
    assert refusal(both, token(key=STRANGER, **held))[0] == 401


@pytest.mark.parametrize(
    "changed",
    [
        {"iss": ISSUER + "/"},
        {"iss": None},
        {"aud": "chatter"},
        {"aud": None},
        {"exp": None},
        {"exp": "never"},
        {"exp": float("nan")},
        {"exp": 1},
        {"nbf": 4102444800},
        {"sub": None},
        {"sub": ""},
        {"sub": "a\nb"},
        {"org": "acme-2"},
        {"org": {"acme": 1}},
        {"key": STRANGER},
    ],
    ids=lambda changed: next(iter(changed)),
)
def test_a_token_wrong_in_any_part_is_refused(changed):
    assert refusal(ACME, token(**changed))[0] == 401


def test_unsigned_and_hmac_tokens_are_refused():
    public = KEYS["RS256"].public_key()
    pem = public.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    assert refusal(ACME, f"{segment({'alg': 'none'})}.{segment(claims())}.")[0] == 401
    for secret in pem, SHARED_SECRET:
        signed = f"{segment({'alg': 'HS256'})}.{segment(claims())}"
        assert refusal(ACME, f"{signed}.{segment(hmac.digest(secret, signed.encode(), 'sha256'))}")[0] == 401


def test_a_remembered_token_still_expires():
    valid = token()
    assert caller(ACME, valid).tenant == "acme"
    assert refusal(ACME, valid, now=time.time() + 601) == (401, "token_expired")


def test_a_token_that_fits_two_tenants_is_refused():
    assert refusal(ACME, token(org=["acme", "other"])) == (401, "credential_ambiguous")


def test_one_tenants_keys_do_not_sign_for_another_with_the_same_issuer():
    both = policy(acme=rule(org="acme"), mallory=rule("stranger"))
    assert caller(both, token(key=STRANGER)).tenant == "mallory"
    assert caller(both, token()).tenant == "acme"


def test_a_token_is_verified_once_whatever_the_number_of_tenants():
    many = policy(**{f"t{n}": rule(org="acme", team=str(n)) for n in range(2000)})
    valid = token(team="1234")
    with mock.patch.object(jwt, "decode", wraps=jwt.decode) as decode:
        assert [caller(many, valid).tenant for _ in range(3)] == ["t1234"] * 3
    assert decode.call_count == 1


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.integers()
    | st.text(max_size=5)
    | st.sampled_from(list(KEYS)),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@given(
    header=st.dictionaries(st.sampled_from(["alg", "kid", "crit", "b64", "jwk"]), JSON),
    changed=st.dictionaries(
        st.sampled_from(["iss", "aud", "sub", "exp", "nbf", "iat", "org"]), JSON, max_size=2
    ),
    signature=st.binary(max_size=64),
)
def test_a_malformed_token_is_refused_and_never_crashes(header, changed, signature):
    parts = {"alg": "ES256"} | header, claims(**changed), signature
    assert refusal(ACME, ".".join(map(segment, parts)))[0] == 401


def test_a_deeply_nested_token_is_refused():
    assert refusal(ACME, f"{segment({'alg': 'ES256'})}.{segment(b'[' * 30000)}.AA")[0] == 401


def behind_gateway(kind="Tenant", **fields):
    gateway = Gateway(
        name="proxy",
        keys=bundles.keys("proxy"),
        tokens=[rule(sub="proxy")],
        tenant_header="X-Tenant",
        principal_header="X-User",
        **fields,
    )
    ids = {"a": ["org-1", "twice"], "b": ["twice", "c"], "c": []}
    tenants = {name: bundles.tenant(name, "s", external_ids=each) for name, each in ids.items()}
    scopes = {"s": bundles.scope(kind)}
    return Policy(bundles.bundle(tenants=tenants, scopes=scopes, gateways=[gateway], key_sets=KEY_SETS))


PROXY = bundles.key_of("proxy")


@pytest.mark.parametrize("proof", ["key", "token"])
@pytest.mark.parametrize("named", ["a", "org-1"])
def test_a_gateway_names_the_tenant_and_principal(proof, named):
    credential = PROXY if proof == "key" else token(sub="proxy")
    found = caller(behind_gateway(), credential, ("x-tenant", named), ("x-user", "zoë"))
    assert (found.tenant, found.principal, found.gateway) == ("a", "zoë", "proxy")


def test_the_header_means_nothing_from_anyone_else():
    found = caller(behind_gateway(), bundles.key_of("b"), ("x-tenant", "a"), ("x-user", "ann"))
    assert found[:2] == ("b", "main")


@pytest.mark.parametrize(
    "headers",
    [
        [],
        [("x-tenant", "")],
        [("x-tenant", "a"), ("x-tenant", "a")],
        [("x-tenant", "a, b")],
        [("x-tenant", "nobody")],
        [("x-tenant", "twice")],
        [("x-tenant", "c")],
        [("x-tenant", "a"), ("x-user", "ann"), ("x-user", "bob")],
        [("x-tenant", "a"), ("x-user", "\udcff")],
    ],
)
def test_a_missing_repeated_unknown_or_ambiguous_name_is_refused(headers):
    assert refusal(behind_gateway(), PROXY, *headers) == (403, "gateway_header")


def test_a_gateway_speaks_only_for_its_own_tenants():
    limited = behind_gateway(tenants=["a"])
    assert caller(limited, PROXY, ("x-tenant", "a")).tenant == "a"
    assert refusal(limited, PROXY, ("x-tenant", "b")) == (403, "gateway_header")


def test_a_gateways_users_are_never_taken_for_one_principal():
    apart = behind_gateway("Principal")
    assert apart.admit(caller(apart, PROXY, ("x-tenant", "a"), ("x-user", "ann"))).scope_name == "s"
    with pytest.raises(Refusal, match="must name one"):
        apart.admit(caller(apart, PROXY, ("x-tenant", "a")))


def test_an_unknown_key_is_noted_by_its_set_alone_and_only_for_a_token_that_fits_a_rule():
    held = policy(a=rule(org="acme"))
    for refused in (token(key=STRANGER), jwt.encode(claims(org="other"), STRANGER, "ES256", {"kid": "new"})):
        assert salt_of(held, refused) == 401
    assert isinstance(salt_of(held, token()), str) and not held.key_misses()
    for number in range(50):
        assert salt_of(held, jwt.encode(claims(), STRANGER, "ES256", {"kid": str(number)})) == 401
    assert list(held.key_misses()) == ["login"]
