"""Prompts that nobody has sent before."""

import random
import secrets

_WORDS = """
    bank bell bird boat book camp card city coat corn desk door farm fire fish game gate gold hand hill
    home king lake land leaf line milk moon nest park rain ring road rock roof room salt sand seed ship
    shop snow song star team tent town tree wall wave wind wolf wood yard
"""
_CUE_WORDS = 6


def new_words(count: int) -> list[str]:
    return random.choices(_WORDS.split(), k=max(count - _CUE_WORDS, _CUE_WORDS + 1))


def prompt_of(words: list[str]) -> str:
    """The same words give prompts of the same length that differ from their first block on.

    A prompt ends by starting again, so the next token is read from its earliest, cached blocks, and wrong
    state there changes the answer.
    """
    shuffled = random.sample(words, len(words))
    return " ".join([secrets.token_hex(8), *shuffled, *shuffled[:_CUE_WORDS]])
