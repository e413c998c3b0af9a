"""What a client's noise costs, live: the tokens reused without and with its remedy, and the cause given.

    python -m tests.benchmarks.noise

The tiny model's template prints tools as they are sent and, like Qwen3.5's, takes a system message only at
the start. The tiny gpt-oss has its chats rendered by Harmony.
"""

import secrets
import tempfile
from contextlib import contextmanager

from kvscope_runtime.contract.bundle import PrefixVariant, PublicPrefix
from kvscope_runtime.contract.identity import REWRITE_NAMES
from tests.support import bundles, families
from tests.support.agents import APIS, body_for, prose, reversed_keys, tools, with_strict
from tests.support.cli import kvscope
from tests.support.engine import EnginePod
from tests.support.models import CHAT_TEMPLATE

SYSTEM_FIRST = (
    "{% for message in messages[1:] if message.role == 'system' %}{{ raise_exception('first') }}{% endfor %}"
)
TOOL_CALLING = {"enable-auto-tool-choice": True, "tool-call-parser": "hermes"}
SYSTEM, TOOLS = prose(0, 500), tools(3)
TURNS = [prose(number, 300) for number in (1, 2, 3, 4, 5)]
REMINDER = {"role": "system", "content": "The file has changed."}


def newcomer():
    return bundles.private(secrets.token_hex(4))


def send(pod, path, turns, **parts):
    (tenant,) = pod.bundle.tenants
    response = pod.post(tenant, path, body_for(path, turns, **{"system": SYSTEM, "tools": TOOLS} | parts))
    assert response.status_code == 200, response.text
    return pod.record(response)


def after_a_turn(pod, path, turns=TURNS[:3], **noise):
    pod.apply(**newcomer())
    send(pod, path, TURNS[:3])
    return send(pod, path, turns, **noise)


def after_a_public_prefix(pod, path, variants=(), *, system=SYSTEM, **noise):
    prefix = PublicPrefix(name="agent", system=system, tools=TOOLS, variants=variants)
    pod.apply(**newcomer(), public_prefixes=[prefix])
    return send(pod, path, ["Hello"], system=system, **noise)


def show(pod, noise, remedy, record):
    cause = record.get("change") not in (None, "new") and f"{record['changed']}; change={record['change']}"
    tokens = f"{record['matched_tokens']:,} of {record['prompt_tokens']:,}"
    print(f"| {noise} | {record['route']} | {remedy} | {tokens} | {cause or ''} |", flush=True)
    told = kvscope("explain", record["request_id"], "-f", pod.log).stdout
    assert ("Compared with" in told) == bool(cause), told


def on_any_engine(pod, remedy):
    for path in APIS:
        show(pod, "Keys in another order", remedy, after_a_turn(pod, path, tools=reversed_keys(TOOLS)))
        show(pod, "Tools in another order", remedy, after_a_turn(pod, path, tools=TOOLS[::-1]))
        show(pod, "strict: false", remedy, after_a_public_prefix(pod, path, tools=with_strict(TOOLS, False)))
    show(pod, "A reminder", remedy, after_a_turn(pod, "/v1/messages", [*TURNS, REMINDER]))


@contextmanager
def engine(**options):
    with tempfile.TemporaryDirectory() as folder, EnginePod(folder, **options) as pod:
        yield pod


def main():
    print("| Noise | Route | Remedy | Tokens reused | X-Prefix-Break |")
    tiny = {"flags": TOOL_CALLING, "chat_template": SYSTEM_FIRST + CHAT_TEMPLATE}
    with engine(**tiny) as pod:
        on_any_engine(pod, "None")
        for path in APIS:
            variants, strict = [PrefixVariant(strict=False)], with_strict(TOOLS, False)
            show(pod, "strict: false", "A variant", after_a_public_prefix(pod, path, variants, tools=strict))
            show(pod, "A timestamp", "None", after_a_turn(pod, path, system=f"It is 12:01. {SYSTEM}"))
    with engine(**tiny, rewrites=REWRITE_NAMES) as pod:
        on_any_engine(pod, "The rewrites")
    flags = families.FLAGS | TOOL_CALLING | {"tool-call-parser": "openai"}
    with engine(model=families.tiny("gpt-oss"), flags=flags) as pod:
        for path in APIS:
            for remedy, variants in ("None", []), ("A variant", [PrefixVariant(reasoning_effort="high")]):
                record = after_a_public_prefix(pod, path, variants, system=prose(0, 4000), effort="high")
                show(pod, "Another reasoning_effort", remedy, record)


if __name__ == "__main__":
    main()
