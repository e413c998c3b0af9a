"""A pod's volumes as folders, and a container's mounts as links to them."""

import re
import shutil
import tempfile
from pathlib import Path, PurePosixPath

from kvscope.sandbox.kubectl import Object
from kvscope.sandbox.node.api import Api
from kvscope.sandbox.node.references import CannotStart, read_entries, read_field

_DATA = "..data"


class Volumes:
    def __init__(self, api: Api, *, folder: Path, claims: Path) -> None:
        self.folders: dict[str, Path] = {}
        self._api = api
        self._folder = folder
        self._claims = claims
        self._written: dict[str, dict[str, bytes]] = {}

    async def sync(self, pod: Object) -> None:
        for volume in pod["spec"].get("volumes", []):
            name = volume["name"]
            if name not in self.folders:
                self.folders[name] = await self._create(pod, volume)
            sources = volume.get("projected", {}).get("sources", [volume])
            files: dict[str, bytes] = {}
            for source in sources:
                files |= await self._files(pod, source)
            if files != self._written.get(name, {}):
                _publish(self.folders[name], files)
                self._written[name] = files

    async def _create(self, pod: Object, volume: Object) -> Path:
        folder: Path = self._folder / volume["name"]
        if claim := volume.get("persistentVolumeClaim", {}).get("claimName"):
            namespace = pod["metadata"]["namespace"]
            if not await self._api.call("GET", f"namespaces/{namespace}/persistentvolumeclaims/{claim}"):
                raise CannotStart(f'persistentvolumeclaim "{claim}" not found')
            folder = self._claims / namespace / claim
        elif not volume.keys() & {"emptyDir", "secret", "configMap", "projected", "downwardAPI"}:
            raise CannotStart(f"the sandbox has no volumes of the kind of {volume['name']}")
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    async def _files(self, pod: Object, source: Object) -> dict[str, bytes]:
        if "downwardAPI" in source:
            items = source["downwardAPI"]["items"]
            return {item["path"]: read_field(pod, item["fieldRef"]["fieldPath"]).encode() for item in items}
        reference = source.get("secret") or source.get("configMap")
        if reference is None:
            return {}
        entries = await read_entries(self._api, pod, secret="secret" in source, reference=reference)
        if "items" not in reference:
            return entries
        return {item["path"]: entries[item["key"]] for item in reference["items"] if item["key"] in entries}


def _publish(folder: Path, files: dict[str, bytes]) -> None:
    """As the kubelet does: every name is a link through `..data`, which is swapped in one step."""
    fresh = Path(tempfile.mkdtemp(prefix="..", dir=folder))
    for name, content in files.items():
        (fresh / name).parent.mkdir(parents=True, exist_ok=True)
        (fresh / name).write_bytes(content)
    (folder / "..next").symlink_to(fresh.name)
    (folder / "..next").replace(folder / _DATA)
    names = {entry.name for entry in fresh.iterdir()}
    for name in names:
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"{_DATA}/{name}")
    for entry in folder.iterdir():
        if entry.name in {*names, _DATA, fresh.name}:
            continue
        if entry.is_symlink():
            entry.unlink()
        else:
            shutil.rmtree(entry)


class Mounts:
    """Without root nothing can be mounted, so a container's paths are moved under a folder of its own."""

    def __init__(self, root: Path, container: Object, volumes: Volumes) -> None:
        self.root = root
        mounts = sorted(container.get("volumeMounts", []), key=lambda mount: mount["mountPath"])
        for mount in mounts:
            target = volumes.folders[mount["name"]] / mount.get("subPath", "")
            if not target.exists():
                target.mkdir(parents=True)
            link = self.local(mount["mountPath"])
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.is_symlink():
                link.symlink_to(target)
        self.termination_log = self.local(container["terminationMessagePath"])
        self.termination_log.parent.mkdir(parents=True, exist_ok=True)
        self.termination_log.write_bytes(b"")
        paths = [container["terminationMessagePath"], *(mount["mountPath"] for mount in mounts)]
        self._mounted = {PurePosixPath(path) for path in paths}

    def local(self, path: str) -> Path:
        return self.root / path.lstrip("/")

    def translate(self, text: str) -> str:
        """Rewrites each path in a variable or an argument that lies in a mount, or holds one."""
        return re.sub(r"""(?<![^\s=:,"'])/[\w.-][\w./-]*""", lambda match: self._moved(match[0]), text)

    def _moved(self, text: str) -> str:
        path = PurePosixPath(text)
        related = any(path.is_relative_to(mount) or mount.is_relative_to(path) for mount in self._mounted)
        return f"{self.root}{text}" if related else text
