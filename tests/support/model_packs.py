"""Packed models, laid out as `kit pack` and `modctl build` lay them out, in a real registry."""

import gzip
import hashlib
import io
import sys
import tarfile
from pathlib import PurePosixPath

import httpx2

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
KIT, PACK = "application/vnd.kitops.modelkit", "application/vnd.cncf.model"
_COMPRESS = {"": bytes, "+gzip": lambda data: gzip.compress(data, 1, mtime=0), "+zstd": zstd.compress}


def tar(files, *, folders=False):
    """A value is a file's bytes, or fields of its header. It ends as Go's does, with two empty blocks."""
    out, seen = io.BytesIO(), set()
    archive = tarfile.TarFile(fileobj=out, mode="w")
    for path, content in sorted(files.items()):
        for parent in reversed(PurePosixPath(path).parents[:-1]) if folders else ():
            if parent not in seen:
                seen.add(parent)
                archive.addfile(_header(str(parent), type=tarfile.DIRTYPE))
        if isinstance(content, bytes):
            archive.addfile(_header(path, size=len(content)), io.BytesIO(content))
        else:
            out.write(_header(path, **content).tobuf())
    return out.getvalue() + bytes(1024)


def _header(name, **fields):
    header = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(header, field, value)
    return header


def layer(media_type, data, compression="", *, path=None):
    annotations = {"org.cncf.model.filepath": path} if path else None
    return media_type + compression, _COMPRESS[compression](data), annotations


def model_kit(files, compression=""):
    """One layer for the whole folder, with no annotation."""
    return [layer(f"{KIT}.model.v1.tar", tar(files, folders=True), compression)]


def model_pack(files, compression="", *, form="tar"):
    """One layer for each file."""
    return [
        layer(
            f"{PACK}.{'weight' if path.endswith('.safetensors') else 'weight.config'}.v1.{form}",
            tar({path: content}) if form == "tar" else content,
            compression,
            path=path,
        )
        for path, content in files.items()
    ]


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def push(registry, name, layers):
    """Returns the source's uri."""
    repository, _, tag = name.partition(":")
    with httpx2.Client(base_url=registry.url, trust_env=False, timeout=60) as http:

        def upload(media_type, data, annotations=None):
            place = http.post(f"/v2/{repository}/blobs/uploads/").raise_for_status().headers["location"]
            http.put(
                httpx2.URL(place).copy_add_param("digest", digest(data)), content=data
            ).raise_for_status()
            described = {"mediaType": media_type, "digest": digest(data), "size": len(data)}
            return described | ({"annotations": annotations} if annotations else {})

        manifest = {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": upload(f"{PACK}.config.v1+json", b"{}"),
            "layers": [upload(*each) for each in layers],
        }
        url = f"/v2/{repository}/manifests/{tag or 'latest'}"
        http.put(url, json=manifest, headers={"Content-Type": MANIFEST}).raise_for_status()
    return f"oci://{registry.host}/{name}"
