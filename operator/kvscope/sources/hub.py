"""`hf://`: a branch or tag becomes a commit, whose listing already has the SHA-256 of every large file."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import httpx2
from huggingface_hub import constants, set_client_factory
from huggingface_hub.errors import HFValidationError
from huggingface_hub.hf_api import HfApi, RepoFile

from kvscope.sources.protocol import MAX_LISTED, ListedFile, PinnedSource, Source, SourceError, too_many_files
from kvscope_runtime.fetch.errors import unexpected_answer
from kvscope_runtime.fetch.hub import HubReader
from kvscope_runtime.fetch.locations import HubRepo
from kvscope_runtime.fetch.web import Web

_ANSWER_LIMIT = 16 << 20
_PLAIN_FILE_LIMIT = 256 << 20

_current: ContextVar[Web | None] = ContextVar("hub", default=None)


class _Session(httpx2.Client):
    """huggingface_hub has one session per process, but a token, a CA and a timeout belong to one source."""

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        web = _current.get()
        if web is None:
            return super().send(request, **options)
        response = web.get(str(request.url), limit=_ANSWER_LIMIT)
        if response.content.strip() == b"[]":  # An empty page ends a listing, whatever it links to.
            response.headers.pop("Link", None)
        response.request = request
        return response


set_client_factory(lambda: _Session(follow_redirects=True, timeout=None))
# Its telemetry would call huggingface.co, also from a cluster that uses only a mirror.
constants.HF_HUB_DISABLE_TELEMETRY = True


class HubSource(HubReader, Source):
    _names: frozenset[str] = frozenset()
    """The commit's files according to its summary, against which the paged listing is checked."""

    def pin(self) -> PinnedSource:
        alias = self.repo.revision
        with self._api() as api:
            info = api.model_info(self.repo.name, revision=alias)
            self._names = frozenset(sibling.rfilename for sibling in info.siblings or ())
            commit = info.sha or ""
            is_commit = re.fullmatch(r"[0-9a-f]{40}", commit)
        if not is_commit or (re.fullmatch(r"[0-9a-f]{40}", alias) and alias != commit):
            raise unexpected_answer(self.web.subject, "no commit, or another than the one asked for")
        self.repo = HubRepo(self.repo.name, commit)
        return PinnedSource(
            f"hf://{self.repo.name}@{commit}", commit if alias == commit else f"{alias}@{commit}"
        )

    def entries(self, wanted: Callable[[str], bool]) -> list[ListedFile]:
        entries = []
        with self._api() as api:
            tree = api.list_repo_tree(self.repo.name, revision=self.repo.revision, recursive=True)
            for count, item in enumerate(tree):
                if count == MAX_LISTED:
                    raise too_many_files(MAX_LISTED)
                if isinstance(item, RepoFile) and wanted(item.path):
                    entries.append(self._entry(item))
        if missing := set(filter(wanted, self._names)) - {entry.path for entry in entries}:
            raise unexpected_answer(self.web.subject, f"a listing that lacks {min(missing)[:200]!r}")
        return entries

    def _entry(self, item: RepoFile) -> ListedFile:
        if item.lfs is None:
            if item.size > _PLAIN_FILE_LIMIT:
                raise SourceError(
                    "InvalidContent", f"the hub gives no SHA-256 for {item.path!r}; store it with Git LFS"
                )
            return ListedFile(item.path, item.size, item.blob_id)
        if "*" in item.lfs.sha256:  # How the hub lists a gated repository to those who may not read it.
            raise SourceError(
                "AccessDenied",
                f"{self.web.subject} is gated; accept its terms on the hub, and give that account's token",
            )
        return ListedFile(item.path, item.lfs.size, item.blob_id, item.lfs.sha256)

    @contextmanager
    def _api(self) -> Iterator[HfApi]:
        reset = _current.set(self.web)
        try:
            # With token=False the client never picks up a token from the operator's own environment.
            yield HfApi(endpoint=self.web.endpoint, token=False)
        except HFValidationError:
            raise SourceError(
                "InvalidSource", f"{self.repo.name} is not a repository's name; correct the uri", stalled=True
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise unexpected_answer(self.web.subject, "something that is not the hub's API") from None
        finally:
            _current.reset(reset)
