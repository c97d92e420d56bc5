"""S3 and compatible stores. boto3 finds the endpoint and the credentials, and obstore makes the requests."""

import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

import boto3
import obstore.store
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError
from botocore.exceptions import ConnectionError as BotoConnectionError
from obstore.exceptions import AlreadyExistsError, BaseError, InvalidPathError

from .store import Listed, TransientError, patiently

T = TypeVar("T")
# botocore renews credentials at least 10 minutes before they expire, and obstore asks again 5 minutes before this.
CREDENTIAL_LIFE = timedelta(minutes=6)
READ_TIMEOUT = timedelta(seconds=20)  # of silence; a long reply that keeps coming is fine
_PASSING_CODES = ("RequestTimeout", "ConditionalRequestConflict", "OperationAborted", "IncompleteBody")


class S3Store:
    def __init__(self, host: str) -> None:
        """`host` is `bucket`, or `profile@bucket` for a profile of the AWS config with its own keys and endpoint."""
        profile, _, bucket = host.rpartition("@")
        self._url = f"s3://{host}"
        try:
            session: Any = boto3.Session(profile_name=profile or None)
            settings = session._session.get_scoped_config()
            client = session.client("s3", endpoint_url=settings.get("endpoint_url") if profile else None)
            self._credentials = session.get_credentials()
            is_aws = re.fullmatch(r"https://s3([.-][\w-]+)?\.amazonaws\.com", client.meta.endpoint_url)
            region = (
                patiently(self._url, lambda: _bucket_region(client, bucket)) if is_aws and self._credentials else None
            )
        except BotoCoreError as error:
            raise OSError(f"Cannot open {self._url}: {error}") from None
        options: Any = {"allow_http": True, "read_timeout": READ_TIMEOUT, "timeout": timedelta(hours=1)}
        if bundle := session._session.get_config_variable("ca_bundle"):
            options["root_certificate"] = Path(bundle).read_bytes()
        config: Any = {} if is_aws else {"endpoint": client.meta.endpoint_url}
        self._client = obstore.store.S3Store(
            bucket,
            region=region or session.region_name or "us-east-1",
            client_options=options,
            # These quick retries repeat one part of an upload, or the rest of a broken reply. `patiently` goes on.
            retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=60)},
            credential_provider=self._current_credentials if self._credentials else None,
            disable_bulk_delete=True,  # not every compatible store has it
            skip_signature=self._credentials is None,
            **config,
        )

    def stat(self, path: str) -> Listed:
        if not path:
            raise FileNotFoundError(f"{self._url} is a bucket")
        return _listed(self._ask(path, lambda: self._client.head(path)), len(path) - len(path.rpartition("/")[2]))

    def walk(self, folder: str) -> Iterator[Listed]:
        start, after, pages = len(folder) + bool(folder), None, None

        def next_page() -> Any:
            nonlocal pages
            stream, pages = pages or self._client.list(folder, offset=after, chunk_size=1000), None
            page, pages = next(stream, []), stream  # after a failure a new listing goes on from the last key
            return page

        while page := self._ask(folder, next_page):
            after = page[-1]["path"]
            for file in (_listed(entry, start) for entry in page):
                if file.size or "." in file.name.rpartition("/")[2]:  # not the empty object that stands for a folder
                    yield file

    def folders(self, folder: str) -> list[str]:
        listing = self._ask(folder, lambda: self._client.list_with_delimiter(folder))
        return [prefix.rpartition("/")[2] for prefix in listing["common_prefixes"]]

    def read(self, path: str) -> bytes:
        return self._ask(path, lambda: self._client.get(path).bytes().to_bytes())

    def read_range(self, path: str, offset: int, size: int) -> bytes:
        try:
            return self._ask(path, lambda: self._client.get_range(path, start=offset, length=size).to_bytes())
        except EOFError:
            return b""

    def put(self, path: str, file: Path) -> None:
        self._ask(path, lambda: self._client.put(path, file, chunk_size=16 << 20, max_concurrency=4))

    def create(self, path: str, data: bytes) -> bool:
        try:
            self._ask(path, lambda: self._client.put(path, data, mode="create"))
        except FileExistsError:
            return self.read(path) == data  # our own write, if only its reply was lost
        return True

    def delete(self, path: str) -> None:
        self._ask(path, lambda: self._client.delete(path))

    def _current_credentials(self) -> Any:
        now = self._credentials.get_frozen_credentials()
        keys = {"access_key_id": now.access_key, "secret_access_key": now.secret_key, "token": now.token}
        return keys | {"expires_at": datetime.now(UTC) + CREDENTIAL_LIFE}

    def _ask(self, path: str, request: Callable[[], T]) -> T:
        def once() -> T:
            try:
                return request()
            except (BaseError, FileNotFoundError, PermissionError) as error:
                failure = _translated(error, f"{self._url}/{path}")
            raise failure  # outside the handler, so that no traceback can show the original

        return patiently(self._url, once)


def _translated(error: Exception, url: str) -> Exception:
    """Only the status and the code are kept: S3's error replies can quote the access key and the session token."""
    status = int(found[1]) if (found := re.search(r"status code: (\d{3})", str(error))) else None
    code = found[1] if (found := re.search(r"<Code>([\w.]+)</Code>", str(error))) else ""
    reply = f"{status} {code}".strip()
    if isinstance(error, AlreadyExistsError) and code not in _PASSING_CODES:
        return FileExistsError(url)
    if isinstance(error, InvalidPathError) or "empty path segment" in str(error):
        return OSError(f"{url} is or holds a key with '//' or a control character. Rename that object.")
    if code == "NoSuchBucket":
        return OSError(f"There is no such bucket as that of {url}. Check its name, and AWS_ENDPOINT_URL.")
    if isinstance(error, FileNotFoundError) or status == 404:
        return FileNotFoundError(f"{url} does not exist")
    if status == 416:
        return EOFError(url)
    if status in (401, 403) or code.endswith("Token"):
        return PermissionError(f"{url}: access is denied ({reply}). Check the AWS credentials and their policy.")
    if status is None or status >= 500 or status in (408, 429) or code in _PASSING_CODES:
        return TransientError(f"{url} has {f'answered {reply}' if status else 'not answered'}")
    return OSError(f"{url}: the store refused the request ({reply}). Check the endpoint and the region.")


def _listed(entry: Any, start: int) -> Listed:
    return Listed(entry["path"][start:], entry["size"], int(entry["last_modified"].timestamp()) * 10**9)


def _bucket_region(client: Any, bucket: str) -> str | None:
    """AWS names a bucket's region even in its refusal."""
    try:
        reply = client.head_bucket(Bucket=bucket)
    except ClientError as refusal:
        reply = refusal.response
    except (BotoConnectionError, HTTPClientError):
        raise TransientError(f"s3://{bucket} has not answered") from None
    return reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region")
