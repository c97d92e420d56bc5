"""Which encoders and heads there are. The built-in ones are described without importing torch."""

import json
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

HEADS = ("dpt", "deeplabv3plus", "unet")
WEIGHTS_FILE = "model.safetensors"


class Architecture(NamedTuple):
    """All that is needed to build an encoder. A weights file carries it."""

    family: Literal["dinov2", "unet", "vit", "staged"]  # the last two are any of timm's, of one scale or of several
    timm_name: str = ""
    arguments: dict[str, Any] = {}  # that change timm's definition
    is_pretrained: bool = True
    patch: int = 1  # an image's sides are a multiple of this
    is_fixed: bool = False  # whether it takes only images of the crop's size
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)


ENCODERS = {
    **{
        f"dinov2-{size}": Architecture("dinov2", f"vit_{size}_patch14_dinov2.lvd142m", patch=14)
        for size in ("small", "base", "large", "giant")
    },
    "unet": Architecture("unet", is_pretrained=False, patch=16, mean=(0, 0, 0), std=(1, 1, 1)),
    # For trying a pipeline out in seconds, with no download.
    "tiny-untrained": Architecture(
        "dinov2",
        "vit_small_patch14_dinov2",
        {"embed_dim": 32, "depth": 4, "num_heads": 2, "init_values": 1.0},
        False,
        14,
    ),
}


def find_architecture(name: str) -> Architecture:
    """By a built-in name, a timm name, or the folder that timm saved a model to. Raises ValueError."""
    if name in ENCODERS:
        return ENCODERS[name]
    if not is_folder(name):
        return _of_timm(name, "{}", "{}")
    try:
        saved = json.loads(Path(name, "config.json").read_bytes())
        Path(name, WEIGHTS_FILE).stat()
        return _of_timm(
            saved["architecture"], *(json.dumps(saved.get(k, {})) for k in ("model_args", "pretrained_cfg"))
        )
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"a folder needs timm's config.json and {WEIGHTS_FILE} ({error!r})") from error


def is_folder(name: str) -> bool:
    return "/" in name or (name not in ENCODERS and Path(name, "config.json").is_file())


def fetch_pretrained(name: str) -> str | None:
    """The path of the encoder's pretrained weights: in its folder, or in the hub's cache, which downloads them once."""
    from huggingface_hub import hf_hub_download

    if is_folder(name):
        return str(Path(name, WEIGHTS_FILE).resolve())
    own = find_architecture(name)
    return hf_hub_download(f"timm/{own.timm_name}", WEIGHTS_FILE) if own.is_pretrained else None


@cache
def _of_timm(name: str, arguments: str, preprocessing: str) -> Architecture:
    from .timm_encoder import describe

    return describe(name, json.loads(arguments), json.loads(preprocessing))
