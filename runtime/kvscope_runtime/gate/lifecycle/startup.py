"""The waits before the engine starts. Meanwhile the pod's report says what is wrong, if anything is."""

import logging
import time

from kvscope_runtime.contract.bundle import Bundle, Version
from kvscope_runtime.contract.files import content_digest, damaged_files
from kvscope_runtime.contract.identity import DRAFT, content_inputs
from kvscope_runtime.gate.access.errors import Unfit
from kvscope_runtime.gate.state import PodState
from kvscope_runtime.gate.sync.store import StoreView

INTERVAL = 0.2
AFTER_PROBLEM = 2.0

logger = logging.getLogger(__name__)


def note_problem(pod: PodState, problem: str | None) -> None:
    if problem and problem != pod.startup.problem:
        logger.error("%s", problem)
    pod.startup.problem = problem


def wait_for_bundle(pod: PodState) -> Bundle:
    while pod.policy.current is None:
        pod.startup.problem = pod.policy.error
        time.sleep(INTERVAL)
    pod.startup.problem = None
    return pod.policy.current.bundle


def wait_for_content(pod: PodState, store: StoreView, version: Version) -> None:
    """Returns once the store holds the very files that the identity names."""
    inputs = content_inputs(
        model=version.model, tokenizer=version.tokenizer, chat_template=version.chat_template
    )
    wanted = {**inputs, DRAFT: None if version.draft is None else content_digest(version.draft)}
    if wrong := [part for part, digest in wanted.items() if version.identity.get(part) != digest]:
        raise Unfit(f"The bundle's files differ from its identity in: {', '.join(wrong)}.")
    for role, files in (("model", version.model), ("tokenizer", version.tokenizer), ("draft", version.draft)):
        if files is None:
            continue
        digest = content_digest(files)
        while damaged := damaged_files(store.folder(digest), files):
            problem = None
            if failure := store.failure(digest):
                problem = f"The {role} cannot be fetched. {failure}"
            elif store.folder(digest).is_dir():
                problem = (
                    f"Stored files of the {role} differ from the pinned ones: {', '.join(damaged[:5])}. "
                    "If the fetcher does not repair them, delete the pod."
                )
            note_problem(pod, problem)
            # Looking at a damaged file again means hashing it again.
            time.sleep(AFTER_PROBLEM if problem else INTERVAL)
    pod.startup.problem = None
