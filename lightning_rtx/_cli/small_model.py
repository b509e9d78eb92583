"""The language model that `doctor --train` trains, on the bytes of Python's reference text.

It has no embedding lookup and no fused attention, whose backward passes on a card do not repeat bit
for bit.
"""

from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

_BYTES, _HEADS = 256, 4


def text(tokens: int) -> Tensor:
    """Give rows of `tokens` inputs, each with one more byte to predict."""
    return torch.tensor(list("".join(topics.values()).encode())).unfold(0, tokens + 1, tokens)


class Block(nn.Module):
    """A transformer's layer with causal attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *wide)

    def forward(self, hidden: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(hidden)).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        mask = hidden.new_full((hidden.shape[1],) * 2, -torch.inf).triu(1)
        attended = (q @ k.mT / q.shape[-1] ** 0.5 + mask).softmax(-1) @ v
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class SmallModel(nn.Module):
    """Its forward takes rows of `text`, and gives the loss."""

    def __init__(self, layers: int, width: int, tokens: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(_BYTES, width) * 0.1)
        self.positions = nn.Parameter(torch.randn(tokens, width) * 0.1)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, _BYTES))

    def forward(self, rows: Tensor) -> Tensor:
        inputs = (rows[:, :-1, None] == torch.arange(_BYTES, device=rows.device)).float()
        logits = self.head(self.blocks(inputs @ self.embedding + self.positions))
        return nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
