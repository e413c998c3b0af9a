import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvscope_runtime.gate.access import salts
from kvscope_runtime.gate.access.auth import Caller
from tests.support import bundles

ANN = Caller("a", "ann", "key")
PRINCIPAL = bundles.scope("Principal", rotate_every=60)


def stamp(scope=PRINCIPAL, caller=ANN, **changed):
    return salts.stamp("tenant/a", scope, caller, **{"tenant_uid": "uid", "now": 0} | changed)


@pytest.mark.parametrize(
    ("changed", "same_caller"),
    [
        ({"scope": bundles.scope("Principal", rotate_every=60)}, True),
        ({"now": 60}, True),
        ({"adapter": "uid"}, True),
        ({"adapter_revision": "sha256:1"}, True),
        ({"no_store": True}, True),
        ({"client_salt": "x"}, False),
        ({"caller": ANN._replace(principal="bob")}, False),
        ({"caller": ANN._replace(authority="token https://login.example.com")}, False),
    ],
)
def test_each_input_changes_the_salt(changed, same_caller):
    assert stamp().salt == stamp().salt != stamp(**changed).salt
    assert (stamp().caller == stamp(**changed).caller) == same_caller


def test_members_of_a_group_share_a_salt_but_not_a_past():
    group = bundles.scope("Group")
    one, other = stamp(group), stamp(group, Caller("b", "bob", "key"), tenant_uid="other")
    assert one.salt == other.salt
    assert one.caller != other.caller


@given(st.lists(st.tuples(*[st.text('a",\\ \ud800', max_size=3)] * 2), min_size=2, max_size=2, unique=True))
def test_no_text_moves_the_boundary_between_principal_and_client_salt(pairs):
    one, other = (stamp(caller=ANN._replace(principal=name), client_salt=salt) for name, salt in pairs)
    assert one.salt != other.salt


def test_a_generation_lasts_one_period_and_scopes_turn_at_different_times():
    turns = []
    for scope in (bundles.scope(rotate_every=3600) for _ in range(200)):
        turns.append(turn := salts.next_rotation(scope, 1.8e9))
        before, start, end, after = (
            salts.generation(scope, turn + s) for s in (-0.01, 0.01, 3599.99, 3600.01)
        )
        assert before != start == end != after
    assert {(turn - 1.8e9) // 900 for turn in turns} == {0, 1, 2, 3}
