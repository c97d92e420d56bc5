"""A job as units of work, such as shards, and the process that does them one after another."""

import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from ..storage.errors import DamagedError, UserError
from ..storage.location import Location

if TYPE_CHECKING:
    from ..pipeline.config import Config

U = TypeVar("U")
TRIES = 3
CPUS_PER_NETWORK = 4  # more threads than this add little to one image, so a larger machine runs several networks


class SetAside(NamedTuple):
    """The outcome of a unit that failed on every try."""

    reason: str


@dataclass
class Work(Generic[U]):
    title: str
    make: Callable[[], Callable[[Any], Any]]  # builds a worker, once in each process
    units: Sequence[U]
    size: Callable[[U], int]  # in images
    files: Sequence[Location]  # that every node must see
    load: Callable[[U], Any] = lambda unit: unit  # what the worker is called with, made only when its turn comes
    name: Callable[[U], str] | None = None  # for a message, where the reason for a failure may not say
    noun: str = "shards"
    # The settings of a worker that runs a network. It takes two units at once, and reports through `on_progress`.
    network: "Config | None" = None


class Host:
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
