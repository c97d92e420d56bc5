"""Getting a job's units done: in this process where one worker will do, and otherwise on Ray actors."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..storage.claims import Claim
from ..storage.errors import DamagedError, listed
from .actors import ActorPool
from .cluster import connect, local_cpus, local_gpus, on_cluster
from .console import progress
from .work import CPUS_PER_NETWORK, TRIES, Host, SetAside, U, Work

RAY_SECONDS = 15  # the rest of a job that would take this long in one process repays starting Ray
Show = Callable[[int], None]  # takes the images done in the units that are under way


class SetAsideError(DamagedError):
    """Some units failed on every try, and all the others are done."""


def run_units(work: Work[U], workers: int | None, claim: Claim | None = None, done: int = 0) -> Iterator[tuple[U, Any]]:
    """Each unit with its result, in the order of finishing. `done` is the images that an earlier run finished."""
    failures = []
    with progress(work.title, done + sum(map(work.size, work.units)), done, claim) as bar:
        for unit, outcome in _outcomes(work, workers, lambda images: bar.show(done + images)):
            if isinstance(outcome, SetAside):
                failures.append(f"{work.name(unit)}: {outcome.reason}" if work.name else outcome.reason)
            else:
                yield unit, outcome
            bar.show(done := done + work.size(unit))
    if failures:
        raise SetAsideError(
            f"{len(failures)} {work.noun} were set aside after {TRIES} tries: {listed(failures, 20)}. "
            "Mend the cause, or restore or remake those files, and run the command again."
        )


def _outcomes(work: Work[U], workers: int | None, show: Show) -> Iterator[tuple[U, Any]]:
    units = work.units
    if units and not on_cluster():
        if workers is None and work.network:
            workers = local_gpus(work.network.device) or max(1, local_cpus() // CPUS_PER_NETWORK)
        if min(workers or 1, len(units)) == 1:
            units = yield from _run_here(work, show, may_leave=workers is None and local_cpus() > 1)
            workers = local_cpus()
    if units:
        with connect(workers := workers and min(workers, len(units))) as nodes:
            yield from ActorPool(replace(work, units=units), workers, nodes).run(show)


def _run_here(work: Work[U], show: Show, may_leave: bool) -> Generator[tuple[U, Any], None, Sequence[U]]:
    """Returns the units that are left, if the first ones prove the job long."""
    host, left, rates = Host(), sum(map(work.size, work.units)), []
    host.start(work.make, show)
    for number, unit in enumerate(work.units, 1):
        began, outcome = time.monotonic(), host.run(work.load(unit))
        rates.append((time.monotonic() - began) / work.size(unit))
        left -= work.size(unit)
        yield unit, outcome
        # The first unit also pays for imports, and any one may meet a busy disk.
        if may_leave and 1 < number < len(work.units) - 1 and min(rates[-3:]) * left > RAY_SECONDS:
            return work.units[number:]
    return []
