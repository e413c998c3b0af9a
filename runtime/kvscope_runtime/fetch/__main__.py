"""The fetcher container: `python -m kvscope_runtime.fetch [--once]`."""

import argparse
import logging
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from kvscope_runtime.contract import pod
from kvscope_runtime.fetch.errors import SourceError
from kvscope_runtime.fetch.fetcher import Fetcher, read_plan
from kvscope_runtime.fetch.store import Store


def main() -> None:
    parser = argparse.ArgumentParser(description="Keep the store equal to the fetch plan.")
    parser.add_argument("--once", action="store_true", help="fill the store, prune it and exit")
    once = parser.parse_args().once
    # Every state on disk is one that a later run can go on from, so there is nothing to wind down.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: os._exit(128 + received if once else 0))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("kvscope_runtime").setLevel(logging.INFO)  # The clients' own logs hold signed URLs.
    os.umask(0o002)  # Pods that share a claim may have only their group in common.

    plan_file = _folder(pod.ENV_BUNDLE_DIR) / pod.FETCH_KEY
    store = Store(_folder(pod.ENV_STORE_DIR), holder=os.environ.get(pod.ENV_STORE_HOLDER) or None)
    if not once:
        Fetcher(store, _folder(pod.ENV_STATE_DIR)).follow(plan_file)
    try:
        error = Fetcher(store, None).fill_once(read_plan(plan_file))
    except SourceError as unreadable:
        error = unreadable
    _leave(error)


def _folder(variable: str) -> Path:
    return Path(os.environ.get(variable) or sys.exit(f"set {variable} to a folder"))


def _leave(error: SourceError | None) -> NoReturn:
    """Does not wait for other downloads, nor let them write after the cause."""
    logging.disable()
    if error:
        print(f"{error.reason}: {error.message}", file=sys.stderr, flush=True)
    os._exit(1 if error else 0)


if __name__ == "__main__":
    main()
