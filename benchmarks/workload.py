"""A small language model on real text, trained by Lightning's Trainer."""

from pydoc_data.topics import topics

import lightning as L
import torch
from greenlet import greenlet
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.harness import take_turns
from lightning_rtx.testing._cards import trainer_shape

LAYERS, WIDTH, TOKENS = 6, 384, 128
WARM_UP = 4  # DDP rebuilds its buckets, and PowerSGD starts after two steps


class Transformer(L.LightningModule):
    def __init__(self, layers=LAYERS, width=WIDTH):
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.zeros(TOKENS, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 6, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def training_step(self, batch):
        return self.loss(batch)

    def loss(self, batch):
        tokens = batch.shape[1] - 1
        mask = nn.Transformer.generate_square_subsequent_mask(tokens, self.device)
        hidden = self.embedding(batch[:, :-1]) + self.positions[:tokens]
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), batch[:, 1:].flatten())

    def configure_optimizers(self):
        return torch.optim.AdamW(
            [p for p in self.parameters() if p.requires_grad], 3e-4, fused=True
        )


def loader(batch_size=1, tokens=TOKENS):
    text = torch.tensor(list("".join(topics.values()).encode()))
    return DataLoader(text.unfold(0, tokens + 1, tokens), batch_size, drop_last=True)


class Training(L.Callback):
    """A `Trainer.fit` that runs one step for each call, so that several can take turns."""

    warm_up, steps = WARM_UP, 1
    """`steps` is the number that a call runs."""

    def __init__(
        self,
        make_strategy,
        options,
        make_module=Transformer,
        batch_size=1,
        tokens=TOKENS,
        **trainer_kwargs,
    ):
        self._loader, self._step = loader(batch_size, tokens), 0
        self._make_strategy, self._device = make_strategy, options.device
        self._make_module, self._trainer_kwargs = make_module, trainer_kwargs
        self._fit = greenlet(self._run)

    def __call__(self):
        for _ in range(self.steps):
            self._fit.switch()
        if session := getattr(self.trainer.strategy, "_latest_session", None):
            session._models.store.wait()  # or weights would travel in another contender's time

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step >= self.warm_up and trainer.global_step != self._step:
            self._step = trainer.global_step
            self._fit.parent.switch()

    def finish(self):
        if self._fit:
            self.trainer.should_stop = True
            self._fit.switch()

    def _run(self):
        torch.manual_seed(0)
        self.trainer = L.Trainer(
            strategy=self._make_strategy(),
            accelerator=self._device,
            max_epochs=-1,
            callbacks=[self],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **trainer_shape() | self._trainer_kwargs,
        )
        self.trainer.fit(self._make_module(), self._loader)


def race(trainings, options, steps=1, *, finishes=True):
    """Each training's median time for a step, over turns of so many `steps`."""
    for training in trainings.values():
        training.steps = steps
    times = {name: seconds / steps for name, seconds in take_turns(trainings, options).items()}
    for training in trainings.values() if finishes else ():
        training.finish()
    return times
