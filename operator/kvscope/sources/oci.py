"""`oci://`: a tag becomes a manifest, whose layers are the files, each under its own SHA-256."""

from collections.abc import Callable

from pydantic import BaseModel, Field, ValidationError

from kvscope.sources.protocol import ListedFile, PinnedSource, Source, SourceError
from kvscope_runtime.contract.artifacts import Access
from kvscope_runtime.fetch.errors import unexpected_answer
from kvscope_runtime.fetch.locations import OciReference
from kvscope_runtime.fetch.registry import DIGEST, RegistryReader

_MAX_PLATFORMS = 16
_PATH_ANNOTATIONS = ("org.cncf.model.filepath", "org.opencontainers.image.title")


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
    def is_archive(self) -> bool:
        """ORAS gives plain files a tar media type too, so that type alone says nothing."""
        packed_model = self.media_type.startswith("application/vnd.cncf.model.") and ".tar" in self.media_type
        return packed_model or self.note("io.deis.oras.content.unpack") == "true"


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
        layers = [layer for layer in manifest.layers or () if layer.path]
        packed = [layer.path for layer in layers if layer.is_archive]
        if len(packed) == len(layers) or any(
            wanted(path) or wanted(f"{path}/config.json") for path in packed
        ):
            raise SourceError(
                "InvalidContent",
                f"{self._reference.name} is an image or holds archives; push each file as a layer of its "
                "own, as `oras push REFERENCE *.json *.safetensors` does",
            )
        return [
            ListedFile(layer.path, layer.size, layer.digest, layer.digest.removeprefix("sha256:"))
            for layer in layers
            if wanted(layer.path)
        ]
