"""One vLLM server as it is started today, and what the user must be told about it."""

from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Literal

from kvscope.plan.core.world import Manifest

Level = Literal["left out", "changed", "check", "to do"]


@dataclass(frozen=True)
class Note:
    level: Level
    subject: str
    text: str


@dataclass
class Server:
    args: list[str]
    """What follows `vllm serve`."""
    env: dict[str, str | Manifest] = field(default_factory=dict)
    """Each a value, or a container's `valueFrom`."""
    image: str | None = None
    """None if it runs on this machine, so that its paths are this machine's."""
    mounts: dict[str, Manifest] = field(default_factory=dict)
    """By path, each a pod's volume with its mount's `subPath`."""
    ports: dict[int, int] = field(default_factory=dict)
    """From its container's to those that clients call."""
    files: dict[str, str] = field(default_factory=dict)
    """By path, those that its script writes or a ConfigMap holds."""
    metadata: Manifest = field(default_factory=dict)
    """Of its workload."""
    spec: Manifest = field(default_factory=dict)
    """What its workload gives to the CacheNamespace as it is."""
    notes: list[Note] = field(default_factory=list)

    def note(self, level: Level, subject: str, text: str) -> None:
        if (note := Note(level, subject, text)) not in self.notes:
            self.notes.append(note)

    def mounted(self, path: str) -> tuple[Manifest, str] | None:
        """The volume that holds a path, and the path within it."""
        for place in sorted(self.mounts, key=len, reverse=True):
            if PurePosixPath(path).is_relative_to(place):
                volume = self.mounts[place]
                inner = str(PurePosixPath(volume.get("subPath", ""), PurePosixPath(path).relative_to(place)))
                return volume, "" if inner == "." else inner
        return None

    def local(self, path: str) -> Path | None:
        """Where this machine would have a file that the server reads."""
        if (found := self.mounted(path)) and "local" in found[0]:
            return Path(found[0]["local"], found[1])
        return Path(path) if self.image is None else None
