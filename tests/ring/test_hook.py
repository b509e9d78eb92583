import copy
import gc
import time
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.compilers import nop
from torch.nn.parallel import DistributedDataParallel

import lightning_rtx as rtx
from lightning_rtx._comm.links import Arena
from tests.compare import assert_same_on_all_ranks, bits, error, noise
from tests.ring import each_algorithm


def stack(width=150, depth=4):
    torch.manual_seed(0)
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(width, width), nn.Tanh())))


def assert_mean_gradients(module, make_input, rank, world_size, device, **ddp_kwargs):
    alone = copy.deepcopy(module)
    sum(alone(make_input(r)).abs().mean() / world_size for r in range(world_size)).backward()
    model = DistributedDataParallel(module.to(device), **ddp_kwargs)
    with rtx.Ring() as ring:
        ring.attach(model)
        for _ in range(3):  # DDP rebuilds its buckets after the first
            model.zero_grad()
            model(make_input(rank).to(device)).abs().mean().backward()
            for ours, theirs in zip(module.parameters(), alone.parameters(), strict=True):
                found, expected = (
                    torch.view_as_real(g) if g.is_complex() else g.to_dense()
                    for g in (ours.grad, theirs.grad)
                )
                assert error(found, expected) < (0.02 if ours.dim() > 1 else 1e-3)
    assert_same_on_all_ranks(p.grad.to_dense() for p in module.parameters())
    return ring.stats


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("as_view", [False, True])
def test_gradients_are_the_mean_over_ranks(rank, world_size, device, as_view):
    stats = assert_mean_gradients(
        stack(),
        lambda r: noise(r, 8, 150),
        rank,
        world_size,
        device,
        gradient_as_bucket_view=as_view,
        bucket_cap_mb=0.1,
    )
    assert world_size == 1 or stats.compression_ratio > 3.5


@pytest.mark.ranks(2)
def test_channels_last_parameters(rank, device):
    convolution = nn.Conv2d(16, 40, 3).to(memory_format=torch.channels_last)
    assert_mean_gradients(convolution, lambda r: noise(r, 2, 16, 8, 8), rank, 2, device)


@pytest.mark.ranks(2)
@pytest.mark.skipif(torch.__version__ < "2.7", reason="gloo cannot broadcast complex tensors")
def test_complex_parameters(rank, device):
    linear = nn.Linear(70, 60, dtype=torch.complex64)
    assert_mean_gradients(linear, lambda r: noise(r, 8, 70) * (1 + 2j), rank, 2, device)


@pytest.mark.ranks(2, 3)
def test_sparse_gradients_go_through_the_backend_with_one_warning(rank, world_size, device):
    module = nn.Sequential(nn.Embedding(50, 64, sparse=True), nn.Linear(64, 64))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_mean_gradients(module, lambda r: torch.arange(5 + r) * 3, rank, world_size, device)
    assert sum("Sparse gradients bypass" in str(w.message) for w in caught) == 1


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("compression", ["none", "int8"])
@each_algorithm
def test_buckets_and_overlap_give_the_same_bits(rank, device, compression, algorithm):
    def train(bucket_mb, **fields):
        model = DistributedDataParallel(stack().to(device), bucket_cap_mb=bucket_mb)
        optimizer = torch.optim.Adam(model.parameters())
        with rtx.Ring(compression=compression, algorithm=algorithm, **fields) as ring:
            ring.attach(model)
            for step in range(3):
                optimizer.zero_grad()
                model(noise(10 * step + rank, 8, 150).to(device)).square().mean().backward()
                optimizer.step()
        moments = [state["exp_avg_sq"] for state in optimizer.state.values()]
        assert_same_on_all_ranks([*model.parameters(), *moments])
        return bits(model.parameters())

    expected = train(25)
    assert train(0.0001) == expected
    assert train(0.15, streams=4, buffer_size=4096) == expected
    assert train(0.15, overlap=False) == expected


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("overlap", "compiled"), [(True, False), (False, False), (True, True)])
def test_bytes_leave_before_backward_ends_only_with_overlap(device, overlap, compiled):
    module, computed = stack(600).to(device), []

    def backend(graph, inputs):  # notes when each piece of the backward is computed
        def backward(graph, _):
            return make_boxed_func(lambda *args: (computed.append(len(sent)), graph(*args))[1])

        return aot_autograd(fw_compiler=nop, bw_compiler=backward)(graph, inputs)

    inner = torch.compile(module, backend=backend) if compiled else module
    model = DistributedDataParallel(inner, bucket_cap_mb=1)
    inputs = torch.ones(4, 600, device=device)
    sent = []

    def watch(_):
        deadline = time.monotonic() + (30 if overlap else 0.3)
        while ring.stats.bytes_sent == before and time.monotonic() < deadline:
            time.sleep(0.01)
        sent.append(ring.stats.bytes_sent - before)

    with rtx.Ring(overlap=overlap) as ring:
        ring.attach(model)
        model(inputs).sum().backward()
        before = ring.stats.bytes_sent
        module[0].weight.register_hook(watch)
        model(inputs).sum().backward()
    assert (sent[0] > 0) == overlap
    # One compiled piece would compute all gradients before any hook could start a bucket.
    assert not compiled or len(computed) > 2 * 2


