"""Running a command while watching the peak memory of each process that it starts."""

import json
import os
import select
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

LABELMILL = [sys.executable, "-m", "labelmill.jobs"]


class Measured(NamedTuple):
    seconds: float
    driver_mb: float
    worker_mb: float  # the largest of the Ray workers
    result: dict[str, Any]


def measure(*command: object, stop_when: Callable[[], bool] = lambda: False) -> Measured:
    """The command prints one JSON object, or nothing. Once `stop_when` holds it gets a SIGTERM."""
    began, peaks, is_stopped = time.monotonic(), {}, False
    output = tempfile.TemporaryFile()  # noqa: SIM115  a pipe would fill
    process = psutil.Popen(list(map(str, command)), stdout=output)
    ended = os.pidfd_open(process.pid)
    while True:
        if select.select([ended], [], [], 0.1 if time.monotonic() - began < 1 else 0.5)[0]:
            break
        with suppress(psutil.Error):
            for member in [process, *process.children(recursive=True)]:
                with suppress(psutil.Error, OSError, IndexError):
                    if member is process or member.name().startswith("ray::"):
                        status = Path(f"/proc/{member.pid}/status").read_text()
                        peaks[member.pid] = int(status.split("VmHWM:")[1].split()[0]) / 1024
        if not is_stopped and (is_stopped := stop_when()):
            process.terminate()
    seconds, code = time.monotonic() - began, process.wait()
    os.close(ended)
    if code and not is_stopped:
        raise RuntimeError(f"{command} exited with {code}")
    driver = peaks.pop(process.pid, 0)
    output.seek(0)
    return Measured(seconds, driver, max(peaks.values(), default=0), json.loads(output.read() or "{}"))
