import contextlib
import inspect
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_rtx as rtx
from lightning_rtx._comm import RingEngine
from lightning_rtx._compat.autograd import local_shard
from lightning_rtx._params import ShardingLayout
from lightning_rtx._params.partition import greedy_even, use_order
from lightning_rtx._params.shard_reducer import ShardReducer
from tests.compare import bits, error, gathered
from tests.harness import (
    EXACT,
    Job,
    accelerator_for,
    assert_close,
    comparing_replicas,
    core,
    loops,
    make_trainer,
    matrix,
    one_process,
    sharded,
)
from tests.harness.frameworks import as_loader, on_machines_of
from tests.harness.models import Net, plain_loss, random_tokens

stages = pytest.mark.parametrize("stage", [1, 2, 3])
SGD = partial(torch.optim.SGD, lr=0.3, momentum=0.9)
TRANSFERS = {
    "enable_overlap": True,
    "param_comm_stream_num": 2,
    "grad_comm_stream_num": 3,
    "param_bucket_size_numel": 2,
    "grad_bucket_size_numel": 3000,
    "segment_broadcast_MB": 0.004,
}


@pytest.mark.ranks(2)
@matrix("stage", [1, 2, 3], each_front_end=[0, 2])
def test_a_stage_follows_one_process_and_holds_its_share(device, run, stage):
    def watch(net, optimizer):
        moments = sum(each["exp_avg"].numel() for each in optimizer.state.values())
        held = [(local_shard(p).numel(), local_shard(p.grad).numel()) for p in net.parameters()]
        total = sum(p.numel() for p in net.parameters())
        shares.append([count / total for count in (moments, *map(sum, zip(*held, strict=True)))])

    shares, job = [], Job(accumulation=2, clip=0.05, watch=watch)
    found = run(job, sharded(stage), device)
    assert_close(found.weights, one_process(job, device), 1e-4)
    assert shares[-1] == pytest.approx(
        [0.5, 1 if stage < 3 else 0.5, 1 if stage < 2 else 0.5], rel=0.15
    )
    Net().load_state_dict(found.weights)


@pytest.mark.ranks(4)
@matrix(
    ("stage", "degree", "machine"),
    [(stage, *sizes) for stage in (1, 2, 3) for sizes in [(2, 4), (8, 4), (2, 2), (4, 2), (1, 2)]],
    each_front_end=[13],
)
@pytest.mark.usefixtures("movable_ranks")
def test_any_degree_and_hierarchy_follow_one_process(device, run, stage, degree, machine):
    def watch(net, optimizer):
        shares.append(sum(each["momentum_buffer"].numel() for each in optimizer.state.values()))

    shares, job = [], Job(optimizer=SGD, clip=0.05, steps=range(3), watch=watch)
    config = sharded(stage, degree=degree, enable_hierarchical_comm=True)
    with on_machines_of(machine):
        found = run(job, config, device)
    assert_close(found.weights, one_process(job), 1e-4)
    total = sum(p.numel() for p in Net().parameters())
    assert shares[-1] / total == pytest.approx(1 / min(degree, 4), rel=0.15)


@pytest.mark.ranks(4)
@matrix("stage", [1, 3], each_front_end=[0])
def test_the_hierarchy_sends_less_between_machines_and_keeps_replicas_identical(rank, run, stage):
    def crossing(is_tiered):
        def send(group, tensors, to, tag):
            is_gradient = group not in of_parameters  # which travel alike, with or without it
            is_far = dist.get_global_rank(group, to) // 2 != rank // 2
            sent.append(sum(tensor.nbytes for tensor in tensors) * is_gradient * is_far)
            return stock(group, tensors, to, tag)

        def branch(engine, subgroups, role="", **settings):
            found = stock_branch(engine, subgroups, role, **settings)
            of_parameters.extend([found.comm.group] * (role == "parameters"))
            return found

        sent, steps, of_parameters = [], [], []
        stock, stock_branch = dist.ProcessGroup.send, RingEngine.branch
        job = comparing_replicas(Job(optimizer=SGD, watch=lambda *_: steps.append(sum(sent))))
        sharding = {"enable": True, "stage": stage, "enable_hierarchical_comm": is_tiered}
        with (
            on_machines_of(2),
            mock.patch.object(dist.ProcessGroup, "send", send),
            mock.patch.object(RingEngine, "branch", branch),
        ):
            found = run(job, {"sharding": sharding})
        assert_close(found.weights, one_process(Job(optimizer=SGD)), 5e-3)
        return sum(gathered(steps[-1] - steps[-2]))

    assert 0 < crossing(True) < 0.85 * crossing(False)