@pytest.mark.ranks(2)
def test_a_rank_that_runs_out_of_batches_joins(rank, device):
    model = DistributedDataParallel(nn.Linear(64, 64, bias=False).to(device))
    with rtx.Ring(compression="none") as ring:
        ring.attach(model)
        with model.join():
            for _ in range(2 + 2 * rank):
                model.zero_grad()
                model(torch.ones(64, device=device)).sum().backward()
    assert (model.module.weight.grad == 0.5).all() or rank == 0


@pytest.mark.ranks(2)
def test_adam_trains_quiet_inputs_beside_loud_ones(rank, device):
    loudness = torch.ones(128).index_fill(0, torch.arange(0, 128, 32), 1000.0)
    truth = noise(99, 64, 128) / loudness

    def final_loss(**fields):
        layer = nn.Linear(128, 64, bias=False)
        nn.init.zeros_(layer.weight)
        model = DistributedDataParallel(layer.to(device))
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 400)
        with rtx.Ring(**fields) as ring:
            ring.attach(model)
            for step in range(400):
                inputs = noise(2 * step + rank, 128, 128) * loudness
                targets = inputs @ truth.t() + noise(-1 - 2 * step - rank, 128, 64)
                optimizer.zero_grad()
                nn.functional.mse_loss(model(inputs.to(device)), targets.to(device)).backward()
                optimizer.step()
                schedule.step()
        return 1 + float(((layer.weight.detach().cpu() - truth) * loudness).square().sum(1).mean())

    stock = final_loss(enable=False)
    assert stock < 10  # from 129
    assert final_loss() == pytest.approx(stock, rel=0.05)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compression", ["none", "int8"])
def test_wire_buffers_are_smaller_than_the_gradients_and_stay(compression):
    def buffers():
        arenas = [item for item in gc.get_objects() if type(item) is Arena]
        return {(b.data_ptr(), b.nbytes) for arena in arenas for b in arena.buffers.values()}

    model = DistributedDataParallel(stack(512))
    others = buffers()
    with rtx.Ring(compression=compression) as ring:
        ring.attach(model)
        seen = []
        for _ in range(5):
            model(torch.ones(512)).sum().backward()
            seen.append(buffers() - others)
    assert seen[1] == seen[4]
    assert 0 < sum(size for _, size in seen[4]) < sum(p.nbytes for p in model.parameters())


@pytest.mark.ranks(2)
def test_attach_refuses_what_would_bypass_the_ring():
    with rtx.Ring() as ring:
        with pytest.raises(rtx.ConfigError, match="DistributedDataParallel"):
            ring.attach(stack())
        model = DistributedDataParallel(stack())
        ring.attach(model)
        with pytest.raises(rtx.ConfigError, match="hook already"):
            ring.attach(model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("overlap", [True, False])
def test_a_step_never_makes_the_host_wait_for_the_card(rank, nccl_device, overlap):
    model = DistributedDataParallel(stack(512).to(nccl_device), bucket_cap_mb=1)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    inputs = noise(rank, 8, 512).to(nccl_device)
    allocations = []
    with rtx.Ring(overlap=overlap) as ring:
        ring.attach(model)
        try:
            for step in range(6):
                # DDP itself waits once, when it rebuilds its buckets.
                torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")
                optimizer.zero_grad()
                model(inputs).square().mean().backward()
                optimizer.step()
                allocations.append(torch.cuda.memory_allocated())
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert allocations[3] == allocations[-1], allocations
    assert_same_on_all_ranks(model.parameters())


@pytest.mark.ranks(2)
def test_sync_batch_norm_works_beside_the_ring(rank, nccl_device):
    alone = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 64))
    module = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone)).to(nccl_device)
    model = DistributedDataParallel(module, bucket_cap_mb=0.01)
    with rtx.Ring() as ring:
        ring.attach(model)
        for _ in range(3):
            model(noise(rank, 8, 64).to(nccl_device)).square().mean().backward()
            alone(torch.cat([noise(0, 8, 64), noise(1, 8, 64)])).square().mean().backward()
    assert error(module[0].weight.grad, alone[0].weight.grad) < 0.02
    assert error(module[1].running_mean, alone[1].running_mean) < 1e-3
