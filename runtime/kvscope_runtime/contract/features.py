"""What a pod can do, by name.

A pod ignores bundle fields that its runtime does not know, and turns off what its model or its vLLM cannot
support. It reports both, so that the operator calls a field enforced only where it is.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import TypeVar

from pydantic import BaseModel

D = TypeVar("D", bound=BaseModel)

PREFIX_CACHE = "prefixCache"
BUDGETS = "budgets"
PUBLIC_PREFIXES = "publicPrefixes"
ADAPTIVE_EVICTION = "adaptiveEviction"
EXPLANATIONS = "explanations"
ERASURE = "erasure"
OVERFLOW_ERRORS = "overflowErrors"
FAIR_GRAMMARS = "fairGrammars"
FAST_STEPS = "fastSteps"
MEDIA_INPUTS = "mediaInputs"
MODEL_NAMES = "modelNames"
SPAN_ATTRIBUTES = "spanAttributes"
FAIR_QUEUE = "fairQueue"
DRAFT_MODELS = "draftModels"
SUB_PATHS = "subPaths"
INCLUDED_FILES = "includedFiles"
NAMED_FILES = "namedFiles"
PACKED_LAYERS = "packedLayers"
OUTPUT_TOKENS = "outputTokens"
CLAIM_FORMS = "claimForms"
TIERS = "tiers"
EXPIRY = "expiry"
RANKS = "ranks"
GROUPS = "groups"
PREFIX_VARIANTS = "prefixVariants"
REWRITES = "rewrites"
FINGERPRINTS = "fingerprints"

FIRST_RELEASE = (
    *(PREFIX_CACHE, BUDGETS, PUBLIC_PREFIXES, ADAPTIVE_EVICTION),
    *(EXPLANATIONS, MEDIA_INPUTS, MODEL_NAMES, SPAN_ATTRIBUTES),
)
"""Those of a runtime that reports none. This list never grows."""
_OF_CONTENT = (DRAFT_MODELS, SUB_PATHS, INCLUDED_FILES, NAMED_FILES, PACKED_LAYERS)
ALL = (
    *FIRST_RELEASE,
    CLAIM_FORMS,
    *_OF_CONTENT,
    GROUPS,
    *(FAIR_QUEUE, FAIR_GRAMMARS, FAST_STEPS, ERASURE, OVERFLOW_ERRORS, OUTPUT_TOKENS),
    *(RANKS, TIERS, EXPIRY),
    *(PREFIX_VARIANTS, REWRITES, FINGERPRINTS),
)


@dataclass(frozen=True)
class Needs:
    """Marks a bundle field, in `Annotated`, that does nothing on a pod without this feature."""

    feature: str


def without(document: D, features: Container[str]) -> D:
    """With the fields that need these features at their defaults."""
    reset = {name: default for name, default, feature in _marked(document) if feature in features}
    return document.model_copy(update=reset) if reset else document


def needed_by(document: BaseModel) -> Iterator[str]:
    """The features behind those of its own fields that are not at their defaults."""
    return (feature for _, _, feature in _marked(document))


def _marked(document: BaseModel) -> Iterator[tuple[str, object, str]]:
    for name, field in type(document).model_fields.items():
        for mark in field.metadata:
            if isinstance(mark, Needs) and getattr(document, name) != field.default:
                yield name, field.default, mark.feature
