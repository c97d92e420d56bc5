"""A sweep at rest: a run for each pool size and seed, and the subsets that they train on."""

from typing import Any

from .documents import Document


class SweepRecord(Document):
    FILE = "sweep.json"
    FORMAT = "labelmill-sweep"

    task: str
    defining: dict[str, Any]
    sizes: list[int]  # ascending, from 0 for labels alone
    seeds: list[int]

    @staticmethod
    def folder(size: int, seed: int) -> str:
        return f"size-{size}/seed-{seed}"
