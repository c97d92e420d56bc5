"""What a cluster has room for, and whether its nodes can do this job."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ..storage.errors import UserError, listed
from ..storage.location import Location
from .console import note

FIXED_WAIT_MINUTES = 1
AUTOSCALING_WAIT_MINUTES = 30  # a new node may have to install its packages
SETTLE_SECONDS = 3  # for free resources to be granted, and for those of workers that have just ended
CHECK_SECONDS = 300  # longer than a node keeps trying a store


class Share(NamedTuple):
    """One worker's resources."""

    cpus: int
    gpus: int

    def __str__(self) -> str:
        return "a GPU" if self.gpus else f"{self.cpus} CPU" + "s" * (self.cpus > 1)

    def fits(self, resources: dict[str, float]) -> int:
        by_cpus = int(resources.get("CPU", 0)) // self.cpus
        return min(by_cpus, int(resources.get("GPU", 0))) if self.gpus else by_cpus


@dataclass
class Nodes:
    """A connection's view of its cluster."""

    scratch: Path | None  # a private cluster's own folder, which all of its workers see
    _checked: set[str] = field(default_factory=set)

    def totals(self) -> dict[str, dict[str, float]]:
        import ray

        return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}

    @cached_property
    def growth(self) -> dict[str, int]:
        """The most CPUs and GPUs that the autoscaler may add, by the file that `ray up` leaves on the head."""
        file = Path.home() / "ray_bootstrap_config.yaml"
        config = yaml.safe_load(file.read_text()) if file.is_file() and not self.scratch else None
        kinds = (config or {}).get("available_node_types", {}).values()
        most = {
            name: sum(k.get("max_workers", 0) * k.get("resources", {}).get(name, 0) for k in kinds)
            for name in ("CPU", "GPU")
        }
        return {name: int(count) for name, count in most.items() if count}

    def share(self, workers: int | None, device: str | None, most_cpus: int) -> Share:
        """A GPU where there are or will be any. Otherwise as many CPUs as lets `workers` fit, or `most_cpus`."""
        totals = self.totals().values()
        if device == "gpu" or (device is None and any(node.get("GPU") for node in (*totals, self.growth))):
            return Share(1, 1)
        largest = int(max((node.get("CPU", 0) for node in totals), default=0))
        shares = (Share(cpus, 0) for cpus in range(largest if workers else min(largest, most_cpus), 1, -1))
        return next((share for share in shares if sum(map(share.fits, totals)) >= (workers or 1)), Share(1, 0))

    def capacity(self, share: Share) -> int:
        return sum(map(share.fits, self.totals().values()))

    @contextmanager
    def demand(self, share: Share, workers: int) -> Iterator[Callable[[], int]]:
        """Reserve room for workers. Yields a count of those that have it; the others make an autoscaler add nodes.

        Unlike `request_resources`, placement groups end with a driver that is killed, and so does the bill.
        """
        import ray
        from ray.util import placement_group, remove_placement_group

        bundle = {name: float(count) for name, count in (("CPU", share.cpus), ("GPU", share.gpus)) if count}
        groups = [placement_group([bundle]) for _ in range(workers)]
        try:
            yield lambda: sum(ray.util.placement_group_table(group).get("state") == "CREATED" for group in groups)
        finally:
            for group in groups:
                remove_placement_group(group)

    def patience(self, wait_minutes: float | None) -> float:
        """In seconds. A cluster without any workers is taken for one that autoscales, as KubeRay's does."""
        grows = self.growth or not self.capacity(Share(1, 0))
        return 60 * (
            (AUTOSCALING_WAIT_MINUTES if grows else FIXED_WAIT_MINUTES) if wait_minutes is None else wait_minutes
        )

    def wait_for(
        self, share: Share, least: int, most: int, wait_minutes: float | None, on_poll: Callable[[], None]
    ) -> int:
        """How many workers there is room for, once that is at least `least`."""
        began, patience, has_said = time.monotonic(), max(SETTLE_SECONDS, self.patience(wait_minutes)), False
        with self.demand(share, most) as placed:
            while (room := placed()) < most:
                waited = time.monotonic() - began
                if room >= least and waited > SETTLE_SECONDS:
                    break
                if waited > patience or (self.scratch and self.capacity(share) < least):
                    raise self.shortage(share, least, room)
                if waited > 5 and not has_said:
                    has_said = True
                    note(f"Waiting for room for {least} workers with {share} each; there is room for {room}.")
                on_poll()
                time.sleep(0.1)
        return room

    def shortage(self, share: Share, workers: int, room: int) -> UserError:
        place = "this machine" if self.scratch else "the cluster"
        return UserError(
            f"The job needs {workers} workers with {share} each, and {place} "
            f"has room for {room}. Lower --workers, free or add nodes, or wait longer with --set wait_minutes=N."
        )

    def check(self, files: Sequence[Location]) -> None:
        """Make sure that each node not seen before runs the same software as this one, and sees these files."""
        import ray
        from ray.exceptions import RayError

        new = [node for node, has in self.totals().items() if has.get("CPU") and node not in self._checked]
        if self.scratch or not new:
            return
        probe, urls = _probe(), [file.url for file in files]
        task: Any = ray.remote(num_cpus=0, max_retries=2, max_calls=1)(probe)
        calls = {node: task.options(label_selector={"ray.io/node-id": node}).remote(urls) for node in new}
        deadline, (ours, _) = time.monotonic() + CHECK_SECONDS, probe([])
        for node, call in calls.items():
            name = f"Node {next(n['NodeManagerAddress'] for n in ray.nodes() if n['NodeID'] == node)} ({node[:8]})"
            while node in self.totals() and not ray.wait([call], timeout=0.5)[0] and time.monotonic() < deadline:
                pass
            try:
                theirs, unseen = ray.get(call, timeout=1)
            except RayError as error:
                if node not in self.totals():  # it has just died
                    continue
                cause = "no answer" if isinstance(error, TimeoutError) else str(error).strip().splitlines()[-1]
                raise UserError(f"{name} failed its start-up check ({cause}). Mend or remove it.") from None
            if theirs != ours:
                raise UserError(f"{name} has {theirs}, and this one has {ours}. Install the same on every node.")
            if unseen:
                raise UserError(f"{name} cannot read {listed(unseen)}. Use an object store or a shared file system.")
            self._checked.add(node)


def _probe() -> Callable[[list[str]], tuple[str, list[str]]]:
    """A closure travels as code, so this runs even on a node without Labelmill."""

    def probe(urls: list[str]) -> tuple[str, list[str]]:
        import hashlib
        import importlib
        import importlib.metadata
        import pathlib

        try:
            folders = [
                importlib.import_module(f"labelmill.{name}").__path__[0]
                for name in ("jobs", "models", "pipeline", "storage")
            ]
            versions = {
                name: importlib.metadata.version(name).partition("+")[0] for name in ("labelmill", "torch", "timm")
            }
            location = importlib.import_module("labelmill.storage.location").Location
        except ImportError as error:
            return f"no working Labelmill ({error})", []
        code = b"".join(file.read_bytes() for folder in folders for file in sorted(pathlib.Path(folder).rglob("*.py")))
        software = ", ".join(f"{name} {version}" for name, version in versions.items())
        unseen = []
        for url in urls:
            try:
                unseen += [] if location(url).is_file() else [url]
            except OSError as error:
                unseen.append(f"{url} ({error})")
        return f"{software} (code {hashlib.sha256(code).hexdigest()[:8]})", unseen

    return probe
