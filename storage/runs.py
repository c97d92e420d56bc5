"""A run at rest: what defines it, how far it has come, and where its files lie."""

from typing import Any

import xxhash
from pydantic import BaseModel

from .dataset import Dataset
from .documents import Document
from .location import Location

BEST = "best.safetensors"
LAST = "last.safetensors"
BASELINE = "baseline"  # a run inside the run
PRETRAINED = "pretrained.safetensors"  # on a cluster, the encoder's first weights until the first checkpoint


class Pin(BaseModel):
    """A data set as a job found it."""

    location: str
    generation: int
    images: int
    fingerprint: str

    @staticmethod
    def of(dataset: Dataset) -> "Pin":
        fields = dataset.manifest.model_dump(include={"generation", "images", "fingerprint"})
        return Pin(location=dataset.location.url, **fields)

    def __str__(self) -> str:
        return f"{self.images} images with fingerprint {self.fingerprint}"


class RunRecord(Document):
    FILE = "run.json"
    FORMAT = "labelmill-run"

    task: str
    classes: list[str]
    shares: list[float]  # of each class, among the labels
    config: dict[str, Any]
    labeled: Pin
    unlabeled: list[Pin]
    val: Pin | None
    is_held_out: bool = True  # unless the validation set holds all of a data set that is trained on
    teacher: str | None = None  # the digest of a frozen teacher's weights
    init: str | None = None  # and of those that the run started from

    def inputs(self) -> dict[str, Any]:
        """What a rerun must match. A data set may move, but not change."""
        pools = [str(pool) for pool in self.unlabeled]
        return {
            "--labeled": str(self.labeled),
            "--unlabeled": pools,
            "--val": self.val and str(self.val),
            "the digest of --teacher": self.teacher,
            "the digest of --init": self.init,
            "classes": self.classes,
        }


class Checkpoint(BaseModel):
    step: int
    digest: str

    @property
    def file(self) -> str:
        return f"checkpoints/{self.step:09d}.safetensors"


class Score(BaseModel):
    step: int
    role: str  # student or teacher
    score: float  # the main one
    scores: dict[str, float] = {}  # all of them


class RunState(Document):
    """Written after all else that a checkpoint stores, so it commits them."""

    FILE = "state.json"
    FORMAT = "labelmill-run-state"

    step: int = 0
    checkpoints: list[Checkpoint] = []  # oldest first
    precision: str | None = None
    compiled: bool | None = None
    best: Score | None = None
    latest: list[Score] = []  # the last validation, best model first
    reference: str | None = None  # the digest of the weights that the stored reference describes
    seconds: float = 0
    device_seconds: float = 0  # the same, summed over the workers
    start_seconds: float = 0  # from the workers being up to their first step's end, at the latest start
    labeled_seen: int = 0
    unlabeled_seen: int = 0
    skipped: dict[str, str] = {}


class Rounds(Document):
    """Offline self-training: a run for each round, and the labels between them."""

    FILE = "rounds.json"
    FORMAT = "labelmill-rounds"

    task: str
    defining: dict[str, Any]
    rounds: int

    @staticmethod
    def run(number: int) -> str:
        return f"round-{number}/run"


def snapshot_file(step: int) -> str:
    return f"snapshots/{step:09d}.safetensors"


def file_digest(file: Location) -> str:
    digest = xxhash.xxh3_128()
    for block in file.blocks():
        digest.update(block)
    return digest.hexdigest()
