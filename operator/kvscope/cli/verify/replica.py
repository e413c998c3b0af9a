"""Asks one server for completions of a single token, so that a request's time is its first token's."""

import ssl
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2

from kvscope.cli.verify.credentials import Credential
from kvscope.cli.verify.errors import VerifyError
from kvscope_runtime.fetch.credentials import tls_context
from kvscope_runtime.fetch.errors import SourceError
from kvscope_runtime.fetch.locations import parse_endpoint

_TOP_LOGPROBS = 5
_TIER = "kvscope-tier"
_Headers = dict[str, str] | None


@dataclass(frozen=True)
class Endpoint:
    name: str
    url: str
    server_name: str | None = None
    """The name on its certificate, where `url` has another."""
    tiers: tuple[str, ...] = ()


def target_at(url: str, *, server_name: str | None, tiers: tuple[str, ...]) -> Endpoint:
    try:
        url = parse_endpoint(url).removesuffix("/v1")  # As it is given to an OpenAI client.
    except SourceError as error:
        raise VerifyError(f"--url: {error.message}") from None
    return Endpoint(url, url, server_name, tiers)


def trusting(ca_file: Path | None) -> ssl.SSLContext:
    try:
        return tls_context(ca_file.read_text(encoding="utf-8-sig") if ca_file else None)
    except (OSError, UnicodeError, SourceError):
        raise VerifyError(f"--ca-file {ca_file} is not a readable file of PEM certificates") from None


@dataclass(frozen=True)
class Completion:
    seconds: float
    prompt_tokens: int
    cached: int | None
    """None if the server does not say."""
    bypassed: bool
    logprobs: dict[str, float]


class Replica:
    """Keeps one connection, which keeps it on one pod behind a Service.

    Nothing is ever sent again after an error: the repeat would hit what the first attempt left.
    """

    def __init__(self, target: Endpoint, *, model: str | None, tls: ssl.SSLContext, timeout: float) -> None:
        self.name = target.name
        self.model = model
        self._extensions = {"sni_hostname": target.server_name} if target.server_name else {}
        # A forwarded port or a pod's address is never behind the user's proxy.
        self._http = httpx2.Client(
            base_url=target.url, verify=tls, timeout=timeout, trust_env=target.server_name is None
        )

    def close(self) -> None:
        self._http.close()

    def choose_model(self, caller: Credential) -> int | None:
        """Takes the first model that is offered, unless one was named. Returns its length limit, if known."""
        response = self._send(caller, "GET", "/v1/models")
        try:
            limits = {model["id"]: model.get("max_model_len") for model in response.json()["data"]}
            self.model = self.model or next(iter(limits))
            return int(limits.get(self.model) or 0) or None
        except (ValueError, LookupError, TypeError, AttributeError, StopIteration):
            raise VerifyError(f"{self.name} lists no models; check that it serves the OpenAI API") from None

    def refuses_tier(self, caller: Credential, tier: str) -> bool:
        body = {"model": self.model, "prompt": "Hello", "max_tokens": 1}
        headers = {"Cache-Control": f"{_TIER}={tier}"}
        response = self._request(caller, "POST", "/v1/completions", body, headers)
        return response.status_code == 400 and _TIER in response.text

    def ask(
        self,
        caller: Credential,
        prompt: str,
        *,
        salt: str | None = None,
        logprobs: bool = False,
        session: str = "",
        tier: str = "",
    ) -> Completion:
        body: dict[str, Any] = {"model": self.model, "prompt": prompt, "max_tokens": 1, "temperature": 0}
        if salt:
            body["cache_salt"] = salt
        if logprobs:  # By id, since different tokens can have the same text.
            body |= {"logprobs": _TOP_LOGPROBS, "return_tokens_as_token_ids": True}
        headers = {"X-Session-ID": session, "Cache-Control": tier and f"{_TIER}={tier}"}
        started = time.perf_counter()
        response = self._send(caller, "POST", "/v1/completions", body, headers)
        seconds = time.perf_counter() - started
        try:
            completion = response.json()
            cached = (completion["usage"].get("prompt_tokens_details") or {}).get("cached_tokens")
            top = completion["choices"][0]["logprobs"]["top_logprobs"][0] if logprobs else {}
            return Completion(
                seconds=seconds,
                prompt_tokens=int(completion["usage"]["prompt_tokens"]),
                cached=None if cached is None else int(cached),
                bypassed="detail=bypassed" in response.headers.get("Cache-Status", ""),
                logprobs={token: float(logprob) for token, logprob in top.items()},
            )
        except (ValueError, LookupError, TypeError, AttributeError):
            raise VerifyError(f"{self.name} answered without usage or logprobs; is it vLLM?") from None

    def _send(
        self, caller: Credential, method: str, path: str, body: object = None, headers: _Headers = None
    ) -> httpx2.Response:
        response = self._request(caller, method, path, body, headers)
        if not response.is_success:
            why = _explanation(response, caller)
            raise VerifyError(f"{self.name} answered {caller.name} with HTTP {response.status_code}{why}")
        return response

    def _request(
        self, caller: Credential, method: str, path: str, body: object, headers: _Headers
    ) -> httpx2.Response:
        sent = {name: value for name, value in (headers or {}).items() if value}
        sent["Authorization"] = f"Bearer {caller.secret}"
        try:
            return self._http.request(method, path, json=body, headers=sent, extensions=self._extensions)
        except httpx2.HTTPError as error:
            untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
            remedy = (
                "give --ca-file or --tls-server-name" if untrusted else "check that it is up, and --timeout"
            )
            raise VerifyError(f"{self.name} cannot be reached ({type(error).__name__}); {remedy}") from None


def _explanation(response: httpx2.Response, caller: Credential) -> str:
    if response.status_code == 401:  # Some gateways quote a part of the key here.
        return ": it does not accept that credential"
    try:
        return f": {response.json()['error']['message'].replace(caller.secret, '...')[:300]!r}"
    except (ValueError, LookupError, TypeError, AttributeError):
        return ""
