"""A small language model on real text, trained by Lightning's Trainer."""

import time
from itertools import pairwise
from pydoc_data.topics import topics

import lightning as L
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

LAYERS, WIDTH, TOKENS = 6, 384, 128
WARM_UP = 4  # DDP rebuilds its buckets, and PowerSGD starts after two steps


class Transformer(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(TOKENS, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 6, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def training_step(self, batch):
        mask = nn.Transformer.generate_square_subsequent_mask(TOKENS, self.device)
        hidden = self.embedding(batch[:, :-1]) + self.positions
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), batch[:, 1:].flatten())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 3e-4, fused=True)


class _Stopwatch(L.Callback):
    def __init__(self):
        self.marks = []

    def on_train_batch_end(self, *_):
        self.marks.append(time.perf_counter())


def train(strategy, steps=6, callbacks=(), **trainer_kwargs):
    """The whole time of each step after the warm-up."""
    text = torch.tensor(list("".join(topics.values()).encode()))
    torch.manual_seed(0)
    stopwatch = _Stopwatch()
    trainer = L.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=dist.get_world_size(),
        max_steps=WARM_UP + steps,
        callbacks=[stopwatch, *callbacks],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **trainer_kwargs,
    )
    trainer.fit(Transformer(), DataLoader(text.unfold(0, TOKENS + 1, TOKENS)))
    return [end - start for start, end in pairwise(stopwatch.marks[WARM_UP - 1 :])]