@pytest.mark.ranks(4)
@stages
@pytest.mark.parametrize("is_tiered", [False, True])
@pytest.mark.usefixtures("movable_ranks")
def test_two_replica_groups_stay_bit_identical_under_int8(device, stage, is_tiered):
    def watch(net, optimizer):
        moments = [local_shard(each["momentum_buffer"]) for each in optimizer.state.values()]
        steps.append(gathered(bits([*map(local_shard, net.parameters()), *moments])))

    steps, job = [], Job(optimizer=SGD, clip=0.05, watch=watch)
    sharding = {"enable": True, "stage": stage, "degree": 2, "enable_hierarchical_comm": is_tiered}
    with on_machines_of(2):
        found = core(job, {"sharding": sharding, "ring": {"compression": "int8"}}, device)
    assert [ranks[:2] == ranks[2:] for ranks in steps] == [True] * 4
    assert all(ranks[0] != ranks[1] for ranks in steps)  # who hold different shards
    name = "blocks.2.up.weight"
    start, expected = (net.get_parameter(name) for net in (job.build(0), one_process(job)))
    assert 1e-4 < error(found.weights[name] - start, expected - start) < 0.03  # so it was rounded


@pytest.mark.ranks(3)
@stages
def test_gradients_are_compressed_and_transfer_settings_change_no_bit(device, stage):
    job = comparing_replicas(Job(optimizer=SGD))
    plain, tuned = (
        core(job, {"sharding": {"enable": True, "stage": stage, **fields}}, device)
        for fields in ({}, TRANSFERS)
    )
    assert_close(tuned.weights, plain.weights, 0)
    exact_bytes = core(job, sharded(stage), device).ring.stats.bytes_sent
    # Each step sends two thirds of the gradients, whose 4 bytes shrink to 1 and their scales.
    values = len(job.steps) * sum(p.numel() for p in job.build(0).parameters()) * 2 / 3
    assert sum(gathered(exact_bytes - plain.ring.stats.bytes_sent)) / 3 > 2.7 * values
    sharding = {"enable": True, "stage": stage, "param_compression": "int8"}
    assert core(job, {"sharding": sharding}, device).ring.stats.compression_ratio > 2.7
    start, expected = job.build(0).state_dict(), one_process(job, device).cpu().state_dict()
    for name in ["embedding.weight", "blocks.2.up.weight"]:
        assert 0 < error(plain.weights[name] - start[name], expected[name] - start[name]) < 0.03


@pytest.mark.ranks(2)
def test_a_quiet_column_survives_the_ring_in_shards(device):
    def loss(net, tokens, step, rank):
        loudness = torch.tensor([1e4, 1.0] * 100)
        inputs = torch.randn(8, 200, generator=torch.manual_seed(rank)) * loudness
        return net(inputs.to(tokens.device)).sin().mean()

    job = Job(partial(nn.Linear, 200, 70), loss, partial(torch.optim.SGD, lr=1), range(1))
    found = core(job, {"sharding": {"enable": True, "stage": 2}}, device).weights["weight"]
    start, expected = job.build(0).weight, one_process(job).weight
    assert max(map(error, (found - start).T, (expected - start).T)) < 0.05


def erratic(net, tokens, step, rank):
    """Each rank goes its own way, as FSDP would not let it."""
    if (step, rank) == (0, 1):
        return None
    logits = net(tokens, skipped=(step + rank) % 3)
    if (step, rank) == (3, 0):
        logits = logits + net(tokens.flip(0))
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
    return (
        None
        if (step, rank) == (1, 0)
        else (loss * torch.nan, 0)
        if (step, rank) == (2, 1)
        else (loss, 3 + rank)
    )


@pytest.mark.ranks(2)
@matrix(("stage", "fields"), [(2, {}), (3, {}), (3, TRANSFERS)], each_front_end=[2])
def test_ranks_may_leave_out_batches_and_layers(device, run, stage, fields):
    job = Job(loss=erratic, steps=range(5))
    assert_close(run(job, sharded(stage, **fields), device).weights, one_process(job, device), 1e-4)


