"""A training script for torchrun. Step 3 waits for a second machine, and step 7 for its loss."""

import os
import signal
import sys
import time
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import lightning_rtx as rtx
from tests.elastic.kit import BATCH, DATA, Noting
from tests.trainer.kit import EXACT, QUIET


class Waiting(Noting):
    was_signalled = False

    def on_train_start(self):
        def note(*arguments):
            handler(*arguments)
            self.was_signalled = True

        handler = signal.signal(signal.SIGTERM, note)

    def on_train_batch_start(self, *_):
        size = self.trainer.world_size
        mark = folder / f"step{self.global_step}-on{size}-rank{self.global_rank}"
        mark.write_text(f"{os.getpid()} {os.getppid()}")
        while (self.global_step, size) in [(3, 1), (7, 2)] and not self.is_released():
            time.sleep(0.1)

    def is_released(self):
        return self.was_signalled or (folder / "killed").exists()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    saver = ModelCheckpoint(folder, every_n_train_steps=2, save_last=True)
    trainer = L.Trainer(
        strategy=rtx.RTXStrategy(EXACT),
        accelerator="cpu",
        devices=1,
        max_epochs=3,
        callbacks=[rtx.ElasticityCallback(global_batch_size=BATCH), saver],
        **QUIET | {"enable_checkpointing": True},
    )
    trainer.fit(module := Waiting(), DataLoader(DATA, 3, shuffle=True), ckpt_path="last")
    torch.save(module.state_dict(), folder / "final.pt")
