"""Classify scikit-learn's digits on two ranks: two GPUs if there are two, else the CPU.

python examples/quickstart.py
"""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

import lightning_rtx  # noqa: F401  (registers strategy="rtx")


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(64 * 4 * 4, 256),
            nn.ReLU(),
            nn.Linear(256, 10),
        )
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        self.accuracy.update(self.net(images), labels)
        self.log("accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 2e-3)


def main():
    L.seed_everything(0, verbose=False)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    train, held_out = random_split(TensorDataset(images, torch.tensor(digits.target)), [1437, 360])

    trainer = L.Trainer(
        strategy="rtx",
        accelerator="cuda" if torch.cuda.device_count() >= 2 else "cpu",
        devices=2,
        max_epochs=8,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Classifier(), DataLoader(train, 32, shuffle=True), DataLoader(held_out, 60))

    if trainer.is_global_zero:
        stats = trainer.strategy.ring.stats
        sent, plain = stats.bytes_sent / 1e6, stats.bytes_uncompressed / 1e6
        print(f"Accuracy: {trainer.callback_metrics['accuracy']:.1%} on 360 held-out digits")
        print(
            f"Each rank sent {sent:.0f} MB in place of {plain:.0f} MB: "
            f"{plain - sent:.0f} MB saved, {plain / sent:.1f} times fewer bytes"
        )


if __name__ == "__main__":
    main()
