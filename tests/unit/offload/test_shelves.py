"""The disk tier's folder, with empty files in place of blocks."""

import os
import time
from unittest import mock

import pytest

from kvscope_runtime.offload import names, survey
from kvscope_runtime.offload.shelves import SURVEY_EVERY, UNWRITTEN, Lease, Shelves, Terms


def terms(*keys):
    return Terms({names.scope_tag(key): Lease(key, key, 0, 1000, None) for key in keys})


class Engine:
    def __init__(self, root, *keys):
        self.now = time.time()
        self.shelves = Shelves(root / ("1" * 32), size=10, block_bytes=1, workers=1, clock=lambda: self.now)
        self.shelves.apply(terms(*keys))
        self.shelves.tend()

    def keep(self, key, first, count):
        """Returns how many were given room."""
        folder, wanted = names.folder_of(key, ""), [f"{first + at:032x}" for at in range(count)]
        lacking = self.shelves.keep(folder, wanted)
        for at, used in lacking:
            (path := self.shelves.folder / folder / names.file_of(wanted[at], 0)).touch()
            os.utime(path, (used, used))
        return len(lacking)

    def blocks(self):
        return sorted(int(path.stem, 16) for path in self.shelves.folder.glob("*/*"))


@pytest.fixture
def engine(tmp_path):
    return Engine(tmp_path, "a", "b")


def test_the_end_of_the_oldest_prompt_goes_first_also_after_a_restart(engine, tmp_path):
    engine.keep("a", 0, 6)
    engine.now += 1
    engine.keep("b", 100, 4)
    next(engine.shelves.folder.glob(".*")).unlink()
    restarted = Engine(tmp_path, "a", "b")
    restarted.now = engine.now + 1
    assert restarted.keep("b", 200, 2) == 2
    assert restarted.blocks() == [0, 1, 2, 3, 100, 101, 102, 103, 200, 201]


def test_a_rotation_frees_its_room_without_a_survey(engine):
    engine.keep("a", 0, 6)
    engine.keep("b", 100, 4)
    with mock.patch.object(survey, "blocks_in", side_effect=AssertionError("surveyed")):
        engine.shelves.apply(terms("rotated", "b"))
        engine.shelves.tend()
        assert engine.keep("rotated", 200, 6) == 6
    assert engine.blocks() == [*range(100, 104), *range(200, 206)]
    assert engine.keep("a", 0, 1) == 0


def test_a_rotation_frees_its_room_also_if_a_late_write_held_up_the_removal(engine):
    engine.keep("a", 0, 10)
    with mock.patch.object(survey, "remove", return_value=False):
        engine.shelves.apply(terms("rotated", "b"))
    engine.shelves.tend()
    assert engine.keep("rotated", 200, 6) == 6
    assert engine.blocks() == [*range(200, 206)]


def test_a_block_that_is_dropped_before_it_is_written_keeps_its_room_while_its_file_may_come(engine):
    folder, unwritten = names.folder_of("a", ""), [f"{at:032x}" for at in range(4)]
    engine.shelves.keep(folder, unwritten)
    engine.shelves.discard(folder, unwritten)
    engine.now += SURVEY_EVERY
    engine.shelves.tend()
    assert engine.keep("b", 100, 10) == 6
    engine.now += UNWRITTEN
    engine.shelves.tend()
    assert engine.keep("b", 100, 10) == 4


def test_a_scope_that_this_pod_never_knew_and_a_half_written_file_go_once_they_are_stale(engine, tmp_path):
    engine.keep("a", 0, 1)
    engine.keep("b", 100, 1)
    (draft := engine.shelves.folder / names.folder_of("a", "") / f"{7:032x}.0.ab.part").touch()
    other = Engine(tmp_path, "a")
    assert draft.exists() and len(list(other.shelves.folder.glob("*/*"))) == 3
    other.now += survey.STALE + 1
    other.shelves.tend()
    assert other.blocks() == [0]
