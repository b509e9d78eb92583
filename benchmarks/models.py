"""Models on real data: two small ones for thousands of steps, and two pretrained ones.

A task's `batch` is the global one.
"""

import gzip
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

import torch
from sklearn.datasets import load_digits
from torch import nn

from lightning_rtx._cli.small_model import SmallModel, text


class Text(SmallModel):
    """A language model of 0.28M parameters, on the bytes of Python's reference text."""

    batch, held_out, steps, rate, tokens = 16, 1000, 2000, 2e-3, 32

    def __init__(self):
        super().__init__(2, 96, self.tokens)

    @classmethod
    def data(cls):
        return (text(cls.tokens),)


class Images(nn.Sequential):
    """A convolutional network with BatchNorm, on scikit-learn's digits with noise."""

    batch, held_out, steps, rate = 64, 2000, 1000, 3e-3

    def __init__(self):
        def layer(inputs, outputs, stride):
            convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            return convolution, nn.BatchNorm2d(outputs), nn.ReLU()

        layers = *layer(1, 16, 1), *layer(16, 32, 2), *layer(32, 64, 2)
        super().__init__(*layers, nn.Flatten(), nn.Linear(256, 10))

    def forward(self, images, labels):
        return nn.functional.cross_entropy(super().forward(images), labels)

    @staticmethod
    def data(copies=40):
        """Each image comes with other noise in each copy, so that the loss stays above zero."""
        digits, generator = load_digits(), torch.Generator().manual_seed(0)
        order = torch.randperm(len(digits.target), generator=generator)
        order = torch.cat([order[:400].repeat(5), order[400:].repeat(copies)])
        images = torch.tensor(digits.images).float()[order].unsqueeze(1) / 16
        noise = torch.randn(images.shape, generator=generator) * 0.4
        return images + noise, torch.tensor(digits.target)[order]


class GPT2(nn.Module):
    """All weights of pretrained distilgpt2, on Python's reference text."""

    batch, held_out, steps, rate, tokens = 2, 16, 120, 1e-4, 96
    name = "distilbert/distilgpt2"

    def __init__(self):
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(self.name, use_cache=False)

    def forward(self, rows):
        return self.model(rows, labels=rows).loss

    @classmethod
    def data(cls):
        from transformers import AutoTokenizer

        words = " ".join("".join(dict.fromkeys(topics.values())).split())
        tokens = AutoTokenizer.from_pretrained(cls.name)(words, verbose=False).input_ids
        return (torch.tensor(tokens).unfold(0, cls.tokens, cls.tokens),)


class Residual(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, width, 3, width // inputs, 1, bias=False)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
        shortcut = nn.Conv2d(inputs, width, 1, 2, bias=False), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential(*shortcut if width > inputs else ())

    def forward(self, hidden):
        change = self.bn2(self.conv2(self.bn1(self.conv1(hidden)).relu()))
        return (self.downsample(hidden) + change).relu()


class ResNet(nn.Module):
    """All weights of pretrained ResNet-18, on Zalando's Fashion-MNIST."""

    batch, held_out, steps, rate = 32, 1000, 600, 1e-3
    folder = Path("/usr/share/datasets/fashion-mnist")
    """Where Debian's package dataset-fashion-mnist puts the data."""

    def __init__(self):
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        for number, (inputs, width) in enumerate(pairwise([64, 64, 128, 256, 512]), 1):
            blocks = Residual(inputs, width), Residual(width, width)
            self.add_module(f"layer{number}", nn.Sequential(*blocks))
        self.fc = nn.Linear(512, 1000)
        self.load_state_dict(
            load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        )
        self.fc = nn.Linear(512, 10)

    def forward(self, images, labels):
        hidden = self.bn1(self.conv1((images / 128 - 0.5).unsqueeze(1).expand(-1, 3, -1, -1)))
        hidden = nn.functional.max_pool2d(hidden.relu(), 3, 2, 1)
        hidden = self.layer4(self.layer3(self.layer2(self.layer1(hidden))))
        return nn.functional.cross_entropy(self.fc(hidden.mean((2, 3))), labels)

    @classmethod
    def data(cls):
        def read(name, header):
            content = gzip.decompress((cls.folder / f"train-{name}-ubyte.gz").read_bytes())
            return torch.frombuffer(bytearray(content), dtype=torch.uint8)[header:]

        return read("images-idx3", 16).view(-1, 28, 28), read("labels-idx1", 8).long()


def split(task, seed, steps):
    """The training data, the samples of each step, and the held-out data."""
    data = task.data()
    order = torch.arange(len(data[0]))
    if task in (Text, GPT2):
        order = torch.randperm(len(order), generator=torch.Generator().manual_seed(0))
    held_out, rest = order[: task.held_out], order[task.held_out :]
    generator = torch.Generator().manual_seed(seed)
    batches = rest[torch.randint(len(rest), (steps, task.batch), generator=generator)]
    return data, batches, [part[held_out] for part in data]


def optimize(parameters, rate, steps):
    """AdamW, with a warm-up of 5% of the steps and then a cosine schedule."""
    optimizer = torch.optim.AdamW(parameters, fused=True)
    return optimizer, torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, steps, pct_start=0.05, cycle_momentum=False
    )
