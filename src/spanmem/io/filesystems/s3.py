"""Reaches S3, with retries: through pyarrow to list and read, and through botocore to write.

pyarrow has no conditional put and cannot abort an upload. It also queues any amount of data behind
a slow connection.
"""

import functools
import random
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import quote

import pyarrow.fs as pafs

from spanmem.io.filesystems.s3_options import options_of

_Result = TypeVar("_Result")

RETRY_SECONDS = 60.0
_FIRST_PAUSE_SECONDS = 0.1
_MAX_PAUSE_SECONDS = 10.0
_READ_RETRIES = 12  # The AWS SDK pauses 25 ms, doubled each time, which makes 102 s in all.
_CONNECT_SECONDS = 10.0
_REPLY_SECONDS = 60.0
_MAX_CONNECTIONS = 64
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_CODES = ("RequestTimeout", "ConditionalRequestConflict", "BadDigest", "IncompleteBody")
# The entries of ``default_metadata`` that pyarrow sends, and botocore's names for them.
_OBJECT_OPTIONS = {
    "ACL": "ACL",
    "Cache-Control": "CacheControl",
    "Content-Type": "ContentType",
    "Content-Language": "ContentLanguage",
    "Expires": "Expires",
}


class S3Error(OSError):
    """A request to S3 that failed for good. ``status`` is 0 if no reply came."""

    status = 0


class RetryingS3FileSystem(pafs.S3FileSystem):  # type: ignore[misc]
    """pyarrow's file system with long timeouts and retries, and a botocore client beside it."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = dict(options)
        defaults = {"connect_timeout": _CONNECT_SECONDS, "request_timeout": _REPLY_SECONDS}
        for name, seconds in defaults.items():
            if options[name] < 0:
                self._options[name] = seconds
        retries = pafs.AwsDefaultS3RetryStrategy(max_attempts=_READ_RETRIES)
        super().__init__(**self._options, retry_strategy=retries)

    @classmethod
    def like(cls, system: pafs.S3FileSystem) -> "RetryingS3FileSystem":
        """Return a file system that has the options of ``system``, and retries."""
        return system if isinstance(system, cls) else cls(options_of(system))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._options,)

    @property
    def object_options(self) -> dict[str, str]:
        """The keywords that give a new object the file system's ``default_metadata``."""
        metadata = self._options["default_metadata"] or {}
        given = {key.decode(): value.decode() for key, value in metadata.items()}
        return {ours: given[theirs] for theirs, ours in _OBJECT_OPTIONS.items() if theirs in given}

    @functools.cached_property
    def client(self) -> Any:
        """The botocore client, which is made on first use."""
        return _make_client(self._options, self.region)

    def request(self, operation: str, path: str, **parameters: Any) -> dict[str, Any]:
        """Call one of botocore's operations on an object, with retries."""
        call = getattr(self.client, operation)
        return with_retries(lambda: dict(call(**address(path), **parameters)), path)


def address(path: str) -> dict[str, str]:
    """Return a path of pyarrow's as botocore's keywords for an object."""
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key}


def with_retries(
    request: Callable[[], _Result], path: str, cancelled: threading.Event | None = None
) -> _Result:
    """Repeat a request while its errors are transient, for `RETRY_SECONDS` after the first.

    Raises `S3Error` when it gives up, which it does early once ``cancelled`` is set.
    """
    from botocore.exceptions import BotoCoreError, ClientError

    cancelled = cancelled or threading.Event()
    deadline = None
    pause = _FIRST_PAUSE_SECONDS
    while True:
        try:
            return request()
        except (BotoCoreError, ClientError) as error:
            deadline = deadline or time.monotonic() + RETRY_SECONDS
            gives_up = not _is_transient(error) or time.monotonic() >= deadline
            jittered_pause = random.SystemRandom().uniform(pause / 2, pause)
            if gives_up or cancelled.wait(jittered_pause):
                # botocore counts only its own retries, which are turned off.
                reason = str(error).replace(" (reached max retries: 0)", "")
                failure = S3Error(f"a request for s3://{path} failed: {reason}")
                failure.status = _status_of(error)
                raise failure from None
        pause = min(2 * pause, _MAX_PAUSE_SECONDS)


def _status_of(error: Exception) -> int:
    response = getattr(error, "response", None) or {}
    return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def _is_transient(error: Exception) -> bool:
    from botocore import exceptions

    if isinstance(error, exceptions.ClientError):
        code = error.response.get("Error", {}).get("Code")
        return _status_of(error) in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES
    broken = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError
    return isinstance(error, broken)


def _make_client(options: dict[str, Any], region: str) -> Any:
    """Make a botocore client that reaches the same endpoint as pyarrow, as the same user."""
    import botocore
    from botocore.config import Config

    endpoint = options["endpoint_override"] or None
    if endpoint and "://" not in endpoint:
        endpoint = f"{options['scheme']}://{endpoint}"
    if options["force_virtual_addressing"]:
        addressing = "virtual"
    else:
        addressing = "path" if endpoint else "auto"
    config = Config(
        connect_timeout=options["connect_timeout"],
        read_timeout=options["request_timeout"],
        ignore_configured_endpoint_urls=True,  # pyarrow uses only the one in its options.
        retries={"total_max_attempts": 1},
        max_pool_connections=_MAX_CONNECTIONS,
        proxies=_proxies(options["proxy_options"]),
        s3={"addressing_style": addressing},
        signature_version=botocore.UNSIGNED if options["anonymous"] else None,
        # Many stores that speak S3 refuse its newer checksums. Uploads carry an MD5 instead.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    session = _new_session()
    if options["role_arn"]:
        session = _assume_role(session, options, region)
    return session.create_client(
        "s3",
        region_name=region or None,
        endpoint_url=endpoint,
        verify=options["tls_ca_file_path"] or None,
        aws_access_key_id=options["access_key"] or None,
        aws_secret_access_key=options["secret_key"] or None,
        aws_session_token=options["session_token"] or None,
        config=config,
    )


def _new_session() -> Any:
    """Make a session that looks up credentials afresh, but does not parse S3's API again."""
    import botocore.session

    session = botocore.session.get_session()
    session.register_component("data_loader", _shared_loader())
    return session


@functools.cache
def _shared_loader() -> Any:
    from botocore.loaders import create_loader

    return create_loader()


def _proxies(proxy: dict[str, Any]) -> dict[str, str] | None:
    """Return pyarrow's proxy options in botocore's form."""
    if not proxy["host"]:
        return None
    user = ""
    if proxy["username"]:
        user = f"{quote(proxy['username'], '')}:{quote(proxy['password'], '')}@"
    url = f"{proxy['scheme']}://{user}{proxy['host']}:{proxy['port']}"
    return {"http": url, "https": url}


def _assume_role(session: Any, options: dict[str, Any], region: str) -> Any:
    """Return a session whose credentials are those of an assumed role, renewed as they expire."""
    from botocore import credentials

    given = {"RoleSessionName": options["session_name"], "ExternalId": options["external_id"]}
    fetcher = credentials.AssumeRoleCredentialFetcher(
        client_creator=functools.partial(session.create_client, region_name=region or None),
        source_credentials=session.get_credentials(),
        role_arn=options["role_arn"],
        extra_args={name: value for name, value in given.items() if value},
    )

    class RoleProvider(credentials.CredentialProvider):  # type: ignore[misc]
        def load(self) -> Any:
            return credentials.DeferredRefreshableCredentials(fetcher.fetch_credentials, "role")

    assumed = _new_session()
    resolver = credentials.CredentialResolver([RoleProvider()])
    assumed.register_component("credential_provider", resolver)
    return assumed
