"""Keeps prompt text out of what vLLM and its libraries log while they serve a call.

They log the values that failed validation, the output that a tool parser could not read and, at the debug
level, whole requests. All of that is in a record's arguments or in an exception's message, so those are left
out. The message's own words, its numbers, the exception's type and the stack remain.
"""

import logging
import traceback
from typing import Any

from kvscope_runtime.gate.access.call import CURRENT

WITHHELD = "<withheld>"


def install() -> None:
    make_record = logging.getLogRecordFactory()

    def make_redacted_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if (call := CURRENT.get()) is not None and call.headers is not None:
            _redact(record, call.request_id)
        return record

    logging.setLogRecordFactory(make_redacted_record)


def _redact(record: logging.LogRecord, request_id: str) -> None:
    message = record.msg if isinstance(record.msg, str) else WITHHELD
    if record.args and isinstance(record.args, tuple):
        try:
            message %= tuple(each if isinstance(each, (int, float)) else WITHHELD for each in record.args)
        except (TypeError, ValueError):
            message += f" {WITHHELD}"
    message += f" (request {request_id})"
    if record.exc_info and (error := record.exc_info[1]) is not None:
        message += f"\n{''.join(traceback.format_tb(error.__traceback__))}{type(error).__name__}: {WITHHELD}"
    record.msg, record.args, record.exc_info = message, (), None
