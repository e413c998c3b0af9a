"""What the local hub keeps of a repository: commits, branches, and files with git's and LFS's ids."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

_LFS_SUFFIXES = (".safetensors", ".bin", ".pt", ".onnx", ".gguf", ".model")


@dataclass(frozen=True)
class Blob:
    content: bytes | Path
    """A path is read at each download, so that a large file never lies in memory."""
    size: int
    sha256: str
    lfs: bool
    oid: str
    """git's id of the content or, for LFS, of its pointer."""
    git_size: int

    @classmethod
    def of(cls, content: bytes | Path, *, lfs: bool) -> "Blob":
        if isinstance(content, Path) and lfs:
            with content.open("rb") as file:
                size, sha256 = content.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest()
        else:
            content = in_git = content.read_bytes() if isinstance(content, Path) else content
            size, sha256 = len(content), hashlib.sha256(content).hexdigest()
        if lfs:
            in_git = (
                f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize {size}\n".encode()
            )
        oid = hashlib.sha1(b"blob %d\0%b" % (len(in_git), in_git)).hexdigest()
        return cls(content, size, sha256, lfs, oid, len(in_git))

    def as_tree_entry(self, path: str) -> dict[str, object]:
        return {"type": "file", "path": path, "size": self.size, "oid": self.oid, **self._pointer("oid")}

    def as_sibling(self, path: str, *, details: bool) -> dict[str, object]:
        more = {"size": self.size, "blobId": self.oid, **self._pointer("sha256")} if details else {}
        return {"rfilename": path, **more}

    def _pointer(self, digest_field: str) -> dict[str, object]:
        pointer = {digest_field: self.sha256, "size": self.size, "pointerSize": self.git_size}
        return {"lfs": pointer} if self.lfs else {}


@dataclass
class Repository:
    token: str | None = None
    """Makes the repository private."""
    branches: dict[str, str] = field(default_factory=dict)
    """From name to commit; assign to move one."""
    commits: dict[str, dict[str, Blob]] = field(default_factory=dict)

    def commit(self, changes: Mapping[str, bytes | Path | None], *, branch: str = "main") -> str:
        """Adds or replaces files on top of the branch (None deletes one), and returns the commit."""
        parent = self.branches.get(branch, "")
        files = dict(self.commits.get(parent, {}))
        for path, content in changes.items():
            if content is None:
                del files[path]
            else:
                files[path] = Blob.of(content, lfs=path.endswith(_LFS_SUFFIXES))
        files = dict(sorted(files.items()))
        commit = hashlib.sha1(
            repr([parent, *((p, blob.oid) for p, blob in files.items())]).encode()
        ).hexdigest()
        self.commits[commit] = files
        self.branches[branch] = commit
        return commit

    def resolve(self, revision: str) -> str | None:
        return revision if revision in self.commits else self.branches.get(revision)
