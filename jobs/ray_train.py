"""Running the training loop on Ray Train's workers."""

import logging
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any

import ray.train
import torch
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.util.queue import Empty, Queue

from ..pipeline.hardware import Worker
from ..pipeline.plan import Event, Plan
from ..storage.errors import UserError
from .cluster import Capacity, Session


class _NoRendezvous(Backend):
    share_cuda_visible_devices = True


@dataclass
class _LocalConfig(TorchConfig):
    """torch's rendezvous server listens on every interface, so local workers meet through a file instead."""

    @property
    def backend_cls(self) -> Any:
        return _NoRendezvous


def fit(plan: Plan, session: Session, workers: int, share: Capacity, show: Callable[[Event], None]) -> None:
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    events = Queue(actor_options={"num_cpus": 0})
    # The run stores its own checkpoints, so Ray Train's folder holds nothing of value.
    storage = str(session.scratch) if session.scratch else _shared_folder(plan)
    trainer = TorchTrainer(
        _work,
        train_loop_config={"plan": plan, "events": events, "cpus": share.cpus, "scratch": session.scratch},
        torch_config=_LocalConfig() if session.scratch else TorchConfig(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=workers, use_gpu=bool(share.gpus), resources_per_worker={"CPU": share.cpus}
        ),
        run_config=ray.train.RunConfig(name=uuid.uuid4().hex, storage_path=storage),
    )
    finished: Future[Any] = Future()

    def run() -> None:
        try:
            finished.set_result(trainer.fit())
        except Exception as error:
            finished.set_exception(error)

    Thread(target=run, daemon=True).start()
    while not finished.done() or not events.empty():
        try:
            show(events.get(timeout=0.2))
        except Empty:
            continue
    failures = getattr(finished.exception(), "worker_failures", {})
    for failure in failures.values():
        cause = getattr(failure, "_base_exc", failure)
        if isinstance(cause, UserError | OSError):
            raise cause
    finished.result()


def _shared_folder(plan: Plan) -> str:
    return (plan.run / "ray").url


def _work(job: dict[str, Any]) -> None:
    from ..pipeline.loop import Training  # here, which spares the driver and the controller importing timm

    context, device = ray.train.get_context(), get_device()
    worker = Worker(device, job["cpus"], context.get_world_rank(), context.get_world_size())
    torch.set_num_threads(worker.cpus)
    if job["scratch"]:
        backend, meeting = "nccl" if worker.is_gpu else "gloo", Path(job["scratch"], "rendezvous").as_uri()
        torch.distributed.init_process_group(backend, meeting, world_size=worker.count, rank=worker.rank)
    Training(job["plan"], worker, job["events"].put).run()
