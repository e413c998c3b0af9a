"""Picks the reader for a download."""

from kvscope_runtime.contract.artifacts import Download
from kvscope_runtime.fetch.locations import BucketPrefix, ClaimPath, HubRepo, parse_folder, parse_uri
from kvscope_runtime.fetch.reader import FolderReader, Reader


def open_reader(download: Download) -> Reader:
    """Imports a client only when it is needed: boto3 alone would double the fetcher's memory."""
    place = parse_uri(download.artifact.uri)
    endpoint, access, timeout = download.artifact.endpoint, download.access, download.timeout
    if isinstance(place, ClaimPath):
        from kvscope_runtime.fetch.claim import ClaimReader

        return ClaimReader(place)
    if isinstance(place, HubRepo):
        from kvscope_runtime.fetch.hub import HubReader

        hub, sub_path = (
            HubReader(place, endpoint=endpoint, access=access, timeout=timeout),
            download.artifact.sub_path,
        )
        return FolderReader(hub, parse_folder(sub_path)) if sub_path else hub
    if isinstance(place, BucketPrefix):
        from kvscope_runtime.fetch.bucket import BucketReader

        return BucketReader(place, endpoint=endpoint, access=access, timeout=timeout)
    from kvscope_runtime.fetch.registry import RegistryReader

    return RegistryReader(place, endpoint=endpoint, access=access, timeout=timeout)
