"""Models that are hard on a ring: ten times the size, a thousand tiny parameters, and LoRA."""

import copy
import gc
from functools import partial

import torch
from torch import nn

import lightning_rtx as rtx
from benchmarks import workload
from benchmarks.harness import show
from benchmarks.step import Peer


class Tiny(workload.Transformer):
    def __init__(self):
        super().__init__(layers=0, width=24)
        self.parts = nn.ModuleList(nn.Linear(24, 24) for _ in range(500))

    def loss(self, batch):
        hidden = self.embedding(batch[:, :-1]) + self.positions
        for part in self.parts:
            hidden = hidden + part(hidden).tanh() / 50
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), batch[:, 1:].flatten())


class LowRank(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.down = nn.Linear(layer.in_features, 4, bias=False)
        self.up = nn.Linear(4, layer.out_features, bias=False)

    def forward(self, inputs):
        return self.layer(inputs) + self.up(self.down(inputs))


def lora():
    model = workload.Transformer().requires_grad_(False)
    for block in model.blocks:
        block.linear1, block.linear2 = LowRank(block.linear1), LowRank(block.linear2)
    return model


class Adapters(workload.Transformer):
    """So many small trained tensors beside as many frozen ones, where the host is the limit."""

    def __init__(self, tensors):
        super().__init__(layers=0, width=24)
        self.requires_grad_(False)
        layers = (nn.Linear(24, 24).requires_grad_(False) for _ in range(tensors // 2))
        self.parts = nn.ModuleList(map(LowRank, layers))

    loss = Tiny.loss


SMALL = {
    "1,000 tiny parameters": Tiny,
    "LoRA of rank 4": lora,
    "400 adapter tensors": partial(Adapters, 400),
    "2,000 adapter tensors": partial(Adapters, 2000),
}


def tensor_mib():
    gc.collect()
    tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
    return sum(storages.values()) / 2**20


def growth(options):
    trainings, memory, ours = {}, {}, partial(rtx.RTXStrategy, {})
    for layers in (workload.LAYERS, 10 * workload.LAYERS):
        before = tensor_mib()
        trainings[layers] = workload.Training(ours, options, partial(workload.Transformer, layers))
        trainings[layers]()
        memory[layers] = tensor_mib() - before
    options = copy.copy(options)
    options.rounds, options.only = min(options.rounds, 8), None
    times = workload.race(trainings, options)
    first = workload.LAYERS
    show(
        "Ten times the model",
        ["layers", "ms", "times the first", "MiB of tensors between steps", "times the first"],
        [
            (str(n), times[n] * 1e3, times[n] / times[first], memory[n], memory[n] / memory[first])
            for n in times
        ],
    )


def run(options):
    growth(options)
    rows = []
    for name, make in SMALL.items():
        strategies = {mib: partial(Peer, mib) for mib in (0.25, 25)}
        strategies["rtx"] = partial(rtx.RTXStrategy, {})
        trainings = {key: workload.Training(s, options, make) for key, s in strategies.items()}
        times = workload.race(trainings, options)
        ours = times.pop("rtx", torch.nan)
        stock = min(times.values(), default=torch.nan)
        rows.append((name, stock * 1e3, ours * 1e3, stock / ours))
    show("Little to send", ["", "DDP ms", "rtx ms", "times DDP's speed"], rows)
