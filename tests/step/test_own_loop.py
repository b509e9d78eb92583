"""`LossScaler` in a loop of the user's own, over plain DDP."""

import contextlib
import copy
import math
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import lightning_rtx as rtx
from tests.compare import assert_same_on_all_ranks, bits, error, noise
from tests.harness import Job, one_process


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(40, 40), *middle, nn.Tanh(), nn.Linear(40, 40))


@contextlib.contextmanager
def prepared(module, device="cpu", ddp=None, **fields):
    model = DistributedDataParallel(module.to(device), **ddp or {})
    with rtx.Ring(compression="none") as ring:
        scaler = rtx.LossScaler(ring=ring, **fields)
        ring.attach(model)
        yield model, torch.optim.SGD(model.parameters(), 0.0), scaler


def gradient(module):
    return torch.cat([p.grad.to_dense().flatten() for p in module.parameters()])


def true_gradient(module, inputs, times=1):
    """Of one process on all the inputs, in float64."""
    job = Job(
        lambda: copy.deepcopy(module).double(),
        lambda net, rows, *_: net(rows).square().mean() * times,
        partial(torch.optim.SGD, lr=0.0),
    )
    return gradient(one_process(job, steps=[torch.cat(inputs).double()]))


@pytest.mark.ranks(2, 4)
def test_a_gradient_of_a_thousandth_comes_back(device):
    with prepared(nn.Linear(64, 64, bias=False), device) as (model, optimizer, scaler):
        scaler.scale(model(torch.ones(64, device=device)).sum() * 0.001).backward()
        assert model.module.weight.grad.min() > 30
        scaler.unscale_(optimizer)
        scaler.unscale_(optimizer)
        assert (model.module.weight.grad - 0.001).abs().max() < 1e-9


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("enable", [True, False])
def test_windows_of_any_weights_give_the_one_process_gradient(rank, world_size, device, enable):
    windows = [[(3, 60), (60, 0)], [(5, 5)], [(5, 5), (5, 5)], [(0, 900), (1, 0), (0, 0)], [(2, 1)]]
    with prepared(network(), device, enable=enable) as (model, optimizer, scaler):
        for window in windows:
            optimizer.zero_grad()
            for index, sizes in enumerate(window):
                inputs = noise(10 * index + rank, sizes[rank % 2], 40).to(device)
                with model.no_sync() if index < len(window) - 1 else contextlib.nullcontext():
                    scaler.scale(model(inputs).square().mean(), len(inputs)).backward()
            scaler.step(optimizer)
            scaler.update()
            everything = [
                noise(10 * index + r, sizes[r % 2], 40)
                for index, sizes in enumerate(window)
                for r in range(world_size)
            ]
            assert error(gradient(model), true_gradient(model.module, everything)) < 1e-5
            assert_same_on_all_ranks([gradient(model)])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["apart", "scaled first", "added", "as a list", "clipped early"])
def test_without_num_items_losses_add_up_as_in_torch(rank, how):
    with prepared(network()) as (model, optimizer, scaler):
        for _ in range(2):
            optimizer.zero_grad()
            inputs = [noise(2 * index + rank, 4, 40) for index in range(2)]
            if how in ("apart", "clipped early"):
                for part in inputs:
                    scaler.scale(model(part).square().mean()).backward()
                    if how == "clipped early":
                        scaler.unscale_(optimizer)
            else:
                losses = [part.square().mean() for part in model(torch.cat(inputs)).chunk(2)]
                scaled = (
                    scaler.scale(losses) if how == "as a list" else list(map(scaler.scale, losses))
                )
                optimizer.zero_grad()
                sum(scaled).backward() if how == "added" else torch.autograd.backward(scaled)
            scaler.step(optimizer)
            scaler.update()
            expected = true_gradient(model.module, [noise(seed, 4, 40) for seed in range(4)], 2)
            assert error(gradient(model), expected) < 1e-5


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.inner, self.reentrant = nn.Linear(40, 40), reentrant

    def forward(self, inputs):
        return checkpoint(self.inner, inputs, use_reentrant=self.reentrant)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("reentrant", "ddp"),
    [
        (False, {}),
        (True, {}),
        (False, {"find_unused_parameters": True}),
        (True, {"static_graph": True}),
    ],
)
def test_a_weightless_nan_leaves_no_trace(rank, device, reentrant, ddp):
    module = network(Checkpointed(reentrant))
    with prepared(module, device, ddp) as (model, optimizer, scaler):
        for step in range(4):
            optimizer.zero_grad()
            is_out = rank == step % 2
            inputs = noise(step, 4, 40).to(device) * (math.nan if is_out else 1)
            scaler.scale(model(inputs).square().mean(), 0 if is_out else None).backward()
            scaler.step(optimizer)
            scaler.update()
            assert error(gradient(model), true_gradient(module, [noise(step, 4, 40)])) < 1e-5


@pytest.mark.ranks(2)
def test_a_skip_restores_the_statistics_of_an_attached_model_and_names_it(rank, device):
    module = network(nn.BatchNorm1d(40))
    with prepared(module, device, enable=False, max_consecutive_skips=2) as (model, sgd, scaler):

        def step(factor, poison=None):
            sgd.zero_grad()
            scaler.scale(model(noise(rank, 4, 40).to(device) * factor).square().mean()).backward()
            if poison and rank == 0:
                module[1].bias.grad[3] = module[3].bias.grad[0] = poison
            scaler.step(sgd)
            scaler.update()

        step(1)
        before = bits(module.buffers())
        step(math.nan if rank else 1)
        assert bits(module.buffers()) == before
        assert not gradient(module).any()
        with pytest.raises(rtx.DivergenceError, match=r"parameter '1\.bias'"):
            step(1, 3e37)
        assert bits(module.buffers()) == before


