"""A pool of workers that take shards from a queue: Ray actors, or this process where one worker will do."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from ..storage.errors import DamagedError, UserError
from .cluster import Session, connect, local_cpus, local_gpus, on_cluster
from .console import Bar

U = TypeVar("U")
TRIES = 3
RAY_SECONDS = 15  # work that would take this long in one process repays starting Ray
POLL_SECONDS = 0.5
CPUS_PER_NETWORK = 4  # more threads than this add little to one image, so a larger machine runs several networks


class SetAside(NamedTuple):
    """The outcome of a unit that failed on every try."""

    reason: str


@dataclass
class Work(Generic[U]):
    """`make` builds a worker, once in each process. A worker is called on one unit at a time."""

    make: Callable[[], Callable[[U], Any]]
    units: Sequence[U]
    size: Callable[[U], int]  # in images
    runs_network: bool = False
    seconds_each: float = 0  # roughly, for an image, where no network runs


def run_units(work: Work[U], workers: int | None, bar: Bar, done: int = 0) -> Iterator[tuple[U, Any]]:
    """Each unit with its result, or with SetAside, in the order of finishing."""
    if not work.units:
        return
    if workers is None and not on_cluster():
        if work.runs_network:
            workers = local_gpus() or max(1, local_cpus() // CPUS_PER_NETWORK)
        else:
            workers = local_cpus() if work.seconds_each * sum(map(work.size, work.units)) > RAY_SECONDS else 1
    workers = workers and min(workers, len(work.units))
    if workers == 1 and not on_cluster():
        yield from _run_here(work, bar, done)
    else:
        with connect(workers) as session:
            yield from _ActorPool(work, workers, session).run(bar, done)


def _run_here(work: Work[U], bar: Bar, done: int) -> Iterator[tuple[U, Any]]:
    host = _Host()
    host.start(work.make, lambda images: bar.show(done + images))
    for unit in work.units:
        yield unit, host.run(unit)
        done += work.size(unit)
        bar.show(done)


class _Host:
    """Holds one worker. A worker with an `on_progress` attribute reports the images done in its unit there."""

    def __init__(self) -> None:
        self._worker: Any = None
        self._images = 0

    def start(self, make: Callable[[], Any], on_progress: Callable[[int], None] | None = None) -> None:
        self._worker = make()
        if hasattr(self._worker, "on_progress"):
            self._worker.on_progress = on_progress or (lambda images: setattr(self, "_images", images))

    def run(self, unit: Any) -> Any:
        failure = None
        for _ in range(TRIES):
            try:
                return self._worker(unit)
            except DamagedError as error:
                failure = error
            finally:
                self._images = 0
        return SetAside(str(failure))

    def progress(self) -> int:
        return self._images


class _ActorPool(Generic[U]):
    def __init__(self, work: Work[U], workers: int | None, session: Session) -> None:
        self._work, self._asked, self._session = work, workers, session
        self._queue = deque(range(len(work.units)))
        self._calls: dict[Any, tuple[Any, int | None]] = {}  # call: its actor, and its unit once the actor is up
        self._deaths: dict[int | None, int] = {}

    def run(self, bar: Bar, done: int) -> Iterator[tuple[U, Any]]:
        import ray
        from ray.exceptions import RayActorError, RayTaskError

        left = len(self._queue)
        try:
            while left:
                self._add_actors()
                for call in ray.wait(list(self._calls), timeout=POLL_SECONDS)[0]:
                    actor, number = self._calls.pop(call)
                    try:
                        result = ray.get(call)
                    except RayTaskError as error:
                        raise (error.cause if isinstance(error.cause, UserError | OSError) else error) from None
                    except RayActorError as error:
                        result = self._after_death(number, error)
                        if result is None:
                            continue
                    else:
                        self._feed(actor)
                    if number is not None:
                        left, done = left - 1, done + self._work.size(self._work.units[number])
                        yield self._work.units[number], result
                bar.show(done + self._in_progress())
        finally:
            for actor, _ in self._calls.values():
                ray.kill(actor)

    def _add_actors(self) -> None:
        """Up to the number asked for or, by default, as many as the cluster has room for just now."""
        import ray

        busy = sum(number is not None for _, number in self._calls.values())
        if len(self._calls) >= min(busy + len(self._queue), self._asked or len(self._work.units)):
            return
        nodes, wants_gpu = self._session.nodes(), self._work.runs_network
        gpus = sum(node.gpus for node in nodes) if wants_gpu else 0
        cpus_each = CPUS_PER_NETWORK if wants_gpu else 1
        wanted = self._asked or gpus or sum(max(1, n.cpus // cpus_each) for n in nodes if n.cpus) or 1
        share = self._session.share(wanted, wants_gpu)
        for _ in range(min(wanted, busy + len(self._queue)) - len(self._calls)):
            options: Any = {"num_cpus": share.cpus, "num_gpus": share.gpus, "max_concurrency": 2}
            actor: Any = ray.remote(**options)(_Host).remote()
            self._calls[actor.start.remote(self._work.make)] = (actor, None)

    def _feed(self, actor: Any) -> None:
        import ray

        if self._queue:
            number = self._queue.popleft()
            self._calls[actor.run.remote(self._work.units[number])] = (actor, number)
        else:
            ray.kill(actor)

    def _after_death(self, number: int | None, error: Exception) -> SetAside | None:
        """Queue the unit again, unless it has now ended TRIES processes."""
        self._deaths[number] = self._deaths.get(number, 0) + 1
        if number is None:
            if self._deaths[None] >= TRIES * max(1, len(self._calls)):
                raise UserError(f"Workers keep dying as they start, perhaps for lack of memory. Try fewer. ({error})")
            return None
        if self._deaths[number] >= TRIES:
            return SetAside(f"its worker died {TRIES} times")
        self._queue.append(number)
        return None

    def _in_progress(self) -> int:
        import ray
        from ray.exceptions import RayError

        busy = [actor for actor, number in self._calls.values() if number is not None and self._work.runs_network]
        try:
            return sum(ray.get([actor.progress.remote() for actor in busy], timeout=POLL_SECONDS))
        except RayError:  # a death shows in the actor's own call
            return 0
