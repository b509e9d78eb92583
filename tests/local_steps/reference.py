"""Local steps in plain torch, with all workers in one process."""

from dataclasses import replace

import torch
from torch import nn

from lightning_rtx._local_steps.fragments import deal
from tests.harness import exact

FIELDS = {"enable": True, "every": 3, "outer_lr": 0.8, "outer_momentum": 0.5, "overlap_steps": 1}


def local(*, sections=None, **fields):
    return exact(local_steps=FIELDS | fields, **sections or {})


def simulated(job, workers, *, steps=None, **fields):
    """Give the final weights. `workers` lists the ranks of each.

    `steps` holds, for each step and worker, the batches with their ranks. Only which rows take
    which turn comes from the package.
    """
    settings, nets = FIELDS | fields, [replace(job, resume=None).build(0) for _ in workers]
    every, pairs = settings["every"], [job.optimize(net) for net in nets]
    rows = [[torch.atleast_1d(p.data) for p in net.parameters() if p.requires_grad] for net in nets]
    deal(turns := [[] for _ in range(every)], dict(enumerate(each.shape for each in rows[0])))
    shared = {piece: rows[0][piece.number][piece.rows].clone() for turn in turns for piece in turn}
    outer = torch.optim.SGD(
        shared.values(), settings["outer_lr"], settings["outer_momentum"], nesterov=True
    )
    samples, landings = torch.zeros(every, len(workers)), []

    def held(piece):
        return [theirs[piece.number][piece.rows] for theirs in rows]

    def mean(piece, index):
        return (
            sum(w * x for w, x in zip(samples[index], held(piece), strict=True))
            / samples[index].sum()
        )

    def land(until):
        while landings and landings[0][0] <= until:
            _, piece, sent = landings.pop(0)
            for now, then in zip(held(piece), sent, strict=True):
                now.copy_(shared[piece] + now - then)

    count = 0
    for windows in steps or _windows(job, workers):
        weights = [_backward(job, net, window) for net, window in zip(nets, windows, strict=True)]
        if not all(p.grad is None or p.grad.isfinite().all() for n in nets for p in n.parameters()):
            continue
        for optimizer, scheduler in pairs:
            optimizer.step()
            scheduler and scheduler.step()
        samples += torch.tensor(weights)
        outer.zero_grad()
        for piece in turns[count % every]:
            shared[piece].grad = shared[piece] - mean(piece, count % every)
            landings.append(
                (count + settings["overlap_steps"], piece, [x.clone() for x in held(piece)])
            )
        outer.step()
        samples[count % every] = 0
        land(count)
        count += 1
    land(torch.inf)
    for index, turn in enumerate(turns):
        for piece in turn if samples[index].any() else ():
            rows[0][piece.number][piece.rows] = mean(piece, index)
    return nets[0]


def _windows(job, workers):
    size = job.accumulation
    for first in range(0, len(job.steps) * size, size):
        yield [
            [(b, r) for r in ranks for b in job.batches(r)[first : first + size]]
            for ranks in workers
        ]


def _backward(job, net, window):
    net.zero_grad()
    pairs = [job.weighed(net, batch, rank) for batch, rank in window]
    pairs = [(loss, 1 if count is None else count) for loss, count in pairs]
    total = sum(count for _, count in pairs)
    sum(loss * (count / (total or 1)) for loss, count in pairs).backward()
    if job.clip:
        nn.utils.clip_grad_norm_(net.parameters(), job.clip)
    return float(total)
