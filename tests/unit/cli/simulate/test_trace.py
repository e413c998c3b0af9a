import json
from pathlib import Path

import pytest

from kvscope.cli.errors import CliError
from kvscope.cli.files.logs import LONGEST_LINE
from kvscope.cli.simulate.trace import read_trace


@pytest.fixture
def read(tmp_path):
    def run(field, values):
        path = tmp_path / "trace.jsonl"
        path.write_text("\n".join(json.dumps({"input_length": 1, "hash_ids": [], field: v}) for v in values))
        return read_trace(path, block_size=4)

    return run


@pytest.mark.parametrize(
    ("timestamps", "seconds"),
    [
        ([1767225600000, "1767225600500", 1767225603000.0], [0, 0.5, 3]),
        (["2026-01-01T00:00:00Z", "2026-01-01T01:00:00.5+01:00", "2026-01-01 00:00:03"], [0, 0.5, 3]),
        ([None, 5000, 7000, 6000, None, 8000], [0, 0, 2, 2, 2, 3]),
        ([-2000, -500, 1000], [0, 1.5, 3]),
        ([None, None, None], [0, 1, 2]),
        ([7, 7, 7], [0, 1, 2]),
    ],
)
def test_time_starts_at_zero_and_never_goes_back(read, timestamps, seconds):
    assert [prompt.at for prompt in read("timestamp", timestamps)] == seconds


def test_a_tool_call_is_known_in_each_apis_words(read):
    reasons = [
        "tool_calls",
        "function_call",
        "tool_use",
        "stop",
        "end_turn",
        "length",
        None,
        {"type": "stop"},
    ]
    assert [prompt.calls_tool for prompt in read("finish_reason", reasons)] == [True] * 3 + [False] * 5


@pytest.mark.parametrize("end", ["", "\n", "\r\n"])
def test_the_longest_line_is_read_however_it_ends(tmp_path, end):
    path, line = tmp_path / "trace.jsonl", '{"input_length": 1, "hash_ids": []}'.ljust(LONGEST_LINE)
    path.write_bytes((line + end).encode())
    assert len(read_trace(path, block_size=4)) == 1
    path.write_bytes((line + " " + end).encode())
    with pytest.raises(CliError, match="line 1: longer than"):
        read_trace(path, block_size=4)


def test_an_endless_line_is_refused():
    with pytest.raises(CliError, match="line 1: longer than"):
        read_trace(Path("/dev/zero"), block_size=4)
