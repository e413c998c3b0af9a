"""`s3://`: each object is pinned to its version. An ETag only ever says that an object may have changed."""

import base64
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kvscope.sources.protocol import MAX_LISTED, ListedFile, Source, too_many_files
from kvscope_runtime.contract.files import MAX_FILES
from kvscope_runtime.fetch.bucket import VERSION_REF, BucketReader
from kvscope_runtime.fetch.reader import PARALLEL_FILES

PAGE_SIZE = 1000


class S3Source(BucketReader, Source):
    def pin(self) -> None:
        return None

    def entries(self, wanted: Callable[[str], bool]) -> list[ListedFile]:
        paths = [path for path in self._paths() if wanted(path)]
        if len(paths) > MAX_FILES + 1:  # One may be the ready marker.
            raise too_many_files(MAX_FILES)
        with ThreadPoolExecutor(PARALLEL_FILES) as pool:
            return list(pool.map(self._entry, paths))

    def warning(self, entries: Iterable[ListedFile]) -> str | None:
        if all(entry.ref.startswith(VERSION_REF) for entry in entries):
            return None
        return (
            f"{self.subject} has objects without version ids, so a pod that starts after an overwrite "
            "cannot fetch this revision; turn on the bucket's versioning, then upload again"
        )

    def _paths(self) -> Iterator[str]:
        listed = 0
        with self.translated():
            pages = self.client.get_paginator("list_objects_v2").paginate(
                Bucket=self.place.bucket, Prefix=self.place.prefix, PaginationConfig={"PageSize": PAGE_SIZE}
            )
            for page in pages:
                objects = page.get("Contents", ())
                listed += max(len(objects), 1)
                if listed > MAX_LISTED:
                    raise too_many_files(MAX_LISTED)
                keys = (item["Key"].removeprefix(self.place.prefix) for item in objects)
                yield from (key for key in keys if key and not key.endswith("/"))

    def _entry(self, path: str) -> ListedFile:
        with self.translated():
            head = self.client.head_object(**self.address(path), ChecksumMode="ENABLED")
        modified = head["LastModified"].timestamp()
        version = head.get("VersionId", "null")  # "null" is the id of an object from before versioning.
        ref = f"etag:{head['ETag']}:{modified:.0f}" if version == "null" else VERSION_REF + version
        return ListedFile(path, head["ContentLength"], ref, _whole_sha256(head), modified)


def _whole_sha256(head: dict[str, Any]) -> str | None:
    """The checksum of a multipart upload is a hash of its parts' hashes, which is of no use here."""
    checksum = head.get("ChecksumSHA256", "")
    multipart = "-" in checksum or "-" in head["ETag"] or head.get("ChecksumType") == "COMPOSITE"
    return base64.b64decode(checksum).hex() if checksum and not multipart else None
