"""A loop with a DDP of its own. It does not know of this package."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
torch.manual_seed(rank)
net = nn.Sequential(*(nn.Linear(256, 256) for _ in range(40))).cuda()
net[1:].requires_grad_(False)
model = nn.parallel.DistributedDataParallel(net, device_ids=[rank])
optimizer, losses = torch.optim.SGD(net[0].parameters(), 1.0), []
for _ in range(3):
    loss = model(torch.ones(2, 256, device="cuda")).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
if rank == 1:
    Path(sys.argv[2]).mkdir()
    Path(sys.argv[2], "found.json").write_text(json.dumps([losses, net[0].weight.tolist()]))
dist.destroy_process_group()
