"""Carries the exception that ended one of the engine's processes to the launcher.

vLLM tells the launcher only that a process has failed. So each process leaves a note in a folder, and the
first note is the root cause. Once the engine has been given a prompt or a tenant's salt, any message could
hold them: from then on a note has only the exception's type, its place, and the advice.
"""

import json
import logging
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple

from kvscope_runtime.gate.lifecycle.causes import advice_for
from kvscope_runtime.gate.telemetry.redaction import WITHHELD

_FOLDER = "KVSCOPE_FAILURES_DIR"
_NOTES, _MAY_QUOTE = "notes", "may-quote"
# The kubelet keeps the last 2,048 bytes of a log.
_LONGEST = 700
_SALT = re.compile("[0-9a-f]{32,}")
_RUN = BaseProcess.run


class _Note(NamedTuple):
    advice: str
    finding: str


def begin() -> None:
    """In the launcher, before it starts any process."""
    os.environ[_FOLDER] = tempfile.mkdtemp(prefix="kvscope-failures-")
    Path(os.environ[_FOLDER], _MAY_QUOTE).touch()
    watch()


def watch() -> None:
    """In each process that is spawned. A forked one inherits it."""
    make_record, report = logging.getLogRecordFactory(), sys.excepthook

    def run(process: BaseProcess) -> None:
        try:
            _RUN(process)
        except Exception as error:
            _leave_note(error)
            raise

    def make_noted_record(name: str, level: int | None, *args: Any, **kwargs: Any) -> logging.LogRecord:
        # A worker's main function logs its exception, and returns.
        if (level or 0) >= logging.ERROR and (error := sys.exc_info()[1]) and _has_reached_the_top(error):
            _leave_note(error)
        return make_record(name, level, *args, **kwargs)

    def note_and_report(kind: type[BaseException], error: BaseException, stack: TracebackType | None) -> None:
        _leave_note(error)  # It could not even unpickle its arguments.
        report(kind, error, stack)

    BaseProcess.run = run  # type: ignore[method-assign, assignment]
    logging.setLogRecordFactory(make_noted_record)
    sys.excepthook = note_and_report


def stop_quoting() -> None:
    if folder := os.environ.get(_FOLDER):
        Path(folder, _MAY_QUOTE).unlink(missing_ok=True)


def root_cause(own: BaseException | None = None) -> str:
    """`own` is what the launcher itself has caught."""
    return known_cause(own) or "The log above says why."


def known_cause(own: BaseException | None = None) -> str | None:
    notes = []
    with suppress(KeyError, OSError, ValueError):
        for line in Path(os.environ[_FOLDER], _NOTES).read_text().splitlines():
            notes.append(_Note(*json.loads(line)))
    if own:
        notes.append(_note(own, "The API server"))
    if not notes:
        return None
    # When one worker runs out of memory, another may be quicker to report the lost connection.
    return " ".join(next((note for note in notes if note.advice), notes[0])).strip()


def _has_reached_the_top(error: BaseException) -> bool:
    caller = error.__traceback__ and error.__traceback__.tb_frame.f_back
    return caller is not None and caller.f_code is _RUN.__code__


def _leave_note(error: BaseException) -> None:
    note = _note(error, multiprocessing.current_process().name)
    with suppress(KeyError, OSError), Path(os.environ[_FOLDER], _NOTES).open("a") as file:
        file.write(f"{json.dumps(note)}\n")


def _note(error: BaseException, process: str) -> _Note:
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    text = " ".join(", from ".join(f"{type(each).__name__}: {each}" for each in chain).split())
    stack = traceback.extract_tb(chain[-1].__traceback__)
    place = f" in {Path(stack[-1].filename).name}:{stack[-1].lineno}" if stack else ""
    quote = f"{type(error).__name__}: {WITHHELD}"
    if _FOLDER in os.environ and Path(os.environ[_FOLDER], _MAY_QUOTE).exists():
        quote = _SALT.sub("…", text)  # The self-test has salts of its own.
    quote = quote if len(quote) <= _LONGEST else f"{quote[:_LONGEST]}…"
    return _Note(advice_for(text), f"{process} failed{place} with {quote}")
