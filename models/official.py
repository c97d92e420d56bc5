"""Checkpoints of the official UniMatch V2 code, read as Labelmill's weights. Nothing in them is executed."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .weights import ModelCard, WeightsError

_SIZES = {384: "small", 768: "base", 1024: "large", 1536: "giant"}
_CROP = 518
_UNUSED = re.compile(r"backbone\.mask_token|head\.scratch\.refinenet4\.resConfUnit1\..*")
_RENAMES: list[tuple[str, Any]] = [
    (r"^backbone\.", "encoder.vit."),
    (r"mlp\.w12\.", "mlp.fc1."),
    (r"mlp\.w3\.", "mlp.fc2."),
    (r"projects\.(\d)", r"reassemble.\1.0"),
    (r"resize_layers\.(\d)", r"reassemble.\1.1"),
    (r"scratch\.layer(\d)_rn", lambda found: f"reassemble.{int(found[1]) - 1}.2"),
    (r"scratch\.refinenet(\d)", lambda found: f"fuse.{int(found[1]) - 1}"),
    (r"resConfUnit1", "lateral"),
    (r"resConfUnit2", "refine"),
    (r"out_conv", "project"),
    (r"scratch\.output_conv\.0", "finish.0"),
    (r"scratch\.output_conv\.2", "classify"),
]
# Its best scores are NumPy scalars, under the module's name in NumPy 1 or 2.
_SCALAR: Any = np.float64().__reduce__()[0]
_HARMLESS = [
    *((_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i8")),
]


def read_official(path: Path) -> tuple[ModelCard, dict[str, Tensor]]:
    """Its teacher, where it has one. The file does not name its classes."""
    try:
        with torch.serialization.safe_globals(_HARMLESS):
            saved = torch.load(path, "cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise WeightsError("holds more than tensors and numbers, and is not loaded") from error
    except (RuntimeError, OSError, EOFError) as error:
        raise WeightsError(f"is not a whole PyTorch file ({str(error).splitlines()[0]})") from error
    try:
        role = "teacher" if "model_ema" in saved else "student"
        theirs = {
            name.removeprefix("module."): x for name, x in saved.get("model_ema", saved.get("model", saved)).items()
        }
        tensors = {_renamed(name): x for name, x in theirs.items() if not _UNUSED.fullmatch(name)}
        encoder = f"dinov2-{_SIZES[tensors['encoder.vit.cls_token'].shape[-1]]}"
        classes = [f"class_{number}" for number in range(len(tensors["head.classify.weight"]))]
    except (KeyError, AttributeError, TypeError) as error:
        raise WeightsError("is a PyTorch file, and not UniMatch V2's DINOv2 with DPT") from error
    return ModelCard("segmentation", encoder, classes, _CROP, role=role), tensors


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name
