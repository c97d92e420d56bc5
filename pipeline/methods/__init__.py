"""Training methods, one file each. A method's file is named after it and defines `losses`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .method import Method

# Each method with the metrics that it adds, which a run logs as null until its pool comes into use.
METHODS = {
    "unimatch-v2": ["loss_strong_1", "loss_strong_2", "kept", "confidence"],
    "fixmatch": ["loss_strong_1", "kept", "confidence"],
    "self-training": ["loss_stored", "kept", "confidence"],
    "supervised": [],
}


def load_method(name: str) -> "Method":
    return import_module(f".{name.replace('-', '_')}", __name__).losses
