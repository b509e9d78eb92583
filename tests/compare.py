"""Independent answers, and comparisons between ranks."""

import json
from pathlib import Path

import torch
import torch.distributed as dist


def cases(name):
    lines = (Path(__file__).parent / "data" / f"{name}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def noise(seed, *shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def true_mean(make):
    """The float64 mean of `make(rank)`, with no communication."""
    size = dist.get_world_size()
    return sum(make(rank).double() for rank in range(size)) / size


def error(found, expected):
    """Relative L2 error."""
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    return float((found - expected).norm() / expected.norm().clamp(min=1e-300))


def bits(tensors):
    return [
        tensor.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        for tensor in tensors
    ]


def assert_same_on_all_ranks(tensors):
    mine = bits(tensors)
    assert all(theirs == mine for theirs in gathered(mine))
