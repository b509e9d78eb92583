"""The small language model that a `Job` trains by default."""

import torch
from torch import nn

WORDS, WIDTH, TOKENS = 37, 36, 5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gain = nn.LayerNorm(WIDTH), nn.Parameter(torch.tensor(0.5))
        self.up, self.down = nn.Linear(WIDTH, 67), nn.Linear(67, WIDTH)

    def forward(self, hidden):
        return hidden + self.gain * self.down(self.up(self.norm(hidden)).tanh())


class Net(nn.Module):
    """With tied weights, scalars, a leading dimension of 1, and sizes that no degree divides."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.positions = nn.Parameter(torch.randn(1, TOKENS, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, skipped=None):
        hidden = self.embedding(tokens) + self.positions
        for index, block in enumerate(self.blocks):
            hidden = hidden if index == skipped else block(hidden)
        return self.head(hidden) / WIDTH


def random_tokens(index, rank):
    generator = torch.Generator().manual_seed(100 * index + rank)
    return torch.randint(WORDS, (3, TOKENS), generator=generator)


def plain_loss(net, tokens, index, rank):
    return nn.functional.cross_entropy(net(tokens).float().flatten(0, 1), tokens.flip(1).flatten())