@pytest.mark.ranks(2)
@matrix("stage", [1, 2, 3], each_front_end=[2])
def test_an_overflow_in_one_shard_skips_the_step_everywhere(device, run, stage):
    def loss(net, tokens, step, rank):
        def poison(layer, inputs, output):
            output.register_hook(lambda gradient: gradient.index_fill(2, index, torch.inf))

        index = torch.tensor([0], device=device)
        if (step, rank) != (1, 1):
            return plain_loss(net, tokens, step, rank)
        layer = next(m for m in net.modules() if isinstance(m, nn.Embedding))
        with layer.register_forward_hook(poison):
            return plain_loss(net, tokens, step, rank)

    job = Job(loss=loss)
    found = run(job, sharded(stage), device)
    assert found.scaler.skipped_steps == 1
    assert_close(found.weights, one_process(job, device), 1e-4)


@pytest.mark.ranks(2)
@matrix(("before", "after"), [(1, 3), (3, 1), (2, 0), (0, 2)], each_front_end=[0, 1])
def test_a_checkpoint_resumes_in_another_stage(device, run, before, after):
    first = run(Job(steps=range(2)), sharded(before), device)
    second = run(Job(steps=range(2, 4), resume=first.checkpoint), sharded(after), device)
    assert_close(second.weights, one_process(Job(), device), 1e-4)


@pytest.mark.ranks(4)
def test_a_checkpoint_is_the_unsharded_one_whatever_the_degree(device):
    expected = core(Job(), sharded(0), device).optimizer_state
    first = core(Job(steps=range(2)), sharded(3), device)
    found = core(Job(steps=range(2, 4), resume=first.checkpoint), sharded(2, degree=2), device)
    assert found.optimizer_state["param_groups"] == expected["param_groups"]
    assert_close(found.optimizer_state["state"], expected["state"], 1e-6)


class Multiplied(TorchDispatchMode):
    """Notes the storage of the weight that a linear layer multiplies by, after any cast."""

    def __init__(self):
        super().__init__()
        self.storages = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.addmm.default:
            self.storages.append(StorageWeakRef(args[2].untyped_storage()))
        return op(*args, **kwargs or {})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("half", [False, True])
