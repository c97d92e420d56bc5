"""The strong changes of colour, made on the device. Images are (C, S, S), with values from 0 to 255."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

Operation = Callable[[Tensor, np.random.Generator], Tensor]


def recolour(image: Tensor, rng: np.random.Generator) -> Tensor:
    """Colour jitter, greyscale and blur. A pair's dates change apart, and keep the colours in which they differ."""
    dates = [_jittered(date, rng, may_be_grey=len(image) == 3) for date in image.split(3)]
    return torch.cat(dates) if len(dates) > 1 else dates[0]


def _jittered(image: Tensor, rng: np.random.Generator, may_be_grey: bool) -> Tensor:
    image = image.contiguous() / 255
    if rng.random() < 0.8:
        adjustments = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)
        amounts = [*rng.uniform(0.5, 1.5, 3).tolist(), rng.uniform(-0.25, 0.25)]
        for number in rng.permutation(4):
            image = adjustments[number](image, amounts[number])
    if may_be_grey and rng.random() < 0.2:
        image = TF.rgb_to_grayscale(image, 3)
    return (_blurred(image, rng) if rng.random() < 0.5 else image) * 255


def _blurred(image: Tensor, rng: np.random.Generator) -> Tensor:
    sigma = rng.uniform(0.1, 2.0)
    taps = 2 * math.ceil(3 * sigma) + 1
    return TF.gaussian_blur(TF.gaussian_blur(image, [taps, 1], [sigma]), [1, taps], [sigma])


def _stretched(image: Tensor, rng: np.random.Generator) -> Tensor:
    """Autocontrast. torchvision's would wait for the device."""
    low, high = image.amin((1, 2), keepdim=True), image.amax((1, 2), keepdim=True)
    return torch.where(high > low, ((image - low) * 255.0 / (high - low).clamp(min=1)).byte(), image)


def _shared(factor: Callable[[np.random.Generator], float]) -> list[Operation]:
    """The operations on 8 bits that RandAugment's descendants have in common."""
    enhancers = (TF.adjust_contrast, TF.adjust_brightness, TF.adjust_saturation, TF.adjust_sharpness)
    return [
        lambda image, rng: image,
        _stretched,
        lambda image, rng: TF.equalize(image),
        *(lambda image, rng, enhance=enhance: enhance(image, factor(rng)) for enhance in enhancers),
    ]


FIXMATCH: list[Operation] = [
    *_shared(lambda rng: rng.uniform(0.05, 0.95)),
    lambda image, rng: TF.posterize(image, int(rng.integers(4, 8))),
    lambda image, rng: TF.solarize(image, int(rng.integers(1, 256))),
]
AUGSEG: list[Operation] = [*FIXMATCH, _blurred, lambda image, rng: TF.adjust_hue(image, rng.uniform(-0.5, 0.5))]
PSECO: list[Operation] = [
    *_shared(lambda rng: 0.1 + 0.18 * int(rng.integers(1, 10))),
    lambda image, rng: TF.posterize(image, 4 - int(0.4 * rng.integers(1, 10))),
    lambda image, rng: TF.solarize(image, int(25.6 * rng.integers(1, 10))),
]


def applied(operations: list[Operation], count: int, image: Tensor, rng: np.random.Generator) -> Tensor:
    """So many of the operations, drawn with replacement, on a uint8 image."""
    image = image.contiguous()
    with torch.autocast(image.device.type, enabled=False):  # or white could round to 256, and wrap to black
        for number in rng.integers(len(operations), size=count):
            image = operations[number](image, rng)
    return image


def intensity_view(image: Tensor, rng: np.random.Generator) -> Tensor:
    """AugSeg's one to three operations, for each date."""
    dates = image.clamp(0, 255).byte().split(3)
    return torch.cat([applied(AUGSEG, int(rng.integers(1, 4)), date, rng) for date in dates]).to(image.dtype)
