"""Keeps prompt text out of what vLLM and its libraries log while they serve a call.

They log the values that failed validation, the output that a tool parser could not read and, at the debug
level, whole requests. All of that is in a record's arguments or in an exception's message, so those are left
out. The message's own words, its numbers, the exception's type and the stack remain.

The engine core has no calls. There the same goes for what comes from the code that handles grammars.
"""

import ctypes
import logging
import re
import traceback
from typing import Any

from kvscope_runtime.gate.access.call import CURRENT

WITHHELD = "<withheld>"
_LIBRARIES = "xgrammar|llguidance|outlines_core|lmformatenforcer|interegular"
_IN_LIBRARY = re.compile(f"/({_LIBRARIES})/")
# `dump_input` prints the sampling parameters of a step that failed, with their schemas and stop strings.
_HAS_CALLERS_TEXT = re.compile(f"/({_LIBRARIES}|structured_output)/|/dump_input.py")


def install() -> None:
    make_record = logging.getLogRecordFactory()
    if make_record.__module__ == __name__:  # A forked process has it already.
        return

    def make_redacted_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if _IN_LIBRARY.search(record.pathname):
            record.msg, record.args = WITHHELD, ()  # They format their messages themselves.
        if (call := CURRENT.get()) is not None and call.headers is not None:
            _redact(record, f" (request {call.request_id})")
        elif _concerns_a_grammar(record):
            _redact(record, "")
        return record

    logging.setLogRecordFactory(make_redacted_record)


def mute_native_warnings() -> None:
    """Closes C++'s `std::cerr`, where xgrammar quotes patterns and has no setting against it.

    Last words still get out: aborts, failed assertions and CUDA write to C's `stderr`.
    """
    library = ctypes.CDLL("libstdc++.so.6")
    library["_ZNSt8ios_base4InitC1Ev"](ctypes.create_string_buffer(8))  # Or a later import would reopen it.
    # `std::cerr << (std::streambuf*) nullptr`, after which a stream is bad and writes nothing.
    insert = library["_ZNSolsEPSt15basic_streambufIcSt11char_traitsIcEE"]
    insert(ctypes.byref(ctypes.c_char.in_dll(library, "_ZSt4cerr")), None)


def _concerns_a_grammar(record: logging.LogRecord) -> bool:
    stack = traceback.walk_tb(record.exc_info[2]) if record.exc_info else ()
    files = (record.pathname, *(frame.f_code.co_filename for frame, _ in stack))
    return any(map(_HAS_CALLERS_TEXT.search, files)) or (
        record.levelno >= logging.ERROR and "grammar" in str(record.msg)
    )


def _redact(record: logging.LogRecord, suffix: str) -> None:
    message = record.msg if isinstance(record.msg, str) else WITHHELD
    if record.args and isinstance(record.args, tuple):
        try:
            message %= tuple(each if isinstance(each, (int, float)) else WITHHELD for each in record.args)
        except (TypeError, ValueError):
            message += f" {WITHHELD}"
    message += suffix
    if record.exc_info and (error := record.exc_info[1]) is not None:
        message += f"\n{''.join(traceback.format_tb(error.__traceback__))}{type(error).__name__}: {WITHHELD}"
    record.msg, record.args, record.exc_info = message, (), None
