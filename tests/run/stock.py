"""Somebody else's training scripts, one for each front end. None knows of this package.

Each returns the trained model and the bytes that its process wrote in one step. As a program, it
runs those that its arguments name.
"""

import os
import sys
import tempfile

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

WIDTH, BATCH, STEPS = 256, 4, 6
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
        self.written = []

    def forward(self, inputs, labels=None):
        self.written.append(psutil.Process().io_counters().write_chars)
        return {"loss": (self.layers(inputs) - inputs.flip(1)).square().sum(1).mean()}

    def result(self):
        return self.layers, self.written[-1] - self.written[-2]


def data():
    return torch.randn(2 * BATCH * STEPS, WIDTH, generator=torch.Generator().manual_seed(1))


def sgd(net):
    return torch.optim.SGD(net.parameters(), 0.01)


def shape():
    """Under a launcher it is the launcher's, and otherwise Lightning starts two ranks."""
    return {"accelerator": "cpu", "devices": int(os.environ.get("LOCAL_WORLD_SIZE", 2))}


def module_for(lightning):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(batch)

        def configure_optimizers(self):
            return sgd(self)

    return Module()


def trainer(lightning=None, **settings):
    if lightning is None:
        import lightning
    module = module_for(lightning)
    loader = DataLoader(data(), BATCH)
    lightning.Trainer(max_epochs=1, **QUIET, **shape() | settings).fit(module, loader)
    return module.net.result()


def fabric(lightning=None, backward=None, **settings):
    if lightning is None:
        import lightning
    fabric = lightning.Fabric(**shape() | settings)
    fabric.launch()
    model, optimizer = fabric.setup(net := Net(), sgd(net))
    for batch in fabric.setup_dataloaders(DataLoader(data(), BATCH)):
        optimizer.zero_grad()
        (backward or fabric.backward)(model(batch)["loss"])
        optimizer.step()
    return net.result()


def accelerate(make=None, prepared=lambda model: None, **settings):
    from accelerate import Accelerator

    accelerator = (make or Accelerator)(cpu=True, **settings)
    model, optimizer, loader = accelerator.prepare(
        net := Net(), sgd(net), DataLoader(data(), BATCH)
    )
    prepared(model)
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(model(batch)["loss"])
        optimizer.step()
    return net.result()


def transformers(make=None):
    from transformers import Trainer, TrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        samples, net = [{"inputs": row} for row in data()], Net()
        (make or Trainer)(net, arguments, None, samples, optimizers=(sgd(net), None)).train()
    return net.result()


def ddp(prepared=lambda model: None, **settings):
    if not dist.is_initialized():
        dist.init_process_group("nccl" if not dist.is_nccl_available() else "gloo")
    model, samples = DistributedDataParallel(net := Net(), **settings), data()
    prepared(model)
    optimizer = sgd(net)
    for batch in DataLoader(samples, BATCH, sampler=DistributedSampler(samples)):
        optimizer.zero_grad()
        model(batch)["loss"].backward()
        optimizer.step()
    return net.result()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        layers, written = globals()[name]()
        share = written / sum(parameter.nbytes for parameter in layers.parameters())
        print(f"{name} wrote {share:.3f} of its gradients' bytes\n", end="", flush=True)
