"""Reads objects from S3 or a compatible store, with static keys or else the identity of this process."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from tempfile import NamedTemporaryFile
from typing import Any
from urllib.parse import urlsplit

import boto3
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from kvscope_runtime.contract.artifacts import Access, names_keys
from kvscope_runtime.fetch import errors
from kvscope_runtime.fetch.credentials import clean, invalid_secret, tls_context, token_in
from kvscope_runtime.fetch.errors import SourceError
from kvscope_runtime.fetch.locations import BucketPrefix
from kvscope_runtime.fetch.proxies import in_no_proxy_range
from kvscope_runtime.fetch.reader import CHUNK_SIZE, Chunks, Stored, mismatch
from kvscope_runtime.fetch.web import retry_after

VERSION_REF = "version:"
"""Starts the `ref` of an object that is pinned to a version id."""

# One session keeps one copy of the service model for all clients, but it is not thread-safe.
_session = cache(boto3.session.Session)
_session_lock = threading.Lock()


class BucketReader:
    def __init__(self, place: BucketPrefix, *, endpoint: str | None, access: Access, timeout: float) -> None:
        self.place = place
        self.subject = f"s3://{place.bucket}/{place.prefix}"
        self._host = urlsplit(endpoint).netloc if endpoint else "Amazon S3"
        self._timeout = timeout
        self._resources = ExitStack()
        keys = _static_keys(access.secret)
        with self.translated(), _session_lock:
            self._anonymous = not keys and _session().get_credentials() is None
            self.client = _session().client(
                "s3",
                endpoint_url=endpoint,
                region_name=token_in(access.secret, "AWS_REGION", "AWS_DEFAULT_REGION"),
                verify=self._ca_file(access.ca),
                config=Config(
                    signature_version=UNSIGNED if self._anonymous else "s3v4",
                    connect_timeout=timeout,
                    read_timeout=timeout,
                    retries={"mode": "standard", "total_max_attempts": 1},  # Callers back off themselves.
                    response_checksum_validation="when_required",  # Every byte is hashed anyway.
                    ignore_configured_endpoint_urls=True,
                    proxies={} if endpoint and in_no_proxy_range(endpoint) else None,
                ),
                **keys,
            )
        self._resources.callback(self.client.close)

    def read(self, file: Stored, offset: int) -> Chunks:
        options = {"Range": f"bytes={offset}-"} if offset else {}
        if file.ref.startswith(VERSION_REF):
            options["VersionId"] = file.ref.removeprefix(VERSION_REF)
        with self.translated(file):
            answer = self.client.get_object(**self.address(file.path), **options)
            with closing(answer["Body"]) as body:
                if offset + answer["ContentLength"] != file.size:
                    raise mismatch(file, f"is no longer {file.size} bytes long")
                yield from body.iter_chunks(CHUNK_SIZE)

    def close(self) -> None:
        self._resources.close()

    def address(self, path: str) -> dict[str, str]:
        return {"Bucket": self.place.bucket, "Key": self.place.prefix + path}

    @contextmanager
    def translated(self, file: Stored | None = None) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            raise self._refusal(error.response, file) from None
        except (exceptions.ConnectTimeoutError, exceptions.ReadTimeoutError):
            raise errors.timed_out(self._host, self._timeout) from None
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
        ) as error:
            raise errors.unreachable(self._host, error) from None
        except exceptions.BotoCoreError as error:
            raise SourceError(
                "SourceUnavailable",
                f"{self.subject} cannot be read ({type(error).__name__}); check the endpoint, the region, "
                "and the Secret or the service account's identity",
            ) from None

    def _refusal(self, response: dict[str, Any], file: Stored | None) -> SourceError:
        metadata, code = response.get("ResponseMetadata", {}), response.get("Error", {}).get("Code")
        if file and code == "InvalidRange":
            return mismatch(file, f"is shorter than {file.size} bytes")
        if file and file.ref.startswith(VERSION_REF) and code == "AccessDenied":
            return SourceError(
                "AccessDenied",
                f"reading {self.subject}{file.path} by version needs s3:GetObjectVersion; allow it",
            )
        statuses = {"SlowDown": 429, "ExpiredToken": 403, "InvalidToken": 403}
        return errors.status_error(
            statuses.get(code, metadata.get("HTTPStatusCode", 500)),
            subject=self.subject + (file.path if file else ""),
            anonymous=self._anonymous,
            retry_after=retry_after(metadata.get("HTTPHeaders", {})),
        )

    def _ca_file(self, ca: str | None) -> str | None:
        """botocore takes certificates only as a file."""
        if ca is None:
            return None
        tls_context(ca)  # Refuses a bundle that holds no certificate.
        file = self._resources.enter_context(NamedTemporaryFile(suffix=".pem"))  # noqa: SIM115
        file.write(clean(ca).encode())
        file.flush()
        return file.name


def _static_keys(secret: Mapping[str, str]) -> dict[str, str | None]:
    key_id, key = token_in(secret, "AWS_ACCESS_KEY_ID"), token_in(secret, "AWS_SECRET_ACCESS_KEY")
    if key_id and key:
        token = token_in(secret, "AWS_SESSION_TOKEN")
        return {"aws_access_key_id": key_id, "aws_secret_access_key": key, "aws_session_token": token}
    if names_keys(secret):
        raise invalid_secret("give it both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    return {}
