"""Which free-form JSON may enter a bundle. Python reads more than can be written and read back the same."""

import math
import re

REMEDY = "without NaN, Infinity, half of a \\u surrogate pair, or nesting deeper than 100"
_SURROGATE = re.compile("[\ud800-\udfff]")


def is_portable(value: object, *, depth: int = 100) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return depth > 0 and all(is_portable(item, depth=depth - 1) for item in value)
    if isinstance(value, str):
        return not _SURROGATE.search(value)
    return not isinstance(value, float) or math.isfinite(value)
