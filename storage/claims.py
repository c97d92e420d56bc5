"""One job at a time on an output. A claim is a numbered file with a heartbeat, which also carries the progress."""

import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

from pydantic import BaseModel, ValidationError

from .errors import UserError
from .location import Location

FOLDER = ".claims"
BEAT_SECONDS = 3.0
DEAD_BEATS = 7  # a claim that misses this many is a dead job's


class Heartbeat(BaseModel):
    version: int = 1
    token: str
    host: str
    pid: int
    pid_space: str  # equal only where the same pid means the same process
    time: float
    activity: str = "Starting"
    done: int = 0
    total: int = 0
    per_second: float = 0

    @property
    def is_known_dead(self) -> bool:
        return self.pid_space == _pid_space() != "" and not Path(f"/proc/{self.pid}").exists()


class Claim:
    """The file with the highest number holds the output. Creating it is atomic, so two takers cannot both win."""

    def __init__(self, output: Location) -> None:
        self._output, self._stopped, self._is_lost = output, Event(), False
        self._beat = Heartbeat(
            token=uuid.uuid4().hex, host=socket.gethostname(), pid=os.getpid(), pid_space=_pid_space(), time=time.time()
        )
        earlier = _numbers(output)
        if earlier:
            self._wait_out(_file(output, earlier[-1]))
        self._number = earlier[-1] + 1 if earlier else 1
        if not _file(output, self._number).create(self._beat.model_dump_json().encode()):
            raise UserError(f"Another job has just started on {output}. Wait for it, or name another output.")
        for number in earlier:
            _file(output, number).delete()
        self._thread = Thread(target=self._keep_beating, daemon=True)
        self._thread.start()

    @property
    def file(self) -> Location:
        """A node that sees this sees the output."""
        return _file(self._output, self._number)

    def report(self, activity: str, done: int, total: int, per_second: float) -> None:
        """Publish progress with the next heartbeat. Raises if the output is no longer ours."""
        self._beat = self._beat.model_copy(
            update={"activity": activity, "done": done, "total": total, "per_second": per_second}
        )
        if self._is_lost:
            raise UserError(f"Another job took {self._output} over while this one could not reach it. This one stops.")

    def release(self) -> None:
        self._stopped.set()
        self._thread.join(BEAT_SECONDS)
        if not self._is_lost and not self._thread.is_alive():  # else the store is away, and the claim will expire
            with suppress(OSError):
                self.file.delete()
                (self._output / FOLDER).remove_if_empty()

    def _wait_out(self, file: Location) -> None:
        """Watch by our own clock, since two machines' clocks may differ."""
        first = _read(file)
        for _ in range(0 if first and first.is_known_dead else 10 * DEAD_BEATS):
            time.sleep(BEAT_SECONDS / 10)
            now = _read(file)
            if now is None and not file.is_file():
                return
            if now and now != first:
                raise UserError(
                    f"Another job (process {now.pid} on {now.host}) is writing {self._output}. "
                    "Wait for it, stop it, or name another output. `labelmill inspect` shows its progress."
                )

    def _keep_beating(self) -> None:
        file = self.file
        while not self._is_lost and not self._stopped.wait(BEAT_SECONDS):
            with suppress(OSError):
                stored = _read(file)
                self._is_lost = _numbers(self._output)[-1:] != [self._number] or bool(
                    stored and stored.token != self._beat.token
                )
                if not self._is_lost:
                    file.write(self._beat.model_copy(update={"time": time.time()}).model_dump_json().encode())


@contextmanager
def claimed(output: Location) -> Iterator[Claim]:
    if output.is_file():
        raise UserError(f"{output} is a file. Name a new or empty folder.")
    is_new = output.is_local and not os.path.exists(output.url)
    claim = Claim(output)
    try:
        yield claim
    finally:
        claim.release()
        if is_new:
            output.remove_if_empty()


def running_job(output: Location) -> Heartbeat | None:
    """The heartbeat of the job that is writing an output now, if there is one."""
    numbers = _numbers(output)
    beat = _read(_file(output, numbers[-1])) if numbers else None
    is_fresh = beat and not beat.is_known_dead and time.time() - beat.time < 2 * DEAD_BEATS * BEAT_SECONDS
    return beat if is_fresh else None


def _numbers(output: Location) -> list[int]:
    stems = (file.name.removesuffix(".json") for file in (output / FOLDER).walk())
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def _file(output: Location, number: int) -> Location:
    return output / f"{FOLDER}/{number}.json"


def _read(file: Location) -> Heartbeat | None:
    with suppress(FileNotFoundError, ValidationError):
        return Heartbeat.model_validate_json(file.read())
    return None


def _pid_space() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return ""
