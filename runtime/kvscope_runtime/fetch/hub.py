"""Reads files from a Hugging Face hub or a mirror of one."""

from urllib.parse import quote

from kvscope_runtime.contract.artifacts import Access
from kvscope_runtime.fetch.credentials import invalid_secret, token_in
from kvscope_runtime.fetch.locations import HubRepo
from kvscope_runtime.fetch.reader import Chunks, Stored
from kvscope_runtime.fetch.web import Web

DEFAULT_ENDPOINT = "https://huggingface.co"


class HubReader:
    def __init__(self, repo: HubRepo, *, endpoint: str | None, access: Access, timeout: float) -> None:
        token = token_in(access.secret, "token", "HF_TOKEN")
        if access.secret and not token:
            raise invalid_secret("put the hub's token in an entry named token or HF_TOKEN")
        self.repo = repo
        self.web = Web(
            endpoint or DEFAULT_ENDPOINT,
            subject=f"hf://{repo.name}@{repo.revision}",
            ca=access.ca,
            timeout=timeout,
        )
        self.web.authorization = token and f"Bearer {token}"

    def read(self, file: Stored, offset: int) -> Chunks:
        revision = quote(self.repo.revision, safe="")
        url = f"{self.web.endpoint}/{self.repo.name}/resolve/{revision}/{quote(file.path)}"
        return self.web.read(url, offset=offset, size=file.size)

    def close(self) -> None:
        self.web.close()
