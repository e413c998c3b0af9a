"""The one HTTP client of sources: it bounds time and size, and keeps credentials at their endpoint."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from email.utils import parsedate_to_datetime
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx2

from kvscope_runtime.fetch import errors
from kvscope_runtime.fetch.credentials import tls_context
from kvscope_runtime.fetch.errors import SourceError
from kvscope_runtime.fetch.reader import Chunks

MAX_RETRY_AFTER = 3600.0
# The hub's CDN refuses to send more than 50 GB in one response.
_MAX_RANGE = 16 << 30


def same_origin(one: httpx2.URL, other: httpx2.URL) -> bool:
    return (one.scheme, one.host, one.port) == (other.scheme, other.host, other.port)


class Web:
    """Talks to `endpoint` about `subject`, and raises only `SourceError`."""

    def __init__(self, endpoint: str, *, subject: str, ca: str | None, timeout: float) -> None:
        self.endpoint = endpoint
        self.subject = subject
        self.authorization: str | None = None
        """Sent to the endpoint's own origin, and nowhere that a redirect or a link leads."""
        self._origin = httpx2.URL(endpoint)
        self._timeout = timeout
        self._client = httpx2.Client(
            verify=tls_context(ca),
            timeout=timeout,
            follow_redirects=False,
            headers={"User-Agent": "kvscope", "Accept-Encoding": "identity"},
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
        )

    def close(self) -> None:
        self._client.close()

    def get(
        self, url: str, *, limit: int, headers: Mapping[str, str] = {}, method: str = "GET"
    ) -> httpx2.Response:
        """A whole answer of at most `limit` bytes. The timeout covers all of it, not each read."""
        deadline = time.monotonic() + self._timeout
        body = bytearray()
        with self._open(method, url, headers) as response:
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > limit:
                    raise errors.unexpected_answer(self.subject, f"an answer of more than {limit} bytes")
                if time.monotonic() > deadline:
                    raise errors.timed_out(response.url.netloc.decode(), self._timeout)
        response.headers.pop("Content-Encoding", None)
        return httpx2.Response(response.status_code, headers=response.headers, content=bytes(body))

    def read(self, url: str, *, offset: int, size: int) -> Chunks:
        end = min(offset + _MAX_RANGE, size)
        # Some registries refuse a range without an end.
        part = {"Range": f"bytes={offset}-{end - 1}"} if offset or end < size else {}
        with self._open("GET", url, part) as response:
            skip = 0 if response.status_code == 206 else offset  # A server may ignore the range.
            for chunk in response.iter_bytes():
                if skip < len(chunk):
                    yield chunk[skip:]
                skip = max(0, skip - len(chunk))

    def is_anonymous(self) -> bool:
        return self.authorization is None

    def answer_challenge(self, challenge: str) -> bool:
        """A subclass may renew `authorization` after a 401, and return True to have the request repeated."""
        return False

    @contextmanager
    def _open(self, method: str, url: str, headers: Mapping[str, str]) -> Iterator[httpx2.Response]:
        host = self._origin.netloc.decode()
        try:
            with closing(self._follow(self._client.build_request(method, url, headers=headers))) as response:
                if not response.is_success:
                    raise errors.status_error(
                        response.status_code,
                        subject=self.subject,
                        anonymous=self.is_anonymous(),
                        retry_after=retry_after(response.headers),
                    )
                yield response
        except httpx2.TimeoutException:
            raise errors.timed_out(host, self._timeout) from None
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise errors.unreachable(host, error) from None

    def _follow(self, request: httpx2.Request) -> httpx2.Response:
        challenged = False
        for _ in range(10):
            if self._origin.scheme == "https" and request.url.scheme != "https":
                raise SourceError(
                    "InsecureRedirect",
                    f"the server of {self.subject} leads from HTTPS to plain HTTP; correct its external URL",
                )
            at_home = same_origin(request.url, self._origin)
            request.headers.pop("Authorization", None)
            if at_home and self.authorization:
                request.headers["Authorization"] = self.authorization
            response = self._client.send(request, stream=True)
            if response.next_request:
                response.close()
                request = response.next_request
            elif response.status_code == 401 and at_home and not challenged:
                response.close()
                challenged = True
                if not self.answer_challenge(response.headers.get("WWW-Authenticate", "")):
                    return response
            else:
                return response
        raise errors.unexpected_answer(self.subject, "too many redirects")


def retry_after(headers: Mapping[str, str]) -> float | None:
    """From `Retry-After` (RFC 9110: seconds or a date), or the `RateLimit` header that the hub sends."""
    value = headers.get("retry-after", "").strip()
    if value.isdecimal():
        seconds = float(value)
    elif reset := re.search(r";\s*t=(\d+)", headers.get("ratelimit", "")):
        seconds = float(reset[1])
    else:
        try:
            seconds = parsedate_to_datetime(value).timestamp() - time.time()
        except ValueError:
            return None
    return min(max(seconds, 0.0), MAX_RETRY_AFTER)
