"""Reads files from a mounted PersistentVolumeClaim, and from nowhere else."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvscope_runtime.contract.pod import ENV_CLAIMS_DIR
from kvscope_runtime.fetch.errors import SourceError
from kvscope_runtime.fetch.locations import ClaimPath
from kvscope_runtime.fetch.reader import CHUNK_SIZE, Chunks, Stored


class ClaimReader:
    def __init__(self, place: ClaimPath) -> None:
        claims = os.environ.get(ENV_CLAIMS_DIR)
        if not claims or not Path(claims, place.claim).is_dir():
            raise SourceError(
                "ClaimNotMounted",
                f"the claim {place.claim} is not mounted in this pod; pods get it when they next roll",
            )
        self.subject = f"pvc://{place.claim}/{place.path}".rstrip("/")
        self._root = Path(claims, place.claim).resolve()
        self._folder = self._root / place.path

    def read(self, file: Stored, offset: int) -> Chunks:
        with self.opened(file.path) as descriptor:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise SourceError("InvalidContent", f"{self.subject}/{file.path} is not a file; exclude it")
            while chunk := os.pread(descriptor, CHUNK_SIZE, offset):
                offset += len(chunk)
                yield chunk

    def close(self) -> None:
        """Nothing stays open between reads."""

    @contextmanager
    def opened(self, path: str) -> Iterator[int]:
        """Follows links inside the claim, as a copy of the hub's cache needs."""
        subject = f"{self.subject}/{path}".rstrip("/")
        try:
            self._check_inside(os.path.realpath(self._folder / path), subject)
            descriptor = os.open(self._folder / path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe must not block.
            try:
                # Asked again of the open file, since a link may have been swapped in between.
                self._check_inside(str(Path(f"/proc/self/fd/{descriptor}").readlink()), subject)
                yield descriptor
            finally:
                os.close(descriptor)
        except (FileNotFoundError, NotADirectoryError):
            raise SourceError("NotFound", f"{subject} was not found; check the path in the claim") from None
        except PermissionError:
            raise SourceError(
                "AccessDenied", f"user {os.getuid()} may not read {subject}; change its permissions"
            ) from None
        except OSError as error:
            raise SourceError(
                "SourceUnavailable", f"{subject} cannot be read ({error.strerror}); check the volume"
            ) from None

    def _check_inside(self, real_path: str, subject: str) -> None:
        if not Path(real_path).is_relative_to(self._root):
            raise SourceError(
                "InvalidContent", f"{subject} is a link that leaves the claim; put the file itself there"
            )
