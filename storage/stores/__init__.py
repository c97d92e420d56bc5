"""The stores behind a Location: local files, S3, and all others."""

import os
from functools import cache
from threading import Lock

from .local import LocalStore
from .store import Store

_LOCAL = LocalStore()
_CONNECTING = Lock()


def resolve(url: str) -> tuple[Store, str]:
    """The store, and the path inside it."""
    if url.startswith("/"):
        return _LOCAL, url
    scheme, _, rest = url.partition("://")
    host, _, path = rest.partition("/")
    with _CONNECTING:
        return connect(scheme, host, os.getpid()), path


@cache
def connect(scheme: str, host: str, pid: int) -> Store:
    """One client for each store and process, made on first use."""
    if scheme in ("s3", "s3a"):
        from .s3 import S3Store

        return S3Store(host)
    from .other import OtherStore

    return OtherStore(f"{scheme}://{host}")
