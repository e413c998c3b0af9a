"""Gives each prompt a tenant, where the trace does not."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from kvscope.cli.simulate.trace import Prompt

# A system prompt is a prefix that goes on in several ways, and that a good share of all requests start with.
# Two ways may be one edited conversation, and a rare prefix is one tenant's document.
WAYS = 3
SHARE = 0.01


def assign_tenants(prompts: Sequence[Prompt], count: int) -> list[Prompt]:
    """Deals whole conversations out in turn. A conversation is named by its first block after the system
    prompt, or by its very first where there is none.
    """
    if all(prompt.tenant is not None for prompt in prompts):
        return list(prompts)
    children: dict[int, set[int]] = defaultdict(set)
    for prompt in prompts:
        for parent, child in zip(prompt.blocks, prompt.blocks[1:], strict=False):
            children[parent].add(child)
    uses = Counter(block for prompt in prompts for block in prompt.blocks)
    forks = {
        block for block, ways in children.items() if len(ways) >= WAYS and uses[block] >= SHARE * len(prompts)
    }
    conversations: dict[int, int] = {}
    assigned = []
    for index, prompt in enumerate(prompts):
        if prompt.tenant is None:
            own = next((at + 1 for at, block in enumerate(prompt.blocks) if block in forks), 0)
            name = prompt.blocks[own] if own < len(prompt.blocks) else -1 - index
            turn = conversations.setdefault(name, len(conversations))
            prompt = replace(prompt, tenant=f"tenant-{turn % count + 1}")
        assigned.append(prompt)
    return assigned


def salted(prompts: Sequence[Prompt]) -> list[Prompt]:
    """The same prompts with no block in common between tenants."""
    tenants = {tenant: index for index, tenant in enumerate(dict.fromkeys(one.tenant for one in prompts))}
    count = len(tenants)
    return [
        replace(one, blocks=tuple([block * count + tenants[one.tenant] for block in one.blocks]))
        for one in prompts
    ]
