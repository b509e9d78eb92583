"""What grows with the number of ranks: the calls of a step, and the rounding error."""

import copy
import sys
import threading
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lightning_rtx as rtx
from benchmarks import layouts, workload
from benchmarks.harness import show
from lightning_rtx._comm import tiling
from lightning_rtx._comm.codecs.formats import INT8
from lightning_rtx._comm.pipeline import Job, Pipeline
from lightning_rtx._comm.plan import ExchangePlanner
from lightning_rtx._session.ddp import ddp_arguments

ALGORITHMS = ("direct", "ring")
CARD, META = torch.device("cuda"), torch.device("meta")
PACKAGE = str(Path(rtx.__file__).parent)


class Counting(Counter):
    """Stands in for the kernels and for the link, and counts what they are asked to do."""

    def bind(self, *_):
        return lambda *_: self.update(["launches"])

    def post(self, hop, *_):
        self.update(transfers=1, copies=hop.forwards and hop.receive is not None)

    def wait(self, hop):
        return torch.empty(hop.receive_bytes, dtype=torch.uint8, device=META)

    def open(self, *_):
        pass

    release = finish = open


class Calls(NamedTuple):
    buckets: int
    transfers: int
    launches: int
    copies: int
    total: int
    last_bucket_mib: int


def cuda_calls(shapes, ranks, algorithm):
    """Plan a step with a card's defaults, and run the real loop over tensors without memory."""
    module = nn.ParameterList(torch.empty(shape, device=META) for shape in shapes)
    config, counts = rtx.RTXConfig(), Counting()
    given = ddp_arguments(config, {}, module, CARD, ranks)
    limits = [int(mb * 2**20) for mb in given.get("bucket_cap_mb_list", [given["bucket_cap_mb"]])]
    ready = list(module)[::-1]
    buckets, _ = dist._compute_bucket_assignment_by_size(ready, limits)
    described = tiling.balance((tiling.parameter_layout(shape, INT8) for shape in shapes), ranks)
    streams, is_direct = config.ring.streams, algorithm == "direct"
    planner = ExchangePlanner(lambda _: counts, CARD, 0, ranks, is_direct, streams, None, 0)
    pipeline = Pipeline(counts, META, streams)
    for indices in buckets:
        plan = planner.plan([described[-1 - index] for index in indices], torch.float32)
        pipeline.run(Job(plan, torch.empty(plan.numel, device=META)))
    parts = counts["transfers"], counts["launches"], counts["copies"]
    return Calls(len(buckets), *parts, sum(parts), round(plan.numel * 4 / 2**20))


def python_calls(module, group, algorithm):
    """The calls of the package's Python functions in one step, on all threads."""
    counts, is_counting = Counter(), False

    def count(frame, event, _):
        if is_counting and event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            counts[threading.get_ident()] += 1

    threading.setprofile(count)
    model = DistributedDataParallel(copy.deepcopy(module), process_group=group, bucket_cap_mb=8)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with rtx.Ring(group, algorithm=algorithm) as ring:
        ring.attach(model)
        scaler = rtx.LossScaler(ring=ring, enable=False)
        for step in range(4):
            is_counting = step == 3
            sys.setprofile(count)
            optimizer.zero_grad()
            scaler.scale(model(torch.zeros(1, workload.TOKENS + 1, dtype=torch.long))).backward()
            scaler.step(optimizer)
            scaler.update()
            sys.setprofile(None)
        is_counting = False
    threading.setprofile(None)
    return counts.total()


def error(group, algorithm):
    values = torch.randn(2048, 1024, generator=torch.Generator().manual_seed(dist.get_rank()))
    dist.all_reduce(mean := values.double() / dist.get_world_size(group), group=group)
    with rtx.Ring(group, algorithm=algorithm) as ring:
        ring.all_reduce(values)
    return 100 * float((values - mean).norm() / mean.norm())


class Model(workload.Transformer):
    forward = workload.Transformer.loss


def run(options):
    models = {"Llama 1.1B": layouts.llama(), "GPT-2": layouts.gpt2()}
    show(
        "A step on the CUDA path, counted without a card",
        ["", "ranks", "", "buckets", "transfers", "launches", "copies", "all", "last bucket, MiB"],
        [
            (name, str(ranks), algorithm, *map(str, cuda_calls(shapes, ranks, algorithm)))
            for name, shapes in (models.items() if dist.get_rank() == 0 else ())
            for algorithm in ALGORITHMS
            for ranks in (2, 4, 8)
        ],
    )
    pair, _ = dist.new_subgroups(2)
    module, rows = Model(), []
    for algorithm in ALGORITHMS:
        for name, measure in [
            ("Python calls of ours a step", lambda *args: python_calls(module, *args)),
            ("Error of an int8 all-reduce, %", error),
        ]:
            two, all_ranks = (measure(group, algorithm) for group in (pair, None))
            rows.append((name, algorithm, f"{two:.4g}", f"{all_ranks:.4g}", all_ranks / two))
    show("On CPU ranks", ["", "", "2 ranks", f"{options.ranks} ranks", "ratio"], rows)
