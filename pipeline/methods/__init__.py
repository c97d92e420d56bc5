"""Training methods, one file each. A method's file is named after it and defines `losses`."""

from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from ...storage.tasks import KINDS

if TYPE_CHECKING:
    from .method import Method


class Traits(NamedTuple):
    losses: tuple[str, ...]  # that it adds, which a run logs as null until its pool comes into use
    tasks: tuple[str, ...]
    represents: bool = False  # whether the network needs a representation head

    @property
    def metrics(self) -> list[str]:
        return [*(f"loss_{name}" for name in self.losses), "kept", "confidence"] if self.losses else []


_MASKS = tuple(task for task, kind in KINDS.items() if kind.has_masks)
METHODS = {
    "unimatch-v2": Traits(("strong_1", "strong_2"), (*_MASKS, "classification")),
    "unimatch-v1": Traits(("strong_1", "strong_2", "perturbed"), (*_MASKS, "classification")),
    "fixmatch": Traits(("strong_1",), (*_MASKS, "classification")),
    "u2pl": Traits(("reliable", "contrast"), _MASKS, represents=True),
    "augseg": Traits(("strong_1",), _MASKS),
    "pseco": Traits(("view_1", "view_2"), ("detection",)),
    "self-training": Traits(("stored",), tuple(KINDS)),
    "supervised": Traits((), tuple(KINDS)),
}


def load_method(name: str) -> "Method":
    return import_module(f".{name.replace('-', '_')}", __name__).losses
