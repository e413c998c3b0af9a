"""The engine's view of the store that the fetcher fills."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from kvscope_runtime.contract.artifacts import FetchFailure
from kvscope_runtime.contract.pod import artifact_dir, failure_file


@dataclass(frozen=True)
class StoreView:
    root: Path
    state: Path

    def folder(self, digest: str) -> Path:
        return artifact_dir(self.root, digest)

    def failure(self, digest: str) -> str | None:
        """Why the fetcher could not get this content, if it has tried."""
        try:
            failure = FetchFailure.model_validate_json(failure_file(self.state, digest).read_bytes())
        except (OSError, ValidationError):
            return None
        return f"{failure.reason}: {failure.message}"
