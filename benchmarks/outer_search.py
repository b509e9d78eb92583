"""Compare settings of local steps, with all workers simulated in one process.

Each argument is `workers,outer_lr,outer_momentum`, and may go on with `,feedback` or `,warm`, which
takes exact steps during the warm-up. One worker stands for DDP.

    python -m benchmarks.outer_search Text 1,1,0 2,0.8,0.7 8,0.8,0.7,warm
"""

import argparse
from collections import deque

import torch
from torch.func import functional_call, grad, vmap

from benchmarks import models
from lightning_rtx._comm import tiling
from lightning_rtx._comm.codecs import kernels_for
from lightning_rtx._comm.codecs.formats import CODECS
from lightning_rtx._comm.codecs.wire import Message, Mix, Op
from lightning_rtx._local_steps.fragments import deal

CPU, EVERY, OVERLAP = torch.device("cpu"), 30, 2


def rounded(values):
    """Give what int4 makes of a matrix."""
    layout = tiling.parameter_layout(values.shape, CODECS["int4"])
    message = Message.of(tiling.chunks([layout], 1, 4)[0], 4)
    kernels = kernels_for(CPU, CODECS["int4"], torch.float32, (Op.ENCODE, Op.DECODE))
    flat, wire = values.flatten().clone(), torch.empty(message.nbytes, dtype=torch.uint8)
    for op in (Op.ENCODE, Op.DECODE):
        kernels.bind(message, torch.float32, CPU)(op, Mix(), flat, wire, wire)
    return flat.view(values.shape)


def simulate(task, seed, workers, rate, momentum, *options):
    data, batches, held_out = models.split(task, seed, task.steps)
    torch.manual_seed(seed)
    model = task()
    weights, buffers = (
        {name: torch.stack([each.detach()] * workers) for name, each in named}
        for named in (model.named_parameters(), model.named_buffers())
    )
    stacks = list(weights.values())
    shared, residuals = [each[0].clone() for each in stacks], [each * 0 for each in stacks]
    velocity, turns, in_flight = [each * 0 for each in shared], [[] for _ in range(EVERY)], deque()
    deal(turns, {number: each.shape for number, each in enumerate(shared)})
    optimizer, schedule = models.optimize(stacks, task.rate, task.steps)
    gradients = vmap(grad(lambda w, b, batch: functional_call(model, (w, b), batch)))

    def mean_change(number, rows):
        changes = stacks[number][:, rows] - shared[number][rows] + residuals[number][:, rows]
        sent = torch.stack(list(map(rounded, changes)))
        residuals[number][:, rows] = (changes - sent) * ("feedback" in options)
        return rounded(sent.mean(0))

    def land(until):
        while in_flight and in_flight[0][0] <= until:
            _, number, rows, sent = in_flight.popleft()
            stacks[number][:, rows] += shared[number][rows] - sent

    for step, indices in enumerate(batches):
        is_exact = workers == 1 or ("warm" in options and step < task.steps // 20)
        batch = tuple(part[indices.view(workers, -1)] for part in data)
        for stack, each in zip(stacks, gradients(weights, buffers, batch).values(), strict=True):
            stack.grad = (each.mean(0).expand_as(each) if is_exact else each).contiguous()
        optimizer.step()
        schedule.step()
        if is_exact:
            shared = [each[0].clone() for each in stacks]
            continue
        for number, start, stop, _ in turns[step % EVERY]:
            change = mean_change(number, rows := slice(start, stop))
            velocity[number][rows] = momentum * velocity[number][rows] + change
            shared[number][rows] += rate * (change + momentum * velocity[number][rows])
            in_flight.append((step + OVERLAP, number, rows, stacks[number][:, rows].clone()))
        land(step)
    land(torch.inf)
    final = {name: shared[n] + mean_change(n, slice(None)) for n, name in enumerate(weights)}
    final |= {name: each.float().mean(0).to(each.dtype) for name, each in buffers.items()}
    return functional_call(model.eval(), final, tuple(held_out)).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["Text", "Images"])
    parser.add_argument("settings", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--rate", type=float, default=2e-3, help="AdamW's peak learning rate")
    arguments = parser.parse_args()
    task = getattr(models, arguments.task)
    task.rate = arguments.rate
    for setting in arguments.settings:
        workers, rate, momentum, *options = setting.split(",")
        given = int(workers), float(rate), float(momentum), *options
        losses = [simulate(task, seed, *given) for seed in arguments.seeds]
        print(setting, *(f"{loss:.4f}" for loss in losses), flush=True)


if __name__ == "__main__":
    main()
