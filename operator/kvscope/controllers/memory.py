"""Keeps the operator small with thousands of objects."""

import contextlib
import ctypes
import functools
import gc
from typing import TypeVar

from pydantic import BaseModel

T = TypeVar("T")

_M_ARENA_MAX = -8
_field_sets: dict[frozenset[str], set[str]] = {}


def tune_allocators() -> None:
    # By default a third of a large fleet's CPU time goes into looking for cycles in what was just read.
    gc.freeze()
    gc.set_threshold(20_000)
    # glibc gives each thread its own heap, which the GIL makes pointless. Other C libraries lack the call.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def compact(value: T) -> T:
    """Makes equal parts of a value one object, in place: strings, and the sets of fields that were given.

    That set is half of a model's size. A frozen model never changes it, and a copy gets its own.
    """
    if isinstance(value, dict):
        for key, part in value.items():
            value[key] = _recent(part) if type(part) is str else compact(part)
    elif isinstance(value, tuple | list):
        for part in value:
            compact(part)
    elif isinstance(value, BaseModel) and value.model_config.get("frozen"):
        given = value.model_fields_set
        object.__setattr__(value, "__pydantic_fields_set__", _field_sets.setdefault(frozenset(given), given))
        compact(vars(value))
    return value


@functools.lru_cache(maxsize=1024)
def _recent(text: str) -> str:
    """Like `sys.intern`, which in Python 3.12 never frees a string."""
    return text
