"""Plain DDP in fp16, with `Ring.attach` and `LossScaler`.

torchrun --standalone --nproc-per-node=2 examples/with_ddp.py
"""

import os

import digits
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import lightning_rtx as rtx


def main():
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train, held_out = digits.datasets()
    loader = DataLoader(train, 32, sampler=DistributedSampler(train))
    network = digits.network().to(device)
    model = DistributedDataParallel(network, gradient_as_bucket_view=True, bucket_cap_mb=8)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)

    with rtx.Ring() as ring:
        ring.attach(model)
        scaler = rtx.LossScaler(ring=ring)
        for epoch in range(10):
            loader.sampler.set_epoch(epoch)
            for images, labels in loader:
                with torch.autocast(device.type, torch.float16):
                    logits = model(images.to(device))
                    loss = torch.nn.functional.cross_entropy(logits, labels.to(device))
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()

    if dist.get_rank() == 0:
        digits.report(network, held_out)
        print(f"Loss scale {scaler.get_scale():g}, {scaler.skipped_steps} steps skipped")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