def test_stage_3_keeps_no_blocks_weights_for_backward(device, half):
    def loss(net, tokens, step, rank):
        def enter(layer, _):
            full.append(StorageWeakRef(layer.weight.untyped_storage()))
            multiplied.__enter__()

        def leave(*_):
            multiplied.__exit__(None, None, None)

        full, multiplied = [], Multiplied()
        with contextlib.ExitStack() as hooks:
            for block in net.blocks:
                hooks.enter_context(block.up.register_forward_pre_hook(enter))
                hooks.enter_context(block.up.register_forward_hook(leave))
            found = plain_loss(net, tokens, step, rank)
        alive.append([sum(not s.expired() for s in seen) for seen in (full, multiplied.storages)])
        return found

    alive, amp = [], {"amp": {"enable": half, "dtype": "bf16"}}
    third, second = (core(Job(loss=loss, steps=range(1)), sharded(s) | amp, device) for s in (3, 2))
    # Stage 3 holds the latest block. Under autocast, autograd would save a copy of each weight.
    assert alive == [[1, 0 if half else 1], [4, 4]]
    assert_close(third.weights, second.weights, 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_validation_edits_frozen_layers_and_a_second_fit(device, stage):
    class Editing(loops.Module):
        def validation_step(self, batch):
            losses.append(self.training_step(batch).item())

        def on_validation_end(self):
            for parameter in self.parameters():
                local_shard(parameter).data.mul_(0.9)

    def make():
        net = Net()
        net.blocks[1].requires_grad_(False)
        net.blocks[2].up.requires_grad_(False)
        return net

    results, job = [], Job(make, optimizer=partial(torch.optim.Adagrad, eps=1e-4))
    for config in (sharded(0), sharded(stage)):
        module, losses, loader = Editing(job), [], as_loader(job.batches(dist.get_rank()))
        for _ in range(2):
            trainer = make_trainer(device, strategy=rtx.RTXStrategy(config), val_check_interval=2)
            trainer.fit(module, loader, loader)
        trainer.validate(module, loader, verbose=False)
        assert {type(p) for p in module.parameters()} == {nn.Parameter}
        results.append(module.state_dict() | {"losses": torch.tensor(losses)})
    assert_close(*results, 1e-4)


@pytest.mark.ranks(2)
@stages
def test_two_optimizers_under_manual_optimisation(device, stage):
    class Manual(loops.Module):
        def training_step(self, batch):
            for optimizer in self.optimizers():
                with optimizer.toggle_model():
                    optimizer.zero_grad()
                    self.manual_backward(super().training_step(batch))
                    self.clip_gradients(optimizer, 0.05, "norm")
                    optimizer.step()

        def configure_optimizers(self):
            return SGD(self.net.blocks.parameters()), SGD(
                [self.net.positions, self.net.head.weight]
            )

    results = []
    for config in (sharded(0), sharded(stage)):
        module = Manual(Job())
        module.automatic_optimization = False
        trainer = make_trainer(
            device, strategy=rtx.RTXStrategy(config, find_unused_parameters=True)
        )
        trainer.fit(module, as_loader(Job().batches(dist.get_rank())))
        results.append(module.state_dict())
    assert_close(*results, 1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_forward_may_edit_its_weights(device, stage):
    def clamp(layer, _):
        layer.weight.data.clamp_(-0.05, 0.05)

    def make():
        net = Net()
        net.blocks[1].up.register_forward_pre_hook(clamp)
        return net

    assert_close(core(Job(make), sharded(stage), device).weights, one_process(Job(make)), 1e-4)


class Normed(torch.optim.Optimizer):
    """Divides each gradient by its own norm, by the norm of all, or element by element."""

    def __init__(self, parameters, by):
        super().__init__(parameters, {"lr": 0.01})
        self.by = by

    @torch.no_grad()
    def step(self, closure=None):
        closure and closure()
        parameters = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        total = nn.utils.get_total_norm([p.grad for p in parameters])
        for p in parameters:
            size = {"tensor": p.grad.norm(), "all": total, "element": p.grad.abs()}[self.by]
            p -= self.param_groups[0]["lr"] * p.grad / (size + 1e-3)


@pytest.mark.ranks(2)
@matrix(
    ("optimizer", "stage", "reason"),
    [
        (torch.optim.LBFGS, 1, "LBFGS .* evaluates the model again"),
        (torch.optim.Adafactor, 3, "Adafactor .* depends on the rest of the tensor"),
        (partial(Normed, by="tensor"), 3, "Normed .* depends on the rest of the tensor"),
        (partial(Normed, by="all"), 1, "Normed .* depends on the others"),
        (torch.optim.Adafactor, 1, None),
        (partial(Normed, by="tensor"), 1, None),
        (torch.optim.Adafactor, 2, None),
        (partial(Normed, by="tensor"), 2, None),
        (partial(Normed, by="element"), 3, None),
        (partial(torch.optim.AdamW, eps=1e-4, fused=True), 3, None),
    ],
    each_front_end=[1],
)
def test_an_optimizer_is_sharded_or_refused_with_the_reason(device, run, optimizer, stage, reason):
    job = Job(optimizer=optimizer, clip=0.05, steps=range(2))
    if reason is None:
        assert_close(run(job, sharded(stage), device).weights, one_process(job), 1e-4)
    else:
        with pytest.raises(rtx.ConfigError, match=reason):
            run(job, sharded(stage), device)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fault", [rtx.ConfigError, rtx.DivergenceError])
def test_the_model_is_whole_after_an_error_that_all_ranks_raise(rank, fault):
    job = Job(loss=lambda *args: plain_loss(*args) * torch.nan)
    job = replace(job, optimizer=torch.optim.LBFGS) if fault is rtx.ConfigError else job
    module, config = loops.Module(job), sharded(3) | {"amp": {"max_consecutive_skips": 2}}
    with pytest.raises(fault):
        make_trainer(strategy=rtx.RTXStrategy(config)).fit(module, as_loader(job.batches(rank)))
    assert_close(module.net.state_dict(), job.build(0).state_dict(), 0)


@pytest.mark.ranks(3)
@matrix(
    ("config", "message"),
    [
        (sharded(1, degree=2), "degree=2 does not divide 3 ranks.* 1, 3"),
        (sharded(2) | {"ring": {"enable": False}}, "ring.enable=False cannot"),
        (sharded(1, enable_tuning=True), "needs sharding.enable and tuning.enable"),
        (sharded(1, grad_bucket_size_numel=9) | {"ring": {"bucket_mb": 1}}, "in one place"),
    ],
    each_front_end=[0],
)
def test_what_cannot_work_is_refused_by_name(run, config, message):
    with pytest.raises(rtx.ConfigError, match=message):
        run(Job(), config)


@pytest.mark.ranks(2)
def test_stage_1_in_order_and_without_the_ring(device):
    config = sharded(1, partition_algor="use_order") | {"ring": {"enable": False}}
    assert_close(core(Job(), config, device).weights, one_process(Job()), 1e-4)


@pytest.mark.ranks(2)
def test_one_ranks_shard_is_not_taken_for_the_whole_state(device, rank):
    with accelerator_for(sharded(1), device) as accelerator:
        net = Net()
        _, optimizer = accelerator.prepare(net, torch.optim.Adam(net.parameters()))
        shards = gathered(optimizer.optimizer.state_dict())
        optimizer.load_state_dict(shards[rank])
        with pytest.raises(rtx.ConfigError, match="only the shard of rank"):
            optimizer.load_state_dict(shards[1 - rank])


def test_the_two_ways_to_deal_parameters():
    assert greedy_even([1, 5, 2, 2], [0, 0]) == [1, 0, 1, 1]
    assert greedy_even([3], [4, 1]) == [1]
    assert use_order([4, 1, 2, 2], [0, 0]) == [0, 0, 1, 1]


def test_error_feedback_is_refused_where_several_ranks_of_a_machine_send_the_same_rows():
    config = sharded(2, degree=2, enable_hierarchical_comm=True) | {"ring": {"compression": "int2"}}
    with pytest.raises(rtx.ConfigError, match="Raise the degree to 4"):
        ShardingLayout.of(rtx.RTXConfig(**config), 8, 4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_the_buckets_of_gradients_shrink_towards_the_end_of_backward(device, stage):
    net = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(16)))  # of 1 MiB each
    spy = mock.patch.object(ShardReducer, "reduce", autospec=True, side_effect=ShardReducer.reduce)
    with accelerator_for(sharded(stage), device) as accelerator, spy as reduce:
        model, optimizer = accelerator.prepare(net, SGD(net.parameters()))
        for _ in range(2):
            accelerator.backward(model(torch.ones(2, 512, device=device)).sum())
            optimizer.step()
            optimizer.zero_grad()
    sizes = [len(call.args[1]) for call in reduce.call_args_list]
    has_list = "bucket_cap_mb_list" in inspect.signature(DistributedDataParallel).parameters
    on_cpu = [4, 4, 4, 2, 1, 1] if has_list else [4] * 4
    assert sizes == 2 * (on_cpu if device == "cpu" else [8, 8])  # a card's hold at least 8 MiB


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("more", [{}, {"degree": 2, "param_compression": "int8"}], ids=str)
def test_whole_parameters_in_stage_2_still_shard_the_gradients_and_resume(more, device):
    def watch(net, _):
        held.append(sum(local_shard(p.grad).numel() for p in net.parameters()))

    held, config = [], {"sharding": {"enable": True, "stage": 2, **more}} | EXACT
    job = Job(optimizer=torch.optim.Adafactor, accumulation=2, clip=0.05, watch=watch)
    unbroken = core(job, config, device)
    total, degree = sum(p.numel() for p in job.build(0).parameters()), more.get("degree")
    assert held[0] < 1.4 * total / (degree or dist.get_world_size())
    first = core(replace(job, steps=range(2)), config, device)
    resumed = core(replace(job, steps=range(2, 4), resume=first.checkpoint), config, device)
    assert_close(resumed.weights, unbroken.weights, 0)
    assert_close(unbroken.weights, one_process(replace(job, watch=Job.watch)), 1e-3)


@pytest.mark.ranks(2)
def test_an_optimizer_that_needs_whole_parameters_may_come_after_a_backward():
    def run(config):
        with accelerator_for(config) as accelerator:
            model = accelerator.prepare(net := Job().build(0))
            tokens = random_tokens(0, accelerator.process_index)
            accelerator.backward(plain_loss(model, tokens, 0, 0))
            accelerator.prepare(torch.optim.Adafactor(net.parameters())).step()
            return accelerator.get_state_dict(model)

    assert_close(run(sharded(2)), run(None), 1e-5)


@pytest.mark.ranks(2)
def test_it_is_refused_after_an_optimizer_for_which_they_were_cut():
    with accelerator_for(sharded(2)) as accelerator:
        accelerator.prepare(net := Net(), torch.optim.AdamW(net.parameters()))
        with pytest.raises(rtx.ConfigError, match="cut by rows for an earlier optimizer"):
            accelerator.prepare(torch.optim.Adafactor(net.parameters()))
