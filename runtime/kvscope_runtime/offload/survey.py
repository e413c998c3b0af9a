"""Reads what the disk tier's folder holds, which other pods may share.

ROOT/VERSION/.ENGINE         touched by each engine of that version, to say that it lives
ROOT/VERSION/FOLDER/NAME.N   worker N's part of a block; its time of modification is its last use
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kvscope_runtime.offload.names import FOLDER_DIGITS, NAME_DIGITS
from kvscope_runtime.offload.sealing import PAGE

STALE = 120.0
"""After so many seconds untouched, an engine counts as gone, and a file in the making as abandoned."""
VERSION_DIGITS = 32

_VERSION = re.compile(f"[0-9a-f]{{{VERSION_DIGITS}}}")
_FOLDER = re.compile(f"[0-9a-f]{{{FOLDER_DIGITS}}}")
_FILE = re.compile(rf"[0-9a-f]{{{NAME_DIGITS}}}\.\d+")


def versions(root: Path) -> list[Path]:
    """Whatever else the volume holds is not kvscope's, and is left alone."""
    return _folders(root, _VERSION)


def folders(version: Path) -> list[Path]:
    return _folders(version, _FOLDER)


def engines(version: Path, now: float) -> int:
    """How many live. The marks of the others are removed."""
    alive = 0
    for entry, stat in _entries(version, prefix="."):
        if now - stat.st_mtime < STALE:
            alive += 1
        else:
            _unlink(entry.path)
    return alive


def blocks_in(folder: Path, now: float) -> dict[str, float]:
    """By name, the last use. Leftovers are removed."""
    used: dict[str, float] = {}
    for entry, stat in _entries(folder):
        if _FILE.fullmatch(entry.name):
            name = entry.name[:NAME_DIGITS]
            used[name] = max(min(stat.st_mtime, now), used.get(name, 0.0))
        elif now - stat.st_mtime >= STALE:
            _unlink(entry.path)
    return used


def bytes_in(version: Path) -> int:
    return sum(-(-stat.st_size // PAGE) * PAGE for each in folders(version) for _, stat in _entries(each))


def last_change(folder: Path) -> float:
    try:
        return folder.stat().st_mtime
    except FileNotFoundError:
        return 0.0


def remove(folder: Path) -> bool:
    """Returns whether it is gone. A worker may just have put a file there."""
    shutil.rmtree(folder, ignore_errors=True)
    return not folder.exists()


def _folders(parent: Path, pattern: re.Pattern[str]) -> list[Path]:
    with suppress(FileNotFoundError), os.scandir(parent) as entries:
        return [Path(e) for e in entries if pattern.fullmatch(e.name) and e.is_dir(follow_symlinks=False)]
    return []


def _entries(folder: Path, *, prefix: str = "") -> Iterator[tuple[os.DirEntry[str], os.stat_result]]:
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(prefix):
                with suppress(FileNotFoundError):
                    yield entry, entry.stat(follow_symlinks=False)


def _unlink(path: str) -> None:
    with suppress(OSError):
        Path(path).unlink()
