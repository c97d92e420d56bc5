"""What Labelmill needs of a store, and how patient it is with a remote one."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import tenacity

T = TypeVar("T")
PATIENCE_VARIABLE = "LABELMILL_STORE_PATIENCE"
PATIENCE_SECONDS = 180
WARN_SECONDS = 10

_log = logging.getLogger("labelmill")
_warned_at: dict[str, float] = {}


class Listed(NamedTuple):
    name: str  # relative to the listed folder, with forward slashes
    size: int
    mtime: int  # nanoseconds; 0 where the store has none


class TransientError(OSError):
    """A failure that may pass: no answer, a dropped connection, or a 5xx."""


class Store(Protocol):
    """A missing file is a FileNotFoundError, and every other failure an OSError that holds no credentials."""

    def stat(self, path: str) -> Listed: ...

    def walk(self, folder: str) -> Iterator[Listed]:
        """The files below a folder, in no set order. A missing folder has none."""
        ...

    def folders(self, folder: str) -> list[str]: ...

    def read(self, path: str) -> bytes: ...

    def read_range(self, path: str, offset: int, size: int) -> bytes:
        """Fewer bytes than `size` only where the file ends early."""
        ...

    def put(self, path: str, file: Path) -> None:
        """Make a finished local file the contents of `path`."""
        ...

    def create(self, path: str, data: bytes) -> bool:
        """Write a small file unless it exists. Returns whether it was written."""
        ...

    def delete(self, path: str) -> None: ...


def patiently(store: str, call: Callable[[], T]) -> T:
    """Repeat a call after transient failures, with jittered pauses of up to 5 seconds, for a bounded time."""
    try:
        return call()
    except TransientError:
        patience = float(os.environ.get(PATIENCE_VARIABLE, PATIENCE_SECONDS))

    def warn(state: tenacity.RetryCallState) -> None:
        if state.idle_for > 2 and time.monotonic() - _warned_at.get(store, -WARN_SECONDS) >= WARN_SECONDS:
            _warned_at[store] = time.monotonic()
            _log.warning("%s is not answering; trying for up to %g seconds.", store, patience)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(TransientError),
        wait=tenacity.wait_random_exponential(multiplier=0.05, max=5),
        stop=tenacity.stop_after_delay(patience),
        before_sleep=warn,
        reraise=True,
    )
    try:
        return retrying(call)
    except TransientError as error:
        raise OSError(f"{error}, for {patience:g} seconds. Check the store, and run the command again.") from None
