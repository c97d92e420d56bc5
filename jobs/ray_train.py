"""Running the training loop on Ray Train's workers, through failures and changes in the cluster's size."""

import logging
import tempfile
import time
import uuid
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any

import ray.train
import torch
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from ..pipeline.hardware import Worker
from ..pipeline.plan import Event, Plan
from ..storage.errors import UserError
from ..storage.location import Location
from ..storage.runs import RunState
from .console import note, warn
from .nodes import Nodes, Share
from .watching import Watcher

MOST_FAILURES = 4  # in a row, with no new checkpoint between them
REGROW_SECONDS = 60  # a group runs for at least this long before it is restarted to take in more workers


class _NoRendezvous(Backend):
    share_cuda_visible_devices = True


@dataclass
class _LocalConfig(TorchConfig):
    """torch's rendezvous server listens on every interface, so local workers meet through a file instead."""

    @property
    def backend_cls(self) -> Any:
        return _NoRendezvous


def _mailbox() -> Any:
    class Mailbox:  # defined here, it travels as code, and its process imports nothing
        def __init__(self) -> None:
            self.events: list[Any] = []
            self.stop = False

        def post(self, event: Any) -> bool:
            self.events.append(event)
            return self.stop

        def collect(self, stop: bool) -> list[Any]:
            self.stop, events, self.events = stop, self.events, []
            return events

    beside_driver = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # a worker's node may be taken away
    return ray.remote(num_cpus=0, label_selector=beside_driver)(Mailbox).remote()


def train_on(nodes: Nodes, plan: Plan, workers: int | None, files: list[Location], watcher: Watcher) -> None:
    """Start on all the workers asked for. After a loss go on with those that are left, and grow back when possible."""
    config = plan.config
    share, groups = nodes.share(workers or 1, config.device, 1), config.least_slots // config.group
    wanted = workers or (min(groups, max(1, nodes.capacity(share), nodes.growth.get("GPU", 0))) if share.gpus else 1)
    needed, failures, saved = workers or 1, 0, -1
    while not watcher.is_stopping:
        count = nodes.wait_for(share, needed, wanted, config.wait_minutes, watcher.poll)
        nodes.check(files)
        failure = _Attempt(nodes, plan, count, share).watch(watcher, missing=wanted - count)
        step, needed = (RunState.find(plan.run) or RunState()).step, 1
        if failure is None and step == config.steps:
            return
        failures, saved = (failure is not None) + (failures if step == saved else 0), step
        if failure is not None:
            reason = _cause(failure)
            if failures >= MOST_FAILURES:
                raise UserError(
                    f"Training failed {failures} times without getting past step {step}: {reason}"
                ) from failure
            warn(f"Training goes back to step {step}, after this failure: {reason}")


def _cause(failure: BaseException) -> str:
    """One line on why the workers failed. Raises what another try would not mend."""
    causes = [getattr(cause, "_base_exc", cause) for cause in getattr(failure, "worker_failures", {}).values()]
    for cause in causes:
        if isinstance(cause, UserError | OSError | torch.OutOfMemoryError):
            raise cause
    first = next((cause for cause in causes if not isinstance(cause, RuntimeError)), causes[0] if causes else failure)
    return f"{type(first).__name__}: {str(first).strip().partition(chr(10))[0]}"


class _Attempt:
    """One group of workers, from its start to its end."""

    def __init__(self, nodes: Nodes, plan: Plan, workers: int, share: Share) -> None:
        logging.getLogger("ray.train").setLevel(logging.ERROR)
        self._nodes, self._share, self._mailbox = nodes, share, _mailbox()
        self._finished: Future[Any] = Future()
        self._storage = (
            tempfile.TemporaryDirectory()
        )  # the run keeps its own checkpoints, so nothing of value goes here
        meeting = nodes.scratch and (nodes.scratch / uuid.uuid4().hex)
        self._trainer = TorchTrainer(
            _work,
            train_loop_config={"plan": plan, "mailbox": self._mailbox, "cpus": share.cpus, "meeting": meeting},
            torch_config=_LocalConfig() if meeting else TorchConfig(),
            scaling_config=ray.train.ScalingConfig(
                num_workers=workers, use_gpu=bool(share.gpus), resources_per_worker={"CPU": share.cpus}
            ),
            run_config=ray.train.RunConfig(
                name=uuid.uuid4().hex,
                storage_path=self._storage.name,
                # Ray would wait for ever for a node that is gone. `train_on` counts what is left instead.
                failure_config=ray.train.FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
            ),
        )

    def watch(self, watcher: Watcher, missing: int) -> BaseException | None:
        """Pass events on until the workers end. Stop them early once there is room for some of the `missing` ones."""
        Thread(target=self._fit, daemon=True).start()
        began, placed, grows, is_last = time.monotonic(), None, False, False
        with ExitStack() as stack:
            stack.callback(ray.kill, self._mailbox)  # which ends rank 0 at its next step, if we are leaving early
            while not is_last:
                time.sleep(0.1)
                is_last = self._finished.done()
                if placed and not grows and time.monotonic() - began > REGROW_SECONDS and placed():
                    grows = True
                    note("The cluster has grown. Saving, to go on with more workers.")
                for event in ray.get(self._mailbox.collect.remote(grows or watcher.is_stopping)):
                    watcher.show(Event(*event))
                    if missing and not placed:  # not before, or it would compete with the workers themselves
                        placed = stack.enter_context(self._nodes.demand(self._share, missing))
        return self._finished.exception()

    def _fit(self) -> None:
        try:
            self._finished.set_result(self._trainer.fit())
        except Exception as error:
            self._finished.set_exception(error)


def _work(job: dict[str, Any]) -> None:
    from ..pipeline.loop import Training  # here, which spares the driver and the controller importing timm

    context = ray.train.get_context()
    torch.set_num_threads(job["cpus"])
    worker = Worker(get_device(), context.get_world_rank(), context.get_world_size())
    if job["meeting"]:
        backend, meeting = "nccl" if worker.is_gpu else "gloo", Path(job["meeting"]).as_uri()
        torch.distributed.init_process_group(backend, meeting, world_size=worker.count, rank=worker.rank)
    mailbox = job["mailbox"]
    Training(job["plan"], worker, lambda event: ray.get(mailbox.post.remote(tuple(event)))).run()
