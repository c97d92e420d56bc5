"""Cross-entropy between small logits and full-size targets. The resize, the loss and its gradient are one pass."""

from collections.abc import Callable
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

from .bands import Band, bands, probabilities, softmax

LEAST_PROBABILITY = 1e-37  # bounds the loss that is reported, and not its gradient


def cross_entropy(logits: Tensor, target: Tensor, weights: Tensor, compiled: bool = False) -> Tensor:
    """The sum of `weights` times the loss. They and `target` are (B, S, S); an ignored pixel has the weight 0."""
    is_one_band = next(bands(logits, target.shape[1:])).blend is None  # each shape of band would be compiled anew
    kernel = _compiled_kernel() if compiled and is_one_band else _loss_and_gradient
    return cast(Tensor, _Fused.apply(logits, target, weights.float(), kernel))


@torch.no_grad()
def pixel_losses(logits: Tensor, target: Tensor) -> Tensor:
    """(B, S, S), without a gradient. The values at ignored pixels mean nothing."""
    own = [band.gather(1, _index(target[:, rows], band)) for rows, band in probabilities(logits, target.shape[1:])]
    return -torch.cat(own, dim=2)[:, 0].clamp(min=LEAST_PROBABILITY).log()


def _index(target: Tensor, band: Tensor) -> Tensor:
    return target.clamp(max=band.shape[1] - 1).long()[:, None]


def _loss_and_gradient(band: Band, source_rows: Tensor, target: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    full, pull_back = torch.func.vjp(band.of, source_rows)  # type: ignore
    shares, weights = softmax(full), weights[:, None]
    index = _index(target, shares)
    own = shares.gather(1, index)
    gradient = shares.scatter_(1, index, own - 1).mul_(weights)
    return -(own.clamp(min=LEAST_PROBABILITY).log() * weights).sum(), pull_back(gradient.movedim(1, -1))[0]


@cache
def _compiled_kernel() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_loss_and_gradient, dynamic=False)


class _Fused(torch.autograd.Function):
    """Makes the gradient while each band is at hand, so that no full-size logits are kept or made twice."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, weights: Tensor, kernel: Callable[..., Any]) -> Tensor:
        ctx.gradient, losses = torch.zeros_like(logits, dtype=torch.float32), []
        for band in bands(logits, target.shape[1:]):
            source_rows = logits[:, :, band.source].detach().float()
            loss, gradient = kernel(band, source_rows, target[:, band.rows], weights[:, band.rows])
            ctx.gradient[:, :, band.source] += gradient
            losses.append(loss)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.gradient * gradients[0], None, None, None
