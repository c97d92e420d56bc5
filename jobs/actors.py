"""A pool of workers that take shards from a queue: Ray actors, or this process where one worker will do."""

import socket
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

from ..storage.errors import DamagedError, UserError
from ..storage.location import Location
from .cluster import connect, local_cpus, local_gpus, on_cluster
from .console import Bar
from .nodes import Nodes

U = TypeVar("U")
TRIES = 3
RAY_SECONDS = 15  # the rest of a job that would take this long in one process repays starting Ray
POLL_SECONDS = 0.5
STUCK_SECONDS = 1800  # a GPU's worker that finishes no image for this long is ended
CPUS_PER_NETWORK = 4  # more threads than this add little to one image, so a larger machine runs several networks
MOST_REQUESTED = 8  # workers asked of an autoscaler, where the user named no number and it has no limit


class SetAside(NamedTuple):
    """The outcome of a unit that failed on every try."""

    reason: str


@dataclass
class Work(Generic[U]):
    make: Callable[[], Callable[[Any], Any]]  # builds a worker, once in each process
    units: Sequence[U]
    size: Callable[[U], int]  # in images
    files: Sequence[Location]  # that every node must see
    load: Callable[[U], Any] = lambda unit: unit  # what the worker is called with, made only when its turn comes
    device: str | None = "cpu"  # or gpu, or None for a GPU if there is one
    runs_network: bool = False  # such a worker takes two units at once, and reports its progress through `on_progress`
    wait_minutes: float | None = None


