"""Three sound models, and one small model for each cause."""

import lightning as L
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from tests.compare import noise

WORDS, IGNORED = 40, -100
_generator = torch.Generator().manual_seed(0)
IMAGES = TensorDataset(noise(0, 96, 1, 8, 8), torch.randint(4, (96,), generator=_generator))
_tokens = torch.randint(WORDS, (96, 12), generator=_generator)
_lengths = torch.randint(1, 13, (96, 1), generator=_generator)
TEXT = TensorDataset(_tokens, (_tokens // 4).masked_fill(torch.arange(12) >= _lengths, IGNORED))


class Convolutional(L.LightningModule):
    data, rate = IMAGES, 0.1

    def __init__(self, between=None):
        super().__init__()
        self.conv, self.between = nn.Conv2d(1, 8, 3), between or nn.GroupNorm(2, 8)
        self.head = nn.Linear(8 * 6 * 6, 4)

    def forward(self, images):
        return self.head(self.between(self.conv(images)).tanh().flatten(1))

    def training_step(self, batch):
        loss = functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)


class Transformer(L.LightningModule):
    data = TEXT

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True)
        self.net = nn.Sequential(nn.Embedding(WORDS, 32), layer, nn.Linear(32, 10))

    def training_step(self, batch, batch_idx):
        loss = functional.cross_entropy(self.net(batch[0]).flatten(0, 1), batch[1].flatten())
        return {"loss": loss, "num_items": (batch[1] != IGNORED).sum()}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Sparse(Transformer):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(WORDS, 16, sparse=True), nn.Linear(16, 10))


class Normalised(Convolutional):
    def __init__(self):
        super().__init__(nn.BatchNorm2d(8))


class Dropping(Convolutional):
    def __init__(self):
        super().__init__(nn.Dropout(0.2))


class Noisy(Convolutional):
    def forward(self, images):
        return super().forward(images + torch.randn_like(images))


class Summed(Sparse):
    def training_step(self, batch):
        logits = self.net(batch[0]).flatten(0, 1)
        return functional.cross_entropy(logits, batch[1].flatten(), reduction="sum") / 100


class Uncounted(Transformer):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx)["loss"]


class Miscounted(Transformer):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) | {"num_items": len(batch[0])}


class ScaledRate(Convolutional):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate * self.trainer.world_size)


class SeededByWorld(Convolutional):
    def __init__(self):
        torch.manual_seed(dist.get_world_size())
        super().__init__()


class Overflowing(Convolutional):
    """A rank's gradient is that of a mean over fewer samples, and so overflows sooner."""

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        if batch_idx == 2:
            logits.register_hook(lambda g: (g * 2**20).half().float() / 2**20)
        return functional.cross_entropy(logits, batch[1])


class Everything(Summed):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.Sequential(nn.BatchNorm1d(12), nn.Dropout(0.1)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1 / self.trainer.world_size)


class Contrastive(Convolutional):
    """Each sample's loss depends on the others in its batch, which is none of the known causes."""

    def training_step(self, batch):
        logits = self(batch[0])
        return functional.cross_entropy(logits @ logits.T, torch.arange(len(logits)))


class WrongGradient(Convolutional):
    """With layers that are there but at rest, and so must not be blamed."""

    def __init__(self):
        super().__init__(nn.Sequential(nn.BatchNorm2d(8), nn.Dropout(0.5)).eval())
        self.head.weight.register_hook(lambda gradient: gradient * dist.get_world_size())


class Manual(Dropping):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(loss := super().training_step(batch))
        self.optimizers().step()
        return loss
