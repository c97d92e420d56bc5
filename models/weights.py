"""Weight files: safetensors that carry all that is needed to use them."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from .catalog import ENCODERS, Architecture

if TYPE_CHECKING:
    from torch import Tensor

VERSION = 1


class WeightsError(ValueError):
    """A file that is not the weights it should be. The message reads on from the file's name."""


@dataclass(frozen=True)
class ModelCard:
    """What a network is, how images are prepared for it, and where its weights came from."""

    task: str
    encoder: str
    classes: list[str]
    crop: int
    inference: str = "auto"
    probe: bool = False  # whether a linear classifier on the last layer adds to the head
    head: str = "dpt"
    stride: int = 16  # of the encoder's last map, under DeepLabV3+
    channels: int = 3  # of an image: 1 for a slice, and 6 for a pair
    represents: bool = False  # whether it has U2PL's representation head
    proposals: int = 1000  # that a detector looks at
    timm: dict[str, Any] | None = None  # the architecture of an encoder that is not built in
    role: str = "student"
    step: int = 0
    score: float | None = None  # on the run's validation set

    @property
    def architecture(self) -> Architecture:
        return Architecture(**self.timm) if self.timm else ENCODERS[self.encoder]


def save_tensors(path: Path, kind: str, tensors: "Mapping[str, Tensor]", fields: dict[str, Any]) -> None:
    from safetensors.torch import save_file

    # Copies, because training keeps its parameters as views of one buffer, which safetensors refuses.
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(plain, path, {"labelmill": json.dumps({"format": f"labelmill-{kind}", "version": VERSION} | fields)})
    except SafetensorError as error:
        number = re.search(r"os error (\d+)", str(error))
        raise OSError(int(number[1]) if number else 0, str(error)) from error
    path.chmod(mode)  # safetensors makes the file private, whatever the umask


def read_fields(path: Path, kind: str) -> dict[str, Any]:
    """The description in a file's header. Needs no torch."""
    try:
        with safe_open(path, "numpy") as file:
            fields = json.loads((file.metadata() or {}).get("labelmill", "{}"))
    except (SafetensorError, ValueError) as error:
        raise WeightsError(f"is not a whole safetensors file ({error})") from error
    if fields.pop("format", None) != f"labelmill-{kind}":
        raise WeightsError(f"is not a Labelmill {kind} file")
    if (version := fields.pop("version")) > VERSION:
        raise WeightsError(f"has format version {version}, which needs a newer Labelmill")
    return fields


def save_weights(path: Path, card: ModelCard, tensors: "Mapping[str, Tensor]") -> None:
    save_tensors(path, "weights", tensors, asdict(card))


def read_card(path: Path) -> ModelCard:
    return _official(path)[0] if _is_zip(path) else ModelCard(**read_fields(path, "weights"))


def read_weights(path: Path) -> "dict[str, Tensor]":
    from safetensors.torch import load_file

    return _official(path)[1] if _is_zip(path) else load_file(path)


def _is_zip(path: Path) -> bool:
    """As `torch.save` writes."""
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def _official(path: Path) -> "tuple[ModelCard, dict[str, Tensor]]":
    from .official import read_official

    return read_official(path)
