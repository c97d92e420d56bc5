"""Reaching Ray: the cluster that the job was submitted to, or a private one that stays on loopback."""

import logging
import os
import secrets
import site
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..storage.errors import UserError
from .nodes import Nodes

LOOPBACK = "127.0.0.1"
_LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Ray on loopback on Linux too
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or, under `uv run`, Ray uploads the working directory
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": f"http://{LOOPBACK}:9",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def on_cluster() -> bool:
    """Whether the job was submitted to a cluster, or its caller has started Ray."""
    ray: Any = sys.modules.get("ray")
    return os.environ.get("RAY_ADDRESS", "local") != "local" or bool(ray and ray.is_initialized())


def local_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def local_gpus(device: str | None = None) -> int:
    import torch

    return 0 if device == "cpu" else torch.cuda.device_count()


def check_worker_count(workers: int | None) -> None:
    if workers is not None and workers < 1:
        raise UserError(f"--workers {workers} leaves nobody to do the work. Give 1 or more.")


@contextmanager
def connect(workers: int | None) -> Iterator[Nodes]:
    """Ray for the length of the block. A cluster that we did not start is left running."""
    ray: Any = sys.modules.get("ray")
    if ray and ray.is_initialized():
        yield Nodes(None)
    elif on_cluster():
        import ray

        try:
            ray.init(logging_level=logging.ERROR, log_to_driver=False)
        except ConnectionError as error:
            raise UserError(
                f"No Ray cluster answers at RAY_ADDRESS. Start it, or unset that variable. ({error})"
            ) from error
        try:
            yield Nodes(None)
        finally:
            ray.shutdown()
    else:
        with _private_cluster(workers or 1) as nodes:
            yield nodes


@contextmanager
def _private_cluster(workers: int) -> Iterator[Nodes]:
    with tempfile.TemporaryDirectory(prefix="labelmill-") as scratch, _environment(_LOCAL_ENVIRONMENT):
        import ray
        from ray._private import ray_constants

        # Ray reads these two on import, which the caller may have done already.
        ray_constants.ENABLE_RAY_CLUSTER = ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
        # Ray's daemons probe the clouds' metadata addresses unless their home holds this file.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # Ray keeps one for the life of the process
        real_home = {"env_vars": {"HOME": str(Path.home())}}
        try:
            with _environment({"HOME": scratch, "PYTHONUSERBASE": site.getuserbase()}), warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)
                ray.init(
                    address="local",
                    num_cpus=max(workers, local_cpus()),
                    object_store_memory=256 << 20,  # images never pass through it
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    runtime_env=real_home,
                )
            yield Nodes(Path(scratch))
        finally:
            ray.shutdown()


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
