"""A small model hub that `huggingface_hub` talks to, for what the real one does not let a demo do: commit.

It answers the calls that read a model: its information, its tree and its files. Tests can watch every request
and change any reply.
"""

import hashlib
import json
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import TCPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from kvscope.sandbox.hub_repository import Blob, Repository

_REPO = r"(?P<repo>[^/]+/[^/]+)"
_INFO = re.compile(rf"/api/models/{_REPO}(?:/revision/(?P<revision>[^/]+))?")
_TREE = re.compile(rf"/api/models/{_REPO}/tree/(?P<revision>[^/]+)")
_FILE = re.compile(rf"/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)")


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: dict[str, str]
    headers: dict[str, str]
    """By lower-case name."""


@dataclass
class HubReply:
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes | Path = b""
    offset: int = 0
    """Where in `body` to start."""
    length: int | None = None
    cut_after: int | None = None
    """Drop the connection after this many bytes of the body."""


class Hub:
    """Serves inside a `with` block, at `url`."""

    def __init__(self, address: str = "127.0.0.1", *, port: int = 0, page_size: int = 50) -> None:
        self.page_size = page_size
        self.repositories: dict[str, Repository] = {}
        self.requests: list[Request] = []
        self.intercept: Callable[[Request, HubReply], HubReply] | None = None
        """Is given each reply before it is sent, and returns the one to send. It may block."""
        self._server = _Server((address, port), self)
        self.port = self._server.server_port
        self.url = f"http://{address}:{self.port}"

    def __enter__(self) -> "Hub":
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def repository(self, name: str) -> Repository:
        """Created on first use."""
        return self.repositories.setdefault(name, Repository())

    def commit(self, name: str, files: Mapping[str, bytes | Path | None], *, branch: str = "main") -> str:
        return self.repository(name).commit(files, branch=branch)

    def answer(self, request: Request) -> HubReply:
        self.requests.append(request)
        reply = self._route(request)
        return self.intercept(request, reply) if self.intercept else reply

    def _route(self, request: Request) -> HubReply:
        match = next(filter(None, (route.fullmatch(request.path) for route in (_INFO, _TREE, _FILE))), None)
        if match is None:
            return _error(404, "Sorry, we can't find the page you are looking for.")
        repository = self.repositories.get(match["repo"])
        if refusal := _refusal(repository, request):
            return refusal
        assert repository is not None
        commit = repository.resolve(unquote(match["revision"] or "main"))
        if commit is None:
            return _error(404, "Invalid rev id", code="RevisionNotFound")
        files = repository.commits[commit]
        if match.re is _INFO:
            siblings = [
                blob.as_sibling(path, details="blobs" in request.query) for path, blob in files.items()
            ]
            return _json({"id": match["repo"], "sha": commit, "siblings": siblings})
        if match.re is _TREE:
            return self._tree(request, files)
        return _download(request, files.get(unquote(match["path"])), commit=commit)

    def _tree(self, request: Request, files: Mapping[str, Blob]) -> HubReply:
        folders = sorted({str(folder) for path in files for folder in Path(path).parents[:-1]})
        entries: list[dict[str, object]] = [
            {"type": "directory", "path": name, "size": 0, "oid": hashlib.sha1(name.encode()).hexdigest()}
            for name in folders
        ]
        entries += [blob.as_tree_entry(path) for path, blob in files.items()]
        if request.query.get("recursive", "").lower() not in ("true", "1"):
            entries = [entry for entry in entries if "/" not in str(entry["path"])]
        start = int(request.query.get("cursor", 0))
        end = start + self.page_size
        reply = _json(entries[start:end])
        if end < len(entries):
            query = urlencode({**request.query, "cursor": end})
            reply.headers["Link"] = f'<{self.url}{request.path}?{query}>; rel="next"'
        return reply


def _refusal(repository: Repository | None, request: Request) -> HubReply | None:
    """Like the real hub, it tells a stranger the same about a private repository and a missing one."""
    offered = request.headers.get("authorization")
    if repository and (repository.token is None or offered == f"Bearer {repository.token}"):
        return None
    if offered is None:
        return _error(401, "Invalid username or password.", code="RepoNotFound")
    if repository:
        return _error(401, "Invalid credentials in Authorization header")
    return _error(404, "Repository not found", code="RepoNotFound")


def _download(request: Request, blob: Blob | None, *, commit: str) -> HubReply:
    if blob is None:
        return _error(404, "Entry not found", code="EntryNotFound")
    etag = f'"{blob.sha256 if blob.lfs else blob.oid}"'
    headers = {"X-Repo-Commit": commit, "ETag": etag, "Accept-Ranges": "bytes"}
    if blob.lfs:
        headers |= {"X-Linked-Etag": etag, "X-Linked-Size": str(blob.size)}
    wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))
    if wanted is None:
        return HubReply(200, headers, blob.content)
    first, last = int(wanted[1]), min(int(wanted[2] or blob.size), blob.size - 1)
    if first > last:
        return HubReply(416, {"Content-Range": f"bytes */{blob.size}"})
    headers["Content-Range"] = f"bytes {first}-{last}/{blob.size}"
    return HubReply(206, headers, blob.content, offset=first, length=last - first + 1)


def _json(value: object, status: int = 200) -> HubReply:
    return HubReply(status, {"Content-Type": "application/json"}, json.dumps(value).encode())


def _error(status: int, message: str, *, code: str | None = None) -> HubReply:
    reply = _json({"error": message}, status)
    reply.headers |= {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
    return reply


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, address: tuple[str, int], hub: Hub) -> None:
        super().__init__(address, _Handler)
        self.hub = hub

    def server_bind(self) -> None:
        # HTTPServer would look the address up in DNS, which can take seconds.
        TCPServer.server_bind(self)
        self.server_port = self.server_address[1]


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = self.server.hub.answer(Request(self.command, url.path, dict(parse_qsl(url.query)), headers))
        size = reply.body.stat().st_size if isinstance(reply.body, Path) else len(reply.body)
        length = size - reply.offset if reply.length is None else reply.length
        self.send_response(reply.status)
        for name, value in {"Content-Length": str(length), **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if reply.cut_after is not None:
            length, self.close_connection = min(length, reply.cut_after), True
        if isinstance(reply.body, bytes):
            self.wfile.write(reply.body[reply.offset : reply.offset + length])
        elif length:
            with reply.body.open("rb") as file:
                self.connection.sendfile(file, reply.offset, length)

    do_HEAD = do_GET

    def log_message(self, *_: object) -> None:
        """`Hub.requests` is the log."""
