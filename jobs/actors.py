"""A pool of Ray actors that take a job's units from a queue."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic

from ..storage.errors import UserError
from .nodes import Nodes
from .work import CPUS_PER_NETWORK, TRIES, Host, SetAside, U, Work

POLL_SECONDS = 0.5
STUCK_SECONDS = 1800  # a GPU's worker that finishes no image for this long is ended
MOST_REQUESTED = 8  # workers asked of an autoscaler, where the user named no number and it has no limit


@dataclass(eq=False)
class _Actor:
    handle: Any
    is_up: bool = False
    units: set[int] = field(default_factory=set)
    moved: tuple[object, float] = (None, 0)  # its latest progress, and when that was first seen


class ActorPool(Generic[U]):
    def __init__(self, work: Work[U], workers: int | None, nodes: Nodes) -> None:
        self._work, self._asked, self._nodes = work, workers, nodes
        self._queue = deque(range(len(work.units)))
        self._actors: list[_Actor] = []
        self._calls: dict[Any, tuple[_Actor, int | None]] = {}  # None is the call that starts the worker
        self._deaths: Counter[int | None] = Counter()
        self._working_at, self._on_gpus = time.monotonic(), False

    def run(self, show: Callable[[int], None]) -> Iterator[tuple[U, Any]]:
        """Each unit with its result, or with SetAside."""
        import ray

        left, tended_at = len(self._queue), 0.0
        try:
            while left:
                if time.monotonic() - tended_at > POLL_SECONDS or not self._calls:
                    self._tend()
                    show(self._in_progress())
                    tended_at = time.monotonic()
                for call in ray.wait(list(self._calls), timeout=POLL_SECONDS)[0]:
                    for number, result in self._collect(call):
                        left -= 1
                        yield self._work.units[number], result
                self._feed()
        finally:
            for actor in self._actors:
                ray.kill(actor.handle)

    def _tend(self) -> None:
        """Check new nodes, and keep as many actors as were asked for or, by default, as the cluster can hold."""
        import ray

        work, nodes, network = self._work, self._nodes, self._work.network
        nodes.check(work.files)
        share = nodes.share(self._asked, *((network.device, CPUS_PER_NETWORK) if network else ("cpu", 1)))
        if nodes.scratch and nodes.capacity(share) < (self._asked or 1):
            raise nodes.shortage(share, self._asked or 1, nodes.capacity(share))
        # An actor that cannot be placed yet is what makes an autoscaler add a node.
        growth = min(MOST_REQUESTED, nodes.growth.get("GPU", 0)) if share.gpus else 0
        wanted = self._asked or max(1, nodes.capacity(share), growth)
        busy = sum(bool(actor.units) for actor in self._actors)
        for _ in range(min(wanted, busy + len(self._queue)) - len(self._actors)):
            self._on_gpus = bool(share.gpus)
            options: Any = {"num_cpus": share.cpus, "num_gpus": share.gpus, "max_concurrency": 3}
            self._actors.append(actor := _Actor(ray.remote(**options)(Host).remote()))
            self._calls[actor.handle.start.remote(work.make, has_gpu=self._on_gpus)] = (actor, None)
        if busy or any(actor.is_up for actor in self._actors) or self._any_is_placed():
            self._working_at = time.monotonic()
        elif time.monotonic() - self._working_at > max(10, nodes.patience(network and network.wait_minutes)):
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
            self._work.network is not None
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

        busy = [actor for actor in self._actors if actor.units and self._work.network]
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
