"""Refuses a LoRA adapter unless all of it reaches the model, by what each worker saw in a rehearsal."""

import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import NamedTuple

from pydantic import TypeAdapter

from kvscope_runtime.gate.sync.engine import EngineError, Unusable

_HALF = re.compile(r"\.lora_(embedding_)?[AB](\.weight)?$")
_NAMED = 3
_OWN_BASE = "Train it on this model, or point modelRef at its own base."
_MERGE = "merge the adapter into a Model of its own"


class Way(IntEnum):
    """What became of a tensor. A worker may hold only some layers or shards, so the latest one counts."""

    SKIPPED = auto()
    NO_LAYER = auto()
    NOT_TARGETED = auto()
    TOWERS_OFF = auto()
    EMBEDDINGS_OFF = auto()
    CUT = auto()
    APPLIED = auto()
    MISFIT = auto()


class Fate(NamedTuple):
    way: Way
    module: str = ""
    """As vLLM names it."""


@dataclass(frozen=True)
class Rehearsal:
    fates: dict[str, Fate] = field(default_factory=dict)
    """By the names in the file."""
    layers: list[str] = field(default_factory=list)
    """Those that take an adapter."""
    error: str = ""


REHEARSALS = TypeAdapter(Rehearsal)

_MISFIT = f"The shape is not that of the model's {{module}}. {_OWN_BASE}"
_EXPLANATIONS = {
    Way.SKIPPED: f"vLLM skips such tensors, and the model has no equal ones. Remove them, or {_MERGE}.",
    Way.NO_LAYER: "The model has no layer {module} that takes an adapter{nearest}. "
    "Rename the tensors, or point modelRef at the adapter's own base.",
    Way.NOT_TARGETED: "--lora-target-modules leaves {module} out. Add it there, in engine.args.",
    Way.TOWERS_OFF: "{module} is outside the language model. Add --enable-tower-connector-lora to "
    f"engine.args if vLLM supports that for this model, or {_MERGE}.",
    Way.EMBEDDINGS_OFF: "Adapters are off for {module}. Add --enable-lora-embedding-modules to engine.args.",
    Way.CUT: _MISFIT,
    Way.MISFIT: _MISFIT,
}


def note_fate(fates: dict[str, Fate], name: str, fate: Fate) -> None:
    fates[name] = max(fate, fates.get(name, fate))


def check_reach(
    peaks: Mapping[str, float], rehearsals: Sequence[Rehearsal], *, repeats_base: Callable[[str], bool]
) -> None:
    """`peaks` has each tensor's largest magnitude. One that would change nothing need not arrive."""
    fates = dict.fromkeys(peaks, Fate(Way.SKIPPED))
    for rehearsal in rehearsals:
        if rehearsal.error:
            remedy = f"Export it as a plain LoRA of this model, or {_MERGE}."
            raise EngineError(f"vLLM cannot load it: {rehearsal.error[:500].rstrip('.')}. {remedy}")
        for name, fate in rehearsal.fates.items():
            note_fate(fates, name, fate)
    untrained = {_HALF.sub("", name) for name, peak in peaks.items() if not peak and _HALF.search(name)}

    def is_idle(name: str) -> bool:
        return _HALF.sub("", name) in untrained if _HALF.search(name) else repeats_base(name)

    any_applied = any(fate.way == Way.APPLIED for fate in fates.values())
    lost = defaultdict(list)
    for name, (way, _) in sorted(fates.items()):
        if way != Way.APPLIED and not (any_applied and way < Way.CUT and is_idle(name)):
            lost[way].append(name)
    if lost:
        layers = [layer for rehearsal in rehearsals for layer in rehearsal.layers]
        findings = (_finding(names, fates[names[0]], layers) for _, names in sorted(lost.items())[::-1])
        count = sum(map(len, lost.values()))
        raise Unusable(f"{count} of its {len(fates)} tensors would not be applied. {' '.join(findings)}")


def _finding(names: list[str], fate: Fate, layers: list[str]) -> str:
    module = fate.module[:150]
    near = difflib.get_close_matches(module, layers, n=1, cutoff=0) if fate.way == Way.NO_LAYER else []
    why = _EXPLANATIONS[fate.way].format(module=module, nearest=f"; the nearest is {near[0]}" if near else "")
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return f"{', '.join(name[:150] for name in names[:_NAMED])}{more}: {why}"