def run_units(work: Work[U], workers: int | None, bar: Bar, done: int = 0) -> Iterator[tuple[U, Any]]:
    """Each unit with its result, or with SetAside, in the order of finishing."""
    units, is_local = work.units, not on_cluster()
    may_spread = is_local and workers is None and not work.runs_network and local_cpus() > 1
    if workers is None and is_local and units:
        workers = (local_gpus(work.device) or max(1, local_cpus() // CPUS_PER_NETWORK)) if work.runs_network else 1
    if is_local and units and min(workers or 1, len(units)) == 1:
        host, left, rates = _Host(), sum(map(work.size, units)), []
        host.start(work.make, lambda images: bar.show(done + host.progress(images)))
        for number, unit in enumerate(units, 1):
            began, size = time.monotonic(), work.size(unit)
            outcome = host.run(work.load(unit))
            rates.append((time.monotonic() - began) / size)
            yield unit, outcome
            bar.show(done := done + size)
            # The first unit also pays for imports, and any one may meet a busy disk.
            if may_spread and 1 < number < len(units) - 1 and min(rates[-3:]) * (left - size) > RAY_SECONDS:
                units, workers = units[number:], local_cpus()
                break
            left -= size
        else:
            return
    if units:
        with connect(workers := workers and min(workers, len(units))) as nodes:
            yield from _ActorPool(replace(work, units=units), workers, nodes).run(bar, done)


class _Host:
    """Holds one worker."""

    def __init__(self) -> None:
        self._worker: Any = None
        self._images = 0

    def start(
        self, make: Callable[[], Any], on_progress: Callable[[int], Any] | None = None, has_gpu: bool = False
    ) -> None:
        if has_gpu:
            import torch

            if not torch.cuda.is_available():  # or it would work on one CPU thread, at a GPU's price
                raise UserError(
                    f"The node {socket.gethostname()} has a GPU that torch cannot use. Check its NVIDIA driver."
                )
        self._worker = make()
        if hasattr(self._worker, "on_progress"):
            self._worker.on_progress = on_progress or self.progress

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

    def progress(self, images: int | None = None) -> int:
        """The images done in the current unit, after noting a new count if one is given."""
        self._images = self._images if images is None else images
        return self._images


@dataclass(eq=False)
class _Actor:
    handle: Any
    is_up: bool = False
    units: set[int] = field(default_factory=set)
    moved: tuple[object, float] = (None, 0)  # its latest progress, and when that was first seen


class _ActorPool(Generic[U]):
    def __init__(self, work: Work[U], workers: int | None, nodes: Nodes) -> None:
        self._work, self._asked, self._nodes = work, workers, nodes
        self._queue = deque(range(len(work.units)))
        self._actors: list[_Actor] = []
        self._calls: dict[Any, tuple[_Actor, int | None]] = {}  # None is the call that starts the worker
        self._deaths: Counter[int | None] = Counter()
        self._working_at, self._on_gpus = time.monotonic(), False

    def run(self, bar: Bar, done: int) -> Iterator[tuple[U, Any]]:
        import ray

        left, tended_at = len(self._queue), 0.0
        try:
            while left:
                if time.monotonic() - tended_at > POLL_SECONDS or not self._calls:
                    self._tend()
                    bar.show(done + self._in_progress())
                    tended_at = time.monotonic()
                for call in ray.wait(list(self._calls), timeout=POLL_SECONDS)[0]:
                    for number, result in self._collect(call):
                        left, done = left - 1, done + self._work.size(self._work.units[number])
                        yield self._work.units[number], result
                self._feed()
        finally:
            for actor in self._actors:
                ray.kill(actor.handle)

    def _tend(self) -> None:
        """Check new nodes, and keep as many actors as were asked for or, by default, as the cluster can hold."""
        import ray

        work, nodes = self._work, self._nodes
        nodes.check(work.files)
        share = nodes.share(self._asked, work.device, CPUS_PER_NETWORK if work.runs_network else 1)
        if nodes.scratch and nodes.capacity(share) < (self._asked or 1):
            raise nodes.shortage(share, self._asked or 1, nodes.capacity(share))
        # An actor that cannot be placed yet is what makes an autoscaler add a node.
        growth = min(MOST_REQUESTED, nodes.growth.get("GPU", 0)) if share.gpus else 0
        wanted = self._asked or max(1, nodes.capacity(share), growth)
        busy = sum(bool(actor.units) for actor in self._actors)
        for _ in range(min(wanted, busy + len(self._queue)) - len(self._actors)):
            self._on_gpus = bool(share.gpus)
            options: Any = {"num_cpus": share.cpus, "num_gpus": share.gpus, "max_concurrency": 3}
            self._actors.append(actor := _Actor(ray.remote(**options)(_Host).remote()))
            self._calls[actor.handle.start.remote(work.make, has_gpu=self._on_gpus)] = (actor, None)
        if busy or any(actor.is_up for actor in self._actors) or self._any_is_placed():
            self._working_at = time.monotonic()
        elif time.monotonic() - self._working_at > max(10, nodes.patience(work.wait_minutes)):
            raise nodes.shortage(share, 1, 0)

    def _any_is_placed(self) -> bool:
        """An actor that answers has its resources, though it may still be loading the model."""
        import ray

        return bool(ray.wait([actor.handle.progress.remote() for actor in self._actors], timeout=POLL_SECONDS)[0])

    def _feed(self) -> None:
        import ray

        for actor in sorted((actor for actor in self._actors if actor.is_up), key=lambda actor: len(actor.units)):
            if self._queue and (not actor.units or self._may_overlap(actor)):
                actor.units.add(number := self._queue.popleft())
                self._calls[actor.handle.run.remote(self._work.load(self._work.units[number]))] = (actor, number)
            elif not actor.units:
                ray.kill(actor.handle)
                self._actors.remove(actor)

    def _may_overlap(self, actor: _Actor) -> bool:
        """A second unit hides the first's upload and its own first read. One that may crash its process runs alone."""
        is_suspect = any(self._deaths[number] for number in (*actor.units, self._queue[0]))
        return (
            self._work.runs_network
            and len(actor.units) == 1
            and len(self._queue) > len(self._actors)
            and not is_suspect
        )

    def _collect(self, call: Any) -> Iterator[tuple[int, Any]]:
        """The call's unit, if that is now finished or given up."""
        import ray
        from ray.exceptions import RayError, RayTaskError

        actor, number = self._calls.pop(call)
        actor.units.discard(-1 if number is None else number)
        try:
            result = ray.get(call)
        except RayError as error:
            self._nodes.check(self._work.files)  # which explains the failure better, if the node is the cause
            cause = error.cause if isinstance(error, RayTaskError) else None
            if isinstance(cause, UserError | OSError):
                raise cause from None
            # Anything else may be this process's or this GPU's own trouble, so it counts as a death.
            last = f", last of {type(cause).__name__}: {cause}" if cause else ""
            if actor in self._actors:
                ray.kill(actor.handle)
                self._actors.remove(actor)
            self._deaths[number] += 1
            if number is None and self._deaths[None] >= TRIES * (len(self._actors) + 1):
                raise UserError(f"Workers keep dying as they start{last or ', perhaps for lack of memory'}.") from None
            if number is not None and self._deaths[number] >= TRIES:
                yield number, SetAside(f"its worker died {TRIES} times{last}")
            elif number is not None:
                self._queue.append(number)
        else:
            if number is None:
                self._nodes.check(self._work.files)
                actor.is_up, self._deaths[None] = True, 0
            else:
                yield number, result

    def _in_progress(self) -> int:
        """The images done in the units that are under way."""
        import ray
        from ray.exceptions import RayError

        busy = [actor for actor in self._actors if actor.units and self._work.runs_network]
        calls, total = [actor.handle.progress.remote() for actor in busy], 0
        answered = ray.wait(calls, num_returns=len(calls), timeout=0.05)[0] if calls else []
        for actor, call in zip(busy, calls, strict=True):
            with suppress(RayError):  # a death shows in the actor's own call
                if call in answered:
                    images: Any = ray.get(call)
                    total += images
                    if (images, actor.units) != actor.moved[0]:
                        actor.moved = ((images, set(actor.units)), time.monotonic())
            if self._on_gpus and actor.moved[0] and time.monotonic() - actor.moved[1] > STUCK_SECONDS:
                ray.kill(actor.handle)
        return total
