"""A Fabric loop on two ranks: two GPUs if there are two, else the CPU.

python examples/with_fabric.py
"""

import digits
import lightning as L
import torch
from torch.utils.data import DataLoader

import lightning_rtx  # noqa: F401  (registers strategy="rtx")


def main():
    accelerator = "cuda" if torch.cuda.device_count() >= 2 else "cpu"
    fabric = L.Fabric(strategy="rtx", accelerator=accelerator, devices=2)
    fabric.launch()
    train, held_out = digits.datasets()
    network = digits.network()
    model, optimizer = fabric.setup(network, torch.optim.AdamW(network.parameters(), 0.01))
    loader = fabric.setup_dataloaders(DataLoader(train, 32, shuffle=True))

    for _ in range(10):
        for images, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            fabric.backward(loss, num_items=len(labels))
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()

    if fabric.is_global_zero:
        digits.report(network, held_out)
        print(fabric.strategy.metrics)
    fabric.barrier()


if __name__ == "__main__":
    main()
