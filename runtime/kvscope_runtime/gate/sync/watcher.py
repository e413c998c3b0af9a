"""Follows the bundle's volume, on a thread of its own.

It polls: the kubelet swaps a symbolic link above the file, which a watch on the file would miss, and one
`stat` every 40 ms costs next to nothing.
"""

import gc
import logging
import threading
import time
from pathlib import Path

from pydantic import ValidationError

from kvscope_runtime.contract.bundle import Bundle
from kvscope_runtime.contract.encoding import short
from kvscope_runtime.contract.identity import identity_digest
from kvscope_runtime.gate.access.policy import Policy
from kvscope_runtime.gate.state import PodState

INTERVAL = 0.04

logger = logging.getLogger(__name__)


class BundleWatcher:
    def __init__(self, path: Path, pod: PodState) -> None:
        self._path = path
        self._pod = pod
        self._seen: tuple[int, int, int] | None = None

    def start(self) -> None:
        threading.Thread(target=self._run, name="kvscope-bundle", daemon=True).start()

    def poll(self) -> None:
        """Enforces the file if it is new, sound and later than the bundle in force."""
        try:
            stat = self._path.stat()
            version = (stat.st_ino, stat.st_ctime_ns, stat.st_size)
            if version == self._seen:
                return
            data = self._path.read_bytes()
        except OSError as error:
            self._seen = None
            self._report(f"The bundle cannot be read ({error.strerror}). Check the pod's bundle Secret.")
            return
        self._seen = version
        gc.disable()  # Thousands of tenants are many new objects, and no garbage: it would double the time.
        try:
            self._report(self._take(Bundle.unpack(data)))
        except Exception as error:  # Whatever is wrong with one bundle, the next must still be read.
            self._report(f"The bundle is broken ({_describe(error)}). Let the operator write it again.")
        finally:
            gc.enable()

    def _take(self, bundle: Bundle) -> str | None:
        """Returns why the bundle was not taken."""
        pod = self._pod
        if (digest := identity_digest(bundle.version.identity)) != pod.identity:
            return f"The bundle is for identity {short(digest)}, but this pod runs {short(pod.identity)}."
        if not bundle.served_names:
            return "The bundle gives the model no name."
        if pod.policy.current is None or bundle.serial > pod.policy.serial:
            pod.policy.error = None
            pod.policy.enforce(Policy(bundle))
            logger.info("Enforcing bundle %d", bundle.serial)
        elif bundle.serial < pod.policy.serial:
            return f"Bundle {bundle.serial} is older than bundle {pod.policy.serial}, which stays in force."
        return None

    def _report(self, error: str | None) -> None:
        if error and error != self._pod.policy.error:
            logger.error("%s", error)
        self._pod.policy.error = error

    def _run(self) -> None:
        while True:
            self.poll()
            time.sleep(INTERVAL)


def _describe(error: Exception) -> str:
    """Never the error's own text, which may quote the bundle and its secrets."""
    if isinstance(error, ValidationError):
        first = error.errors(include_input=False)[0]
        return f"{first['loc'][0] if first['loc'] else 'document'}: {first['type']}"
    return "it is not gzipped JSON"
