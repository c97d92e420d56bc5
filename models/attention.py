"""Self-attention, with the kernel that suits the device."""

import torch
from timm.layers.attention import Attention as TimmAttention
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

BLOCK_SCORES = 1 << 21  # computed at a time, so that they stay in a CPU's cache


class Attention(nn.Module):
    """Stands in for timm's, with the same weights under the same names."""

    def __init__(self, original: TimmAttention) -> None:
        super().__init__()
        self.qkv, self.proj, self.heads = original.qkv, original.proj, original.num_heads

    def forward(self, tokens: Tensor, **_: object) -> Tensor:
        query, key, value = self.qkv(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if query.is_cpu and query.dtype == torch.bfloat16:
            mixed = blocked_attention(query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1)).view(query.shape)
        else:
            mixed = F.scaled_dot_product_attention(query, key, value)
        return self.proj(mixed.transpose(1, 2).flatten(2))


def blocked_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """(heads, N, d) by plain products, which a CPU runs in bf16 at over twice the rate of torch's fused kernel."""
    tokens = query.shape[1]
    query = query * query.shape[2] ** -0.5
    key = key - key.detach().mean(1, keepdim=True)  # the softmax is the same, and smaller scores lose less to rounding
    if tokens**2 <= BLOCK_SCORES:
        blocks = zip(*(x.split(BLOCK_SCORES // tokens**2) for x in (query, key, value)), strict=True)
        return torch.cat([_attend(*block) for block in blocks])
    # Long sequences go by rows, whose weights are computed again for the gradient: kept, they would fill the memory.
    heads = zip(query, key, value, strict=True)
    blocks = [(rows, k, v) for q, k, v in heads for rows in q.split(max(64, BLOCK_SCORES // tokens))]
    pieces = [
        checkpoint(_attend, *block, use_reentrant=False) if query.requires_grad else _attend(*block) for block in blocks
    ]
    return torch.cat(pieces).view(query.shape)  # type: ignore


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return (query @ key.mT).softmax(-1) @ value
