"""`oci://`: a tag becomes a manifest, whose layers are files or archives of files.

The registry knows a plain layer's SHA-256. A packed one is read once, to learn those of its files.
"""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from pydantic import BaseModel, Field, ValidationError

from kvscope.sources import unpacking
from kvscope.sources.protocol import MAX_LISTED, ListedFile, PinnedSource, Source, SourceError, too_many_files
from kvscope_runtime.contract.artifacts import Access
from kvscope_runtime.fetch.errors import unexpected_answer
from kvscope_runtime.fetch.layers import COMPRESSIONS, PLAIN, Layer, Span
from kvscope_runtime.fetch.locations import OciReference
from kvscope_runtime.fetch.reader import PARALLEL_FILES, Chunks, Stored
from kvscope_runtime.fetch.registry import DIGEST, RegistryReader

MAX_PACKED_LAYERS = 4000
MAX_PACKED_BYTES = 4 << 40

_MAX_PLATFORMS = 16
_PATH_ANNOTATIONS = ("org.cncf.model.filepath", "org.cnai.model.filepath", "org.opencontainers.image.title")
# KitOps, ModelPack, and ModelPack under its earlier name.
_MODEL_LAYER = re.compile(
    r"application/vnd\.(?:kitops\.modelkit|cncf\.model|cnai\.model)\.(?P<kind>[a-z.]+)"
    r"\.v1\.(?P<format>tar|raw)(?:\+(?P<compression>.+))?"
)
_recent = unpacking.Recent()


class _Descriptor(BaseModel):
    media_type: str = Field("", alias="mediaType")
    digest: str = Field(pattern=f"^{DIGEST.pattern}$")
    size: int = Field(ge=0)
    annotations: dict[str, str] | None = None

    def note(self, key: str) -> str:
        return (self.annotations or {}).get(key, "")

    @property
    def path(self) -> str:
        return next(filter(None, map(self.note, _PATH_ANNOTATIONS)), "").removeprefix("./")

    @property
    def packing(self) -> tuple[str, str]:
        """Its format and compression. ORAS gives plain files a tar media type too, and marks its folders."""
        if match := _MODEL_LAYER.fullmatch(self.media_type):
            return match["format"], match["compression"] or PLAIN
        return ("tar", "gzip") if self.note("io.deis.oras.content.unpack") == "true" else ("raw", PLAIN)

    @property
    def is_dataset(self) -> bool:
        match = _MODEL_LAYER.fullmatch(self.media_type)
        return match is not None and match["kind"] == "dataset"


class _Manifest(BaseModel):
    manifests: list[_Descriptor] | None = None
    layers: list[_Descriptor] | None = None


class OciSource(RegistryReader, Source):
    def __init__(
        self, reference: OciReference, *, endpoint: str | None, access: Access, timeout: float
    ) -> None:
        super().__init__(reference, endpoint=endpoint, access=access, timeout=timeout)
        self._reference = reference
        self._digest = ""
        self._keys: dict[Layer, object] = {}
        """What each packed layer's listing is remembered under."""

    def read(self, file: Stored, offset: int) -> Chunks:
        span = Span.of(file)
        listing = _recent.get(self._keys.get(span.layer)) if span else None
        if listing and (head := listing.heads.get(file.ref, b"")[offset:]):
            yield head
        else:
            yield from super().read(file, offset)

    def pin(self) -> PinnedSource:
        reference = self._reference
        tag = reference.tag or "latest"
        self._digest = reference.digest or self.registry.digest(tag)
        revision = self._digest if reference.digest and not reference.tag else f"{tag}@{self._digest}"
        return PinnedSource(f"oci://{reference.name}@{self._digest}", revision)

    def entries(self, wanted: Callable[[str], bool]) -> list[ListedFile]:
        top = self._manifest(self._digest)
        if not top.manifests:
            return self._files(top, wanted)
        children = [child for child in top.manifests if not child.note("vnd.docker.reference.type")]
        if 0 < len(children) <= _MAX_PLATFORMS:
            first, *others = (self._files(self._manifest(child.digest), wanted) for child in children)
            if all(set(other) == set(first) for other in others):
                return first
        raise SourceError(
            "InvalidContent",
            f"{self._reference.name} is an index whose manifests differ; name one of them by tag or digest",
        )

    def _manifest(self, digest: str) -> _Manifest:
        try:
            return _Manifest.model_validate_json(self.registry.manifest(digest))
        except ValidationError:
            raise unexpected_answer(self._reference.name, "a manifest that cannot be read") from None

    def _files(self, manifest: _Manifest, wanted: Callable[[str], bool]) -> list[ListedFile]:
        layers = [layer for layer in manifest.layers or () if layer.path or layer.packing[0] == "tar"]
        if not layers:
            raise SourceError(
                "InvalidContent",
                f"{self._reference.name} is a container image, or its layers have no names; pack the model "
                "with KitOps or ModelPack, or as `oras push REFERENCE *.json *.safetensors` does",
            )
        files, packed = [], []
        for layer in layers:
            if layer.packing == ("raw", PLAIN):
                if wanted(layer.path):
                    files.append(
                        ListedFile(layer.path, layer.size, layer.digest, layer.digest.removeprefix("sha256:"))
                    )
            elif (layer.packing[0] == "tar" and not layer.is_dataset) or (layer.path and wanted(layer.path)):
                packed.append(layer)
        return files + self._unpacked(packed, wanted)

    def _unpacked(self, layers: list[_Descriptor], wanted: Callable[[str], bool]) -> list[ListedFile]:
        if len(layers) > MAX_PACKED_LAYERS or sum(layer.size for layer in layers) > MAX_PACKED_BYTES:
            raise SourceError(
                "TooManyFiles",
                f"{self._reference.name} has more than {MAX_PACKED_LAYERS:,} packed layers, or more than "
                f"{MAX_PACKED_BYTES >> 40} TiB in them; push the model by itself",
            )
        counts: list[int] = []

        def selected(layer: _Descriptor) -> list[ListedFile]:
            listing = self._listing(layer, wanted)
            counts.append(len(listing.files) + len(listing.others))
            if sum(counts) > MAX_LISTED:
                raise too_many_files(MAX_LISTED)
            for path in filter(wanted, listing.others):
                raise SourceError(
                    "InvalidContent", f"{path[:200]!r} is a link or a special file; pack the file itself"
                )
            return [file for file in listing.files if wanted(file.path)]

        # Small layers first: they show a refusal before gigabytes are read, and `map` then cancels the rest.
        with ThreadPoolExecutor(PARALLEL_FILES) as pool:
            found = pool.map(selected, sorted(layers, key=lambda layer: layer.size))
            return [file for files in found for file in files]

    def _listing(self, described: _Descriptor, wanted: Callable[[str], bool]) -> unpacking.Listing:
        form, compression = described.packing
        if compression not in COMPRESSIONS:
            raise SourceError(
                "InvalidContent",
                f"the layer {described.digest} has an unknown compression; pack it with gzip, zstd or none",
            )
        layer, name = Layer(described.digest, described.size, compression), described.path
        # With the repository, so that only those who may read a layer learn what is in it.
        key = self._keys[layer] = (self.registry.url, layer, form, name)
        if listing := _recent.get(key):
            return listing
        if form == "raw":
            listing = unpacking.list_compressed(self.blobs, layer, name=name)
        else:
            listing = unpacking.list_tar(self.blobs, layer, name=name, wanted=wanted)
        if listing:
            _recent.put(key, listing)
        return listing or unpacking.Listing()
