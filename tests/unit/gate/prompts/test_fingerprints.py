from types import SimpleNamespace

from kvscope_runtime.contract.engine import Stamp
from kvscope_runtime.contract.fingerprints import CHARACTERS, MOST
from kvscope_runtime.gate.access.call import Call
from kvscope_runtime.gate.prompts.fingerprints import note_prompt

TOKENS = list(range(14))


def call_of(*, salt="one", size=4, bypass=False, **fields):
    policy = SimpleNamespace(bundle=SimpleNamespace(fingerprint_tokens=size))
    return Call(policy=policy, stamp=Stamp(salt, "tenant/a", "1", "", bypass=bypass), **fields)


def of(tokens, *, media=(), **fields):
    note_prompt(call := call_of(**fields), "r", tokens, media)
    text = call.fingerprints["r"]["blocks"]
    return [text[at : at + CHARACTERS] for at in range(0, len(text), CHARACTERS)]


def test_they_are_equal_just_where_the_cache_would_hit():
    own = of(TOKENS)
    assert (len(set(own)), of([*TOKENS, 99])) == (3, own)
    assert set(own) & set(of([*TOKENS[:5], 99, *TOKENS[6:]])) == {own[0]}
    assert set(of(TOKENS, media=[(5, "cat")])) & set(of(TOKENS, media=[(5, "dog")])) == {own[0]}
    assert not set(own) & set(of(TOKENS, salt="other"))
    assert len(set(of([7] * 12))) == 3


def test_there_are_none_unless_asked_for_or_under_no_store_and_never_too_many():
    note_prompt(call := call_of(size=None), "r", TOKENS, ())
    assert (call.fingerprints, of(TOKENS, bypass=True)) == ({}, [])
    assert len(of([0] * 4 * MOST, width=8)) == MOST // 8


def test_each_prompt_counts_once_whatever_its_choices_or_beams():
    batch, beams = call_of(width=4, per_prompt=2), call_of(width=2, per_prompt=2**62)
    for name in "aabb":
        note_prompt(batch, name, TOKENS, ())
        note_prompt(beams, name, TOKENS, ())
    assert (list(batch.fingerprints), list(beams.fingerprints)) == (["a", "b"], ["a"])
