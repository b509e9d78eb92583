"""Scripts in which the ranks do not all do the same, as stock DDP allows."""

import gc

import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lightning_rtx as rtx
from tests.compare import noise
from tests.harness import EXACT, accelerator_for, assert_close, fabric_for, fresh_accelerate
from tests.harness.frameworks import stock_ddp

pytestmark = pytest.mark.ranks(2)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))


def loss_of(model, seed):
    return model(noise(seed, 4, 8).to(next(model.parameters()).device)).square().mean()


def sgd(net):
    return torch.optim.SGD(net.parameters(), 0.1, momentum=0.5)


@pytest.mark.parametrize("is_prepared", [False, True])
def test_one_rank_may_train_a_probe_and_then_the_model_itself(rank, device, is_prepared):
    def run(config):
        with accelerator_for(config, device) as accelerator:
            model, optimizer = accelerator.prepare(net := network(), sgd(net))

            def step(model, optimizer, seed):
                accelerator.backward(loss_of(model, seed))
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()

            own = sgd(probe := network().to(accelerator.device))
            own = accelerator.prepare(own) if is_prepared and rank == 0 else own
            for index in range(3):
                step(model, optimizer, 2 * index + rank)
                if rank == 0:
                    step(probe, own, index)
            if rank == 0:
                step(net, optimizer if is_prepared else sgd(net), 9)
            accelerator.wait_for_everyone()
        return nn.ModuleList([net, probe])

    assert_close(run(EXACT), run(None), 1e-6)


def test_in_fp16_an_overflow_of_one_ranks_own_optimizer_lowers_the_scale_on_all(rank):
    amp = {"enable": True, "init_loss_scaling": 64, "decr_every_n_nan_or_inf": 1, "decr_ratio": 0.5}
    with accelerator_for(EXACT | {"amp": amp}) as accelerator:
        model, optimizer = accelerator.prepare(net := network(), sgd(net))
        weight = nn.Parameter(torch.ones(1))
        own = accelerator.prepare(torch.optim.SGD([weight], 1)) if rank == 0 else None
        for factor in (torch.inf, 0.25):
            if own:
                accelerator.backward(weight.sum() * factor)
            accelerator.backward(loss_of(model, rank))
            optimizer.step()
            optimizer.zero_grad()
            if own:
                own.step()
                own.zero_grad()
        assert (accelerator.scaler.get_scale(), weight.item()) == (32, 1 if rank else 0.75)


@pytest.mark.parametrize("divides_by_all", [True, False])
@pytest.mark.parametrize("front_end", ["ring", "scaler", "accelerate"])
def test_join_gives_stocks_weights(rank, device, front_end, divides_by_all):
    def train(model, backward, step):
        with model.join(divide_by_initial_world_size=divides_by_all):
            for index in range(2 if rank else 5):
                backward(loss_of(model, 2 * index + rank))
                step()
                model.zero_grad()
        return model.module

    stock = DistributedDataParallel(network().to(device))
    expected = train(stock, torch.Tensor.backward, sgd(stock).step)
    if front_end == "accelerate":
        with accelerator_for(EXACT, device) as accelerator:
            model, optimizer = accelerator.prepare(net := network(), sgd(net))
            assert_close(train(model, accelerator.backward, optimizer.step), expected, 1e-6)
        return
    with rtx.Ring(compression="none") as ring:
        ring.attach(model := DistributedDataParallel(network().to(device)))
        optimizer, scaler = sgd(model), rtx.LossScaler(ring=ring, enable=False)
        if front_end == "ring":
            found = train(model, torch.Tensor.backward, optimizer.step)
        else:
            found = train(
                model,
                lambda loss: scaler.scale(loss).backward(),
                lambda: (scaler.step(optimizer), scaler.update()),
            )
        assert_close(found, expected, 1e-6)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_an_empty_pass_that_is_zeroed_leaves_no_trace(rank, device, set_to_none):
    def run(strategy):
        with fabric_for(strategy, device) as fabric:
            model, optimizer = fabric.setup(net := network(), sgd(net))
            for index in range(3):
                if isinstance(strategy, rtx.fabric.RTXStrategy):
                    with fabric.no_backward_sync(model):
                        fabric.backward(None)
                model.zero_grad(set_to_none)
                fabric.backward(loss_of(model, 2 * index + rank))
                optimizer.step()
        return net

    assert_close(run(rtx.fabric.RTXStrategy(EXACT)), run(stock_ddp(DDPStrategy)), 1e-6)


@pytest.mark.parametrize("config", [EXACT, EXACT | {"sharding": {"enable": True}}])
@pytest.mark.parametrize("how", ["mended", "spoiled"])
def test_a_step_goes_by_the_gradient_as_it_is_after_clipping(rank, config, how):
    with accelerator_for(config) as accelerator:
        model, optimizer = accelerator.prepare(net := network(), sgd(net))
        accelerator.backward(
            loss_of(model, rank) + net[2].bias.sum() * (torch.inf if how == "mended" else 0)
        )
        accelerator.clip_grad_value_(model.parameters(), 1)
        if how == "spoiled" and rank:
            net[0].bias.grad[0] = torch.nan
        optimizer.step()
        assert accelerator.optimizer_step_was_skipped == (how == "spoiled")
        assert all(parameter.isfinite().all() for parameter in net.parameters())


@pytest.mark.parametrize("mending_ranks", [(0, 1), (0,)])
def test_an_optimizers_own_hook_may_mend_the_gradient(rank, mending_ranks):
    with accelerator_for(EXACT) as accelerator:
        inner = sgd(net := network())
        model, optimizer = accelerator.prepare(net, inner)
        if rank in mending_ranks:
            inner.register_step_pre_hook(lambda *_: (net[2].bias.grad.nan_to_num_(), None)[1])
        accelerator.backward(loss_of(model, rank) + net[2].bias.sum() * torch.nan)
        optimizer.step()
        is_skipped = len(mending_ranks) == 1
        assert accelerator.optimizer_step_was_skipped == is_skipped
        assert net[0].weight.equal(network()[0].weight) == is_skipped


def test_accelerators_that_are_dropped_leave_no_groups(device, backend):
    counts = []
    for _ in range(4):
        with fresh_accelerate(device):
            accelerator = rtx.accelerate.RTXAccelerator()
            model, optimizer = accelerator.prepare(net := network(), sgd(net))
            accelerator.backward(loss_of(model, 0))
            optimizer.step()
        del accelerator, model, optimizer, net
        gc.collect()
        dist.barrier()
        counts.append((len(dist.distributed_c10d._world.pg_map), psutil.Process().num_fds()))
    assert counts[-1][0] <= counts[1][0]
    assert counts[-1][1] <= counts[1][1] + 2  # the monitor's thread may still hold its store
