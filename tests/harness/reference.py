"""What a run is compared with: plain torch in one process, and the other ranks."""

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from lightning_rtx._compat.autograd import local_shard
from tests.compare import assert_same_on_all_ranks, bits, gathered


def one_process(job, device="cpu", *, global_batch=None, steps=None, skipped=(), before_step=None):
    """The model that plain torch trains on all ranks' batches, with its last gradients.

    A step's loss is the mean of its micro-batches' losses, weighted by their `num_items`. A step
    that weighs nothing, has a gradient that is not finite, or is among the `skipped` is left out.

    Args:
        global_batch: The samples in a step, for a job with a dataset.
        steps: One batch for each step, in place of the job's own.
        before_step: Called with the model, after any clipping.
    """
    net = replace(job, resume=None).build(0).to(device)
    optimizer, scheduler = job.optimize(net)
    for step, window in enumerate(_windows(job, global_batch, steps)):
        pairs = [job.weighed(net, batch, rank) for batch, rank in window]
        pairs = [(x, 1 if n is None else n) for x, n in pairs if x is not None and n != 0]
        if step in skipped or not pairs:
            continue
        optimizer.zero_grad()
        total = sum(n for _, n in pairs)
        sum(loss * (n / total) for loss, n in pairs).backward()
        if not all(p.grad is None or p.grad.isfinite().all() for p in net.parameters()):
            continue
        if job.clip:
            nn.utils.clip_grad_norm_(net.parameters(), job.clip)
        if before_step:
            before_step(net)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return net


def _windows(job, global_batch, steps):
    """For each step, its micro-batches and the rank of each."""
    if steps is not None:
        return [[((batch, index), 0)] for index, batch in enumerate(steps)]
    if job.dataset is not None:
        return [[(batch, 0)] for batch in DataLoader(job.dataset, global_batch)] * job.epochs
    ranks, size = [job.batches(rank) for rank in range(dist.get_world_size())], job.accumulation
    return [
        [(batch, rank) for rank, its in enumerate(ranks) for batch in its[first : first + size]]
        for first in range(0, len(ranks[0]), size)
    ]


def assert_close(found, expected, tolerance=1e-5):
    """Each side is a model or a state dict, on any device."""
    torch.testing.assert_close(_on_cpu(found), _on_cpu(expected), atol=tolerance, rtol=0)


def _on_cpu(state):
    state = state.state_dict() if isinstance(state, nn.Module) else state
    if isinstance(state, Mapping):
        return {name: _on_cpu(value) for name, value in state.items()}
    return state.cpu()


def comparing_replicas(job):
    """The same job, which fails after any step in which the ranks' bits differ.

    The end of a sharded run gives all ranks the same bytes, so comparing them then shows nothing.
    This compares the weights that each layer's forward used, and what the step left unsharded.
    """
    used = {}

    def loss(net, *arguments):
        def note(layer, _):
            used[layers[layer]] = bits([layer.weight])

        kinds = nn.Linear, nn.LayerNorm, nn.Embedding
        layers = {layer: name for name, layer in net.named_modules() if isinstance(layer, kinds)}
        hooks = [layer.register_forward_pre_hook(note) for layer in layers]
        found = job.loss(net, *arguments)
        for hook in hooks:
            hook.remove()
        return found

    def watch(net, optimizer):
        job.watch(net, optimizer)
        first, *others = filter(None, gathered(used))  # a rank may have left its batch out
        assert all(theirs == first for theirs in others), "the ranks used different weights"
        used.clear()
        held = [each for p in net.parameters() for each in (p, p.grad) if each is not None]
        assert_same_on_all_ranks([each for each in held if local_shard(each) is each])

    return replace(job, loss=loss, watch=watch)
