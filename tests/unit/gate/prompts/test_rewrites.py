import copy
import json

import pytest
from hypothesis import given, settings

from kvscope_runtime.contract import identity
from kvscope_runtime.gate.access.errors import Unfit
from kvscope_runtime.gate.prompts.rewrites import Rewrites
from tests.support.agents import JSON

ALL = Rewrites({identity.REWRITES: ",".join(identity.REWRITE_NAMES)})


def turns(*messages):
    """Each is a role's first letter and a text; so is each of the result, with its blocks joined by +."""
    roles = {"u": "user", "a": "assistant", "s": "system"}
    request = {"messages": [{"role": roles[each[0]], "content": each} for each in messages]}
    return [
        m["role"][0] + ":" + (c if isinstance(c := m["content"], str) else "+".join(b["text"] for b in c))
        for m in ALL.request("/v1/messages", request)["messages"]
    ]


def test_nothing_is_rewritten_unless_the_identity_says_so():
    request = {"tools": [{"strict": False, "name": "b"}, {"name": "a"}]}
    assert Rewrites({}).request("/v1/messages", request) is request
    with pytest.raises(Unfit, match="older than the rewrite Newer"):
        Rewrites({identity.REWRITES: "Newer,SortTools"})


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: {"type": "function", "function": f}])
def test_noisy_tools_become_the_same_and_strict_true_stays(wrap):
    one = [{"name": "a", "parameters": {"x": [{"p": 1, "q": 2}], "y": 2}}, {"name": "b", "strict": True}]
    other = [one[1], {"strict": False, "parameters": {"y": 2, "x": [{"q": 2, "p": 1}]}, "name": "a"}]
    results = {json.dumps(ALL.request("/", {"tools": [*map(wrap, each)]})) for each in (one, other)}
    assert [json.loads(each) for each in results] == [{"tools": [*map(wrap, one)]}]


def test_a_reminder_joins_the_user_s_turn_and_earlier_turns_stay_as_they_were():
    chat = ["s0", "u1", "s2", "s3", "a4", "s5", "u6", "a7", "u8"]
    assert turns(*chat) == ["s:s0", "u:u1+s2+s3", "a:a4", "u:s5+u6", "a:a7", "u:u8"]
    assert turns(*chat[:4]) == turns(*chat)[:2]


def test_a_change_of_tools_stays_in_a_system_message_and_chats_are_left_alone():
    change, text = {"type": "tool_removal"}, {"type": "text", "text": "note"}
    billing = {"type": "text", "text": "x-anthropic-billing-header: 1"}
    request = {
        "messages": [{"role": "user", "content": []}, {"role": "system", "content": [billing, text, change]}]
    }
    moved = [{"role": "user", "content": [text]}, {"role": "system", "content": [change]}]
    assert ALL.request("/v1/messages/count_tokens", request) == {"messages": moved}
    assert ALL.request("/v1/chat/completions", request) is request


@settings(derandomize=True, max_examples=100, deadline=None)
@given(JSON, JSON)
def test_any_body_is_left_unharmed_and_a_second_rewrite_changes_nothing(tools, messages):
    request = {"tools": tools, "messages": messages}
    before = copy.deepcopy(request)
    once = ALL.request("/v1/messages", request)
    assert (request, ALL.request("/v1/messages", once)) == (before, once)
