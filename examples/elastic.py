"""A run that keeps its global batch and its place in the data while machines come and go.

Start this on each machine, at any time, with a checkpoint folder that all of them share. HOST is
the first machine, which must stay up.

    TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --nnodes=1:2 --nproc-per-node=1 \\
        --max-restarts=3 --rdzv-backend=c10d --rdzv-endpoint=HOST:29400 --rdzv-id=digits \\
        examples/elastic.py checkpoints/

`python examples/elastic.py checkpoints/` trains alone. Stop it, and go on with any number of ranks.
"""

import argparse
import os

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_rtx as rtx


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))

    def training_step(self, batch):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches  # the same on any number of ranks
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", help="for checkpoints")
    parser.add_argument("--epochs", type=int, default=100)
    options = parser.parse_args()

    L.seed_everything(0, verbose=False)
    digits = load_digits()
    images, labels = torch.tensor(digits.data).float() / 16, torch.tensor(digits.target)
    model = Classifier()
    trainer = L.Trainer(
        strategy="rtx",
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        max_epochs=options.epochs,
        logger=False,
        callbacks=[
            rtx.ElasticityCallback(global_batch_size=96),
            ModelCheckpoint(options.folder, every_n_train_steps=50, save_last=True),
        ],
    )
    # A card takes at most the loader's 32 samples at a time. Accumulation makes up the rest.
    loader = DataLoader(TensorDataset(images, labels), batch_size=32, shuffle=True)
    trainer.fit(model, loader, ckpt_path="last")

    if trainer.is_global_zero:
        accuracy = (model.net(images).argmax(1) == labels).float().mean()
        print(f"Done after {trainer.global_step} steps. Training accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