@pytest.mark.ranks(2)
def test_thousands_of_tokens_do_not_eat_the_range_of_fp16(rank, device):
    def train(*counts):
        with prepared(network(), device) as (model, optimizer, scaler):
            for count in counts:
                optimizer.zero_grad()
                with torch.autocast(device, torch.float16):
                    loss = model(noise(rank, 4, 40).to(device)).float().square().mean()
                scaler.scale(loss, count).backward()
                scaler.step(optimizer)
                scaler.update()
        return bits([gradient(model)]), scaler.skipped_steps, scaler.get_scale()

    expected, skipped, scale = train(1, 1)
    assert skipped == 0
    assert train(4096, 4096) == train(5000, 5000) == (expected, 0, scale)
    # A jump cannot be foreseen. It costs one step, and not the scale.
    assert train(1, 4096, 4096) == (expected, 1, scale)


@contextlib.contextmanager
def counting_messages():
    """Gives a list, which gets the name of each send and collective that Python starts."""

    def counted(name, stock):
        return lambda *args, **kwargs: names.append(name) or stock(*args, **kwargs)

    names, kinds = [], ("send", "all", "broadcast", "barrier", "gather", "reduce", "scatter")
    methods = {
        name: counted(name, getattr(dist.ProcessGroup, name))
        for name in vars(dist.ProcessGroup)
        if name.lstrip("_").startswith(kinds)
    }
    with mock.patch.multiple(dist.ProcessGroup, **methods):
        yield names


@pytest.mark.ranks(2)
def test_a_step_costs_one_message_beside_the_gradients(rank):
    with prepared(network()) as (model, _, _):
        for _ in range(3):
            with counting_messages() as gradients:
                model(noise(rank, 4, 40)).mean().backward()
    with prepared(network()) as (model, optimizer, scaler):
        for _ in range(3):
            with counting_messages() as step:
                scaler.scale(model(noise(rank, 4, 40)).mean(), 4 + rank).backward()
                scaler.unscale_(optimizer)
                scaler.step(optimizer)
                scaler.update()
    assert len(step) == len(gradients) + 1


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("steps_last", [True, False])
def test_a_gans_optimizers_are_each_judged_on_their_own(set_to_none, steps_last):
    def train(scaler):
        maker, judge = network(), network(nn.Linear(40, 40))
        optimizers = {net: torch.optim.SGD(net.parameters(), 0.1) for net in (maker, judge)}
        for step in range(4):
            inputs, waiting = noise(step, 4, 40), []
            for net, items in [(maker, 3 + step), (judge, 500)]:
                fake = maker(inputs) if net is maker else maker(inputs).detach()
                loss = judge(fake).square().mean()
                is_bad = net is maker and step == 1
                optimizers[net].zero_grad(set_to_none)
                if scaler:
                    scaler.scale(loss * (math.nan if is_bad else 1), items).backward()
                    waiting.append(lambda net=net: scaler.step(optimizers[net]))
                elif not is_bad:
                    loss.backward()
                    waiting.append(optimizers[net].step)
                while waiting and (net is judge or not steps_last):
                    waiting.pop(0)()
            if scaler:
                scaler.update()
        return torch.cat([p.flatten() for net in optimizers for p in net.parameters()])

    scaler = rtx.LossScaler(incr_every_n_steps=1)
    assert error(train(scaler), train(None)) < 1e-6
    assert (scaler.skipped_steps, scaler.get_scale()) == (1, 32768 * 8)


def test_an_optimizer_that_accumulates_follows_a_scale_that_another_moves():
    def train(scaler):
        module = network()
        fast, slow = (torch.optim.SGD(module[i].parameters(), 0.1) for i in (0, 2))
        for step in range(6):
            loss = module(noise(step, 4, 40)).square().mean()
            (scaler.scale(loss) if scaler else loss).backward()
            for optimizer in [fast, slow][: 1 + (step % 3 == 2)]:
                scaler.step(optimizer) if scaler else optimizer.step()
                optimizer.zero_grad()
            if scaler:
                scaler.update()
        return torch.cat([p.flatten() for p in module.parameters()])

    assert error(train(rtx.LossScaler(incr_every_n_steps=1)), train(None)) < 1e-6


def test_a_backward_that_was_thrown_away_does_not_count():
    module, scaler = network(), rtx.LossScaler()
    optimizer = torch.optim.SGD(module.parameters(), 0.0)
    for _ in range(2):
        for factor, items in [(math.nan, 50), (1, 4)]:
            optimizer.zero_grad()
            scaler.scale(module(noise(0, 4, 40)).square().mean() * factor, items).backward()
        scaler.step(optimizer)
        scaler.update()
        assert error(gradient(module), true_gradient(module, [noise(0, 4, 40)])) < 1e-5


def test_a_backward_past_the_scaler_is_warned_of():
    module = network()
    module(noise(0, 4, 40)).sum().backward()
    with pytest.warns(UserWarning, match="no loss was multiplied"):
        rtx.LossScaler().step(torch.optim.SGD(module.parameters(), 0.1))
