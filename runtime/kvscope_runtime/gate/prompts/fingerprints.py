"""Notes a call's prompts as keyed fingerprints, where the CacheNamespace asks for them in its records."""

from collections.abc import Iterable, Sequence

from kvscope_runtime.contract.fingerprints import MOST, fingerprints
from kvscope_runtime.gate.access import salts
from kvscope_runtime.gate.access.call import Call


def note_prompt(call: Call, name: str, tokens: Sequence[int], media: Iterable[tuple[int, str]]) -> None:
    """For each engine request. The choices of one prompt have one `name`, and only the first beam counts."""
    size = call.policy and call.policy.bundle.fingerprint_tokens
    if not (size and call.stamp and tokens) or name in call.fingerprints:
        return
    if len(call.fingerprints) < (prompts := max(call.width // call.per_prompt, 1)):
        key = bytes.fromhex(salts.derive(call.stamp.salt, "fingerprints"))
        most = 0 if call.stamp.bypass else MOST // prompts
        blocks = fingerprints(tokens, key=key, size=size, most=most, media=media)
        call.fingerprints[name] = {"tokens": len(tokens), "blocks": blocks}
