"""Which cluster and namespace a command is for. Cheap to import, as `--help` needs."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Target:
    """Where to look. The kubeconfig decides what is left out."""

    namespace: str | None = None
    context: str | None = None
    kubeconfig: Path | None = None
