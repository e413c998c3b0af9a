"""The pull side of the OCI distribution specification, with basic and token authentication.

It is built on `Web` because oras-py has no timeouts, sleeps through failures, and sends the password to
whichever host a challenge names.
"""

import hashlib
import re
from contextlib import closing
from urllib.request import parse_http_list, parse_keqv_list

import httpx2

from kvscope_runtime.contract.artifacts import Access
from kvscope_runtime.fetch.errors import SourceError, unexpected_answer
from kvscope_runtime.fetch.layers import LayerReader
from kvscope_runtime.fetch.locations import DOCKER_HUB, OciReference, registry_host
from kvscope_runtime.fetch.logins import Login, logins_in_secret
from kvscope_runtime.fetch.reader import Chunks, Stored
from kvscope_runtime.fetch.web import Web, same_origin

DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_MANIFEST_LIMIT = 4 << 20
_ACCEPT = {
    "Accept": "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json, "
    "application/vnd.docker.distribution.manifest.v2+json"
}
_KNOWN_TOKEN_HOSTS = {DOCKER_HUB: "auth.docker.io", "registry.gitlab.com": "gitlab.com"}


class Registry(Web):
    """One repository."""

    def __init__(
        self, reference: OciReference, *, endpoint: str, login: Login | None, ca: str | None, timeout: float
    ) -> None:
        super().__init__(endpoint, subject=reference.name, ca=ca, timeout=timeout)
        self.url = f"{endpoint}/v2/{reference.repository}"
        self._scope = f"repository:{reference.repository}:pull"
        self._login = login
        self._ca = ca

    def digest(self, tag: str) -> str:
        """Asks with HEAD, which Docker Hub does not count as a pull."""
        response = self.get(f"{self.url}/manifests/{tag}", limit=0, headers=_ACCEPT, method="HEAD")
        digest: str = response.headers.get("Docker-Content-Digest", "")
        return digest if DIGEST.fullmatch(digest) else _digest_of(self.manifest(tag))

    def manifest(self, tag_or_digest: str) -> bytes:
        body = self.get(
            f"{self.url}/manifests/{tag_or_digest}", limit=_MANIFEST_LIMIT, headers=_ACCEPT
        ).content
        if DIGEST.fullmatch(tag_or_digest) and _digest_of(body) != tag_or_digest:
            raise unexpected_answer(self.subject, f"a manifest that does not hash to {tag_or_digest}")
        return body

    def is_anonymous(self) -> bool:
        return self._login is None  # Registries give strangers a token too.

    def answer_challenge(self, challenge: str) -> bool:
        scheme, _, rest = challenge.partition(" ")
        if scheme.lower() == "bearer":
            self.authorization = f"Bearer {self._token(rest)}"
        elif scheme.lower() == "basic" and self._login:
            self.authorization = self._login.authorization
        else:
            return False
        return True

    def _token(self, challenge: str) -> str:
        try:
            fields = {
                name.lower(): value for name, value in parse_keqv_list(parse_http_list(challenge)).items()
            }
            service = {"service": fields["service"]} if "service" in fields else {}
            realm = httpx2.URL(fields["realm"]).copy_merge_params({**service, "scope": self._scope})
        except (ValueError, LookupError, httpx2.InvalidURL):
            raise unexpected_answer(self.subject, "a challenge without a usable realm") from None
        if realm.scheme != "https" and self._origin.scheme == "https":
            raise unexpected_answer(self.subject, "a token realm without TLS")
        with closing(Web(str(realm), subject=self.subject, ca=self._ca, timeout=self._timeout)) as issuer:
            if self._login:
                self._check_trusted(realm, self._login)
                issuer.authorization = self._login.authorization
            answer = issuer.get(str(realm), limit=1 << 20)
        try:
            token: str = answer.json().get("token") or answer.json()["access_token"]
            if re.fullmatch(r"[!-~]+", token):
                return token
        except (ValueError, KeyError, AttributeError, TypeError):
            pass
        raise unexpected_answer(self.subject, "no token")

    def _check_trusted(self, realm: httpx2.URL, login: Login) -> None:
        host = realm.netloc.decode()
        known = (self._origin.host, _KNOWN_TOKEN_HOSTS.get(self._origin.host))
        if same_origin(realm, self._origin) or host in login.token_hosts:
            return
        if realm.scheme != "https" or realm.host not in known:
            raise SourceError(
                "UntrustedTokenRealm",
                f"the registry of {self.subject} wants its password sent to {host}; if that is right, name "
                "that host in the Secret: as tokenHost, or in .dockerconfigjson with the same login",
                stalled=True,
            )


class _Blobs:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def read(self, file: Stored, offset: int) -> Chunks:
        return self._registry.read(f"{self._registry.url}/blobs/{file.ref}", offset=offset, size=file.size)

    def close(self) -> None:
        self._registry.close()


class RegistryReader(LayerReader):
    def __init__(
        self, reference: OciReference, *, endpoint: str | None, access: Access, timeout: float
    ) -> None:
        endpoint = endpoint or f"https://{reference.registry}"
        # A mirror gets the login that was written for the mirror, not that of the registry behind it.
        host = registry_host(httpx2.URL(endpoint).netloc.decode())
        logins = logins_in_secret(access.secret, host=host, repository=reference.repository)
        self.registry = Registry(
            reference, endpoint=endpoint, login=next(iter(logins), None), ca=access.ca, timeout=timeout
        )
        super().__init__(_Blobs(self.registry))


def _digest_of(manifest: bytes) -> str:
    return "sha256:" + hashlib.sha256(manifest).hexdigest()
