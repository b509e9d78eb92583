"""An Accelerate script that holds its global batch, and resumes on any number of cards.

    accelerate launch --multi_gpu --num_processes 2 examples/with_accelerate.py checkpoint/

For two ranks on CPU, put ACCELERATE_USE_CPU=1 before that. Plain `python` trains alone.
"""

import sys
from pathlib import Path

import digits
import torch
from torch.utils.data import DataLoader

from lightning_rtx.accelerate import RTXAccelerator

EPOCHS = 10


def main(folder):
    accelerator = RTXAccelerator({"elasticity": {"enabled": True, "global_batch_size": 64}})
    train, held_out = digits.datasets()
    network = digits.network()
    model, optimizer, loader = accelerator.prepare(
        network, torch.optim.AdamW(network.parameters(), 0.01), DataLoader(train, 16, shuffle=True)
    )
    if folder.exists():
        accelerator.load_state(folder)

    for _ in range(loader.iteration, EPOCHS):
        for images, labels in loader:
            with accelerator.accumulate(model):
                accelerator.backward(torch.nn.functional.cross_entropy(model(images), labels))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.should_stop:  # some rank has got SIGTERM
                accelerator.save_state(folder)
                return
        accelerator.save_state(folder)

    if accelerator.is_main_process:
        digits.report(network, held_out)
    accelerator.end_training()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
